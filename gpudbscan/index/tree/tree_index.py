"""The queries of the tree index, for few dimensions or data that lies on few. They store no neighbors."""

from typing import Any, NamedTuple

import numpy as np

from gpudbscan.index.base import (
    UNBOUNDED_WEIGHT,
    Labeling,
    NeighborPredicate,
    make_chunk_range,
    measure_rows,
)
from gpudbscan.index.spanning import Edges, NearestLists
from gpudbscan.index.tree.forest import build_forest
from gpudbscan.index.tree.nearest import find_kth_distances, find_lists
from gpudbscan.index.tree.search import COMPONENT_COUNT, RECHECK_COUNT, STATUS_SIZE, PreparedSearch
from gpudbscan.index.tree.stored_tree import StoredTree
from gpudbscan.inputs.arrays import Array, to_host
from gpudbscan.inputs.validation import CoreThreshold
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.kernels.tree import assignment, cores, counting, labeling, linking, listing
from gpudbscan.kernels.tree.assignment import TargetLabels
from gpudbscan.kernels.tree.cores import ClusterState
from gpudbscan.kernels.tree.counting import CountThresholds
from gpudbscan.kernels.tree.labeling import LabelContext, Numbering
from gpudbscan.metrics.metric import Points

UNBOUNDED_COUNT = 2**31 - 1  # a count that no neighborhood reaches
TRIAL_TILE_COUNTS = 3, 12, 48  # a growing sample
# The last round takes all remaining heights, at which few nodes are left to skip. The first must end after height 0,
# because nodes have no representatives before the first update.
MAX_LINK_ROUNDS = 4
MAX_PART_BITS = 4  # 16 parts of one or two tiles each
NUMBERING_CHUNK_SIZES = 256, 8192  # the range of rows in one item


class TreeComponents(NamedTuple):
    """The selected points, and their components as far as they are linked."""

    search: PreparedSearch
    threshold: CoreThreshold
    clusters: ClusterState


class TreeNumbering(NamedTuple):
    components: TreeComponents
    record: Numbering


