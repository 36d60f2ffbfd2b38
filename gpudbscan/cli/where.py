"""`--where`: one SQL expression, which DuckDB evaluates for each row.

The expression sees only its own row: DuckDB has no access to files, the network or extensions, and a subquery, an
aggregate or a window function is an error. So the result does not depend on how the rows are split into batches.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.columns import find_column
from gpudbscan.cli.formats.cells import ArrowReader, decode_array, is_text_type
from gpudbscan.cli.formats.reader import SkipReason, TableReader
from gpudbscan.cli.formats.text_types import TextType, infer_text_types
from gpudbscan.cli.messages import InputError, format_column_names, format_printable_line, print_to_stderr

CONNECTION_OPTIONS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,  # a batch is one task
}
UNSUPPORTED_NODE_CLASSES = {
    "SUBQUERY": "a subquery",
    "WINDOW": "a window function",
    "STAR": "* or COLUMNS",
    "POSITIONAL_REFERENCE": "a # reference",
}
ORDERING_NODE_TYPES = ("COMPARE_LESSTHAN", "COMPARE_GREATERTHAN", "COMPARE_BETWEEN", "COMPARE_NOT_BETWEEN")
OPERAND_KEYS = ("left", "right", "input", "lower", "upper")
INTEGER_TEXT = re.compile(r"[-+]?[0-9]+")
IS_FALSE = SkipReason(text="--where is false", is_unexpected=False)
IS_NULL = SkipReason(text="--where is null, as for an empty cell or NaN", is_unexpected=True)


class WhereRule:
    """A `SkipRule`. It holds no connection, so that it can be sent to a Dask worker."""

    def __init__(self, text: str, reader: TableReader) -> None:
        self._text = text
        self._text_types: list[TextType] = []
        with self._connect() as connection:
            duckdb.SQLExpression(text)  # raises unless `text` is exactly one expression
            ((syntax_tree,),) = connection.execute("SELECT json_serialize_sql(?)", [f"SELECT {text}"]).fetchall()
        try:
            root = json.loads(syntax_tree)
            references, self._comparisons = list(_iterate_column_names(root)), list(_iterate_comparisons(root))
        except RecursionError:
            raise InputError("--where nests too many operators; simplify it") from None
        columns: dict[str, int] = {}  # DuckDB ignores letter case in names
        ordered_names: dict[int, str] = {}
        for name, is_in_ordering in references:
            column = _find_referenced_column(reader, name, text)
            if is_in_ordering:
                ordered_names[column] = name
            if columns.setdefault(name.lower(), column) != column:
                raise InputError(
                    f'--where uses two columns whose names differ only in letter case; write "{column + 1}" for {name}'
                )
        if not columns:
            raise InputError(f"--where {text!r} uses no column; single quotes enclose text, and double quotes a name")
        self._columns = sorted(set(columns.values()))
        self._batch_positions = {name: self._columns.index(column) for name, column in columns.items()}
        if isinstance(reader, ArrowReader) and reader.delimiter is not None:
            self._text_types = infer_text_types(reader, self._columns)
            descriptions = [
                f"{format_column_names([reader.column_names[column]])} as {text_type.description}"
                for column, text_type in zip(self._columns, self._text_types, strict=True)
            ]
            print_to_stderr(f"For --where, reading {'; '.join(descriptions)}.")
            for column, text_type in zip(self._columns, self._text_types, strict=True):
                if (name := ordered_names.get(column, "")) and not text_type.is_ordered:
                    raise InputError(
                        f"--where would compare {name} in alphabetical order, since it is text. Convert it, as in "
                        f"""TRY_CAST("{name}" AS DOUBLE) or strptime("{name}", '%d/%m/%Y')"""
                    )

    def __call__(self, reader: TableReader) -> dict[SkipReason, np.ndarray]:
        with self._connect() as connection:
            results = [self._evaluate_batch(connection, batch) for batch in reader.iterate_batches(self._columns)]
        is_selected = pa.chunked_array([chunk for result in results for chunk in result.chunks], pa.bool_())
        return {
            IS_FALSE: ~pc.fill_null(is_selected, True).to_numpy(),
            IS_NULL: is_selected.is_null().to_numpy(),
        }

    def _evaluate_batch(self, connection: duckdb.DuckDBPyConnection, batch: pa.RecordBatch) -> pa.ChunkedArray:
        arrays = batch.columns
        if self._text_types:
            arrays = [text_type.convert(cells) for text_type, cells in zip(self._text_types, arrays, strict=True)]
        table = pa.table({name: _normalize_values(arrays[index]) for name, index in self._batch_positions.items()})
        for operands in self._comparisons:
            _check_operand_types(operands, table.schema)
        rows, expression = connection.from_arrow(table), duckdb.SQLExpression(self._text)
        rows.filter(expression)  # unlike `select`, this rejects an aggregate and UNNEST
        result = rows.select(expression)
        if (result_type := str(result.types[0])) != "BOOLEAN":
            raise InputError(f"--where {self._text!r} has type {result_type}; write a condition, such as 'z > 0'")
        return result.to_arrow_table().column(0)

    @contextmanager
    def _connect(self) -> Iterator[duckdb.DuckDBPyConnection]:
        try:
            with duckdb.connect(config=CONNECTION_OPTIONS) as connection:
                connection.execute("SET TimeZone = 'UTC'").fetchall()  # so that every machine selects the same rows
                yield connection
        except duckdb.Error as error:
            cause = str(error).partition("\n")[0].partition(" Error: ")[2] or str(error)
            has_operator = isinstance(error, duckdb.ParserException | duckdb.BinderException) and any(
                operator in self._text for operator in "&|~"
            )
            hint = " (the logical operators are AND, OR and NOT)" if has_operator else ""
            if not hint and isinstance(error, duckdb.ParserException):
                hint = " (a name that has spaces or is an SQL keyword needs double quotes)"
            cause = format_printable_line(cause)
            raise InputError(f"--where {self._text!r} is not a valid SQL condition: {cause}{hint}") from error


def _iterate_column_names(node: Any, is_in_ordering: bool = False) -> Iterator[tuple[str, bool]]:
    """Yield each column name in DuckDB's syntax tree, and whether it is an operand of <, >, <=, >= or BETWEEN.

    In `position.x`, x is a field of the column `position`.
    """
    if isinstance(node, dict):
        if construct := UNSUPPORTED_NODE_CLASSES.get(node.get("class", "")):
            raise InputError(f"--where is a condition on the named columns of one row, and cannot contain {construct}")
        if node.get("class") == "COLUMN_REF":
            yield node["column_names"][0], is_in_ordering
        is_in_ordering = str(node.get("type")).startswith(ORDERING_NODE_TYPES)
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _iterate_column_names(child, is_in_ordering)


def _iterate_comparisons(node: Any) -> Iterator[list[dict[str, Any]]]:
    """Yield the operands of each comparison, BETWEEN and IN in DuckDB's syntax tree."""
    if isinstance(node, dict):
        if str(node.get("type")).startswith("COMPARE_"):
            yield [node[key] for key in OPERAND_KEYS if key in node] + node.get("children", [])
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _iterate_comparisons(child)


