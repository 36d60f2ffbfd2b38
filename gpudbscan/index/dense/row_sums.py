"""`transforms.sum_columns` as one kernel, with the same result to the bit."""

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.base import make_chunk_range, make_rows_record
from gpudbscan.inputs.arrays import Array
from gpudbscan.kernels.dense.row_sums import sum_rows
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.metrics.metric import Points


def compute_row_sums(device: Device, X: Array, squared: bool) -> Array:
    rows, sums = make_rows_record(Points(device.xp.ascontiguousarray(X))), device.empty(len(X), np.float64)
    variant = Variant(dtype_code=rows.dtype_code)
    device.launch(
        sum_rows, make_chunk_range(rows.row_count, LANES), rows, squared, sums, variant=variant, work=rows.width / 40
    )
    return sums
