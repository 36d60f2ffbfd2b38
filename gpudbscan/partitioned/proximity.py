"""Conservative tests of which points and boxes are within eps of a box.

A test may report a false positive, and never a false negative: the labels' exactness depends on that.
"""

from typing import NamedTuple

import numpy as np

from gpudbscan.metrics.metric import Metric, Points

MAX_AXES = 8  # any subset of the axes gives a lower bound on a distance, and more seldom exclude a partition
GROUP_RADIUS = 1e-100  # group codes are integers on one more axis, which this radius makes the first to be split
SPREAD_SAMPLE_ROWS = 1024

Box = np.ndarray  # 2 x axes: the minimum and the maximum coordinates
Coordinates = np.ndarray  # axes x points, float64


class PartitionSpace(NamedTuple):
    """The axes on which partitions are split and bounded: some columns of the prepared rows, the group, and time."""

    columns: list[int]
    radii: np.ndarray  # per axis: an upper bound on the coordinate difference of two neighbors
    periods: np.ndarray  # per axis; 0 where it is not periodic
    p: float
    has_time_axis: bool = False  # it is the last, and has a threshold of its own

    def compute_coordinates(self, points: Points) -> Coordinates:
        """Return exactly the float64 values that the metric's formula subtracts."""
        coordinates = np.empty((len(self.radii), len(points.X)))
        for axis, column in enumerate(self.columns):
            coordinates[axis] = points.X[:, column]
        if points.scale is not None:
            coordinates[: len(self.columns)] *= points.scale
        if points.group is not None:
            coordinates[len(self.columns)] = points.group
        if points.times is not None:
            coordinates[-1] = points.times.compute_coordinates()
        return coordinates

    def find_boxes_near_box(self, boxes: np.ndarray, box: Box) -> np.ndarray:
        """Return the indices of the `boxes` that may contain a neighbor of a point in `box`."""
        with np.errstate(over="ignore", invalid="ignore"):
            gaps = np.maximum(boxes[:, 0] - box[1], box[0] - boxes[:, 1])
            wrapped_gaps = self.periods - np.maximum(boxes[:, 1] - box[0], box[1] - boxes[:, 0])
            gaps = np.where(self.periods > 0, np.minimum(gaps, wrapped_gaps), gaps)
            gaps = gaps.clip(0) / self.radii
            if self.has_time_axis:
                gaps[:, -1] = np.where(gaps[:, -1] <= 1, 0.0, np.inf)
            distances = gaps.max(axis=1, initial=0) if self.p == np.inf else (gaps**self.p).sum(axis=1)
        return np.flatnonzero(distances <= 1)

    def find_points_near_box(self, coordinates: Coordinates, bounds: Box, box: Box) -> np.ndarray:
        """Return the indices of the points that are within `radii` of `box` on every axis. All lie in `bounds`.

        Rounding is monotone, so a coordinate that is within a limit is within the rounded limit too.
        """
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            lower, upper = box[0] - self.radii, box[1] + self.radii
            overlaps = (np.minimum(upper, bounds[1]) - np.maximum(lower, bounds[0])) / (bounds[1] - bounds[0])
        rows = None
        for axis in np.argsort(overlaps):  # the most selective axis first
            if lower[axis] > bounds[0, axis] or upper[axis] < bounds[1, axis]:
                values = coordinates[axis] if rows is None else coordinates[axis].take(rows)
                is_near = (values >= lower[axis]) & (values <= upper[axis])
                if period := self.periods[axis]:
                    is_near |= (values >= lower[axis] + period) | (values <= upper[axis] - period)
                rows = np.flatnonzero(is_near) if rows is None else rows[is_near]
        return np.arange(coordinates.shape[1]) if rows is None else rows

    def compute_interior_box(self, bounds: Box, boxes: list[Box]) -> Box | None:
        """Return a box whose interior has no point of `bounds` that `find_points_near_box` accepts for any of `boxes`.

        Each of `boxes` is excluded by one face: the one that removes the smallest fraction of `bounds`. Return None if
        some box has no such face.
        """
        axis_count = len(self.radii)
        box_array = np.reshape(boxes, (len(boxes), 2, axis_count))
        is_open = self.periods == 0
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            lower, upper = box_array[:, 0] - self.radii, box_array[:, 1] + self.radii
            # A face excludes a box only if no point of `bounds` reaches it across the periodic boundary.
            is_lower_face = (upper < bounds[1]) & (is_open | (lower + self.periods > bounds[1]))
            is_upper_face = (lower > bounds[0]) & (is_open | (upper - self.periods < bounds[0]))
            kept_fractions = np.hstack([bounds[1] - upper, lower - bounds[0]]) / np.tile(bounds[1] - bounds[0], 2)
        is_usable = np.hstack([is_lower_face, is_upper_face])  # box x face
        if not is_usable.any(axis=1).all():
            return None
        is_chosen = np.zeros_like(is_usable)
        if len(boxes):
            best_faces = np.where(is_usable, np.nan_to_num(kept_fractions), -1).argmax(axis=1)
            is_chosen[np.arange(len(boxes)), best_faces] = True
        interior_lower = upper.max(axis=0, where=is_chosen[:, :axis_count], initial=-np.inf)
        interior_upper = lower.min(axis=0, where=is_chosen[:, axis_count:], initial=np.inf)
        return np.stack([interior_lower, interior_upper])


def choose_partition_space(metric: Metric, reduced_eps: float, sample: Points) -> PartitionSpace:
    """Choose the columns with the largest spread in `sample`.

    A metric that is not a norm has no usable column, so all partitions of one group are near each other.

    The rounding error of a difference's power, and of each sum, is far below 1e-9 of `reduced_eps`. The rounding
    error of a difference across a periodic boundary is proportional to the period.
    """
    columns, radii, periods = [], np.zeros(0), np.zeros(0)
    if metric.family == "norm":
        scaled = sample.X if sample.scale is None else sample.X * sample.scale[:, None]
        spreads = compute_spreads(scaled[:: 1 + len(scaled) // SPREAD_SAMPLE_ROWS].T)
        columns = sorted(np.argsort(-spreads)[:MAX_AXES].tolist())
        periods = np.zeros(len(columns)) if metric.period is None else metric.period[columns]
        with np.errstate(over="ignore"):
            radii = metric.compute_radius(np.float64(reduced_eps * (1 + 1e-9))) * (1 + 1e-9) + periods * 1e-15
    if sample.group is not None:
        radii, periods = np.append(radii, GROUP_RADIUS), np.append(periods, 0.0)
    if has_time_axis := sample.times is not None:
        radii, periods = np.append(radii, 1.0), np.append(periods, 0.0)  # see `Times.compute_coordinates`
    return PartitionSpace(columns=columns, radii=radii, periods=periods, p=metric.p, has_time_axis=has_time_axis)


def compute_spreads(coordinates: np.ndarray) -> np.ndarray:
    """Return half the interdecile range of each axis, which ignores outliers. It is 0 only on a constant axis."""
    sorted_halves = np.sort(coordinates, axis=1).astype(np.float64) / 2  # halved so that differences cannot overflow
    decile = sorted_halves.shape[1] // 10
    full_ranges = sorted_halves[:, -1] - sorted_halves[:, 0]
    return np.maximum(sorted_halves[:, -1 - decile] - sorted_halves[:, decile], full_ranges * 1e-200)


def compute_bounding_box(coordinates: Coordinates) -> Box:
    return np.stack([coordinates.min(axis=1), coordinates.max(axis=1)])
