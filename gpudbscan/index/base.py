"""The queries that every neighbor index answers. An index knows nothing of clusters, and stores no query's state.

Arrays are on the index's device and in row order.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.spanning import Edges, NearestLists
from gpudbscan.inputs.arrays import Array
from gpudbscan.inputs.times import Times
from gpudbscan.inputs.validation import CoreThreshold
from gpudbscan.kernels import formulas
from gpudbscan.kernels.formulas import FilterError
from gpudbscan.kernels.rows import Norm, Rows
from gpudbscan.kernels.runtime.variant import FLOAT_TIME, INTEGER_TIME, NO_TIME, SUPPORTED_DTYPES, Variant
from gpudbscan.kernels.times import TimeThreshold
from gpudbscan.metrics.metric import Metric, Points

DTYPE_CODES = {dtype: dtype_code for dtype_code, dtype in enumerate(SUPPORTED_DTYPES)} | {
    np.dtype(bool): SUPPORTED_DTYPES.index(np.dtype(np.uint8))
}
FLOAT32_UNIT_ROUNDOFF = 2.0**-24  # float32's relative rounding error
UNBOUNDED_WEIGHT = 2**63 - 1  # a weight that no neighborhood reaches
TIME_AXIS = FLOAT_TIME  # `Variant.time` for the stages that read only time coordinates
NO_TIME_THRESHOLD = TimeThreshold()


# Intermediate results. Each index defines its own records for them, and only that index reads them.
Selection = Any  # the points whose neighborhood weight reaches a threshold
Components = Any  # the connected components of the selected points
Numbering = Any  # a number for each component
Targets = Any  # the labeled points that `assign` searches


class NeighborPredicate(NamedTuple):
    """The condition under which two points are neighbors.

    Its other terms are fixed when an index is built, since they determine the layout, and hold in every query: the
    points have the same `Points.group`, and their `Points.times` are within the time threshold.
    """

    reduced_eps: float


class Labeling(NamedTuple):
    labels: Array  # int64: a component's number, or -1
    selected_mask: Array
    component_count: Any  # an int or a device scalar: `int()` of it may synchronize the device, so read it last


class NeighborIndex(ABC):
    """An index of points. It answers any query within the workload that it was built for, in any order.

    `select_by_weight`, `connect_selected`, `number_components` and `label_points` form a chain: each consumes the
    result of the one before, whose memory it may reuse. Other queries may run between them.
    """

    name: str  # for `Plan.engine`
    reason = ""  # why the planner chose this index
    saturating_reduced_eps = math.inf  # it covers every pair within a group; pass it in place of any larger value

    def __init__(self, device: Device, metric: Metric, points: Points) -> None:
        self.device, self.metric, self.points = device, metric, points
        self.row_count = points.X.shape[0]

    @abstractmethod
    def select_by_weight(self, predicate: NeighborPredicate, threshold: CoreThreshold) -> Selection:
        """Select the points whose neighbors' count or weight, their own included, reaches `threshold`."""

    @abstractmethod
    def connect_selected(self, selection: Selection) -> Components:
        """Find the connected components of the selected points, under the predicate of `selection`."""

    @abstractmethod
    def number_components(self, components: Components) -> Numbering:
        """Number the components from 0, in the order of their lowest rows."""

    @abstractmethod
    def label_points(self, numbering: Numbering, label_adjacent: bool) -> Labeling:
        """Give each selected point its component's number.

        If `label_adjacent`, each other point takes the lowest number among its selected neighbors. The rest take -1.
        """

    @abstractmethod
    def count_neighbors(self, predicate: NeighborPredicate) -> Array:
        """Count each point's neighbors, itself included."""

    @abstractmethod
    def sum_neighbor_weights(self, predicate: NeighborPredicate, threshold: CoreThreshold) -> Array:
        """Sum the weights of each point's neighbors, its own included. A monotone sum may stop at `threshold`."""

    @abstractmethod
    def list_neighbors(self, predicate: NeighborPredicate, offsets: Array) -> Array:
        """Return `row << 32 | neighbor` for every pair, in any order. `offsets` is the prefix sum of the counts."""

    @abstractmethod
    def measure_pairs(self, left: Array, right: Array) -> Array:
        """Return the reduced distances between the rows `left` and the rows `right`."""

    @abstractmethod
    def find_kth_nearest(self, k: int, stride: int) -> Array:
        """Return every `stride`-th row's reduced distance to its k-th nearest point, itself included, or infinity."""

    @abstractmethod
    def prepare_targets(self, labels: Array) -> Targets:
        """Prepare one int64 label per row for any number of `assign` calls. A negative label excludes its row."""

    @abstractmethod
    def assign(
        self, predicate: NeighborPredicate, targets: Targets, queries: Points | None, nearest_only: bool
    ) -> Array:
        """Give each query the lowest label among its neighboring targets, or among the nearest of those; else -1.

        With `queries=None` the queries are the index's own points, and each target keeps its label.
        """

    @abstractmethod
    def find_nearest(self, k: int, queries: Points | None = None) -> NearestLists:
        """List each query's k nearest points of its group. With `queries=None` they are the index's own points.

        Then each is a candidate for its own list, and the last column is `find_kth_nearest(k)`.
        """

    @abstractmethod
    def find_spanning_forest(self, lists: NearestLists) -> Edges:
        """Return the edges, in any order, of a minimum spanning forest. `lists` is from `find_nearest(k)`.

        An edge's weight is the largest of its reduced distance and the last distances in its two ends' lists.
        There is no edge of infinite weight, and none between groups.
        """


