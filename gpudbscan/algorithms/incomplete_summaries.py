"""Summaries of rows with missing values, in NumPy. A NaN is left out of its column's mean and bounds."""

import operator
from functools import partial

import numpy as np

from gpudbscan.algorithms.block_reductions import (
    NO_ROW_KEY,
    NearestRows,
    decode_nearest_rows,
    encode_distances,
    find_bounds,
    iterate_clustered_rows,
    merge_bounds,
    merge_nearest_rows,
    reduce_at,
)
from gpudbscan.algorithms.row_blocks import Block, RowBlocks
from gpudbscan.algorithms.summaries import ClusterStatistics, choose_scales


def summarize_incomplete_clusters(blocks: RowBlocks, cluster_count: int) -> ClusterStatistics:
    """An entry is NaN where a cluster has no value in a column. The blocks must be NUMPY_CPU's."""
    bounds = blocks.reduce(partial(find_bounds, cluster_count=cluster_count), merge_bounds)
    lower, upper = (np.where(np.isfinite(bound), bound, np.nan) for bound in (bounds.lower, bounds.upper))
    scales = choose_scales(bounds.sizes[:, None], np.nan_to_num(upper - lower))
    sums, value_counts = blocks.reduce(partial(sum_present_offsets, lower=lower, scales=scales), operator.add)
    means = sums / np.maximum(value_counts, 1) / scales
    nearest = blocks.reduce(partial(find_nearest_incomplete_rows, lower=lower, means=means), merge_nearest_rows)
    return ClusterStatistics(
        sizes=bounds.sizes,
        core_counts=bounds.core_counts,
        centroids=lower + means,
        lower_bounds=lower,
        upper_bounds=upper,
        representatives=nearest.rows,
    )


def sum_present_offsets(block: Block, lower: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return the fixed-point sums, stacked on the numbers of their terms."""
    tables = np.zeros((2, *lower.shape), np.int64)
    for _, labels, values in iterate_clustered_rows(block):
        terms = np.nan_to_num((values - lower[labels]) * scales[labels] + 0.5)
        reduce_at(np.add, tables[0], labels, terms.astype(np.int64))
        reduce_at(np.add, tables[1], labels, (values == values).astype(np.int64))
    return tables


def find_nearest_incomplete_rows(block: Block, lower: np.ndarray, means: np.ndarray) -> NearestRows:
    """By the mean squared difference over a row's values, which orders rows as nan_euclidean does."""
    keys = np.full(len(lower), NO_ROW_KEY)
    for rows, labels, values in iterate_clustered_rows(block):
        value_counts = (values == values).sum(axis=1)
        squares = np.nansum((values - lower[labels] - means[labels]) ** 2, axis=1)
        distances = np.where(value_counts > 0, squares / np.maximum(value_counts, 1), np.inf)
        np.minimum.at(keys, labels, encode_distances(distances, rows))
    return decode_nearest_rows(keys, block.start_row)
