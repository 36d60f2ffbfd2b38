"""Estimate whether an input must be partitioned, and how large its partitions may be."""

import contextlib
import math
from typing import NamedTuple, Self

import numpy as np

from gpudbscan.devices.context import ExecutionContext
from gpudbscan.devices.cpu import CPU
from gpudbscan.devices.gpus import open_gpu, parse_gpu_ordinal
from gpudbscan.errors import GpuError, MemoryLimitError
from gpudbscan.index.dense.ratio_generator import PANEL_COLUMN_BYTES
from gpudbscan.index.tree.memory import estimate_fit_bytes
from gpudbscan.inputs.arrays import Array, get_array_module, is_on_gpu
from gpudbscan.inputs.validation import Settings
from gpudbscan.metrics.registry import collect_metric_parameters, get_traits
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.partitioned.proximity import MAX_AXES
from gpudbscan.partitioned.request import FitRequest
from gpudbscan.planning.costs import LOW_DIMENSION_MAX_COLUMNS

INDEXED_PARTITIONS = 3  # the most that a task indexes: its own rows, a batch of halos, and the best cores so far
PARTITION_COPIES = 8  # that a task holds beside the index, while it loads, selects and concatenates rows
FRAGMENT_BYTES = 1500  # of the driver's memory, for each chunk's fragment of each partition
DENSE_INDEX_MIN_BYTES = 20 << 20  # what the dense index needs for a few rows
UNCHECKED_GPU_BYTES = 1 << 30  # assumed to fit on a GPU, to avoid initializing one only to query its memory
MIN_PARTITION_ROWS = 512  # each pair of partitions may cost a task
MAX_PARTITION_ROWS = 1 << 27  # an index of `INDEXED_PARTITIONS` partitions has 32-bit slots
MAX_LOCAL_CONCURRENCY = 8  # tasks at once on one machine: the copying around an index uses only one thread each
MIN_CONCURRENT_PARTITION_ROWS = 1 << 18  # threads with smaller partitions mostly wait for the GIL


def get_memory_budget(settings: Settings, include_gpu: bool = True) -> int:
    """Return the bytes of working memory: the smaller of the host's and the GPU's, if `settings` allow a GPU."""
    if settings.max_memory:
        return settings.max_memory
    budget = CPU.get_memory_budget()
    if include_gpu and settings.device != "cpu":
        ordinal = parse_gpu_ordinal(settings.device)
        with contextlib.suppress(GpuError), open_gpu(ordinal).activate() as device:  # the fit reports the error
            budget = min(budget, device.get_memory_budget())
    return budget


class MemoryModel(NamedTuple):
    """The properties of a fit that determine its memory use."""

    row_count: int
    column_count: int
    itemsize: int
    traits: MetricTraits
    copies_rows: bool  # whether the metric makes a float64 copy of the rows
    has_weights: bool
    has_groups: bool
    has_times: bool
    algorithm: str

    @classmethod
    def from_request(cls, request: FitRequest, shape: tuple[int, ...]) -> Self:
        spec, traits = request.spec, get_traits(request.spec.metric)
        parameters = collect_metric_parameters(spec._replace(p=None), traits.name)
        return cls(
            row_count=shape[0],
            column_count=shape[1],
            itemsize=getattr(getattr(request.X, "dtype", None), "itemsize", 8),  # a table usually becomes float64
            traits=traits,
            copies_rows=traits.copies_rows or spec.boxsize is not None or "w" in parameters,
            has_weights=request.sample_weight is not None,
            has_groups=request.groups is not None,
            has_times=request.times is not None,
            algorithm=request.settings.algorithm,
        )

    @property
    def axis_count(self) -> int:
        return self.column_count + self.has_groups + self.traits.is_spherical

    @property
    def tree_axis_count(self) -> int:
        return self.axis_count + self.has_times

    @property
    def prefers_tree(self) -> bool:
        if self.traits.family != "norm" or self.algorithm == "brute":
            return False
        return self.algorithm != "auto" or self.axis_count <= LOW_DIMENSION_MAX_COLUMNS

    @property
    def is_tree_sufficient(self) -> bool:
        """Whether the dense index is never needed. Under cosine, rows of zeros may need it."""
        return self.prefers_tree and not self.traits.has_zero_rows

    @property
    def row_bytes(self) -> int:
        """The size of one point in a partition."""
        return (
            (8 if self.copies_rows else self.itemsize) * self.axis_count + 8 + 8 * (self.has_weights + self.has_times)
        )

    def estimate_unpartitioned_bytes(self, X: Array) -> float:
        """Return the copies that an unpartitioned fit makes of its input, plus a lower bound for its index."""
        is_used_in_place = isinstance(X, get_array_module(X).ndarray) and X.flags.c_contiguous and X.dtype.isnative
        row_bytes = 24 * (self.has_weights + self.has_groups + self.has_times)
        row_bytes += 0 if is_used_in_place else self.column_count * self.itemsize
        row_bytes += 16 * self.axis_count if self.copies_rows else 0
        if self.is_tree_sufficient:
            return self.row_count * row_bytes + estimate_fit_bytes(
                self.row_count, self.tree_axis_count, self.has_weights
            )
        return self.row_count * (row_bytes + 64)

    def estimate_index_bytes(self, partition_rows: int, tree_only: bool) -> float:
        """Return the size of a task's index and labels. `tree_only` means that the dense index is ruled out."""
        indexed_rows = INDEXED_PARTITIONS * partition_rows
        tree_size = estimate_fit_bytes(indexed_rows, self.tree_axis_count, weighted=True) if self.prefers_tree else 0
        panel_row_bytes = (PANEL_COLUMN_BYTES if self.traits.family == "ratio" else 2) * self.column_count
        dense_size = DENSE_INDEX_MIN_BYTES + 32_768 * self.column_count + indexed_rows * (160 + panel_row_bytes)
        return max(tree_size, 0 if tree_only else dense_size) + indexed_rows * 16

    def estimate_task_bytes(self, partition_rows: int, tree_only: bool) -> float:
        is_prepared_in_task = self.copies_rows and not self.traits.is_spherical  # a scaled metric keeps the raw rows
        copy_count = PARTITION_COPIES + INDEXED_PARTITIONS * is_prepared_in_task
        return self.estimate_index_bytes(partition_rows, tree_only) + copy_count * partition_rows * self.row_bytes

    def compute_max_chunk_rows(self, partition_rows: int) -> int:
        """Return how many rows can be validated, prepared and routed in the memory of one task."""
        copy_count = 5 if self.copies_rows or self.traits.normalizes_rows else 2
        routing_bytes = (
            8 * min(self.axis_count, MAX_AXES + 1) + 40 + 40 * (self.has_weights + self.has_groups + self.has_times)
        )
        task_bytes = self.estimate_task_bytes(partition_rows, tree_only=True)
        return max(partition_rows, int(task_bytes / (copy_count * self.row_bytes + routing_bytes)))


