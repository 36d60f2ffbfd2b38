"""Edge batches and the union-find as kernels. A batch's edge count stays on the device, and is not waited for."""

from typing import Any

import numpy as np

from gpudbscan.devices.base import DEFAULT_VARIANT, Device
from gpudbscan.index.base import make_chunk_range
from gpudbscan.index.dense.edge_generator import NO_LABEL, EdgeBatch, UnionFind
from gpudbscan.index.spanning import NearestLists
from gpudbscan.inputs.arrays import Array
from gpudbscan.kernels.dense import components, reductions
from gpudbscan.kernels.dense.adjacency import Adjacency, EdgeList
from gpudbscan.kernels.dense.components import DisjointSets
from gpudbscan.kernels.dense.reductions import Heaps
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.kernels.runtime.variant import Variant

ITEMS_PER_RESIDENT_WARP = 2  # of a strided launch on a GPU: more items balance the load, and each costs a little


def get_count_bound(device: Device, counter: Array, capacity: int) -> int:
    """Return an upper bound on a counter of the device without waiting: its value if that is free to read."""
    return min(int(counter[0]), capacity) if device.is_synchronous else capacity


def launch_strided(
    device: Device, stage: Stage, max_unit_count: int, *arguments: Any, variant: Variant = DEFAULT_VARIANT, work: float
) -> None:
    """Launch a stage that reads its unit count on the device, and whose items take every `item_count`-th unit.

    `work` is per unit. On a GPU most of `max_unit_count` may not exist, so the launch is never sliced.
    """
    if device.is_synchronous:
        device.launch(stage, range(max_unit_count), max_unit_count, *arguments, variant=variant, work=work)
    else:
        item_count = min(max_unit_count, ITEMS_PER_RESIDENT_WARP * device.parallelism)
        device.launch(stage, range(item_count), item_count, *arguments, variant=variant)


def allocate_edge_list(device: Device, capacity: int, count: Array) -> EdgeList:
    queries, targets = device.empty(capacity, np.int32), device.empty(capacity, np.int32)
    return EdgeList(capacity=capacity, count=count, queries=queries, targets=targets)


def make_heaps_record(heaps: NearestLists) -> Heaps:
    return Heaps(size=heaps.rows.shape[1], distances=heaps.reduced, targets=heaps.rows)


class KernelEdges(EdgeBatch):
    """`adjacency` is None for edges that are not sorted by query. Those serve only the methods that need no rows."""

    def __init__(self, device: Device, edge_list: EdgeList, adjacency: Adjacency | None = None) -> None:
        self.device, self.edge_list, self.adjacency = device, edge_list, adjacency
        self.max_edge_count = get_count_bound(device, edge_list.count, edge_list.capacity)

    def launch_per_edge(self, stage: Stage, *arguments: Any, variant: Variant = DEFAULT_VARIANT, work: float) -> None:
        """`work` is per edge."""
        chunk_count = -(-self.max_edge_count // LANES)
        launch_strided(self.device, stage, chunk_count, *arguments, variant=variant, work=LANES * work)

    def launch_per_query(self, stage: Stage, *arguments: Any, variant: Variant = DEFAULT_VARIANT) -> None:
        assert self.adjacency is not None
        tiles = range(self.adjacency.query_count // LANES)
        edge_work = self.max_edge_count / len(tiles) / 100 if self.device.is_synchronous else 0.0
        self.device.launch(stage, tiles, self.adjacency, *arguments, variant=variant, work=0.05 + edge_work)

    def add_weights(self, weights: Array | None, weight_sums: Array) -> None:
        stage = reductions.add_edge_weights
        self.launch_per_edge(stage, self.adjacency, weights is not None, weights, weight_sums, work=0.004)

    def propagate_min_labels(self, target_labels: Array, labels: Array, is_symmetric: bool = False) -> None:
        stage = reductions.propagate_min_labels
        self.launch_per_edge(stage, self.edge_list, is_symmetric, target_labels, labels, work=0.003)

    def append_row_pairs(self, order: Array, pair_count: Array, pairs: Array) -> None:
        self.launch_per_edge(reductions.append_row_pairs, self.edge_list, order, pair_count, pairs, work=0.003)

    def update_nearest_labels(
        self, distances: Array, target_labels: Array, min_distances: Array, labels: Array
    ) -> None:
        stage = reductions.update_nearest_labels
        self.launch_per_query(stage, distances, target_labels, NO_LABEL, min_distances, labels)

    def update_heaps(self, distances: Array, first_position: int, heaps: NearestLists, skips_self: bool) -> None:
        self.launch_per_query(reductions.update_heaps, distances, first_position, make_heaps_record(heaps), skips_self)

    def update_lightest(self, distances: Array, floors: Array, weights: Array, targets: Array) -> None:
        self.launch_per_query(reductions.update_lightest, distances, floors, weights, targets)


def make_edges(device: Device, queries: Array, targets: Array) -> KernelEdges:
    count = device.xp.full(1, len(queries), np.int64)
    return KernelEdges(device, EdgeList(capacity=len(queries), count=count, queries=queries, targets=targets))


class KernelUnionFind(UnionFind):
    def __init__(self, device: Device, order: Array, weight_sums: Array, max_retained_edges: int) -> None:
        self.device, self.order, self.weight_sums = device, order, weight_sums
        self.parent = device.xp.arange(len(order), dtype=np.int32)
        self.retained = allocate_edge_list(device, max_retained_edges, count=device.xp.zeros(1, np.int64))

    def make_sets_record(self, min_weight: int) -> DisjointSets:
        return DisjointSets(parent=self.parent, order=self.order, weight_sums=self.weight_sums, min_weight=min_weight)

    def join_selected(self, edges: EdgeBatch, min_weight: int, retains: bool = False) -> None:
        assert isinstance(edges, KernelEdges)
        sets = self.make_sets_record(min_weight)
        edges.launch_per_edge(components.join_edges, edges.edge_list, sets, retains, self.retained, work=0.005)

    def get_component_ids(self, min_weight: int, unselected_id: int) -> Array:
        point_count, sets = len(self.order), self.make_sets_record(min_weight)
        component_ids, tiles = self.device.empty(point_count, np.int32), make_chunk_range(point_count, LANES)
        stage = components.write_component_ids
        self.device.launch(stage, tiles, point_count, sets, unselected_id, component_ids, work=0.05)
        return component_ids

    def get_retained_edges(self) -> list[EdgeBatch] | None:
        is_complete = int(self.retained.count[0]) <= self.retained.capacity
        return [KernelEdges(self.device, self.retained)] if is_complete else None
