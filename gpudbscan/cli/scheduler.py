"""`--scheduler`: the workers of a Dask cluster read the Parquet files and write labeled copies, one file per task."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client

from gpudbscan.api.result import Result
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.parquet_directory import ParquetDirectoryReader, ParquetPartReader, write_part
from gpudbscan.cli.formats.reader import SkipReason, SkipRule, TableReader
from gpudbscan.cli.messages import InputError
from gpudbscan.cli.output_files import open_checked_file
from gpudbscan.inputs.time_columns import TimeColumn


def read_groups(column: int, reader: ParquetPartReader) -> np.ndarray:
    return reader.read_group_values(column).to_numpy()


def read_first_block(columns: Sequence[int], reader: ParquetPartReader) -> np.ndarray:
    return next(reader.iterate_numeric_blocks(columns))[:1].copy()


def read_first_time(read_column: Callable[[TableReader], TimeColumn], reader: ParquetPartReader) -> TimeColumn:
    column = read_column(reader)
    return column._replace(values=column.values[:1].copy())


def read_time_values(read_column: Callable[[TableReader], TimeColumn], kind: str, reader: ParquetPartReader) -> Any:
    column = read_column(reader)
    if column.kind != kind:
        raise InputError(f"--time holds {column.kind} in {reader.name}, but {kind} in the first file; convert one")
    return column.values


def skip_file_rows(
    rule: SkipRule, reader: ParquetPartReader
) -> tuple[ParquetPartReader, dict[SkipReason, tuple[int, int]]]:
    """Task. Return a reader that skips the rows of `rule` too, and each reason's row count and first row."""
    reader = copy.copy(reader)  # Dask may run a task again with the same argument
    return reader, {reason: reader.extend_skipped_mask(mask) for reason, mask in rule(reader).items()}


def write_labeled_file(
    reader: ParquetPartReader,
    path: Path,
    labels: np.ndarray,
    core_mask: np.ndarray,
    representatives: np.ndarray | None = None,
) -> None:
    """Task. The client has created the directory: one created here could be on a disk that only this worker sees."""
    if not path.parent.is_dir():
        raise InputError("a worker cannot see the output directory; -o must be on a file system that all workers share")
    result: Any = SimpleNamespace(labels=labels, core_mask=core_mask, noise_mask=labels < 0)
    labeling = Labeling(reader, result)
    if representatives is not None:
        labeling.deduplicate(representatives)
    with open_checked_file(path, path.name, is_synced=True) as file:
        write_part(labeling, file)


class RemoteDirectoryReader(ParquetDirectoryReader):
    """Its arrays are Dask's, with one chunk per file that has unskipped rows. Skipped masks stay on the workers."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, name)
        self._unskipped_counts = {relative_path: part.row_count or 0 for relative_path, part in self.parts.items()}
        self._persisted_parts: dict[Path, Any] = {}  # delayed readers with skipped rows, which replace `parts`

    @property
    def skipped_row_count(self) -> int:
        return (self.row_count or 0) - sum(self._unskipped_counts.values())

    def apply_skip_rule(self, rule: SkipRule) -> None:
        task = dask.delayed(partial(skip_file_rows, rule), nout=2)
        outcomes = dask.persist(*(tuple(task(self._get_part(relative_path))) for relative_path in self.parts))
        self._persisted_parts = {path: reader for path, (reader, _) in zip(self.parts, outcomes, strict=True)}
        reports = dask.compute(*(report for _, report in outcomes))
        for reason in reports[0]:
            total_count, first_rows = 0, []
            for relative_path, start_row, report in zip(self.parts, self._start_rows, reports, strict=False):
                new_count, first_row = report[reason]
                self._unskipped_counts[relative_path] -= new_count
                total_count += new_count
                first_rows += [start_row + first_row] if new_count else []
            self.report_skipped_rows(reason, total_count, min(first_rows, default=0))

    def read_lazily(self, read_file: Callable[[ParquetPartReader], np.ndarray], prototype: np.ndarray) -> Any:
        """`prototype` has the dtype and the row shape of what `read_file` returns."""
        task = dask.delayed(read_file)
        chunks = [
            da.from_delayed(task(self._get_part(relative_path)), (row_count, *prototype.shape[1:]), prototype.dtype)
            for relative_path, row_count in self._unskipped_counts.items()
            if row_count
        ]
        return da.concatenate(chunks)

    def read_from_first_file(self, read_file: Callable[[ParquetPartReader], Any]) -> Any:
        """Run `read_file` on the first file that has unskipped rows, as for the `prototype` of `read_lazily`."""
        first_path = next(relative_path for relative_path, row_count in self._unskipped_counts.items() if row_count)
        return dask.delayed(read_file)(self._get_part(first_path)).compute()

    def read_numeric_columns(self, columns: Sequence[int]) -> Any:
        read_file = partial(ParquetPartReader.read_numeric_columns, columns=columns)
        return self.read_lazily(read_file, prototype=self.read_from_first_file(partial(read_first_block, columns)))

    def read_group_ids(self, column: int) -> Any:
        return self.read_lazily(partial(read_groups, column), prototype=np.empty(0, object))

    def read_times(self, read_column: Callable[[TableReader], TimeColumn]) -> TimeColumn:
        first = self.read_from_first_file(partial(read_first_time, read_column))
        return first._replace(values=self.read_lazily(partial(read_time_values, read_column, first.kind), first.values))

    def write_directory(self, result: Result, output_directory: Path, representatives: np.ndarray | None) -> None:
        """With `representatives`, write no other row of a cluster."""
        label_chunks = result.labels.to_delayed(optimize_graph=False)
        core_mask_chunks = result.core_mask.to_delayed(optimize_graph=False)
        chunks = zip(label_chunks, core_mask_chunks, strict=True)
        empty_chunk = np.empty(0, result.labels.dtype), np.empty(0, bool)
        tasks, start_row = [], 0
        for relative_path, row_count in self._unskipped_counts.items():
            path = output_directory.absolute() / relative_path
            path.parent.mkdir(parents=True, exist_ok=True)
            labels, core_mask = next(chunks) if row_count else empty_chunk
            own_rows = None
            if representatives is not None:
                own_rows = representatives - start_row
                own_rows = own_rows[(own_rows >= 0) & (own_rows < row_count)]
            start_row += row_count
            task = dask.delayed(write_labeled_file)
            tasks.append(task(self._get_part(relative_path), path, labels, core_mask, own_rows))
        dask.compute(*tasks)

    def _get_part(self, relative_path: Path) -> Any:
        return self._persisted_parts.get(relative_path, self.parts[relative_path])


@contextmanager
def open_remote(address: str, path: Path, name: str) -> Iterator[RemoteDirectoryReader]:
    reader = RemoteDirectoryReader(path, name)
    with Client(address):
        yield reader
