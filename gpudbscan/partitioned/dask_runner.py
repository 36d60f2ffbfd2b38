"""The runner for Dask. Each stage is persisted on the current client or scheduler, which also retries lost tasks."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np

from gpudbscan.devices.threads import get_core_count
from gpudbscan.inputs.validation import Settings
from gpudbscan.partitioned.dask_input import PersistedInput
from gpudbscan.partitioned.runner import Chunk, Handle, Runner, TaskCall, TaskResult
from gpudbscan.partitioned.sizing import get_memory_budget
from gpudbscan.progress import Progress

MIN_PARTITIONS_PER_THREAD = 2  # so that a slow partition delays a stage little; more would add halos and tasks
MIN_PARTITION_ROWS = 1 << 15  # a smaller partition costs more to schedule than to cluster
WORKER_MEMORY_FRACTION = 0.3  # of a worker's memory limit. Dask starts to spill stored data at 0.6


def get_current_client() -> Any:
    """Return the client that `dask.compute` would use, or None."""
    return getattr(dask.base.get_scheduler(), "__self__", None)


def get_worker_budget(settings: Settings, dask_worker: Any) -> float:
    memory_limit = dask_worker.memory_manager.memory_limit
    default_budget = memory_limit * WORKER_MEMORY_FRACTION if memory_limit and not settings.max_memory else np.inf
    return min(default_budget, get_memory_budget(settings))


def delay_call(call: TaskCall) -> Handle:
    """Pass the handles as flat arguments: `delayed` optimizes each list of them, which is slow and drops their data."""
    list_lengths: dict[str, int | None] = {}
    flat_handles = []
    for name, handles in call.inputs.items():
        list_lengths[name] = len(handles) if isinstance(handles, list) else None
        flat_handles += handles if isinstance(handles, list) else [handles]
    key = f"{call.task_name}-{uuid4()}"
    return dask.delayed(partial(call_with_flat_inputs, call.task, list_lengths))(*flat_handles, dask_key_name=key)


def call_with_flat_inputs(
    task: Callable[..., TaskResult], list_lengths: dict[str, int | None], *flat_values: Any
) -> TaskResult:
    values = iter(flat_values)
    inputs = {
        name: next(values) if length is None else list(islice(values, length)) for name, length in list_lengths.items()
    }
    return task(**inputs)


def drop_output_values(result: TaskResult) -> TaskResult:
    return result._replace(outputs=dict.fromkeys(result.outputs))


def get_output(result: TaskResult, key: Any) -> Any:
    return result.outputs[key]


class DaskRunner(Runner):
    """Its handles are `Delayed` objects. `inputs` has X, and each other per-row argument of the fit."""

    def __init__(
        self, inputs: dict[str, PersistedInput], progress: Progress, min_partition_rows: int = MIN_PARTITION_ROWS
    ) -> None:
        super().__init__(progress)
        self.inputs = inputs
        self.row_count = inputs["X"].shape[0]
        self.min_partition_rows = min_partition_rows
        self.client = get_current_client()
        self.thread_counts = list(self.client.nthreads().values()) if self.client else [get_core_count()]  # per worker
        if not self.thread_counts:  # an adaptive cluster, or one whose workers are still queued
            self.client.submit(int).result()
            self.thread_counts = list(self.client.nthreads().values())
        self.worker_count = len(self.thread_counts)
        preferred_count = MIN_PARTITIONS_PER_THREAD * sum(self.thread_counts)
        self.min_partition_count = max(1, min(preferred_count, self.row_count // min_partition_rows))

    def get_memory_budget(self, settings: Settings) -> float:
        """Return the smallest working memory of any worker, in bytes."""
        if not self.client:
            return get_memory_budget(settings)
        return min(self.client.run(get_worker_budget, settings).values())

    def choose_chunk_offsets(self, max_rows: int) -> list[int]:
        """Split large blocks, and concatenate small ones, because each chunk costs one task per partition."""
        target_rows = self.min_partition_rows * max(self.min_partition_count, self.row_count // max_rows)
        chunk_sizes = [0]
        for block_rows in self.inputs["X"].row_counts:
            for offset in range(0, block_rows, max_rows):
                size = min(max_rows, block_rows - offset)
                if chunk_sizes[-1] + size > max_rows or chunk_sizes[-1] >= target_rows:
                    chunk_sizes.append(0)
                chunk_sizes[-1] += size
        return [0, *accumulate(chunk_sizes)]

    def slice_inputs(self, offsets: list[int]) -> list[Chunk]:
        handles = {name: values.slice_rows(offsets) for name, values in self.inputs.items()}
        return [
            Chunk(start_row=start_row, inputs={name: handles[name][index] for name in handles})
            for index, start_row in enumerate(offsets[:-1])
        ]

    def run_tasks(self, calls: Iterable[TaskCall], call_count: int) -> list[TaskResult]:
        stored_results = dask.persist(*map(delay_call, calls))
        results = dask.compute(*map(dask.delayed(drop_output_values), stored_results))
        lazy_outputs = [
            dask.delayed(get_output)(stored_result, key)
            for stored_result, result in zip(stored_results, results, strict=True)
            for key in result.outputs
        ]
        handles = iter(dask.persist(*lazy_outputs))
        return [result._replace(outputs={key: next(handles) for key in result.outputs}) for result in results]

    def collect_column(self, handles: list[Handle], dtype: Any) -> da.Array:
        chunks = [
            da.from_delayed(handle, (stop - start,), dtype)
            for handle, (start, stop) in zip(handles, pairwise(self.chunk_offsets), strict=True)
        ]
        return da.concatenate(chunks).rechunk((tuple(self.inputs["X"].row_counts),)).persist()
