"""Converts Arrow columns to numbers and group ids, for every format that is read as Arrow batches.

A fraction becomes the nearest float64. A cell that is not a finite number, or an integer that float64 would round, is
an error; no row is dropped for it. `find_invalid_numbers` and `find_invalid_groups` serve `--skip-invalid`.
"""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.formats.geometry import GeometryColumn, find_declared_geometry, get_extension, has_geometry_values
from gpudbscan.cli.formats.reader import SAMPLE_ROWS, TableReader, mark_invalid_numbers
from gpudbscan.cli.messages import SKIP_ADVICE, InputError, format_column_names, print_to_stderr
from gpudbscan.cli.tokens import MISSING_MARKER, is_missing_marker, is_number_like
from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.lists import check_list_lengths, get_list_lengths, is_list_type

NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
SEPARATED_NUMBER = r"^\s*[-+−]?(\d*[.,]\d+|\d{1,3}(,\d{3})+(\.\d*)?|\d{1,3}(\.\d{3})+,\d*)\s*$"
INTEGER = re.compile(r"[+-]?\d+(\.0*)?")
DECIMAL_COMMA_NUMBER = re.compile(r"[-+−]?\d*,\d+([eE][+-]?\d+)?")
THOUSANDS_NUMBER = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")
MIN_INEXACT_INTEGER = 2**53  # float64 holds every integer of smaller magnitude
MAX_SHOWN_CHARACTERS = 40
OBJECT_SLICE_ROWS = 2**14
MAX_HEADER_ROWS = 3  # text in a row this early may be the rest of a header


