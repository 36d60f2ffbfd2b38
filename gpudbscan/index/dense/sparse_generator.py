"""Sparse rows, never made dense. A sparse product filters, and the defining formula runs on what passes.

With features f = x for Euclidean distance, and f = sqrt|x| for Manhattan, the reduced distance is at least
|f|² + |g|² - 2fg. The product's cost is in the frequent columns, so each query omits its most frequent while they
could not make a neighbor by themselves; what they might have added is bounded by Cauchy-Schwarz.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpudbscan.devices.base import Device
from gpudbscan.index.dense.edge_generator import BlockLayout, EdgeQuery, sort_by_group_and_time
from gpudbscan.index.dense.host_generator import EdgeFinder, HostGenerator, correct_zero_rows
from gpudbscan.index.dense.numpy_edges import NumpyEdges
from gpudbscan.metrics.metric import Metric, Points
from gpudbscan.metrics.transforms import sum_by_row

MIN_BLOCK_SIZE, MAX_BLOCK_COUNT = 1024, 16  # each block of targets stores an index over all columns in use
OMITTED_FRACTION = 0.6  # of the greatest norm that may be omitted: more makes the product cheaper and the filter weaker
RELATIVE_ERROR = 1e-9  # of |f|² + |g|²: above the rounding error of sums of a million terms, and of cosine


@dataclass(kw_only=True)
class SparseLayout(BlockLayout):
    rows: Any  # scaled
    features: Any  # in the targets' columns, which are numbered from the most frequent
    squared_norms: np.ndarray  # |f|²
    transposed_blocks: dict[int, Any] = field(default_factory=dict)

    def get_transposed_block(self, block: int) -> Any:
        if block not in self.transposed_blocks:
            rows = slice(block * self.block_size, (block + 1) * self.block_size)
            self.transposed_blocks[block] = self.features[rows].T.tocsr()
        return self.transposed_blocks[block]


class PrunedFeatures(NamedTuple):
    """The queries' features without their most frequent columns."""

    features: Any
    omitted_norms: np.ndarray
    must_overlap: np.ndarray  # whether each neighbor of a query must share one of its remaining columns


def prune_features(queries: SparseLayout, targets: SparseLayout, limits: np.ndarray) -> PrunedFeatures:
    features, squared_norms = queries.features.copy(), queries.squared_norms * (1 - 2 * RELATIVE_ERROR)
    worst_norms = np.sqrt((squared_norms - limits).clip(targets.squared_norms.min(), targets.squared_norms.max()))
    margins = squared_norms + worst_norms * worst_norms * (1 - 2 * RELATIVE_ERROR) - limits
    allowed_norms = OMITTED_FRACTION * np.where(margins > 0, margins / (2 * worst_norms + 1e-300), 0.0)
    entry_rows = np.repeat(np.arange(len(squared_norms)), np.diff(features.indptr))
    fractions = np.cumsum(np.nan_to_num(features.data**2 / queries.squared_norms[entry_rows], posinf=1.0))
    fractions -= np.append(0.0, fractions)[features.indptr[:-1]][entry_rows]  # now cumulative within each row
    is_omitted = fractions < (allowed_norms**2 / queries.squared_norms)[entry_rows]
    omitted_norms = np.sqrt(np.bincount(entry_rows[is_omitted], features.data[is_omitted] ** 2, len(squared_norms)))
    features.data[is_omitted] = 0
    features.eliminate_zeros()
    must_overlap = (margins > 0) & (omitted_norms <= allowed_norms * 1.01) & (margins < np.inf)
    return PrunedFeatures(features=features, omitted_norms=omitted_norms, must_overlap=must_overlap)


