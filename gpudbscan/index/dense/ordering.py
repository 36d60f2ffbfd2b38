"""Order projected points so that a block holds near points. The order affects speed only, never a result."""

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.base import make_chunk_range
from gpudbscan.inputs.arrays import Array
from gpudbscan.kernels.dense.projection import KeyEncoding, make_sort_keys
from gpudbscan.kernels.runtime.lanes import LANES

CELL_BITS = 14  # of the widest axis: its cells are then about as small as the filter resolves
MAX_CODE_BITS = 32  # which leaves 31 for the row


def fit_key_encoding(device: Device, sample: np.ndarray) -> KeyEncoding:
    """Fit a Morton code to a sample of coordinates. An axis gets bits only once the cells are narrower than it is."""
    lower, upper = sample.min(axis=0).astype(np.float64), sample.max(axis=0).astype(np.float64)
    widths = upper - lower
    cell_size = max(float(widths.max()), 1.0) / 2**CELL_BITS
    shifts = np.arange(CELL_BITS)[::-1]
    has_bit = widths > cell_size * 2.0 ** shifts[:, None]
    levels, bit_axes = np.nonzero(has_bit)
    cell_counts = 2.0 ** has_bit.sum(axis=0)
    bits = device.copy_to_device(np.array([bit_axes, shifts[levels]], np.int32)[:, :MAX_CODE_BITS].copy())
    cells = device.copy_to_device(np.array([(cell_counts - (lower + upper) / cell_size) / 2, cell_counts - 1]))
    return KeyEncoding(
        axis_count=sample.shape[1],
        cells_per_unit=1 / cell_size,
        origin_cells=cells[0],
        last_cells=cells[1],
        bit_count=bits.shape[1],
        bit_axes=bits[0],
        bit_shifts=bits[1],
        row_bits=63 - MAX_CODE_BITS,
    )


def sort_by_key(device: Device, encoding: KeyEncoding, coordinates: Array) -> Array:
    """Return the rows of float32 `coordinates` in the order of their keys."""
    row_count = len(coordinates)
    keys = device.empty(row_count, np.int64)
    device.launch(make_sort_keys, make_chunk_range(row_count, LANES), row_count, coordinates, encoding, keys, work=1.0)
    return device.sort(keys) & (1 << encoding.row_bits) - 1
