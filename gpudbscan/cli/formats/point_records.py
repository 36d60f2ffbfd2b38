"""What PLY and PCD share: a text header, then one fixed-size record or one line of numbers for each point.

A file of the input's own format is a copy with the label fields appended to each point, so it keeps every other byte.
"""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from gpudbscan.cli.formats.cells import ArrowReader, convert_to_arrow
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.reader import compute_batch_rows
from gpudbscan.cli.messages import format_column_names, print_to_stderr
from gpudbscan.partitioned.scratch import translate_scratch_errors

MAX_HEADER_BYTES = 2**20
MAX_COUNT_DIGITS = 18  # so that a count fits an int64
LINE_BATCH_VALUES = 2**19  # lines are Python objects, so their batches are smaller than others
MAX_LABEL_BYTES = 13  # of a point's cluster, kind and probability


class PointField(NamedTuple):
    name: str
    dtype: np.dtype  # of one element, in the file's byte order
    width: int = 1  # elements for each point


class PointRecordReader(ArrowReader):
    """A subclass reads the header, and passes each field's values to `set_columns`."""

    row_count: int
    table_metadata: dict[str, bytes]

    def set_columns(self, fields: Sequence[PointField], arrays: Sequence[np.ndarray]) -> None:
        """`arrays` are usually memory maps. Each batch is converted to its field's type."""
        self._fields, self._arrays = fields, arrays
        self.column_names = [field.name for field in fields]
        lower_names = [name.lower() for name in self.column_names]
        if lower_names.count("x") == lower_names.count("y") == 1:
            self.coordinate_columns = [lower_names.index(axis) for axis in "xyz" if axis in lower_names]

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        columns = range(len(self._fields)) if columns is None else columns
        names = [self.column_names[column] for column in columns]
        for rows in iterate_row_slices(self.row_count, self._fields):
            self.check_unchanged()  # reading the map of a truncated file ends the process
            blocks = [self._arrays[column][rows].astype(self._fields[column].dtype) for column in columns]
            yield pa.record_batch(list(map(convert_to_arrow, blocks)), names, metadata=self.table_metadata)

    def map_records(self, fields: Sequence[PointField], offset: int) -> np.ndarray:
        """Return the binary records that start at `offset`."""
        record_dtype = make_record_dtype(fields)
        stored_count = max(0, self.path.stat().st_size - offset) // record_dtype.itemsize
        if stored_count < self.row_count:
            raise ValueError(f"its header declares {self.row_count:,} points, but it holds {stored_count:,}")
        return np.memmap(self.path, record_dtype, "r", offset, (self.row_count,))

    def parse_lines(self, file: BinaryIO, fields: Sequence[PointField]) -> np.ndarray:
        """Parse one line for each point into a scratch file, with every fraction as float64."""
        record_dtype = make_record_dtype(
            [field._replace(dtype=np.dtype("f8")) if field.dtype.kind == "f" else field for field in fields]
        )
        parsed_count = 0
        with translate_scratch_errors(), tempfile.TemporaryFile() as scratch_file:  # the map outlives the handle
            for lines in iterate_line_batches(file, self.row_count, fields):
                scratch_file.write(_parse_line_batch(lines, record_dtype, parsed_count).tobytes())
                parsed_count += len(lines)
            if parsed_count < self.row_count:
                raise ValueError(f"its header declares {self.row_count:,} points, but it holds {parsed_count:,}")
            scratch_file.flush()
            return np.memmap(scratch_file, record_dtype, "r")

    def widen_if_rounded(self, field: PointField, values: np.ndarray) -> PointField:
        """Return `field` as float64 if it is declared as float32, and its text has digits that float32 would lose."""
        is_single = field.dtype.kind == "f" and field.dtype.itemsize == 4
        if not is_single or all(_fits_float32(values[rows]) for rows in iterate_row_slices(len(values), [field] * 16)):
            return field
        print_to_stderr(f"Reading {format_column_names([field.name])} as float64: float32 would lose some digits.")
        return field._replace(dtype=np.dtype("f8"))


def read_header_lines(file: BinaryIO, last_keyword: bytes) -> list[bytes]:
    """Return the lines up to the first that starts with `last_keyword`, with their line ends."""
    lines = []
    while line := file.readline(max(0, MAX_HEADER_BYTES - file.tell())):
        lines.append(line)
        if line.split()[:1] == [last_keyword]:
            return lines
    extent = "its header" if file.tell() < MAX_HEADER_BYTES else f"the first {MAX_HEADER_BYTES:,} bytes of its header"
    raise ValueError(f"there is no {last_keyword.decode()} line in {extent}")


