"""The CPU: NumPy arrays, and Numba kernels on threads that hold no GIL."""

import ctypes
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.devices import process_state
from gpudbscan.devices.base import DEFAULT_VARIANT, SLICE_SECONDS, Device, make_packer
from gpudbscan.devices.cache import has_entry, load_or_build
from gpudbscan.devices.compilation import KernelNotCompiledError, KernelRequest, is_unavailable, may_compile
from gpudbscan.devices.context import active_context
from gpudbscan.devices.host_memory import get_available_memory
from gpudbscan.devices.threads import thread_pool
from gpudbscan.inputs.arrays import Array, to_host
from gpudbscan.kernels.dense.filters import Panels
from gpudbscan.kernels.dense.scheduling import BLOCK_TILES, Batch
from gpudbscan.kernels.runtime.binding import get_kernel_name, narrow_variant
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.kernels.runtime.variant import Variant

WorkQueue = ctypes.c_int64 * 4  # the next item, the unfinished item count, a cancel flag, and the items per batch
NEXT_ITEM, CANCEL_FLAG = 0, 2

CACHE_LINE_BYTES = 64
MIN_POOLED_ELEMENTS = 1 << 14  # smaller arrays come from NumPy directly: `malloc` reuses their pages
MIN_THREAD_WORK_MICROSECONDS = 100  # the work that justifies waking one more thread
BATCH_WORK_MICROSECONDS = 20  # the work that a thread claims at a time
MAX_SERIAL_SORT_KEYS = 1 << 15
UNBOUNDED_BATCH_COUNT = 1 << 62
addressof, get_first_byte = ctypes.addressof, ctypes.c_char.from_buffer


class LoadedKernel(NamedTuple):
    function: Callable[..., int]  # from `cpu_entry`: it returns the unfinished item count
    pack_arguments: Callable[..., bytes]


def get_address(array: Array) -> int:
    try:
        return addressof(get_first_byte(array))  # a third of the time of `array.ctypes`
    except (TypeError, ValueError):  # read-only or empty
        assert array.flags.c_contiguous
        return array.ctypes.data


def get_object_name(stage: Stage, variant: Variant) -> str:
    from gpudbscan.kernels.runtime.cpu_loader import get_target_digest

    return f"cpu-{get_target_digest()}/{get_kernel_name(stage, variant)}.o"


def describe_kernel(stage: Stage, variant: Variant) -> KernelRequest:
    return KernelRequest(stage=stage, variant=variant, architecture=None, entry_name=get_object_name(stage, variant))


def get_object_code(stage: Stage, variant: Variant) -> bytes:
    """Return the kernel of a narrowed variant. Numba is imported only if it is not in the cache."""

    def compile_kernel() -> bytes:
        from gpudbscan.kernels.runtime.cpu_entry import compile_stage

        return compile_stage(stage, variant)

    return load_or_build(get_object_name(stage, variant), compile_kernel)