class ArrowReader(TableReader):
    decimal_mark: str | None = None  # from --decimal, or inferred by an earlier read

    def read_numeric_columns(self, columns: Sequence[int]) -> np.ndarray:
        return self.stack_blocks(self.iterate_numeric_blocks(columns))

    def iterate_numeric_blocks(self, columns: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the result of `read_numeric_columns`, a batch at a time."""
        self.set_decimal_mark(columns)
        widths: list[int | None] = [None] * len(columns)
        row_offset = 0
        for batch in self.iterate_unskipped_batches(columns):
            arrays = [
                self._convert_column(cells, column, row_offset, width)
                for cells, column, width in zip(batch.columns, columns, widths, strict=True)
            ]
            widths = [array.shape[1] for array in arrays]
            row_offset += batch.num_rows
            yield np.concatenate(arrays, axis=1)
        if row_offset == 0:
            self.raise_empty_error()
        if self.unskipped_row_count not in (None, row_offset):
            raise InputError(f"{self.name} is truncated: it declares {self.row_count:,} rows and holds {row_offset:,}")

    def set_decimal_mark(self, columns: Sequence[int]) -> None:
        # One mark holds for the whole file, or a weight of 1.500 beside decimal commas would be read as 1.5.
        self.decimal_mark = self.decimal_mark or self.infer_decimal_mark(columns)

    def find_invalid_numbers(self, columns: Sequence[int], max_latitude: float = np.inf) -> np.ndarray:
        self.set_decimal_mark(columns)
        masks = []
        for batch in self.iterate_unskipped_batches(columns):
            limits = [max_latitude] + [np.inf] * (len(columns) - 1)
            column_masks = map(self._mark_invalid_cells, batch.columns, columns, limits)
            masks.append(np.logical_or.reduce(list(column_masks)))
        return np.concatenate(masks)

    def find_invalid_groups(self, column: int) -> np.ndarray:
        values, is_missing = self._read_groups(column)
        if pa.types.is_floating(values.type):
            is_missing = pc.or_kleene(is_missing, pc.is_inf(values.cast(pa.float64())))
        return is_missing.to_numpy()

    def read_group_ids(self, column: int) -> np.ndarray:
        values = self.read_group_values(column)
        return pc.index_in(values, pc.unique(values)).to_numpy()

    def read_groups_at(self, column: int, rows: np.ndarray) -> np.ndarray:
        return self.read_group_values(column).take(rows).to_numpy()

    def read_group_values(self, column: int) -> pa.ChunkedArray:
        """Return the values of `column` in their own type, so that no two are merged. None may be missing."""
        values, is_missing = self._read_groups(column)
        if (row := pc.index(is_missing, True).as_py()) >= 0:
            text = values[row].as_py() if is_text_type(values.type) else None
            problem = f"missing ({text!r})" if text and text.strip() else "empty"
            self.raise_cell_error(row, column, f"the group is {problem}; {SKIP_ADVICE}")
        if self.delimiter is not None and len(markers := _find_missing_markers(pc.unique(values))):
            print_to_stderr(f"Reading {markers[0].as_py()!r} in {self._format_name(column)} as the name of one group.")
        return values

    def read_sample(self) -> list[list[Any]]:
        return extract_sample(self.read_first_batch())

    def read_first_batch(self) -> pa.RecordBatch:
        batch = next(self.iterate_batches(), None)
        if batch is None:
            self.raise_empty_error()
        return batch

    def find_declared_geometry(self) -> list[GeometryColumn]:
        return find_declared_geometry(self.read_first_batch().schema, {})

    def find_geometry_columns(self) -> list[GeometryColumn]:
        found = self.find_declared_geometry()
        declared_columns = {geometry.column for geometry in found}
        for column, cells in enumerate(self.read_first_batch().slice(0, SAMPLE_ROWS).columns):
            may_be_geometry = column not in declared_columns and not pa.types.is_primitive(cells.type)
            if (
                may_be_geometry
                and not pa.types.is_nested(cells.type)
                and has_geometry_values(_convert_to_sample(cells))
            ):
                found.append(GeometryColumn(column=column, crs=None, is_declared=False))
        return found

    def iterate_decoded_cells(self, column: int) -> Iterator[pa.Array]:
        """Yield every row of `column`, in slices for which Python objects take little memory."""
        for batch in self.iterate_batches([column]):
            for start in range(0, len(batch), OBJECT_SLICE_ROWS):
                yield decode_array(batch.column(0).slice(start, OBJECT_SLICE_ROWS))

    def read_first_values(self, columns: Sequence[int]) -> dict[int, Any]:
        values: dict[int, Any] = {}
        for batch in self.iterate_batches(columns):
            for column, cells in zip(columns, map(decode_array, batch.columns), strict=True):
                is_present = cells.is_valid()
                if is_text_type(cells.type):
                    is_present = pc.invert(pc.match_substring_regex(cells, rf"^\s*{MISSING_MARKER.pattern}?\s*$"))
                if column not in values and (row := pc.index(is_present, True).as_py()) >= 0:
                    values[column] = _convert_to_sample(cells.slice(row, 1))[0]
            if len(values) == len(columns):
                break
        return values

    def _read_groups(self, column: int) -> tuple[pa.ChunkedArray, pa.ChunkedArray]:
        """Return the unskipped values of `column`, and whether each is missing."""
        batches = self.iterate_unskipped_batches([column])
        values = pa.chunked_array([decode_array(batch.column(0)) for batch in batches])
        if pa.types.is_nested(values.type):
            raise InputError(f"column {self._format_name(column)} holds {values.type}, which cannot be a group")
        if not is_text_type(values.type):
            return values, pc.is_null(values, nan_is_null=True)
        trimmed = pc.utf8_trim_whitespace(values)
        is_missing = pc.equal(pc.fill_null(trimmed, ""), "")
        if self.delimiter is None:
            return values, is_missing
        # Among numbers, NA is a missing group. Among names it may be Namibia.
        distinct = pc.unique(trimmed)
        others = distinct[:SAMPLE_ROWS].to_pylist()
        if all(not other or is_missing_marker(other) or is_number_like(other) for other in others):
            is_missing = pc.or_(is_missing, pc.is_in(trimmed, _find_missing_markers(distinct)))
        return trimmed, is_missing  # in delimited text, spaces around a cell are padding

    def infer_decimal_mark(self, columns: Sequence[int]) -> str | None:
        """A comma if some number allows no other reading and none has a point. 1,234 alone is ambiguous."""
        if self.delimiter is None:
            return None
        columns = [column for column in columns if not self.geometry or column != self.geometry.column]
        sample = self.read_sample()
        cells = [cell.strip() for column in columns for cell in sample[column]]
        if any("." in cell and "," not in cell for cell in cells):
            return None
        if not any(DECIMAL_COMMA_NUMBER.fullmatch(cell) and not THOUSANDS_NUMBER.fullmatch(cell) for cell in cells):
            return None
        names = format_column_names([self.column_names[column] for column in columns])
        print_to_stderr(f"Reading the commas in {names} as decimal commas.")
        return ","

    def _convert_column(self, cells: pa.Array, column: int, row_offset: int, width: int | None) -> np.ndarray:
        """One column of a batch as a (row_count, width) array. Only lists and geometry are wider than 1."""
        row_count = len(cells)
        cells = decode_array(cells)
        if self.geometry and column == self.geometry.column:
            from gpudbscan.cli.formats.geometry_points import read_points

            try:
                return read_points(cells, self.geometry)
            except InvalidValueError as error:
                self.raise_cell_error(row_offset + error.row, column, f"{error.problem}; {error.advice}")
        if is_list_type(cells.type):
            lengths = get_list_lengths(cells)
            try:
                check_list_lengths(lengths, width)
            except InvalidValueError as error:
                length = lengths[error.row]
                problem = (
                    f"its list has {length} numbers; {error.advice}"
                    if length > 0
                    else f"the list is empty; {SKIP_ADVICE}"
                )
                self.raise_cell_error(row_offset + error.row, column, problem)
            cells = cells.flatten()
        values = self.convert_to_numbers(cells, column)
        values_per_row = len(values) // row_count
        if not (is_finite := np.isfinite(values)).all():
            index = int(is_finite.argmin())
            row = row_offset + index // values_per_row
            self.raise_cell_error(row, column, self._describe_invalid_cell(cells[index].as_py(), row))
        if (rounded_index := _find_rounded_integer(cells, values)) is not None:
            problem = (
                f"the integer {str(cells[rounded_index].as_py()).strip()} has no exact float64 value; "
                "subtract an offset from the column, or convert it to a coarser unit"
            )
            self.raise_cell_error(row_offset + rounded_index // values_per_row, column, problem)
        return values.reshape(row_count, values_per_row)

    def convert_to_numbers(self, cells: pa.Array, column: int) -> np.ndarray:
        """`cells` are not lists. A cell that is null or not a number becomes NaN."""
        if pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type):
            cells = cells.cast(pa.string())  # through its digits, a decimal is rounded only once
        if is_text_type(cells.type):
            numbers = parse_numbers(cells, self.decimal_mark)
        elif pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_boolean(cells.type):
            numbers = cells.cast(pa.float64(), safe=False) if cells.null_count else cells
        else:
            raise InputError(
                f"column {self._format_name(column)} of {self.name} holds {cells.type}, not numbers; "
                "convert it or leave it out of --columns"
            )
        return numbers.to_numpy(zero_copy_only=False)

    def _mark_invalid_cells(self, cells: pa.Array, column: int, max_latitude: float) -> np.ndarray:
        """A list is invalid if it is null or empty, or has an invalid element. Its first element is the latitude."""
        cells = decode_array(cells)
        if self.geometry and column == self.geometry.column:
            from gpudbscan.cli.formats.geometry_points import mark_invalid_points

            return mark_invalid_points(cells, max_latitude)
        if not is_list_type(cells.type):
            numbers = self.convert_to_numbers(cells, column)
            is_invalid = mark_invalid_numbers(numbers[:, None], max_latitude)
            if is_text_type(cells.type) and is_invalid.any():
                # 1,234.5 is a value in another notation. Skipping it would remove every large coordinate.
                has_separator = pc.fill_null(pc.match_substring_regex(cells, SEPARATED_NUMBER), False)
                is_invalid &= ~(np.isnan(numbers) & has_separator.to_numpy(zero_copy_only=False))
            return is_invalid
        lengths = get_list_lengths(cells).clip(min=0)
        elements = self.convert_to_numbers(cells.flatten(), column)
        is_invalid = lengths == 0
        starts = (np.cumsum(lengths) - lengths)[~is_invalid]
        has_invalid_element = np.logical_or.reduceat(~np.isfinite(elements), starts)
        is_invalid[~is_invalid] = has_invalid_element | mark_invalid_numbers(elements[starts, None], max_latitude)
        return is_invalid

    def _describe_invalid_cell(self, cell: object, row: int) -> str:
        text = "" if cell is None else str(cell).strip()
        shown = repr(text if len(text) <= MAX_SHOWN_CHARACTERS else f"{text[:MAX_SHOWN_CHARACTERS]}...")
        if not text:
            return f"the cell is empty; {SKIP_ADVICE}"
        if self.decimal_mark != "," and "," in text and re.fullmatch(r"[-+\d.,\s]+", text):
            return f"{shown} has a comma. For a decimal comma pass --decimal , and remove any thousands separators"
        if self.decimal_mark == "," and "." in text:
            return f"{shown} has a point, but the decimal mark is a comma; use one mark and no thousands separators"
        advice = SKIP_ADVICE
        if self.delimiter is not None and row < MAX_HEADER_ROWS:
            advice += ". If the data starts further down, pass --skip-rows or --header"
        return f"{shown} is not a finite number; {advice}"

    def _format_name(self, column: int) -> str:
        return format_column_names([self.column_names[column]])


def extract_sample(batch: pa.RecordBatch) -> list[list[Any]]:
    """Each column's first SAMPLE_ROWS values, as Python objects. An encoded value is replaced by its type."""
    return [
        [field.type] * len(cells) if _is_encoded_as_number(field) else _convert_to_sample(cells)
        for field, cells in zip(batch.schema, batch.slice(0, SAMPLE_ROWS).columns, strict=True)
    ]


def _is_encoded_as_number(field: pa.Field) -> bool:
    """Whether it is an extension type that stores something else in a number, as a pandas period does."""
    storage_type = getattr(field.type, "storage_type", field.type)
    return pa.types.is_integer(storage_type) and get_extension(field)[0] not in ("", "arrow.bool8")


def convert_to_arrow(values: np.ndarray) -> pa.Array:
    """A 1-D array as a column, or a 2-D array as a column of lists."""
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(convert_to_arrow(values.ravel()), values.shape[1])
    if values.dtype.kind in "SU":  # from an array, Arrow would cut each string at its first NUL
        return pa.array(values.tolist())
    return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))


