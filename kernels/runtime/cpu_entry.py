"""Compile a stage into an object file with one C function, which threads share. `cpu_loader` loads it."""

from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from gpudbscan.kernels.runtime import cpu_lanes
from gpudbscan.kernels.runtime.binding import bind_function, copy_function, get_kernel_name
from gpudbscan.kernels.runtime.cpu_lanes import atomic_load, fetch_add, view
from gpudbscan.kernels.runtime.cpu_library import link_callees, redirect_runtime_calls
from gpudbscan.kernels.runtime.cpu_loader import ENTRY_NAME, create_target_machine
from gpudbscan.kernels.runtime.cpu_vectors import I64, primitive
from gpudbscan.kernels.runtime.numba_types import get_numba_type, unpack_arguments
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.kernels.runtime.variant import Variant

NEXT_ITEM, UNFINISHED_COUNT, CANCEL_FLAG, BATCH_SIZE = range(4)  # the int64 words of a launch's queue
MAX_SPIN_COUNT = 200_000  # about 50 microseconds
STAGE: Any = None  # these two are set for each kernel
UNPACK: Any = None

SIGNATURE = types.int64(types.voidptr, types.intp, types.int64, types.int64)


def run_batches(words: Any, queue_address: int, batch_count: int, stop: int) -> int:
    """Run up to `batch_count` batches from the queue at `queue_address`, and return the unfinished item count.

    Once the queue is empty, spin briefly while other threads finish: that is much faster than blocking.
    With no queue, run all the items from `batch_count` to `stop`.
    """
    arguments, queue, queue_int32 = (
        UNPACK(words),
        to_pointer(queue_address),
        view(to_pointer(queue_address), types.int32),
    )
    start, end = batch_count, stop
    for _ in range(batch_count if queue_address else 1):
        if queue_address:
            start = fetch_add(queue, NEXT_ITEM, queue[BATCH_SIZE])
            end = min(start + queue[BATCH_SIZE], stop)
            if start >= stop or atomic_load(queue_int32, 2 * CANCEL_FLAG):
                spins = MAX_SPIN_COUNT
                while (
                    spins
                    and atomic_load(queue_int32, 2 * UNFINISHED_COUNT)
                    and not atomic_load(queue_int32, 2 * CANCEL_FLAG)
                ):
                    spins -= 1
                break
        for item in range(start, end):
            STAGE(item, *arguments)
        if queue_address:
            fetch_add(queue, UNFINISHED_COUNT, start - end)
    return fetch_add(queue, UNFINISHED_COUNT, 0) if queue_address else 0


@primitive(lambda address: types.CPointer(types.int64))
def to_pointer(context: Any, builder: Any, signature: Any, address: Any) -> Any:
    return builder.inttoptr(address, context.get_value_type(signature.return_type))


def make_unpacker(record: Any) -> Any:
    @primitive(lambda words: types.Tuple([field_type for _, field_type in record.members]))
    def unpack(context: Any, builder: Any, signature: Any, words: Any) -> Any:
        # No store can alias a private copy, so its fields stay in registers.
        memory = cgutils.alloca_once(builder, I64, size=record.size // 8)
        cgutils.raw_memcpy(builder, memory, words, I64(record.size), 1)
        return unpack_arguments(context, builder, record, memory, signature.return_type)

    return unpack


def make_entry_module(compiled: Any) -> Any:
    """Return a module whose C function calls `compiled`. Kernels raise nothing, so it ignores the status."""
    context, description = compiled.target_context, compiled.fndesc
    module = context.create_module(ENTRY_NAME)
    parameter_types = list(map(context.get_value_type, SIGNATURE.args))
    entry = ir.Function(module, ir.FunctionType(I64, parameter_types), ENTRY_NAME)
    builder = ir.IRBuilder(entry.append_basic_block())
    callee = context.declare_function(module, description)
    _, result = context.call_conv.call_function(builder, callee, SIGNATURE.return_type, SIGNATURE.args, entry.args)
    builder.ret(result)
    return llvm.parse_assembly(str(module))


def compile_stage(stage: Stage, variant: Variant) -> bytes:
    """Return `run_batches` for one stage as an object file."""
    with global_compiler_lock:
        replacements = {
            "STAGE": bind_function(stage, variant, cpu_lanes),
            "UNPACK": make_unpacker(get_numba_type(stage, variant)),
        }
        entry = copy_function(run_batches, f"run_{get_kernel_name(stage, variant)}", replacements)
        compiled = cpu_lanes.compile_device_function(entry).get_compile_result(SIGNATURE)
        module = make_entry_module(compiled)
        link_callees(module, compiled.library)
        target_machine = create_target_machine()
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization, options.slp_vectorization = True, False  # as Numba sets them
        pass_builder = llvm.create_pass_builder(target_machine, options)
        pass_builder.getModulePassManager().run(module, pass_builder)
        redirect_runtime_calls(module)
        return bytes(target_machine.emit_object(module))