class TreeIndex(StoredTree):
    name = "tree"

    def launch_per_leaf_part(
        self,
        stage: Stage,
        components: TreeComponents,
        *arguments: Any,
        leaf_work: float,
        max_part_bits: int = MAX_PART_BITS,
    ) -> None:
        """Split the leaves into as many parts as keep the device busy."""
        device, search, leaf_count = self.device, components.search, len(self.tiling.leaves)
        part_bits = min(max_part_bits, (device.parallelism // leaf_count).bit_length())
        arguments = search.record, components.clusters, part_bits, *arguments
        work = leaf_work / (1 << part_bits)
        device.launch(stage, range(leaf_count << part_bits), *arguments, variant=search.variant, work=work)

    def estimate_lane_tests(self, reduced_eps: float, neighbor_count: int, max_tests: float) -> float:
        """Estimate the lane tests of counting up to `neighbor_count`. The sample stops growing at `max_tests`."""
        device, tile_count = self.device, len(self.tiling.tiles)
        search = self.prepare_search(NeighborPredicate(reduced_eps=reduced_eps))
        thresholds = self.prepare_thresholds(search, CoreThreshold(min(neighbor_count, UNBOUNDED_COUNT)))
        tests, start = device.empty(TRIAL_TILE_COUNTS[-1], np.int64), 0
        for stop in TRIAL_TILE_COUNTS:
            budget = 1 + int(stop * max_tests / tile_count)  # one tile that exceeds this decides the estimate
            arguments = search.record, thresholds, budget, tests
            device.launch(
                counting.estimate_tile_cost, range(start, stop), *arguments, variant=search.variant, work=self.tile_work
            )
            estimate, start = sum(tests[:stop].tolist()) / stop * tile_count, stop
            if estimate > max_tests or 16 * stop > tile_count:
                break
        return estimate

    def prepare_thresholds(self, search: PreparedSearch, threshold: CoreThreshold) -> CountThresholds:
        tiling, is_weighted = self.tiling, threshold.weights is not None
        thresholds = CountThresholds(
            core_threshold=threshold.min_weight,
            early_exit_threshold=threshold.min_weight if threshold.is_monotone else UNBOUNDED_WEIGHT,
            slot_weights=tiling.allocate_per_slot(np.int64) if is_weighted else None,
            item_weights=tiling.allocate_per_item(np.int64) if is_weighted else None,
        )
        if is_weighted:
            arguments = search.record.tree, thresholds, self.device.copy_to_device(threshold.weights), search.arrivals
            self.device.launch(counting.sum_weights, tiling.leaves, *arguments, variant=search.variant, work=2)
        return thresholds

    def select_by_weight(self, predicate: NeighborPredicate, threshold: CoreThreshold) -> TreeComponents:
        tiling, search = self.tiling, self.prepare_search(predicate)
        thresholds = self.prepare_thresholds(search, threshold)
        clusters = ClusterState(
            core_masks=self.device.empty(len(tiling.tiles), np.uint32),
            inner_border_masks=self.device.empty(len(tiling.tiles), np.uint32),
            border_candidate_masks=self.device.empty(len(tiling.tiles), np.uint32),
            overflow_masks=self.device.empty(len(tiling.tiles), np.uint32),
            adjacent_tiles=tiling.allocate_per_slot(np.int32),
            parents=tiling.allocate_per_slot(np.int32),
            representatives=tiling.allocate_per_item(np.int32),
        )
        weighted, work = threshold.weights is not None, 1 + min(thresholds.early_exit_threshold, self.row_count) / 100
        self.device.prefetch_kernels((linking.link_subtrees, labeling.write_labels), search.variant)
        self.launch_per_tile(cores.find_cores, search, thresholds, clusters, weighted=weighted, relative_work=work)
        return TreeComponents(search=search, threshold=threshold, clusters=clusters)

    def update_representatives(self, components: TreeComponents, root_flags: Array | None = None) -> None:
        arguments = components.search.arrivals, root_flags is not None, root_flags
        self.launch_per_leaf_part(
            linking.update_representatives, components, *arguments, leaf_work=0.5, max_part_bits=2
        )

    def connect_selected(self, selection: TreeComponents) -> TreeComponents:
        round_count = min(self.tiling.height, MAX_LINK_ROUNDS)
        for height in range(round_count):
            self.device.progress.narrow(height / round_count, (height + 1) / round_count)
            if height:
                self.update_representatives(selection)
            stop = height + 1 if height + 1 < round_count else self.tiling.height
            work = 6 * self.tile_work / (1 + height)
            self.launch_per_leaf_part(linking.link_subtrees, selection, height, stop, leaf_work=work)
        return selection

    def number_components(self, components: TreeComponents) -> TreeNumbering:
        device, chunk_size = self.device, self.device.choose_chunk_size(self.row_count, *NUMBERING_CHUNK_SIZES)
        items = make_chunk_range(self.row_count, chunk_size)
        numbering = Numbering(
            row_count=self.row_count,
            chunk_size=chunk_size,
            flags=device.xp.zeros(self.row_count + LANES, bool),
            root_counts=device.empty(len(items) + LANES, np.int32),
            cluster_count=components.search.status[COMPONENT_COUNT:],
            labels=self.tiling.allocate_per_row(),
        )
        self.update_representatives(components, root_flags=numbering.flags)
        device.launch(labeling.count_roots, items, numbering, work=chunk_size / 20_000)
        device.launch(labeling.number_roots, items, numbering, work=chunk_size / 2700)
        return TreeNumbering(components=components, record=numbering)

    def label_points(self, numbering: TreeNumbering, label_adjacent: bool) -> Labeling:
        """This reads the status of the whole chain, and repeats the chain in float64 if its rechecks were too many."""
        (search, threshold, clusters), record = numbering
        context = LabelContext(clusters=clusters, numbering=record)
        self.launch_per_tile(labeling.write_labels, search, context, label_adjacent, relative_work=0.3)
        status = to_host(search.status[:STATUS_SIZE]).tolist()
        recheck_count, component_count = status[RECHECK_COUNT], status[COMPONENT_COUNT]
        if recheck_count <= search.record.recheck_budget:
            return Labeling(
                labels=record.labels, selected_mask=record.flags[: self.row_count], component_count=component_count
            )
        self.require_float64()
        components = self.connect_selected(self.select_by_weight(search.predicate, threshold))
        return self.label_points(self.number_components(components), label_adjacent)

    def count_neighbors(self, predicate: NeighborPredicate) -> Array:
        return self.sum_neighbor_weights(predicate, CoreThreshold(UNBOUNDED_COUNT))

    def sum_neighbor_weights(self, predicate: NeighborPredicate, threshold: CoreThreshold) -> Array:
        def launch_kernels(search: PreparedSearch) -> None:
            arguments = search, self.prepare_thresholds(search, threshold), sums
            self.launch_per_tile(
                counting.count_neighbors, *arguments, weighted=weighted, relative_work=2 if weighted else 10
            )

        sums, weighted = self.device.empty(self.row_count, np.int64), threshold.weights is not None
        self.run_with_float64_fallback(predicate, launch_kernels)
        return sums

    def list_neighbors(self, predicate: NeighborPredicate, offsets: Array) -> Array:
        def launch_kernels(search: PreparedSearch) -> None:
            work = 2 + len(pairs) / self.row_count / 10
            self.launch_per_tile(listing.list_neighbors, search, offsets, pairs, relative_work=work)

        pairs = self.device.empty(int(offsets[-1]), np.int64)
        self.run_with_float64_fallback(predicate, launch_kernels)
        return pairs

    def measure_pairs(self, left: Array, right: Array) -> Array:
        variant = self.variant._replace(dim=0, real="float64", dtype_code=self.rows.dtype_code)
        return measure_rows(self.device, self.norm, variant, self.rows, self.rows, left, right)

    def find_kth_nearest(self, k: int, stride: int) -> Array:
        return self.run_shrinking_search(
            lambda search: find_kth_distances(self.device, search, k, stride, self.tile_work)
        )

    def find_nearest(self, k: int, queries: Points | None = None) -> NearestLists:
        return self.run_shrinking_search(lambda search: find_lists(self.device, search, k, self.tile_work), queries)

    def find_spanning_forest(self, lists: NearestLists) -> Edges:
        return self.run_shrinking_search(
            lambda search: build_forest(self.tiling, search, self.points, lists, self.tile_work)
        )

    def prepare_targets(self, labels: Array) -> TargetLabels:
        self.require_float64()  # a shrinking radius compares distances with each other, which a filter cannot do
        tiling = self.tiling
        targets = TargetLabels(
            slot_labels=tiling.allocate_per_slot(np.int32), min_labels=tiling.allocate_per_item(np.int32)
        )
        arguments = tiling.tree, targets, labels, tiling.make_arrival_counters()
        self.device.launch(assignment.gather_labels, tiling.leaves, *arguments, variant=self.variant, work=2)
        return targets

    def assign(
        self, predicate: NeighborPredicate, targets: TargetLabels, queries: Points | None, nearest_only: bool
    ) -> Array:
        tiling = self.tiling if queries is None else self.build_query_tiling(queries)
        labels, search = tiling.allocate_per_row(), self.prepare_search(predicate, tiling, queries)
        arguments = targets, nearest_only, queries is None, labels
        self.launch_per_tile(assignment.assign_labels, search, *arguments, relative_work=8)
        return labels
