"""Generators that need no compiler: NumPy and SciPy on one pair of blocks at a time."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.dense.edge_generator import BlockLayout, EdgeQuery, sort_by_group_and_time
from gpudbscan.index.dense.host_generator import EdgeFinder, HostGenerator, split_into_blocks
from gpudbscan.index.dense.numpy_edges import NumpyEdges
from gpudbscan.index.projection import sample_points
from gpudbscan.metrics.metric import Metric, Points, raise_to_power

STATE_BYTES = 64  # for each point
MIN_BLAS_WIDTH = 6  # from this many columns on, a matrix product filters faster than the formula runs


class MatrixGenerator[Layout: BlockLayout](HostGenerator[Layout]):
    """A generator that computes a matrix of distances for each pair of blocks."""

    block_size = 256  # its float64 matrices stay in a core's cache

    def __init__(self, device: Device, metric: Metric, points: Points, threaded: bool = True) -> None:
        super().__init__(device, metric)
        row_count, self.width = points.X.shape
        layout_bytes = row_count * STATE_BYTES + 64 * self.block_size * self.width
        self.max_batch_edges = self.reserve_memory(layout_bytes, min_batch_edges=self.block_size**2 // 2)
        self.threaded = threaded and row_count > 16 * self.block_size
        self.pairs_per_call = max(1, self.max_batch_edges // self.block_size**2) if threaded else 1

    @abstractmethod
    def compute_matrix(self, A: Any, B: Any) -> np.ndarray:
        """Return the reduced distances from each row of `A` to each row of `B`."""

    def filter_pairs(
        self, A: Any, B: Any, accept_limits: np.ndarray, reject_limits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of the pairs that surely are, and that may be, neighbors. The limits are by row of `A`."""
        reduced = self.compute_matrix(A, B)
        is_accepted = reduced <= accept_limits[:, None]
        return is_accepted, reduced <= reject_limits[:, None] if self.metric.has_raw_formula else is_accepted

    def take_rows(self, layout: Layout, positions: Any) -> Any:
        return layout.points.X[layout.order[positions]]

    def create_finder(self, queries: Layout, targets: Layout, query: EdgeQuery) -> EdgeFinder:
        accept_limits, reject_limits = self.compute_filter_thresholds(queries, targets, query.limits)

        def find_pair_edges(block_pair: tuple[int, int]) -> NumpyEdges:
            rows, columns = (slice(block * self.block_size, (block + 1) * self.block_size) for block in block_pair)
            A, B = self.take_rows(queries, rows), self.take_rows(targets, columns)
            is_required = query.select_required_pairs(
                rows.start + np.arange(A.shape[0])[:, None], columns.start + np.arange(B.shape[0])
            )
            with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                is_accepted, is_candidate = self.filter_pairs(A, B, accept_limits[rows], reject_limits[rows])
            candidates = np.flatnonzero(is_required & is_candidate)
            row_indices, column_indices = np.divmod(candidates, B.shape[0])
            edges = NumpyEdges(queries=rows.start + row_indices, targets=columns.start + column_indices)
            if is_candidate is is_accepted or (is_neighbor := is_accepted.take(candidates)).all():
                return edges
            uncertain = edges.select(~is_neighbor)
            is_neighbor[~is_neighbor] = (
                self.measure_edges(queries, targets, uncertain) <= query.limits[uncertain.queries]
            )
            return edges.select(is_neighbor)

        def find_edges(query_blocks: np.ndarray, target_blocks: np.ndarray) -> Iterator[NumpyEdges]:
            block_pairs = zip(query_blocks.tolist(), target_blocks.tolist(), strict=True)
            map_pairs = self.device.map if self.threaded else map
            parts = list(map_pairs(find_pair_edges, block_pairs))
            yield NumpyEdges(
                queries=np.concatenate([part.queries for part in parts], dtype=np.int32),
                targets=np.concatenate([part.targets for part in parts], dtype=np.int32),
            )

        return find_edges

    def compute_distances(self, queries: Layout, targets: Layout, edges: NumpyEdges) -> np.ndarray:
        reduced, by_query = np.empty(len(edges.queries)), np.argsort(edges.queries, kind="stable")
        query_starts = np.flatnonzero(np.diff(edges.queries[by_query])) + 1
        run_starts = np.union1d(query_starts, np.arange(0, len(reduced), 16 * self.block_size))
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            for run in np.split(by_query, run_starts.astype(int))[1:]:
                A, B = self.take_rows(queries, edges.queries[run[:1]]), self.take_rows(targets, edges.targets[run])
                reduced[run] = self.compute_matrix(A, B)[0]
        return reduced


class UnsortedGenerator(MatrixGenerator[BlockLayout]):
    def build_layout(self, points: Points) -> BlockLayout:
        order = sort_by_group_and_time(points, np.arange(points.X.shape[0]))
        return BlockLayout(points=points, order=order, block_size=self.block_size)


class LibraryGenerator(UnsortedGenerator):
    def compute_matrix(self, A: Any, B: Any) -> np.ndarray:
        return np.asarray(self.metric.formula(A, B))


