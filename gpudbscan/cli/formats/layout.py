"""Finds the delimiter, the header and the first data line of a text file, from its first lines.

Only lines above the header are skipped, and a row that may be data is never taken for the header. So a wrong choice
ends in an error about a cell or a row, not in lost data.
"""

import re
from collections import Counter
from itertools import zip_longest
from typing import NamedTuple

from gpudbscan.cli.formats.quoting import Dialect, Quoting, normalize_text
from gpudbscan.cli.formats.text_parser import parse_block
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr
from gpudbscan.cli.tokens import is_missing_marker, is_number_like
from gpudbscan.inputs.coordinates import find_coordinate_columns

PADDED_DELIMITER = "spaces"
# A tie goes to the earlier one. The comma is last, since it also occurs as a decimal mark and in prose.
DELIMITERS = ("\t", ";", "|", PADDED_DELIMITER, " ", ",")
SCORED_ROWS = 20  # per delimiter; bounds the time for thousands of columns
DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d)")
LAST_BRACKETED_NUMBER = re.compile(r'[-+]?\d[-+.\deE]*[)\]]+"?')
SRID_PREFIX = re.compile(r"srid=\d+", re.IGNORECASE)
DIGITS = re.compile(r"\d+")
PLACEHOLDER_WORD = re.compile(
    r"lost|unknown|unk|undefined|unavailable|invalid|failed|pending|tbd|void|empty|blank|redacted|#[a-z/0]+[!?]"
    r"|no[ _-]?(data|fix|signal|gps|value)|not[ _-]?(available|known|set|recorded)",
    re.IGNORECASE,
)


class TextOptions(NamedTuple):
    """The flags for text input. None means that the value is inferred."""

    delimiter: str | None
    skip_rows: int | None
    header: bool | None
    decimal: str | None
    quoting: Quoting
    encoding: str


class Layout(NamedTuple):
    dialect: Dialect
    header: list[str] | None
    header_line: int | None  # counted from 1
    first_data_line: int
    column_count: int
    numeric_columns: list[int]


class Row(NamedTuple):
    line: int  # its first, counted from 1; a quoted cell can span lines
    cell_count: int
    cells: list[str]  # if `cell_count` is not the table's, the whole unsplit record


class HeadTable(NamedTuple):
    """The first lines as one dialect splits them."""

    dialect: Dialect
    rows: list[Row]  # those that have some text
    row_lines: list[int]  # of empty rows too
    column_count: int
    numeric_columns: list[int]

    @property
    def full_rows(self) -> list[Row]:
        return [row for row in self.rows if row.cell_count == self.column_count]

    def get_numeric_cells(self, row: Row) -> list[str]:
        """The row's cells in the numeric columns; none if its length is wrong."""
        if row.cell_count != self.column_count:
            return []
        return [row.cells[column].strip() for column in self.numeric_columns]

    def is_data(self, row: Row) -> bool:
        """Whether the numeric columns hold a number, or only placeholders for one, such as NA."""
        cells = self.get_numeric_cells(row)
        values = [cell for cell in cells if cell]
        is_repeated = len(values) > 1 and len(set(values)) == 1
        return bool(values) and (any(map(is_number_like, values)) or all(map(is_missing_marker, values)) or is_repeated)


def find_layout(head: bytes, name: str, options: TextOptions) -> Layout | None:
    """Return the layout, or None if there is no data row. `head` is UTF-8 and starts after `options.skip_rows`."""
    table = _select_table(head, options)
    header = None if options.header is False or not table.rows else _find_header(table, name, options)
    data_rows = [row for row in table.rows if header is None or row.line > header.line]
    if not data_rows:
        return None
    if header is not None and not options.header and _resembles_data(header, data_rows, table):
        raise InputError(
            f"{name}, line {header.line}: {format_column_names(header.cells)} could be column names or data; "
            "pass --header or --no-header"
        )
    if header is not None and header.cell_count != table.column_count:
        raise InputError(
            f"{name}, line {header.line}: the header ({format_column_names([header.cells[0][:80]])}) has "
            f"{header.cell_count} cells, but the rows have {table.column_count} when split at "
            f"{table.dialect.delimiter!r}. If that line is a title, pass --skip-rows {data_rows[0].line - 1}; "
            f"if the delimiter is wrong, pass --delimiter"
            + format_cell_count_hint(table.dialect, header.cells[0], table.column_count)
        )
    if header is not None and header.line > table.rows[0].line:
        print_to_stderr(f"Taking line {header.line} of {name} as the header, and skipping the lines above it.")
    return Layout(
        dialect=table.dialect,
        header=None if header is None else header.cells,
        header_line=None if header is None else header.line,
        first_data_line=next(line for line in table.row_lines if header is None or line > header.line),
        column_count=table.column_count,
        numeric_columns=table.numeric_columns,
    )


