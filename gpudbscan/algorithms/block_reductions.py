"""What a summary computes from one block of rows, and the functions that merge two blocks' results.

Each runs as a kernel or in NumPy.
Both do the same float64 operations, and add only integers, so they agree to the bit.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.algorithms.row_blocks import Block
from gpudbscan.index.base import make_norm_record, make_rows_record
from gpudbscan.inputs.arrays import Array, get_array_module, iterate_row_blocks
from gpudbscan.kernels.runtime.binding import copy_function
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.kernels.summaries import reductions, sphere
from gpudbscan.kernels.summaries.reductions import HALF_ROW_RANGE, MAGNITUDE_MASK, ROW_BITS
from gpudbscan.metrics.metric import Metric, Points, raise_to_power

NO_ROW_KEY = MAGNITUDE_MASK
PADDING_ROWS = 16  # after each copy of a table, so that two threads never write to one cache line
MIN_ROWS_PER_TABLE_ROW = 4  # limits the copies of a table, which are filled and then reduced
MAX_GPU_COPIES = 1024
GPU_ITEM_ROWS = 4 * LANES
MICROSECONDS_PER_ELEMENT = 0.002


class Bounds(NamedTuple):
    sizes: Array
    core_counts: Array
    lower: Array  # cluster x axis
    upper: Array


class NearestRows(NamedTuple):
    distance_keys: Array  # for each cluster
    rows: Array


class KernelLaunch:
    """The layout of a block's tables, and the arguments that all stages take."""

    def __init__(self, block: Block, cluster_count: int) -> None:
        self.device, self.cluster_count = block.device, cluster_count
        row_count, column_count = block.points.X.shape
        copy_stride = cluster_count + PADDING_ROWS
        max_copies = max(1, row_count // (MIN_ROWS_PER_TABLE_ROW * copy_stride))
        if self.device.xp is np:
            copy_count = min(self.device.threads, max_copies)
            item_rows = math.ceil(row_count / copy_count)
        else:
            copy_count, item_rows = min(MAX_GPU_COPIES, 1 << (max_copies.bit_length() - 1)), GPU_ITEM_ROWS
        self.rows = make_rows_record(block.points)
        self.layout = reductions.LabeledRows(
            labels=block.labels,
            row_count=row_count,
            column_count=column_count,
            item_rows=item_rows,
            copy_count=copy_count,
            copy_stride=copy_stride,
        )

    def make_table(self, initial_value: float, *row_shape: int) -> Array:
        """Of int64 or float64, as `initial_value` is."""
        xp, shape = self.device.xp, (self.layout.copy_count, self.layout.copy_stride, *row_shape)
        dtype = np.float64 if isinstance(initial_value, float) else np.int64
        return xp.full(shape, initial_value, dtype) if initial_value else xp.zeros(shape, dtype)

    def reduce_copies(self, table: Array, method: str) -> Array:
        table = table[:, : self.cluster_count]
        return table[0] if len(table) == 1 else getattr(table, method)(axis=0)

    def run(self, stage: Stage, metric: Metric | None, *arguments: Any) -> None:
        layout = self.layout
        variant = Variant(dim=layout.column_count if layout.column_count <= 3 else 0, dtype_code=self.rows.dtype_code)
        records: list[Any] = [self.rows, layout]
        if metric is not None:
            variant = variant._replace(norm=metric.norm, periodic=metric.period is not None)
            records.insert(1, make_norm_record(self.device, metric))
        items = range(math.ceil(layout.row_count / layout.item_rows))
        work = layout.item_rows * layout.column_count * MICROSECONDS_PER_ELEMENT
        self.device.launch(stage, items, *records, *arguments, variant=variant, work=work)


def iterate_clustered_rows(block: Block) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the indices, labels and float64 coordinates of the rows that are not noise, in cache-sized batches."""
    X, scale = block.points.X, block.points.scale
    for batch in iterate_row_blocks(X):
        rows = batch.start + np.flatnonzero(block.labels[batch] >= 0)
        values = X.take(rows, axis=0).astype(np.float64, copy=False)
        yield rows, block.labels[rows], values if scale is None else values * scale[rows, None]


def reduce_at(ufunc: np.ufunc, table: np.ndarray, labels: np.ndarray, values: np.ndarray) -> None:
    """`ufunc.at(table, labels, values)` on flat arrays, for which NumPy has a fast loop."""
    indices = labels[:, None] * table.shape[1] + np.arange(table.shape[1])
    ufunc.at(table.reshape(-1), indices.reshape(-1), values.reshape(-1))


def decode_minima(launch: KernelLaunch, table: Array) -> Array:
    """Reduce a table that `store_float_minimum` filled. Infinity's key has infinity's bits."""
    if launch.device.xp is np:
        return launch.reduce_copies(table, "min")
    keys = launch.reduce_copies(table.view(np.int64), "min")
    return (keys ^ ((keys >> 63) & MAGNITUDE_MASK)).view(np.float64)


def find_bounds(block: Block, cluster_count: int) -> Bounds:
    """A cluster without rows has bounds from infinity to minus infinity. No bound is -0.0."""
    column_count = block.points.X.shape[1]
    if block.device.compiled:
        launch = KernelLaunch(block, cluster_count)
        counts, tables = launch.make_table(0, 2), [launch.make_table(np.inf, column_count) for _ in range(2)]
        launch.run(reductions.find_bounds, None, block.core_mask, counts, *tables)
        sizes, core_counts = launch.reduce_copies(counts, "sum").T.copy()
        lower, upper = (decode_minima(launch, table) for table in tables)
        lower += 0.0
        block.device.xp.subtract(0.0, upper, out=upper)
        return Bounds(sizes=sizes, core_counts=core_counts, lower=lower, upper=upper)
    lower = np.full((cluster_count, column_count), np.inf)
    upper = -lower
    for _, labels, values in iterate_clustered_rows(block):
        reduce_at(np.fmin, lower, labels, values)
        reduce_at(np.fmax, upper, labels, values)
    sizes, core_counts = (
        np.bincount(labels + 1, minlength=cluster_count + 1)[1:]
        for labels in (block.labels, block.labels[block.core_mask])
    )
    return Bounds(sizes=sizes, core_counts=core_counts, lower=lower + 0.0, upper=upper + 0.0)


def merge_bounds(left: Bounds, right: Bounds) -> Bounds:
    xp = get_array_module(left.lower)
    return Bounds(
        sizes=left.sizes + right.sizes,
        core_counts=left.core_counts + right.core_counts,
        lower=xp.minimum(left.lower, right.lower),
        upper=xp.maximum(left.upper, right.upper),
    )


def compute_offsets(values: Array, lower_bounds: Array, period: np.ndarray | None) -> Array:
    """Coordinates relative to their clusters' lower bounds, continued across the edge of a periodic axis."""
    xp, offsets = get_array_module(values), values - lower_bounds
    return offsets if period is None else xp.where(offsets < 0, offsets + xp.asarray(period), offsets)


def sum_offsets(block: Block, metric: Metric, lower_bounds: Array, scales: Array) -> Array:
    """Each cluster's sum of fixed-point offsets. Blocks merge by addition."""
    if block.device.compiled:
        launch = KernelLaunch(block, len(scales))
        sums = launch.make_table(0, scales.shape[1])
        launch.run(reductions.sum_offsets, metric, lower_bounds, scales, sums)
        return launch.reduce_copies(sums, "sum")
    sums = np.zeros(scales.shape, np.int64)
    for _, labels, values in iterate_clustered_rows(block):
        offsets = compute_offsets(values, lower_bounds.take(labels, axis=0), metric.period)
        reduce_at(np.add, sums, labels, (offsets * scales.take(labels, axis=0) + 0.5).astype(np.int64))
    return sums


def find_nearest_rows(block: Block, metric: Metric, lower_bounds: Array, means: Array) -> NearestRows:
    """Each cluster's row that is nearest to `means`, which are offsets from `lower_bounds`."""
    if block.device.compiled:
        launch = KernelLaunch(block, len(means))
        keys = launch.make_table(NO_ROW_KEY)
        launch.run(reductions.find_nearest_rows, metric, lower_bounds, means, keys)
        keys = launch.reduce_copies(keys, "min")
    else:
        keys = np.full(len(means), NO_ROW_KEY)
        for rows, labels, values in iterate_clustered_rows(block):
            offsets = compute_offsets(values, lower_bounds.take(labels, axis=0), metric.period)
            reduced = compute_reduced_norms(abs(offsets - means.take(labels, axis=0)), metric)
            np.minimum.at(keys, labels, encode_distances(reduced, rows))
    return decode_nearest_rows(keys, block.start_row)


def encode_distances(distances: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (distances.view(np.int64) + HALF_ROW_RANGE) >> ROW_BITS << ROW_BITS | rows


def decode_nearest_rows(keys: Array, start_row: int) -> NearestRows:
    return NearestRows(distance_keys=keys >> ROW_BITS, rows=(keys & ((1 << ROW_BITS) - 1)) + start_row)


def compute_reduced_norms(gaps: np.ndarray, metric: Metric) -> np.ndarray:
    """The reduced distance of each row of absolute `gaps`, added in column order."""
    if metric.period is not None:
        gaps = np.where(metric.period > 0, np.minimum(gaps, metric.period - gaps), gaps)
    if metric.p == np.inf:
        return abs(gaps).max(axis=1)
    reduced = np.zeros(len(gaps))
    with np.errstate(over="ignore"):
        for terms in raise_to_power(abs(gaps), metric.p).T:
            reduced += terms
    return reduced


def merge_nearest_rows(earlier: NearestRows, later: NearestRows) -> NearestRows:
    xp = get_array_module(earlier.rows)
    return NearestRows(
        distance_keys=xp.minimum(earlier.distance_keys, later.distance_keys),
        rows=xp.where(later.distance_keys < earlier.distance_keys, later.rows, earlier.rows),
    )


def project_to_sphere(block: Block, radians_per_unit: float) -> Points:
    """The unit vectors of a block of latitudes and longitudes."""
    X, device = block.points.X, block.device
    vectors = device.empty(3 * len(X), np.float64)
    if device.compiled:
        rows, items = make_rows_record(block.points), range(math.ceil(len(X) / sphere.ITEM_ROWS))
        arguments, variant = (rows, len(X), radians_per_unit, vectors), Variant(dtype_code=rows.dtype_code)
        device.launch(sphere.project_rows, items, *arguments, variant=variant, work=sphere.ITEM_ROWS / 100)
    else:
        compute_unit_vectors = copy_function(
            sphere.compute_unit_vector, "compute_unit_vectors", {"multiply": np.multiply}
        )
        for batch in iterate_row_blocks(X):
            latitudes, longitudes = X[batch].T.astype(np.float64, order="C")
            vectors.reshape(-1, 3)[batch].T[:] = compute_unit_vectors(latitudes, longitudes, radians_per_unit)
    return Points(vectors.reshape(-1, 3))
