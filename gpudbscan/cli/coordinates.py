"""Selects and reads the coordinates of a fit: plain columns, a geometry column, or x, y and z in a CRS.

`metrics.crs_selection` decides what a CRS implies, as it does for the library.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpudbscan.cli.columns import find_column, has_named_coordinates, select_columns
from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.messages import SKIP_ADVICE, InputError, format_column_names, print_to_stderr
from gpudbscan.inputs.arrays import iterate_row_blocks
from gpudbscan.inputs.coordinates import find_coordinate_columns, split_words
from gpudbscan.inputs.crs import WGS84, Crs, is_same_crs, measure_scale_error, parse_crs
from gpudbscan.metrics.crs_selection import Remedies, get_default_metric, get_z_factor, select_metric
from gpudbscan.metrics.georeference import Georeference
from gpudbscan.metrics.registry import DEFAULT_METRIC, DEGREES_METRIC, get_traits

if TYPE_CHECKING:
    from gpudbscan.cli.formats.geometry import GeometryColumn


class CoordinateSelection(NamedTuple):
    columns: list[int]
    metric: str
    is_georeferenced: bool = False  # whether the columns give (x, y) or (x, y, z) in `crs`
    crs: Crs | None = None

    def get_validation_arguments(self) -> dict[str, Any]:
        """Return the `metric` and `columns` with which `--skip-invalid` checks the range of the latitudes."""
        if not self.is_georeferenced:
            return {"metric": self.metric, "columns": self.columns}
        has_degrees = get_traits(self.metric).is_spherical and (self.crs is None or self.crs.is_in_degrees)
        if has_degrees:
            return {"metric": DEGREES_METRIC, "columns": [*self.columns[1::-1], *self.columns[2:]]}
        return {"metric": DEFAULT_METRIC, "columns": self.columns}


class Coordinates(NamedTuple):
    X: Any  # for the metric: the latitude is first, and z has the unit of x and y
    stored_values: Any  # of the selected columns, as in the file
    names: list[str]  # of the columns of X
    georeference: Georeference | None = None


def select_coordinates(reader: TableReader, args: Namespace, reserved_columns: Sequence[int]) -> CoordinateSelection:
    """Resolve `--columns`, `--metric` and `--crs`, and tell `reader` which columns locate its rows."""
    if args.crs is not None and parse_crs(args.crs).is_geographic is None:
        raise InputError(f"--crs {args.crs} is not a CRS; pass a code such as EPSG:4326, or WKT")
    reserved_columns = [*reserved_columns, *reader.partition_columns]
    if geometry := _select_geometry(reader, args, reserved_columns):
        crs = parse_crs(geometry.crs) if geometry.crs else None
        metric = args.metric or get_default_metric(crs)
        return CoordinateSelection(columns=[geometry.column], metric=metric, is_georeferenced=True, crs=crs)
    # With --crs the columns are x and y, whose order no metric changes.
    is_ordered_by_crs = args.crs is not None and args.metric is not None and get_traits(args.metric).is_spherical
    columns, metric = select_columns(
        reader, args.columns, DEFAULT_METRIC if is_ordered_by_crs else args.metric, reserved_columns
    )
    crs, axes = reader.read_crs(), reader.coordinate_columns or []
    if crs is not None and not set(axes[:2]).isdisjoint(columns):
        if args.crs is not None:
            crs = parse_crs(_merge_crs(reader, crs.wkt if crs.is_geographic is not None else None, args.crs))
        reader.point_columns, reader.point_crs = axes, crs.wkt if crs.is_geographic is not None else None
        return _select_axes(reader, columns, args.metric, crs)
    has_degrees = get_traits(metric).angle_unit == "degrees"
    if args.crs is None:
        if has_degrees and len(columns) == 2:
            reader.point_columns, reader.point_crs = columns[::-1], WGS84
        elif len(columns) in (2, 3) and not get_traits(metric).is_spherical:
            reader.point_columns = columns
        return CoordinateSelection(columns=columns, metric=metric)
    if len(columns) not in (2, 3):
        raise InputError(f"--crs describes x, y and optionally z, and {len(columns)} columns are selected")
    crs = parse_crs(args.crs)
    if args.columns is None and not (axes or has_named_coordinates(reader, reserved_columns)):
        raise InputError("with --crs, name the coordinates with --columns, the easting or longitude first")
    first_words = split_words(reader.column_names[columns[0]])
    if "y" in first_words or find_coordinate_columns(reader.column_names, columns[:2]).pair == tuple(columns[:2]):
        columns = [columns[1], columns[0], *columns[2:]]
    reader.point_columns, reader.point_crs = columns, crs.wkt
    return CoordinateSelection(
        columns=columns, metric=args.metric or get_default_metric(crs), is_georeferenced=True, crs=crs
    )


def _select_geometry(reader: TableReader, args: Namespace, reserved_columns: Sequence[int]) -> GeometryColumn | None:
    """Return the geometry column to cluster, if any. The reader gets it, or else the primary one, for the output."""
    is_pattern = args.columns is not None and "*" in args.columns
    requested = (
        [] if args.columns is None or is_pattern else [find_column(reader, name) for name in args.columns.split(",")]
    )
    found = reader.find_geometry_columns() if len(requested) <= 1 else reader.find_declared_geometry()
    found = [geometry for geometry in found if geometry.column not in reserved_columns]
    if not found:
        return None
    names = format_column_names([reader.column_names[geometry.column] for geometry in found])
    if found[0].is_declared:
        reader.set_geometry(found[0])
    if args.columns is not None:
        found = [geometry for geometry in found if geometry.column in requested]
        if not found:
            return None
        if len(requested) > 1:
            raise InputError(f"--columns takes either one geometry column ({names}) or columns of numbers")
    else:
        has_alternative = has_named_coordinates(reader, reserved_columns)
        if has_alternative and not found[0].is_declared:
            return None
        traits = get_traits(args.metric or DEFAULT_METRIC)
        if not (traits.measures_length or traits.is_spherical) or (len(found) > 1 and not found[0].is_declared):
            raise InputError(f"{reader.name} holds geometry in column {names}; name the coordinates with --columns")

    from gpudbscan.cli.formats.cells import ArrowReader
    from gpudbscan.cli.formats.geometry_points import inspect_first_geometry

    assert isinstance(reader, ArrowReader)
    geometry, type_name = inspect_first_geometry(reader, found[0]._replace(force_2d=args.force_2d))
    if args.columns is None and type_name != "Point" and has_alternative:
        return None
    if type_name is None and not geometry.is_declared:
        raise InputError(
            f"{reader.name} holds geometry in column {names} that is not WKT, WKB or GeoJSON. Add its coordinates as "
            "columns, such as lat and lon, or select other columns with --columns"
        )
    if args.crs is not None:
        geometry = geometry._replace(crs=_merge_crs(reader, geometry.crs, args.crs))
    reader.set_geometry(geometry)
    if args.columns is None:
        name = format_column_names([reader.column_names[geometry.column]])
        print_to_stderr(f"Using the geometry in column {name}; --columns selects others.")
    return geometry


def _merge_crs(reader: TableReader, stored: str | None, requested: str) -> str:
    """`--crs` fills in a missing CRS. It replaces none, since the output would contradict it."""
    if stored is None or parse_crs(stored).is_geographic is None:
        return requested
    if not is_same_crs(stored, requested):
        raise InputError(
            f"{reader.name} has the CRS {parse_crs(stored).name!r}, which --crs {requested} contradicts; omit --crs"
        )
    return stored


def _select_axes(reader: TableReader, columns: list[int], metric: str | None, crs: Crs) -> CoordinateSelection:
    """`columns` include the x or the y of a point cloud in `crs`."""
    axes = (reader.coordinate_columns or [])[: max(2, len(columns))]
    resolved_metric = metric or get_default_metric(crs)
    is_spherical = get_traits(resolved_metric).is_spherical
    if columns == axes or (is_spherical and sorted(columns) == sorted(axes)):
        return CoordinateSelection(columns=axes, metric=resolved_metric, is_georeferenced=True, crs=crs)
    if is_spherical:
        raise InputError(
            f"in the CRS {crs.name!r} of {reader.name}, distances on the ground need --columns x,y. "
            f"For the numbers as they are, pass --metric {DEFAULT_METRIC}"
        )
    return CoordinateSelection(columns=columns, metric=resolved_metric, crs=crs)


def read_coordinates(reader: TableReader, selection: CoordinateSelection, args: Namespace) -> Coordinates:
    columns, crs = selection.columns, selection.crs
    names = [reader.column_names[column] for column in columns]
    points = reader.read_numeric_columns(columns)
    if not selection.is_georeferenced:
        if get_traits(selection.metric).angle_unit == "degrees":
            _check_latitudes(reader, points[:, 0], columns[0], "check that latitude comes first")
        return Coordinates(X=_convert_z(reader, points, selection), stored_values=points, names=names)

    is_geometry = len(columns) == 1
    remedies = Remedies(
        subject=reader.name,
        set_crs="pass --crs EPSG:4326",
        force_2d="pass --force-2d" if is_geometry else f"pass --columns {','.join(names[:2])}",
        use_plain_numbers=f"pass --metric {DEFAULT_METRIC}",
    )
    _, georeference = select_metric(crs, args.metric, points, remedies)
    # Only a flag such as --eps with a unit needs the scale error, which takes further passes over the points.
    has_length = any(isinstance(value, str) and value != "auto" for name, value in vars(args).items() if "eps" in name)
    if crs and georeference.meters_per_unit and has_length:
        georeference = georeference._replace(scale_error=measure_scale_error(crs, points[:, 0], points[:, 1]))
    _report_crs(reader, crs, selection.metric, georeference)
    X = points
    if georeference.angle_unit:
        if georeference.crs == georeference.fit_crs:
            advice = "check that x is the longitude and the CRS is right"
            _check_latitudes(reader, points[:, 1], columns[0 if is_geometry else 1], advice)
        X = _map_blocks(reader, points, lambda block: georeference.convert_points(block)[:, ::-1], column_count=2)
        names = ["lat", "lon"] if is_geometry or georeference.crs != georeference.fit_crs else names[1::-1]
    else:
        if georeference.z_factor != 1:
            X = _map_blocks(reader, points, georeference.convert_points, column_count=3)
        names = ["x", "y", "z"][: points.shape[1]] if is_geometry else names
    return Coordinates(X=X, stored_values=points, names=names, georeference=georeference)


def _report_crs(reader: TableReader, crs: Crs | None, metric: str, georeference: Georeference) -> None:
    if crs is None or crs.is_geographic is None:
        return
    start, unit = f"The CRS of {reader.name} is {crs.name!r}", crs.horizontal_unit
    if get_traits(metric).eps_unit:
        print_to_stderr(f"{start}, so the metric is {metric} and eps is in meters on the ground.")
    elif unit and unit.factor != 1 and not georeference.angle_unit:
        print_to_stderr(f"{start}, so the unit of eps is the {unit.name}.")
    if georeference.z_factor != 1:
        _report_z_conversion(crs)


def _report_z_conversion(crs: Crs) -> None:
    assert crs.vertical_unit and crs.horizontal_unit
    print_to_stderr(f"Converting z from {crs.vertical_unit.name} to {crs.horizontal_unit.name} for the fit.")


def _convert_z(reader: TableReader, values: Any, selection: CoordinateSelection) -> Any:
    """Give z the unit of x and y in a selection such as x, z, intensity."""
    if selection.crs is None:
        return values
    z_factor, z_columns = get_z_factor(selection.crs), (reader.coordinate_columns or [])[2:]
    if z_factor == 1 or set(z_columns).isdisjoint(selection.columns):
        return values
    _report_z_conversion(selection.crs)
    widths = [np.size(reader.read_sample()[column][0]) for column in selection.columns]
    factors = np.repeat([z_factor if column in z_columns else 1 for column in selection.columns], widths)
    return _map_blocks(reader, values, lambda block: block * factors, column_count=len(factors))


def _map_blocks(reader: TableReader, values: Any, convert: Any, column_count: int) -> Any:
    """Apply `convert` without loading `values`, which may be in a scratch file or on a Dask cluster."""
    if isinstance(values, np.ndarray):
        return reader.stack_blocks(convert(values[rows]) for rows in iterate_row_blocks(values))
    return values.map_blocks(convert, chunks=(values.chunks[0], (column_count,)), meta=np.empty((0, 0)))


def _check_latitudes(reader: TableReader, latitudes: Any, column: int, advice: str) -> None:
    """The library rejects the same values, but cannot name the line or the column."""
    if isinstance(latitudes, np.ndarray) and (invalid_rows := np.flatnonzero(np.abs(latitudes) > 90)).size:
        row = int(invalid_rows[0])
        reader.raise_cell_error(row, column, f"{latitudes[row]} is not a latitude in degrees; {advice}, {SKIP_ADVICE}")
