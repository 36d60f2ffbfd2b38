"""Splits delimited text into cells with Arrow's CSV parser, the only one in use.

Every record of a block is returned, as a row or as an invalid record, and its line number follows from that result.
A blank line is no row. An *empty row* is one: it has the table's delimiters or quotes, and no text in any cell.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpudbscan.cli.formats.quoting import QUOTE, SPACE, Dialect


class InvalidRecord(NamedTuple):
    """A record whose number of cells differs from the table's."""

    position: int  # among all records of its block
    cell_count: int
    text: str
    is_blank: bool


@dataclass(frozen=True, kw_only=True)
class ParsedBlock:
    text: bytes
    dialect: Dialect
    first_line: int  # counted from 1
    records: pa.RecordBatch  # those with the expected number of cells, blank lines included; every cell is text
    invalid_records: list[InvalidRecord]

    @property
    def record_count(self) -> int:
        return self.records.num_rows + len(self.invalid_records)

    @cached_property
    def rows(self) -> pa.RecordBatch:
        """The valid records that are not blank lines."""
        return self.records if self._row_mask is None else self.records.filter(self._row_mask)

    @cached_property
    def record_lines(self) -> np.ndarray:
        """The first line of each record, valid or not."""
        line_counts = np.ones(self.record_count, np.int64)
        for cells in self.records.columns:
            line_counts[self._valid_mask] += pc.count_substring_regex(cells, r"\r\n|\r|\n").to_numpy()
        for record in self.invalid_records:
            line_counts[record.position] += count_line_ends(record.text.encode())
        return self.first_line + np.cumsum(line_counts) - line_counts

    @cached_property
    def row_lines(self) -> np.ndarray:
        """The first line of each of `rows`."""
        lines = self.record_lines[self._valid_mask]
        return lines if self._row_mask is None else lines[self._row_mask]

    def get_row_line(self, row: int) -> int:
        return int(self.row_lines[row])

    @cached_property
    def _valid_mask(self) -> np.ndarray:
        mask = np.ones(self.record_count, bool)
        mask[[record.position for record in self.invalid_records]] = False
        return mask

    @cached_property
    def _row_mask(self) -> np.ndarray | None:
        """Which of `records` are not blank lines, or None if all are."""
        mask = ~mark_empty_rows(self.records)
        if mask.all():
            return None
        if may_have_empty_row(self.text, self.dialect):  # Arrow gives a blank line the same cells
            lines, markers = self.text.splitlines(), {QUOTE, ord(self.dialect.delimiter)} - {SPACE}
            line_indices = self.record_lines[self._valid_mask][~mask] - self.first_line
            mask[~mask] = [not markers.isdisjoint(lines[index]) for index in line_indices]
        return mask


def mark_empty_rows(records: pa.RecordBatch) -> np.ndarray:
    """Return, for each of `records`, whether every cell is empty or only spaces."""
    is_empty = pa.scalar(True)
    for cells in records.columns:
        is_empty = pc.and_(is_empty, pc.or_(pc.equal(pc.binary_length(cells), 0), pc.utf8_is_space(cells)))
        if not is_empty.true_count:
            break
    return is_empty.to_numpy(zero_copy_only=False)


def may_have_empty_row(text: bytes, dialect: Dialect) -> bool:
    """Whether a line has a delimiter or a quote, and no other visible ASCII character. It is faster than parsing."""
    marker, invisible = f'[{dialect.delimiter_pattern}"]', r"[^!-~\r\n]"
    pattern = rf"(?:\A|[\r\n]){invisible}*{marker}(?:{marker}|{invisible})*(?:[\r\n]|\z)"
    return bool(pc.match_substring_regex(pa.scalar(text, pa.large_binary()), pattern).as_py())


def parse_block(text: bytes, dialect: Dialect, *, column_count: int, first_line: int) -> ParsedBlock:
    """Parse the output of `normalize_text`."""
    invalid_records = []
    blank_cells = {""} if dialect.quoting == "none" else {"", '""'}

    def collect_invalid_record(row: pyarrow.csv.InvalidRow) -> str:
        is_blank = all(cell.strip() in blank_cells for cell in row.text.split(dialect.delimiter))
        position = row.number - 2  # Arrow counts from 1, and counts the extra line
        invalid_records.append(
            InvalidRecord(position=position, cell_count=row.actual_columns, text=row.text, is_blank=is_blank)
        )
        return "skip"

    # An extra empty line keeps Arrow from rejecting an empty block, and from taking a cell's U+FEFF for a BOM.
    extended_text = b"\n" + text
    names = [str(index) for index in range(column_count)]
    table = pyarrow.csv.read_csv(
        pa.py_buffer(extended_text),
        # With threads, Arrow does not number invalid rows.
        pyarrow.csv.ReadOptions(column_names=names, block_size=len(extended_text) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=False if dialect.quoting == "none" else '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=collect_invalid_record,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    (records,) = table.combine_chunks().to_batches()
    return ParsedBlock(
        text=text, dialect=dialect, first_line=first_line, records=records.slice(1), invalid_records=invalid_records
    )


def count_line_ends(text: bytes) -> int:
    """The number of LF, CR and CRLF line ends."""
    line_feed_count = text.count(b"\n")
    return line_feed_count + text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else line_feed_count
