"""Infers the types of text columns for `--where`, from every row. The output keeps each cell's text.

A column has the first type that holds all its cells, apart from empty ones and markers such as NA.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.formats.cells import ArrowReader
from gpudbscan.cli.tokens import MISSING_MARKER, is_missing_marker, is_number_like

LEADING_ZERO = r"^0[0-9]+$"  # a code, such as a postal code: as numbers, 07 and 7 would be equal
LONG_INTEGER = r"^-?[0-9]{17,}$"  # an identifier that float64 may round
DATE_LIKE = re.compile(r"\s*\d{1,4}([-/.])\w{1,3}\1\d{1,4}\b")


class TextType(NamedTuple):
    description: str
    convert: Callable[[pa.Array], pa.Array]  # raises ArrowInvalid if a cell does not have this type
    is_ordered: bool = True  # False for numbers or dates that stay text, in which 10 precedes 9


def infer_text_types(reader: ArrowReader, columns: Sequence[int]) -> list[TextType]:
    candidates = [_list_types(reader.decimal_mark or reader.infer_decimal_mark([column])) for column in columns]
    has_value = [False] * len(columns)
    for batch in reader.iterate_batches(columns):
        for index, cells in enumerate(batch.columns):
            has_value[index] = has_value[index] or _trim_cells(cells).null_count < len(cells)
            candidates[index] = [text_type for text_type in candidates[index] if _accepts_cells(text_type, cells)]
    return [
        types[0] if types and is_present else _make_text_type(reader, column)
        for column, types, is_present in zip(columns, candidates, has_value, strict=True)
    ]


def _list_types(decimal_mark: str | None) -> list[TextType]:
    def make_type(description: str, data_type: pa.DataType) -> TextType:
        return TextType(description=description, convert=partial(_cast_cells, data_type, decimal_mark))

    return [
        make_type("integers", pa.int64()),
        make_type("integers", pa.decimal128(38, 0)),
        make_type("numbers", pa.float64()),
        make_type("booleans", pa.bool_()),
        make_type("timestamps", pa.timestamp("us")),
        make_type("timestamps", pa.timestamp("ns")),
        make_type("timestamps in UTC", pa.timestamp("us", "UTC")),
    ]


def _accepts_cells(text_type: TextType, cells: pa.Array) -> bool:
    with suppress(pa.ArrowInvalid):
        text_type.convert(cells[:1])  # a cast that fails takes time for every cell, and most fail at the first
        text_type.convert(cells)
        return True
    return False


def _cast_cells(data_type: pa.DataType, decimal_mark: str | None, cells: pa.Array) -> pa.Array:
    cells = _trim_cells(cells)
    if pa.types.is_temporal(data_type) or pa.types.is_boolean(data_type):
        return cells.cast(data_type)
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    if decimal_mark == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    # Arrow also reads 0x1F as an integer, and 1.5e3 as a decimal.
    rejected = f"{LEADING_ZERO}|{LONG_INTEGER}" if pa.types.is_floating(data_type) else f"{LEADING_ZERO}|[^-0-9]"
    if pc.match_substring_regex(cells, rejected).true_count:
        raise pa.ArrowInvalid(f"a cell is not {data_type}")
    return cells.cast(data_type)


def _trim_cells(cells: pa.Array, missing_pattern: str = f"^{MISSING_MARKER.pattern}?$") -> pa.Array:
    """`cells` without surrounding spaces, and null where they match `missing_pattern`."""
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.match_substring_regex(cells, missing_pattern), pa.scalar(None, cells.type), cells)


def _make_text_type(reader: ArrowReader, column: int) -> TextType:
    """Among names, NA is a name. If the column starts with a number, the description says why it is text."""
    description = "text"
    first_value = next((cell for cell in reader.read_sample()[column] if not is_missing_marker(cell or "NA")), "")
    if is_number_like(first_value):
        description += (
            ", since not every cell is a number without leading zeros; "
            f'TRY_CAST("{reader.column_names[column]}" AS DOUBLE) converts it'
        )
    is_ordered = not (is_number_like(first_value) or DATE_LIKE.match(first_value))
    return TextType(description=description, convert=partial(_trim_cells, missing_pattern="^$"), is_ordered=is_ordered)