def exceeds_memory_budget(model: MemoryModel, X: Array, settings: Settings) -> bool:
    """Return whether an unpartitioned fit cannot fit, or would copy too much before its index could refuse."""
    host_bytes = model.estimate_unpartitioned_bytes(X)
    if host_bytes > get_memory_budget(settings, include_gpu=False):
        return True
    gpu_bytes = host_bytes + (0 if is_on_gpu(X) else model.row_count * model.column_count * model.itemsize)
    return not settings.max_memory and gpu_bytes > UNCHECKED_GPU_BYTES and gpu_bytes > get_memory_budget(settings)


class PartitionSizes(NamedTuple):
    max_partition_rows: int  # also the limit for a batch of halos
    max_chunk_rows: int
    concurrency: int  # tasks at once on one device
    task_settings: Settings


def choose_partition_sizes(
    model: MemoryModel, settings: Settings, budget: float, concurrency: int, threads_per_task: int
) -> PartitionSizes:
    """Choose the largest partitions with which `concurrency` tasks fit in `budget` bytes.

    Smaller partitions need less memory each, but the driver tracks a fragment of every partition in every chunk.
    """
    row_count = model.row_count
    tree_only = model.is_tree_sufficient and budget < 8 * concurrency * DENSE_INDEX_MIN_BYTES

    def estimate_total_bytes(partition_rows: int) -> float:
        fragment_count = row_count / partition_rows * row_count / model.compute_max_chunk_rows(partition_rows)
        return concurrency * model.estimate_task_bytes(partition_rows, tree_only) + FRAGMENT_BYTES * fragment_count

    candidates = np.geomspace(min(row_count, MIN_PARTITION_ROWS), min(row_count, MAX_PARTITION_ROWS), 1000)
    total_bytes = {rows: estimate_total_bytes(rows) for rows in np.unique(candidates.round().astype(int)).tolist()}
    partition_rows = max((rows for rows, size in total_bytes.items() if size <= budget), default=None)
    if partition_rows is None:
        required_bytes = math.ceil(min(total_bytes.values()))
        consumer = f"a partitioned fit of {row_count:,} rows"
        origin = "max_memory" if settings.max_memory else "max_memory=None: a fraction of free memory"
        raise MemoryLimitError(
            f"{consumer} needs at least {required_bytes:,} bytes, "
            f"but the memory budget is {budget:,.0f} bytes ({origin})",
            required_bytes=required_bytes,
            consumer=consumer,
        )
    task_settings = Settings(
        device=settings.device,
        algorithm="tree" if tree_only else settings.algorithm,
        n_jobs=threads_per_task,
        max_memory=math.ceil(model.estimate_index_bytes(partition_rows, tree_only)),
        progress=False,
    )
    return PartitionSizes(
        max_partition_rows=partition_rows,
        max_chunk_rows=model.compute_max_chunk_rows(partition_rows),
        concurrency=concurrency,
        task_settings=task_settings,
    )


def plan_local_partitions(model: MemoryModel, settings: Settings) -> PartitionSizes:
    """Choose the partition size on one machine, and how many tasks run at once."""
    budget = get_memory_budget(settings)
    thread_count = ExecutionContext(n_jobs=settings.n_jobs).thread_count
    serial_sizes = choose_partition_sizes(model, settings, budget, 1, thread_count)
    max_concurrency = serial_sizes.max_partition_rows // MIN_CONCURRENT_PARTITION_ROWS
    concurrency = min(MAX_LOCAL_CONCURRENCY, thread_count, max_concurrency)
    if concurrency > 1 and model.is_tree_sufficient:
        with contextlib.suppress(MemoryLimitError):
            return choose_partition_sizes(model, settings, budget, concurrency, thread_count // concurrency)
    return serial_sizes
