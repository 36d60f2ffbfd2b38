"""The two scans over every row: sorting a chunk by cell, and finding a partition's halo candidates.

Each runs as kernels on the worker's device, or in NumPy while that is faster than loading them. Both compare the same
float64 coordinates, so their results are identical.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudbscan.devices import process_state
from gpudbscan.devices.base import Device
from gpudbscan.devices.cpu import CPU, NUMPY_CPU
from gpudbscan.devices.gpus import open_gpu, parse_gpu_ordinal
from gpudbscan.errors import GpuError
from gpudbscan.index.base import TIME_AXIS, add_time_axis, make_rows_record
from gpudbscan.inputs.arrays import Array, to_host
from gpudbscan.kernels.partitioned import halos, routing
from gpudbscan.kernels.rows import Rows
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import NO_TIME, Variant
from gpudbscan.metrics.metric import Points
from gpudbscan.partitioned.context import FitContext
from gpudbscan.partitioned.kd_tree import Split, flatten_kd_tree, group_rows_by_cell
from gpudbscan.partitioned.partition import Partition
from gpudbscan.partitioned.proximity import Box, compute_bounding_box
from gpudbscan.planning.execution import activate_device
from gpudbscan.planning.startup import run_or_fall_back

# Estimates for one core, which decide whether loading the kernels, or starting a GPU, pays off.
NUMPY_SECONDS_PER_ROW = 8e-8
KERNEL_SECONDS_PER_ROW = 2e-8
MIN_RUN_ROWS = 1024
RUN_ROWS_PER_CELL = 64  # keeps the runs' counters and boxes below 3 bytes per row
RELATIVE_COMPILE_COST = 0.25  # of a scan's kernels, compared with a fit's
PARITY_CHECK_ROWS = 3 * MIN_RUN_ROWS


class SortedCells(NamedTuple):
    order: np.ndarray  # the row indices by cell, and ascending within each cell
    X: np.ndarray  # the rows in that order
    cells: np.ndarray  # those that have rows, ascending
    row_counts: np.ndarray  # per element of `cells`
    boxes: np.ndarray  # per element of `cells`


def sort_rows_by_cell(context: FitContext, points: Partition, tree: Split | int) -> SortedCells:
    def scan(device: Device, points: Partition) -> SortedCells:
        if device.compiled:
            return sort_with_kernels(device, context, points, tree)
        coordinates = context.compute_coordinates(points)
        rows_by_cell = dict(group_rows_by_cell(tree, coordinates, np.arange(points.row_count)))
        order = np.concatenate(list(rows_by_cell.values()))
        return SortedCells(
            order=order,
            X=points.X.take(order, axis=0),
            cells=np.array(list(rows_by_cell)),
            row_counts=np.array([len(rows) for rows in rows_by_cell.values()]),
            boxes=np.array([compute_bounding_box(coordinates.take(rows, axis=1)) for rows in rows_by_cell.values()]),
        )

    return run_scan(context, points, "sort by cell", scan)


def sort_with_kernels(device: Device, context: FitContext, points: Partition, tree: Split | int) -> SortedCells:
    rows, axis_columns = upload_points(device, context, points)
    flat_tree = flatten_kd_tree(tree)
    row_count, cell_count, axis_count = points.row_count, flat_tree.cell_count, len(context.space.radii)
    run_rows = max(MIN_RUN_ROWS, RUN_ROWS_PER_CELL * cell_count)
    run_count = math.ceil(row_count / run_rows)
    tree_record = routing.KdTree(
        root=flat_tree.root,
        depth=flat_tree.depth,
        columns=device.copy_to_device(get_axis_columns(context, points)[flat_tree.axes]),
        thresholds=device.copy_to_device(flat_tree.thresholds),
        children=device.copy_to_device(flat_tree.children.ravel()),
    )
    cells = device.empty(row_count, np.int32)

    def make_runs(counters: np.ndarray) -> routing.Runs:
        return routing.Runs(
            row_count=row_count,
            run_rows=run_rows,
            run_count=run_count,
            cell_count=cell_count,
            cells=cells,
            counters=device.copy_to_device(counters.ravel()),
        )

    empty_boxes = np.full((run_count, cell_count, 2, axis_count), np.inf)
    empty_boxes[:, :, 1] = -np.inf
    boxes = device.copy_to_device(empty_boxes.ravel())
    runs = make_runs(np.zeros((run_count, cell_count), np.int64))
    items = range(math.ceil(run_count / LANES))
    work = LANES * run_rows * KERNEL_SECONDS_PER_ROW * 1e6
    arguments = rows, tree_record, runs, axis_count, axis_columns, boxes
    device.launch(routing.assign_cells, items, *arguments, variant=get_variant(rows), work=work)

    counts = to_host(runs.counters).reshape(run_count, cell_count).T
    start_offsets = counts.cumsum().reshape(counts.shape) - counts
    order = device.empty(row_count, np.int32)
    X = rows.data if context.metric.prepare is Points else device.copy_to_device(points.X)
    sorted_X = device.empty(points.X.size, points.X.dtype)
    row_bytes = points.X[0].nbytes
    device.launch(routing.scatter_rows, items, make_runs(start_offsets.T), row_bytes, X, sorted_X, order, work=work)

    row_counts = counts.sum(axis=1)
    used_cells = np.flatnonzero(row_counts)
    run_boxes = to_host(boxes).reshape(empty_boxes.shape)
    cell_boxes = np.stack([run_boxes.min(axis=0)[:, 0], run_boxes.max(axis=0)[:, 1]], axis=1)
    return SortedCells(
        order=to_host(order),
        X=to_host(sorted_X).reshape(points.X.shape),
        cells=used_cells,
        row_counts=row_counts[used_cells],
        boxes=cell_boxes[used_cells],
    )


def find_rows_outside_box(context: FitContext, points: Partition, box: Box) -> np.ndarray:
    """Return the indices of the `points` that are not strictly inside `box`."""

    def scan(device: Device, points: Partition) -> tuple[np.ndarray]:
        if not device.compiled:
            coordinates = context.compute_coordinates(points)
            return (((coordinates <= box[0, :, None]) | (coordinates >= box[1, :, None])).any(axis=0),)
        rows, axis_columns = upload_points(device, context, points)
        mask = device.empty(points.row_count, np.uint8)
        device.launch(
            halos.mark_rows_outside_box,
            range(math.ceil(points.row_count / halos.ROWS_PER_ITEM)),
            *(rows, points.row_count, box.shape[1], axis_columns, device.copy_to_device(box.ravel()), mask),
            variant=get_variant(rows),
            work=halos.ROWS_PER_ITEM * KERNEL_SECONDS_PER_ROW * 1e6 / 4,
        )
        return (to_host(mask).view(bool),)

    (outside_mask,) = run_scan(context, points, "find halo candidates", scan)
    return np.flatnonzero(outside_mask)


def get_axis_columns(context: FitContext, points: Partition) -> np.ndarray:
    """Return the axis of `Rows` for each axis of the partition space. The group and time follow the last column."""
    width = points.X.shape[1]
    return np.array([*context.space.columns, width, width + 1], np.int32)


def get_variant(rows: Rows) -> Variant:
    return Variant(dtype_code=rows.dtype_code, time=NO_TIME if rows.time_coordinates is None else TIME_AXIS)


def upload_points(device: Device, context: FitContext, points: Partition) -> tuple[Rows, Array]:
    """Return the prepared rows, and `get_axis_columns`, on `device`."""
    prepared = context.metric.prepare(points.X)  # on the host, like the coordinates of every other box test
    arrays = {"X": prepared.X, "scale": prepared.scale, "group": points.group}
    uploaded = {name: device.copy_to_device(array) for name, array in arrays.items() if array is not None}
    rows = make_rows_record(Points(**uploaded), spacing=1.0)
    if times := points.get_times(context.time_rule):
        rows = add_time_axis(rows, device.copy_to_device(times.compute_coordinates()))
    return rows, device.copy_to_device(get_axis_columns(context, points))


def run_scan[T: tuple[np.ndarray, ...]](
    context: FitContext, points: Partition, scan_name: str, scan: Callable[[Device, Partition], T]
) -> T:
    """Run `scan` on the device that `context.settings` names, or else on the one that finishes first."""
    settings = context.settings
    if not len(context.space.radii):  # a metric that is not a norm, without groups or times
        return scan(NUMPY_CPU, points)
    choose = partial(run_or_fall_back, relative_compile_cost=RELATIVE_COMPILE_COST)

    def scan_with_cpu_kernels() -> T:
        with activate_device(CPU, settings):
            return scan(CPU, points)

    def scan_on_cpu() -> T:
        numpy_seconds = context.rows_per_worker * NUMPY_SECONDS_PER_ROW
        return choose("cpu", scan_with_cpu_kernels, lambda: scan(NUMPY_CPU, points), numpy_seconds)

    def scan_on_gpu() -> T:
        device = open_gpu(parse_gpu_ordinal(settings.device))
        with activate_device(device, settings):
            check_scan_parity(device, points, scan_name, scan)
            return scan(device, points)

    if settings.device.startswith("cuda"):
        return scan_on_gpu()
    if settings.device == "auto" and None not in process_state.current.failed_gpus:
        with suppress(GpuError, MemoryError):  # the index's own fallback issues the warning
            return choose("cuda", scan_on_gpu, scan_on_cpu, context.rows_per_worker * KERNEL_SECONDS_PER_ROW)
    return scan_on_cpu()


def check_scan_parity(
    device: Device, points: Partition, scan_name: str, scan: Callable[[Device, Partition], tuple[np.ndarray, ...]]
) -> None:
    """Raise GpuError if the GPU's result for the first rows differs from NumPy's. It runs once per process."""
    passed_checks, key = process_state.current.passed_parity_checks, (scan_name, device.name, points.X.dtype)
    if key not in passed_checks:
        sample = points.take_rows(np.arange(min(points.row_count, PARITY_CHECK_ROWS)))
        if not all(map(np.array_equal, scan(device, sample), scan(NUMPY_CPU, sample))):
            advice = "update its driver, or use device='cpu'"
            raise GpuError(f"{device.name} failed the parity check of the scan {scan_name!r}; {advice}")
        passed_checks.add(key)