def format_cell_count_hint(dialect: Dialect, record: str, column_count: int) -> str:
    """The likely cause of `record` not having `column_count` cells, as a sentence to append."""
    if '\\"' in record and dialect.quoting != "backslash":
        return '. If \\" stands for a quote, pass --quoting backslash'
    if '"' in record and record.count(dialect.delimiter) + 1 == column_count:
        return ". If its quotes are ordinary characters, pass --quoting none"
    if dialect.is_padded:
        return ". A cell that is empty or has a space needs quotes; with --delimiter ' ' every space is a delimiter"
    if dialect.delimiter == " ":
        return f". If the columns are padded with spaces, pass --delimiter {PADDED_DELIMITER}"
    return ". A number with a decimal comma needs quotes, or another delimiter" if dialect.delimiter == "," else ""


def _select_table(head: bytes, options: TextOptions) -> HeadTable:
    if options.delimiter is not None:
        return _split_head(head, options.delimiter, options)
    has_padding = re.search(rb"(?:^|[ \r\n]) | [\r\n]", head) is not None
    candidates = [
        delimiter
        for delimiter in DELIMITERS
        if (has_padding if delimiter == PADDED_DELIMITER else delimiter.encode() in head)
    ]
    tables = [_split_head(head, delimiter, options) for delimiter in candidates]
    tables = [table for table in tables if table.column_count > 1 and not _splits_inside_cells(table)]
    return max(tables, key=_score_table) if tables else _split_head(head, ",", options)


def _splits_inside_cells(table: HeadTable) -> bool:
    """Whether the delimiter is within cells, as in `1.5,2.5,Route 66`, `POINT (1 2)` or `SRID=4326;POINT (1 2)`."""
    cells = [cell for row in table.full_rows[-SCORED_ROWS:] for cell in row.cells]
    if table.dialect.delimiter != " ":
        return table.dialect.delimiter == ";" and any(map(SRID_PREFIX.fullmatch, cells))
    unsplit_count = sum(
        not (is_number_like(cell) and DECIMAL_COMMA.search(cell)) and any(map(is_number_like, parts))
        for cell in cells
        if len(parts := re.split(r"[\t;|,]", cell)) > 1
    )
    unbalanced_count = sum(bool(LAST_BRACKETED_NUMBER.fullmatch(cell)) for cell in cells)
    return 2 * (unsplit_count + unbalanced_count) > len(table.full_rows[-SCORED_ROWS:])


def _score_table(table: HeadTable) -> tuple[bool, bool, bool, int]:
    """A sort key for delimiters: it yields numbers, splits the header alike, splits all rows alike, yields most."""
    data_start = next((index for index, row in enumerate(table.rows) if table.is_data(row)), 1)
    has_cell_count = [row.cell_count == table.column_count for row in table.rows[max(data_start - 1, 0) :]]
    number_count = sum(is_number_like(cell) for row in table.rows[-SCORED_ROWS:] for cell in row.cells)
    return bool(table.numeric_columns), has_cell_count[0], all(has_cell_count), number_count


