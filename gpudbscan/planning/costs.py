"""Predicted run times in seconds. They only have to rank the choices.

The indexes' constants are a least-squares fit to both on two cores, over 200 inputs of 8 to 784 columns.
"""

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.dense.product_generator import choose_filter_plan
from gpudbscan.index.projection import FILTER_RESOLUTION, PcaBasis, compute_squared_distances
from gpudbscan.inputs.arrays import Array
from gpudbscan.inputs.groups import count_group_sizes
from gpudbscan.kernels.dense.scheduling import BLOCK_SIZE

LOW_DIMENSION_MAX_COLUMNS = 10  # up to this many columns the tree is faster on any data
SAMPLE_ROWS = 128
LEADING_AXES = 16
MIN_DIMENSION_SAMPLE_ROWS, MAX_TREE_DIMENSIONS = 48, 8  # of `is_high_dimensional`
# NumPy prunes pairs of blocks. At a small eps a row has NUMPY_BLOCK_PAIRS * NUMPY_BLOCK_REACH ** columns pairs.
NUMPY_BLOCK_PAIRS, NUMPY_BLOCK_REACH = 128, 4.3
MAX_PRUNED_COLUMNS = 16  # by then the bound exceeds any row count


def compute_mean_group_size(row_count: int, group: Array | None) -> float:
    """Return the size of a row's group, averaged over the rows."""
    if group is None:
        return row_count
    return float((count_group_sizes(group).astype(np.float64) ** 2).sum()) / row_count


def estimate_min_numpy_pairs_per_row(column_count: int) -> float:
    """A large eps or a skewed distribution leaves more. `startup` then abandons NumPy at a deadline."""
    return NUMPY_BLOCK_PAIRS * NUMPY_BLOCK_REACH ** min(column_count, MAX_PRUNED_COLUMNS)


def estimate_numpy_seconds(row_count: int, pairs_per_row: float, column_count: int, is_euclidean: bool) -> float:
    seconds_per_column = 3e-11 if is_euclidean and column_count >= 6 else 1.2e-9  # a matrix product filters those
    return row_count * (1e-6 + pairs_per_row * (4e-9 + column_count * seconds_per_column))


def estimate_kernel_seconds(row_count: int, pairs_per_row: float, column_count: int) -> float:
    """On one core, from the shape alone."""
    search_seconds = pairs_per_row * 2e-12 if column_count > 16 else 2e-8
    return row_count * column_count * (1e-8 + search_seconds)


def estimate_tree_overhead(row_count: int, column_count: int) -> float:
    """Building the tree, and the work within its tiles."""
    return 4.5e-4 + row_count * (9e-9 + 6e-9 * column_count)


def is_high_dimensional(basis: PcaBasis, radius: float) -> bool:
    """Return whether the sample has too many dimensions at the scale of `radius` for a tree's boxes to prune.

    Around a point of data with d dimensions, the ratio of the two least distances has the median `2 ** (1 / d)`.
    """
    if len(basis.sample) < MIN_DIMENSION_SAMPLE_ROWS:
        return False
    sorted_squares = np.sort(compute_squared_distances(basis.sample[:SAMPLE_ROWS]), axis=1).clip(1e-12)
    nearest, second_nearest = np.sqrt(sorted_squares[:, 1:3].T)
    scale = float(np.sort(nearest)[len(nearest) // 2]) * basis.radius
    median_ratio = float(np.sort(second_nearest / nearest)[len(nearest) // 2])
    is_resolved = scale > FILTER_RESOLUTION * basis.radius
    return is_resolved and 0.5 * scale < radius < 1.25 * scale and median_ratio < 2 ** (1 / MAX_TREE_DIMENSIONS)


def estimate_lane_test_seconds(column_count: int) -> float:
    return 1.4e-9 + 4.9e-10 * column_count


def estimate_dense_overhead(row_count: int, column_count: int) -> float:
    """The dense index's work that is linear in the rows."""
    return 6e-4 + row_count * (7.5e-7 + 4.7e-9 * column_count)


def estimate_dense_ranking_overhead(row_count: int, k: int) -> float:
    """What a ranking adds to that, beyond what it adds to a tree's: the first bounds, and the edges within those."""
    return row_count * (3e-6 + 2e-7 * k)


def estimate_dense_seconds(
    basis: PcaBasis, radius: float, row_count: int, pairs_per_row: float, early_exit_count: int, device: Device
) -> float:
    """The sample in `basis` gives the fraction of pairs that the blocks' boxes leave, and the edges per row."""
    column_count, scaled_radius = len(basis.center), min(radius / basis.radius, 2.0)
    leading_squares = compute_squared_distances(basis.projected_sample[:SAMPLE_ROWS, :LEADING_AXES])
    squares = compute_squared_distances(basis.sample[:SAMPLE_ROWS])
    sample_size = len(squares)

    block_rank = min(sample_size - 1, max(1, BLOCK_SIZE * sample_size // row_count))
    block_squares = np.sort(np.partition(leading_squares, block_rank, axis=1)[:, block_rank])
    block_radius = float(block_squares[sample_size // 2].clip(0)) ** 0.5
    computed_fraction = np.count_nonzero(leading_squares <= (scaled_radius + 1.5 * block_radius) ** 2) / squares.size
    sample_edge_count = max(0, int(np.count_nonzero(squares <= scaled_radius**2)) - sample_size)
    edges_per_row = min(pairs_per_row * sample_edge_count / squares.size, max(early_exit_count, 100))

    plan = choose_filter_plan(basis, radius, row_count, early_exit_count, device, is_euclidean=True)
    seconds_per_pair = (plan.depth + 8) * 1.8e-12 / device.filter_speed
    seconds_per_edge = 6e-9 + (not plan.accepts) * 3e-11 * column_count
    seconds_per_row = pairs_per_row / 2 * computed_fraction * seconds_per_pair + edges_per_row * seconds_per_edge
    return estimate_dense_overhead(row_count, column_count) + row_count * seconds_per_row
