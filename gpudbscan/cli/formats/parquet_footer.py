"""Copies logical types that Arrow does not write, such as INTERVAL and GEOMETRY, from one Parquet footer to another.

Arrow reads such a column as its physical type, and writes the same bytes back without the annotation. So restoring the
annotation in the footer restores the column. The footer is parquet.thrift's FileMetaData in Thrift's compact protocol;
Thrift's own package has no wheel for every supported Python, and only field boundaries are needed here.
"""

import io
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

TRAILER_BYTES = 8  # the footer's length, then the signature
SCHEMA_FIELD_ID = 2  # of FileMetaData

# Field ids of SchemaElement.
PHYSICAL_TYPE, TYPE_LENGTH, CHILD_COUNT, CONVERTED_TYPE, LOGICAL_TYPE = 1, 2, 5, 6, 10

# Members of the LogicalType union. Arrow writes those that are not listed, and any id above these is copied too.
LOGICAL_TYPE_NAMES = {4: "ENUM", 7: "TIME", 13: "BSON", 16: "VARIANT", 17: "GEOMETRY", 18: "GEOGRAPHY"}
# The older ConvertedType enum, which is all that some writers set.
CONVERTED_TYPE_NAMES = {4: "ENUM", 7: "TIME", 8: "TIME", 20: "BSON"}
INTERVAL_CONVERTED_TYPE = 21  # the only one without a LogicalType
FIXED_LEN_BYTE_ARRAY = 7  # the only physical type that has a length


class WireType(IntEnum):
    """The compact protocol's types that occur in a schema."""

    STOP = 0
    TRUE = 1
    FALSE = 2
    BYTE = 3
    I16 = 4
    I32 = 5
    I64 = 6
    BINARY = 8
    STRUCT = 12


class EncodedField(NamedTuple):
    wire_type: int
    payload: bytes


SchemaElement = dict[int, EncodedField]  # by field id


class Annotation(NamedTuple):
    """The logical type of one node in a top-level column."""

    type_name: str
    first_leaf: int  # counted within the column; unlike paths, this survives Arrow's normalization of lists
    is_group: bool
    storage: tuple[EncodedField | None, ...]  # the physical type and its length, or a group's number of children
    fields: tuple[tuple[int, EncodedField], ...]


Annotations = dict[str, list[Annotation]]  # by top-level column; a column without any is absent


class Footer(NamedTuple):
    file_offset: int
    prefix: bytes  # up to the first schema element
    elements: list[SchemaElement]  # depth first, from the root
    suffix: bytes


def read_annotations(path: Path, column_names: list[str]) -> Annotations:
    """Return the annotations that Arrow would drop. `column_names` are the file's top-level columns."""
    with path.open("rb") as file:
        footer = _read_footer(file)
    annotations: Annotations = {}
    for column, first_leaf, element in _iterate_nodes(footer.elements):
        if type_name := _get_dropped_type_name(element):
            annotation = Annotation(
                type_name=type_name,
                first_leaf=first_leaf,
                is_group=PHYSICAL_TYPE not in element,
                storage=_get_storage(element),
                fields=tuple((key, element[key]) for key in (CONVERTED_TYPE, LOGICAL_TYPE) if key in element),
            )
            annotations.setdefault(column_names[column], []).append(annotation)
    return annotations


def write_annotations(file: BinaryIO, column_names: list[str], annotations: Annotations) -> list[str]:
    """Add `annotations` to the complete Parquet file `file`. Return the columns with no node that matches one."""
    footer = _read_footer(file)
    nodes = {}
    for column, first_leaf, element in _iterate_nodes(footer.elements):
        # A group shares its first leaf with its ancestors. An annotated one is the innermost, and replaces them.
        nodes[column_names[column], first_leaf, PHYSICAL_TYPE not in element] = element
    unmatched_columns = []
    for name, column_annotations in annotations.items():
        for annotation in column_annotations:
            node = nodes.get((name, annotation.first_leaf, annotation.is_group))
            if node is None or _get_storage(node) != annotation.storage:
                unmatched_columns.append(name)
                continue
            node.pop(CONVERTED_TYPE, None)
            node.pop(LOGICAL_TYPE, None)
            node.update(annotation.fields)
    encoded = footer.prefix + b"".join(map(_encode_struct, footer.elements)) + footer.suffix
    file.seek(footer.file_offset)
    file.write(encoded + len(encoded).to_bytes(4, "little") + b"PAR1")
    file.truncate()
    return unmatched_columns


