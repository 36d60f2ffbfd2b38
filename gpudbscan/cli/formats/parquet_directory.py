"""A directory of Parquet files as one table: the files' columns, then the partition columns of `key=value` directories.

Arrow's dataset API infers the partition columns, as it does for pandas. The files are then read one at a time, since
its scanner reads ahead without a memory bound, and casts every file to the first one's types.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs

from gpudbscan.cli.formats.cells import ArrowReader
from gpudbscan.cli.formats.geometry import GeometryColumn
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.parquet import ParquetReader, ParquetTableReader, select_int96_unit, write_batches
from gpudbscan.cli.formats.parquet_footer import Annotations
from gpudbscan.cli.formats.parquet_schemas import check_field_metadata, merge_schemas
from gpudbscan.cli.formats.reader import make_column_name, translate_read_errors
from gpudbscan.cli.formats.registry import PARQUET
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr
from gpudbscan.inputs.crs import Crs, is_same_crs

HIDDEN_PREFIXES = (".", "_")  # writers keep their own records under such names
SORT_KEY_DIGITS = 30


class ParquetPartReader(ArrowReader):
    """One file of a directory, with the columns and types of the whole table."""

    def __init__(self, file_reader: ParquetReader, schema: pa.Schema, partition_values: dict[str, pa.Scalar]) -> None:
        super().__init__(file_reader.path, file_reader.name)
        self.file_reader = file_reader
        self.schema = schema
        self.partition_values = partition_values
        self.column_names = [make_column_name(stored, index) for index, stored in enumerate(schema.names)]
        self.row_count = file_reader.row_count

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        if self.file_reader.schema.equals(self.schema):  # also where a name repeats
            for batch in self.file_reader.iterate_batches(columns):
                yield batch if columns else pa.RecordBatch.from_arrays(batch.columns, schema=self.schema)
            return
        schema = self.schema if columns is None else pa.schema([self.schema.field(column) for column in columns])
        names = set(schema.names)
        stored_columns = [index for index, name in enumerate(self.file_reader.schema.names) if name in names]
        for batch in self.file_reader.iterate_batches(stored_columns or [0]):  # one column gives the row count
            yield self._conform_batch(batch, schema)

    def read_first_batch(self) -> pa.RecordBatch:
        batch = self.file_reader.read_first_batch()
        return batch if batch.schema.equals(self.schema) else self._conform_batch(batch, self.schema)

    def check_casts(self) -> None:
        """Raise InputError if widening a type, as from int64 to float64, would change a value."""
        stored_types = {field.name: field.type for field in self.file_reader.schema}
        cast_columns = [
            index for index, field in enumerate(self.schema) if stored_types.get(field.name, field.type) != field.type
        ]
        if cast_columns:
            for _ in self.iterate_batches(cast_columns):
                pass

    def _conform_batch(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        stored_arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        arrays = []
        for field in schema:
            if field.name in stored_arrays:
                with translate_read_errors(f"column {format_column_names([field.name])} of {self.name}", field.type):
                    arrays.append(stored_arrays[field.name].cast(field.type))
            elif field.name in self.partition_values:
                arrays.append(_repeat_value(self.partition_values[field.name], batch.num_rows).cast(field.type))
            else:
                arrays.append(pa.nulls(batch.num_rows, field.type))
        return pa.RecordBatch.from_arrays(arrays, schema=schema)


class ParquetDirectoryReader(ParquetTableReader):
    """The Parquet files under `path`. For `--scheduler`, `path` may also be a single file."""

    parts: dict[Path, ParquetPartReader]  # by relative path, in row order; files without rows are omitted

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        if path.is_dir():
            file_readers = {
                relative: ParquetReader(path.absolute() / relative, str(name / relative))
                for relative in _list_parquet_files(path, name)
            }
        else:
            file_readers = {Path(path.name): ParquetReader(path.absolute(), name)}
        self._file_readers = {relative: reader for relative, reader in file_readers.items() if reader.row_count}
        if not self._file_readers:
            raise InputError(f"{name} has no rows in any Parquet file")
        with translate_read_errors(name, "a Parquet dataset"):
            self._partition_table = _read_partition_table(path, list(self._file_readers))
        self._build_parts()
        self._start_rows = [0, *accumulate(part.row_count or 0 for part in self.parts.values())]
        self.row_count = self._start_rows[-1]
        self.column_names = next(iter(self.parts.values())).column_names
        self.coordinate_columns = self.find_point_cloud_axes()
        self.index_columns = self.find_index_columns()

    def _build_parts(self) -> None:
        with translate_read_errors(self.name, "a Parquet dataset"):
            self.schema = merge_schemas(self._get_file_schemas())
        stored_count = len(self.schema)
        for field in self._partition_table.schema:
            if field.name not in self.schema.names:  # some writers store the partition columns in the files too
                self.schema = self.schema.append(field.with_type(pa.dictionary(pa.int32(), field.type)))
        self.partition_columns = range(stored_count, len(self.schema))
        self.parts = {}
        for index, (relative, reader) in enumerate(self._file_readers.items()):
            values = {name: self._partition_table[name][index] for name in self._partition_table.column_names}
            self.parts[relative] = ParquetPartReader(reader, self.schema, values)
            self.parts[relative].geometry = self.geometry

    def _get_file_schemas(self) -> dict[str, pa.Schema]:
        return {str(relative): reader.schema for relative, reader in self._file_readers.items()}

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        for part in self.parts.values():
            yield from part.iterate_batches(columns)

    def read_first_batch(self) -> pa.RecordBatch:
        return next(iter(self.parts.values())).read_first_batch()

    def format_row_location(self, row: int) -> str:
        index = bisect_right(self._start_rows, row) - 1
        return f"row {row - self._start_rows[index] + 1} of {list(self.parts)[index]}"

    def check_unchanged(self) -> None:
        for reader in self._file_readers.values():
            reader.check_unchanged()

    def set_geometry(self, geometry: GeometryColumn) -> None:
        for reader in self, *self.parts.values():
            reader.geometry = geometry

    def read_crs(self) -> Crs | None:
        first_reader, *other_readers = self._file_readers.values()
        crs = first_reader.read_crs()
        for reader in other_readers:
            other_crs = reader.read_crs()
            has_same_units = (crs and (crs.horizontal_unit, crs.vertical_unit)) == (
                other_crs and (other_crs.horizontal_unit, other_crs.vertical_unit)
            )
            if not has_same_units or not _is_same_definition(crs and crs.wkt, other_crs and other_crs.wkt):
                raise InputError(f"the CRS differs between {first_reader.name} and {reader.name}; convert one of them")
        return crs

    def find_declared_geometry(self) -> list[GeometryColumn]:
        found: dict[str, GeometryColumn] = {}
        for reader in self._file_readers.values():
            for geometry in reader.find_declared_geometry():
                name = reader.schema.names[geometry.column]
                merged = found.setdefault(name, geometry._replace(column=self.schema.names.index(name)))
                if not _is_same_definition(merged.crs, geometry.crs):
                    raise InputError(
                        f"the CRS of column {format_column_names([name])} differs between {reader.name} and an "
                        "earlier file; convert one of them"
                    )
        return list(found.values())

    def read_annotations(self) -> Annotations:
        merged: dict[str, Any] = {}
        for reader in self._file_readers.values():
            annotations = reader.read_annotations()
            for field in reader.schema:
                column_annotations = annotations.get(field.name, [])
                if field.type != pa.null() and merged.setdefault(field.name, column_annotations) != column_annotations:
                    raise InputError(
                        f"the logical type or CRS of column {format_column_names([field.name])} differs between "
                        f"{reader.name} and an earlier file; rewrite one of them"
                    )
        return {name: column_annotations for name, column_annotations in merged.items() if column_annotations}

    def prepare_lossless_read(self) -> None:
        unit = select_int96_unit(self._file_readers.values(), self.name)
        for reader in self._file_readers.values():
            reader.set_int96_unit(unit)
        self._build_parts()
        for part in self.parts.values():
            part.check_casts()

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        super().check_convertible(output, keeps_metadata)
        if keeps_metadata:
            check_field_metadata(self._get_file_schemas(), self.schema)


def _is_same_definition(first: Any, second: Any) -> bool:
    return bool(is_same_crs(first, second) if first and second else first == second)


def write_part(labeling: Labeling, file: BinaryIO) -> None:
    """Write one file's labeled rows with its own schema, for a directory that has the same partition directories."""
    part = labeling.reader
    assert isinstance(part, ParquetPartReader)
    batches = labeling.append_columns(part.file_reader.iterate_batches())
    first_batch = next(batches)
    write_batches(chain([first_batch], batches), first_batch.schema, part.file_reader.read_annotations(), file)


