"""Per-cluster reductions of labeled rows. Each is an int64 sum or a minimum, so it has no order.

A table has one row per cluster, and exists in `copy_count` copies that the host then reduces. On the CPU each item
owns one copy and needs no atomics. On a GPU neighboring rows update different copies, which spreads the contention.
"""

from numpy import float64

from gpudbscan.kernels.rows import Norm, Rows, add_axis, get_period, get_row_scale, read_element, wrap_gap
from gpudbscan.kernels.runtime.lanes import (
    LANES_ARE_THREADS,
    distribute_range,
    int64,
    lane_atomic_add,
    lane_atomic_min,
    minimum,
    multiply,
    view,
)
from gpudbscan.kernels.runtime.records import Bytes, Float64s, Int64s, Record
from gpudbscan.kernels.runtime.variant import DIM, DTYPE_CODE, PERIODIC

MAGNITUDE_MASK = (1 << 63) - 1
# A distance key is a float64's bits, rounded to 30 bits of significand, above the row's index in its block. The
# rounding lets distances tie that are equal but for rounding errors, and the index then selects the lowest row.
ROW_BITS = 22
HALF_ROW_RANGE = 1 << (ROW_BITS - 1)


class LabeledRows(Record):
    labels: Int64s
    row_count: int
    column_count: int
    item_rows: int
    copy_count: int  # on a GPU, a power of two
    copy_stride: int  # table rows


class Bins(Record):
    """Equal intervals of one axis, from each cluster's lower bound. Each array has an entry per cluster."""

    axis: int
    lower: Float64s
    bins_per_unit: Float64s
    counts: Int64s
    starts: Int64s  # the number of the cluster's first bin


def get_column_count(block: LabeledRows) -> int:
    return DIM if DIM else block.column_count


def get_table_row(block: LabeledRows, item: int, row: int, label: int) -> int:
    copy = row & (block.copy_count - 1) if LANES_ARE_THREADS else item
    return copy * block.copy_stride + label


def add_to_table(table: Int64s, index: int, amount: int) -> None:
    if LANES_ARE_THREADS:
        lane_atomic_add(table, index, amount)
    else:
        table[index] += amount


def store_minimum(table: Int64s, index: int, key: int) -> None:
    if key < table[index]:  # on a GPU a stale value only costs an atomic
        if LANES_ARE_THREADS:
            lane_atomic_min(table, index, key)
        else:
            table[index] = key


def store_float_minimum(table: Float64s, index: int, value: float) -> None:
    """On a GPU, whose atomic minimum takes integers, the table holds int64 keys that sort as the values do."""
    if LANES_ARE_THREADS:
        bits = float64(value).view(int64)
        store_minimum(view(table, int64), index, bits ^ (bits >> 63 & MAGNITUDE_MASK))
    else:
        table[index] = minimum(table[index], value)


def read_value(rows: Rows, index: int, row_scale: float) -> float:
    return multiply(read_element(rows.data, DTYPE_CODE, index), row_scale)


def compute_offset(norm: Norm, axis: int, value: float, lower_bound: float) -> float:
    """A coordinate relative to its cluster's lower bound, continued across the edge of a periodic axis."""
    offset = value - lower_bound
    return offset + get_period(norm, axis) if PERIODIC and offset < 0 else offset


def find_bounds(
    item: int,
    rows: Rows,
    block: LabeledRows,
    core_mask: Bytes,
    counts: Int64s,
    lower: Float64s,
    negated_upper: Float64s,
) -> None:
    """Stage: count the rows and the cores (cluster x 2), and find the bounds (cluster x axis)."""
    column_count = get_column_count(block)
    for row in distribute_range(item * block.item_rows, min(block.row_count, (item + 1) * block.item_rows)):
        label = block.labels[row]
        if label >= 0:
            table_row, row_scale = get_table_row(block, item, row, label), get_row_scale(rows, row)
            add_to_table(counts, 2 * table_row, 1)
            add_to_table(counts, 2 * table_row + 1, int64(core_mask[row]))
            for axis in range(column_count):
                value = read_value(rows, row * column_count + axis, row_scale)
                store_float_minimum(lower, table_row * column_count + axis, value)
                store_float_minimum(negated_upper, table_row * column_count + axis, -value)


def sum_offsets(
    item: int, rows: Rows, norm: Norm, block: LabeledRows, lower_bounds: Float64s, scales: Float64s, sums: Int64s
) -> None:
    """Stage: add each row's offsets, times `scales` and rounded, to `sums`. All three tables are cluster x axis."""
    column_count = get_column_count(block)
    for row in distribute_range(item * block.item_rows, min(block.row_count, (item + 1) * block.item_rows)):
        label = block.labels[row]
        if label >= 0:
            table_row, row_scale = get_table_row(block, item, row, label), get_row_scale(rows, row)
            for axis in range(column_count):
                index = label * column_count + axis
                value = read_value(rows, row * column_count + axis, row_scale)
                offset = compute_offset(norm, axis, value, lower_bounds[index])
                add_to_table(sums, table_row * column_count + axis, int64(multiply(offset, scales[index]) + 0.5))


def find_nearest_rows(
    item: int, rows: Rows, norm: Norm, block: LabeledRows, lower_bounds: Float64s, means: Float64s, keys: Int64s
) -> None:
    """Stage: find each cluster's least distance key. `means` are offsets from `lower_bounds`."""
    column_count = get_column_count(block)
    for row in distribute_range(item * block.item_rows, min(block.row_count, (item + 1) * block.item_rows)):
        label = block.labels[row]
        if label >= 0:
            reduced, row_scale = 0.0, get_row_scale(rows, row)
            for axis in range(column_count):
                index = label * column_count + axis
                value = read_value(rows, row * column_count + axis, row_scale)
                gap = compute_offset(norm, axis, value, lower_bounds[index]) - means[index]
                reduced = add_axis(norm, reduced, wrap_gap(gap, get_period(norm, axis)))
            rounded_bits = (float64(reduced).view(int64) + HALF_ROW_RANGE) >> ROW_BITS
            store_minimum(keys, get_table_row(block, item, row, label), rounded_bits << ROW_BITS | row)


def assign_bins(item: int, rows: Rows, block: LabeledRows, bins: Bins, bin_labels: Int64s) -> None:
    """Stage: write the bin of each row, or -1 if its cluster has none."""
    for row in distribute_range(item * block.item_rows, min(block.row_count, (item + 1) * block.item_rows)):
        label, bin_label = block.labels[row], -1
        if label >= 0 and bins.counts[label] > 0:
            offset = read_element(rows.data, DTYPE_CODE, row * block.column_count + bins.axis) - bins.lower[label]
            index = int64(multiply(offset, bins.bins_per_unit[label]))
            bin_label = bins.starts[label] + min(index, bins.counts[label] - 1)
        bin_labels[row] = bin_label
