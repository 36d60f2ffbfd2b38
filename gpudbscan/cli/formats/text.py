"""Reads CSV and TSV in blocks. Every cell is read as text, so that it is written back unchanged.

Each record below the header becomes a row, is blank, or raises an error that names its line. A row whose cells are
all empty is a skipped row: spreadsheets write it as padding, and pandas for a row of missing values.
"""

import gzip
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NoReturn, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.formats.cells import ArrowReader, parse_numbers
from gpudbscan.cli.formats.layout import TextOptions, find_layout, format_cell_count_hint
from gpudbscan.cli.formats.quoting import find_line_start, normalize_text
from gpudbscan.cli.formats.reader import SAMPLE_ROWS, make_column_name, translate_read_errors
from gpudbscan.cli.formats.text_parser import (
    ParsedBlock,
    count_line_ends,
    mark_empty_rows,
    may_have_empty_row,
    parse_block,
)
from gpudbscan.cli.formats.text_writer import prepare_writer
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr
from gpudbscan.cli.tokens import MISSING_MARKER

__all__ = ["open_reader", "prepare_writer"]

BLOCK_CHARACTERS = 2**22
MAX_CACHE_BYTES = 2**27  # a larger table is parsed again for each read
MAX_QUOTED_CELL_BYTES = 2**25  # past this, a quote counts as unclosed, so that it cannot pull the file into memory
MAX_HEAD_LINES = 50 * SAMPLE_ROWS  # the head grows up to this to end outside a quoted cell
MAX_MATCHED_NUMERIC_COLUMNS = 4  # bounds the size of the pattern for merged rows
SUMMARY_LABEL = re.compile(r"\s*((grand )?totals?|sum|average|mean):?\s*", re.IGNORECASE)
SUMMARY_TOLERANCE = 1e-3  # relative; a spreadsheet exports a sum or mean rounded


def open_reader(path: Path, name: str, args: Namespace) -> "TextReader":
    options = TextOptions(**{flag: getattr(args, flag) for flag in TextOptions._fields})
    return TextReader(path, name, options, is_gzipped=name.lower().endswith(".gz"))


