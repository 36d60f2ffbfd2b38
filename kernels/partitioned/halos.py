"""Mark the rows of a partition that may belong to a halo: those outside its interior box."""

from gpudbscan.kernels.rows import Rows, read_ordering_coordinate
from gpudbscan.kernels.runtime.lanes import distribute_range, int64
from gpudbscan.kernels.runtime.records import Bytes, Float64s, Int32s

ROWS_PER_ITEM = 2048


def mark_rows_outside_box(
    item: int, rows: Rows, row_count: int, axis_count: int, axis_columns: Int32s, box: Float64s, mask: Bytes
) -> None:
    """Stage: set `mask` to 0 for the rows strictly inside `box` (2 x axis), and to 1 for the others."""
    for row in distribute_range(item * ROWS_PER_ITEM, min(row_count, (item + 1) * ROWS_PER_ITEM)):
        is_outside = 0
        for axis in range(axis_count):
            value = read_ordering_coordinate(rows, row, axis_columns[axis])
            is_outside |= int64(value <= box[axis]) | int64(value >= box[axis_count + axis])
        mask[row] = is_outside
