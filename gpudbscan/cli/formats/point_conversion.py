"""Converts a table of another format to the binary records of a PLY or PCD file, or refuses before the fit.

Each column keeps its name, type and values. The table's metadata goes into the header's comments, as JSON.
"""

import json
import textwrap
from collections.abc import Collection, Iterator
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.formats.cells import ArrowReader
from gpudbscan.cli.formats.point_records import PointField, make_record_dtype, split_records
from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.formats.text_types import infer_text_types
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr

AXES = ("x", "y", "z")
METADATA_PREFIX = "gpudbscan:metadata "
MAX_METADATA_CHARACTERS = 2**16
COMMENT_CHARACTERS = 200  # some readers have a line buffer of 256 bytes


class PointConversion:
    """`dtypes` are the element types that the output has. Only PCD `allows_lists`, of one length."""

    def __init__(
        self, reader: TableReader, output: str, format_name: str, dtypes: Collection[np.dtype], *, allows_lists: bool
    ) -> None:
        self._reader, self._format_name = reader, format_name
        reader.check_convertible(output, keeps_metadata=True)
        self._text_types = []
        if isinstance(reader, ArrowReader) and reader.delimiter is not None:
            self._text_types = infer_text_types(reader, range(len(reader.column_names)))
        first_batch = next(reader.iterate_batches())
        self.comments = self._format_metadata(first_batch.schema)
        self._vector_column = self._find_vector_column(first_batch.schema)
        self.fields = []
        for name, values in self._convert_batch(first_batch):
            width = getattr(values.type, "list_size", 1)
            element_type = values.type.value_type if allows_lists and width > 1 else values.type
            is_number = pa.types.is_integer(element_type) or pa.types.is_floating(element_type)
            if not is_number or (dtype := np.dtype(element_type.to_pandas_dtype())) not in dtypes:
                self._refuse(f"column {format_column_names([name])} of {reader.name}, which holds {values.type}")
            self.fields.append(PointField(name=name, dtype=dtype.newbyteorder("<"), width=width))
        self._check_names([field.name for field in self.fields])
        for _ in self.iterate_records():  # raises for an empty cell
            pass

    def iterate_records(self) -> Iterator[np.ndarray]:
        for batch in self._reader.iterate_batches():
            records = np.empty(batch.num_rows, make_record_dtype(self.fields))
            for destination, (name, values) in zip(split_records(records), self._convert_batch(batch), strict=True):
                elements = values.flatten() if destination.ndim > 1 else values
                if values.null_count or elements.null_count:
                    self._refuse(f"the empty cells in column {format_column_names([name])} of {self._reader.name}")
                destination[:] = elements.to_numpy().reshape(destination.shape)
            yield records

    def _convert_batch(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
        for column, (name, values) in enumerate(zip(self._reader.column_names, batch.columns, strict=True)):
            if self._text_types:
                values = self._text_types[column].convert(values)
                if pa.types.is_int64(values.type):  # text has no type to keep, and PLY has no int64
                    values = self._cast_integers(name, values)
            if column == self._vector_column:
                yield from ((axis, pc.list_element(values, index)) for index, axis in enumerate(AXES))
            else:
                yield name, values

    def _cast_integers(self, name: str, values: pa.Array) -> pa.Array:
        try:
            return values.cast(pa.float64())
        except pa.ArrowInvalid:
            self._refuse(f"the large integers in column {format_column_names([name])} of {self._reader.name}")

    def _find_vector_column(self, schema: pa.Schema) -> int | None:
        """In a table without x, y and z, the only column of triples."""
        columns = [index for index, field in enumerate(schema) if getattr(field.type, "list_size", 1) == len(AXES)]
        if len(columns) != 1 or not set(AXES).isdisjoint(schema.names):
            return None
        print_to_stderr(f"Writing {format_column_names([schema.names[columns[0]]])} as x, y and z.")
        return columns[0]

    def _format_metadata(self, schema: pa.Schema) -> list[str]:
        def decode_entries(metadata: dict[bytes, bytes]) -> dict[str, str]:
            return {
                key.decode(errors="surrogateescape"): value.decode(errors="surrogateescape")
                for key, value in metadata.items()
            }

        field_metadata = {field.name: decode_entries(field.metadata) for field in schema if field.metadata}
        if not schema.metadata and not field_metadata:
            return []
        metadata = {"table": decode_entries(schema.metadata or {}), "fields": field_metadata}
        # Without spaces, the text is the same after a reader splits or trims a comment.
        text = json.dumps(metadata, separators=(",", ":")).replace(" ", "\\u0020")
        if len(text) > MAX_METADATA_CHARACTERS:
            self._refuse(f"the {len(text):,} characters of metadata in {self._reader.name}")
        return [METADATA_PREFIX + line for line in textwrap.wrap(text, COMMENT_CHARACTERS)]

    def _check_names(self, names: list[str]) -> None:
        for name in names:
            if not (name.isascii() and name.isprintable()) or " " in name or name == "_" or names.count(name) > 1:
                self._refuse(f"the column name {name!r}: names must be distinct, in ASCII and without spaces")
        if not set(AXES) <= set(names):
            raise InputError(
                f"{self._format_name} needs columns named x, y and z, and {self._reader.name} has "
                f"{format_column_names(names)}; write .parquet, .csv or .npy instead"
            )

    def _refuse(self, content: str) -> NoReturn:
        raise InputError(f"{self._format_name} cannot keep {content}; write .parquet, .csv or .npy instead")
