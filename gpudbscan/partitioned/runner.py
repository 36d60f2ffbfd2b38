"""The interface that executes tasks and stores their outputs. The driver sees only handles and small metadata."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from gpudbscan.progress import Progress

Handle = Any  # a reference to a value that the runner stores for as long as the handle is alive


class TaskResult(NamedTuple):
    """A task's return value. The driver receives it with handles in place of the values of `outputs`."""

    outputs: dict[Any, Any]
    metadata: Any = None


class TaskCall(NamedTuple):
    """A task and its remaining keyword arguments. A task may run twice, so it must not modify them."""

    task: partial[TaskResult]
    inputs: dict[str, Any]  # each is a handle, a list of handles or None

    @property
    def task_name(self) -> str:
        return self.task.func.__name__  # type: ignore[attr-defined]  # mypy reduces `partial` to a callable


class Chunk(NamedTuple):
    """Consecutive rows of the input, not yet validated."""

    start_row: int
    inputs: dict[str, Handle]  # X, and sample_weight and groups if the fit has them


class Runner(ABC):
    row_count: int
    chunk_offsets: list[int]  # set by `split_into_chunks`: the first row of each chunk, then the end of the last
    min_partition_count = 1
    worker_count = 1  # processes

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def split_into_chunks(self, max_rows: int) -> list[Chunk]:
        """Return the input as chunks of at most `max_rows` rows, which are also those of the result."""
        self.chunk_offsets = self.choose_chunk_offsets(max_rows)
        return self.slice_inputs(self.chunk_offsets)

    def choose_chunk_offsets(self, max_rows: int) -> list[int]:
        return [*range(0, self.row_count, max_rows), self.row_count]

    @abstractmethod
    def slice_inputs(self, offsets: list[int]) -> list[Chunk]:
        """Return one chunk for each interval between consecutive row `offsets`."""

    @abstractmethod
    def run_tasks(self, calls: Iterable[TaskCall], call_count: int) -> list[TaskResult]:
        """Run the calls concurrently, and return their results in the order of `calls`."""

    @abstractmethod
    def collect_column(self, handles: list[Handle], dtype: Any) -> Any:
        """Return one array for the user, from one handle per chunk."""
