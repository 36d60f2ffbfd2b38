"""The input rows in their own dtype, and the float64 arithmetic that defines the neighbor relation.

Distances are kept *reduced*: summed powers, without the final root. A pair is within eps when its reduced distance
is at most the metric's `reduced_eps`.
"""

from typing import Any

from numpy import float32, float64, int8, int16, int32, uint16, uint32, uint64

from gpudbscan.kernels.runtime.lanes import absolute, int64, maximum, minimum, multiply, power, view
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Record, Untyped
from gpudbscan.kernels.runtime.variant import DTYPE_CODE, L2, LINF, LP, NORM, PERIODIC, TIME


class Rows(Record):
    data: Untyped  # row_count x width, in C order
    dtype_code: int
    itemsize: int
    row_count: int
    width: int
    scaled: int
    scale: Float64s  # if `scaled`, a factor for each row
    dim: int  # `width`, or one more if there are groups
    group: Int32s
    spacing: float  # a row's last coordinate is its group times this, so other groups are beyond eps
    raw_data: Untyped = None  # the rows as given, where `data` is a scaled copy
    raw_dtype_code: int = 0
    time_coordinates: Float64s = None  # if TIME: rounded times, by which rows are ordered and partitioned


class Norm(Record):
    p: float
    period: Float64s  # for each axis, or 0 where it is open. Coordinates lie in [0, period]
    coefficients: Float64s = None  # of a formula in `formulas`


def decode_float16(bits: int) -> float:
    """Return the value of a finite float16: its 11-bit significand, shifted by the exponent."""
    exponent = bits >> 10 & 31
    magnitude = float64((bits & 1023 | (1024 if exponent else 0)) << max(exponent, 1)) * 2.0**-25
    return -magnitude if bits >> 15 else magnitude


def read_element(data: Untyped, dtype_code: int, index: int) -> float:
    """Read one element of `SUPPORTED_DTYPES[dtype_code]`. The compiler removes the branches if the code is constant."""
    if dtype_code == 0:
        return float64(view(data, float32)[index])
    if dtype_code == 1:
        return view(data, float64)[index]
    if dtype_code == 2:
        return decode_float16(int64(view(data, uint16)[index]))
    if dtype_code < 5:
        return float64(data[index]) if dtype_code == 3 else float64(view(data, int8)[index])
    if dtype_code < 7:
        return float64(view(data, uint16)[index]) if dtype_code == 5 else float64(view(data, int16)[index])
    if dtype_code < 9:
        return float64(view(data, uint32)[index]) if dtype_code == 7 else float64(view(data, int32)[index])
    return float64(view(data, uint64)[index]) if dtype_code == 9 else float64(view(data, int64)[index])


def get_row_scale(rows: Rows, row: int) -> float:
    return rows.scale[row] if rows.scaled else 1.0


def read_coordinate(rows: Rows, dtype_code: int, row: int, axis: int) -> float:
    if axis == rows.width:
        return multiply(float64(rows.group[row]), rows.spacing)
    value = read_element(rows.data, dtype_code, row * rows.width + axis)
    return multiply(value, rows.scale[row]) if rows.scaled else value


def read_ordering_coordinate(rows: Rows, row: int, axis: int) -> float:
    """`read_coordinate`, where time is one more axis after all others."""
    if TIME and axis == rows.dim:
        return rows.time_coordinates[row]
    return read_coordinate(rows, DTYPE_CODE, row, axis)


def raise_to_power(gap: Any, p: float) -> Any:
    """An integer power is a chain of products, which rounds identically on every device."""
    if p != int64(p):
        return power(gap, p)
    product = gap
    for _ in range(int64(p) - 1):
        product = multiply(product, gap)
    return product


def compute_axis_term(norm: Norm, gap: Any) -> Any:
    if NORM == L2:
        return multiply(gap, gap)
    if NORM == LP:
        return raise_to_power(absolute(gap), norm.p)
    return absolute(gap)


def add_axis(norm: Norm, reduced: Any, gap: Any) -> Any:
    """Return `reduced` with one more axis. Even as rounded, it is non-decreasing in `reduced` and in `abs(gap)`."""
    if NORM == LINF:
        return maximum(reduced, compute_axis_term(norm, gap))
    return reduced + compute_axis_term(norm, gap)


def get_period(norm: Norm, axis: int) -> float:
    return norm.period[axis] if PERIODIC else 0.0


def wrap_gap(gap: Any, period: Any) -> Any:
    """Return the gap to the nearest periodic image."""
    if PERIODIC and period > 0:
        return minimum(absolute(gap), period - absolute(gap))
    return gap


def add_coordinate_gap(
    norm: Norm,
    reduced: float,
    axis: int,
    a: Rows,
    a_dtype_code: int,
    a_row: int,
    b: Rows,
    b_dtype_code: int,
    b_row: int,
) -> float:
    gap = read_coordinate(a, a_dtype_code, a_row, axis) - read_coordinate(b, b_dtype_code, b_row, axis)
    return add_axis(norm, reduced, wrap_gap(gap, get_period(norm, axis)))


def compute_coordinate_distance(
    norm: Norm, a: Rows, a_dtype_code: int, a_row: int, b: Rows, b_dtype_code: int, b_row: int
) -> float:
    """The defining formula of a plain norm: float64, axis by axis in order, with no fused product."""
    reduced = 0.0
    for axis in range(a.dim):
        reduced = add_coordinate_gap(norm, reduced, axis, a, a_dtype_code, a_row, b, b_dtype_code, b_row)
    return reduced
