"""Build the index that suits the points and the workload. The choice never changes a result.

Most kinds of index are imported on first use, which shortens a small first call.
"""

from typing import Any

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.errors import MemoryLimitError
from gpudbscan.index.base import NeighborIndex
from gpudbscan.index.dense.dense_index import DenseIndex
from gpudbscan.index.dense.edge_generator import EdgeGenerator
from gpudbscan.index.dense.numpy_generators import (
    LibraryGenerator,
    NumpyBitsGenerator,
    NumpyNormGenerator,
)
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import is_sparse
from gpudbscan.metrics.metric import Metric, Points
from gpudbscan.planning.preparation import (
    assign_singleton_groups,
    prepare_points,
    reaches_zero_rows,
)
from gpudbscan.planning.validated_input import ValidatedInput


def build_index(data: ValidatedInput, workload: Workload, device: Device) -> NeighborIndex:
    """Return an index on the active `device`. It serves `workload` for as long as the caller keeps it."""
    points = prepare_points(device, data.metric, data.X, data.group, data.times)
    points = assign_singleton_groups(points, reaches_zero_rows(data.traits, workload))
    device.progress.begin("index")
    index, reason = choose_index(device, data, workload, points)
    index.reason = reason
    return index


def choose_index(device: Device, data: ValidatedInput, workload: Workload, points: Points) -> tuple[NeighborIndex, str]:
    metric = data.metric
    if metric.family == "precomputed":
        from gpudbscan.index.precomputed import PrecomputedIndex

        return PrecomputedIndex(device, metric, points, is_square=not workload.query_count), "the distances are given"
    if metric.family == "norm" and device.compiled:
        from gpudbscan.planning.norm_planner import NormIndexPlanner

        return NormIndexPlanner(device, data, workload, points).choose_index()
    generator, reason = choose_edge_generator(device, data, points)
    return DenseIndex(device, metric, points, generator), reason


def choose_edge_generator(device: Device, data: ValidatedInput, points: Points) -> tuple[EdgeGenerator[Any, Any], str]:
    """For the inputs on which the tree is not a candidate."""
    metric = data.metric
    if metric.family == "ratio" and device.compiled:
        return choose_ratio_generator(device, metric, points)
    if metric.family == "ratio":
        return LibraryGenerator(device, metric, points), "SciPy evaluates the metric"
    if metric.family == "library":
        return LibraryGenerator(device, metric, points, threaded=data.traits.is_thread_safe), "the metric has no kernel"
    if is_sparse(points.X):
        from gpudbscan.index.dense.sparse_generator import SparseGenerator

        return SparseGenerator(device, metric, points), "X is sparse"
    if metric.family == "bits":
        from gpudbscan.index.dense.bits_generator import BitsGenerator

        generator_type = BitsGenerator if device.compiled else NumpyBitsGenerator
        return generator_type(device, metric, points), "the rows are sets of bits"
    return NumpyNormGenerator(device, metric, points), "NumPy has no tree"


def choose_ratio_generator(device: Device, metric: Metric, points: Points) -> tuple[EdgeGenerator[Any, Any], str]:
    """Use kernels, or SciPy if only that fits the memory budget. A MemoryLimitError states the lesser requirement."""
    from gpudbscan.index.dense.ratio_generator import RatioGenerator

    try:
        return RatioGenerator(device, metric, points), "the metric has no tree"
    except MemoryLimitError as kernel_error:
        if device.xp is not np:
            raise
        try:
            return LibraryGenerator(device, metric, points), "a float64 copy of X exceeds the memory budget"
        except MemoryLimitError as scipy_error:
            raise min(kernel_error, scipy_error, key=lambda error: error.required_bytes) from None