def decode_array(cells: pa.Array) -> pa.Array:
    """The same values without the encodings that some of Arrow's functions reject."""
    if pa.types.is_dictionary(cells.type):
        return decode_array(cells.dictionary_decode())
    if isinstance(cells, pa.ExtensionArray):
        return cells.storage.cast(pa.bool_()) if cells.type == pa.bool8() else decode_array(cells.storage)
    return cells.cast(pa.large_string()) if pa.types.is_string_view(cells.type) else cells


def is_text_type(data_type: pa.DataType) -> bool:
    return pa.types.is_string(data_type) or pa.types.is_large_string(data_type)


def _convert_to_sample(cells: pa.Array) -> list[Any]:
    """A value that is or contains a time is replaced by its type: Python cannot hold all, and none is a coordinate."""
    cells = decode_array(cells)
    return [cells.type] * len(cells) if _contains_temporal_type(cells.type) else cells.to_pylist()


def _contains_temporal_type(data_type: pa.DataType) -> bool:
    data_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    child_types = (data_type.field(index).type for index in range(data_type.num_fields))
    return pa.types.is_temporal(data_type) or any(map(_contains_temporal_type, child_types))


def _find_missing_markers(texts: pa.Array) -> pa.Array:
    return texts.filter(pc.match_substring_regex(texts, f"^{MISSING_MARKER.pattern}$"))


def parse_numbers(cells: pa.Array, decimal_mark: str | None) -> pa.Array:
    """Text as float64, with null for a cell that is not a number."""
    if decimal_mark == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    try:
        return cells.cast(pa.float64())
    except pa.ArrowInvalid:
        cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\N{MINUS SIGN}", "-")
        return pc.if_else(pc.match_substring_regex(cells, NUMBER), cells, None).cast(pa.float64())


def _find_rounded_integer(cells: pa.Array, values: np.ndarray) -> int | None:
    """The index of the first integer in `cells` that float64 cannot hold. `values` are the cells as numbers."""
    if pa.types.is_floating(cells.type) or pa.types.is_boolean(cells.type):
        return None
    if values.min().item() > -MIN_INEXACT_INTEGER and values.max().item() < MIN_INEXACT_INTEGER:
        return None
    large_indices = np.flatnonzero(np.abs(values.astype(np.float64)) >= MIN_INEXACT_INTEGER)
    for index, cell in zip(large_indices.tolist(), cells.take(large_indices).to_pylist(), strict=True):
        text = str(cell).strip().replace("\N{MINUS SIGN}", "-").replace(",", ".")
        if INTEGER.fullmatch(text) and Decimal(text) != Decimal(float(text)):
            return index
    return None
