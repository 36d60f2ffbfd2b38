"""The float64 formulas that define the neighbor relation. `gpudbscan.metrics.formulas` has the same ones in NumPy.

A plain norm is defined on its coordinates. A scaled metric, one whose FORMULA is not PLAIN_NORM, is defined on the rows
as given, so that a pair whose textbook distance is exactly eps are neighbors; its coordinates only filter.
Every sum runs in column order, with no fused product.
"""

from math import sqrt
from typing import Any

from gpudbscan.kernels.ratios import compute_ratio_distance
from gpudbscan.kernels.rows import Norm, Rows, compute_axis_term, compute_coordinate_distance, read_element
from gpudbscan.kernels.runtime.lanes import absolute, distribute_range, maximum, minimum, multiply
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Record
from gpudbscan.kernels.runtime.variant import (
    COSINE,
    DTYPE_CODE,
    FORMULA,
    GRID_OFFSET_FACTOR,
    MIN_DIRECT_COSINE_DISTANCE,
    PLAIN_NORM,
    QUADRATIC_FORM,
    QUERY_DTYPE_CODE,
    RATIO,
    STANDARDIZED_SUM,
)

PAIRS_PER_ITEM = 256  # of `measure_pairs`
MAX_FLOAT64 = 1.7976931348623157e308


class FilterError(Record):
    """The formula's and the coordinates' reduced distances are each at most `gain` times the other, plus `offset`."""

    gain: float = 1.0
    offset: float = 0.0


def bound_above(error: FilterError, reduced: float) -> float:
    """From either of a pair's two reduced distances, an upper bound on the other."""
    if FORMULA == PLAIN_NORM:
        return reduced
    return minimum(reduced * error.gain + error.offset, MAX_FLOAT64)


def bound_below(error: FilterError, reduced: Any) -> Any:
    """From either of a pair's two reduced distances, a lower bound on the other. It also takes lanes."""
    if FORMULA == PLAIN_NORM:
        return reduced
    return maximum(multiply(reduced - error.offset, 1 / error.gain), 0.0)


def read_raw_value(rows: Rows, row: int, column: int) -> float:
    return read_element(rows.raw_data, rows.raw_dtype_code, row * rows.width + column)


def compute_weighted_sum(norm: Norm, a: Rows, a_row: int, b: Rows, b_row: int) -> float:
    """The sum of `w * |gap| ** p`, or of `gap ** 2 / V`. The coefficients are exact column factors, then weights."""
    reduced = 0.0
    for column in range(a.width):
        factor, weight = norm.coefficients[column], norm.coefficients[a.width + column]
        gap = multiply(read_raw_value(a, a_row, column), factor) - multiply(read_raw_value(b, b_row, column), factor)
        term = compute_axis_term(norm, gap)
        reduced += term / weight if FORMULA == STANDARDIZED_SUM else multiply(term, weight)
    return reduced


def compute_quadratic_form(norm: Norm, a: Rows, a_row: int, b: Rows, b_row: int) -> float:
    """`gaps @ VI @ gaps`, or 0 where rounding makes that negative. The coefficients are VI."""
    reduced = 0.0
    for matrix_row in range(a.width):
        product = 0.0
        for column in range(a.width):
            gap = read_raw_value(a, a_row, column) - read_raw_value(b, b_row, column)
            product += multiply(gap, norm.coefficients[matrix_row * a.width + column])
        reduced += multiply(read_raw_value(a, a_row, matrix_row) - read_raw_value(b, b_row, matrix_row), product)
    return 0.0 if reduced < 0 else reduced


def is_on_grid(value: float, norm: float) -> bool:
    """Whether `value` is a multiple of a power of two `unit` for which `norm < 2**26.5 * unit`.

    Sums of products of such values do not round, since the squared norm fits in 53 bits.
    """
    offset = multiply(norm, GRID_OFFSET_FACTOR)
    return offset - (offset - absolute(value)) == absolute(value)


def is_perfect_square(value: float) -> bool:
    root = sqrt(value)
    return is_on_grid(root, root) and multiply(root, root) == value


