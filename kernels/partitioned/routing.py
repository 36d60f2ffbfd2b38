"""A stable counting sort of rows by the k-d tree cell that contains them, with each cell's bounding box.

Each lane processes one *run* of consecutive rows, and has its own counter and box for each cell. So no lane reads
what another writes, and a cell's rows keep their input order.
"""

from numpy import int32

from gpudbscan.kernels.rows import Rows, read_ordering_coordinate
from gpudbscan.kernels.runtime.lanes import LANES, distribute_range, int64, maximum, minimum, view
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Int64s, Record, Untyped


class KdTree(Record):
    """Leaf i is node i, and is its own child, so every descent takes `depth` steps."""

    root: int
    depth: int
    columns: Int32s  # per node: the axis of `Rows` that it splits
    thresholds: Float64s  # per node
    children: Int32s  # node x 2: for coordinates below the threshold, and for the rest


class Runs(Record):
    row_count: int
    run_rows: int
    run_count: int
    cell_count: int
    cells: Int32s  # per row
    counters: Int64s  # run x cell: first the row counts, and then each run's next index in the sorted order


def assign_cells(
    item: int, rows: Rows, tree: KdTree, runs: Runs, axis_count: int, axis_columns: Int32s, boxes: Float64s
) -> None:
    """Stage: for 32 runs, find each row's cell, count it, and extend `boxes` (run x cell x 2 x axis) to contain it."""
    for run in distribute_range(item * LANES, min(runs.run_count, (item + 1) * LANES)):
        start, stop = run * runs.run_rows, min(runs.row_count, (run + 1) * runs.run_rows)
        for row in range(start, stop):
            runs.cells[row] = tree.root
        for _ in range(tree.depth):  # all rows descend one level at a time, so that a CPU overlaps their loads
            for row in range(start, stop):
                node = int64(runs.cells[row])
                is_upper = read_ordering_coordinate(rows, row, tree.columns[node]) >= tree.thresholds[node]
                runs.cells[row] = tree.children[2 * node + int64(is_upper)]
        for row in range(start, stop):
            slot = run * runs.cell_count + runs.cells[row]
            runs.counters[slot] += 1
            lower = 2 * slot * axis_count
            upper = lower + axis_count
            for axis in range(axis_count):
                value = read_ordering_coordinate(rows, row, axis_columns[axis])
                boxes[lower + axis] = minimum(boxes[lower + axis], value)
                boxes[upper + axis] = maximum(boxes[upper + axis], value)


def copy_row(source: Untyped, source_row: int, target: Untyped, target_row: int, row_bytes: int) -> None:
    """Copy in the widest unit, of 8, 4 or 1 bytes, that divides `row_bytes`."""
    if row_bytes & 7 == 0:
        width = row_bytes >> 3
        for column in range(width):
            view(target, int64)[target_row * width + column] = view(source, int64)[source_row * width + column]
    elif row_bytes & 3 == 0:
        width = row_bytes >> 2
        for column in range(width):
            view(target, int32)[target_row * width + column] = view(source, int32)[source_row * width + column]
    else:
        for column in range(row_bytes):
            target[target_row * row_bytes + column] = source[source_row * row_bytes + column]


def scatter_rows(item: int, runs: Runs, row_bytes: int, X: Untyped, sorted_X: Untyped, order: Int32s) -> None:
    """Stage: for 32 runs, copy each row of `X` to its position in `sorted_X`, and its index to that in `order`."""
    for run in distribute_range(item * LANES, min(runs.run_count, (item + 1) * LANES)):
        for row in range(run * runs.run_rows, min(runs.row_count, (run + 1) * runs.run_rows)):
            slot = run * runs.cell_count + runs.cells[row]
            position = runs.counters[slot]
            runs.counters[slot] = position + 1
            order[position] = row
            copy_row(X, row, sorted_X, position, row_bytes)
