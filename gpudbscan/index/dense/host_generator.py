"""The scan of the generators that need no compiler. It prunes pairs of blocks, and a subclass computes the rest."""

from abc import abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from gpudbscan.index.dense.edge_generator import BlockLayout, EdgeGenerator, EdgeQuery, UnionFind
from gpudbscan.index.dense.numpy_edges import NumpyEdges, NumpyUnionFind
from gpudbscan.index.dense.schedule import Round, Schedule
from gpudbscan.kernels.dense.scheduling import EXCLUDED, NO_COMPONENT, get_turn_offset
from gpudbscan.metrics.formulas import measure_raw_pairs
from gpudbscan.metrics.metric import ZERO_ROW_REDUCED_DISTANCE

# Yields the edges of some query blocks with some target blocks, in batches of bounded size. It ignores groups
# and times.
EdgeFinder = Callable[[np.ndarray, np.ndarray], Iterator[NumpyEdges]]

MAX_ROUND_PAIRS = 1 << 16  # of blocks


def split_into_blocks(values: np.ndarray, block_size: int) -> np.ndarray:
    """Return `values` as blocks x block_size. The last value pads the last block."""
    padding = np.repeat(values[-1:], -len(values) % block_size)
    return np.concatenate([values, padding]).reshape(-1, block_size)


