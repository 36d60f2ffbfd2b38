"""Read the coordinates of Shapely points. Any other geometry is an error, never reduced to a point."""

from typing import Any

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import is_library_instance

CENTROID_ADVICE = "only points can be clustered, so use centroids, as GeoPandas' centroid or representative_point gives"


def is_geometry(X: Any) -> bool:
    """Whether `X` is a GeoSeries, its array, or a GeoDataFrame with an active geometry column."""
    if type(X) is np.ndarray:
        return False
    if is_library_instance(X, "geopandas", "GeoDataFrame"):
        return X.active_geometry_name in X.columns
    return is_library_instance(X, "geopandas", "GeoSeries") or is_library_instance(
        X, "geopandas.array", "GeometryArray"
    )


def find_missing_geometries(geometries: np.ndarray) -> np.ndarray:
    import shapely

    return np.asarray(shapely.is_missing(geometries) | shapely.is_empty(geometries))


def extract_points(geometries: np.ndarray, missing_advice: str, force_2d: bool = False) -> np.ndarray:
    """Return x, y and, if the points have it, z. Raise InvalidValueError for the first row that is not such a point."""
    import shapely

    is_missing = find_missing_geometries(geometries)
    is_other_type = ~is_missing & (shapely.get_type_id(geometries) != shapely.GeometryType.POINT)
    if is_other_type.any():
        row = int(is_other_type.argmax())
        raise InvalidValueError(f"the geometry is a {geometries[row].geom_type}", row=row, advice=CENTROID_ADVICE)
    if is_missing.any():
        raise InvalidValueError("the geometry is missing or empty", row=int(is_missing.argmax()), advice=missing_advice)
    has_z = not force_2d and bool(shapely.has_z(geometries).any())
    return np.asarray(shapely.get_coordinates(geometries, include_z=has_z))


def check_complete_points(points: np.ndarray, missing_advice: str, force_2d_advice: str) -> None:
    """Raise InvalidValueError for the first point that lacks a finite coordinate."""
    if (is_invalid := ~np.isfinite(points[:, :2]).all(axis=1)).any():
        raise InvalidValueError("the point has no finite x and y", row=int(is_invalid.argmax()), advice=missing_advice)
    if (is_invalid := ~np.isfinite(points[:, 2:]).all(axis=1)).any():
        problem = "the points mix 2-D and 3-D: z is missing"
        raise InvalidValueError(problem, row=int(is_invalid.argmax()), advice=f"to ignore z, {force_2d_advice}")
