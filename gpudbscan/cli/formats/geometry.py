"""Recognizes geometry columns and their CRS, and decodes their cells. Shapely is imported only to decode."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.inputs.crs import load_crs

DEFAULT_CRS = "OGC:CRS84"  # of GeoParquet, GeoJSON and Parquet's logical types: WGS 84, with the longitude first
GEOPARQUET_KEY = b"geo"
WKT_SRID_PREFIX = r"(?i)^srid=(?P<srid>\d+);"
GEOMETRY_TYPES = r"(multi)?(point|linestring|polygon)|geometrycollection"
COORDINATE = r"[-+]?\d+(\.\d+)?"
GEOMETRY_TEXT = re.compile(
    rf"(srid=\d+;\s*)?({GEOMETRY_TYPES})\s*(zm?|m)?\s*(\(\s*[-+.\d(a-z]|empty$)"  # WKT
    rf'|\{{.*"type"\s*:\s*"({GEOMETRY_TYPES})"'  # GeoJSON
    rf"|[(\[]\s*{COORDINATE}(\s*,\s*{COORDINATE})+\s*[)\]]$"  # (40.7, -74)
    r"|[-+]?\d+\.\d+[, ]\s*[-+]?\d+\.\d+$",  # 40.7,-74.0
    re.IGNORECASE | re.DOTALL,
)
# In hexadecimal: the byte order, a type from 1 to 7 with optional EWKB flags, and at least one coordinate pair.
WKB_HEX = re.compile(r"(010[1-7]0000[02468ace]0|00[02468ace]000000[1-7])[0-9a-f]{32}", re.IGNORECASE)


class GeometryColumn(NamedTuple):
    column: int
    crs: str | None  # anything that pyproj accepts; None if it is unknown
    is_declared: bool = True  # by the file's metadata, as opposed to recognized by its values
    axis_count: int = 2  # of the points that the fit reads
    srid: int = 0  # that extended WKT or WKB states in every cell, or 0
    force_2d: bool = False


def get_extension(field: pa.Field) -> tuple[str, bytes]:
    """Return the name and the metadata of an Arrow extension type, whether or not it is registered."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", metadata.get(b"ARROW:extension:name", b"").decode())
    return name, metadata.get(b"ARROW:extension:metadata", b"")


def read_geoparquet_metadata(schema: pa.Schema) -> dict[str, Any]:
    return dict(json.loads((schema.metadata or {}).get(GEOPARQUET_KEY, "{}")))


def make_geoparquet_metadata(column_name: str, crs: str | None) -> dict[bytes, bytes]:
    """Return the schema metadata that declares a column of WKB. An absent CRS would mean DEFAULT_CRS, unlike null."""
    column: dict[str, Any] = {"encoding": "WKB", "geometry_types": [], "crs": crs and load_crs(crs).to_json_dict()}
    document = {"version": "1.1.0", "primary_column": column_name, "columns": {column_name: column}}
    return {GEOPARQUET_KEY: json.dumps(document).encode()}


def find_declared_geometry(schema: pa.Schema, logical_type_crs: dict[str, str | None]) -> list[GeometryColumn]:
    """Return the columns that GeoParquet, a logical type or GeoArrow declares, in that order of precedence.

    The primary column is first. `logical_type_crs` has the CRS of each GEOMETRY or GEOGRAPHY column, by name.
    """
    document = read_geoparquet_metadata(schema)
    found = []
    for column, field in enumerate(schema):
        extension_name, extension_metadata = get_extension(field)
        if field.name in document.get("columns", {}):
            crs = document["columns"][field.name].get("crs", DEFAULT_CRS)
        elif field.name in logical_type_crs:
            crs = logical_type_crs[field.name]
        elif extension_name.startswith("geoarrow."):
            crs = json.loads(extension_metadata or "{}").get("crs")
        else:
            continue
        found.append(GeometryColumn(column=column, crs=json.dumps(crs) if isinstance(crs, dict) else crs))
    return sorted(found, key=lambda geometry: schema.names[geometry.column] != document.get("primary_column"))


def has_geometry_values(sample: list[Any]) -> bool:
    """Whether most of a column's `sample` values are geometry, or pairs of numbers."""
    texts = [value.hex() if isinstance(value, bytes) else value for value in sample if isinstance(value, str | bytes)]
    texts = [text.strip() for text in texts if text.strip()]
    # Two matches rule out most columns, of which a table can have thousands.
    if not texts or not any(map(_is_geometry_text, (texts[0], texts[-1]))):
        return False
    return 2 * sum(map(_is_geometry_text, texts)) >= len(texts)


def _is_geometry_text(text: str) -> bool:
    return bool(GEOMETRY_TEXT.match(text) or WKB_HEX.match(text))


def decode_geometries(cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the Shapely geometries of WKB, WKT, GeoJSON or GeoArrow cells, and a mask of those that are unreadable.

    An empty or unreadable cell becomes None. `cells` has no dictionary or extension type.
    """
    import shapely

    if pa.types.is_nested(cells.type):
        geometries = _decode_native_points(cells)
    elif pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.equal(cells, ""), pa.scalar(None, cells.type), cells)
        geometries = _decode_texts(cells)
    else:
        geometries = _parse_each(shapely.from_wkb, cells.to_numpy(zero_copy_only=False))
    return geometries, shapely.is_missing(geometries) & cells.is_valid().to_numpy(zero_copy_only=False)


def _decode_texts(cells: pa.Array) -> np.ndarray:
    import shapely

    texts = pc.replace_substring_regex(cells, WKT_SRID_PREFIX, "").to_numpy(zero_copy_only=False)
    geometries = np.full(len(cells), None)
    for pattern, parse in (("^0", shapely.from_wkb), ("^{", shapely.from_geojson), ("^[^0{]", shapely.from_wkt)):
        mask = pc.fill_null(pc.match_substring_regex(cells, pattern), False).to_numpy(zero_copy_only=False)
        geometries[mask] = _parse_each(parse, texts[mask])
    srids = pc.struct_field(pc.extract_regex(cells, WKT_SRID_PREFIX), 0).cast(pa.int32())
    if srids.null_count < len(srids):
        geometries = shapely.set_srid(geometries, pc.fill_null(srids, 0).to_numpy())
    return geometries


def _parse_each(parse: Any, values: np.ndarray) -> np.ndarray:
    with suppress(NotImplementedError):
        return np.asarray(parse(values, on_invalid="ignore"))
    geometries = np.full(len(values), None)
    for row, value in enumerate(values):
        with suppress(NotImplementedError):  # Shapely has no curves
            geometries[row] = parse(value, on_invalid="ignore")
    return geometries


def _decode_native_points(cells: pa.Array) -> np.ndarray:
    """GeoArrow stores a point as a struct or a fixed-size list, and every other type as variable-size lists."""
    import shapely

    if pa.types.is_struct(cells.type) and {"x", "y"} <= set(cells.type.names):
        axes = [pc.struct_field(cells, axis) for axis in "xyz" if axis in cells.type.names]
    elif pa.types.is_fixed_size_list(cells.type):
        has_z = cells.type.list_size > 2 and cells.type.value_field.name != "xym"
        axes = [pc.list_element(cells, axis) for axis in range(2 + has_z)]
    else:
        return np.full(len(cells), None)
    points = np.column_stack([axis.cast(pa.float64()).to_numpy(zero_copy_only=False) for axis in axes])
    geometries = np.asarray(shapely.points(points))
    geometries[np.isnan(points[:, :2]).all(axis=1)] = shapely.Point()
    geometries[cells.is_null().to_numpy(zero_copy_only=False)] = None
    return geometries
