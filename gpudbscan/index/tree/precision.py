"""When the tree's coordinates may be float32, and the proven thresholds with which they then filter."""

import math
from typing import NamedTuple

import numpy as np

from gpudbscan.index.base import DTYPE_CODES, FLOAT32_UNIT_ROUNDOFF
from gpudbscan.index.projection import ProjectedPoints
from gpudbscan.index.tree.tiling import Tiling
from gpudbscan.kernels.rows import Rows
from gpudbscan.kernels.runtime.variant import LP
from gpudbscan.kernels.tree.filling import NEAR_CLAMP_FRACTION
from gpudbscan.kernels.tree.search import StorageError
from gpudbscan.metrics.metric import Metric

FLOAT32_RADII = 1e-12, 1e12  # their squares are far from float32's overflow and underflow
MAX_FLOAT32_LANE_DISTANCE = 3e38
MAX_FLOAT32_COORDINATE = 1e15  # no reduced distance between such points, on a million axes, is near that
MAX_RELATIVE_ERROR = 0.005  # of the radius. Beyond it, rechecks cost more than float64 lanes do
NEGLIGIBLE_RELATIVE_ERROR = 2e-5  # of the radius. Below it, rechecks cost nothing measurable
FLOAT32_DTYPE_CODES = {code for dtype, code in DTYPE_CODES.items() if np.can_cast(dtype, np.float32)}


class FilterThresholds(NamedTuple):
    accept: float  # up to this reduced distance in lanes, a pair is certainly within eps
    reject: float  # above this, it is certainly not


class Float32Storage(NamedTuple):
    clamp_limit: float  # infinite where the coordinates are stored exactly as given
    rounding_error_bound: float  # storing changes a distance by at most this, apart from clamping
    max_residual_distance: float  # as in `ProjectedPoints`; 0 without a projection
    dim: int

    def compute_filter_thresholds(self, metric: Metric, float64: FilterThresholds) -> FilterThresholds | None:
        """Widen the thresholds of `float64` lanes, or return None if float32 would filter badly.

        By the triangle inequality, storing changes a distance by at most `rounding_error_bound`. Each gap, product and
        sum then rounds once, which with the rounding of the thresholds is under `dim + 8` roundings of the distance.
        Clamping only shortens distances, so it cannot cause a wrong rejection. A tile that is not `near_clamp` is
        farther than the radius from every clamped point, so it cannot cause a wrong acceptance either.
        """
        radius, error = metric.compute_radius(float64.reject), self.rounding_error_bound
        if not (FLOAT32_RADII[0] < radius < self.get_max_radius() and error <= MAX_RELATIVE_ERROR * radius):
            return None
        residual, slack = self.max_residual_distance, (self.dim + 8) * FLOAT32_UNIT_ROUNDOFF
        inner_radius = metric.compute_radius(max(float64.accept - residual**2, 0.0))
        accept, reject = (inner_radius - error) * (1 - slack), (radius + error) * (1 + slack)
        if metric.p == 2:
            accept, reject = accept * abs(accept), reject * reject
        return FilterThresholds(accept=accept, reject=reject)

    def describe_error(self, metric: Metric) -> StorageError:
        """Return the same bounds for a radius that only the kernel knows. The slack doubles to cover division by it."""
        exponent, slack = 2 if metric.p == 2 else 1, 2 * (self.dim + 8) * FLOAT32_UNIT_ROUNDOFF
        return StorageError(
            distance=self.rounding_error_bound,
            gain=(1 + slack) ** exponent,
            max_unclamped_distance=self.get_max_radius() ** exponent,
            max_lane_distance=MAX_FLOAT32_LANE_DISTANCE,
        )

    def get_max_radius(self) -> float:
        return min(FLOAT32_RADII[1], 0.9 * (1 - NEAR_CLAMP_FRACTION) * self.clamp_limit)


def plan_float32_storage(
    metric: Metric, rows: Rows, tiling: Tiling, radius: float, projected: ProjectedPoints | None
) -> Float32Storage | None:
    """Return how to store `rows` in float32 for searches up to `radius`, or None if they need float64.

    Inexact coordinates are centered, and clamped to a limit that comes from a sample. So far outliers cost the other
    points no precision.
    """
    if metric.norm == LP or not FLOAT32_RADII[0] < radius < FLOAT32_RADII[1]:
        return None
    # Storing moves each coordinate by a rounding of its magnitude, and both points of a pair may move; so may a period.
    periods = [] if metric.period is None else metric.period.tolist()
    error_per_magnitude = 2.01 * FLOAT32_UNIT_ROUNDOFF * (math.sqrt(rows.dim) if metric.p == 2 else rows.dim)
    error = 2 * error_per_magnitude * max(periods, default=0.0) + (projected.rounding_error_bound if projected else 0.0)
    clamp_limit = math.inf
    if not (rows.dtype_code in FLOAT32_DTYPE_CODES and not rows.scaled and rows.dim == rows.width):
        max_limit = (0.99 * MAX_RELATIVE_ERROR * radius - error) / error_per_magnitude
        min_limit = 1.001 * max(
            tiling.trimmed_extent / NEAR_CLAMP_FRACTION, 5 * radius, *periods
        )  # no closed axis clamps
        if not min_limit <= max_limit:
            return None
        preferred_limit = max(2 * tiling.extent, NEGLIGIBLE_RELATIVE_ERROR * radius / error_per_magnitude)
        clamp_limit = float(np.float32(min(max(preferred_limit, min_limit), max_limit)))
        error += error_per_magnitude * clamp_limit
    return Float32Storage(
        clamp_limit=clamp_limit,
        rounding_error_bound=error,
        max_residual_distance=projected.max_residual_distance if projected else 0.0,
        dim=rows.dim,
    )
