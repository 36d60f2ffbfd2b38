"""The interfaces of the dense index. An edge generator lays points out in blocks, and yields batches of neighbor pairs.

A point's *position* is its index in that layout, and every array here is by position. Each interface has two
implementations: kernels, whose batches stay on the device, and NumPy, which needs no compiler.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.spanning import NearestLists
from gpudbscan.inputs.arrays import Array, get_array_module, to_host
from gpudbscan.kernels.dense.scheduling import EXCLUDED
from gpudbscan.metrics.metric import Metric, Points

EDGE_BYTES = 128  # an edge, with the temporaries that generators and queries make of it
BATCH_BUDGET_DIVISOR = 4  # a batch's edges take this fraction of the spare budget, which leaves room for retained ones
NO_LABEL = 2**31 - 1  # above every label


@dataclass(kw_only=True)
class BlockLayout:
    """Points laid out by a generator. Subclasses add the generator's own arrays."""

    points: Points
    order: Array  # int32: the row at each position. Their sort keys are in ascending order
    block_size: int

    def __post_init__(self) -> None:
        self.point_count = len(self.order)
        self.block_count = -(-self.point_count // self.block_size)
        times = self.points.times
        self.times: Array = None if times is None else times.values[self.order]
        # The first and last sort key of each block, on the host.
        self.first_keys = self.last_keys = np.zeros(self.block_count, np.int64)
        if self.points.group is not None or times is not None:
            starts = np.arange(self.block_count) * self.block_size
            ends = np.stack([starts, np.minimum(starts + self.block_size, self.point_count) - 1])
            keys = compute_sort_keys(self.points, self.order[ends])
            self.first_keys, self.last_keys = to_host(keys)

    def match_times(self, positions: Array, other: "BlockLayout", other_positions: Array) -> Array:
        """Return the mask of the pairs of positions that are within the time threshold. Both layouts have times."""
        assert self.points.times is not None
        return self.points.times.rule.are_within_threshold(self.times[positions], other.times[other_positions])

    def to_row_order(self, values: Array) -> Array:
        reordered = get_array_module(values).empty_like(values)
        reordered[self.order] = values
        return reordered


class EdgeQuery(NamedTuple):
    """The edges that one round of a scan must find. A generator may omit those that the optional fields rule out.

    `component_ids` is for a scan of points against themselves. It holds a point's component, NO_COMPONENT if it has
    none yet, or EXCLUDED if it is not a target. A query requires one edge to each other component, and none to its own.
    """

    limits: Array  # float64: each query's greatest reduced distance; negative where it requires no edges
    uniform_limit: float | None = None  # the value of all limits that are not negative. If None, the caller measures
    component_ids: Array | None = None
    upper_only: bool = False  # each pair once, with query < target; so a query without a component needs every edge
    nearest_count: int = 0  # if positive, each query requires only this many nearest targets
    is_symmetric: bool = False  # with `upper_only`: a pair within its target's limit is required too
    ranks_components: bool = False  # a query requires all its edges to other components, and is never EXCLUDED

    def select_required_pairs(self, queries: Array, targets: Array) -> Array:
        """Return the mask of the pairs of positions that may be required. The two arrays broadcast."""
        is_required = (self.limits[queries] >= 0) & ((queries < targets) | (not self.upper_only))
        if self.component_ids is None:
            return is_required
        query_ids, target_ids = self.component_ids[queries], self.component_ids[targets]
        return is_required & (target_ids != EXCLUDED) & ((query_ids < 0) | (query_ids != target_ids))


class HeapSet[Layout: BlockLayout](NamedTuple):
    """The max-heaps of the queries from `first_position` on. If `queries` is `targets`, none holds its own point.

    Until `EdgeGenerator.measure_heaps`, a distance may be an upper bound, and its target may be encoded.
    """

    queries: Layout
    targets: Layout
    first_position: int
    entries: NearestLists  # of target positions
    is_symmetric: bool  # as in `EdgeQuery`: an edge updates the heaps of both its ends


class EdgeBatch(ABC):
    """Pairs of a query's and a target's position. A batch from a scan is valid until the scan yields the next."""

    @abstractmethod
    def add_weights(self, weights: Array | None, weight_sums: Array) -> None:
        """Add the int64 weight of each end of an edge, or else 1, to the other end's sum."""

    @abstractmethod
    def propagate_min_labels(self, target_labels: Array, labels: Array, is_symmetric: bool = False) -> None:
        """Lower each query's int32 label to its targets', and if `is_symmetric` each target's to its queries'."""

    @abstractmethod
    def append_row_pairs(self, order: Array, pair_count: Array, pairs: Array) -> None:
        """Write `row << 32 | neighbor` for both directions of each edge from `pair_count[0]` on, and advance that."""

    @abstractmethod
    def update_nearest_labels(
        self, distances: Array, target_labels: Array, min_distances: Array, labels: Array
    ) -> None:
        """Keep each query's least (distance, label) among the targets whose label is not NO_LABEL."""

    @abstractmethod
    def update_heaps(self, distances: Array, first_position: int, heaps: NearestLists, skips_self: bool) -> None:
        """Keep each query's nearest targets, by position, in the max-heap at index `query - first_position`."""

    @abstractmethod
    def update_lightest(self, distances: Array, floors: Array, weights: Array, targets: Array) -> None:
        """Keep each query's least weight, and its target. A weight is the largest of a distance and its two floors."""


class UnionFind(ABC):
    """The components of the *selected* points: those whose weight sums reach `min_weight`. An id is the lowest row.

    It retains the edges that it cannot join yet, up to a capacity.
    """

    @abstractmethod
    def join_selected(self, edges: EdgeBatch, min_weight: int, retains: bool = False) -> None:
        """Join the ends of each edge between selected points. If `retains`, retain the other edges."""

    @abstractmethod
    def get_component_ids(self, min_weight: int, unselected_id: int) -> Array:
        """Return each point's component id as int32."""

    @abstractmethod
    def get_retained_edges(self) -> list[EdgeBatch] | None:
        """Return the retained edges, or None if they exceeded the capacity."""


class EdgeGenerator[Layout: BlockLayout, Edges: EdgeBatch](ABC):
    block_size: int  # points
    max_batch_edges: int

    def __init__(self, device: Device, metric: Metric) -> None:
        self.device, self.metric = device, metric

    @abstractmethod
    def build_layout(self, points: Points) -> Layout:
        """Lay out targets, or queries."""

    @abstractmethod
    def scan(
        self, queries: Layout, targets: Layout, get_query: Callable[[], EdgeQuery], blocks: range | None = None
    ) -> Iterator[Edges]:
        """Yield the edges from some `blocks` of queries, or from all. No pair is yielded twice.

        Each edge is within one group and within the time threshold. With a `nearest_count` it may exceed its limit.
        `get_query` is called before each round. Only the values in its arrays may differ between calls.
        """

    @abstractmethod
    def measure_pairs(self, queries: Layout, targets: Layout, query_positions: Array, target_positions: Array) -> Array:
        """Return the reduced distances between pairs of int32 positions."""

    @abstractmethod
    def measure_edges(self, queries: Layout, targets: Layout, edges: Edges) -> Array:
        """Return the reduced distances of a batch, for its own methods. The array may be longer than the batch."""

    @abstractmethod
    def create_union_find(self, layout: Layout, weight_sums: Array, max_retained_edges: int) -> UnionFind:
        """Return singleton sets. They read the caller's later changes to `weight_sums`."""

    def suggest_nearest(self, layout: Layout, positions: slice, k: int) -> Array:
        """Return at least k distinct int32 positions that are likely near each of `positions`; some may not exist."""
        shifts = self.device.copy_to_device(np.delete(np.arange(-k, k + 1, dtype=np.int32), k))
        return self.device.xp.arange(positions.start, positions.stop, dtype=np.int32)[:, None] + shifts

    def bound_distances(self, layout: Layout, left: Array, right: Array) -> Array:
        """Return upper bounds on the reduced distances between pairs of int32 positions."""
        return self.measure_pairs(layout, layout, left, right)

    def can_scan_symmetrically(self, layout: Layout) -> bool:
        """Return whether `scan` and `update_heaps` support `is_symmetric`, which halves the pairs."""
        return False

    def update_heaps(self, heaps: HeapSet[Layout], edges: Edges) -> None:
        """Insert a batch of a scan that has a `nearest_count`."""
        distances = self.measure_edges(heaps.queries, heaps.targets, edges)
        edges.update_heaps(distances, heaps.first_position, heaps.entries, skips_self=heaps.queries is heaps.targets)

    def measure_heaps(self, heaps: HeapSet[Layout], measures_all: bool) -> None:  # noqa: B027
        """Make each heap's maximum exact; or all its entries, in any order. By default they are exact already."""

    def adapt_filter(self, layout: Layout, limits: Array) -> tuple["EdgeGenerator[Layout, Edges]", Layout]:
        """Return a generator and a layout with the same positions, whose filter suits a scan with these `limits`."""
        return self, layout

    def reserve_memory(self, layout_bytes: float, min_batch_edges: int) -> int:
        """Check the budget for all that the index will allocate, and return how many edges a batch may have."""
        device, budget_per_edge = self.device, BATCH_BUDGET_DIVISOR * EDGE_BYTES
        device.check_memory_budget(layout_bytes + min_batch_edges * budget_per_edge, "the dense index")
        affordable_edges = (device.max_memory - layout_bytes) / budget_per_edge if device.max_memory else np.inf
        return max(min_batch_edges, int(min(affordable_edges, device.batch_bytes // 16)))


def compute_sort_keys(points: Points, rows: Array) -> Array:
    """Return the group of `rows`, followed by any time window. Those of neighbors differ by at most 1 window."""
    groups = None if points.group is None else points.group[rows]
    if points.times is None:
        return groups
    windows = points.times.take_rows(rows).compute_window_numbers()
    return windows if groups is None else groups.astype(np.int64) << 32 | windows


def sort_by_group_and_time(points: Points, order: Array) -> Array:
    """Return `order` as int32, stably sorted by `compute_sort_keys`."""
    if points.group is not None or points.times is not None:
        order = order[get_array_module(order).argsort(compute_sort_keys(points, order), kind="stable")]
    return order.astype(np.int32)
