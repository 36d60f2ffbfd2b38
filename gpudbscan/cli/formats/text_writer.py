"""Writes CSV and TSV as UTF-8, and quotes only the cells that need it. Arrow's own writer quotes all text or none."""

import gzip
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.formats.cells import ArrowReader
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.formats.text_values import UnsupportedValueError, check_field, format_values, join_text
from gpudbscan.cli.messages import InputError, format_column_names

GZIP_LEVEL = 3  # level 9 takes many times as long on digits, for a file a tenth smaller


def prepare_writer(reader: TableReader, output: str) -> Writer:
    reader.check_convertible(output, keeps_metadata=False)
    if isinstance(reader, ArrowReader) and reader.delimiter is None:
        _check_text_forms(reader)
    suffix = Path(output.lower().removesuffix(".gz")).suffix
    # A semicolon file may hold decimal commas, and goes back to a spreadsheet that expects semicolons.
    delimiters = {".tsv": "\t", ".csv": ";" if reader.delimiter == ";" else ","}
    delimiter = delimiters.get(suffix) or reader.delimiter or ","

    def write_labeled_rows(labeling: Labeling, file: BinaryIO) -> None:
        stream: Any
        with gzip.open(file, "wb", GZIP_LEVEL) if output.lower().endswith(".gz") else nullcontext(file) as stream:
            write_text(labeling.iterate_batches(), stream, delimiter)

    return write_labeled_rows


def write_text(batches: Iterable[pa.RecordBatch], file: BinaryIO, delimiter: str) -> None:
    for index, batch in enumerate(batches):
        if index == 0:
            file.write(_format_lines([pa.array([name]) for name in batch.schema.names], delimiter))
        if len(batch):
            file.write(_format_lines(batch.columns, delimiter))


def _check_text_forms(reader: ArrowReader) -> None:
    """Raise before the fit if a column holds a value that text cannot represent."""
    for column, field in enumerate(reader.read_first_batch().schema):
        try:
            if check_field(field):
                for batch in reader.iterate_batches([column]):
                    format_values(batch.column(0))
        except UnsupportedValueError as error:
            raise InputError(
                f"column {format_column_names([reader.column_names[column]])} of {reader.name} holds {error}, which "
                "text output cannot represent; write .parquet or .npy instead"
            ) from error


def _format_lines(columns: Sequence[pa.Array], delimiter: str) -> pa.Buffer:
    cells = [_quote_cells(pc.fill_null(format_values(values), ""), delimiter) for values in columns]
    cells[-1] = join_text(cells[-1], "\n")
    lines = join_text(*cells, separator=delimiter)
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]  # a new array stores its strings back to back


def _quote_cells(cells: pa.Array, delimiter: str) -> pa.Array:
    content = cells.buffers()[2].to_pybytes()  # one search of all the bytes is much faster than one for each cell
    special_characters = [character for character in (delimiter, '"', "\r", "\n") if character.encode() in content]
    if not special_characters:
        return cells
    needs_quotes = reduce(pc.or_, [pc.match_substring(cells, character) for character in special_characters])
    escaped = pc.replace_substring(cells, '"', '""') if '"' in special_characters else cells
    quoted = join_text('"', escaped, '"')
    return pc.if_else(needs_quotes, quoted, cells) if needs_quotes.false_count else quoted