def list_directory_tree(directory: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
    """Return the files and subdirectories under `directory` that are not hidden, following symbolic links."""
    resolved = directory.resolve()
    if resolved in ancestors:
        raise InputError(f"{directory} is a symbolic link to a directory that contains it; remove the link")
    paths = []
    for path in directory.iterdir():
        if not path.name.startswith(HIDDEN_PREFIXES):
            paths.append(path)
            if path.is_dir():
                paths += list_directory_tree(path, (*ancestors, resolved))
    return paths


def _list_parquet_files(directory: Path, name: str) -> list[Path]:
    """Return relative paths. Subdirectories are in pandas' order, and within one, part.2 precedes part.10."""
    parquet_files: list[Path] = []
    other_files: list[Path] = []
    for path in list_directory_tree(directory):
        if not path.is_dir():
            (parquet_files if _is_parquet_file(path) else other_files).append(path.relative_to(directory))
    if other_files and parquet_files:
        file_names = format_column_names(sorted(map(str, other_files)))
        print_to_stderr(f"Ignoring files in {name} that are not Parquet: {file_names}.")
    return sorted(parquet_files, key=_get_sort_key)


def _is_parquet_file(path: Path) -> bool:
    if path.suffix.lower() in PARQUET.suffixes:
        return True
    if path.exists() and not path.is_file():  # a pipe or a device; a dangling link raises below
        return False
    with path.open("rb") as file:  # Hive and Trino write files without a suffix
        return file.read(4) == PARQUET.signature


def _get_sort_key(relative_path: Path) -> tuple[str, str]:
    padded_name = re.sub(r"\d+", lambda digits: digits[0].zfill(SORT_KEY_DIGITS), relative_path.name)
    return relative_path.with_name(padded_name).as_posix(), relative_path.name


def _read_partition_table(directory: Path, relative_paths: list[Path]) -> pa.Table:
    """Return the partition columns, with one row for each file."""
    if not any("=" in os.fspath(relative.parent) for relative in relative_paths):
        return pa.table({})
    base_directory = directory.resolve().as_posix()
    factory = ds.FileSystemDatasetFactory(
        pyarrow.fs.LocalFileSystem(),
        [f"{base_directory}/{relative.as_posix()}" for relative in relative_paths],
        ds.ParquetFileFormat(),
        ds.FileSystemFactoryOptions(base_directory, ds.HivePartitioning.discover()),
    )
    inferred_schema = factory.inspect_schemas()[-1]  # after the files' own schemas
    text_schema = pa.schema([field.with_type(pa.string()) for field in inferred_schema])
    partitioning = ds.HivePartitioning(text_schema)
    rows = [ds.get_partition_keys(partitioning.parse(f"/{relative.as_posix()}")) for relative in relative_paths]
    text_table = pa.Table.from_pylist(rows, text_schema)
    columns = {}
    for field in inferred_schema:
        texts = text_table[field.name]
        values = texts.cast(field.type)
        # As integers, 07 and 7 would become one group.
        columns[field.name] = values if len(values.unique()) == len(texts.unique()) else texts
    return pa.table(columns)


def _repeat_value(value: pa.Scalar, length: int) -> pa.DictionaryArray:
    if not value.is_valid:
        return pa.nulls(length, pa.dictionary(pa.int32(), value.type))
    return pa.DictionaryArray.from_arrays(np.zeros(length, np.int32), pa.repeat(value, 1))
