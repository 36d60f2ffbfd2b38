"""An emulation of the modules `cupy` and `cupyx.scipy.sparse`, and of NVIDIA's driver, with two GPUs."""

import inspect
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import cupy as real_cupy
import numpy as np
import scipy.sparse

from tests.emulation import ptx
from tests.emulation.cupy_array import (
    POISON,
    Device,
    Ufunc,
    busy_ordinals,
    compute,
    copies,
    exposed_allocations,
    ndarray,
    operations,
    record_sync,
    state,
    unwrap,
    wrap,
)

SYNCHRONIZING_FUNCTIONS = {
    "nonzero",
    "flatnonzero",
    "unique",
    "bincount",
}  # the size of the result depends on the values
FUNCTIONS = SYNCHRONIZING_FUNCTIONS | {  # those that act as NumPy's do, within CuPy's signature
    *("zeros", "ones", "full", "arange", "zeros_like", "ones_like", "full_like", "ascontiguousarray", "concatenate"),
    *("stack", "repeat", "where", "searchsorted", "cumsum", "sum", "min", "max", "all", "any", "count_nonzero"),
    *("clip", "diff", "take", "argmin", "argmax", "broadcast_to"),
}
load_kernel = cache(ptx.Kernel)


class LaunchRecord(NamedTuple):
    name: str
    ordinal: int
    block_count: int
    ptx: str
    instruction_count: int  # one for each PTX instruction of each warp
    max_block_instructions: int


@dataclass
class Hardware:
    """The emulated GPUs' settings, which a test may change before its first call."""

    model: str = "Emulated GPU"
    architectures: list = field(default_factory=lambda: [90, 75])
    memory: int = 1 << 30  # bytes; the limit for each array
    cuda: int = field(default_factory=real_cupy.cuda.runtime.runtimeGetVersion)
    status: int = 0  # what cuInit returns
    edit: object = None  # a function from a kernel's name and PTX to modified PTX, for fault injection
    launches: list = field(default_factory=list)  # a LaunchRecord for each
    multiprocessor_count: int = 1
    detects_races: bool = True  # whether the interpreter splits warps at random and logs their writes

    def cuInit(self, flags):
        return self.status

    def cuDeviceGetCount(self, count):
        count[0] = len(self.architectures)
        return 0

    def cuDriverGetVersion(self, version):
        version[0] = self.cuda
        return 0


def restrict_to_cupy_signature(name, function):
    """`function`, for only the arguments that the real one takes."""
    real_object = getattr(real_cupy, name)
    signature = inspect.signature(
        real_object if inspect.isfunction(real_object) else lambda array: None
    )  # Cython's have none

    def call_checked(*arguments, **options):
        signature.bind(*arguments, **options)
        return function(*arguments, **options)

    return call_checked


def forward_to_numpy(name):
    def function(*arguments, **options):
        is_constructor = name in ("zeros", "ones", "full", "arange")
        first = arguments[0] if name in ("concatenate", "stack") else arguments[:1]
        if not is_constructor and not all(isinstance(array, ndarray) for array in first):
            raise TypeError(f"cupy.{name} takes CuPy's arrays")
        result = compute(getattr(np, name), *arguments, **options)
        if name in ("ascontiguousarray", "broadcast_to") and np.may_share_memory(result.host, first[0].host):
            operations[name] -= 1  # a view launches nothing
        if name in SYNCHRONIZING_FUNCTIONS or (name == "where" and len(arguments) == 1):
            record_sync(name)
        return result

    return restrict_to_cupy_signature(name, function)


def asarray(source, dtype=None, order=None):
    if not isinstance(source, ndarray):
        copies["upload"] += 1
        return wrap(np.array(source, dtype, order=order or "K"))
    source = source if source.ordinal == state.devices[-1] else source.copy()
    return source.astype(dtype or source.dtype, order=order or "K", copy=False)


def sort(array, axis=-1, kind=None):
    array = array.copy()
    array.sort(axis, kind)
    return array


def packbits(array):  # CuPy's takes no axis
    return compute(np.packbits, array)


def append(array, values):
    return compute(np.append, asarray(array), asarray(values))


class RawModule:
    """`install` makes it receive PTX in place of a cubin."""

    def __init__(self, hardware, path):
        self.hardware, self.path = hardware, path

    def get_function(self, name):
        text, ordinal = Path(self.path).read_text(), state.devices[-1]
        assert f".target sm_{min(self.hardware.architectures[ordinal], 80)}" in text or ".target sm_75" in text
        kernel = load_kernel(self.hardware.edit(name, text) if self.hardware.edit else text, name)

        def launch(grid, block, arguments, *, shared_mem=0):
            (block_count,), (thread_count,), (parameters,) = grid, block, arguments
            assert state.devices[-1] == ordinal, "on another GPU, CuPy would reload the deleted file"
            assert type(parameters) is np.ndarray and parameters.size == 1
            wrap(np.empty(0))  # marks this GPU as busy
            arrays, seed = list(exposed_allocations[ordinal].values()), len(self.hardware.launches) + 1
            counts = kernel.launch(
                block_count, thread_count, parameters.tobytes(), arrays, seed, self.hardware.detects_races, shared_mem
            )
            record = LaunchRecord(
                name=name,
                ordinal=ordinal,
                block_count=block_count,
                ptx=text,
                instruction_count=counts.instruction_count,
                max_block_instructions=counts.max_block_instructions,
            )
            self.hardware.launches.append(record)

        return launch


