"""The functions that emit a warp's NVVM and PTX instructions, from which `cuda_lanes` builds its primitives."""

# mypy: disable-error-code="attr-defined, call-arg"
# mypy reads the `numba.cuda` that Numba bundles, which numba-cuda replaces as Python starts.

from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from gpudbscan.kernels.runtime.lanes import LANES

I1, I32, I64, VOID = ir.IntType(1), ir.IntType(32), ir.IntType(64), ir.VoidType()
FULL_WARP_MASK = I32(-1)
SHUFFLE_INDEX, SHUFFLE_BUTTERFLY, VOTE_BALLOT = I32(0), I32(3), I32(3)  # NVVM's numbers for these modes
GLOBAL_MEMORY = 1  # NVVM's number for that address space
Emitter = Callable[..., Any]


def primitive(typer: Callable[..., Any]) -> Callable[[Emitter], Any]:
    """Make a primitive from `emit(context, builder, signature, *values)`. Its arguments are cast to the signature."""

    def define(emit: Emitter) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(context, builder, signature, *values)
            return context.get_dummy_value() if signature.return_type == types.none else result

        @wraps(typer)  # Numba takes the parameters from the definition
        def definition(typing_context: Any, *argument_types: Any) -> tuple[Any, Emitter]:
            return typer(typing_context, *map(types.unliteral, argument_types)), lower

        return intrinsic(definition)

    return define


def emit_call(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def read_special_register(builder: Any, name: str) -> Any:
    return emit_call(builder, f"llvm.nvvm.read.ptx.sreg.{name}", I32)


def get_lane_id(builder: Any) -> Any:
    return builder.and_(read_special_register(builder, "tid.x"), I32(LANES - 1))


def is_own_lane_set(builder: Any, mask: Any) -> Any:
    return builder.icmp_unsigned("!=", builder.and_(mask, builder.shl(I32(1), get_lane_id(builder))), I32(0))


def sync_warp(builder: Any) -> None:
    emit_call(builder, "llvm.nvvm.bar.warp.sync", VOID, FULL_WARP_MASK)


def emit_shuffle(builder: Any, value: Any, lane: Any, mode: Any = SHUFFLE_INDEX) -> Any:
    """Read a value of 32 or 64 bits from lane `lane`, or in butterfly mode from the lane whose id differs by it."""

    def shuffle_word(word: Any) -> Any:
        operands = FULL_WARP_MASK, mode, word, lane, I32(LANES - 1)
        result = emit_call(builder, "llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([I32, I1]), *operands)
        return builder.extract_value(result, 0)

    if value.type in (I32, ir.FloatType()):
        return builder.bitcast(shuffle_word(builder.bitcast(value, I32)), value.type)
    bits = builder.bitcast(value, I64)
    low, high = (shuffle_word(builder.trunc(builder.lshr(bits, I64(shift)), I32)) for shift in (0, 32))
    return builder.bitcast(
        builder.or_(builder.zext(low, I64), builder.shl(builder.zext(high, I64), I64(32))), value.type
    )


def emit_ballot(builder: Any, condition: Any) -> Any:
    result_type = ir.LiteralStructType([I32, I1])
    votes = emit_call(builder, "llvm.nvvm.vote.sync", result_type, FULL_WARP_MASK, VOTE_BALLOT, condition)
    return builder.extract_value(votes, 0)


def emit_access(
    builder: Any,
    instruction: str,
    result_type: Any,
    array: Any,
    index: Any,
    *values: Any,
    first_lane_only: bool = False,
) -> Any:
    """Emit one PTX instruction on `array[index]`, which the compiler can neither hoist nor remove.

    It names the global state space: after a per-lane loop over a generic address, the assembler assumes that the warp
    may have diverged, which costs every later branch registers and instructions.
    """
    outputs = [] if result_type == VOID else [result_type]
    pointer = builder.addrspacecast(builder.gep(array, [index]), array.type.pointee.as_pointer(GLOBAL_MEMORY))
    inputs = [builder.ptrtoint(pointer, I64), *values]
    operands = [f"${number}" for number in range(len(outputs + inputs))]
    operands[len(outputs)] = f"[{operands[len(outputs)]}]"
    text = f"{instruction} {', '.join(operands)};"
    if first_lane_only:  # by a predicate, since a branch would make the warp diverge
        text = f"{{ .reg .pred first; setp.eq.u32 first, ${len(operands)}, 0; @first {text} }}"
        inputs.append(get_lane_id(builder))
    input_types, letters = [value.type for value in inputs], {I32: "r", I64: "l"}
    constraints = ["=" + letters[output] for output in outputs] + [letters[type_] for type_ in input_types]
    function_type = ir.FunctionType(result_type, input_types)
    return builder.asm(function_type, text, ",".join([*constraints, "~{memory}"]), inputs, side_effect=True)


def emit_fetch_add(builder: Any, array: Any, index: Any, amount: Any) -> Any:
    previous = emit_access(builder, "atom.relaxed.gpu.global.add.u64", I64, array, index, amount, first_lane_only=True)
    return emit_shuffle(builder, previous, I32(0))


def emit_fence(builder: Any) -> None:
    builder.asm(ir.FunctionType(VOID, []), "fence.acq_rel.gpu;", "~{memory}", [], side_effect=True)


def is_float(value: Any) -> bool:
    return not isinstance(value.type, ir.IntType)


def call_libdevice(builder: Any, name: str, *values: Any) -> Any:
    value_type = values[0].type
    return emit_call(builder, f"__nv_{name}{'f' * (value_type == ir.FloatType())}", value_type, *values)


def emit_add(builder: Any, x: Any, y: Any) -> Any:
    return builder.fadd(x, y) if is_float(x) else builder.add(x, y)


def make_extremum_emitter(comparison: str) -> Emitter:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        if is_float(x):
            return call_libdevice(builder, "fmax" if comparison == ">" else "fmin", x, y)
        return builder.select(builder.icmp_signed(comparison, x, y), x, y)

    return emit
