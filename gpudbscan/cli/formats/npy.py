"""Reads NumPy's .npy files through a memory map, and writes labels, or with `--deduplicate` the kept rows.

Only `iterate_batches` needs more than NumPy.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.reader import (
    SAMPLE_ROWS,
    TableReader,
    compute_batch_rows,
    make_column_name,
    mark_invalid_numbers,
    translate_read_errors,
)
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.messages import SKIP_ADVICE, InputError

if TYPE_CHECKING:
    import pyarrow as pa


class NpyReader(TableReader):
    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        with translate_read_errors(name, "a .npy array"):
            array = np.lib.format.open_memmap(path, mode="r")
        if array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
            raise InputError(
                f"{name} holds {array.dtype} in shape {array.shape}; save real numbers, with one row for each point"
            )
        if not array.size:
            self.raise_empty_error()
        if trailing_bytes := path.stat().st_size - array.offset - array.nbytes:
            raise InputError(
                f"{name} has {trailing_bytes:,} bytes after its first array, as after repeated np.save calls on one "
                "file; save all rows as one array"
            )
        self.array = array.reshape(len(array), -1)
        self.row_count, column_count = self.array.shape
        self.column_names = [make_column_name("", index) for index in range(column_count)]
        self.coordinate_columns = list(range(column_count))

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        import pyarrow as pa

        selected_columns = range(len(self.column_names)) if columns is None else columns
        native_dtype = self.array.dtype.newbyteorder("=")
        for rows in _iterate_row_slices(self.array):
            block = self.array[rows]
            yield pa.record_batch(
                {self.column_names[column]: block[:, column].astype(native_dtype) for column in selected_columns}
            )

    def read_sample(self) -> list[list[Any]]:
        return self.array[:SAMPLE_ROWS].T.tolist()

    def read_numeric_columns(self, columns: Sequence[int]) -> np.ndarray:
        first_column, last_column = columns[0], columns[-1]
        if self.skipped_mask is None and list(columns) == list(range(first_column, last_column + 1)):
            X = self.array[:, first_column : last_column + 1]  # a slice stays on disk
        else:
            X = self.stack_blocks(self._iterate_unskipped_blocks(list(columns)))
        for rows in _iterate_row_slices(X):
            if not (finite_mask := np.isfinite(X[rows])).all():
                row, column = divmod(int(finite_mask.argmin()), len(columns))
                problem = f"{X[rows][row, column]} is not a finite number; {SKIP_ADVICE}"
                self.raise_cell_error(rows.start + row, columns[column], problem)
        return X

    def find_invalid_numbers(self, columns: Sequence[int], max_latitude: float = np.inf) -> np.ndarray:
        blocks = self._iterate_unskipped_blocks(list(columns))
        return np.concatenate([mark_invalid_numbers(block, max_latitude) for block in blocks])

    def read_group_ids(self, column: int) -> np.ndarray:
        return self.read_numeric_columns([column])[:, 0]

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        if self.array.dtype.itemsize > 8:
            raise InputError(f"{self.name} holds {self.array.dtype}, which a table would round; write .npy instead")

    def _iterate_unskipped_blocks(self, columns: list[int]) -> Iterator[np.ndarray]:
        for rows in _iterate_row_slices(self.array):
            block = self.array[rows][:, columns]
            if self.skipped_mask is not None:
                block = block[~self.skipped_mask[rows]]
            if len(block):
                yield block


def _iterate_row_slices(array: np.ndarray) -> Iterator[slice]:
    batch_rows = compute_batch_rows(array.shape[1])
    for start in range(0, len(array), batch_rows):
        yield slice(start, start + batch_rows)


def open_reader(path: Path, name: str, args: Namespace) -> NpyReader:
    return NpyReader(path, name)


def prepare_writer(reader: TableReader, output: str) -> Writer:
    return _write_array


def _write_array(labeling: Labeling, file: BinaryIO) -> None:
    """It avoids np.save, which writes through C's stdio and ignores an error when that flushes its buffer."""
    reader, kept_mask = labeling.reader, labeling.kept_mask
    reader.check_unchanged()
    array: Any
    if kept_mask is None:
        array = np.asarray(labeling.labels, np.int64)
    elif isinstance(reader, NpyReader):
        array = reader.array
    else:  # a table's other columns, and its skipped rows, need not be numbers
        array = labeling.coordinates
        kept_mask = kept_mask if reader.skipped_mask is None else kept_mask[~reader.skipped_mask]
    shape = array.shape if kept_mask is None else (int(np.count_nonzero(kept_mask)), array.shape[1])
    header = {"descr": np.lib.format.dtype_to_descr(array.dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    for rows in _iterate_row_slices(array.reshape(len(array), -1)):
        file.write(np.ascontiguousarray(array[rows] if kept_mask is None else array[rows][kept_mask[rows]]).data)
