"""An input file as named columns, independent of its format.

A reader holds no rows. Each method reads the file again, in batches, and only the requested columns.
Rows in `skipped_mask` are excluded from the arrays for the fit, and still appear in `iterate_batches` for the output.
"""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gpudbscan.cli.messages import InputError, format_column_names, format_exception, is_library_error, print_to_stderr
from gpudbscan.partitioned.scratch import translate_scratch_errors

if TYPE_CHECKING:
    import pyarrow as pa

    from gpudbscan.cli.formats.geometry import GeometryColumn
    from gpudbscan.inputs.crs import Crs
    from gpudbscan.inputs.time_columns import TimeColumn

SAMPLE_ROWS = 200  # enough to distinguish numbers from text; every cell of a selected column is validated later
BATCH_CELLS = 2**22  # some tens of megabytes


@dataclass(frozen=True, kw_only=True)  # Dask would send a NamedTuple back as a plain tuple
class SkipReason:
    text: str
    is_unexpected: bool  # if so, the report also locates the first such row


type SkipRule = Callable[[TableReader], dict[SkipReason, np.ndarray]]  # each mask has one bool for each row


class TableReader(ABC):
    column_names: list[str]  # for selecting columns and for messages; no name is empty
    row_count: int | None = None  # including skipped rows; None if only a full scan would give it
    coordinate_columns: list[int] | None = None  # the columns that the format defines as coordinates
    partition_columns: Sequence[int] = ()  # from the names of directories; coordinates only if --columns names them
    index_columns: Sequence[int] = ()  # those that the file marks as row labels
    # What locates a row on a map, once the coordinates are selected: a geometry column, or else x, y and perhaps z.
    geometry: GeometryColumn | None = None
    point_columns: list[int] | None = None
    point_crs: str | None = None
    delimiter: str | None = None  # None unless the format is delimited text
    max_in_memory_bytes: float = np.inf  # `stack_blocks` maps a larger array from a scratch file
    skipped_mask: np.ndarray | None = None  # one bool for each row; None if no row is skipped

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self._initial_version = _get_file_version(path)

    @abstractmethod
    def iterate_batches(self, columns: Sequence[int] | None = None) -> Iterator[pa.RecordBatch]:
        """Yield every row in order, with the file's own values and column names. No batch is empty."""

    @abstractmethod
    def read_sample(self) -> list[list[Any]]:
        """Return each column's first SAMPLE_ROWS values."""

    @abstractmethod
    def read_numeric_columns(self, columns: Sequence[int]) -> np.ndarray:
        """Return the unskipped rows of `columns` as a 2-D array of finite numbers."""

    @abstractmethod
    def read_group_ids(self, column: int) -> np.ndarray:
        """Return one id for each unskipped row. Two ids are equal where the values of `column` are."""

    def read_groups_at(self, column: int, rows: np.ndarray) -> np.ndarray:
        """Return the values of the group `column` in `rows`, which are indices into the unskipped rows."""
        return self.read_group_ids(column)[rows]

    @abstractmethod
    def find_invalid_numbers(self, columns: Sequence[int], max_latitude: float = np.inf) -> np.ndarray:
        """Return, for each unskipped row, whether a value is not finite or the first exceeds `max_latitude`."""

    def find_invalid_groups(self, column: int) -> np.ndarray:
        """Return, for each unskipped row, whether its group is missing or infinite."""
        return self.find_invalid_numbers([column])

    def read_exact_numbers(self, column: int) -> np.ndarray | None:
        """Return every row of a text column as numbers, masked where a cell is empty; None if a cell is neither."""
        return None

    def set_decimal_mark(self, columns: Sequence[int]) -> None:
        """Infer the decimal mark of a text file from `columns`, unless it is known."""
        return

    def read_times(self, read_column: Callable[[TableReader], TimeColumn]) -> TimeColumn:
        """Return `read_column` of the unskipped rows, computed where the rows are."""
        return read_column(self)

    def find_declared_geometry(self) -> list[GeometryColumn]:
        """Return the columns that the file's metadata declares as geometry, the primary one first."""
        return []

    def find_geometry_columns(self) -> list[GeometryColumn]:
        """Return the declared geometry columns, then those whose values are geometry, such as WKT."""
        return []

    def set_geometry(self, geometry: GeometryColumn) -> None:
        self.geometry = geometry

    def read_first_values(self, columns: Sequence[int]) -> dict[int, Any]:
        """Return the first value that is not missing, for each of `columns` that has one."""
        sample = self.read_sample()
        return {column: sample[column][0] for column in columns}

    def read_crs(self) -> Crs | None:
        """Return the coordinate reference system of `coordinate_columns`, if the file has one."""
        return None

    def check_convertible(self, output: str, keeps_metadata: bool) -> None:
        """Raise InputError if the file holds data that `iterate_batches`, and so the table `output`, would lack."""
        return

    def skip_flagged_rows(self) -> None:
        """Call `skip_rows` for the rows that the format itself excludes from processing."""
        return

    def skip_rows(self, mask: np.ndarray, reason: str) -> None:
        """Exclude the rows where `mask` is true from the fit, and report their count with `reason`."""
        self.apply_skip_rule(lambda _: {SkipReason(text=reason, is_unexpected=False): mask})

    def apply_skip_rule(self, rule: SkipRule) -> None:
        """Exclude the rows that `rule` finds in this reader from the fit, and report them."""
        for reason, mask in rule(self).items():
            new_count, first_row = self.extend_skipped_mask(mask)
            self.report_skipped_rows(reason, new_count, first_row)

    def extend_skipped_mask(self, mask: np.ndarray) -> tuple[int, int]:
        """Return the number of rows in `mask` that were not skipped before, and the index of the first."""
        new_mask = mask if self.skipped_mask is None else mask & ~self.skipped_mask
        if new_count := int(np.count_nonzero(new_mask)):
            self.skipped_mask = mask if self.skipped_mask is None else mask | self.skipped_mask
        return new_count, int(new_mask.argmax())

    def report_skipped_rows(self, reason: SkipReason, new_count: int, first_row: int) -> None:
        """Call this after each change of the skipped rows. It raises InputError if none is left."""
        if not new_count:
            return
        description = reason.text
        if reason.is_unexpected:
            description += f", first in {self.format_row_location(first_row)}"
        remaining_count = self.unskipped_row_count
        if not remaining_count:
            raise InputError(f"{self.name} has no rows left to cluster: {description}")
        print_to_stderr(f"Skipping {new_count:,} of {remaining_count + self.skipped_row_count:,} rows: {description}.")

    @property
    def skipped_row_count(self) -> int:
        return 0 if self.skipped_mask is None else int(np.count_nonzero(self.skipped_mask))

    @property
    def unskipped_row_count(self) -> int | None:
        row_count = self.row_count if self.skipped_mask is None else len(self.skipped_mask)
        return None if row_count is None else row_count - self.skipped_row_count

    def iterate_unskipped_batches(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """Yield the rows for the fit. No batch is empty."""
        start = 0
        for batch in self.iterate_batches(columns):
            if self.skipped_mask is not None:
                stop = start + batch.num_rows
                if stop > len(self.skipped_mask):
                    self.raise_changed_error()
                batch, start = batch.filter(~self.skipped_mask[start:stop]), stop
            if batch.num_rows:
                yield batch

    def stack_blocks(self, blocks: Iterator[np.ndarray]) -> np.ndarray:
        """Concatenate blocks of the unskipped rows, in a scratch file if they exceed `max_in_memory_bytes`."""
        row_count = self.unskipped_row_count
        if row_count is None:
            return np.concatenate(list(blocks))
        first_block = next(blocks)
        shape = row_count, first_block.shape[1]
        if row_count * first_block[0].nbytes > self.max_in_memory_bytes:
            with translate_scratch_errors(), tempfile.TemporaryFile() as file:  # the map outlives the handle
                for block in chain([first_block], blocks):
                    file.write(np.ascontiguousarray(block).data)
                file.flush()
                return np.memmap(file, first_block.dtype, "r", shape=shape)
        X = np.empty(shape, first_block.dtype)
        start = 0
        for block in chain([first_block], blocks):
            X[start : start + len(block)] = block
            start += len(block)
        return X

    def format_row_location(self, row: int) -> str:
        """Describe where the row with index `row`, skipped rows included, is in the file."""
        return f"row {row + 1}"

    def raise_cell_error(self, row: int, column: int, problem: str) -> NoReturn:
        """Raise InputError for a cell. `row` is an index into the unskipped rows."""
        if self.skipped_mask is not None:
            row = int(np.flatnonzero(~self.skipped_mask)[row])
        column_name = format_column_names([self.column_names[column]])
        raise InputError(f"{self.name}, {self.format_row_location(row)}, column {column_name}: {problem}")

    def raise_empty_error(self) -> NoReturn:
        raise InputError(f"{self.name} has no rows of data")

    def check_unchanged(self) -> None:
        """Raise InputError if the file was modified since it was opened, so that its rows may not match the labels."""
        if _get_file_version(self.path) != self._initial_version:
            self.raise_changed_error()

    def raise_changed_error(self) -> NoReturn:
        raise InputError(f"{self.name} changed while it was being clustered; run the command again")


def _get_file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def mark_invalid_numbers(block: np.ndarray, max_latitude: float) -> np.ndarray:
    """Return, for each row of `block`, whether a value is not finite or the first exceeds `max_latitude`."""
    return ~np.isfinite(block).all(axis=1) | (np.abs(block[:, 0].astype(np.float64)) > max_latitude)


def compute_batch_rows(column_count: int) -> int:
    return max(1, BATCH_CELLS // column_count)


def make_column_name(stored_name: str, index: int) -> str:
    return stored_name.strip() or f"column{index + 1}"


@contextmanager
def translate_read_errors(name: str, format_name: str) -> Iterator[None]:
    """Convert a library's exception to an InputError of one line, with the file's name and format."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, InputError | ImportError) or not is_library_error(error):
            raise
        raise InputError(f"cannot read {name} as {format_name}: {format_exception(error)}") from error