class Event:
    """Emulated launches are synchronous, so an event records the host's clock."""

    def record(self):
        self.seconds = time.perf_counter()


class Stream:
    """It queues the copies from pinned memory; all other work is synchronous."""

    def __init__(self):
        self.pending_copies, self.completed_count = [], 0

    def complete_copies(self, copy_count):
        for target, source in self.pending_copies[self.completed_count : copy_count]:
            target[...] = source
        self.completed_count = max(self.completed_count, copy_count)

    @property
    def done(self):
        return state.devices[-1] not in busy_ordinals and not self.pending_copies

    def synchronize(self):
        record_sync("synchronize")
        self.complete_copies(len(self.pending_copies))
        self.pending_copies, self.completed_count = [], 0

    def record(self):
        copy_count = len(self.pending_copies)
        return make_stub(real_cupy.cuda.Event, synchronize=lambda: self.complete_copies(copy_count))


def make_cupy_module(hardware):
    def empty(shape, dtype=float):
        if (size := int(np.prod(shape)) * np.dtype(dtype).itemsize) > hardware.memory:
            raise real_cupy.cuda.memory.OutOfMemoryError(size, 0)
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8).fill(POISON)
        return wrap(array)

    def get_properties(ordinal):
        major, minor = divmod(hardware.architectures[ordinal], 10)
        fields = {"name": hardware.model.encode(), "major": major, "minor": minor, "uuid": bytes([ordinal] * 16)}
        return fields | {"multiProcessorCount": hardware.multiprocessor_count, "totalGlobalMem": hardware.memory}

    def get_attribute(name):
        if name == "matmul":  # a generalized ufunc
            return lambda a, b, out=None: compute(np.matmul, a, b, out=out)
        if isinstance(getattr(real_cupy, name), real_cupy.ufunc):
            return Ufunc(name)
        if name in FUNCTIONS:
            return forward_to_numpy(name)
        raise AttributeError(f"tests/emulation does not implement cupy.{name}; add it, checked against CuPy's source")

    functions = {"empty": empty, "asarray": asarray, "sort": sort, "packbits": packbits, "append": append}
    functions["array"] = lambda source, dtype=None: asarray(source, dtype).copy()
    functions["argsort"] = lambda array, axis=-1, kind=None: array.argsort(axis, kind)
    functions["empty_like"] = lambda array: empty(array.shape, array.dtype)
    functions["from_dlpack"] = lambda producer: producer.array
    functions["asnumpy"] = lambda array: array.get() if isinstance(array, ndarray) else np.asarray(array)
    runtime = make_stub(
        real_cupy.cuda.runtime,
        getDevice=lambda: state.devices[-1],
        getDeviceCount=lambda: len(hardware.architectures),
        getDeviceProperties=get_properties,
        memGetInfo=lambda: (hardware.memory, hardware.memory),
        runtimeGetVersion=real_cupy.cuda.runtime.runtimeGetVersion,
        CUDARuntimeError=real_cupy.cuda.runtime.CUDARuntimeError,
    )
    stream = Stream()
    pool = make_stub(real_cupy.cuda.MemoryPool, free_bytes=lambda: 0, used_bytes=lambda: 0, get_limit=lambda: 0)
    errors = {"memory": real_cupy.cuda.memory, "compiler": real_cupy.cuda.compiler}
    events = {"Event": Event, "get_elapsed_time": lambda start, stop: 1000 * (stop.seconds - start.seconds)}
    attributes = make_stub(
        real_cupy,
        **{name: restrict_to_cupy_signature(name, function) for name, function in functions.items()},
        __version__=real_cupy.__version__,
        ndarray=ndarray,
        RawModule=lambda *, path: RawModule(hardware, path),
        get_default_memory_pool=lambda: pool,
        cuda=make_stub(
            real_cupy.cuda,
            Device=Device,
            runtime=runtime,
            alloc_pinned_memory=bytearray,
            get_current_stream=lambda: stream,
            **errors,
            **events,
        ),
    )
    module = ModuleType("cupy")
    vars(module).update(vars(attributes), __getattr__=get_attribute)
    return module


def make_stub(real_object, **attributes):
    assert all(hasattr(real_object, name) for name in attributes)
    return SimpleNamespace(**attributes)


class csr_matrix:
    def __init__(self, arrays, shape):
        assert all(isinstance(array, ndarray) and array.ndim == 1 for array in arrays)
        self.matrix = scipy.sparse.csr_matrix(unwrap(arrays), shape=shape)
        (self.data, self.indices, self.indptr), self.shape, self.nnz = arrays, shape, len(arrays[0])

    def get(self):
        return self.matrix


def make_sparse_module():
    module = ModuleType("cupyx.scipy.sparse")
    module.csr_matrix, module.issparse = csr_matrix, lambda X: isinstance(X, csr_matrix)
    return module
