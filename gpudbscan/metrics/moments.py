"""The sample variance and covariance of X, in a fixed order of operations.

The rows are summed in blocks of `BLOCK_ROWS`, and the blocks in order. So a partitioned fit, which passes whole blocks
one chunk at a time, gets the same bits, and therefore the same neighbors, as a fit of all the rows at once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np

from gpudbscan.inputs.arrays import Array, to_host

BLOCK_ROWS = 2048

Statistic = Literal["variance", "covariance"]
BlockSum = Callable[[np.ndarray], np.ndarray]  # of a float64 block of rows


def add_block_sums(X: np.ndarray, sum_block: BlockSum, total: Any = 0.0) -> np.ndarray:
    for start in range(0, len(X), BLOCK_ROWS):
        total = total + sum_block(X[start : start + BLOCK_ROWS].astype(np.float64, order="C"))
    return total


def sum_rows(block: np.ndarray) -> np.ndarray:
    return block.sum(axis=0)


def sum_centered_products(statistic: Statistic, mean: np.ndarray, block: np.ndarray) -> np.ndarray:
    centered = block - mean
    return (centered * centered).sum(axis=0) if statistic == "variance" else centered.T @ centered


def compute_statistic(statistic: Statistic, row_count: int, sum_blocks: Callable[[BlockSum], np.ndarray]) -> np.ndarray:
    """Compute it in two passes. `sum_blocks` applies `add_block_sums` to all the rows."""
    mean = sum_blocks(sum_rows) / row_count
    return sum_blocks(partial(sum_centered_products, statistic, mean)) / max(1, row_count - 1)


def compute_array_statistic(statistic: Statistic, X: Array) -> np.ndarray:
    return compute_statistic(statistic, X.shape[0], partial(add_block_sums, to_host(X)))
