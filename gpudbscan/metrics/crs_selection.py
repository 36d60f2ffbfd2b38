"""Select the metric for points in a CRS, for the library and the command line.

Angles are never taken for lengths: where the CRS, the points and the requested metric disagree, it is an error.
"""

import math
from typing import Any, NamedTuple

from gpudbscan.inputs.crs import Crs, may_be_degrees, parse_crs
from gpudbscan.metrics.georeference import Georeference
from gpudbscan.metrics.registry import DEFAULT_METRIC, DEGREES_METRIC, get_traits


class Remedies(NamedTuple):
    """The caller's wording for an error's advice: Python expressions, or flags."""

    subject: str  # the input's name
    set_crs: str
    force_2d: str
    use_plain_numbers: str


def requires_spherical_metric(crs: Crs | None) -> bool:
    """Whether Euclidean distance in `crs` is far from the distance on the ground, as in degrees or Web Mercator."""
    return crs is not None and (bool(crs.is_geographic) or (crs.is_cylindrical and crs.is_terrestrial))


def get_default_metric(crs: Crs | None) -> str:
    return DEGREES_METRIC if requires_spherical_metric(crs) else DEFAULT_METRIC


def get_z_factor(crs: Crs) -> float:
    """Return the factor that converts z to the unit of x and y. Without a vertical unit, z is taken to have it."""
    horizontal, vertical = crs.horizontal_unit, crs.vertical_unit
    if crs.is_geographic or not horizontal or not vertical or math.isclose(horizontal.factor, vertical.factor):
        return 1.0
    return vertical.factor / horizontal.factor


def select_metric(crs: Crs | None, metric: Any, points: Any, remedies: Remedies) -> tuple[Any, Georeference]:
    """Return the metric and the georeference of `points`, which are (x, y) or (x, y, z). `metric` may be None.

    The georeference has no `scale_error` yet, since only an eps with a unit needs it.
    """
    if crs is None or crs.is_geographic is None:
        if metric is None and may_be_degrees(points):
            cause = (
                f"cannot parse the CRS of {remedies.subject} ({crs.name!r})"
                if crs
                else f"{remedies.subject} has no CRS"
            )
            raise ValueError(
                f"{cause}, and x and y may be degrees. If they are, {remedies.set_crs}; "
                f"if they are lengths, {remedies.use_plain_numbers}"
            )
        crs = None
    if metric is None:
        metric = get_default_metric(crs)
    traits = get_traits(metric)
    if traits.is_precomputed:
        raise ValueError(f"the metric 'precomputed' takes distances, and {remedies.subject} holds points")
    if traits.is_spherical:
        fit_crs = _select_degrees_crs(crs, is_in_meters=traits.eps_unit is not None, remedies=remedies)
        check_constant_z(crs, points, remedies)
        return metric, Georeference(
            crs=crs.wkt if crs else None,
            fit_crs=fit_crs,
            crs_name=crs.name if crs else None,
            angle_unit=traits.angle_unit,
        )
    if crs is None:
        return metric, Georeference(crs=None, fit_crs=None)
    georeference = Georeference(crs=crs.wkt, fit_crs=crs.wkt, crs_name=crs.name)
    horizontal = crs.horizontal_unit
    if crs.is_geographic or horizontal is None:
        return metric, georeference
    if points.shape[1] == 3:
        georeference = georeference._replace(z_factor=get_z_factor(crs))
    if traits.measures_length:
        georeference = georeference._replace(unit_name=horizontal.name, meters_per_unit=horizontal.factor)
    return metric, georeference


def check_constant_z(crs: Crs | None, points: Any, remedies: Remedies) -> None:
    """A distance on the sphere ignores z, which changes nothing only if z is constant, as the 0 of many exports is."""
    if points.shape[1] == 2 or points[:, 2].min() == points[:, 2].max():
        return
    cause = "a distance on the globe has no z"
    if crs and crs.is_geographic:
        cause = f"x and y are angles in the geographic CRS {crs.name!r}"
    elif crs and crs.is_cylindrical:
        cause = f"x and y are not ground distances in the CRS {crs.name!r}"
    raise ValueError(
        f"the points of {remedies.subject} differ in z, but {cause}. Reproject them to a local CRS for 3-D distances. "
        f"To ignore z, {remedies.force_2d}; for the numbers as they are, {remedies.use_plain_numbers}"
    )


def _select_degrees_crs(crs: Crs | None, is_in_meters: bool, remedies: Remedies) -> str | None:
    """Return the CRS of the longitudes and latitudes that a spherical metric gets. Without a CRS they are x and y."""
    if crs is None:
        return None
    if is_in_meters and not crs.is_terrestrial:
        raise ValueError(
            f"the CRS {crs.name!r} of {remedies.subject} is not the Earth's, whose radius the metric "
            f"{DEGREES_METRIC!r} uses; reproject the points, or use the metric 'haversine' with eps in radians"
        )
    geographic = parse_crs(crs.geodetic_wkt) if crs.geodetic_wkt else crs
    if not geographic.is_geographic:
        raise ValueError(f"the CRS {crs.name!r} of {remedies.subject} has no longitude and latitude for this metric")
    if not geographic.is_in_degrees:
        unit_name = geographic.horizontal_unit.name if geographic.horizontal_unit else "unknown"
        raise ValueError(
            f"the angles of the CRS {crs.name!r} of {remedies.subject} are not degrees (unit: {unit_name}); "
            f"reproject the points. If the CRS is wrong, {remedies.use_plain_numbers}"
        )
    return geographic.wkt