class TextReader(ArrowReader):
    def __init__(self, path: Path, name: str, options: TextOptions, *, is_gzipped: bool) -> None:
        super().__init__(path, name)
        self.decimal_mark = options.decimal
        self._is_gzipped = is_gzipped
        self._encoding = options.encoding
        self._first_batch: pa.RecordBatch | None = None
        self._cached_batches: list[pa.RecordBatch] = []
        self._last_row: pa.RecordBatch | None = None  # that is not empty
        self._last_row_index = 0
        self._is_last_row_checked = False
        with self._open_text(newline="") as file:
            head = _read_head(islice(file, options.skip_rows or 0, None))
            if "\0" in head.partition("\n")[0]:
                self._raise_encoding_error()
            layout = find_layout(head.encode(), name, options)
        if layout is None:
            self.raise_empty_error()
        self._layout = layout
        self.delimiter = layout.dialect.delimiter
        header = layout.header or [""] * layout.column_count
        self.column_names = [make_column_name(cell, index) for index, cell in enumerate(header)]
        if not header[0].strip() and any(header):  # as pandas and R write their row labels
            self.index_columns = [0]
        self._field_names = layout.header or self.column_names
        if layout.header_line is not None and re.search(r"[\r\n]", "".join(header)):
            self._check_merged_rows([pa.array([cell]) for cell in header], lambda _: layout.header_line)

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        self.check_unchanged()
        for batch in self._cached_batches or self._parse_batches():
            yield batch if columns is None else batch.select(list(columns))

    def read_first_batch(self) -> pa.RecordBatch:
        if self._first_batch is None:
            batches = (block.rows for block in self._iterate_parsed_blocks() if block.rows.num_rows)
            self._first_batch = next(batches).rename_columns(self._field_names)
        return self._first_batch

    def skip_flagged_rows(self) -> None:
        # Parsing a small file fills the cache for the next read. A large one is searched first, which is faster.
        is_small = not self._is_gzipped and 2 * self.path.stat().st_size <= self._get_max_cache_bytes()
        if is_small or any(may_have_empty_row(text, self._layout.dialect) for text in self._iterate_text_blocks()):
            mask = np.concatenate([mark_empty_rows(batch) for batch in self.iterate_batches()])
            self.skip_rows(mask, "every cell is empty")

    def read_numeric_columns(self, columns: Sequence[int]) -> np.ndarray:
        values = super().read_numeric_columns(columns)
        if not self._is_last_row_checked:
            self._is_last_row_checked = True
            self._check_summary_row(columns, values)
        return values

    def read_exact_numbers(self, column: int) -> np.ndarray | None:
        numbers = self._parse_column(column)
        cells = pa.chunked_array([batch.column(0) for batch in self.iterate_batches([column])])
        is_empty = pc.equal(pc.utf8_trim_whitespace(cells), "").to_numpy()
        return np.ma.masked_array(numbers, is_empty) if (np.isfinite(numbers) | is_empty).all() else None

    def _parse_column(self, column: int) -> np.ndarray:
        """Every row's number, with NaN for a cell that is none."""
        batches = self.iterate_batches([column])
        return pa.chunked_array([parse_numbers(batch.column(0), self.decimal_mark) for batch in batches]).to_numpy()

    def format_row_location(self, row: int) -> str:
        row_offset = 0
        for block in self._iterate_parsed_blocks():
            if row < row_offset + block.rows.num_rows:
                return f"row {row + 1} (line {block.get_row_line(row - row_offset)})"
            row_offset += block.rows.num_rows
        return super().format_row_location(row)

    def _get_max_cache_bytes(self) -> float:
        return min(MAX_CACHE_BYTES, self.max_in_memory_bytes)

    def _parse_batches(self) -> Iterator[pa.RecordBatch]:
        """Parse the whole file. If it is small, cache the result for the reads of groups, weights and output rows."""
        free_cache_bytes = self._get_max_cache_bytes()
        batches: list[pa.RecordBatch] = []
        row_offset = 0
        for block in _prefetch(self._iterate_parsed_blocks()):
            if block.rows.num_rows:
                batch = block.rows.rename_columns(self._field_names)
                free_cache_bytes -= batch.get_total_buffer_size()
                batches = [*batches, batch] if free_cache_bytes >= 0 else []
                if (filled_rows := np.flatnonzero(~mark_empty_rows(batch))).size:
                    self._last_row, self._last_row_index = batch.slice(filled_rows[-1], 1), row_offset + filled_rows[-1]
                row_offset += batch.num_rows
                yield batch
        self._cached_batches = batches

    def _iterate_parsed_blocks(self) -> Iterator[ParsedBlock]:
        layout = self._layout
        line = layout.first_data_line
        row_offset = 0
        remainder = b""
        for new_text in chain(self._iterate_text_blocks(), [b""]):
            if not (text := remainder + new_text):
                return
            is_final = not new_text or len(remainder) > MAX_QUOTED_CELL_BYTES
            normalized = normalize_text(text, layout.dialect, is_final=is_final)
            if normalized.unclosed_quote_offset is not None:
                self._raise_unclosed_quote_error(line + count_line_ends(text[: normalized.unclosed_quote_offset]))
            block = parse_block(normalized.text, layout.dialect, column_count=layout.column_count, first_line=line)
            self._check_cell_counts(block, row_offset)
            line_count = block.record_count
            if b'"' in text and any(map(_has_line_end, block.records.columns)):
                line_count = count_line_ends(normalized.text)
                self._check_merged_rows(block.rows.columns, block.get_row_line)
            yield block
            line += line_count
            row_offset += block.rows.num_rows
            remainder = normalized.remainder

    def _iterate_text_blocks(self) -> Iterator[bytes]:
        """Yield the text from the first data line on, in UTF-8. Each block ends with a line end."""
        with self._open_text(newline="") as file:
            skipped_character_count = sum(map(len, islice(file, self._layout.first_data_line - 1)))
        partial_line = b""
        with self._open_text(newline="\n") as file:  # reads the same characters, several times faster
            for start in range(0, skipped_character_count, BLOCK_CHARACTERS):
                file.read(min(BLOCK_CHARACTERS, skipped_character_count - start))
            while characters := file.read(BLOCK_CHARACTERS):
                text = partial_line + characters.encode()
                end = find_line_start(text, 0, len(text) - text.endswith(b"\r"))  # a last CR may be half of a CRLF
                partial_line = text[end:]
                if end:
                    yield text[:end]
        if partial_line:
            yield partial_line + b"\n"

    @contextmanager
    def _open_text(self, newline: str) -> Iterator[TextIO]:
        encoding = "utf-8-sig" if self._encoding == "utf-8" else self._encoding
        open_file: Any = gzip.open if self._is_gzipped else open
        with (
            translate_read_errors(self.name, "CSV"),
            open_file(self.path, "rt", encoding=encoding, newline=newline) as file,
        ):
            try:
                yield file
            except UnicodeError:
                self._raise_encoding_error()

    def _check_cell_counts(self, block: ParsedBlock, row_offset: int) -> None:
        record = next((record for record in block.invalid_records if not record.is_blank), None)
        if record is None:
            return
        line = block.record_lines[record.position]
        row = row_offset + np.count_nonzero(block.row_lines < line)
        raise InputError(
            f"{self.name}, row {row + 1} (line {line}): expected {self._layout.column_count} cells separated by "
            f"{self.delimiter!r}, but found {record.cell_count} in {record.text[:60]!r}; correct or remove that line"
            + format_cell_count_hint(self._layout.dialect, record.text, self._layout.column_count)
        )

    def _check_merged_rows(self, columns: Sequence[pa.Array], get_line: Callable[[int], int | None]) -> None:
        """Two stray quotes, such as ditto marks, are valid RFC 4180 and merge the rows between them into one cell."""
        if self._layout.dialect.quoting != "auto" or len(columns) == 1:
            return
        for column, cells in enumerate(columns):
            if not _has_line_end(cells):
                continue
            is_merged = pc.match_substring_regex(cells, self._make_row_boundary_pattern(column))
            if (row := pc.index(is_merged, True).as_py()) >= 0:
                raise InputError(
                    f"{self.name}, line {get_line(row)}: a quote in column "
                    f"{format_column_names([self.column_names[column]])} encloses lines that look like rows. Pass "
                    "--quoting none if quotes are ordinary characters, or --quoting double if those lines are one cell"
                )

    def _make_row_boundary_pattern(self, column: int) -> str:
        """An RE2 pattern for the text between two rows' cells in `column`: one row's end and the next one's start."""
        dialect = self._layout.dialect
        delimiter = " +" if dialect.is_padded else dialect.delimiter_pattern
        numeric_columns = [index for index in self._layout.numeric_columns if index != column]
        # Prose has line ends next to commas and spaces, so an empty cell counts as evidence only beside others.
        repetition = "*" if len(numeric_columns) > 1 and dialect.delimiter != " " else "+"
        number = rf"(?:[^A-Za-z{dialect.delimiter_pattern}\r\n]{repetition}(?:[eE][-+]?\d+)?|{MISSING_MARKER.pattern})"
        cells = [rf"[^{dialect.delimiter_pattern}\r\n]*"] * self._layout.column_count
        for index in numeric_columns[:MAX_MATCHED_NUMERIC_COLUMNS]:
            cells[index] = number
        row_end = "".join(delimiter + cell for cell in cells[column + 1 :])
        row_start = "".join(cell + delimiter for cell in cells[:column])
        return rf"{row_end} *[\r\n]\s*{row_start}"

    def _check_summary_row(self, columns: Sequence[int], values: np.ndarray) -> None:
        """Reject a last row that is labeled as a sum or mean and equals one. A label alone may be a point's name."""
        last_cells = [] if self._last_row is None else [cells[0].as_py() for cells in self._last_row.columns]
        label = next(filter(SUMMARY_LABEL.fullmatch, last_cells), None)
        if label is None or (self.skipped_mask is not None and self.skipped_mask[self._last_row_index]):
            return
        if self.skipped_mask is not None:  # a total includes the skipped rows
            values = np.column_stack([self._parse_column(column) for column in columns])[: self._last_row_index + 1]
        if len(values) < 3:
            return
        sums = np.nansum(values[:-1], axis=0, dtype=np.float64)
        counts = np.count_nonzero(~np.isnan(values[:-1]), axis=0).clip(min=1)
        for name, summary in (("sum", sums), ("mean", sums / counts)):
            if np.allclose(values[-1], summary, rtol=SUMMARY_TOLERANCE, atol=0):
                raise InputError(
                    f"{self.name}, {self.format_row_location(len(values) - 1)} is labeled {label!r} and holds the "
                    f"{name} of the other rows, so it is not a point; remove that line"
                )
        print_to_stderr(f"Warning: the last row of {self.name} is labeled {label!r}, and is clustered as a point.")

    def _raise_unclosed_quote_error(self, line: int) -> NoReturn:
        raise InputError(
            f"{self.name}, line {line}: a quote is not closed at the end of a cell. Close it and double any quote "
            "inside the cell, or pass --quoting none if quotes are ordinary characters"
        )

    def _raise_encoding_error(self) -> NoReturn:
        raise InputError(
            f"{self.name} is not {self._encoding} text. Pass its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None


def _read_head(file: Iterator[str]) -> str:
    """The lines up to the SAMPLE_ROWS-th that is not blank, and further while a quote is open."""
    lines = []
    filled_count = quote_count = 0
    for line in file:
        lines.append(line)
        filled_count += bool(line.strip())
        quote_count += line.count('"')
        if filled_count >= (MAX_HEAD_LINES if quote_count % 2 else SAMPLE_ROWS):
            break
    return "".join(lines)


def _has_line_end(cells: pa.Array) -> bool:
    content = cells.buffers()[2].to_pybytes()  # one search of all the bytes is much faster than one for each cell
    return b"\n" in content or b"\r" in content


def _prefetch[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, computing each next one in a thread while the caller works. Arrow releases the GIL."""
    with ThreadPoolExecutor(max_workers=1) as executor:
        item = next(items, None)
        while item is not None:
            future = executor.submit(next, items, None)
            yield item
            item = future.result()
