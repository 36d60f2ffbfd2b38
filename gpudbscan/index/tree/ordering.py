"""Make the rows' Morton keys, in whose order near points are mostly close."""

from typing import NamedTuple

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.base import TIME_AXIS, add_time_axis, make_chunk_range
from gpudbscan.inputs.arrays import Array
from gpudbscan.inputs.times import Times
from gpudbscan.kernels.rows import Rows
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.kernels.tree import morton
from gpudbscan.kernels.tree.morton import HEADER_SIZE, TABLE_SIZE, MortonEncoding

MAX_SAMPLE_COUNT = 1024
KEY_CHUNK_SIZES = 2 * LANES, 2048  # the range of rows in one item of `make_keys`
# The radii that one window of time spans on its axis. It matches the margin around every axis: with less, visits to one
# place would be cut along that margin before they are cut in time, and each tile would overlap many others.
TIME_STRETCH = 4


class Ordering(NamedTuple):
    keys: Array  # the low `row_bits` of each are its row
    row_bits: int
    medians: Array  # of a sample of each axis
    rows: Rows  # these three say how `read_ordering_coordinate` reads the axes that were encoded
    axis_count: int
    variant: Variant


def make_keys(
    device: Device, rows: Rows, radius: float, extents: Array | None = None, times: Times | None = None
) -> Ordering:
    """Return unsorted keys for searches of about `radius`. If given, `extents` receives `MortonEncoding.extents`."""
    variant, axes, row_bits = Variant(dtype_code=rows.dtype_code), range(rows.dim), (rows.row_count - 1).bit_length()
    if times is not None:
        coordinates = times.compute_coordinates()
        coordinates *= TIME_STRETCH * min(radius, 1e290)
        rows, variant, axes = add_time_axis(rows, coordinates), variant._replace(time=TIME_AXIS), range(rows.dim + 1)
    axis_count = len(axes)
    sample_count = min(MAX_SAMPLE_COUNT, max(LANES, 1 << row_bits >> 6))
    samples = device.empty(axis_count * sample_count + 1, np.float64)
    sample_items = range(axis_count * sample_count // LANES)
    device.launch(morton.sample_coordinates, sample_items, rows, sample_count, samples, variant=variant, work=0.15)
    encoding = MortonEncoding(
        rows=rows,
        axis_count=axis_count,
        sample_count=sample_count,
        samples=device.sort_segments(samples, axis_count, sample_count),
        maps=device.empty(axis_count * (HEADER_SIZE + 6 * sample_count), np.float64),
        tables=device.empty(axis_count * TABLE_SIZE, np.int64),
        medians=device.empty(axis_count, np.float64),
        extents=device.empty(2, np.float64) if extents is None else extents,
        row_bits=row_bits,
        margin=min(max(4 * radius, 1e-300), 1e300),
    )
    device.launch(morton.compress_axis_gaps, axes, encoding, work=sample_count / 200)
    device.launch(morton.allocate_morton_bits, axes, encoding)
    keys, chunk_size = (
        device.empty(rows.row_count, np.int64),
        device.choose_chunk_size(rows.row_count, *KEY_CHUNK_SIZES),
    )
    work = axis_count * chunk_size / 700
    device.launch(
        morton.make_keys,
        make_chunk_range(rows.row_count, chunk_size),
        encoding,
        chunk_size,
        keys,
        variant=variant,
        work=work,
    )
    medians = encoding.medians[: rows.dim]
    return Ordering(keys=keys, row_bits=row_bits, medians=medians, rows=rows, axis_count=axis_count, variant=variant)
