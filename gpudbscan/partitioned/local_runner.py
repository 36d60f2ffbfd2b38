"""The runner for one machine: a few tasks run at a time, and their outputs are stored in scratch files."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from operator import getitem
from typing import Any

import numpy as np

from gpudbscan.inputs.arrays import get_current_gpu, use_gpu
from gpudbscan.partitioned.runner import Chunk, Handle, Runner, TaskCall, TaskResult
from gpudbscan.partitioned.scratch import ScratchFile, StoredValue
from gpudbscan.progress import Progress


def load_input(handles: Handle | list[Handle] | None) -> Any:
    if handles is None:
        return None
    return [handle() for handle in handles] if isinstance(handles, list) else handles()


class LocalRunner(Runner):
    """Its handles are functions that return the value. `concurrency` tasks run at once.

    `inputs` has X, and each other per-row argument of the fit, as arrays or tables that can be sliced by row.
    """

    def __init__(self, inputs: dict[str, Any], concurrency: int, progress: Progress) -> None:
        super().__init__(progress)
        self.inputs = {name: getattr(values, "iloc", values) for name, values in inputs.items()}
        self.row_count = inputs["X"].shape[0]
        self.concurrency = self.min_partition_count = concurrency
        self.gpu_ordinal = get_current_gpu()
        self.scratch_files = [ScratchFile() for _ in range(concurrency)]  # one per task, so that no write blocks
        self.idle_files = list(self.scratch_files)

    def close(self) -> None:
        for scratch_file in self.scratch_files:
            scratch_file.file.close()

    def slice_inputs(self, offsets: list[int]) -> list[Chunk]:
        chunks = []
        for start, stop in pairwise(offsets):
            handles = {name: partial(getitem, values, slice(start, stop)) for name, values in self.inputs.items()}
            chunks.append(Chunk(start_row=start, inputs=handles))
        return chunks

    def run_task(self, call: TaskCall) -> TaskResult:
        with use_gpu(self.gpu_ordinal):
            result = call.task(**{name: load_input(handles) for name, handles in call.inputs.items()})
        scratch_file = self.idle_files.pop()
        try:
            handles = {key: StoredValue(scratch_file, value) for key, value in result.outputs.items()}
        finally:
            self.idle_files.insert(0, scratch_file)
        return result._replace(outputs=handles)

    def run_tasks(self, calls: Iterable[TaskCall], call_count: int) -> list[TaskResult]:
        results = []
        executor = ThreadPoolExecutor(self.concurrency, "gpudbscan-partition")
        map_calls = executor.map if self.concurrency > 1 else map
        try:
            for result in map_calls(self.run_task, calls):
                results.append(result)
                self.progress.report(len(results) / call_count)
        finally:
            executor.shutdown(cancel_futures=True)
        return results

    def collect_column(self, handles: list[Handle], dtype: Any) -> np.ndarray:
        column = np.empty(self.row_count, dtype)
        for (start, stop), handle in zip(pairwise(self.chunk_offsets), handles, strict=True):
            column[start:stop] = handle()
        return column
