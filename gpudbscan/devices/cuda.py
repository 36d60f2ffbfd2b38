"""A CUDA GPU: CuPy arrays, and kernels that CuPy launches on its current stream. `gpus.open_gpu` makes one."""

import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from gpudbscan.devices import process_state
from gpudbscan.devices.base import DEFAULT_VARIANT, SLICE_SECONDS, Device, make_packer
from gpudbscan.devices.compilation import KernelNotCompiledError, KernelRequest, is_unavailable
from gpudbscan.devices.context import DEFAULT_CONTEXT, ExecutionContext
from gpudbscan.errors import GpuError
from gpudbscan.inputs.arrays import Array, to_array, to_cupy, use_gpu
from gpudbscan.kernels.dense.filters import Panels
from gpudbscan.kernels.dense.scheduling import Batch
from gpudbscan.kernels.runtime import cuda_launch
from gpudbscan.kernels.runtime.binding import narrow_variant
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.records import Stage, get_element_type, get_parameters, is_record
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.kernels.sorting import rank_value

# Per multiprocessor, in microseconds of one CPU core. A multiprocessor is faster than a core, so a launch up to this
# ends within a fraction of a second, and is only queued.
MAX_ASYNC_WORK_MICROSECONDS = 100_000
WARPS_PER_PROCESSOR = 64
MAX_BATCH_BYTES = 512 << 20  # the bitmap of a whole round of the dense index
OUT_OF_MEMORY_STATUS = 2  # in both the driver and the runtime API
ITEM_RANGE = struct.Struct("=qq")


class GpuProperties(NamedTuple):
    ordinal: int
    model: str
    architecture: int  # 90 for compute capability 9.0
    multiprocessor_count: int
    memory: int  # bytes
    identity: object  # of the GPU and its driver


def get_address(array: Array) -> int:
    return array.data.ptr  # type: ignore[no-any-return]


@cache
def find_checked_fields(owner: Any, real: str) -> list[tuple[int, str, Any]]:
    """Return the index and name of each pointer and record in a record's fields or a stage's arguments.

    The third entry is a record's type, or the dtypes that a pointer accepts; none for an untyped pointer.
    """
    fields = []
    for index, (name, annotation) in enumerate(get_parameters(owner).items()):
        if element := get_element_type(annotation):
            names = {"REAL": [real], "void": [], "uint8": ["uint8", "bool"]}.get(element, [element])
            fields.append((index, name, tuple(map(np.dtype, names))))
        elif is_record(annotation):
            fields.append((index, name, annotation))
    return fields


