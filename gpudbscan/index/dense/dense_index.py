"""The dense index, for many dimensions or any metric: every query is a reduction over a stream of edges.

One scan sums neighborhood weights, and joins two points as soon as both are known to be selected. It retains only the
other edges, of which an unweighted point has fewer than the threshold. If even those do not fit, the later steps scan
again. Arrays are by position until a query returns them.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.devices.base import UNCHECKED_ALLOCATION_BYTES, Device
from gpudbscan.index.base import UNBOUNDED_WEIGHT, Labeling, NeighborIndex, NeighborPredicate
from gpudbscan.index.dense.edge_generator import EDGE_BYTES, NO_LABEL, EdgeBatch, EdgeGenerator, EdgeQuery, UnionFind
from gpudbscan.index.dense.forest import ForestSearch
from gpudbscan.index.dense.nearest import NearestSearch, list_nearest
from gpudbscan.index.spanning import Edges, NearestLists
from gpudbscan.inputs.arrays import Array
from gpudbscan.inputs.validation import CoreThreshold
from gpudbscan.kernels.dense.scheduling import EXCLUDED, NO_COMPONENT
from gpudbscan.metrics.metric import Metric, Points

MAX_RETAINED_EDGES_PER_POINT = 64  # so that memory is linear even where the budget would allow more
RETAINED_EDGE_BYTES = 8


class DenseSelection(NamedTuple):
    """The selected points, and after `connect_selected` their components."""

    predicate: NeighborPredicate
    min_weight: int
    selected_mask: Array
    neighbor_counts: Array | None  # exact for the points that are not selected; None if the points have weights
    union_find: UnionFind
    retained_edges: list[EdgeBatch] | None  # the edges that the first scan did not join; None if they did not fit


class DenseNumbering(NamedTuple):
    components: DenseSelection
    component_ids: Array  # each component's lowest row; the row count for a point that is not selected
    numbers: Array  # by component id; the last is -1
    component_count: Array


class DenseIndex(NeighborIndex):
    name = "dense"

    def __init__(self, device: Device, metric: Metric, points: Points, generator: EdgeGenerator[Any, Any]) -> None:
        super().__init__(device, metric, points)
        self.xp, self.generator = device.xp, generator
        self.layout = generator.build_layout(points)

    def scan_neighbors(
        self,
        predicate: NeighborPredicate,
        get_query_mask: Callable[[], Array] | None = None,
        get_component_ids: Callable[[], Array] | None = None,
        upper_only: bool = True,
    ) -> Iterator[EdgeBatch]:
        """Yield the edges from the points of each round's mask, or from all. The rest is as in `EdgeQuery`."""
        xp, limit = self.xp, predicate.reduced_eps
        full_limits = xp.full(self.row_count, limit, np.float64)

        def get_query() -> EdgeQuery:
            limits = xp.where(get_query_mask(), full_limits, -1.0) if get_query_mask else full_limits
            component_ids = get_component_ids() if get_component_ids else None
            return EdgeQuery(limits=limits, uniform_limit=limit, component_ids=component_ids, upper_only=upper_only)

        return self.generator.scan(self.layout, self.layout, get_query)

    def start_weight_sums(self, threshold: CoreThreshold) -> tuple[Array | None, Array, int]:
        """Return the weights, each point's sum of its own weight, and the sum after which it needs no more."""
        early_exit_weight = threshold.min_weight if threshold.is_monotone else UNBOUNDED_WEIGHT
        if threshold.weights is None:
            return None, self.xp.ones(self.row_count, np.int64), early_exit_weight
        weights = self.device.copy_to_device(threshold.weights)[self.layout.order]
        return weights, weights.copy(), early_exit_weight

    def get_max_retained_edges(self, threshold: CoreThreshold) -> int:
        edges_per_point = threshold.min_weight if threshold.weights is None else MAX_RETAINED_EDGES_PER_POINT
        edge_count = self.row_count * min(edges_per_point, MAX_RETAINED_EDGES_PER_POINT)
        if self.device.max_memory:
            return min(edge_count, self.generator.max_batch_edges * EDGE_BYTES // RETAINED_EDGE_BYTES)
        if edge_count * RETAINED_EDGE_BYTES > UNCHECKED_ALLOCATION_BYTES:
            return min(edge_count, self.device.get_memory_budget() // (4 * RETAINED_EDGE_BYTES))
        return edge_count

    def select_by_weight(self, predicate: NeighborPredicate, threshold: CoreThreshold) -> DenseSelection:
        weights, weight_sums, early_exit_weight = self.start_weight_sums(threshold)
        union_find = self.generator.create_union_find(self.layout, weight_sums, self.get_max_retained_edges(threshold))

        def get_component_ids() -> Array:
            return union_find.get_component_ids(early_exit_weight, unselected_id=NO_COMPONENT)

        for edges in self.scan_neighbors(predicate, get_component_ids=get_component_ids):
            edges.add_weights(weights, weight_sums)
            union_find.join_selected(edges, early_exit_weight, retains=True)
        return DenseSelection(
            predicate=predicate,
            min_weight=threshold.min_weight,
            selected_mask=weight_sums >= threshold.min_weight,
            neighbor_counts=weight_sums if weights is None else None,
            union_find=union_find,
            retained_edges=union_find.get_retained_edges(),
        )

    def connect_selected(self, selection: DenseSelection) -> DenseSelection:
        union_find, min_weight = selection.union_find, selection.min_weight
        batches: Iterable[EdgeBatch] | None = selection.retained_edges
        if batches is None:
            batches = self.scan_neighbors(
                selection.predicate,
                get_query_mask=lambda: selection.selected_mask,
                get_component_ids=lambda: union_find.get_component_ids(min_weight, unselected_id=EXCLUDED),
            )
        for edges in batches:
            union_find.join_selected(edges, min_weight)
        return selection

    def number_components(self, components: DenseSelection) -> DenseNumbering:
        order = self.layout.order
        component_ids = components.union_find.get_component_ids(components.min_weight, unselected_id=self.row_count)
        is_lowest_row = self.xp.zeros(self.row_count + 1, np.int64)
        is_lowest_row[order] = component_ids == order
        cumulative_counts = is_lowest_row.cumsum()
        numbers = cumulative_counts - 1
        numbers[-1:] = -1
        return DenseNumbering(
            components=components, component_ids=component_ids, numbers=numbers, component_count=cumulative_counts[-1]
        )

    def find_lowest_adjacent_ids(self, numbering: DenseNumbering) -> Array:
        """Return each point's lowest component id among itself and its neighbors, which has the lowest number too."""
        components, lowest_ids = numbering.components, numbering.component_ids.copy()
        batches: Iterable[EdgeBatch] | None = components.retained_edges
        is_symmetric = True
        if batches is None:
            batches, is_symmetric = self.scan_adjacent(components, lowest_ids)
        for edges in batches:
            edges.propagate_min_labels(numbering.component_ids, lowest_ids, is_symmetric)
        return lowest_ids

    def scan_adjacent(self, components: DenseSelection, lowest_ids: Array) -> tuple[Iterator[EdgeBatch], bool]:
        """Return a scan of the edges between selected and other points, and whether its queries are the selected.

        The queries are the smaller of the two sets.
        """
        selected_mask, other_mask = components.selected_mask, ~components.selected_mask
        if components.neighbor_counts is not None:
            other_mask &= components.neighbor_counts > 1
        if starts_from_selected := bool(selected_mask.sum() < other_mask.sum()):
            target_ids = self.xp.where(other_mask, np.int32(NO_COMPONENT), np.int32(EXCLUDED))
        else:
            target_ids = components.union_find.get_component_ids(components.min_weight, unselected_id=EXCLUDED)
        min_id = lowest_ids.min()  # a point that has reached it is done
        batches = self.scan_neighbors(
            components.predicate,
            get_query_mask=lambda: selected_mask if starts_from_selected else other_mask & (lowest_ids > min_id),
            get_component_ids=lambda: target_ids,
            upper_only=False,
        )
        return batches, starts_from_selected

    def label_points(self, numbering: DenseNumbering, label_adjacent: bool) -> Labeling:
        component_ids = self.find_lowest_adjacent_ids(numbering) if label_adjacent else numbering.component_ids
        return Labeling(
            labels=self.layout.to_row_order(numbering.numbers[component_ids]),
            selected_mask=self.layout.to_row_order(numbering.components.selected_mask),
            component_count=numbering.component_count,
        )

    def count_neighbors(self, predicate: NeighborPredicate) -> Array:
        counts = self.xp.ones(self.row_count, np.int64)
        for edges in self.scan_neighbors(predicate):
            edges.add_weights(None, counts)
        return self.layout.to_row_order(counts)

    def sum_neighbor_weights(self, predicate: NeighborPredicate, threshold: CoreThreshold) -> Array:
        weights, weight_sums, early_exit_weight = self.start_weight_sums(threshold)

        def get_component_ids() -> Array:
            """The finished points count as one component, so the edges between them are skipped."""
            return self.xp.where(weight_sums >= early_exit_weight, np.int32(0), np.int32(NO_COMPONENT))

        for edges in self.scan_neighbors(predicate, get_component_ids=get_component_ids):
            edges.add_weights(weights, weight_sums)
        return self.layout.to_row_order(weight_sums)

    def list_neighbors(self, predicate: NeighborPredicate, offsets: Array) -> Array:
        pairs, rows = self.device.empty(int(offsets[-1]), np.int64), self.xp.arange(self.row_count, dtype=np.int64)
        pairs[: self.row_count] = rows << 32 | rows
        pair_count = self.xp.full(1, self.row_count, np.int64)
        for edges in self.scan_neighbors(predicate):
            edges.append_row_pairs(self.layout.order, pair_count, pairs)
        return pairs

    def measure_positions(self, left: Array, right: Array) -> Array:
        """Return the reduced distances between pairs of positions. An undefined distance is infinite."""
        reduced = self.generator.measure_pairs(self.layout, self.layout, left, right)
        return self.xp.where(reduced == reduced, reduced, np.inf)

    def measure_pairs(self, left: Array, right: Array) -> Array:
        positions = self.layout.to_row_order(self.xp.arange(self.row_count, dtype=np.int32))
        return self.xp.where(left == right, 0.0, self.measure_positions(positions[left], positions[right]))

    def find_kth_nearest(self, k: int, stride: int) -> Array:
        reduced, query_mask = self.xp.zeros(self.row_count), None if stride == 1 else self.layout.order % stride == 0
        search = NearestSearch(self.generator, queries=self.layout, targets=self.layout, query_mask=query_mask)
        for positions, heaps in search.iterate_heaps(k - 1, needs_targets=False) if k > 1 else ():
            reduced[positions] = heaps.reduced[:, 0]
        return self.layout.to_row_order(reduced)[::stride].copy()

    def find_nearest(self, k: int, queries: Points | None = None) -> NearestLists:
        query_layout = self.layout if queries is None else self.generator.build_layout(queries)
        return list_nearest(NearestSearch(self.generator, queries=query_layout, targets=self.layout), k)

    def find_spanning_forest(self, lists: NearestLists) -> Edges:
        return ForestSearch(self.generator, self.layout, lists).find_forest()

    def prepare_targets(self, labels: Array) -> Array:
        """Return the labels by position, with NO_LABEL for a point that is not a target."""
        return self.xp.where(labels < 0, NO_LABEL, labels)[self.layout.order].astype(np.int32)

    def assign(self, predicate: NeighborPredicate, targets: Array, queries: Points | None, nearest_only: bool) -> Array:
        xp, generator, target_labels = self.xp, self.generator, targets
        if queries is None:
            query_layout, labels = self.layout, target_labels.copy()
            component_ids = xp.where(target_labels < NO_LABEL, np.int32(NO_COMPONENT), np.int32(EXCLUDED))
        else:
            query_layout, component_ids = generator.build_layout(queries), None
            labels = xp.full(query_layout.point_count, NO_LABEL, np.int32)
        limits, lowest_label = xp.where(labels < NO_LABEL, -1.0, predicate.reduced_eps), target_labels.min()

        def get_query() -> EdgeQuery:
            if nearest_only:
                return EdgeQuery(limits=limits.copy(), component_ids=component_ids)
            return EdgeQuery(
                limits=xp.where(labels == lowest_label, -1.0, limits),
                uniform_limit=predicate.reduced_eps,
                component_ids=component_ids,
            )

        for edges in generator.scan(query_layout, self.layout, get_query):
            if nearest_only:
                distances = generator.measure_edges(query_layout, self.layout, edges)
                edges.update_nearest_labels(distances, target_labels, limits, labels)
            else:
                edges.propagate_min_labels(target_labels, labels)
        return query_layout.to_row_order(xp.where(labels < NO_LABEL, labels, -1).astype(np.int64))
