"""What pyproj knows about a coordinate reference system (CRS): its units, its transformations and its distortion.

Coordinates are always (x, y), that is easting or longitude first, as every geometry format stores them whatever axis
order the CRS declares. pyproj is imported only by the functions that need it.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

WGS84 = "EPSG:4326"
# Projection methods whose scale grows without bound toward the poles. Web Mercator's is the first.
CYLINDRICAL_METHODS = ("Popular Visualisation", "Mercator", "Equidistant Cylindrical")
EARTH_AXIS_RANGE_METERS = 6_350_000, 6_400_000  # contains the semi-major axis of every terrestrial ellipsoid
SCALE_SAMPLE_ROWS = 500


class Unit(NamedTuple):
    name: str
    factor: float  # in meters, or in radians for an angle


DEGREE = Unit(name="degree", factor=math.radians(1))


class Crs(NamedTuple):
    name: str
    wkt: str | None  # None if a file gives only the units
    is_geographic: bool | None  # None if the definition cannot be parsed
    horizontal_unit: Unit | None = None
    vertical_unit: Unit | None = None
    geodetic_wkt: str | None = None  # of the geographic CRS that a projected one is based on
    is_cylindrical: bool = False
    is_terrestrial: bool = True

    def with_units(self, horizontal: Unit | None, vertical: Unit | None) -> "Crs":
        """Return the CRS with the units that a file states beside its definition, where it does."""
        horizontal, own = horizontal or self.horizontal_unit, self.horizontal_unit
        is_transformable = horizontal and own and math.isclose(horizontal.factor, own.factor)
        return self._replace(
            horizontal_unit=horizontal,
            vertical_unit=vertical or self.vertical_unit,
            geodetic_wkt=self.geodetic_wkt if is_transformable else None,
        )

    @property
    def is_in_degrees(self) -> bool:
        unit = self.horizontal_unit or DEGREE
        return bool(self.is_geographic) and math.isclose(unit.factor, DEGREE.factor, rel_tol=1e-6)


@lru_cache(maxsize=16)
def parse_crs(definition: str) -> Crs:
    """Describe a CRS that is given as WKT, PROJJSON, or a code such as "EPSG:4326"."""
    import pyproj

    try:
        crs = pyproj.CRS.from_user_input(definition)
    except pyproj.exceptions.CRSError:
        return Crs(name=definition[:60], wkt=definition, is_geographic=None)
    units = [Unit(name=axis.unit_name, factor=axis.unit_conversion_factor) for axis in crs.axis_info]
    horizontal: Any = crs
    while horizontal.is_bound or horizontal.is_compound:
        horizontal = horizontal.source_crs if horizontal.is_bound else horizontal.sub_crs_list[0]
    projection = horizontal.coordinate_operation if horizontal.is_projected else None
    minimum_axis, maximum_axis = EARTH_AXIS_RANGE_METERS
    return Crs(
        name=crs.name,
        wkt=crs.to_wkt(),
        is_geographic=crs.is_geographic,
        horizontal_unit=units[0] if len(units) >= 2 else None,
        vertical_unit=units[-1] if len(units) in (1, 3) else None,
        geodetic_wkt=horizontal.geodetic_crs.to_2d().to_wkt() if projection else None,
        is_cylindrical=projection is not None and projection.method_name.startswith(CYLINDRICAL_METHODS),
        is_terrestrial=crs.ellipsoid is None or minimum_axis < crs.ellipsoid.semi_major_metre < maximum_axis,
    )


def load_crs(wkt: str | None) -> Any:
    """Return a `pyproj.CRS`, or None for None."""
    if wkt is None:
        return None
    import pyproj

    return pyproj.CRS.from_user_input(wkt)


def is_same_crs(first: str, second: str) -> bool:
    return first == second or bool(load_crs(first).equals(second, ignore_axis_order=True))


def transform_points(points: np.ndarray, source: str, target: str) -> np.ndarray:
    """Return x and y in the CRS `target`. A point outside the domain of either CRS becomes infinite."""
    import pyproj

    try:
        # A ballpark transformation ignores the difference of the datums, which can be hundreds of meters.
        transformer = pyproj.Transformer.from_crs(source, target, always_xy=True, allow_ballpark=False)
    except pyproj.exceptions.ProjError as error:
        raise ValueError(
            f"no transformation is known from the CRS {parse_crs(source).name!r} to {parse_crs(target).name!r}"
        ) from error
    return np.column_stack(transformer.transform(points[:, 0], points[:, 1]))


def may_be_degrees(points: Any) -> bool:
    """Whether every x is in the range of longitudes, and every y in that of latitudes."""
    x_extent, y_extent = np.abs(np.array([points.min(axis=0), points.max(axis=0)], np.float64)).max(axis=0)[:2]
    return bool(x_extent <= 360 and y_extent <= 90)


def measure_scale_error(crs: Crs, x: Any, y: Any) -> float:
    """Return the largest relative difference between a short distance in a projection and on the ground.

    It is measured in four directions, at a sample of the points and at the outermost ones, where it is usually largest.
    """
    if crs.wkt is None or crs.geodetic_wkt is None or crs.horizontal_unit is None:
        return 0.0
    rows = np.linspace(0, len(x) - 1, min(len(x), SCALE_SAMPLE_ROWS), dtype=np.int64)
    rows = np.union1d(rows, [int(row) for axis in (x, y) for row in (axis.argmin(), axis.argmax())])
    starts = np.column_stack([np.asarray(x[rows]), np.asarray(y[rows])])
    angles = np.radians([0, 45, 90, 135])
    one_meter_steps = np.column_stack([np.cos(angles), np.sin(angles)]) / crs.horizontal_unit.factor
    points = np.concatenate([starts, *(starts + step for step in one_meter_steps)])
    angular_unit = parse_crs(crs.geodetic_wkt).horizontal_unit or DEGREE
    positions = transform_points(points, crs.wkt, crs.geodetic_wkt) * (angular_unit.factor / DEGREE.factor)
    start_positions, end_positions = np.tile(positions[: len(rows)], (len(angles), 1)), positions[len(rows) :]
    _, _, ground_meters = load_crs(crs.geodetic_wkt).get_geod().inv(*start_positions.T, *end_positions.T)
    return float(np.nan_to_num(np.abs(ground_meters - 1), nan=np.inf, posinf=np.inf).max())
