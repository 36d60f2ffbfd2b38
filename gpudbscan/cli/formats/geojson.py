"""Reads and writes a GeoJSON FeatureCollection with the `json` module, since GDAL infers dates and objects from text.

The document is held in memory. From GeoJSON, the output is the same document with two more properties.
"""

import json
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from gpudbscan.cli.formats.cells import decode_array, is_list_type, is_text_type
from gpudbscan.cli.formats.features import FeatureReader, FeatureSource, check_geometries, encode_wkb, find_unused_name
from gpudbscan.cli.formats.geometry import DEFAULT_CRS
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.reader import TableReader, compute_batch_rows, make_column_name, translate_read_errors
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.formats.text_values import UnsupportedValueError, check_field, convert_to_json, format_values
from gpudbscan.cli.messages import InputError
from gpudbscan.inputs.crs import is_same_crs, load_crs, parse_crs

STRUCTURAL_MEMBERS = ("type", "geometry", "properties", "bbox")  # a feature's other members become columns

encode_json = json.JSONEncoder(ensure_ascii=False).encode


class GeoJsonReader(FeatureReader):
    def __init__(self, path: Path, name: str, default_crs: str) -> None:
        super().__init__(path, name)
        with translate_read_errors(name, "GeoJSON"):
            self.document = json.loads(path.read_bytes())
            if not isinstance(self.document, dict) or self.document.get("type") != "FeatureCollection":
                raise ValueError("it is not a FeatureCollection")
            self.features: list[dict[str, Any]] = self.document["features"]
            self.row_count = len(self.features)
            if not self.features:
                self.raise_empty_error()
            self.stored_crs = _read_crs_member(self.document.get("crs"))
            self.crs = self.stored_crs or default_crs
            properties = _collect_columns([feature.get("properties") or {} for feature in self.features])
            members = _collect_columns(self.features, omitted_keys=STRUCTURAL_MEMBERS)
            self.column_names = [make_column_name(key, index) for index, key in enumerate(properties)]
            for key in (*members, "geometry"):
                self.column_names.append(find_unused_name(key, self.column_names))
            arrays = [*properties.values(), *members.values(), encode_wkb(self._parse_geometries())]
            self._table = pa.table(arrays, self.column_names)
        self.declare_geometry(self.crs)

    def _parse_geometries(self) -> np.ndarray:
        geometries = np.full(len(self.features), None)
        rows_by_width: dict[int, list[int]] = {2: [], 3: []}
        for row, feature in enumerate(self.features):
            if (geometry := feature.get("geometry")) is None:
                continue
            if geometry.get("type") == "Point" and len(geometry["coordinates"]) in rows_by_width:
                rows_by_width[len(geometry["coordinates"])].append(row)
            elif geometry.get("type") == "Point" and len(geometry["coordinates"]) == 4:
                geometries[row] = shapely.from_wkt("POINT ZM ({} {} {} {})".format(*geometry["coordinates"]))
            else:
                geometries[row] = shapely.from_geojson(json.dumps(geometry), on_invalid="ignore")
                if geometries[row] is None:
                    raise ValueError(f"the geometry of feature {row + 1} is invalid")
        for rows in filter(None, rows_by_width.values()):
            positions = [self.features[row]["geometry"]["coordinates"] for row in rows]
            geometries[rows] = shapely.points(np.array(positions, np.float64))
        return geometries

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        for batch in self._table.to_batches(compute_batch_rows(self._table.num_columns)):
            yield self.finish_batch(batch, columns)

    def format_row_location(self, row: int) -> str:
        return f"feature {row + 1}"


def _read_crs_member(member: Any) -> str | None:
    """RFC 7946 has no `crs` member, but GDAL and QGIS still write and read it."""
    if member is None:
        return None
    if member["type"].lower() == "epsg":
        return f"EPSG:{member['properties']['code']}"
    name = member["properties"].get("name")
    if name is None or parse_crs(name).is_geographic is None:
        raise ValueError(f"its crs member, {encode_json(member)[:100]}, names no known CRS")
    return str(name)


def _collect_columns(records: list[dict[str, Any]], omitted_keys: Sequence[str] = ()) -> dict[str, pa.Array]:
    keys = {key: None for record in records for key in record if key not in omitted_keys}
    return {key: _make_array([record.get(key) for record in records]) for key in keys}


def _make_array(values: list[Any]) -> pa.Array:
    """Return values of one scalar type as that type, and any others as JSON text, so that none changes."""
    types = set(map(type, values)) - {type(None)}
    if types <= {str}:
        return pa.array(values, pa.string())
    if types == {bool} or types <= {int, float}:
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowInvalid):  # an integer that int64 or float64 cannot hold
            pass
    return pa.array([None if value is None else encode_json(value) for value in values], pa.json_())


def open_reader(path: Path, name: str, args: Namespace) -> GeoJsonReader:
    return GeoJsonReader(path, name, default_crs=args.crs or DEFAULT_CRS)