def _split_head(head: bytes, delimiter: str, options: TextOptions) -> HeadTable:
    is_padded = delimiter == PADDED_DELIMITER
    dialect = Dialect(delimiter=" " if is_padded else delimiter, is_padded=is_padded, quoting=options.quoting)
    text = normalize_text(head, dialect, is_final=True).text
    first_line = (options.skip_rows or 0) + 1
    cell_counts = [row.cell_count for row in _parse_rows(text, dialect, 1, first_line) if _count_filled(row)]
    # Titles are at the top, so the lower half decides. A tie goes to the whole head, and then to the lowest row.
    lower_counts, all_counts = Counter(reversed(cell_counts[len(cell_counts) // 2 :])), Counter(cell_counts)
    column_count = max(lower_counts, key=lambda count: (lower_counts[count], all_counts[count]), default=1)
    rows = _parse_rows(text, dialect, column_count, first_line)
    row_lines = [row.line for row in rows]
    rows = list(filter(_count_filled, rows))
    if dialect.delimiter == " ":
        rows = [_remove_comment_marker(row, dialect, column_count) for row in rows]
    full_rows = [row.cells for row in rows if row.cell_count == column_count]
    lower_rows = full_rows[len(full_rows) // 2 :][-SCORED_ROWS:]
    numeric_columns = [
        column
        for column, cells in enumerate(zip(*lower_rows, strict=True))
        if 2 * sum(map(is_number_like, cells)) >= len(cells)
    ]
    return HeadTable(
        dialect=dialect, rows=rows, row_lines=row_lines, column_count=column_count, numeric_columns=numeric_columns
    )


def _parse_rows(text: bytes, dialect: Dialect, column_count: int, first_line: int) -> list[Row]:
    block = parse_block(text, dialect, column_count=column_count, first_line=first_line)
    columns = [cells.to_pylist() for cells in block.rows.columns]
    rows = [
        Row(line=line, cell_count=column_count, cells=cells)
        for line, *cells in zip(block.row_lines.tolist(), *columns, strict=True)
    ]
    rows += [
        Row(line=int(block.record_lines[record.position]), cell_count=record.cell_count, cells=[record.text])
        for record in block.invalid_records
        if not record.is_blank
    ]
    return sorted(rows, key=lambda row: row.line)


def _remove_comment_marker(row: Row, dialect: Dialect, column_count: int) -> Row:
    """`np.savetxt` writes its header as `# x y`, in which the marker would count as a cell."""
    if row.cell_count != column_count + 1 or not row.cells[0].startswith("# "):
        return row
    rows = _parse_rows(row.cells[0].removeprefix("# ").encode(), dialect, column_count, row.line)
    return rows[0] if rows and not any(map(is_number_like, rows[0].cells)) else row


def _find_header(table: HeadTable, name: str, options: TextOptions) -> Row | None:
    first_row = table.rows[0]
    if not table.numeric_columns or (options.header and options.skip_rows is not None):
        return first_row
    if options.skip_rows is None and (header := _find_complete_header(table)):
        return header
    if table.is_data(first_row) and not options.header:
        _check_numbers_are_not_names(table, name)
        print_to_stderr(f"{name} has no header, so its columns are called column1, column2 and so on.")
        return None

    data_start = next(index for index, row in enumerate(table.rows) if table.is_data(row))
    header = first_row
    if options.skip_rows is None and data_start > 0:
        # A title fills fewer cells than a header. A tie goes to the first, which skips the fewest lines.
        header = max(
            table.rows[:data_start], key=lambda row: (row.cell_count == table.column_count, _count_filled(row))
        )
    if not options.header and header.cell_count == table.column_count and not any(table.get_numeric_cells(header)):
        raise InputError(
            f"{name}, line {header.line} is empty in every numeric column, so it could be a title, column names or "
            f"data; pass --skip-rows {header.line}, --header or --no-header"
        )
    return header


def _find_complete_header(table: HeadTable) -> Row | None:
    """The first row that names every numeric column, provided that the rows above it can be titles."""
    max_filled_count = 0  # among the rows above that hold a number, as a padded title with a year does
    for row, next_row in zip_longest(table.full_rows, table.full_rows[1:]):
        cells = table.get_numeric_cells(row)
        if next_row and _names_coordinates(next_row) and not _names_coordinates(row) and not table.is_data(row):
            continue  # a title that happens to split into as many cells as the header
        if all(map(is_number_like, cells)):
            break
        if table.is_data(row):
            if not any(map(is_number_like, cells)) or is_number_like(row.cells[0]):
                break
            max_filled_count = max(max_filled_count, _count_filled(row))
        # pandas leaves the first name, that of its index, empty.
        elif any(cells) and all(row.cells[column].strip() for column in table.numeric_columns if column > 0):
            return row if _count_filled(row) > max_filled_count else None
    return None


def _names_coordinates(row: Row) -> bool:
    names = [cell.strip().casefold() for cell in row.cells]
    return {"x", "y"} <= set(names) or find_coordinate_columns(names).pair is not None


def _resembles_data(header: Row, data_rows: list[Row], table: HeadTable) -> bool:
    """Whether a row with words in the numeric columns may be a point without a position, as `a,lost,unknown` is."""
    if not (words := [cell for cell in table.get_numeric_cells(header) if cell]):
        return False
    if all(PLACEHOLDER_WORD.fullmatch(word) or is_missing_marker(word) for word in words):
        return True
    # A repeated header, as in concatenated files, is no evidence.
    rows = [row.cells for row in data_rows if row.cell_count == table.column_count and row.cells != header.cells]
    for column, cells in enumerate(zip(*rows, strict=True)):
        name = header.cells[column]
        if column in table.numeric_columns:
            if name.strip() and not is_number_like(name) and name in cells:
                return True
        elif DIGITS.search(name) and {DIGITS.sub("0", cell) for cell in cells} == {DIGITS.sub("0", name)}:
            return True  # a date or an identifier, in the form that all others have
    return False


def _check_numbers_are_not_names(table: HeadTable, name: str) -> None:
    """Raise if a first row that holds numbers may be a header, as `name,x,400` may."""
    first_row = table.rows[0]
    cells = [cell for cell in table.get_numeric_cells(first_row) if cell and not is_missing_marker(cell)]
    if not all(map(is_number_like, cells)) or _are_numbered_names(cells, table):
        raise InputError(
            f"{name}, line {first_row.line}: {format_column_names(cells)} could be column names or data; "
            "pass --header or --no-header"
        )


def _are_numbered_names(cells: list[str], table: HeadTable) -> bool:
    """0, 1, 2, ... is how pandas names columns, and consecutive years above fractions are names too."""
    if len(cells) < 2 or not all(cell.isdecimal() for cell in cells):
        return False
    is_consecutive = [int(cell) for cell in cells] == list(range(int(cells[0]), int(cells[0]) + len(cells)))
    has_fractions = any(re.search(r"\d[.,]\d", cell) for row in table.full_rows for cell in row.cells)
    return is_consecutive and (cells[0] == "0" or has_fractions)


def _count_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)
