"""Reads and writes Parquet, a batch at a time. The output keeps each column's logical type and all metadata."""

import io
import json
from abc import abstractmethod
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpudbscan.cli.formats.cells import ArrowReader, decode_array
from gpudbscan.cli.formats.geometry import DEFAULT_CRS, GeometryColumn, find_declared_geometry
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.las_crs import CRS_METADATA_KEY, UNITS_METADATA_KEY, parse_crs_metadata
from gpudbscan.cli.formats.parquet_footer import Annotations, read_annotations, write_annotations
from gpudbscan.cli.formats.reader import (
    SAMPLE_ROWS,
    TableReader,
    compute_batch_rows,
    make_column_name,
    translate_read_errors,
)
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr
from gpudbscan.inputs.crs import Crs
from gpudbscan.inputs.lists import is_list_type

READ_BUFFER_BYTES = 2**20  # without a buffer, Arrow loads a column's whole row group, however large
GEOMETRY_TYPES = ("GEOMETRY", "GEOGRAPHY")
OPAQUE_TYPES = ("INTERVAL", "VARIANT")  # Arrow reads only their binary encoding, which is meaningless as text
ORDERED_TYPES = ("ENUM", "BSON", "TIME")  # the statistics that Arrow computes are valid for these


class ParquetTableReader(ArrowReader):
    """One Parquet file, or several that form one table."""

    schema: pa.Schema

    @abstractmethod
    def read_annotations(self) -> Annotations:
        """Return the logical types that `schema` does not express."""

    @abstractmethod
    def prepare_lossless_read(self) -> None:
        """Make `iterate_batches` exact for every column, which may scan some, or raise InputError."""

    def find_point_cloud_axes(self) -> list[int] | None:
        """Return the columns x, y and z of a table that was converted from LAS."""
        is_point_cloud = any(key.startswith(b"las:") for key in self.schema.metadata or {})
        has_axes = is_point_cloud and {"x", "y"} <= set(self.column_names)
        return [self.column_names.index(axis) for axis in "xyz" if axis in self.column_names] if has_axes else None

    def find_index_columns(self) -> list[int]:
        """Return the columns that pandas stored as its index."""
        with suppress(ValueError, KeyError, TypeError):  # no such metadata, or another program's
            index_names = json.loads((self.schema.metadata or {})[b"pandas"])["index_columns"]
            return [column for column, name in enumerate(self.schema.names) if name in index_names]
        return []

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        self.prepare_lossless_read()
        if keeps_metadata:
            return
        type_names = {
            annotation.type_name: name
            for name, annotations in self.read_annotations().items()
            for annotation in annotations
        }
        for type_name in OPAQUE_TYPES:
            if type_name in type_names:
                raise InputError(
                    f"column {format_column_names([type_names[type_name]])} of {self.name} has type {type_name}, "
                    "which cannot be written as text; write .parquet or .npy instead"
                )
        if b"geo" in (self.schema.metadata or {}) or not type_names.keys().isdisjoint(GEOMETRY_TYPES):
            print_to_stderr(f"Text has no metadata, so the output lacks the CRS of {self.name}; .parquet keeps it.")


