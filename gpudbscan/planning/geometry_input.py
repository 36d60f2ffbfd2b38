"""Turn a GeoDataFrame or GeoSeries into a table of coordinates, and record its CRS in the `Spec`.

The table's columns are (lon, lat) or (x, y[, z]), so that everything below handles it like any other named table.
"""

from typing import Any, NamedTuple

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.crs import WGS84, Crs, is_same_crs, measure_scale_error, parse_crs, transform_points
from gpudbscan.inputs.geometry import check_complete_points, extract_points, is_geometry
from gpudbscan.inputs.lists import unpack_list_column
from gpudbscan.inputs.tables import check_column_types
from gpudbscan.inputs.validation import check_shape
from gpudbscan.metrics.crs_selection import Remedies, check_constant_z, requires_spherical_metric, select_metric
from gpudbscan.metrics.georeference import Georeference
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import DEFAULT_METRIC, get_traits

MISSING_ADVICE = "drop such rows, as in X[~(X.geometry.isna() | X.geometry.is_empty)]"
REMEDIES = Remedies(
    subject="X",
    set_crs="pass X.set_crs(4326)",
    force_2d="pass X.force_2d()",
    use_plain_numbers="pass X.get_coordinates(include_z=X.has_z.any())",
)


class GeoreferencedPoints(NamedTuple):
    """Coordinates that the command line has already converted for their metric."""

    X: Any
    georeference: Georeference


def resolve_input(X: Any, spec: Spec) -> tuple[Any, Spec]:
    """Return `X` without geometry or lists, and `spec` with a metric in place of None. It is idempotent."""
    if isinstance(X, GeoreferencedPoints):
        X, spec = X.X, spec._replace(georeference=X.georeference._replace(z_factor=1.0))
    if not is_geometry(X):
        spec = spec._replace(metric=DEFAULT_METRIC) if spec.metric is None else spec
        return unpack_list_column(check_column_types(X)), spec
    points, crs = read_points(X)
    if spec.metric is not None and crs and crs.is_geographic and not get_traits(spec.metric).is_spherical:
        raise ValueError(
            f"metric={get_traits(spec.metric).name!r} contradicts the geographic CRS {crs.name!r} of X, whose "
            "coordinates are angles. Use metric='geographic' with eps in meters, or X.to_crs(X.estimate_utm_crs()); "
            f"for distances in degrees, {REMEDIES.use_plain_numbers}"
        )
    metric, georeference = select_metric(crs, spec.metric, points, REMEDIES)
    if crs and georeference.meters_per_unit:
        georeference = georeference._replace(scale_error=measure_scale_error(crs, points[:, 0], points[:, 1]))
    return make_table(points, georeference), spec._replace(metric=metric, georeference=georeference)


def resolve_estimator_metric(X: Any, metric: Any, eps: Any) -> Any:
    """Return the `metric` for `resolve_input`, given an estimator's, whose default "euclidean" may have been passed.

    The CRS replaces that default unless it would change the meaning of `eps`. That is None if there is no eps.
    """
    if not is_geometry(X) or metric != DEFAULT_METRIC:
        return metric
    crs = get_crs(X)
    if crs and requires_spherical_metric(crs) and eps is not None and not isinstance(eps, str):
        raise ValueError(
            f"with metric='euclidean', the distance {eps} is not on the ground in the CRS {crs.name!r} of X. For "
            f"meters, pass metric='geographic'; for the CRS's own unit, {REMEDIES.use_plain_numbers}"
        )
    return None


def convert_queries(X: Any, spec: Spec) -> Any:
    """Return geometry as a table of the coordinates that a fit with `spec` used, and lists as a matrix."""
    georeference = spec.georeference
    if not is_geometry(X):
        if georeference and georeference.z_factor != 1:
            raise ValueError(f"the fit converted z from its unit in the CRS {georeference.crs_name!r}; pass geometry")
        return unpack_list_column(check_column_types(X))
    points, crs = read_points(X)
    angle_unit = get_traits(spec.metric).angle_unit
    georeference = georeference or Georeference(crs=None, fit_crs=None, angle_unit=angle_unit)
    if angle_unit:
        check_constant_z(crs, points, REMEDIES)
    if angle_unit and georeference.crs is None:  # the fit had longitudes and latitudes
        points = transform_points(points, crs.wkt, WGS84) if crs and crs.wkt else points
    elif crs is None or crs.wkt is None:
        if georeference.crs is not None:
            raise ValueError(f"X has no CRS, and the fit had {georeference.crs_name!r}; pass X.set_crs(...)")
    elif georeference.crs is None:
        raise ValueError(f"X has the CRS {crs.name!r}, and the fit had none; {REMEDIES.use_plain_numbers}")
    elif not is_same_crs(crs.wkt, georeference.crs):
        if points.shape[1] == 3 and not angle_unit:  # PROJ leaves z in its unit unless both CRSs have a vertical axis
            raise ValueError(
                f"X has 3-D points in the CRS {crs.name!r}, and the fit had {georeference.crs_name!r}; "
                "convert x, y and z to the CRS of the fit"
            )
        points = transform_points(points, crs.wkt, georeference.crs)
    if georeference.z_factor != 1 and points.shape[1] == 2:
        raise ValueError("X has 2-D points, and the fit had 3-D points")
    return make_table(points, georeference)


def get_crs(X: Any) -> Crs | None:
    return None if X.crs is None else parse_crs(X.crs.to_wkt())


def read_points(X: Any) -> tuple[np.ndarray, Crs | None]:
    points = extract_points(np.asarray(getattr(X, "geometry", X)), MISSING_ADVICE)
    check_shape(points)
    check_complete_points(points, "drop that row", REMEDIES.force_2d)
    return points, get_crs(X)


def make_table(points: np.ndarray, georeference: Georeference) -> Any:
    import pandas as pd

    coordinates = georeference.convert_points(points)
    if (is_invalid := ~np.isfinite(coordinates).all(axis=1)).any():
        problem = f"the point is outside the domain of the CRS {georeference.crs_name!r}"
        raise InvalidValueError(problem, row=int(is_invalid.argmax()), advice="check the CRS of X")
    names = ["lon", "lat"] if georeference.angle_unit else ["x", "y", "z"][: coordinates.shape[1]]
    return pd.DataFrame(coordinates, columns=names, copy=False)