def split_significand(value: float) -> tuple[float, float]:
    """Veltkamp's split into two terms of 26 bits each."""
    scaled = multiply(value, 2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def is_exact_product(x: float, y: float) -> bool:
    """Whether Dekker's exact expression for the rounding error of `x * y` is 0."""
    (x_high, x_low), (y_high, y_low) = split_significand(x), split_significand(y)
    error = multiply(x_high, y_high) - multiply(x, y) + multiply(x_high, y_low) + multiply(x_low, y_high)
    return error + multiply(x_low, y_low) == 0


def has_exact_norm_product(a_squared_norm: float, b_squared_norm: float) -> bool:
    if is_perfect_square(a_squared_norm) and is_perfect_square(b_squared_norm):
        return True  # the root of a rounded square is exact
    squared_product = multiply(a_squared_norm, b_squared_norm)
    return is_perfect_square(squared_product) and is_exact_product(a_squared_norm, b_squared_norm)


def has_exact_sums(rows: Rows, dtype_code: int, row: int, squared_norm: float) -> bool:
    column, norm = 0, sqrt(squared_norm)
    while column < rows.width and is_on_grid(read_element(rows.data, dtype_code, row * rows.width + column), norm):
        column += 1
    return column == rows.width


def compute_cosine(a: Rows, a_dtype_code: int, a_row: int, b: Rows, b_dtype_code: int, b_row: int) -> float:
    """Twice the cosine distance.

    `1 - dot / (|a| |b|)` is exact on ties, but cancels for near-duplicates. So a near pair takes the squared distance
    between the unit rows instead, unless the dot product and the norms are exact, and nothing is lost by cancellation.
    """
    a_squared_norm, b_squared_norm, dot, squared_chord = 0.0, 0.0, 0.0, 0.0
    a_scale, b_scale = a.scale[a_row], b.scale[b_row]
    for column in range(a.width):
        x = read_element(a.data, a_dtype_code, a_row * a.width + column)
        y = read_element(b.data, b_dtype_code, b_row * a.width + column)
        gap = multiply(x, a_scale) - multiply(y, b_scale)
        a_squared_norm += multiply(x, x)
        b_squared_norm += multiply(y, y)
        dot += multiply(x, y)
        squared_chord += multiply(gap, gap)
    norm_product = sqrt(multiply(a_squared_norm, b_squared_norm))
    if norm_product == 0:
        return squared_chord
    distance = 1 - dot / norm_product
    if distance >= MIN_DIRECT_COSINE_DISTANCE:
        return 2 * min(distance, 2.0)
    if (
        has_exact_norm_product(a_squared_norm, b_squared_norm)
        and has_exact_sums(a, a_dtype_code, a_row, a_squared_norm)
        and has_exact_sums(b, b_dtype_code, b_row, b_squared_norm)
    ):
        return 2 * ((norm_product - dot) / norm_product)
    return squared_chord


def compute_reduced_distance(
    norm: Norm, a: Rows, a_dtype_code: int, a_row: int, b: Rows, b_dtype_code: int, b_row: int
) -> float:
    """The defining formula of the variant's metric. Between groups, the group axis of the coordinates applies."""
    if RATIO:
        return compute_ratio_distance(norm, a, a_dtype_code, a_row, b, b_dtype_code, b_row)
    if FORMULA != PLAIN_NORM and (a.dim == a.width or a.group[a_row] == b.group[b_row]):
        if FORMULA == COSINE:
            return compute_cosine(a, a_dtype_code, a_row, b, b_dtype_code, b_row)
        if FORMULA == QUADRATIC_FORM:
            return compute_quadratic_form(norm, a, a_row, b, b_row)
        return compute_weighted_sum(norm, a, a_row, b, b_row)
    return compute_coordinate_distance(norm, a, a_dtype_code, a_row, b, b_dtype_code, b_row)


def measure_pairs(
    chunk: int, norm: Norm, queries: Rows, rows: Rows, pair_count: int, left: Int32s, right: Int32s, reduced: Float64s
) -> None:
    """Stage: the reduced distance between each query of `left` and the row of `right` beside it."""
    for pair in distribute_range(chunk * PAIRS_PER_ITEM, min(pair_count, (chunk + 1) * PAIRS_PER_ITEM)):
        reduced[pair] = compute_reduced_distance(
            norm, queries, QUERY_DTYPE_CODE, left[pair], rows, DTYPE_CODE, right[pair]
        )
