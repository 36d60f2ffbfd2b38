"""The stages before and after the matrix product that projects wide rows on a few axes.

A row is centered, then *clipped* to `radius` if it lies farther out. That is the projection on a ball, which moves no
two points farther apart; so outliers cost no precision, and every value has a known range.
"""

from math import sqrt

from numpy import float32, float64, inf, int16, int32

from gpudbscan.kernels.rows import Rows, get_row_scale, read_element
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    accumulate,
    copy_opaque,
    distribute_range,
    int64,
    maximum,
    minimum,
    multiply,
    reduce_partial_sums,
    store_scalar,
    view,
)
from gpudbscan.kernels.runtime.records import Float64s, Int16s, Int32s, Int64s, Reals, Record, Untyped
from gpudbscan.kernels.runtime.variant import DTYPE_CODE

MAX_SAFE_SQUARE = 1e300
OVERFLOW_SCALE = 2.0**-600  # brings any float64 difference down far enough to square it


class Centering(Record):
    center: Float64s
    scale: float  # a centered row is multiplied by this
    radius: float  # and then clipped to this length


class KeyEncoding(Record):
    """A grid of cubic cells, and the order in which the bits of a point's cell numbers make its key."""

    axis_count: int
    cells_per_unit: float
    origin_cells: Float64s  # for each axis, the cell number of coordinate 0
    last_cells: Float64s
    bit_count: int
    bit_axes: Int32s  # for each bit of the code from the highest, the axis and the bit of its cell number
    bit_shifts: Int32s
    row_bits: int


def read_centered(centering: Centering, rows: Rows, row: int, column: int, scale: float) -> float:
    return multiply(read_element(rows.data, DTYPE_CODE, row * rows.width + column), scale) - centering.center[column]


def compute_squared_length(centering: Centering, rows: Rows, row: int, factor: float) -> float:
    partial_sum, scale = 0.0, get_row_scale(rows, row)
    for column in distribute_range(0, rows.width):
        x = read_centered(centering, rows, row, column, scale) * factor
        partial_sum = accumulate(partial_sum, x * x)
    return reduce_partial_sums(partial_sum)


def center_row(
    index: int,
    centering: Centering,
    rows: Rows,
    first_position: int,
    has_order: int,
    order: Int32s,
    centered: Reals,
    squared_lengths: Float64s,
) -> None:
    """Stage: write one centered, scaled and clipped row of a chunk, and its squared length before clipping."""
    row = order[first_position + index] if has_order else first_position + index
    factor, squared_length, attempt = centering.scale, 0.0, 0
    while True:  # the squares may overflow through the scale, and then through the row itself
        squared_length = compute_squared_length(copy_opaque(centering), copy_opaque(rows), row, factor)
        if squared_length <= MAX_SAFE_SQUARE or attempt == 2:
            break
        attempt += 1
        factor = 1.0 if attempt == 1 else OVERFLOW_SCALE
    store_scalar(squared_lengths, index, inf if attempt else squared_length)
    if attempt or squared_length > centering.radius * centering.radius:
        factor *= centering.radius / sqrt(squared_length)
    scale = get_row_scale(rows, row)
    for column in distribute_range(0, rows.width):
        centered[index * rows.width + column] = read_centered(centering, rows, row, column, scale) * factor


def get_panel_index(position: int, depth: int, axis: int) -> int:
    """A panel is tiles x (depth / 2) x 32 points x 2 axes, so that a pair of axes is one 32-bit word."""
    return ((position >> 5) * depth + (axis & -2)) * LANES + (position & 31) * 2 + (axis & 1)


def round_to_integer(x: float) -> int:
    return int64(int32(x + 32768.5)) - 32768


def pack_row(
    index: int,
    coordinates: Reals,
    axis_count: int,
    first_position: int,
    depth: int,
    panel: Int16s,
    squared_norms: Int32s,
) -> None:
    """Stage: round one row of a chunk into a panel of zeros, and write its squared norm as rounded."""
    position, partial_sum = first_position + index, 0.0
    for axis in distribute_range(0, axis_count):
        rounded = round_to_integer(float64(coordinates[index * axis_count + axis]))
        panel[get_panel_index(position, depth, axis)] = int16(rounded)
        partial_sum = accumulate(partial_sum, float64(rounded * rounded))
    store_scalar(squared_norms, position, int32(reduce_partial_sums(partial_sum)))


def make_sort_keys(tile: int, row_count: int, coordinates: Untyped, encoding: KeyEncoding, keys: Int64s) -> None:
    """Stage: the keys of 32 rows of float32 `coordinates`: a Morton code above the row's number."""
    for row in distribute_range(tile * LANES, min((tile + 1) * LANES, row_count)):
        key = 0
        for index in range(encoding.bit_count):
            axis = encoding.bit_axes[index]
            cell = view(coordinates, float32)[row * encoding.axis_count + axis] * encoding.cells_per_unit
            cell = minimum(maximum(cell + encoding.origin_cells[axis], 0.0), encoding.last_cells[axis])
            key = key << 1 | int32(cell) >> encoding.bit_shifts[index] & 1
        keys[row] = key << encoding.row_bits | row
