"""Labeled rows as a sequence of blocks, which a summary reduces without holding more than a few in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from gpudbscan.devices.base import Device
from gpudbscan.devices.cpu import CPU, NUMPY_CPU
from gpudbscan.inputs.arrays import Array
from gpudbscan.kernels.summaries.reductions import ROW_BITS
from gpudbscan.metrics.metric import Points
from gpudbscan.planning.startup import run_or_fall_back

MAX_BLOCK_ROWS = 1 << ROW_BITS
NUMPY_SECONDS_PER_ELEMENT = 5e-8  # of a whole summary
RELATIVE_COMPILE_COST = 0.25  # of a summary's kernels, compared with a fit's


class Block(NamedTuple):
    """Consecutive rows, at most MAX_BLOCK_ROWS of them, on `device`."""

    device: Device
    points: Points
    labels: Array
    core_mask: Array
    start_row: int


Transform = Callable[[Block], Points]


class RowBlocks(ABC):
    @abstractmethod
    def reduce[T](self, task: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        """Merge the results of `task` on all blocks. `merge` must be associative, and must not modify its arguments."""

    @abstractmethod
    def transform(self, function: Transform) -> "RowBlocks":
        """Return these rows with the points that `function` gives. It must treat each row independently."""


def transform_block(block: Block, transforms: tuple[Transform, ...]) -> Block:
    for transform in transforms:
        block = block._replace(points=transform(block))
    return block


@dataclass(frozen=True, kw_only=True)
class LocalBlocks(RowBlocks):
    """Rows in this process. Unless there is only one block, each is read again by every `reduce`."""

    read_block: Callable[[slice], Block]
    row_count: int
    block_rows: int
    transforms: tuple[Transform, ...] = ()

    def reduce[T](self, task: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        starts = range(0, self.row_count, self.block_rows)
        blocks = (self.read_block(slice(start, start + self.block_rows)) for start in starts)
        return reduce(merge, (task(transform_block(block, self.transforms)) for block in blocks))

    def transform(self, function: Transform) -> RowBlocks:
        if self.row_count > self.block_rows:
            return replace(self, transforms=(*self.transforms, function))
        block = transform_block(self.read_block(slice(0, self.row_count)), (function,))
        return replace(self, read_block=lambda rows: block)


def run_on_cpu[T](task: Callable[[Device], T], shape: tuple[int, ...]) -> T:
    """Return `task` of the device, with kernels or with NumPy, that first summarizes rows of `shape`."""
    seconds = shape[0] * shape[1] * NUMPY_SECONDS_PER_ELEMENT
    return run_or_fall_back(
        "cpu", lambda: task(CPU), lambda: task(NUMPY_CPU), seconds, relative_compile_cost=RELATIVE_COMPILE_COST
    )


def run_on_gpu[T](task: Callable[[Device], T], shape: tuple[int, ...], gpu: Device) -> T:
    """As `run_on_cpu`, for rows that are on `gpu` under `device="auto"`. It uses the CPU until `gpu` has kernels."""
    return run_or_fall_back(
        "cuda-resident",
        lambda: task(gpu),
        lambda: run_on_cpu(task, shape),
        shape[0] * shape[1] * NUMPY_SECONDS_PER_ELEMENT,
        relative_compile_cost=RELATIVE_COMPILE_COST,
    )