def prepare_writer(reader: TableReader, output: str) -> Writer:
    if isinstance(reader, GeoJsonReader):
        members = {key: value for key, value in reader.document.items() if key != "features"}
        if reader.stored_crs is None:
            members |= _make_crs_member(reader.crs, reader.name)
        return partial(_write_collection, members, partial(_copy_features, reader))
    source = FeatureSource(reader, output)
    members = {"type": "FeatureCollection"} | _make_crs_member(source.crs, reader.name)
    check_geometries(source.reader, output, keeps_measures=False)
    source.check_attributes(_check_values, fold_name=str)
    return partial(_write_collection, members, partial(_convert_features, source))


def _make_crs_member(crs: str | None, input_name: str) -> dict[str, Any]:
    """Without the member, a reader takes the coordinates for longitude and latitude in WGS 84."""
    if crs is None or parse_crs(crs).is_geographic is None:
        raise InputError(f"GeoJSON needs a CRS, and that of {input_name} is unknown; pass --crs, or write .gpkg")
    if is_same_crs(crs, DEFAULT_CRS):
        return {}
    authority = load_crs(crs).to_authority(min_confidence=70)
    if authority is None:
        raise InputError(
            f"GeoJSON can name only a CRS that has a code, and {parse_crs(crs).name!r} has none; write .gpkg instead"
        )
    return {"crs": {"type": "name", "properties": {"name": "urn:ogc:def:crs:{}::{}".format(*authority)}}}


def _write_collection(members: dict[str, Any], iterate_features: Any, labeling: Labeling, file: BinaryIO) -> None:
    file.write(f'{encode_json(members)[:-1]}, "features": ['.encode())
    for index, text in enumerate(iterate_features(labeling)):
        file.write(f"{',' if index else ''}\n{text}".encode())
    file.write(b"\n]}\n")


def _copy_features(reader: GeoJsonReader, labeling: Labeling) -> Iterable[str]:
    rows = zip(reader.features, labeling.labels.tolist(), labeling.kind_codes.tolist(), strict=True)
    for row, (feature, label, kind_code) in enumerate(rows):
        if labeling.kept_mask is None or labeling.kept_mask[row]:
            added = {labeling.cluster_name: label, labeling.kind_name: labeling.kind_names[kind_code]}
            if labeling.probabilities is not None:
                added[labeling.probability_name] = float(labeling.probabilities[row])
            yield encode_json(feature | {"properties": (feature.get("properties") or {}) | added})


def _convert_features(source: FeatureSource, labeling: Labeling) -> Iterable[str]:
    for attributes, geometries in source.iterate_features(labeling):
        names, columns = attributes.schema.names, map(_convert_values, attributes.columns)
        for geometry, *values in zip(shapely.to_geojson(geometries), *columns, strict=True):
            properties = encode_json(dict(zip(names, values, strict=True)))
            yield f'{{"type": "Feature", "properties": {properties}, "geometry": {geometry or "null"}}}'


def _convert_values(cells: pa.Array) -> list[Any]:
    """Only a column of the JSON type is parsed. Text stays text, whatever it looks like."""
    if isinstance(cells.type, pa.JsonType):
        return [None if text is None else json.loads(text) for text in cells.to_pylist()]
    cells = decode_array(cells)
    if is_text_type(cells.type):
        return list(cells.to_pylist())
    if pa.types.is_timestamp(cells.type):  # RFC 3339
        texts = pc.replace_substring(format_values(cells), " ", "T")
        return list(pc.replace_substring_regex(texts, r"(T.*[-+]\d\d)(\d\d)$", r"\1:\2").to_pylist())
    return convert_to_json(cells)


def _check_values(cells: pa.Array, field: pa.Field) -> None:
    """Raise UnsupportedValueError unless JSON has the type, or it is a date or time, which ISO 8601 text stands for."""
    check_field(field)
    if isinstance(cells.type, pa.JsonType):
        try:
            _convert_values(cells)
        except ValueError as error:
            raise UnsupportedValueError("text that is declared as JSON and is not") from error
    cells = decode_array(cells)
    data_type = cells.type
    if pa.types.is_map(data_type):
        children = [cells.keys, cells.items]
    elif pa.types.is_struct(data_type):
        children = cells.flatten()
    else:
        children = [cells.flatten()] if is_list_type(data_type) else []
    for child in children:
        _check_values(child, pa.field("", child.type))
    if pa.types.is_floating(data_type):
        if pc.is_finite(cells.cast(pa.float64())).false_count:
            raise UnsupportedValueError("NaN or infinity")
    elif pa.types.is_timestamp(data_type) or pa.types.is_date(data_type) or pa.types.is_time(data_type):
        format_values(cells)
    elif not any(
        is_member(data_type)
        for is_member in (pa.types.is_nested, pa.types.is_integer, pa.types.is_boolean, pa.types.is_null, is_text_type)
    ):
        raise UnsupportedValueError(f"values of type {data_type}")
