"""How coordinates in a CRS become the input of a metric, and what a length such as "200 m" is in them."""

import math
from typing import NamedTuple

import numpy as np

from gpudbscan.inputs.crs import transform_points

MAX_SCALE_ERROR = 0.03  # admits the continental equal-area projections, such as Conus Albers and LAEA Europe
FOOT_TOLERANCE = 1e-5  # relative; the US survey foot is 2e-6 longer than the international one


class Georeference(NamedTuple):
    """The relation between an input's points and the coordinates of its fit. Pickles store these plain fields."""

    crs: str | None  # of the input, as WKT
    fit_crs: str | None  # of the fit's coordinates; it differs from `crs` if the points are unprojected
    crs_name: str | None = None
    angle_unit: str | None = None  # if set, the fit's coordinates are a longitude and a latitude in this unit
    z_factor: float = 1.0  # converts z to the unit of x and y
    unit_name: str | None = None  # of eps, if the metric measures lengths in the unit of the CRS
    meters_per_unit: float | None = None
    scale_error: float = 0.0  # of the projection, at the points

    def convert_points(self, points: np.ndarray) -> np.ndarray:
        """Return the fit's coordinates of (x, y) or (x, y, z) in `crs`, in the same axis order."""
        if self.angle_unit is None:
            return points if self.z_factor == 1 else points * [1, 1, self.z_factor]
        if self.crs and self.fit_crs and self.crs != self.fit_crs:
            points = transform_points(points, self.crs, self.fit_crs)
        return np.radians(points[:, :2]) if self.angle_unit == "radians" else points[:, :2]

    def convert_length(self, count: float, meters_per_count: float) -> float:
        """Return a length in the unit of the CRS. "ft" is the CRS's own foot, so that "100 ft" is exactly 100."""
        assert self.meters_per_unit is not None
        if self.scale_error > MAX_SCALE_ERROR:
            error = f"by up to {self.scale_error:.0%}" if math.isfinite(self.scale_error) else "without bound"
            raise ValueError(
                f"at these points, distances in the CRS {self.crs_name!r} differ from those on the ground {error}, so "
                "eps cannot have a unit. Use the metric 'geographic' or a local projection, or give eps as a number"
            )
        ratio = meters_per_count / self.meters_per_unit
        return count if math.isclose(ratio, 1, rel_tol=FOOT_TOLERANCE) else count * ratio
