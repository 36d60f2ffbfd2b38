"""The defining formulas of the scaled metrics, in NumPy. `kernels.formulas` has the same operations in the same order.

Scaling a column or normalizing a row rounds, which would move a pair that is exactly eps apart to either side. So these
metrics are defined on the rows as given, and their coordinates only filter: see `Metric.compute_filter_thresholds`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudbscan.inputs.arrays import HOST_BLOCK_ELEMENTS, is_sparse, take_rows
from gpudbscan.kernels.runtime.variant import (
    COSINE,
    GRID_OFFSET_FACTOR,
    MIN_DIRECT_COSINE_DISTANCE,
    QUADRATIC_FORM,
    STANDARDIZED_SUM,
)
from gpudbscan.metrics.metric import Metric, Points, raise_to_power
from gpudbscan.metrics.transforms import sum_columns


def measure_raw_pairs(
    metric: Metric, queries: Points, query_rows: np.ndarray, targets: Points, target_rows: np.ndarray
) -> np.ndarray:
    """The reduced distance from each of `query_rows` to the corresponding one of `target_rows`."""
    reduced = np.empty(len(query_rows))
    row_elements = max(1, targets.X.size // targets.X.shape[0])
    batch_size = max(1, HOST_BLOCK_ELEMENTS // 8 // row_elements)  # a formula holds several temporaries
    with np.errstate(all="ignore"):
        for start in range(0, len(reduced), batch_size):
            batch = slice(start, start + batch_size)
            A, B = read_raw_rows(queries, query_rows[batch]), read_raw_rows(targets, target_rows[batch])
            if metric.raw_formula.kind == COSINE:
                scales = take_rows(queries.scale, query_rows[batch]), take_rows(targets.scale, target_rows[batch])
                reduced[batch] = compute_cosine(A, B, *scales)
            elif metric.raw_formula.kind == QUADRATIC_FORM:
                reduced[batch] = compute_quadratic_form(metric.raw_formula.coefficients, A - B)
            else:
                reduced[batch] = compute_weighted_sum(metric, A, B)
    return reduced


def read_raw_rows(points: Points, rows: np.ndarray) -> Any:
    return take_rows(points.X if points.raw_rows is None else points.raw_rows, rows).astype(np.float64, copy=False)


def sum_terms(terms: Any) -> np.ndarray:
    """Each row's sum, in column order. `ndarray.sum` would add pairwise."""
    return sum_columns(terms, squared=False) if is_sparse(terms) else np.add.accumulate(terms, axis=1)[:, -1]


def compute_weighted_sum(metric: Metric, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """The sum of `w * |gap| ** p`, or of `gap ** 2 / V`."""
    exact_factors, weights = metric.raw_formula.coefficients
    powers = raise_to_power(np.abs(A * exact_factors - B * exact_factors), metric.p)
    return sum_terms(powers / weights if metric.raw_formula.kind == STANDARDIZED_SUM else powers * weights)


def compute_quadratic_form(matrix: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """`gaps @ VI @ gaps`, or 0 where rounding makes that negative."""
    products = np.zeros(gaps.shape)
    for column in range(gaps.shape[1]):
        products += gaps[:, column, None] * matrix[:, column]
    return np.maximum(sum_terms(gaps * products), 0.0)


def compute_cosine(A: Any, B: Any, a_scales: np.ndarray, b_scales: np.ndarray) -> np.ndarray:
    """Twice the cosine distance; `kernels.formulas.compute_cosine` explains the three cases."""
    a_squared_norms, b_squared_norms, dots = sum_terms(A * A), sum_terms(B * B), sum_terms(A * B)
    norm_products = np.sqrt(a_squared_norms * b_squared_norms)
    distances = 1 - dots / norm_products
    reduced = 2 * np.minimum(distances, 2.0)
    near = np.flatnonzero(~(distances >= MIN_DIRECT_COSINE_DISTANCE))  # a row of zeros gives NaN
    if not len(near):
        return reduced
    A, B, dots, norm_products = A[near], B[near], dots[near], norm_products[near]
    a_squared_norms, b_squared_norms = a_squared_norms[near], b_squared_norms[near]
    is_exact = (norm_products > 0) & has_exact_norm_product(a_squared_norms, b_squared_norms)
    if is_exact.any():
        is_exact &= has_exact_sums(A, a_squared_norms) & has_exact_sums(B, b_squared_norms)
    gaps = apply_by_row(np.multiply, A, a_scales[near]) - apply_by_row(np.multiply, B, b_scales[near])
    reduced[near] = np.where(is_exact, 2 * ((norm_products - dots) / norm_products), sum_terms(gaps * gaps))
    return reduced


def apply_by_row(function: Callable[[Any, Any], Any], matrix: Any, row_values: np.ndarray) -> Any:
    """`function(element, its row's value)` for each stored element."""
    if not is_sparse(matrix):
        return function(matrix, row_values[:, None])
    result = matrix.copy()
    result.data = function(matrix.data, np.repeat(row_values, np.diff(matrix.indptr)))
    return result


def is_on_grid(values: np.ndarray, norms: np.ndarray) -> np.ndarray:
    offsets = norms * GRID_OFFSET_FACTOR
    return np.asarray(offsets - (offsets - np.abs(values)) == np.abs(values))


def is_perfect_square(values: np.ndarray) -> np.ndarray:
    roots = np.sqrt(values)
    return np.asarray(is_on_grid(roots, roots) & (roots * roots == values))


def split_significand(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def is_exact_product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    (x_high, x_low), (y_high, y_low) = split_significand(x), split_significand(y)
    return np.asarray(x_high * y_high - x * y + x_high * y_low + x_low * y_high + x_low * y_low == 0)


def has_exact_norm_product(a_squared_norms: np.ndarray, b_squared_norms: np.ndarray) -> np.ndarray:
    has_exact_norms = is_perfect_square(a_squared_norms) & is_perfect_square(b_squared_norms)
    has_exact_root = is_perfect_square(a_squared_norms * b_squared_norms)
    return np.asarray(has_exact_norms | (has_exact_root & is_exact_product(a_squared_norms, b_squared_norms)))


def has_exact_sums(rows: Any, squared_norms: np.ndarray) -> np.ndarray:
    off_grid_flags = apply_by_row(lambda values, norms: 1.0 - is_on_grid(values, norms), rows, np.sqrt(squared_norms))
    return np.asarray(sum_terms(off_grid_flags) == 0)