def parse_count(word: str) -> int:
    if not (word.isascii() and word.isdecimal()) or len(word.lstrip("0")) > MAX_COUNT_DIGITS:
        raise ValueError(f"its header has {word[:60]!r} where a count is expected")
    return int(word)


def get_line_end(line: bytes) -> bytes:
    return b"\r\n" if line.endswith(b"\r\n") else b"\n"


def make_record_dtype(fields: Sequence[PointField]) -> np.dtype:
    """The fields are named by position, since a file may repeat a name."""
    return np.dtype([("", field.dtype, (field.width,) if field.width > 1 else ()) for field in fields])


def split_records(records: np.ndarray) -> list[np.ndarray]:
    return [records[name] for name in records.dtype.names or ()]


def iterate_row_slices(row_count: int, fields: Sequence[PointField]) -> Iterator[slice]:
    batch_rows = compute_batch_rows(sum(field.width for field in fields))
    return (slice(start, start + batch_rows) for start in range(0, row_count, batch_rows))


def iterate_filled_lines(file: BinaryIO) -> Iterator[bytes]:
    return filter(bytes.strip, file)


def iterate_line_batches(file: BinaryIO, line_count: int, fields: Sequence[PointField]) -> Iterator[list[bytes]]:
    """Yield the next `line_count` lines that are not blank, and leave `file` after the last."""
    lines = islice(iterate_filled_lines(file), line_count)
    while batch := list(islice(lines, max(1, LINE_BATCH_VALUES // sum(field.width for field in fields)))):
        yield batch


def write_labeled_lines(labeling: Labeling, batches: Iterator[list[bytes]], file: BinaryIO) -> None:
    columns = labeling.numeric_columns.values()
    line_format = b"%b" + b" %r" * len(columns)
    for lines, rows in labeling.iterate_batches_with_slices(batches):
        line_end = get_line_end(lines[0])
        points = zip(map(bytes.rstrip, lines), *(column[rows].tolist() for column in columns), strict=True)
        labeled_lines = [line_format % point + line_end for point in points]
        file.write(b"".join(labeling.select_kept(np.array(labeled_lines, object), rows)))


def write_labeled_records(labeling: Labeling, batches: Iterator[np.ndarray], byte_order: str, file: BinaryIO) -> None:
    columns = labeling.numeric_columns
    added_fields = [(name, byte_order + column.dtype.str[1:]) for name, column in columns.items()]
    for records, rows in labeling.iterate_batches_with_slices(batches):
        stored_dtype = np.dtype((np.void, records.itemsize))  # as bytes, so that the payload of a NaN is kept
        labeled = np.empty(len(records), [("stored", stored_dtype), *added_fields])
        labeled["stored"] = records.view(stored_dtype)
        for name, column in columns.items():
            labeled[name] = column[rows]
        file.write(labeling.select_kept(labeled, rows).tobytes())


def copy_bytes(path: Path, start: int, stop: int, file: BinaryIO) -> None:
    block_bytes = 2**24
    with path.open("rb") as input_file:
        input_file.seek(start)
        for offset in range(start, stop, block_bytes):
            file.write(input_file.read(min(block_bytes, stop - offset)))


def _parse_line_batch(lines: list[bytes], record_dtype: np.dtype, first_row: int) -> np.ndarray:
    try:
        return np.loadtxt(lines, record_dtype, comments=None, ndmin=1, encoding="latin-1")
    except ValueError:
        if len(lines) == 1:
            shown = lines[0].strip()[:60].decode(errors="replace")
            raise ValueError(f"point {first_row + 1} does not match the header's fields and types: {shown!r}") from None
    middle = len(lines) // 2  # bisect, to name the first invalid line
    first_half = _parse_line_batch(lines[:middle], record_dtype, first_row)
    return np.concatenate([first_half, _parse_line_batch(lines[middle:], record_dtype, first_row + middle)])


def _fits_float32(values: np.ndarray) -> bool:
    """Whether each value is its nearest float32, printed with some number of significant digits."""
    values = np.abs(values[np.isfinite(values) & (values != 0)])
    with np.errstate(all="ignore"):
        errors = np.abs(values - values.astype(np.float32))
        first_digit_units = 10 ** np.floor(np.log10(values))
        fits = errors <= 1e-12 * values  # more digits than the loop tries
        for digit_count in range(6, 14):  # float32 keeps any 6 digits
            scale = 10.0 ** (digit_count - 1) / first_digit_units
            has_digit_count = np.abs(values * scale - np.rint(values * scale)) < 1e-14 * 10**digit_count
            fits |= has_digit_count & (errors * scale <= 0.501)
    return bool(fits.all())
