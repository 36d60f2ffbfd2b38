"""The tree keeps groups apart on an extra axis, on which they lie beyond every search's radius."""

import math

from gpudbscan.inputs.arrays import get_value_range
from gpudbscan.metrics.metric import Metric, Points


def choose_group_spacing(
    metric: Metric, points: Points, reduced_eps: float | None, queries: Points | None = None
) -> float:
    """Return the tree's distance between consecutive groups, or 0 without groups.

    It is a power of two above four times the radius of `reduced_eps`, or else above four times the diameter of
    `points` and `queries` together.
    """
    if points.group is None:
        return 0.0
    if reduced_eps is not None:
        return 2.0 ** (math.frexp(metric.compute_radius(reduced_eps))[1] + 2)
    point_sets = [points] if queries is None else [points, queries]
    ranges = [(-1.0, 1.0) if each.scale is not None else get_value_range(each.X) for each in point_sets]
    width = max(float(maximum) for _, maximum in ranges) - min(float(minimum) for minimum, _ in ranges)
    diameter = width * points.X.shape[1] ** (1 / metric.p)
    diameter += 2 * max(each.coordinate_error for each in point_sets)
    exponent = max(2.0, metric.p) if metric.p < math.inf else 2.0
    if not diameter < 1e300 ** (1 / exponent) / 8:  # the spacing's reduced distance must be finite
        raise ValueError("X spans too wide a range for distances within groups to be ranked; rescale it")
    return 2.0 ** (math.frexp(diameter)[1] + 2)


def get_covering_reduced_eps(metric: Metric, group_spacing: float) -> float:
    """For a spacing chosen without `reduced_eps`: a value above the diameter, and short of the next group."""
    return float((group_spacing / 2) ** (1.0 if metric.p == math.inf else metric.p)) if group_spacing else math.inf
