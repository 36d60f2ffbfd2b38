"""Reads and writes PCD, the Point Cloud Library's format. A point with a NaN coordinate is a skipped row, as in PCL.

The header is parsed here because pypcd4's LZF dependency has no wheel for Python 3.15, and Open3D has none itself.
NumPy reads the values, and imagecodecs decompresses them.
"""

import struct
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gpudbscan.cli.formats import point_records
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.point_conversion import PointConversion
from gpudbscan.cli.formats.point_records import MAX_LABEL_BYTES, PointField, PointRecordReader, parse_count
from gpudbscan.cli.formats.reader import TableReader, translate_read_errors
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.messages import InputError, print_to_stderr

DTYPES = [np.dtype(code) for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")]
ENCODINGS = ("ascii", "binary", "binary_compressed")
PADDING_NAME = "_"
PACKED_COLOR_NAMES = ("rgb", "rgba")  # four bytes, often declared as a float32 and often its NaN
DEFAULT_VIEWPOINT = ["0", "0", "0", "1", "0", "0", "0"]
COMPRESSED_SIZES = struct.Struct("<II")  # compressed, then uncompressed
MAX_LZF_BYTES = 2**31 - 1  # the limit of imagecodecs
MAX_POINT_VALUES = 2**16  # np.loadtxt allocates for each value before it reads a line, and crashes if that fails
MAX_LZF_RATIO = 88  # a reference of 3 bytes stands for at most 264


class PcdReader(PointRecordReader):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        with translate_read_errors(name, "PCD"), path.open("rb") as file:
            self.header_lines = point_records.read_header_lines(file, b"DATA")
            self._entries = _parse_entries(self.header_lines)
            self.fields = _parse_fields(self._entries)
            self.row_count = _parse_point_count(self._entries)
            if not self.row_count:
                self.raise_empty_error()
            self.encoding = " ".join(self._entries["DATA"]).lower()
            if self.encoding not in ENCODINGS:
                raise ValueError(f"its DATA is {self.encoding[:60]!r}, and not one of {', '.join(ENCODINGS)}")
            self.data_start = file.tell()
            self._read_points(file)
            # PCL pads a binary file with zeros to a whole page.
            if any(block.strip(b"\0\t\n\r ") for block in iter(partial(file.read, 2**20), b"")):
                raise ValueError(f"it holds more than the {self.row_count:,} points that its header declares")
        self.table_metadata = {"pcd:header": b"".join(self.header_lines)}

    def _read_points(self, file: BinaryIO) -> None:
        if self.encoding == "ascii":
            stored = list(
                zip(self.fields, point_records.split_records(self.parse_lines(file, self.fields)), strict=True)
            )
        elif self.encoding == "binary":
            self.records = self.map_records(self.fields, self.data_start)
            stored = list(zip(self.fields, point_records.split_records(self.records), strict=True))
            file.seek(self.data_start + self.records.nbytes)
        else:
            stored = self._decompress_planes(file)
            self.planes = [values for _, values in stored]
        fields, arrays = [], []
        for field, values in stored:
            if field.name in PACKED_COLOR_NAMES and field.dtype == "<f4":
                field, values = field._replace(dtype=np.dtype("<u4")), values.astype("<f4", copy=False).view("<u4")
            if field.name != PADDING_NAME:
                fields.append(self.widen_if_rounded(field, values) if self.encoding == "ascii" else field)
                arrays.append(values)
        self.set_columns(fields, arrays)

    def _decompress_planes(self, file: BinaryIO) -> list[tuple[PointField, np.ndarray]]:
        """The data is one LZF block that holds each field's values in turn. PCL leaves out the padding fields."""
        from imagecodecs import lzf_decode

        if len(encoded_sizes := file.read(COMPRESSED_SIZES.size)) < COMPRESSED_SIZES.size:
            raise ValueError("its compressed data is truncated")
        compressed_size, size = COMPRESSED_SIZES.unpack(encoded_sizes)
        fields = self.fields
        if size != self.row_count * point_records.make_record_dtype(fields).itemsize:
            fields = [field for field in fields if field.name != PADDING_NAME]
        if size != self.row_count * point_records.make_record_dtype(fields).itemsize:
            raise ValueError(f"its {size:,} bytes of data are not the {self.row_count:,} points that it declares")
        if compressed_size > self.path.stat().st_size - file.tell() or size > MAX_LZF_RATIO * compressed_size:
            raise ValueError("its compressed data is truncated")
        data = lzf_decode(file.read(compressed_size), out=size)
        if len(data) < size:
            raise ValueError("its compressed data is truncated")
        planes, offset = [], 0
        for field in fields:
            values = np.frombuffer(data, field.dtype, self.row_count * field.width, offset)
            planes.append((field, values.reshape(self.row_count, -1) if field.width > 1 else values))
            offset += values.nbytes
        return planes

    def skip_flagged_rows(self) -> None:
        if self.coordinate_columns:
            self.skip_rows(self.find_invalid_numbers(self.coordinate_columns), "the points have no finite position")

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        is_organized = self._entries.get("HEIGHT", ["1"]) != ["1"]
        viewpoint = [word.removesuffix(".0") for word in self._entries.get("VIEWPOINT", DEFAULT_VIEWPOINT)]
        has_comments = any(line.startswith(b"#") and b".PCD" not in line for line in self.header_lines)
        if not keeps_metadata and (is_organized or has_comments or viewpoint != DEFAULT_VIEWPOINT):
            print_to_stderr(
                f"Text has no metadata, so the output lacks the width, height, viewpoint and comments of {self.name}; "
                ".pcd and .parquet keep them."
            )


def _parse_entries(lines: list[bytes]) -> dict[str, list[str]]:
    entries = {}
    for line in lines:
        keyword, *words = [word.decode(errors="replace") for word in line.split()] or ["#"]
        if keyword in entries:
            raise ValueError(f"its header has two {keyword[:60]!r} lines")
        if not keyword.startswith("#"):
            entries[keyword] = words
    return entries


def _parse_fields(entries: dict[str, list[str]]) -> list[PointField]:
    names = entries.get("FIELDS", [])
    sizes, kinds, counts = entries.get("SIZE", []), entries.get("TYPE", []), entries.get("COUNT", ["1"] * len(names))
    if set(names) <= {PADDING_NAME} or not len(names) == len(sizes) == len(kinds) == len(counts):
        raise ValueError("its FIELDS, SIZE, TYPE and COUNT lines are missing or differ in length")
    dtypes = {(dtype.kind.upper(), str(dtype.itemsize)): dtype.newbyteorder("<") for dtype in DTYPES}
    fields = []
    for name, size, kind, count in zip(names, sizes, kinds, counts, strict=True):
        if (kind, size) not in dtypes or not parse_count(count):
            raise ValueError(f"field {name!r} has TYPE {kind}, SIZE {size} and COUNT {count}, which is not valid")
        fields.append(PointField(name=name, dtype=dtypes[kind, size], width=int(count)))
    if (value_count := sum(field.width for field in fields)) > MAX_POINT_VALUES:
        raise ValueError(f"its COUNT line gives a point {value_count:,} values, and the limit is {MAX_POINT_VALUES:,}")
    return fields


def _parse_point_count(entries: dict[str, list[str]]) -> int:
    counts = {key: parse_count(" ".join(entries[key])) for key in ("WIDTH", "HEIGHT", "POINTS") if key in entries}
    if "WIDTH" not in counts and "POINTS" not in counts:
        raise ValueError("its header has neither POINTS nor WIDTH")
    grid_size = counts["WIDTH"] * counts.get("HEIGHT", 1) if "WIDTH" in counts else counts["POINTS"]
    if counts.get("POINTS", grid_size) != grid_size:
        raise ValueError(f"its POINTS is {counts['POINTS']:,}, but WIDTH times HEIGHT is {grid_size:,}")
    return grid_size


def open_reader(path: Path, name: str, args: Namespace) -> PcdReader:
    return PcdReader(path, name)


def prepare_writer(reader: TableReader, output: str) -> Writer:
    if not isinstance(reader, PcdReader):
        return partial(_write_converted, PointConversion(reader, output, "PCD", DTYPES, allows_lists=True))
    if reader.encoding == "binary_compressed":
        label_bytes = reader.row_count * MAX_LABEL_BYTES
        if _get_lzf_bound(label_bytes + sum(plane.nbytes for plane in reader.planes)) > MAX_LZF_BYTES:
            raise InputError(f"{reader.name} is too large for compressed PCD with the label fields; write .parquet")
    return partial(_write_copy, reader)


def _get_lzf_bound(size: int) -> int:
    """Data that does not compress grows by one byte in 32."""
    return size + size // 32 + 64


def _format_field_entries(fields: Sequence[PointField], labeling: Labeling) -> dict[str, str]:
    added_fields = [PointField(name=name, dtype=column.dtype) for name, column in labeling.numeric_columns.items()]
    fields = [*fields, *added_fields]
    return {
        "FIELDS": " ".join(field.name for field in fields),
        "SIZE": " ".join(str(field.dtype.itemsize) for field in fields),
        "TYPE": " ".join(field.dtype.kind.upper() for field in fields),
        "COUNT": " ".join(str(field.width) for field in fields),
    }


def _write_copy(reader: PcdReader, labeling: Labeling, file: BinaryIO) -> None:
    appended_entries = _format_field_entries([], labeling)
    point_count = labeling.output_row_count
    # Without some of its points, an organized cloud is no longer a grid.
    new_counts = {} if point_count == reader.row_count else {"WIDTH": point_count, "HEIGHT": 1, "POINTS": point_count}
    for line in reader.header_lines:
        keyword = b"".join(line.split()[:1]).decode(errors="replace")
        if keyword in appended_entries:
            line = line.rstrip() + f" {appended_entries[keyword]}".encode() + point_records.get_line_end(line)
        elif keyword in new_counts:
            line = f"{keyword} {new_counts[keyword]}".encode() + point_records.get_line_end(line)
        file.write(line)
    reader.check_unchanged()
    if reader.encoding == "ascii":
        with reader.path.open("rb") as input_file:
            input_file.seek(reader.data_start)
            line_batches = point_records.iterate_line_batches(input_file, reader.row_count, reader.fields)
            point_records.write_labeled_lines(labeling, line_batches, file)
    elif reader.encoding == "binary":
        batches = (reader.records[rows] for rows in point_records.iterate_row_slices(reader.row_count, reader.fields))
        point_records.write_labeled_records(labeling, batches, "<", file)
    else:
        from imagecodecs import lzf_encode

        planes = [*reader.planes, *labeling.numeric_columns.values()]
        data = b"".join(labeling.select_kept(plane, slice(None)).tobytes() for plane in planes)
        compressed = lzf_encode(data, out=_get_lzf_bound(len(data)))
        file.write(COMPRESSED_SIZES.pack(len(compressed), len(data)))
        file.write(compressed)


def _write_converted(conversion: PointConversion, labeling: Labeling, file: BinaryIO) -> None:
    entries = {
        "VERSION": "0.7",
        **_format_field_entries(conversion.fields, labeling),
        "WIDTH": labeling.output_row_count,
        "HEIGHT": 1,
        "VIEWPOINT": " ".join(DEFAULT_VIEWPOINT),
        "POINTS": labeling.output_row_count,
        "DATA": "binary",
    }
    lines = [f"# {comment}" for comment in [".PCD v0.7 - Point Cloud Data file format", *conversion.comments]]
    lines += [f"{keyword} {value}" for keyword, value in entries.items()]
    file.write("".join(f"{line}\n" for line in lines).encode())
    point_records.write_labeled_records(labeling, conversion.iterate_records(), "<", file)
