"""The Bray-Curtis and Canberra distances, with SciPy's operations in SciPy's order, so that they match it to the bit.

    BRAY_CURTIS  sum(w * |x - y|) / sum(w * |x + y|)
    CANBERRA     sum(w * |x - y| / (|x| + |y|)), where a term 0 / 0 is 0

The weights w are `Norm.coefficients`; a weight of 1 changes no bit. The same steps bound the distances between two
boxes from below, given each column's least gap and greatest magnitude. Every step is monotone as rounded, even where
it overflows or underflows, so the bound needs no margin. A bound of NaN rules nothing out.

Except in `compute_ratio_distance`, a value may be a float64 or float64 lanes.
"""

from typing import Any

from gpudbscan.kernels.rows import Norm, Rows, read_element
from gpudbscan.kernels.runtime.lanes import absolute, maximum, multiply
from gpudbscan.kernels.runtime.variant import CANBERRA, RATIO

Sums = tuple[Any, Any]  # the numerator and the denominator so far. Canberra uses only the first
Interval = tuple[Any, Any]  # the lower and upper bound of a box on one column


def add_ratio_terms(sums: Sums, weight: float, gap: Any, magnitude: Any) -> Sums:
    weighted_gap = multiply(gap, weight)
    if RATIO == CANBERRA:
        # The maximum replaces 0 / 0 by 0. A gap that overflowed gives NaN, which is never within eps either.
        return sums[0] + maximum(weighted_gap / magnitude, weighted_gap - weighted_gap), sums[1]
    return sums[0] + weighted_gap, sums[1] + multiply(magnitude, weight)


def add_point_column(sums: Sums, weight: float, x: Any, y: float) -> Sums:
    magnitude = absolute(x) + absolute(y) if RATIO == CANBERRA else absolute(x + y)
    return add_ratio_terms(sums, weight, absolute(x - y), magnitude)


def add_box_column(sums: Sums, weight: float, first: Interval, second: Interval) -> Sums:
    gap = maximum(maximum(first[0] - second[1], second[0] - first[1]), 0.0)
    if RATIO == CANBERRA:
        magnitude = maximum(absolute(first[0]), absolute(first[1])) + maximum(absolute(second[0]), absolute(second[1]))
    else:
        magnitude = maximum(absolute(first[0] + second[0]), absolute(first[1] + second[1]))
    return add_ratio_terms(sums, weight, gap, magnitude)


def finish_ratio(sums: Sums) -> Any:
    return sums[0] if RATIO == CANBERRA else sums[0] / sums[1]


def compute_ratio_distance(
    norm: Norm, a: Rows, a_dtype_code: int, a_row: int, b: Rows, b_dtype_code: int, b_row: int
) -> float:
    sums = 0.0, 0.0
    for column in range(a.width):
        x = read_element(a.data, a_dtype_code, a_row * a.width + column)
        y = read_element(b.data, b_dtype_code, b_row * a.width + column)
        sums = add_point_column(sums, norm.coefficients[column], x, y)
    return finish_ratio(sums)