def make_rows_record(points: Points, spacing: float = 0.0) -> Rows:
    """Return points as kernels read them. With a `spacing`, the group becomes one more axis."""
    X, has_group_axis = points.X, points.group is not None and spacing > 0
    return Rows(
        data=X,
        dtype_code=DTYPE_CODES[X.dtype],
        itemsize=X.itemsize,
        row_count=X.shape[0],
        width=X.shape[1],
        scaled=points.scale is not None,
        scale=points.scale,
        dim=X.shape[1] + has_group_axis,
        group=points.group,
        spacing=spacing,
        raw_data=points.raw_rows,
        raw_dtype_code=0 if points.raw_rows is None else DTYPE_CODES[points.raw_rows.dtype],
    )


def make_norm_record(device: Device, metric: Metric) -> Norm:
    coefficients = metric.ratio_weights if metric.ratio else metric.raw_formula.coefficients
    return Norm(
        p=metric.p,
        period=None if metric.period is None else device.copy_to_device(np.append(metric.period, 0.0)),
        coefficients=None if coefficients is None else device.copy_to_device(coefficients),
    )


def make_filter_error_record(metric: Metric, radius: float, queries: Points, targets: Points) -> FilterError:
    """Bound how far the coordinates' distances are from the defining formula's, most tightly near `radius`."""
    gain, offset = metric.linearize_filter_error(radius, queries.coordinate_error + targets.coordinate_error)
    return FilterError(gain=gain, offset=offset)


def get_time_type(times: Times | None) -> int:
    """Return `Variant.time`."""
    if times is None:
        return NO_TIME
    return FLOAT_TIME if times.rule.dtype.kind == "f" else INTEGER_TIME


def make_time_threshold_record(times: Times | None) -> TimeThreshold:
    if times is None:
        return NO_TIME_THRESHOLD
    threshold = times.rule.threshold
    return TimeThreshold(value=threshold) if get_time_type(times) == FLOAT_TIME else TimeThreshold(ticks=threshold)


def add_time_axis(rows: Rows, coordinates: Array) -> Rows:
    """Return `rows` for `read_ordering_coordinate`. That reads no times, so it takes `TIME_AXIS` for both types."""
    return replace(rows, time_coordinates=coordinates)


def make_chunk_range(count: int, size: int) -> range:
    """Return the indices of the chunks of `size` elements that cover `count` elements."""
    return range(-(-count // size))


def measure_rows(
    device: Device, norm: Norm, variant: Variant, queries: Rows, rows: Rows, left: Array, right: Array
) -> Array:
    reduced = device.empty(len(left), np.float64)
    left, right = left.astype(np.int32, copy=False), right.astype(np.int32, copy=False)
    device.launch(
        formulas.measure_pairs,
        make_chunk_range(len(left), formulas.PAIRS_PER_ITEM),
        norm,
        queries,
        rows,
        len(left),
        left,
        right,
        reduced,
        variant=variant._replace(query_dtype_code=queries.dtype_code),
        work=1 + rows.dim / 4,
    )
    return reduced
