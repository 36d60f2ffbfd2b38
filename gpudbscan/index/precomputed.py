"""An index over a matrix of distances, dense or sparse, as a directed graph: row i lists i's neighbors. CPU only.

scikit-learn starts a component at each unlabeled selected point in row order, which takes all that it reaches through
selected points. So a point belongs to the lowest selected row that reaches it. That is a shortest path: from a source
vertex whose edge to each selected point costs that point's row, along edges that cost nothing.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from gpudbscan.devices.base import Device
from gpudbscan.errors import InvalidValueError
from gpudbscan.index import spanning
from gpudbscan.index.base import Labeling, NeighborIndex, NeighborPredicate
from gpudbscan.index.spanning import NO_ROW, Edges, NearestLists
from gpudbscan.inputs.arrays import HOST_BLOCK_ELEMENTS, Array, is_sparse, iterate_row_blocks
from gpudbscan.inputs.validation import CoreThreshold
from gpudbscan.metrics.metric import Metric, Points

EDGE_BYTES = 32  # in the graph of the selected points, with SciPy's copy
VERTEX_BYTES = 64
SYMMETRY_TOLERANCE = 1e-5  # relative: above the rounding of distances that were computed in float32


class Entries(NamedTuple):
    """Matrix entries in coordinate format."""

    rows: Array
    columns: Array
    values: Array


class MatrixSelection(NamedTuple):
    predicate: NeighborPredicate
    selected_mask: Array
    neighbor_counts: Array


class MatrixComponents(NamedTuple):
    selected_mask: Array
    root_rows: Array  # float64: the lowest selected row that reaches each point, or infinity


class MatrixNumbering(NamedTuple):
    components: MatrixComponents
    sorted_roots: Array  # a component's number is the position of its root in this


def check_distances(distances: Any, column_count: int) -> None:
    if distances.shape[1] != column_count:
        raise ValueError(
            f"precomputed distances need a column for each of the {column_count} points; got shape {distances.shape}"
        )
    if distances.min() < 0:
        row, column = np.unravel_index(distances.argmin(), distances.shape)
        raise InvalidValueError(
            f"precomputed distances must not be negative; got {distances[row, column]}",
            row=int(row),
            column=int(column),
            advice="pass distances, not similarities",
        )


def check_symmetric(distances: Any) -> None:
    """Refuse a square matrix that differs from its transpose by more than rounding, or stores other entries."""
    requirement = "The precomputed distance matrix of a hierarchy must be symmetric"  # it starts as scikit-learn's does
    if distances.shape[0] != distances.shape[1]:
        raise ValueError(f"{requirement}, but X has shape {distances.shape}")
    check_distances(distances, distances.shape[0])
    if is_sparse(distances):
        transposed = distances.T.tocsr()
        has_one_pattern = np.array_equal(distances.indptr, transposed.indptr) and np.array_equal(
            distances.indices, transposed.indices
        )
        is_symmetric = has_one_pattern and np.allclose(distances.data, transposed.data, SYMMETRY_TOLERANCE, 0.0)
    else:
        tolerance = SYMMETRY_TOLERANCE, SYMMETRY_TOLERANCE**2 * float(distances.max())
        blocks = iterate_row_blocks(distances)
        is_symmetric = all(np.allclose(distances[rows], distances[:, rows].T, *tolerance) for rows in blocks)
    if not is_symmetric:
        raise ValueError(f"{requirement}, but the values of X and X.T differ; pass their elementwise maximum")


def store_diagonal(distances: Any) -> Any:
    """Return a sparse matrix with a stored 0 wherever its diagonal is missing. Adding matrices drops stored zeros."""
    entries = distances.tocoo()
    diagonal = np.arange(distances.shape[0], dtype=distances.indices.dtype)
    coordinates = np.append(entries.row, diagonal), np.append(entries.col, diagonal)
    return csr_array((np.append(entries.data, np.zeros(len(diagonal))), coordinates), distances.shape)


def find_entries_within(block: Any, reduced_eps: float) -> Entries:
    if is_sparse(block):
        is_near = block.data <= reduced_eps
        rows = np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))
        return Entries(rows=rows[is_near], columns=block.indices[is_near], values=block.data[is_near])
    flat_indices = np.flatnonzero(block <= np.float64(reduced_eps))
    rows, columns = np.divmod(flat_indices, block.shape[1])
    return Entries(rows=rows, columns=columns, values=block.ravel()[flat_indices].astype(np.float64))


class PrecomputedIndex(NeighborIndex):
    """If not `is_square`, the points are only targets for `assign`, whose queries hold the distances."""

    name = "dense"

    def __init__(self, device: Device, metric: Metric, points: Points, is_square: bool = True) -> None:
        if is_square:
            check_distances(points.X, points.X.shape[0])
            if is_sparse(points.X):
                points = points._replace(X=store_diagonal(points.X))
        super().__init__(device, metric, points)

    def iterate_entries(self, predicate: NeighborPredicate, queries: Points | None = None) -> Iterator[Entries]:
        """Yield the entries that satisfy `predicate`, in row order and in batches of whole rows."""
        queries = queries or self.points
        distances = queries.X.tocsr() if is_sparse(queries.X) else queries.X
        row_count = distances.shape[0]
        batch_rows = max(1, HOST_BLOCK_ELEMENTS * row_count // max(1, distances.size))
        for start in range(0, row_count, batch_rows):
            self.device.progress.report(start / row_count)
            rows, columns, values = find_entries_within(distances[start : start + batch_rows], predicate.reduced_eps)
            same_group: Any = slice(None)
            if queries.group is not None and self.points.group is not None:
                same_group = queries.group[rows + start] == self.points.group[columns]
            yield Entries(rows=rows[same_group] + start, columns=columns[same_group], values=values[same_group])

    def iterate_pairs(self, queries: Points | None = None) -> Iterator[Edges]:
        for rows, columns, values in self.iterate_entries(NeighborPredicate(reduced_eps=np.inf), queries):
            yield Edges(left=rows.astype(np.int32), right=columns.astype(np.int32), reduced=values)

    def select_by_weight(self, predicate: NeighborPredicate, threshold: CoreThreshold) -> MatrixSelection:
        counts = self.count_neighbors(predicate)
        weight_sums = counts if threshold.weights is None else self.sum_neighbor_weights(predicate, threshold)
        selected_mask = weight_sums >= threshold.min_weight
        return MatrixSelection(predicate=predicate, selected_mask=selected_mask, neighbor_counts=counts)

    def connect_selected(self, selection: MatrixSelection) -> MatrixComponents:
        selected_mask, source_vertex = selection.selected_mask, self.row_count
        selected_rows = np.flatnonzero(selected_mask)
        indptr = np.cumsum(np.concatenate([[0], selection.neighbor_counts * selected_mask, [len(selected_rows)]]))
        edge_count = int(indptr[-1])
        self.device.check_memory_budget(EDGE_BYTES * edge_count + VERTEX_BYTES * self.row_count, "the neighbor graph")
        edge_ends = [
            entries.columns[selected_mask[entries.rows]].astype(np.int32)
            for entries in self.iterate_entries(selection.predicate)
        ]
        indices = np.concatenate([*edge_ends, selected_rows], dtype=np.int32)
        costs = np.zeros(edge_count)
        costs[indptr[source_vertex] :] = selected_rows
        indptr = indptr.astype(np.int32 if edge_count < 2**31 else np.int64)
        graph = csr_array((costs, indices, indptr), (self.row_count + 1, self.row_count + 1))
        return MatrixComponents(
            selected_mask=selected_mask, root_rows=dijkstra(graph, indices=source_vertex)[: self.row_count]
        )

    def number_components(self, components: MatrixComponents) -> MatrixNumbering:
        sorted_roots = np.flatnonzero(components.root_rows == np.arange(self.row_count))
        return MatrixNumbering(components=components, sorted_roots=sorted_roots)

    def label_points(self, numbering: MatrixNumbering, label_adjacent: bool) -> Labeling:
        selected_mask, root_rows = numbering.components
        has_label = np.isfinite(root_rows) if label_adjacent else selected_mask
        labels = np.where(has_label, np.searchsorted(numbering.sorted_roots, root_rows), -1).astype(np.int64)
        return Labeling(labels=labels, selected_mask=selected_mask, component_count=len(numbering.sorted_roots))

    def count_neighbors(self, predicate: NeighborPredicate) -> Array:
        counts = np.zeros(self.row_count, np.int64)
        for entries in self.iterate_entries(predicate):
            np.add.at(counts, entries.rows, 1)
        return counts

    def sum_neighbor_weights(self, predicate: NeighborPredicate, threshold: CoreThreshold) -> Array:
        weight_sums, weights = np.zeros(self.row_count, np.int64), self.device.copy_to_device(threshold.weights)
        for entries in self.iterate_entries(predicate):
            np.add.at(weight_sums, entries.rows, weights[entries.columns])
        return weight_sums

    def list_neighbors(self, predicate: NeighborPredicate, offsets: Array) -> Array:
        batches = self.iterate_entries(predicate)
        return np.concatenate([entries.rows.astype(np.int64) << 32 | entries.columns for entries in batches])

    def measure_pairs(self, left: Array, right: Array) -> Array:
        return np.asarray(self.points.X[left, right], np.float64)

    def find_kth_nearest(self, k: int, stride: int) -> Array:
        reduced = np.full(self.row_count, np.inf)
        for rows, _, values in self.iterate_entries(NeighborPredicate(reduced_eps=np.inf)):
            distinct_rows, starts, counts = np.unique(rows, return_index=True, return_counts=True)
            sorted_values, has_k = values[np.lexsort((values, rows))], counts >= k
            reduced[distinct_rows[has_k]] = sorted_values[starts[has_k] + k - 1]
        return reduced[::stride].copy()

    def find_nearest(self, k: int, queries: Points | None = None) -> NearestLists:
        queries = queries or self.points
        lists = spanning.make_empty_lists(np, queries.X.shape[0], k)
        if is_sparse(queries.X):
            for pairs in self.iterate_pairs(queries):
                spanning.insert_nearest(lists, pairs)
            return lists
        for rows in iterate_row_blocks(queries.X):
            self.device.progress.report(rows.start / len(queries.X))
            block = queries.X[rows]
            if queries.group is not None and self.points.group is not None:
                block = np.where(queries.group[rows, None] == self.points.group, block, np.inf)
            nearest = np.argpartition(block, k - 1, axis=1)[:, :k]
            nearest = np.take_along_axis(nearest, np.take_along_axis(block, nearest, 1).argsort(axis=1), 1)
            lists.reduced[rows] = np.take_along_axis(block, nearest, 1)
            lists.rows[rows] = np.where(lists.reduced[rows] < np.inf, nearest, NO_ROW)
        return lists

    def find_spanning_forest(self, lists: NearestLists) -> Edges:
        """A pair's distance is the lesser of its two entries."""
        floors = lists.reduced[:, -1].copy()
        if not is_sparse(self.points.X):
            return self.run_prim(floors)

        def find_lightest(component_ids: Array, component_count: int) -> Edges:
            batches = (spanning.assign_edge_weights(pairs, floors) for pairs in self.iterate_pairs())
            return spanning.keep_lightest(component_ids, component_count, batches)

        return spanning.run_boruvka(np.arange(self.row_count, dtype=np.int32), find_lightest)

    def run_prim(self, floors: np.ndarray) -> Edges:
        """A row's floor is overwritten with infinity when it joins the tree, so that nothing replaces its edge."""
        distances, group = self.points.X, self.points.group
        weights, parents, keys = (
            np.full(self.row_count, np.inf),
            np.zeros(self.row_count, np.int32),
            np.full(self.row_count, np.inf),
        )
        outside_mask, row = np.ones(self.row_count, bool), 0
        for count in range(self.row_count):
            self.device.progress.report(count / self.row_count)
            weights[row], keys[row], outside_mask[row] = keys[row], np.inf, False
            own_floor, floors[row] = floors[row], np.inf
            candidates = np.maximum(np.maximum(np.minimum(distances[row], distances[:, row]), floors), own_floor)
            lighter = np.flatnonzero(candidates < keys)
            lighter = lighter if group is None else lighter[group[lighter] == group[row]]
            keys[lighter], parents[lighter] = candidates[lighter], row
            row = int(keys.argmin())
            row = row if keys[row] < np.inf else int(outside_mask.argmax())
        rows = np.flatnonzero(weights < np.inf).astype(np.int32)
        return Edges(left=parents[rows], right=rows, reduced=weights[rows])

    def prepare_targets(self, labels: Array) -> Array:
        return labels

    def assign(self, predicate: NeighborPredicate, targets: Array, queries: Points | None, nearest_only: bool) -> Array:
        """`queries` holds distances to this index's points. Its own points are reached from the targets' rows."""
        labels = np.maximum(targets, -1) if queries is None else np.full(queries.X.shape[0], -1, np.int64)
        best_distances = np.where(labels < 0, np.inf, -np.inf)
        for rows, columns, values in self.iterate_entries(predicate, queries):
            query_rows, target_rows = (columns, rows) if queries is None else (rows, columns)
            distances = values if nearest_only else np.zeros(len(values))
            is_candidate = (targets[target_rows] >= 0) & (distances <= best_distances[query_rows])
            query_rows, distances = query_rows[is_candidate], distances[is_candidate]
            candidates = targets[target_rows[is_candidate]]
            labels[query_rows[distances < best_distances[query_rows]]] = np.iinfo(np.int64).max
            np.minimum.at(best_distances, query_rows, distances)
            is_best = distances == best_distances[query_rows]
            np.minimum.at(labels, query_rows[is_best], candidates[is_best])
        return labels
