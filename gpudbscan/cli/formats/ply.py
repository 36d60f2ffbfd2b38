"""Reads and writes PLY. Each vertex is a row. Faces and other elements are copied to PLY output, and never decoded.

The header is parsed here because no library both keeps it and has a permissive license: plyfile is GPL, and trimesh
and meshio drop comments and elements. NumPy reads the values.
"""

import base64
import struct
from argparse import Namespace
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gpudbscan.cli.formats import point_records
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.point_conversion import PointConversion
from gpudbscan.cli.formats.point_records import PointField, PointRecordReader
from gpudbscan.cli.formats.reader import TableReader, translate_read_errors
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr

TYPE_CODES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"},
    **{"float": "f4", "double": "f8"},
}
TYPE_NAMES = {np.dtype(code): name for name, code in TYPE_CODES.items()}
# Newer files name a type by its size, as NumPy does. 64-bit integers are outside the format, but trimesh writes them.
SIZED_TYPE_CODES = {np.dtype(code).name: code for code in [*TYPE_CODES.values(), "i8", "u8"]}
BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
COMMENT_KEYWORDS = ("comment", "obj_info")


@dataclass(kw_only=True)
class Element:
    name: str
    count: int
    first_line: int  # the indices, in the header, of its `element` line and of its last `property` line
    last_line: int
    fields: list[PointField] = field(default_factory=list)
    length_dtypes: dict[int, np.dtype] = field(default_factory=dict)  # for each field that is a list, by its index


class PlyReader(PointRecordReader):
    def __init__(self, path: Path, name: str, *, is_deduplicated: bool) -> None:
        super().__init__(path, name)
        self.is_deduplicated = is_deduplicated
        with translate_read_errors(name, "PLY"), path.open("rb") as file:
            if file.readline(8).strip() != b"ply":
                raise ValueError("its first line is not 'ply'")
            file.seek(0)
            self.header_lines = point_records.read_header_lines(file, b"end_header")
            self.encoding, self._elements = _parse_header(self.header_lines)
            self.vertices = _find_vertex_element(self._elements)
            self.row_count = self.vertices.count
            if not self.row_count:
                self.raise_empty_error()
            self.data_start = file.tell()
            self._read_elements(file)
        self.table_metadata = {"ply:header": b"".join(self.header_lines)}

    def _read_elements(self, file: BinaryIO) -> None:
        fields, position = self.vertices.fields, self._elements.index(self.vertices)
        for element in self._elements[:position]:
            self._skip_element(file, element)
        self.vertex_start = file.tell()
        if self.encoding == "ascii":
            arrays = point_records.split_records(self.parse_lines(file, fields))
            fields = list(map(self.widen_if_rounded, fields, arrays))
        else:
            self.records = self.map_records(fields, self.vertex_start)
            arrays = point_records.split_records(self.records)
            file.seek(self.vertex_start + self.records.nbytes)
        self.set_columns(fields, arrays)
        self.vertex_stop = file.tell()
        # A vertex count that is too low would lose points, so the rest of the file must match the header too.
        for element in self._elements[position + 1 :]:
            self._skip_element(file, element)
        if any(block.strip() for block in iter(partial(file.read, 2**20), b"")):
            raise ValueError("it holds more data than its header declares")

    def _skip_element(self, file: BinaryIO, element: Element) -> None:
        if not element.fields or not element.count:
            return
        if self.encoding == "ascii":
            is_whole = sum(1 for _ in islice(point_records.iterate_filled_lines(file), element.count)) == element.count
        else:
            stop = _find_element_stop(np.memmap(self.path, np.uint8, "r"), file.tell(), element)
            is_whole = stop is not None
            file.seek(stop or 0)
        if not is_whole:
            raise ValueError(f"it does not hold the {element.count:,} {element.name!r} records that it declares")

    def find_dependent_elements(self) -> list[str]:
        """Return the names of the other elements, except a single record without lists, such as PCL's camera."""
        return [
            element.name
            for element in self._elements
            if element is not self.vertices and element.count > (0 if element.length_dtypes else 1)
        ]

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        if names := self.find_dependent_elements():
            raise InputError(
                f"{self.name} has {format_column_names(names)} elements, which {output} cannot keep; "
                "write .ply or .npy instead"
            )
        has_other_records = any(element.count for element in self._elements if element is not self.vertices)
        if keeps_metadata and has_other_records:
            data = np.memmap(self.path, np.uint8, "r")
            records = data[self.data_start : self.vertex_start].tobytes() + data[self.vertex_stop :].tobytes()
            self.table_metadata["ply:elements"] = base64.b64encode(records)
        has_comments = any(line.decode("latin-1").startswith(COMMENT_KEYWORDS) for line in self.header_lines)
        if not keeps_metadata and (has_comments or has_other_records):
            print_to_stderr(
                f"Text has no metadata, so the output lacks the comments and other elements of {self.name}; "
                ".ply and .parquet keep them."
            )


