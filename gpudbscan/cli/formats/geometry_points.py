"""Reads the coordinates of a geometry column for the fit. A cell that is not a point is an error that names its row."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import shapely

from gpudbscan.cli.formats.geometry import GeometryColumn, decode_geometries
from gpudbscan.cli.messages import SKIP_ADVICE
from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.geometry import CENTROID_ADVICE, check_complete_points, extract_points

if TYPE_CHECKING:
    from gpudbscan.cli.formats.cells import ArrowReader

FORCE_2D_ADVICE = "pass --force-2d"


def inspect_first_geometry(reader: ArrowReader, geometry: GeometryColumn) -> tuple[GeometryColumn, str | None]:
    """Complete `geometry` from its first value, and return that value's type. Extended WKT and WKB have a CRS."""
    for cells in reader.iterate_decoded_cells(geometry.column):
        geometries, is_unreadable = decode_geometries(cells)
        present = geometries[shapely.is_geometry(geometries) & ~shapely.is_empty(geometries)]
        if len(present):
            srid = int(shapely.get_srid(present[0]))
            has_z = present[0].has_z and not geometry.force_2d
            crs = geometry.crs or (f"EPSG:{srid}" if srid > 0 else None)
            return geometry._replace(crs=crs, axis_count=2 + has_z, srid=srid), present[0].geom_type
        if is_unreadable.any():
            break
    return geometry, None


def read_points(cells: pa.Array, geometry: GeometryColumn) -> np.ndarray:
    """Return `geometry.axis_count` coordinates for each cell, or raise InvalidValueError."""
    geometries, is_unreadable = decode_geometries(cells)
    if is_unreadable.any():
        row = int(is_unreadable.argmax())
        if pa.types.is_nested(cells.type):
            raise InvalidValueError("the geometry is not a point", row=row, advice=CENTROID_ADVICE)
        problem = f"{str(cells[row])[:40]!r} is not a point in WKT, WKB or GeoJSON"
        raise InvalidValueError(problem, row=row, advice=f"use centroids for curves, {SKIP_ADVICE}")
    points = extract_points(geometries, SKIP_ADVICE, geometry.force_2d)
    if (has_other_srid := shapely.get_srid(geometries) != geometry.srid).any():
        problem = f"its SRID differs from the first geometry's, {geometry.srid}"
        raise InvalidValueError(problem, row=int(has_other_srid.argmax()), advice="convert all rows to one CRS")
    if points.shape[1] != geometry.axis_count:
        row = int((shapely.has_z(geometries) != (geometry.axis_count == 3)).argmax())
        raise InvalidValueError("the points mix 2-D and 3-D", row=row, advice=f"to ignore z, {FORCE_2D_ADVICE}")
    check_complete_points(points, SKIP_ADVICE, FORCE_2D_ADVICE)
    return points


def mark_invalid_points(cells: pa.Array, max_latitude: float) -> np.ndarray:
    """Mark the cells that are empty, unreadable, or points without a valid x and y. Other types remain an error."""
    geometries, is_unreadable = decode_geometries(cells)
    is_invalid = shapely.is_missing(geometries) | shapely.is_empty(geometries)
    is_point = ~is_invalid & (shapely.get_type_id(geometries) == shapely.GeometryType.POINT)
    x, y = shapely.get_coordinates(geometries[is_point]).T
    is_invalid[is_point] = ~(np.isfinite(x) & np.isfinite(y) & (np.abs(y) <= max_latitude))
    return np.asarray(is_invalid & ~is_unreadable if pa.types.is_nested(cells.type) else is_invalid)