class SparseGenerator(HostGenerator[SparseLayout]):
    pairs_per_call = 1

    def __init__(self, device: Device, metric: Metric, points: Points) -> None:
        super().__init__(device, metric)
        X = points.X
        self.block_size = max(MIN_BLOCK_SIZE, -(-X.shape[0] // MAX_BLOCK_COUNT))
        self.columns, frequencies = np.unique(X.indices, return_counts=True)
        self.column_ranks = np.argsort(np.argsort(-frequencies, kind="stable")).astype(X.indices.dtype)
        layout_bytes = 96 * (X.shape[0] + X.nnz) + 8 * MAX_BLOCK_COUNT * len(self.columns)
        edges_of_all_threads = self.reserve_memory(layout_bytes, min_batch_edges=self.block_size)
        self.max_batch_edges = max(self.block_size, edges_of_all_threads // device.threads)

    def build_layout(self, points: Points) -> SparseLayout:
        order = sort_by_group_and_time(points, np.arange(points.X.shape[0]))
        rows = points.X[order]
        if points.scale is not None:
            rows.data *= np.repeat(points.scale[order], np.diff(rows.indptr))
        values = rows.data.copy() if self.metric.p == 2 else np.sqrt(abs(rows.data))
        with np.errstate(over="ignore"):
            squared_norms = sum_by_row(values * values, rows.indptr)
        if points.zero_row_mask is not None:  # as far from every row as a unit row that shares no column
            squared_norms[points.zero_row_mask[order]] = 1.0
        column_indices = np.searchsorted(self.columns, rows.indices)
        values[np.append(self.columns, -1)[column_indices] != rows.indices] = 0  # a column that no target has
        ranks = np.append(self.column_ranks, len(self.columns))[column_indices]
        features = csr_array((values, ranks, rows.indptr.copy()), (len(order), len(self.columns) + 1))
        features.eliminate_zeros()
        features.sort_indices()
        return SparseLayout(
            points=points,
            order=order,
            block_size=self.block_size,
            rows=rows,
            features=features,
            squared_norms=squared_norms,
        )

    def create_finder(self, queries: SparseLayout, targets: SparseLayout, query: EdgeQuery) -> EdgeFinder:
        with np.errstate(all="ignore"):
            pruned = prune_features(queries, targets, query.limits)
        accept_limits, reject_limits = self.compute_filter_thresholds(queries, targets, query.limits)
        target_norms = np.sqrt(targets.squared_norms)

        def compute_lower_bounds(rows: np.ndarray, columns: np.ndarray, products: np.ndarray) -> np.ndarray:
            squared_norms = (queries.squared_norms[rows] + targets.squared_norms[columns]) * (1 - RELATIVE_ERROR)
            return squared_norms - 2 * (products + pruned.omitted_norms[rows] * target_norms[columns])

        def find_candidates(rows: np.ndarray, block: int) -> NumpyEdges:
            products, first_target = (
                pruned.features[rows] @ targets.get_transposed_block(block),
                block * self.block_size,
            )
            if pruned.must_overlap[rows[0]]:
                edges = NumpyEdges(
                    queries=np.repeat(rows, np.diff(products.indptr)), targets=products.indices + first_target
                )
                bounds = compute_lower_bounds(edges.queries, edges.targets, products.data)
                return edges.select(~(bounds > query.limits[edges.queries]))
            columns = np.arange(first_target, first_target + products.shape[1])
            bounds, limits = compute_lower_bounds(rows[:, None], columns, products.toarray()), query.limits[rows]
            if 0 < (k := query.nearest_count) < len(columns) and queries.points.group is None and queries.times is None:
                nearest = np.argpartition(bounds, k, axis=1)[:, : k + 1] + first_target
                reduced = self.measure_pairs(queries, targets, np.repeat(rows, k + 1), nearest.ravel())
                limits = np.minimum(limits, reduced.reshape(nearest.shape).max(axis=1))
            row_indices, column_indices = np.nonzero(~(bounds > limits[:, None]))
            return NumpyEdges(queries=rows[row_indices], targets=column_indices + first_target)

        def is_within_limit(edges: NumpyEdges) -> np.ndarray:
            reduced = correct_zero_rows(queries, targets, edges, self.compute_distances(queries, targets, edges))
            is_uncertain = (reduced > accept_limits[edges.queries]) & (reduced <= reject_limits[edges.queries])
            if is_uncertain.any():
                reduced[is_uncertain] = self.measure_edges(queries, targets, edges.select(is_uncertain))
            return np.asarray(reduced <= query.limits[edges.queries])

        def find_run_edges(rows: np.ndarray, block: int) -> NumpyEdges:
            with np.errstate(all="ignore"):
                edges = find_candidates(rows, block)
                edges = edges.select(query.select_required_pairs(edges.queries, edges.targets))
                edges = edges.select(is_within_limit(edges))
            return NumpyEdges(queries=edges.queries.astype(np.int32), targets=edges.targets.astype(np.int32))

        def find_edges(query_blocks: np.ndarray, target_blocks: np.ndarray) -> Iterator[NumpyEdges]:
            start, block = int(query_blocks[0]) * self.block_size, int(target_blocks[0])
            rows = np.arange(start, min(start + self.block_size, queries.point_count))
            features, must_overlap = pruned.features[start : start + self.block_size], pruned.must_overlap[rows]
            column_frequencies = np.diff(targets.get_transposed_block(block).indptr)
            term_offsets = np.append(0, np.cumsum(column_frequencies[features.indices]))
            term_counts = np.diff(term_offsets[features.indptr]).clip(1, self.block_size)
            entry_counts = np.where(must_overlap, term_counts, self.block_size)
            runs = [
                run
                for mask in (must_overlap, ~must_overlap)
                if mask.any()
                for run in self.split_into_runs(rows[mask], entry_counts[mask])
            ]
            thread_count = self.device.threads
            for first in range(0, len(runs), thread_count):
                yield from self.device.map(lambda run: find_run_edges(run, block), runs[first : first + thread_count])

        return find_edges

    def split_into_runs(self, indices: np.ndarray, entry_counts: np.ndarray) -> list[np.ndarray]:
        """Split `indices` into runs of about `max_batch_edges` entries, and into at least one run per thread."""
        ends = np.cumsum(entry_counts)
        run_entries = min(self.max_batch_edges, max(1 << 15, int(ends[-1]) // self.device.threads + 1))
        return np.split(indices, np.flatnonzero(np.diff(ends // run_entries)) + 1)

    def compute_distances(self, queries: SparseLayout, targets: SparseLayout, edges: NumpyEdges) -> np.ndarray:
        A, B, reduced = queries.rows, targets.rows, np.empty(len(edges.queries))
        query_lengths = A.indptr[edges.queries + 1] - A.indptr[edges.queries]
        entry_counts = query_lengths + B.indptr[edges.targets + 1] - B.indptr[edges.targets] + 1
        for run in self.split_into_runs(np.arange(len(reduced)), entry_counts) if len(reduced) else ():
            gaps = A[edges.queries[run]] - B[edges.targets[run]]
            with np.errstate(over="ignore"):
                terms = gaps.data * gaps.data if self.metric.p == 2 else abs(gaps.data)
            reduced[run] = sum_by_row(terms, gaps.indptr)
        return reduced