class NumpyBitsGenerator(UnsortedGenerator):
    def take_rows(self, layout: BlockLayout, positions: Any) -> Any:
        return (super().take_rows(layout, positions) != 0).astype(np.float32 if self.width < 2**24 else np.float64)

    def compute_matrix(self, A: Any, B: Any) -> np.ndarray:
        overlaps = (A @ B.T).astype(np.float64)  # sums of ones are exact
        differences = A.sum(axis=1)[:, None] - 2 * overlaps + B.sum(axis=1)
        return np.asarray(self.metric.formula(overlaps, differences, self.width))


def reduce_columns(metric: Metric, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """Evaluate the defining formula on arrays whose first axis is the columns."""
    p, period, reduced = metric.p, metric.period, np.zeros(np.broadcast_shapes(A.shape, B.shape)[1:])
    for column, (a, b) in enumerate(zip(A, B, strict=True)):
        gap = np.abs(a - b)
        if period is not None and period[column]:
            np.minimum(gap, period[column] - gap, out=gap)
        if p == np.inf:
            np.maximum(reduced, gap, out=reduced)
        else:
            reduced += raise_to_power(gap, p)
    return reduced


@dataclass(kw_only=True)
class SortedLayout(BlockLayout):
    lower_bounds: np.ndarray  # of each block, on the sort axis
    upper_bounds: np.ndarray


class NumpyNormGenerator(MatrixGenerator[SortedLayout]):
    """Rows are sorted along one axis, so that blocks far apart on it are skipped."""

    def __init__(self, device: Device, metric: Metric, points: Points) -> None:
        super().__init__(device, metric, points)
        sample = np.sort(sample_points(points, 64), axis=0) / 2  # halved, so that differences cannot overflow
        self.sort_axis = int((sample[len(sample) * 3 // 4] - sample[len(sample) // 4]).argmax())

    def build_layout(self, points: Points) -> SortedLayout:
        coordinates = points.X[:, self.sort_axis].astype(np.float64) * (1.0 if points.scale is None else points.scale)
        order = sort_by_group_and_time(points, np.argsort(coordinates))
        blocks = split_into_blocks(coordinates[order], self.block_size)
        return SortedLayout(
            points=points,
            order=order,
            block_size=self.block_size,
            lower_bounds=blocks.min(axis=1),
            upper_bounds=blocks.max(axis=1),
        )

    def compute_block_gaps(
        self, queries: SortedLayout, targets: SortedLayout, query_blocks: np.ndarray, target_blocks: np.ndarray
    ) -> np.ndarray:
        """The bound is one term of the defining formula, which is monotone as rounded, apart from `pow`."""
        if self.metric.period is not None:
            return super().compute_block_gaps(queries, targets, query_blocks, target_blocks)
        with np.errstate(over="ignore"):
            above = queries.lower_bounds[query_blocks] - targets.upper_bounds[target_blocks]
            below = targets.lower_bounds[target_blocks] - queries.upper_bounds[query_blocks]
            gaps = np.maximum(above, below).clip(0)
            return np.asarray(reduce_columns(self.metric, gaps[None], np.zeros((1, 1))) * (1 - 1e-9))

    def take_rows(self, layout: SortedLayout, positions: Any) -> Any:
        rows = super().take_rows(layout, positions).astype(np.float64)
        return rows if layout.points.scale is None else rows * layout.points.scale[layout.order[positions], None]

    def compute_matrix(self, A: Any, B: Any) -> np.ndarray:
        return reduce_columns(self.metric, A.T[:, :, None], np.ascontiguousarray(B.T)[:, None])

    def filter_pairs(
        self, A: Any, B: Any, accept_limits: np.ndarray, reject_limits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.metric.p != 2 or self.metric.period is not None or self.width < MIN_BLAS_WIDTH:
            return super().filter_pairs(A, B, accept_limits, reject_limits)
        # Centering, the squares and the product each err by under `width + 2` roundings of |a|² + |b|², in any order,
        # and so does the defining formula. An overflow gives NaN, which stays uncertain.
        a, b = A - B[0], B - B[0]
        squared_norms = np.einsum("ij,ij->i", a, a)[:, None] + np.einsum("ij,ij->i", b, b)
        estimates = squared_norms - 2 * (a @ b.T)
        error_bound = squared_norms * ((self.width + 8) * 2.0**-50) + 1e-305
        is_accepted = estimates + error_bound < accept_limits[:, None]
        return is_accepted, ~(estimates - error_bound > reject_limits[:, None])

    def compute_distances(self, queries: SortedLayout, targets: SortedLayout, edges: NumpyEdges) -> np.ndarray:
        reduced, step = np.empty(len(edges.queries)), self.block_size * max(4, 256 // self.width)
        with np.errstate(over="ignore"):
            for start in range(0, len(reduced), step):
                part = slice(start, start + step)
                A, B = self.take_rows(queries, edges.queries[part]), self.take_rows(targets, edges.targets[part])
                reduced[part] = reduce_columns(self.metric, A.T, B.T)
        return reduced
