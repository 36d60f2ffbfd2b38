"""The columns that a fit adds to the input's rows, under names that the input does not use."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from gpudbscan.api.hdbscan_result import HdbscanResult
from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.messages import print_to_stderr

if TYPE_CHECKING:
    import pyarrow as pa

    from gpudbscan.api.result import Result

KIND_NAMES = ("noise", "border", "core", "skipped")  # indexed by the kind's code, which LAS output stores
SKIPPED_CODE = KIND_NAMES.index("skipped")
MAX_EXACT_INTEGER = 2**53  # above this, float64 rounds integers


class Labeling:
    """A label and a kind code for every row of the input. A skipped row has the label -1.

    HDBSCAN adds `probabilities`, which are 0 for a skipped row. It has no borders, so its clustered rows are cores.

    `parsed_columns` maps the index of a text column to its values as numbers, for formats that store types.
    After `deduplicate`, a writer copies only the rows of `kept_mask`; `iterate_batches` does that for it.
    """

    def __init__(
        self, reader: TableReader, result: Result | HdbscanResult, parsed_columns: dict[int, np.ndarray] | None = None
    ) -> None:
        self.reader = reader
        self.labels = result.labels
        self.probabilities = result.probabilities if isinstance(result, HdbscanResult) else None
        core_mask = True if isinstance(result, HdbscanResult) else result.core_mask
        self.kind_codes = np.where(result.noise_mask, np.int8(0), np.int8(1) + core_mask)
        self.kind_names: tuple[str, ...] = KIND_NAMES[:SKIPPED_CODE]
        self._parsed_columns = parsed_columns or {}
        self.kept_mask: np.ndarray | None = None
        self.coordinates: np.ndarray | None = None
        if reader.skipped_mask is not None:
            self.labels = _insert_skipped_rows(self.labels, reader.skipped_mask, -1)
            self.kind_codes = _insert_skipped_rows(self.kind_codes, reader.skipped_mask, SKIPPED_CODE)
            self.kind_names = KIND_NAMES
            if self.probabilities is not None:
                self.probabilities = _insert_skipped_rows(self.probabilities, reader.skipped_mask, 0)
        names = ["cluster", "kind"] if self.probabilities is None else ["cluster", "kind", "probability"]
        suffix = _find_unused_suffix(reader.column_names, names)
        self.probability_name = f"probability{suffix}"
        self.cluster_name, self.kind_name = f"cluster{suffix}", f"kind{suffix}"
        if suffix:
            old_names = f"{', '.join(names[:-1])} or {names[-1]}"
            new_names = f"{f'{suffix}, '.join(names[:-1])}{suffix} and {names[-1]}{suffix}"
            print_to_stderr(f"{reader.name} has a {old_names} column, so the new ones are {new_names}.")

    @property
    def parsed_columns(self) -> dict[int, np.ndarray]:
        """A skipped row's cells were not parsed for the fit. If one is not a number, its column stays text."""
        if self.reader.skipped_mask is None:
            return self._parsed_columns
        columns = {column: self.reader.read_exact_numbers(column) for column in self._parsed_columns}
        return {column: values for column, values in columns.items() if values is not None}

    @property
    def exact_parsed_columns(self) -> dict[int, np.ndarray]:
        """The parsed columns in which float64 can have rounded no integer."""
        return {
            column: values for column, values in self.parsed_columns.items() if abs(values).max() < MAX_EXACT_INTEGER
        }

    @property
    def numeric_columns(self) -> dict[str, np.ndarray]:
        """The new columns by name, for a format of fixed-size numbers."""
        columns = {self.cluster_name: self.labels.astype(np.int32), self.kind_name: self.kind_codes.astype(np.uint8)}
        return columns if self.probabilities is None else columns | {self.probability_name: self.probabilities}

    def deduplicate(self, representatives: np.ndarray, coordinates: np.ndarray | None = None) -> None:
        """Keep the rows in no cluster, and `representatives`, which index the unskipped rows as `coordinates` does."""
        skipped_mask = self.reader.skipped_mask
        self.kept_mask, self.coordinates = self.labels < 0, coordinates
        self.kept_mask[representatives if skipped_mask is None else np.flatnonzero(~skipped_mask)[representatives]] = (
            True
        )

    @property
    def output_row_count(self) -> int:
        return len(self.labels) if self.kept_mask is None else int(np.count_nonzero(self.kept_mask))

    def select_kept(self, values: np.ndarray, rows: slice) -> np.ndarray:
        """Return those of `values`, one for each of `rows`, that belong in the output."""
        return values if self.kept_mask is None else values[self.kept_mask[rows]]

    def iterate_batches_with_slices[Batch: Sized](self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, slice]]:
        """Yield each batch of the input's rows with its slice of `labels`."""
        start = stop = 0
        for batch in batches:
            start, stop = stop, stop + len(batch)
            if stop > len(self.labels):
                break
            yield batch, slice(start, stop)
        if stop != len(self.labels):
            self.reader.raise_changed_error()
        self.reader.check_unchanged()

    def iterate_batches(self, replacements: dict[int, np.ndarray] | None = None) -> Iterator[pa.RecordBatch]:
        """Yield the input's rows with the new columns added. `replacements` maps a column index to new values."""
        return self.append_columns(self.reader.iterate_batches(), replacements)

    def append_columns(
        self, batches: Iterable[pa.RecordBatch], replacements: dict[int, np.ndarray] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Add the new columns to `batches`, which hold all of the input's rows in order."""
        import pyarrow as pa

        kind_names = pa.array(self.kind_names)
        for batch, rows in self.iterate_batches_with_slices(batches):
            for column, values in (replacements or {}).items():
                batch = batch.set_column(column, batch.schema.names[column], pa.array(values[rows]))
            batch = batch.append_column(self.cluster_name, pa.array(self.labels[rows]))
            batch = batch.append_column(
                self.kind_name, pa.DictionaryArray.from_arrays(self.kind_codes[rows], kind_names)
            )
            if self.probabilities is not None:
                batch = batch.append_column(self.probability_name, pa.array(self.probabilities[rows]))
            if self.kept_mask is not None:
                batch = batch.filter(self.kept_mask[rows])
            if len(batch) or rows.start == 0:  # the first batch, even if it is empty, gives a writer the schema
                yield batch


def _insert_skipped_rows(values: np.ndarray, skipped_mask: np.ndarray, fill_value: int) -> np.ndarray:
    expanded = np.full(len(skipped_mask), fill_value, values.dtype)
    expanded[~skipped_mask] = values
    return expanded


def _find_unused_suffix(column_names: list[str], new_names: list[str]) -> str:
    used_names = {name.casefold() for name in column_names}
    suffixes = ("" if number == 1 else f"_{number}" for number in count(1))
    return next(suffix for suffix in suffixes if used_names.isdisjoint(name + suffix for name in new_names))
