"""Put points on a device in the form that an index reads: the metric's coordinates, and each row's group and time."""

from functools import partial

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.dense.row_sums import compute_row_sums
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import Array, get_array_module
from gpudbscan.inputs.groups import UNKNOWN_GROUP
from gpudbscan.inputs.times import Times
from gpudbscan.metrics.metric import ZERO_ROW_REDUCED_DISTANCE, Metric, Points
from gpudbscan.metrics.traits import MetricTraits


def prepare_points(device: Device, metric: Metric, X: Array, group: Array | None, times: Times | None = None) -> Points:
    if metric.takes_row_sums and device.compiled:
        points = metric.prepare(device.copy_to_device(X), partial(compute_row_sums, device))
    elif metric.takes_block_map:
        points = metric.prepare(device.copy_to_device(X), device.map)
    else:
        points = metric.prepare(device.copy_to_device(X))
    if times is not None:
        points = points._replace(times=times._replace(values=device.copy_to_device(times.values)))
    return points if group is None else points._replace(group=device.copy_to_device(group))


def reaches_zero_rows(traits: MetricTraits, workload: Workload) -> bool:
    """Whether a row of zeros can be a neighbor of other rows. Only the dense index measures distances to one."""
    if not traits.has_zero_rows:
        return False
    return workload.reaches_zero_rows or (workload.reduced_eps or 0.0) >= ZERO_ROW_REDUCED_DISTANCE


def assign_singleton_groups(points: Points, zero_rows_are_reached: bool, as_queries: bool = False) -> Points:
    """Give each row that can have no neighbor a group of its own. Such queries share one that no target has."""
    isolated_mask = points.undefined_distance_mask
    if isolated_mask is None and not zero_rows_are_reached:
        isolated_mask = points.zero_row_mask
    if isolated_mask is None:
        return points
    xp = get_array_module(isolated_mask)
    group = xp.zeros(len(isolated_mask), np.int32) if points.group is None else points.group
    singleton_groups = UNKNOWN_GROUP if as_queries else group.max() + xp.cumsum(isolated_mask)
    return points._replace(group=xp.where(isolated_mask, singleton_groups, group).astype(np.int32))
