"""Summaries of a sparse matrix.

A *cell* is one column of one cluster. Only the cells with an entry are stored, so time and memory are linear in the
number of entries. It runs in NumPy on one thread, which adds in row order.
"""

from typing import Any, NamedTuple

import numpy as np

from gpudbscan.algorithms.cluster_sizes import count_cluster_sizes
from gpudbscan.algorithms.summaries import ClusterStatistics, Space
from gpudbscan.metrics.metric import raise_to_power
from gpudbscan.metrics.transforms import normalize_rows

TIE_TOLERANCE = 2.0**-40  # of the terms that a row's distance adds up: above their rounding errors


class Cells(NamedTuple):
    """The entries of the clustered rows, grouped by cell."""

    clusters: np.ndarray  # for each cell
    columns: np.ndarray
    entry_counts: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    entry_cells: np.ndarray  # for each entry


def group_by_cell(labels: np.ndarray, columns: np.ndarray, values: np.ndarray, column_count: int) -> Cells:
    """`labels`, `columns` and `values` describe the entries."""
    keys, entry_cells, entry_counts = np.unique(
        labels * column_count + columns, return_inverse=True, return_counts=True
    )
    lower, upper = np.full(len(keys), np.inf), np.full(len(keys), -np.inf)
    np.minimum.at(lower, entry_cells, values)
    np.maximum.at(upper, entry_cells, values)
    return Cells(
        clusters=keys // column_count,
        columns=keys % column_count,
        entry_counts=entry_counts,
        lower=lower,
        upper=upper,
        entry_cells=entry_cells,
    )


def summarize_sparse_clusters(
    X: Any, labels: np.ndarray, core_mask: np.ndarray, cluster_count: int, space: Space
) -> ClusterStatistics:
    """`X` is canonical CSR, and so are the centroids and the bounds."""
    from scipy.sparse import csr_array

    X, scale = space.metric.prepare(X)[:2]
    rows = np.repeat(np.arange(len(labels)), np.diff(X.indptr))
    values = X.data if scale is None else X.data * scale[rows]
    is_clustered = labels[rows] >= 0
    rows, columns, values = rows[is_clustered], X.indices[is_clustered], values[is_clustered]
    cells, sizes = group_by_cell(labels[rows], columns, values, X.shape[1]), count_cluster_sizes(labels, cluster_count)
    is_full = cells.entry_counts == sizes[cells.clusters]
    anchors = np.where(is_full, cells.lower, 0.0)  # a cell with a zero reaches the origin, and loses no precision there
    offsets = values - anchors[cells.entry_cells]
    means = np.bincount(cells.entry_cells, offsets, len(anchors)) / sizes[cells.clusters]

    # A row's distance is its cluster's constant, the sum of `zero_terms`, plus a correction for each of its entries.
    zero_terms = np.where(is_full, 0.0, raise_to_power(abs(means), space.metric.p))[cells.entry_cells]
    terms = raise_to_power(abs(offsets - means[cells.entry_cells]), space.metric.p)
    distances, magnitudes = (np.bincount(rows, terms + sign * zero_terms, len(labels)) for sign in (-1, 1))

    def make_matrix(cell_values: np.ndarray) -> Any:
        matrix = csr_array((cell_values, (cells.clusters, cells.columns)), shape=(cluster_count, X.shape[1]))
        matrix.eliminate_zeros()
        return matrix

    centroids = make_matrix(anchors + means)
    if space.traits.normalizes_rows and cluster_count:
        centroids, centroid_scale = normalize_rows(centroids)[:2]
        centroids.data *= np.repeat(centroid_scale, np.diff(centroids.indptr))  # type: ignore[arg-type]
    return ClusterStatistics(
        sizes=sizes,
        core_counts=count_cluster_sizes(labels[core_mask], cluster_count),
        centroids=centroids,
        lower_bounds=make_matrix(np.where(is_full, cells.lower, np.minimum(cells.lower, 0))),
        upper_bounds=make_matrix(np.where(is_full, cells.upper, np.maximum(cells.upper, 0))),
        representatives=select_lowest_nearest(labels, cluster_count, distances, magnitudes),
    )


def select_lowest_nearest(
    labels: np.ndarray, cluster_count: int, distances: np.ndarray, magnitudes: np.ndarray
) -> np.ndarray:
    """Each cluster's lowest row among those whose distance is the least, to within rounding errors."""
    errors = TIE_TOLERANCE * magnitudes
    thresholds = np.full(cluster_count + 1, np.inf)  # noise indexes the last entry
    np.minimum.at(thresholds, labels, distances + errors)
    tied_rows = np.flatnonzero(~(distances - errors > thresholds[labels]))
    representatives = np.full(cluster_count + 1, len(labels))
    np.minimum.at(representatives, labels[tied_rows], tied_rows)
    return representatives[:-1]
