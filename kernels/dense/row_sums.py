"""The row sums with which cosine and correlation normalize rows: float64, in column order, with no fused product."""

from gpudbscan.kernels.rows import Rows, read_element
from gpudbscan.kernels.runtime.lanes import LANES, distribute_range, multiply
from gpudbscan.kernels.runtime.records import Float64s
from gpudbscan.kernels.runtime.variant import DTYPE_CODE


def sum_rows(tile: int, rows: Rows, squared: int, sums: Float64s) -> None:
    """Stage: sum the values, or their squares, of 32 rows, with one row per lane."""
    for row in distribute_range(tile * LANES, min((tile + 1) * LANES, rows.row_count)):
        row_sum = 0.0
        for column in range(rows.width):
            x = read_element(rows.data, DTYPE_CODE, row * rows.width + column)
            row_sum += multiply(x, x) if squared else x
        sums[row] = row_sum