class Cpu(Device):
    name = "cpu"
    xp = np
    filter_axes_per_cycle = 20  # measured with AVX2, whose peak is 32
    has_symmetric_filter = True
    is_synchronous = True
    matmul_dtype = "float32"

    def __init__(self, compiled: bool) -> None:
        self.compiled = compiled

    @property
    def threads(self) -> int:
        return active_context.get().thread_count

    @property
    def parallelism(self) -> int:  # type: ignore[override]
        return 8 * (self.threads - 1)

    def load_kernel(self, stage: Stage, variant: Variant) -> LoadedKernel:
        kernels, narrowed_variant = process_state.current.cpu_kernels, narrow_variant(stage, variant)
        if (stage, narrowed_variant) not in kernels:
            if is_unavailable((request := describe_kernel(stage, narrowed_variant)).entry_name):
                raise KernelNotCompiledError([request])
            with self.progress.compiling():
                from gpudbscan.kernels.runtime.cpu_loader import load_object_code

                function = load_object_code(get_object_code(stage, narrowed_variant))
            kernel = LoadedKernel(function=function, pack_arguments=make_packer(stage, get_address))
            kernels.setdefault((stage, narrowed_variant), kernel)
        return kernels.setdefault((stage, variant), kernels[stage, narrowed_variant])

    def prefetch_kernels(self, stages: tuple[Stage, ...], variant: Variant) -> None:
        state = process_state.current
        if (stages[0], variant) in state.cpu_kernels or self.threads == 1:
            return
        kernels = (describe_kernel(stage, narrow_variant(stage, variant)) for stage in stages)
        requests = [kernel for kernel in kernels if not has_entry(kernel.entry_name)]
        if requests and state.compiles_in_background and may_compile.get():
            from gpudbscan.devices.background import background_compiler

            background_compiler.submit(requests, requests[0].entry_name)

    def launch(
        self, stage: Stage, items: range, *arguments: Any, variant: Variant = DEFAULT_VARIANT, work: float = 1.0
    ) -> None:
        kernel, pack = process_state.current.cpu_kernels.get((stage, variant)) or self.load_kernel(stage, variant)
        words, item_count = pack(*arguments), len(items)
        if item_count * work < 2 * MIN_THREAD_WORK_MICROSECONDS:
            kernel(words, None, items.start, items.stop)
            return
        thread_count = min(self.threads, item_count, int(item_count * work / MIN_THREAD_WORK_MICROSECONDS))
        batch_size = max(1, min(int(BATCH_WORK_MICROSECONDS / work), item_count // (4 * thread_count)))
        queue = WorkQueue(items.start, item_count, 0, batch_size)
        try:
            # A worker refers to `arguments`, so that they outlive it if this call is interrupted.
            thread_pool.submit(
                lambda: (kernel(words, queue, UNBOUNDED_BATCH_COUNT, items.stop), arguments), thread_count - 1
            )
            batch_count = 16 if work < BATCH_WORK_MICROSECONDS else 1
            slice_start = time.perf_counter()
            while unfinished_count := kernel(words, queue, batch_count, items.stop):
                slice_seconds = time.perf_counter() - slice_start
                slice_start += slice_seconds
                batch_count = max(1, int(batch_count * min(4.0, SLICE_SECONDS / (slice_seconds + 1e-9))))
                self.progress.report(1 - unfinished_count / item_count)
                if queue[NEXT_ITEM] >= items.stop:
                    batch_count = 1
                    time.sleep(0)  # the last worker may need this core
        finally:
            queue[CANCEL_FLAG] = 1

    def mark_candidates(self, batch: Batch, max_pair_count: int, panels: Panels) -> None:
        from gpudbscan.kernels.dense.cpu_filter import mark_candidates

        strips = range(max_pair_count * BLOCK_TILES)
        self.launch(mark_candidates, strips, batch, panels, work=(panels.depth + 16) / 25)

    def sort(self, keys: Array) -> Array:
        """Partition at medians until each thread has a segment, and sort those."""
        if len(keys) <= MAX_SERIAL_SORT_KEYS:
            keys.sort()
            return keys

        def split_at_median(segment: Array) -> tuple[Array, Array]:
            middle = len(segment) // 2
            segment.partition(middle)
            return segment[:middle], segment[middle:]

        segments = [keys]
        while len(segments[0]) > MAX_SERIAL_SORT_KEYS and len(segments) < self.threads:
            segments = [half for halves in self.map(split_at_median, segments) for half in halves]
        self.map(np.ndarray.sort, segments)
        return keys

    def sort_morton_keys(self, keys: Array, row_bits: int) -> Array:
        if len(keys) <= MAX_SERIAL_SORT_KEYS:
            return self.sort(keys)
        from gpudbscan.kernels.tree import cpu_sorting

        chunk_count, bucket_count = 2 * self.threads, cpu_sorting.TOP_BUCKET_COUNT
        sort = cpu_sorting.RadixSort(
            key_count=len(keys),
            row_bits=row_bits,
            chunk_size=-(-len(keys) // chunk_count),
            keys=keys,
            sorted_keys=self.empty(len(keys), np.int64),
            cursors=np.zeros((chunk_count, bucket_count), np.int32),
            stacks=np.empty(len(keys) // 32 + 1, np.int64),
        )
        self.launch(cpu_sorting.count_top_digits, range(chunk_count), sort, work=sort.chunk_size / 700)
        ends = sort.cursors.T.cumsum(dtype=np.int32).reshape(bucket_count, chunk_count).T
        np.subtract(ends, sort.cursors, out=sort.cursors)
        self.launch(cpu_sorting.scatter_top_digits, range(chunk_count), sort, work=sort.chunk_size / 400)
        self.launch(
            cpu_sorting.sort_bucket, range(bucket_count), sort, chunk_count - 1, work=len(keys) / 150 / bucket_count
        )
        return sort.sorted_keys

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        items = list(items)
        return thread_pool.map(function, items, self.threads) if len(items) > 1 else super().map(function, items)

    def empty(self, size: int, dtype: Any) -> Array:
        """Large arrays start on a cache line, so that a lane load touches as few lines as it can.

        They are pooled unless `max_memory` is set, since idle buffers would exceed that limit.
        """
        if size < MIN_POOLED_ELEMENTS:
            return np.empty(size, dtype)
        byte_count = int(size) * np.dtype(dtype).itemsize
        if self.max_memory:
            buffer = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
        else:
            buffer = process_state.current.buffer_pool.allocate(byte_count + CACHE_LINE_BYTES)
        start = -get_address(buffer) % CACHE_LINE_BYTES
        return buffer[start : start + byte_count].view(dtype)

    def copy_to_device(self, array: Array) -> Array:
        return to_host(array)

    def get_free_memory(self) -> int:
        return get_available_memory()


CPU = Cpu(compiled=True)
NUMPY_CPU = Cpu(compiled=False)  # for small calls, and for inputs that have no kernels