def _parse_header(lines: list[bytes]) -> tuple[str, list[Element]]:
    encoding = None
    elements: list[Element] = []

    def get_dtype(type_name: str) -> np.dtype:
        if (code := TYPE_CODES.get(type_name) or SIZED_TYPE_CODES.get(type_name)) is None:
            raise ValueError(f"its header has the unknown type {type_name!r}")
        return np.dtype(BYTE_ORDERS[encoding or "ascii"] + code)

    for index, line in enumerate(lines[1:-1], start=1):
        words = [word.decode(errors="replace") for word in line.split()]
        match words:
            case [] | ["comment" | "obj_info", *_]:
                pass
            case ["format", name, "1.0"] if name in BYTE_ORDERS and encoding is None:
                encoding = name
            case ["element", name, count_text] if encoding:
                count = point_records.parse_count(count_text)
                elements.append(Element(name=name, count=count, first_line=index, last_line=index))
            case ["property", "list", length_type, type_name, name] if elements and get_dtype(length_type).kind != "f":
                elements[-1].length_dtypes[len(elements[-1].fields)] = get_dtype(length_type)
                elements[-1].fields.append(PointField(name=name, dtype=get_dtype(type_name)))
                elements[-1].last_line = index
            case ["property", type_name, name] if elements:
                elements[-1].fields.append(PointField(name=name, dtype=get_dtype(type_name)))
                elements[-1].last_line = index
            case _:
                raise ValueError(f"line {index + 1} of its header is invalid: {' '.join(words)[:60]!r}")
    return encoding or "ascii", elements


def _find_vertex_element(elements: list[Element]) -> Element:
    matches = [element for element in elements if element.name == "vertex" and element.fields]
    if len(matches) != 1:
        raise ValueError(f"it needs one vertex element with properties, and has {len(matches)}")
    if list_names := [matches[0].fields[index].name for index in matches[0].length_dtypes]:
        raise ValueError(f"a list as a vertex property is not supported; remove {format_column_names(list_names)}")
    return matches[0]


def _find_element_stop(data: np.ndarray, start: int, element: Element) -> int | None:
    """The offset after a binary element that starts at `start`, or None if `data` does not hold it."""
    buffer = data.data
    length_formats = {
        index: struct.Struct(dtype.str[0].replace("|", "<") + dtype.char.replace("l", "q").replace("L", "Q"))
        for index, dtype in element.length_dtypes.items()
    }
    layout = [(item.dtype.itemsize, length_formats.get(index)) for index, item in enumerate(element.fields)]

    def find_record_stop(offset: int, length_spans: list[range] | None = None) -> int:
        for item_size, length_format in layout:
            length = 1
            if length_format is not None:
                (length,) = length_format.unpack_from(buffer, offset)
                if length < 0:
                    raise struct.error("negative length")
                if length_spans is not None:
                    length_spans.append(range(offset - start, offset - start + length_format.size))
                offset += length_format.size
            offset += length * item_size
        return offset

    try:
        # Usually every record's lists have the first record's lengths, as in a mesh of triangles.
        length_spans: list[range] = []
        record_size = find_record_stop(start, length_spans) - start
        stop = start + record_size * element.count
        if stop <= len(data):
            records = data[start:stop].reshape(element.count, record_size)
            if all((records[:, byte] == records[0, byte]).all() for span in length_spans for byte in span):
                return stop
        elif not length_formats:
            return None
        stop = start
        for _ in range(element.count):
            stop = find_record_stop(stop)
    except (struct.error, OverflowError):
        return None
    return stop if stop <= len(data) else None


def open_reader(path: Path, name: str, args: Namespace) -> PlyReader:
    return PlyReader(path, name, is_deduplicated=getattr(args, "deduplicate", False))


def prepare_writer(reader: TableReader, output: str) -> Writer:
    if not isinstance(reader, PlyReader):
        return partial(_write_converted, PointConversion(reader, output, "PLY", TYPE_NAMES, allows_lists=False))
    if reader.is_deduplicated and (names := reader.find_dependent_elements()):
        raise InputError(
            f"--deduplicate removes vertices, to which the {format_column_names(names)} elements of {reader.name} "
            "may refer; omit it"
        )
    return partial(_write_copy, reader)


def _format_label_properties(labeling: Labeling) -> list[str]:
    return [f"property {TYPE_NAMES[column.dtype]} {name}" for name, column in labeling.numeric_columns.items()]


def _write_copy(reader: PlyReader, labeling: Labeling, file: BinaryIO) -> None:
    lines, vertices = list(reader.header_lines), reader.vertices
    line_end = point_records.get_line_end(lines[vertices.last_line])
    lines[vertices.first_line] = b"element vertex %d%b" % (labeling.output_row_count, line_end)
    lines[vertices.last_line] += b"".join(line.encode() + line_end for line in _format_label_properties(labeling))
    file.write(b"".join(lines))
    point_records.copy_bytes(reader.path, reader.data_start, reader.vertex_start, file)
    if reader.encoding == "ascii":
        with reader.path.open("rb") as input_file:
            input_file.seek(reader.vertex_start)
            line_batches = point_records.iterate_line_batches(input_file, reader.row_count, vertices.fields)
            point_records.write_labeled_lines(labeling, line_batches, file)
    else:
        reader.check_unchanged()
        batches = (reader.records[rows] for rows in point_records.iterate_row_slices(reader.row_count, vertices.fields))
        point_records.write_labeled_records(labeling, batches, BYTE_ORDERS[reader.encoding], file)
    point_records.copy_bytes(reader.path, reader.vertex_stop, reader.path.stat().st_size, file)
    reader.check_unchanged()


def _write_converted(conversion: PointConversion, labeling: Labeling, file: BinaryIO) -> None:
    lines = [
        "ply",
        "format binary_little_endian 1.0",
        *(f"comment {comment}" for comment in conversion.comments),
        f"element vertex {labeling.output_row_count}",
        *(f"property {TYPE_NAMES[item.dtype.newbyteorder('=')]} {item.name}" for item in conversion.fields),
        *_format_label_properties(labeling),
        "end_header\n",
    ]
    file.write("\n".join(lines).encode())
    point_records.write_labeled_records(labeling, conversion.iterate_records(), "<", file)