class ParquetReader(ParquetTableReader):
    _int96_unit = ""  # set by `__init__`

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        with translate_read_errors(name, "Parquet"), pa.OSFile(str(path)) as file:
            self._metadata = pq.read_metadata(file)
            row_groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
            self._check_row_count(sum(row_group.num_rows for row_group in row_groups), is_complete=True)
        self.row_count = self._metadata.num_rows
        self.set_int96_unit("ns")
        self.column_names = [make_column_name(stored, index) for index, stored in enumerate(self.schema.names)]
        self.coordinate_columns = self.find_point_cloud_axes()
        self.index_columns = self.find_index_columns()

    def set_int96_unit(self, unit: str) -> None:
        if unit == self._int96_unit:
            return
        self._int96_unit = unit
        with translate_read_errors(self.name, "Parquet"), pa.OSFile(str(self.path)) as file:
            schema = self._open(file, unit).schema_arrow
        # Arrow's schema omits the keys that were added after it was stored.
        metadata = (schema.metadata or {}) | (self._metadata.metadata or {})
        metadata.pop(b"ARROW:schema", None)
        self.schema = schema.with_metadata(metadata)

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        return self._read_batches(columns, self._batch_rows, self._int96_unit)

    def read_first_batch(self) -> pa.RecordBatch:
        for batch in self._read_batches(None, SAMPLE_ROWS, self._int96_unit):
            return batch
        self.raise_empty_error()

    def read_crs(self) -> Crs | None:
        metadata = self.schema.metadata or {}
        return parse_crs_metadata(metadata.get(CRS_METADATA_KEY.encode()), metadata.get(UNITS_METADATA_KEY.encode()))

    def find_declared_geometry(self) -> list[GeometryColumn]:
        with translate_read_errors(self.name, "GeoParquet"):
            logical_type_crs = {
                leaf.path: self._resolve_logical_type_crs(json.loads(leaf.logical_type.to_json()).get("crs"))
                for leaf in self._metadata.schema
                if leaf.physical_type == "BYTE_ARRAY" and str(leaf.logical_type).upper().startswith(GEOMETRY_TYPES)
            }
            return find_declared_geometry(self.schema, logical_type_crs)

    def _resolve_logical_type_crs(self, crs: str | None) -> str | None:
        """Beside a definition or a code, the format allows "srid:NUMBER" and "projjson:METADATA_KEY"."""
        scheme, _, value = (crs or DEFAULT_CRS).partition(":")
        if scheme == "srid":
            return None if value == "0" else f"EPSG:{value}"
        return self.schema.metadata[value.encode()].decode() if scheme == "projjson" else crs or DEFAULT_CRS

    def read_annotations(self) -> Annotations:
        with translate_read_errors(self.name, "Parquet"):
            return read_annotations(self.path, self.schema.names)

    def prepare_lossless_read(self) -> None:
        self.set_int96_unit(select_int96_unit([self], self.name))

    def find_int96_losses(self) -> dict[str, str]:
        """Return, for each time unit that would change an INT96 value, the name of a column with such a value.

        In 64 bits, "ns" overflows outside the years 1677 to 2262, and "us" drops the last three digits.
        """
        leaves = self._metadata.schema
        leaf_types = [leaves.column(index).physical_type for index in range(len(leaves))]
        if "INT96" not in leaf_types:
            return {}
        with pa.OSFile(str(self.path)) as file:
            fields = zip(self._open(file, "ns").schema_arrow, self._open(file, "us").schema_arrow, strict=True)
            columns = [index for index, (in_ns, in_us) in enumerate(fields) if in_ns.type != in_us.type]
        losses = {}
        batch_rows = self._batch_rows
        batches_in_ns, batches_in_us = (self._read_batches(columns, batch_rows, unit) for unit in ("ns", "us"))
        for batch_in_ns, batch_in_us in zip(batches_in_ns, batches_in_us, strict=True):
            for name, in_ns, in_us in zip(batch_in_ns.schema.names, batch_in_ns, batch_in_us, strict=True):
                for nanoseconds, microseconds in zip(_iterate_times(in_ns), _iterate_times(in_us), strict=True):
                    if nanoseconds.dtype == microseconds.dtype:  # a leaf that is not INT96
                        continue
                    nanoseconds, microseconds = nanoseconds.view(np.int64), microseconds.view(np.int64)
                    if (nanoseconds // 1000 != microseconds).any():
                        losses["ns"] = name
                    if (nanoseconds != microseconds * 1000).any():  # both sides overflow alike
                        losses["us"] = name
        return losses

    @cached_property
    def _batch_rows(self) -> int:
        """A list counts for all its values, so that a batch of embeddings is as large as any other.

        The footer has the counts, but Arrow aborts the process if it is asked for a corrupt column chunk's metadata.
        """
        value_count = self._metadata.num_columns
        if any(leaf.max_repetition_level for leaf in self._metadata.schema):
            sample = self.read_first_batch()
            lists = [cells for cells in map(decode_array, sample.columns) if is_list_type(cells.type)]
            element_count = sum(len(pc.list_flatten(cells, recursive=True)) for cells in lists)
            file_estimate = self.path.stat().st_size // 4 // self._metadata.num_rows  # if the first lists are short
            value_count = max(value_count + element_count // len(sample), file_estimate)
        return compute_batch_rows(max(1, value_count))

    def _open(self, file: pa.NativeFile, int96_unit: str) -> pq.ParquetFile:
        return pq.ParquetFile(
            file,
            metadata=self._metadata,
            buffer_size=READ_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )

    def _read_batches(
        self, columns: Sequence[int] | None, batch_rows: int, int96_unit: str
    ) -> Iterator[pa.RecordBatch]:
        stored_names = self.schema.names
        has_unique_names = len(set(stored_names)) == len(stored_names)  # Arrow selects columns by name
        names = [stored_names[column] for column in columns] if columns is not None and has_unique_names else None
        with translate_read_errors(self.name, "Parquet"), pa.OSFile(str(self.path)) as file:
            read_count = 0
            for batch in self._open(file, int96_unit).iter_batches(batch_rows, columns=names):
                read_count += batch.num_rows
                self._check_row_count(read_count, is_complete=False)
                if not batch.num_rows:
                    continue
                if columns is None:
                    yield batch.replace_schema_metadata(self.schema.metadata)
                else:
                    yield batch.select(list(columns) if names is None else names)
            self._check_row_count(read_count, is_complete=True)
        self.check_unchanged()

    def _check_row_count(self, found_count: int, *, is_complete: bool) -> None:
        """Arrow compares the footer's row count neither with the row groups' nor with the rows that it decodes."""
        declared_count = self._metadata.num_rows
        if found_count > declared_count or (is_complete and found_count < declared_count):
            raise ValueError(f"its footer declares {declared_count:,} rows, but {found_count:,} were found")


def select_int96_unit(readers: Iterable[ParquetReader], name: str) -> str:
    """Return a time unit that keeps every INT96 value in `readers`, or raise InputError."""
    losses: dict[str, str] = {}
    for reader in readers:
        losses |= reader.find_int96_losses()
    for unit in ("ns", "us"):
        if unit not in losses:
            return unit
    raise InputError(
        f"{name} has INT96 timestamps outside the years 1677 to 2262 (column {format_column_names([losses['ns']])}) "
        f"and with nanoseconds (column {format_column_names([losses['us']])}), and no 64-bit unit holds both; "
        "write .npy, which has only the labels"
    )


def _iterate_times(values: pa.Array) -> Iterator[np.ndarray]:
    """Yield the non-null values of each timestamp leaf of `values`."""
    if pa.types.is_timestamp(values.type):
        yield values.drop_null().to_numpy()
    elif pa.types.is_struct(values.type):
        yield from chain.from_iterable(map(_iterate_times, values.flatten()))
    elif pa.types.is_nested(values.type):
        yield from _iterate_times(values.values)


def open_reader(path: Path, name: str, args: Namespace) -> ParquetReader:
    reader = ParquetReader(path, name)
    if not reader.row_count:
        reader.raise_empty_error()
    return reader


def prepare_writer(reader: TableReader, output: str) -> Writer:
    if repeated := sorted(name for name, count in Counter(reader.column_names).items() if count > 1):
        raise InputError(
            f"Parquet needs distinct column names, and {reader.name} repeats {format_column_names(repeated)}"
        )
    reader.check_convertible(output, keeps_metadata=True)
    annotations: Annotations = {}
    if isinstance(reader, ParquetTableReader):
        annotations = reader.read_annotations()
        with translate_read_errors(reader.name, "a table that Arrow can write back"):
            write_batches([], reader.schema, annotations, io.BytesIO())
    if reader.geometry and reader.delimiter:
        from gpudbscan.cli.formats.features import check_geometries

        check_geometries(reader, output)
    return partial(_write_labeled_rows, annotations=annotations)


def _write_labeled_rows(labeling: Labeling, file: BinaryIO, annotations: Annotations) -> None:
    reader, batches = labeling.reader, labeling.iterate_batches(labeling.exact_parsed_columns)
    if reader.geometry and reader.delimiter:
        from gpudbscan.cli.formats.features import convert_to_geoparquet

        batches = (convert_to_geoparquet(batch, reader) for batch in batches)
    first_batch = next(batches)
    write_batches(chain([first_batch], batches), first_batch.schema, annotations, file)


def write_batches(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, annotations: Annotations, file: BinaryIO
) -> None:
    """Write one Parquet file. `file` must also be readable and seekable."""
    # Measured values seldom repeat, and building a dictionary for them is most of the cost of writing.
    dictionary_columns = [field.name for field in schema if not pa.types.is_floating(field.type)]
    statistics = _select_statistics_columns(schema, annotations)
    with (
        pq.ParquetWriter(file, schema, use_dictionary=dictionary_columns, write_statistics=statistics) as writer,
        ThreadPoolExecutor(1) as executor,
    ):
        iterator = iter(batches)
        batch = next(iterator, None)
        while batch is not None:
            next_batch = executor.submit(next, iterator, None)  # encoding uses one core, so reading overlaps it
            writer.write_batch(batch)
            batch = next_batch.result()
    if annotations and (unmatched_columns := write_annotations(file, schema.names, annotations)):
        raise InputError(
            f"the output cannot keep the logical type of column {format_column_names(unmatched_columns)}; "
            "write .npy, which has only the labels"
        )


def _select_statistics_columns(schema: pa.Schema, annotations: Annotations) -> bool | list[str]:
    """Return `write_statistics`. The format forbids a minimum and maximum for a type without a sort order."""
    unordered_columns = {
        name
        for name, column_annotations in annotations.items()
        if any(annotation.type_name not in ORDERED_TYPES for annotation in column_annotations)
    }
    return [name for name in schema.names if name not in unordered_columns] if unordered_columns else True