class Cuda(Device):
    host_cost_ratio = 16.0

    def __init__(self, cupy: ModuleType, properties: GpuProperties) -> None:
        self.xp, self.properties, self.name = cupy, properties, f"cuda:{properties.ordinal}"
        self.parallelism = properties.multiprocessor_count * WARPS_PER_PROCESSOR
        self.filter_speed = (
            4.0 if properties.architecture >= cuda_launch.MIN_TENSOR_CORE_ARCHITECTURE else 0.5
        )  # from peak rates
        self.batch_bytes = min(MAX_BATCH_BYTES, properties.memory // 128)  # a batch's temporaries take 8 times this

    @contextmanager
    def activate(self, context: ExecutionContext = DEFAULT_CONTEXT) -> Iterator[Self]:
        try:
            with super().activate(context), use_gpu(self.properties.ordinal):
                yield self
                self.synchronize()
        except Exception as error:
            self.translate_error(error)
            raise

    def translate_error(self, error: object) -> None:
        """Raise a CUDA failure as MemoryError or GpuError. CuPy raises RuntimeErrors and the two classes named here."""
        if (
            isinstance(error, self.xp.cuda.memory.OutOfMemoryError)
            or getattr(error, "status", None) == OUT_OF_MEMORY_STATUS
        ):
            advice = "free some of it, pass a max_memory, or use device='cpu'"
            raise MemoryError(f"{self.name} ran out of memory ({error}); {advice}") from error  # type: ignore[misc]
        if isinstance(error, RuntimeError | self.xp.cuda.compiler.CompileException) and not isinstance(error, GpuError):
            advice = "run `gpudbscan info --check` in a new process, or use device='cpu'"
            raise GpuError(f"{self.name} failed ({str(error).strip()}); {advice}") from error

    def synchronize(self) -> None:
        stream = self.xp.cuda.get_current_stream()
        if not stream.done:
            stream.synchronize()

    def describe_kernel(self, stage: Stage, variant: Variant) -> KernelRequest:
        from gpudbscan.devices.binaries import get_cubin_name

        variant, architecture = narrow_variant(stage, variant), self.properties.architecture
        name = get_cubin_name(stage, variant, architecture)
        return KernelRequest(stage=stage, variant=variant, architecture=architecture, entry_name=name)

    def predict_later_kernels(self, stage: Stage) -> list[KernelRequest]:
        """The CPU has served these calls so far, so its kernels from the package of `stage` probably follow."""
        package = stage.__module__.rpartition(".")[0]
        return [
            self.describe_kernel(cpu_stage, variant)._replace(is_speculative=True)
            for cpu_stage, variant in process_state.current.cpu_kernels.copy()
            if cpu_stage.__module__.rpartition(".")[0] == package
        ]

    def load_kernel(self, stage: Stage, variant: Variant) -> Any:
        loaded = process_state.current.gpu_kernels
        key = self.properties.ordinal, stage, narrow_variant(stage, variant)
        if key not in loaded:
            import tempfile

            from gpudbscan.devices import binaries

            if is_unavailable((request := self.describe_kernel(stage, variant)).entry_name):
                raise KernelNotCompiledError([request, *self.predict_later_kernels(stage)])
            try:
                with self.progress.compiling(), tempfile.TemporaryDirectory() as directory:
                    path = Path(directory, "kernel.cubin")  # CuPy takes a binary only as a file
                    path.write_bytes(binaries.get_cubin(*key[1:], self.properties.architecture))
                    loaded[key] = self.xp.RawModule(path=str(path)).get_function(stage.__name__)
            except Exception as error:  # three compilers, each with errors of its own
                if getattr(error, "status", None) == OUT_OF_MEMORY_STATUS and isinstance(error, RuntimeError):
                    raise
                raise GpuError(
                    f"the kernel {stage.__name__} could not be built for the {self.properties.model} ({error}); "
                    "reinstall the cuda12 or cuda13 extra with `pip install --upgrade`, or use device='cpu'"
                ) from error
        return loaded.setdefault((self.properties.ordinal, stage, variant), loaded[key])

    def check_arrays(self, owner: Any, values: Sequence[Any], real: str) -> None:
        """A kernel sees only addresses, so it would read any array as a flat one of the type that it declares."""
        for index, name, expected in find_checked_fields(owner, real):
            value = values[index]
            if type(expected) is not tuple:
                if value.words is None:
                    self.check_arrays(expected, [*value.__dict__.values()], real)
            elif value is not None and not (
                isinstance(value, self.xp.ndarray)
                and value.data.device_id == self.properties.ordinal
                and value.flags.c_contiguous
                and (not expected or value.dtype in expected)
            ):
                dtype_name = f"{expected[0]} " if expected else ""
                raise TypeError(f"{owner.__name__} needs {name} as a contiguous {dtype_name}array on {self.name}")

    def launch(
        self, stage: Stage, items: range, *arguments: Any, variant: Variant = DEFAULT_VARIANT, work: float = 1.0
    ) -> None:
        if not items:
            return  # CuPy would launch one block
        key = self.properties.ordinal, stage, variant
        kernel = process_state.current.gpu_kernels.get(key) or self.load_kernel(stage, variant)
        self.check_arrays(stage, arguments, variant.real)
        words = make_packer(stage, get_address)(*arguments)

        def enqueue(part: range) -> None:
            block_count, thread_count = cuda_launch.get_launch_dimensions(stage, len(part))
            parameter = ITEM_RANGE.pack(part.start, part.stop) + words
            # CuPy passes a NumPy array of one element by value.
            kernel((block_count,), (thread_count,), (np.frombuffer(parameter, f"V{len(parameter)}"),))

        async_item_count = int(MAX_ASYNC_WORK_MICROSECONDS * self.properties.multiprocessor_count / work)
        if len(items) <= async_item_count:
            enqueue(items)
        else:
            self.launch_in_slices(enqueue, items, async_item_count // 8)

    def launch_in_slices(self, enqueue: Callable[[range], None], items: range, slice_size: int) -> None:
        """Run items in slices, since a kernel cannot be interrupted. A slice under `parallelism` ends no sooner."""
        done_count = 0
        while done_count < len(items):
            part, start_time = items[done_count : done_count + max(slice_size, self.parallelism)], time.perf_counter()
            enqueue(part)
            self.synchronize()
            slice_size = int(len(part) * min(8.0, SLICE_SECONDS / (time.perf_counter() - start_time + 1e-9)))
            done_count += len(part)
            self.progress.report(done_count / len(items))

    def finish_panel(self, panel: Array, squared_norms: Array, depth: int) -> None:
        tiles = range(len(squared_norms) // LANES)
        self.launch(cuda_launch.convert_to_float16, tiles, depth, panel, squared_norms, work=depth / 100)

    def mark_candidates(self, batch: Batch, max_pair_count: int, panels: Panels) -> None:
        # A multiprocessor holds two thread blocks, so this is at most eight waves of them.
        item_count = min(max_pair_count * cuda_launch.SQUARES_PER_PAIR, self.parallelism // cuda_launch.SQUARE)
        self.launch(
            cuda_launch.mark_candidates,
            range(item_count),
            item_count,
            batch.turn_count,
            batch.pair_count,
            batch.pairs,
            batch.occupancy,
            batch.candidates,
            batch.accepted,
            panels.depth,
            panels.queries,
            panels.targets,
            panels.query_squared_norms,
            panels.target_squared_norms,
            panels.reach,
            panels.accepts,
            panels.accept_reach,
            cuda_launch.get_summation_slack(panels.depth),
        )

    def sort(self, keys: Array) -> Array:
        keys.sort()
        return keys

    def sort_segments(self, values: Array, segment_count: int, length: int) -> Array:
        sorted_values = self.xp.empty_like(values)
        self.launch(rank_value, range(segment_count * length), length, values, sorted_values, work=length / 4000)
        return sorted_values

    def choose_chunk_size(self, count: int, min_size: int, max_size: int) -> int:
        """A warp is slow by itself, so chunks are as small as it takes to occupy every multiprocessor."""
        return min(max_size, max(min_size, 1 << (count // self.parallelism).bit_length() >> 1))

    def copy_to_device(self, array: Array) -> Array:
        return to_cupy(self.properties.ordinal, to_array(array))

    def get_free_memory(self) -> int:
        pool, free = self.xp.get_default_memory_pool(), self.xp.cuda.runtime.memGetInfo()[0]
        available = free + pool.free_bytes()  # the pool releases its free blocks before an allocation fails
        return int(min(available, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else available)
