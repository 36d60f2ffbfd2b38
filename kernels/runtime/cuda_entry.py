"""Compile a stage to PTX with Numba CUDA, one warp to an item. It needs neither a GPU nor its driver.

The PTX is always for the oldest architecture that we support, and `devices.binaries` assembles it for each GPU.
So every GPU runs the same PTX, which is also what the tests' emulator runs.
"""

# mypy: disable-error-code="attr-defined, call-arg"
# It reads the `numba.cuda` that Numba bundles, which numba-cuda replaces as Python starts.

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from gpudbscan.kernels.runtime.binding import bind_function, copy_function, get_kernel_name
from gpudbscan.kernels.runtime.cuda_launch import MIN_ARCHITECTURE, WARPS_PER_BLOCK
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.numba_types import get_numba_type, unpack_arguments
from gpudbscan.kernels.runtime.records import WORD_BYTES, Stage, get_element_type, get_word_types
from gpudbscan.kernels.runtime.variant import Variant

# Threads per block, and resident blocks per multiprocessor. That is 32 warps, which limits a thread to 64 registers.
# Only the float32 kernels of a fixed dimension fit that without spilling.
LAUNCH_BOUNDS = WARPS_PER_BLOCK * LANES, 32 // WARPS_PER_BLOCK
STAGE: Any = None  # these two are set for each kernel
UNPACK: Any = None


@contextmanager
def import_numba_cuda() -> Iterator[Any]:
    """`numba.cuda`, patched for NumPy 2.5 and for the absence of a driver while it compiles."""
    with global_compiler_lock, ExitStack() as patches:
        if not hasattr(np, "row_stack"):  # NumPy 2.5 dropped it, and numba-cuda 0.30 overloads it as it loads
            patches.enter_context(patch.object(np, "row_stack", lambda tup: np.vstack(tup), create=True))
        from numba import cuda
        from numba.cuda.core.compiler_lock import global_compiler_lock as cuda_compiler_lock

        # A device function asks the driver for the current GPU, though only the kernel's architecture counts.
        device = SimpleNamespace(compute_capability=divmod(MIN_ARCHITECTURE, 10))
        patches.enter_context(cuda_compiler_lock)
        patches.enter_context(patch("numba.cuda.dispatcher.get_current_device", lambda: device))
        yield cuda


def run_warp(words: Any) -> None:
    item, stop, arguments = UNPACK(words)
    if item < stop:
        STAGE(item, *arguments)


@cache
def get_words_type(count: int) -> Any:
    """The Numba type of a struct of 8-byte words. It is one parameter, where a tuple would be many."""
    from numba.cuda.extending import core_models, register_model

    class Words(types.Type):
        pass

    struct = ir.LiteralStructType([ir.IntType(64)] * count)
    register_model(Words)(lambda manager, word_type: core_models.PrimitiveModel(manager, word_type, struct))
    return Words(f"Words{count}")


def make_unpacker(stage: Stage, variant: Variant) -> Any:
    """The primitive that gives a warp its item, the end of the launch's items, and the stage's arguments."""
    from numba.cuda import cgutils

    from gpudbscan.kernels.runtime.cuda_emitters import (
        GLOBAL_MEMORY,
        I32,
        I64,
        emit_shuffle,
        primitive,
        read_special_register,
    )

    record = get_numba_type(stage, variant)
    arguments = types.Tuple([word_type for _, word_type in record.members])

    @primitive(lambda _, words: types.Tuple([types.int32, types.int32, arguments])(words))
    def unpack(context: Any, builder: Any, signature: Any, words: Any) -> Any:
        start, stop, *values = cgutils.unpack_tuple(builder, words)
        # Once all is inlined, this copy dissolves into reads of the parameter.
        memory = cgutils.alloca_once(builder, ir.ArrayType(I64, len(values)))
        for index, (word_type, value) in enumerate(zip(get_word_types(stage), values, strict=True)):
            if get_element_type(word_type):
                global_pointer = builder.inttoptr(value, cgutils.int8_t.as_pointer(GLOBAL_MEMORY))
                value = builder.addrspacecast(global_pointer, cgutils.voidptr_t)
            builder.store(
                value, builder.bitcast(cgutils.gep_inbounds(builder, memory, 0, index), value.type.as_pointer())
            )
        # The shuffle shows the assembler that the whole warp has one item, and so branches as one.
        warp_in_block = emit_shuffle(builder, builder.udiv(read_special_register(builder, "tid.x"), I32(LANES)), I32(0))
        first_in_block = builder.mul(read_special_register(builder, "ctaid.x"), I32(WARPS_PER_BLOCK))
        item = builder.add(builder.add(builder.trunc(start, I32), first_in_block), warp_in_block)
        unpacked = unpack_arguments(context, builder, record, memory, arguments)
        return context.make_tuple(builder, signature.return_type, [item, builder.trunc(stop, I32), unpacked])

    return unpack


def compile_stage(stage: Stage, variant: Variant) -> str:
    """PTX whose one kernel has the stage's name, and takes the words that `cuda_launch` describes."""
    with import_numba_cuda() as cuda:
        from gpudbscan.kernels.runtime import cuda_lanes

        replacements = {"STAGE": bind_function(stage, variant, cuda_lanes), "UNPACK": make_unpacker(stage, variant)}
        entry = copy_function(run_warp, "warp_" + get_kernel_name(stage, variant), replacements)
        bounds = LAUNCH_BOUNDS if variant.dim and variant.real == "float32" else None
        signature = types.void(get_words_type(2 + get_numba_type(stage, variant).size // WORD_BYTES))
        ptx = cuda.compile_ptx(
            entry, signature, debug=False, opt=True, cc=divmod(MIN_ARCHITECTURE, 10), launch_bounds=bounds
        )[0]
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    return ptx.replace(mangled, stage.__name__)