def _get_dropped_type_name(element: SchemaElement) -> str | None:
    if _get_integer(element, CONVERTED_TYPE) == INTERVAL_CONVERTED_TYPE:
        return "INTERVAL"
    if LOGICAL_TYPE not in element:
        return CONVERTED_TYPE_NAMES.get(_get_integer(element, CONVERTED_TYPE))
    type_id, _ = next(_iterate_field_headers(io.BytesIO(element[LOGICAL_TYPE].payload)), (0, 0))
    return f"logical type {type_id}" if type_id > max(LOGICAL_TYPE_NAMES) else LOGICAL_TYPE_NAMES.get(type_id)


def _get_storage(element: SchemaElement) -> tuple[EncodedField | None, ...]:
    if PHYSICAL_TYPE not in element:
        return (element.get(CHILD_COUNT),)
    is_fixed_length = _get_integer(element, PHYSICAL_TYPE) == FIXED_LEN_BYTE_ARRAY
    return element[PHYSICAL_TYPE], element.get(TYPE_LENGTH) if is_fixed_length else None


def _iterate_nodes(elements: list[SchemaElement]) -> Iterator[tuple[int, int, SchemaElement]]:
    """Yield each node below the root with its top-level column's index and its first leaf's index in that column."""
    column = -1
    pending_node_count = leaf_count = 0
    for element in elements[1:]:
        if pending_node_count == 0:
            column, pending_node_count, leaf_count = column + 1, 1, 0
        yield column, leaf_count, element
        pending_node_count += max(_get_integer(element, CHILD_COUNT), 0) - 1
        leaf_count += PHYSICAL_TYPE in element


def _read_footer(file: BinaryIO) -> Footer:
    file.seek(-TRAILER_BYTES, io.SEEK_END)
    length = int.from_bytes(file.read(4), "little")
    file_offset = file.seek(-TRAILER_BYTES - length, io.SEEK_END)
    encoded = file.read(length)
    stream = io.BytesIO(encoded)
    for field_id, wire_type in _iterate_field_headers(stream):
        if field_id == SCHEMA_FIELD_ID:
            break
        _skip_value(stream, wire_type)
    element_count = _read_list_length(stream)
    prefix = encoded[: stream.tell()]
    elements = [_read_struct(stream) for _ in range(element_count)]
    return Footer(file_offset=file_offset, prefix=prefix, elements=elements, suffix=stream.read())


def _read_struct(stream: io.BytesIO) -> SchemaElement:
    fields = {}
    for field_id, wire_type in _iterate_field_headers(stream):
        start = stream.tell()
        _skip_value(stream, wire_type)
        length = stream.tell() - start
        stream.seek(start)
        fields[field_id] = EncodedField(wire_type=wire_type, payload=stream.read(length))
    return fields


def _encode_struct(fields: SchemaElement) -> bytes:
    encoded = bytearray()
    previous_id = 0
    for field_id, field in sorted(fields.items()):
        encoded.append((field_id - previous_id) << 4 | field.wire_type)  # SchemaElement's ids differ by less than 16
        encoded += field.payload
        previous_id = field_id
    encoded.append(WireType.STOP)
    return bytes(encoded)


def _iterate_field_headers(stream: io.BytesIO) -> Iterator[tuple[int, int]]:
    """Yield the id and wire type of each field of a struct. The caller consumes each value."""
    field_id = 0
    while (header := _read_byte(stream)) != WireType.STOP:
        id_delta, wire_type = divmod(header, 16)
        field_id = field_id + id_delta if id_delta else _read_signed_varint(stream)
        yield field_id, wire_type


def _skip_value(stream: io.BytesIO, wire_type: int) -> None:
    match wire_type:
        case WireType.TRUE | WireType.FALSE:
            pass  # the field's header holds the value
        case WireType.BYTE:
            stream.read(1)
        case WireType.I16 | WireType.I32 | WireType.I64:
            _read_varint(stream)
        case WireType.BINARY:
            stream.read(_read_varint(stream))
        case WireType.STRUCT:
            _read_struct(stream)
        case _:
            raise ValueError(f"its schema has a field of Thrift type {wire_type}, which parquet.thrift does not define")


def _read_list_length(stream: io.BytesIO) -> int:
    length = _read_byte(stream) >> 4
    return _read_varint(stream) if length == 15 else length


def _get_integer(element: SchemaElement, field_id: int) -> int:
    """Return an integer field's value, or -1 if it is absent."""
    return _read_signed_varint(io.BytesIO(element[field_id].payload)) if field_id in element else -1


def _read_signed_varint(stream: io.BytesIO) -> int:
    zigzag = _read_varint(stream)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _read_varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while True:
        byte = _read_byte(stream)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
        shift += 7


def _read_byte(stream: io.BytesIO) -> int:
    if not (encoded := stream.read(1)):
        raise ValueError("the schema in its footer is corrupt")
    return encoded[0]
