"""`--time` and `--time-eps`: read a column of any format as dates, durations or numbers, without rounding."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.formats.cells import decode_array, is_text_type, parse_numbers
from gpudbscan.cli.formats.reader import SAMPLE_ROWS, TableReader
from gpudbscan.cli.formats.timestamps import (
    COMPACT_DATE,
    DateOrderError,
    ParsedTimes,
    describe_order,
    parse_timestamps,
)
from gpudbscan.cli.messages import SKIP_ADVICE, InputError, format_column_names, print_to_stderr
from gpudbscan.cli.tokens import is_missing_marker, is_number_like
from gpudbscan.inputs.time_columns import TimeColumn
from gpudbscan.inputs.times import parse_duration

GPS_TIME_COLUMN = "gps_time"  # in seconds, as the LAS standard defines it
COMPACT_TIMESTAMP = rf"{COMPACT_DATE}(\d{{6}})?$"
MAX_SHOWN_CHARACTERS = 40


class TimeSource(NamedTuple):
    """The column of `--time`, and the flags that say how to read it."""

    column: int
    name: str
    time_eps: int | float | str
    date_order: str | None

    def read_options(self, reader: TableReader) -> dict[str, Any]:
        """Return the library's `times` and `time_eps`."""
        times = reader.read_times(self.read_times)
        return {"times": times, "time_eps": self.convert_time_eps(times.values.dtype)}

    def find_invalid_rows(self, reader: TableReader) -> np.ndarray:
        return self.parse_cells(reader, self.read_cells(reader)).invalid_mask

    def read_times(self, reader: TableReader) -> TimeColumn:
        """Return the times of the unskipped rows, and report how text was understood."""
        cells = self.read_cells(reader)
        parsed, name = self.parse_cells(reader, cells), format_column_names([self.name])
        if parsed.invalid_mask.any():
            row = int(parsed.invalid_mask.argmax())
            reader.raise_cell_error(row, self.column, f"{describe_invalid_cell(cells, row, parsed)}; {SKIP_ADVICE}")
        zoned_mask = np.zeros(1, bool) if parsed.zoned_mask is None else parsed.zoned_mask
        if (is_different := zoned_mask != zoned_mask[0]).any():
            row = int(is_different.argmax())
            problem = f"has {'a' if zoned_mask[row] else 'no'} time zone, unlike the first row; give all one, or none"
            reader.raise_cell_error(row, self.column, f"{quote_cell(cells, row)} {problem}")
        if parsed.date_order is not None:
            print_to_stderr(f"Reading the dates in {name} as {describe_order(parsed.date_order)}.")
        if parsed.values.dtype.kind == "m" and not pa.types.is_duration(cells.type):
            print_to_stderr(f"{name} has no dates, so its times count from one midnight.")
        return TimeColumn(values=parsed.values, has_time_zone=bool(zoned_mask[0]))

    def convert_time_eps(self, dtype: np.dtype) -> Any:
        """Return `time_eps` for times of `dtype`."""
        name, has_unit = format_column_names([self.name]), isinstance(self.time_eps, str)
        if dtype.kind in "Mm" and not has_unit and self.time_eps != 0:
            kind = "dates" if dtype.kind == "M" else "durations"
            raise InputError(f"column {name} holds {kind}, so --time-eps needs a unit, as in {self.time_eps}min")
        if dtype.kind in "Mm" or not isinstance(self.time_eps, str):
            return self.time_eps
        seconds = parse_duration(self.time_eps) / 10**9
        if self.name != GPS_TIME_COLUMN:
            raise InputError(
                f"column {name} holds numbers of an unknown unit, so --time-eps must be a number in that unit: "
                f"{seconds:.15g} if they are seconds"
            )
        return seconds

    def read_cells(self, reader: TableReader) -> pa.Array:
        chunks = [decode_array(batch.column(0)) for batch in reader.iterate_unskipped_batches([self.column])]
        cells = pa.chunked_array(chunks)
        if is_text_type(cells.type) or pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type):
            cells = pc.utf8_trim_whitespace(cells.cast(pa.large_string()))
        return cells.combine_chunks()

    def parse_cells(self, reader: TableReader, cells: pa.Array) -> ParsedTimes:
        if not is_text_type(cells.type):
            return self.convert_typed_cells(reader, cells)
        present_cells = cells.filter(pc.not_equal(cells, ""))[:SAMPLE_ROWS]
        sample = [cell for cell in present_cells.to_pylist() if not is_missing_marker(cell)]
        has_compact_dates = 2 * pc.match_substring_regex(present_cells, COMPACT_TIMESTAMP).true_count > len(sample)
        has_numbers = 2 * sum(map(is_number_like, sample)) > len(sample)
        if has_numbers and not (has_compact_dates and isinstance(self.time_eps, str)):
            return self.parse_number_cells(reader, cells, has_compact_dates)
        try:
            return parse_timestamps(cells, self.date_order)
        except DateOrderError as error:
            advice = "pass --date-order dmy, mdy or ymd"
            reader.raise_cell_error(error.row, self.column, f"{quote_cell(cells, error.row)} {error}; {advice}")

    def parse_number_cells(self, reader: TableReader, cells: pa.Array, has_compact_dates: bool) -> ParsedTimes:
        """Integers stay integers, since float64 would round a count of nanoseconds."""
        if has_compact_dates:
            name = format_column_names([self.name])
            print_to_stderr(f"Reading {name} as plain numbers; with a unit in --time-eps, they are read as dates.")
        reader.set_decimal_mark([self.column])
        values = np.asarray(parse_numbers(cells, getattr(reader, "decimal_mark", None)))
        invalid_mask = ~np.isfinite(values)
        digits = pc.if_else(invalid_mask, "0", pc.replace_substring(cells, "\N{MINUS SIGN}", "-"))
        if pc.match_substring_regex(digits, r"^[-+]?\d+([.,]0*)?$").false_count == 0:
            try:
                values = np.asarray(pc.replace_substring_regex(digits, r"^\+|[.,]0*$", "").cast(pa.int64()))
            except pa.ArrowInvalid:
                row = int(np.abs(np.where(invalid_mask, 0, values)).argmax())
                problem = f"{quote_cell(cells, row)} exceeds int64; subtract an offset, or use a coarser unit"
                reader.raise_cell_error(row, self.column, problem)
        return ParsedTimes(values, invalid_mask)

    def convert_typed_cells(self, reader: TableReader, cells: pa.Array) -> ParsedTimes:
        data_type, null_mask = cells.type, np.asarray(cells.is_null())
        if pa.types.is_time(data_type):
            cells = cells.cast(pa.time64("ns")).view(pa.duration("ns"))
        elif pa.types.is_integer(data_type):
            cells = pc.fill_null(cells, 0)  # NumPy would get floats
        elif not (pa.types.is_floating(data_type) or pa.types.is_temporal(data_type)):
            name = format_column_names([self.name])
            raise InputError(f"column {name} of {reader.name} holds {data_type}, not dates, durations or numbers")
        values = np.asarray(cells)
        zoned_mask = np.full(1, bool(getattr(data_type, "tz", None)))
        return ParsedTimes(values, invalid_mask=null_mask | ~np.isfinite(values), zoned_mask=zoned_mask)


def quote_cell(cells: pa.Array, row: int) -> str:
    return repr(str(cells[row])[:MAX_SHOWN_CHARACTERS])


def describe_invalid_cell(cells: pa.Array, row: int, parsed: ParsedTimes) -> str:
    if not cells[row].is_valid or not str(cells[row]):
        return "the cell is empty"
    if parsed.values.dtype.kind not in "Mm":
        return f"{quote_cell(cells, row)} is not a finite number"
    example = "2024-01-31 13:05:00 (a time zone is Z, UTC or an offset such as +01:00)"
    return f"{quote_cell(cells, row)} is not a valid time such as {example}"
