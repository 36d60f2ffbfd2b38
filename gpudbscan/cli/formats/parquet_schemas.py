"""Merges the schemas of the files in a Parquet directory into one that loses no column, value or metadata."""

import json
from collections import defaultdict
from typing import Any

import pyarrow as pa

from gpudbscan.cli.messages import InputError, format_column_names, format_exception

FILE_METADATA_KEY = b"gpudbscan:file_metadata"


def merge_schemas(schemas: dict[str, pa.Schema]) -> pa.Schema:
    """Return one schema for all of `schemas`, which are keyed by file name.

    Types are widened, and a column that some file lacks becomes nullable.
    """
    first_schema, *other_schemas = schemas.values()
    if all(schema.equals(first_schema) for schema in other_schemas):
        return first_schema.with_metadata(_merge_metadata(schemas))
    fields_by_name: dict[str, dict[str, pa.Field]] = defaultdict(dict)
    for file_name, schema in schemas.items():
        if len(set(schema.names)) < len(schema):
            raise InputError(f"{file_name} repeats a column name, so its columns cannot be matched with other files'")
        for field in schema:
            fields_by_name[field.name][file_name] = field
    merged_fields = [
        _merge_fields(fields) if len(fields) == len(schemas) else _merge_fields(fields).with_nullable(True)
        for fields in fields_by_name.values()
    ]
    return pa.schema(merged_fields, _merge_metadata(schemas))


def check_field_metadata(schemas: dict[str, pa.Schema], merged_schema: pa.Schema) -> None:
    """Raise InputError if a file describes a column otherwise than `merged_schema` does, as with another unit."""
    merged_metadata = {field.name: field.metadata or {} for field in merged_schema}
    for file_name, schema in schemas.items():
        for field in schema:
            for key, value in (field.metadata or {}).items():
                if merged_metadata[field.name].get(key) != value:
                    raise InputError(
                        f"metadata {key.decode(errors='replace')!r} of column {format_column_names([field.name])} "
                        f"differs between {file_name} and another file, and the output can hold only one value; "
                        "rewrite one of them, or write .npy"
                    )


def _merge_fields(fields: dict[str, pa.Field]) -> pa.Field:
    (first_file_name, merged), *other_fields = fields.items()
    for file_name, field in other_fields:
        metadata = (field.metadata or {}) | (merged.metadata or {})
        try:
            merged = _widen_field(merged, field).with_metadata(metadata)
        except pa.ArrowException as error:
            raise InputError(
                f"column {format_column_names([field.name])} has type {merged.type} in {first_file_name} and "
                f"{field.type} in {file_name} ({format_exception(error)}); rewrite one of them"
            ) from error
    return merged


def _widen_field(first: pa.Field, second: pa.Field) -> pa.Field:
    if first.type != second.type and not (pa.types.is_dictionary(first.type) and pa.types.is_dictionary(second.type)):
        first, second = (field.with_type(_get_plain_type(field.type)) for field in (first, second))
    widened = pa.unify_schemas([pa.schema([first]), pa.schema([second])], promote_options="permissive").field(0)
    # Arrow also promotes decimals to floats, which rounds them, and text to bytes.
    for is_member in (pa.types.is_decimal, _is_text):
        if (is_member(first.type) or is_member(second.type)) and not is_member(widened.type):
            raise pa.ArrowTypeError("no type holds both exactly")
    return widened


def _get_plain_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the same values without an encoding that is private to Arrow."""
    if pa.types.is_dictionary(data_type):
        return data_type.value_type
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(data_type, data_type)


def _is_text(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type)


def _merge_metadata(schemas: dict[str, pa.Schema]) -> dict[bytes, bytes]:
    """Keep each key's first value. Where files disagree, also store each file's value under FILE_METADATA_KEY."""
    values_by_key: dict[bytes, dict[str, bytes]] = defaultdict(dict)
    for file_name, schema in schemas.items():
        for key, value in (schema.metadata or {}).items():
            values_by_key[key][file_name] = value
    merged = {}
    file_metadata: dict[str, dict[str, str]] = defaultdict(dict)
    for key, values in values_by_key.items():
        merged[key] = next(iter(values.values()))
        if len(set(values.values())) == 1 or key == b"pandas":  # pandas itself reads only the first file's
            continue
        if key == b"geo":
            merged[key] = _merge_geo_metadata(values)
            continue
        for file_name, value in values.items():
            file_metadata[file_name][key.decode(errors="surrogateescape")] = value.decode(errors="surrogateescape")
    if file_metadata:
        merged[FILE_METADATA_KEY] = json.dumps(file_metadata).encode()
    return merged


def _merge_geo_metadata(values: dict[str, bytes]) -> bytes:
    """Merge GeoParquet metadata: the bounding boxes and geometry types describe all files, and the CRS must agree."""
    documents = {file_name: json.loads(value) for file_name, value in values.items()}
    (first_file_name, merged), *other_documents = documents.items()
    for file_name, document in other_documents:
        for name, column in document["columns"].items():
            merged_column = merged["columns"].setdefault(name, column)
            for key in ("crs", "epoch", "edges", "encoding"):
                if column.get(key, "absent") != merged_column.get(key, "absent"):  # null differs from the default
                    raise InputError(
                        f"the {key} of column {format_column_names([name])} differs between {first_file_name} and "
                        f"{file_name}; convert one of them"
                    )
            _extend_geo_column(merged_column, column)
    return json.dumps(merged).encode()


def _extend_geo_column(merged: dict[str, Any], column: dict[str, Any]) -> None:
    type_lists = [merged.get("geometry_types", []), column.get("geometry_types", [])]
    merged["geometry_types"] = sorted(set().union(*type_lists)) if all(type_lists) else []  # empty means unknown
    if merged.get("orientation") != column.get("orientation"):
        merged.pop("orientation", None)
    first_box, second_box = merged.pop("bbox", []), column.get("bbox", [])
    axis_count = len(first_box) // 2
    # A box that crosses the antimeridian has xmin > xmax. The key is optional, so it is omitted in that case.
    if (
        first_box
        and len(first_box) == len(second_box)
        and all(box[0] <= box[axis_count] for box in (first_box, second_box))
    ):
        lower_bounds = map(min, first_box[:axis_count], second_box[:axis_count])
        upper_bounds = map(max, first_box[axis_count:], second_box[axis_count:])
        merged["bbox"] = [*lower_bounds, *upper_bounds]