def list_block_pairs(schedule: Schedule, current: Round, upper_only: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the query blocks and the target blocks of a round's pairs."""
    offsets = np.array([get_turn_offset(turn, upper_only) for turn in current.turns])
    target_blocks = schedule.origins + offsets[:, None]
    is_valid = (schedule.starts <= target_blocks) & (target_blocks < schedule.stops)
    return schedule.blocks.start + np.nonzero(is_valid)[1], target_blocks[is_valid]


def correct_zero_rows(queries: BlockLayout, targets: BlockLayout, edges: NumpyEdges, reduced: np.ndarray) -> np.ndarray:
    """Correct `reduced` in place for rows of zeros under cosine, whose coordinates give only a lower bound."""
    for layout, positions in (queries, edges.queries), (targets, edges.targets):
        if layout.points.zero_row_mask is not None:
            reduced[layout.points.zero_row_mask[layout.order[positions]]] = ZERO_ROW_REDUCED_DISTANCE
    return reduced


def drop_ineligible_edges(
    queries: BlockLayout, targets: BlockLayout, query: EdgeQuery, edges: NumpyEdges
) -> NumpyEdges:
    """Drop the edges between groups, beyond the time threshold, or to rows of zeros that are beyond the limit."""
    if queries.points.group is not None and targets.points.group is not None:
        query_groups = queries.points.group[queries.order[edges.queries]]
        edges = edges.select(query_groups == targets.points.group[targets.order[edges.targets]])
    if queries.times is not None:
        edges = edges.select(queries.match_times(edges.queries, targets, edges.targets))
    if queries.points.zero_row_mask is not None or targets.points.zero_row_mask is not None:
        lower_bounds = correct_zero_rows(queries, targets, edges, np.zeros(len(edges.queries)))
        edges = edges.select(lower_bounds <= query.limits[edges.queries])
    return edges


class HostGenerator[Layout: BlockLayout](EdgeGenerator[Layout, NumpyEdges]):
    pairs_per_call: int  # of blocks, given to an `EdgeFinder` at once

    @abstractmethod
    def create_finder(self, queries: Layout, targets: Layout, query: EdgeQuery) -> EdgeFinder:
        """Prepare one round."""

    @abstractmethod
    def compute_distances(self, queries: Layout, targets: Layout, edges: NumpyEdges) -> np.ndarray:
        """Return the reduced distances of the edges' coordinates."""

    def compute_block_gaps(
        self, queries: Layout, targets: Layout, query_blocks: np.ndarray, target_blocks: np.ndarray
    ) -> np.ndarray:
        """Return a lower bound on the reduced distances within each pair of blocks."""
        return np.zeros(len(query_blocks))

    def compute_filter_thresholds(
        self, queries: Layout, targets: Layout, limits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates' reduced distances up to which a pair surely is, and may be, within each limit."""
        if not self.metric.has_raw_formula:
            return limits, limits
        coordinate_error = queries.points.coordinate_error + targets.points.coordinate_error
        accept_limits, reject_limits = self.metric.compute_filter_thresholds(limits.clip(0), coordinate_error)
        return accept_limits, np.where(limits < 0, limits, reject_limits)

    def select_block_pairs(
        self, queries: Layout, targets: Layout, query: EdgeQuery, query_blocks: np.ndarray, target_blocks: np.ndarray
    ) -> np.ndarray:
        """Return the mask of the pairs of blocks that may hold a required edge."""
        block_limits = split_into_blocks(query.limits, self.block_size).max(axis=1)
        _, block_limits = self.compute_filter_thresholds(queries, targets, block_limits)
        gaps = self.compute_block_gaps(queries, targets, query_blocks, target_blocks)
        is_required = gaps <= block_limits[query_blocks]
        if query.component_ids is not None:
            ids = split_into_blocks(query.component_ids, self.block_size)
            max_ids = ids.max(axis=1)
            is_uniform = ((ids == max_ids[:, None]) | (ids == EXCLUDED)).all(axis=1)
            block_ids = np.where(is_uniform, max_ids, NO_COMPONENT)
            query_ids, target_ids = block_ids[query_blocks], block_ids[target_blocks]
            is_required &= target_ids != EXCLUDED
            if query.upper_only or query.ranks_components:
                is_required &= (query_ids < 0) | (query_ids != target_ids)
        return np.asarray(is_required)

    def scan(
        self, queries: Layout, targets: Layout, get_query: Callable[[], EdgeQuery], blocks: range | None = None
    ) -> Iterator[NumpyEdges]:
        query = get_query()
        schedule = Schedule(queries, targets, query.upper_only, blocks)
        for current in schedule.iterate_rounds(1, max(1, MAX_ROUND_PAIRS // len(schedule.blocks))):
            query = get_query() if current.turns.start else query
            query_blocks, target_blocks = list_block_pairs(schedule, current, query.upper_only)
            is_required = self.select_block_pairs(queries, targets, query, query_blocks, target_blocks)
            query_blocks, target_blocks = query_blocks[is_required], target_blocks[is_required]
            if not (pair_count := len(query_blocks)):
                continue
            find_edges = self.create_finder(queries, targets, query)
            for start in range(0, pair_count, self.pairs_per_call):
                stop = start + self.pairs_per_call
                self.device.progress.narrow(
                    current.get_progress(start / pair_count), current.get_progress(stop / pair_count)
                )
                for edges in find_edges(query_blocks[start:stop], target_blocks[start:stop]):
                    yield drop_ineligible_edges(queries, targets, query, edges)

    def measure_pairs(
        self, queries: Layout, targets: Layout, query_positions: np.ndarray, target_positions: np.ndarray
    ) -> np.ndarray:
        return self.measure_edges(queries, targets, NumpyEdges(queries=query_positions, targets=target_positions))

    def measure_edges(self, queries: Layout, targets: Layout, edges: NumpyEdges) -> np.ndarray:
        if self.metric.has_raw_formula:
            query_rows, target_rows = queries.order[edges.queries], targets.order[edges.targets]
            reduced = measure_raw_pairs(self.metric, queries.points, query_rows, targets.points, target_rows)
        else:
            reduced = self.compute_distances(queries, targets, edges)
        return correct_zero_rows(queries, targets, edges, reduced)

    def create_union_find(self, layout: Layout, weight_sums: np.ndarray, max_retained_edges: int) -> UnionFind:
        return NumpyUnionFind(layout.order, weight_sums, max_retained_edges)