def _check_operand_types(operands: list[dict[str, Any]], schema: pa.Schema) -> None:
    """Raise InputError where DuckDB would round text to a number's type, so that '2.4' equals 2."""
    constants = [operand["literal"] for operand in operands if operand["class"] == "CONSTANT"]
    texts = [constant["text"] for constant in constants if constant["kind"] == "STRING"]
    has_number = any(constant["kind"] in ("INTEGER", "NUMERIC") for constant in constants)
    references = [operand["column_names"] for operand in operands if operand["class"] == "COLUMN_REF"]
    fields = {path[0]: schema.field(path[0].lower()).type for path in references if len(path) == 1}
    exact_names = [name for name, kind in fields.items() if pa.types.is_integer(kind) or pa.types.is_decimal(kind)]
    for name, data_type in fields.items():
        if is_text_type(data_type) and (has_number or exact_names):
            raise InputError(
                f"--where compares {name}, which is text, with a number. Put the number in single quotes, or convert "
                f'the text, as in TRY_CAST("{name}" AS DOUBLE)'
            )
    for text in texts if exact_names else ():
        if not INTEGER_TEXT.fullmatch(text):
            raise InputError(
                f"--where compares {exact_names[0]}, which holds numbers, with the text {text!r}; write a number "
                "without quotes"
            )


def _find_referenced_column(reader: TableReader, name: str, text: str) -> int:
    try:
        return find_column(reader, name)
    except InputError as error:
        hint = f". For text, use single quotes: '{name}'" if f'"{name}"' in text else ""
        raise InputError(f"--where: {error}{hint}") from None


def _normalize_values(values: pa.Array) -> pa.Array:
    """Avoid three surprises in DuckDB.

    NaN is greater than every number, the sum of two uint8 columns overflows at 256, and a comparison with a column
    that has no time zone ignores the other side's offset.
    """
    values = decode_array(values)
    if pa.types.is_timestamp(values.type) and values.type.tz is None:
        return values.cast(pa.timestamp(values.type.unit, "UTC"))
    if pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), pa.scalar(None, values.type), values)
    return values.cast(pa.int64()) if pa.types.is_integer(values.type) and values.type.bit_width < 64 else values
