"""The rows of a Dask fit as `RowBlocks`. They stay on the workers, and only per-cluster results travel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate, batched
from typing import Any

import dask
import numpy as np

from gpudbscan.algorithms.row_blocks import (
    MAX_BLOCK_ROWS,
    Block,
    LocalBlocks,
    RowBlocks,
    Transform,
    run_on_cpu,
)
from gpudbscan.algorithms.time_ranges import TimeRanges, compute_time_ranges
from gpudbscan.devices.base import Device
from gpudbscan.devices.context import ExecutionContext
from gpudbscan.devices.cpu import NUMPY_CPU
from gpudbscan.inputs.arrays import to_host
from gpudbscan.inputs.times import TimeRule
from gpudbscan.inputs.validation import check_points
from gpudbscan.metrics.metric import Points
from gpudbscan.partitioned.dask_input import PersistedInput

MERGE_FAN_IN = 4


@dataclass(frozen=True)
class ChunkReduction:
    """What a worker does with one chunk. It is one key of the graph, so its tables are sent once."""

    task: Callable[[Block], Any]
    merge: Callable[[Any, Any], Any]
    transforms: tuple[Transform, ...]
    allows_kernels: bool

    def reduce_chunk(self, X: Any, labels: np.ndarray, core_mask: np.ndarray, start_row: int) -> Any:
        points = to_host(check_points(X, allow_nan=True, allow_rounding=True))
        reduce_on = partial(self.reduce_points, points, labels, core_mask, start_row)
        return run_on_cpu(reduce_on, points.shape) if self.allows_kernels else reduce_on(NUMPY_CPU)

    def reduce_points(
        self, points: np.ndarray, labels: np.ndarray, core_mask: np.ndarray, start_row: int, device: Device
    ) -> Any:

        def read_block(rows: slice) -> Block:
            return Block(
                device=device,
                points=Points(points[rows]),
                labels=np.ascontiguousarray(labels[rows], np.int64),
                core_mask=np.ascontiguousarray(core_mask[rows]),
                start_row=start_row + rows.start,
            )

        blocks = LocalBlocks(
            read_block=read_block, row_count=len(points), block_rows=MAX_BLOCK_ROWS, transforms=self.transforms
        )
        with device.activate(ExecutionContext(n_jobs=1)):
            return blocks.reduce(self.task, self.merge)


@dataclass(frozen=True, kw_only=True)
class DaskBlocks(RowBlocks):
    X: PersistedInput
    labels: Any  # Dask arrays with equal chunks
    core_mask: Any
    allows_kernels: bool
    transforms: tuple[Transform, ...] = ()

    def reduce[T](self, task: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        reduction = ChunkReduction(
            task=task, merge=merge, transforms=self.transforms, allows_kernels=self.allows_kernels
        )
        reduce_chunk = dask.delayed(dask.delayed(reduction, traverse=False).reduce_chunk)
        offsets = [0, *accumulate(self.labels.chunks[0])]
        columns = (array.to_delayed(optimize_graph=False) for array in (self.labels, self.core_mask))
        chunks = zip(self.X.slice_rows(offsets), *columns, offsets, strict=False)
        results = [
            reduce_chunk(*chunk) for chunk, row_count in zip(chunks, self.labels.chunks[0], strict=True) if row_count
        ]
        return merge_results(results, merge)

    def transform(self, function: Transform) -> RowBlocks:
        return replace(self, transforms=(*self.transforms, function))


def merge_results[T](results: list[Any], merge: Callable[[T, T], T]) -> T:
    """Compute lazy `results`, and merge them in order on the workers."""
    while len(results) > 1:
        results = [dask.delayed(reduce)(merge, list(batch)) for batch in batched(results, MERGE_FAN_IN)]
    return results[0].compute()  # type: ignore[no-any-return]


def compute_dask_time_ranges(times: PersistedInput, rule: TimeRule, labels: Any, cluster_count: int) -> TimeRanges:
    compute_chunk = dask.delayed(partial(compute_time_ranges, rule=rule, cluster_count=cluster_count))
    time_chunks = times.slice_rows([0, *accumulate(labels.chunks[0])])
    chunks = zip(time_chunks, labels.to_delayed(optimize_graph=False), labels.chunks[0], strict=True)
    results = [compute_chunk(values, labels=chunk_labels) for values, chunk_labels, row_count in chunks if row_count]
    return merge_results(results, TimeRanges.merge)


def take_dask_rows(values: PersistedInput, rows: np.ndarray) -> np.ndarray:
    """Return `values[rows]` of a Dask input."""
    order = np.argsort(rows)
    offsets = np.cumsum([0, *values.row_counts])
    rows_by_block = np.split(rows[order], np.searchsorted(rows[order], offsets[1:-1]))
    parts = [
        dask.delayed(take_block_rows)(block, block_rows - offset)
        for block, block_rows, offset in zip(values.blocks, rows_by_block, offsets, strict=False)
    ]
    return np.concatenate(dask.compute(*parts))[np.argsort(order)]


def take_block_rows(block: Any, rows: np.ndarray) -> np.ndarray:
    return np.asarray(to_host(getattr(block, "iloc", block)[rows]))
