"""Reads NumPy's .npz archives. Arrays of one length are columns, and a 2-D array is a column of lists.

Only the arrays that a read needs are decompressed, a batch at a time. An object array is never loaded, since that
would unpickle it.
"""

import math
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpudbscan.cli.formats.cells import ArrowReader, convert_to_arrow
from gpudbscan.cli.formats.reader import TableReader, compute_batch_rows, translate_read_errors
from gpudbscan.cli.formats.registry import Writer
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr

SPARSE_MATRIX_MEMBERS = {"format.npy", "shape.npy", "data.npy"}  # as scipy.sparse.save_npz writes them
ARROW_TIME_UNITS = ("s", "ms", "us", "ns")


class StoredArray(NamedTuple):
    member: zipfile.ZipInfo
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran_order: bool
    data_offset: int

    @property
    def name(self) -> str:
        return self.member.filename.removesuffix(".npy")


class NpzReader(ArrowReader):
    row_count: int

    def __init__(self, path: Path, name: str, requested_columns: str | None) -> None:
        super().__init__(path, name)
        with translate_read_errors(name, "a .npz archive"), zipfile.ZipFile(path) as archive:
            if SPARSE_MATRIX_MEMBERS.issubset(archive.namelist()):
                raise ValueError("it holds a SciPy sparse matrix; pass that to gpudbscan.fit in Python")
            members = [member for member in archive.infolist() if not member.is_dir()]
            arrays = [_read_header(archive, member) for member in members if member.filename.endswith(".npy")]
        candidates = [array for array in arrays if _can_be_column(array)]
        if not candidates:
            contents = format_column_names([f"{array.name} ({array.dtype}, {array.shape})" for array in arrays])
            raise InputError(f"{name} has no 1-D or 2-D array of numbers; it holds {contents or 'no array'}")
        self.row_count = self._select_row_count(candidates, requested_columns)
        self._arrays = [array for array in candidates if array.shape[0] == self.row_count]
        self.column_names = [array.name for array in self._arrays]
        column_members = [array.member for array in self._arrays]
        self._other_names = [member.filename.removesuffix(".npy") for member in members if member not in column_members]
        if self._other_names:
            print_to_stderr(
                f"Ignoring {format_column_names(self._other_names)} in {name}: a column is a 1-D or 2-D array of "
                f"{self.row_count:,} numbers, strings or times."
            )

    def _select_row_count(self, candidates: list[StoredArray], requested_columns: str | None) -> int:
        """The length of the array that --columns names, or else of the matrices, or else of all arrays."""
        requested_names = [name.strip() for name in (requested_columns or "").split(",")]
        folded_names = [name.casefold() for name in requested_names]
        arrays = (
            [array for array in candidates if array.name in requested_names]
            or [array for array in candidates if array.name.casefold() in folded_names]
            or [array for array in candidates if len(array.shape) == 2]
            or candidates
        )
        if len({array.shape[0] for array in arrays}) > 1:
            shapes = format_column_names([f"{array.name} {array.shape}" for array in arrays])
            raise InputError(f"{self.name} has arrays of different lengths: {shapes}. Name the points with --columns")
        return arrays[0].shape[0]

    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        arrays = self._arrays if columns is None else [self._arrays[column] for column in columns]
        batch_rows = compute_batch_rows(sum(math.prod(array.shape[1:]) for array in arrays))
        with translate_read_errors(self.name, "a .npz archive"), zipfile.ZipFile(self.path) as archive:
            for blocks in zip(*(_iterate_blocks(archive, array, batch_rows) for array in arrays), strict=True):
                yield pa.record_batch(list(map(convert_to_arrow, blocks)), [array.name for array in arrays])

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        if self._other_names:
            raise InputError(
                f"{output} cannot keep {format_column_names(self._other_names)} of {self.name}, since a table holds "
                "only columns; write .npy, which has only the labels"
            )


def _read_header(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    with archive.open(member) as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(file)
        data_offset = file.tell()
    if not dtype.hasobject and member.file_size != data_offset + math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the size of {member.filename} does not match its shape {shape}")
    return StoredArray(
        member=member, shape=shape, dtype=dtype, is_fortran_order=is_fortran_order, data_offset=data_offset
    )


def _can_be_column(array: StoredArray) -> bool:
    if len(array.shape) not in (1, 2) or min(array.shape) < 1 or not array.dtype.itemsize:
        return False
    if array.dtype.kind in "mM":
        unit, multiple = np.datetime_data(array.dtype)
        return multiple == 1 and (unit in ARROW_TIME_UNITS or (array.dtype.kind, unit) == ("M", "D"))
    return array.dtype.kind in "SU" or (array.dtype.kind in "biuf" and array.dtype.itemsize <= 8)


def _iterate_blocks(archive: zipfile.ZipFile, array: StoredArray, batch_rows: int) -> Iterator[np.ndarray]:
    row_count, *row_shape = array.shape
    with archive.open(array.member) as file:
        file.read(array.data_offset)  # `seek` would turn off the CRC check
        if array.is_fortran_order:  # a row's values are not adjacent, so the whole array is loaded
            values = np.frombuffer(file.read(), array.dtype).reshape(array.shape, order="F")
            yield from (values[start : start + batch_rows] for start in range(0, row_count, batch_rows))
            return
        while data := file.read(batch_rows * math.prod(row_shape) * array.dtype.itemsize):
            yield np.frombuffer(data, array.dtype).reshape(-1, *row_shape)


def open_reader(path: Path, name: str, args: Namespace) -> NpzReader:
    return NpzReader(path, name, args.columns)


def prepare_writer(reader: TableReader, output: str) -> Writer:
    raise InputError(f"{output}: .npz is only an input format; write .npy for the labels, or .parquet for the table")
