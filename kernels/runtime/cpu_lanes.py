"""The primitives of `lanes` on the CPU, where 32 lanes are one LLVM vector.

LLVM splits a generic vector into whatever registers the processor has, so nothing here names an instruction set.
"""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model

from gpudbscan.kernels.runtime.cpu_library import IrCompiler
from gpudbscan.kernels.runtime.cpu_vectors import (
    I1,
    I32,
    I64,
    Emitter,
    Vector,
    call_llvm,
    cast_to_lanes,
    emit_shuffle,
    get_vector_pointer,
    make_arithmetic_emitter,
    make_extremum_emitter,
    primitive,
)
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.numba_types import (
    RecordType,
    emit_opaque_copy,
    emit_state,
    make_state_type,
    mark_invariant,
)

LANES_ARE_THREADS = False
MAX_COUNTERS = 2048
# Kernels allocate nothing and raise nothing.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "pipeline_class": IrCompiler}
INLINE: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compile_device_function = njit(**INLINE, **OPTIONS)


register_model(RecordType)(models.RecordModel)


class LaneIterator(types.SimpleIteratorType):
    """The Numba type of `get_own_lanes`. Its value points to the mask of the remaining lanes."""


LANE_ITERATOR = LaneIterator("LaneIterator", types.int64)
register_model(LaneIterator)(lambda manager, iterator: models.PrimitiveModel(manager, iterator, I64.as_pointer()))


@lower_builtin("iternext", LaneIterator)
@iternext_impl(RefType.UNTRACKED)
def get_next_lane(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    mask = builder.load(values[0])
    result.set_valid(builder.icmp_unsigned("!=", mask, I64(0)))
    result.yield_(builder.cttz(mask, I1(0)))
    builder.store(builder.and_(mask, builder.sub(mask, I64(1))), values[0])


def make_extremum(predicate: str) -> Any:
    @primitive(lambda x, y: x)
    def emit_extremum(context: Any, builder: Any, signature: Any, x: Any, y: Any) -> Any:
        return make_extremum_emitter(predicate)(
            builder, x, cast_to_lanes(context, builder, y, signature.args[1], signature.return_type)
        )

    return emit_extremum


maximum, minimum = make_extremum(">"), make_extremum("<")


def make_reduction(combine: Emitter) -> Any:
    @primitive(lambda values: values.dtype)
    def reduce(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for half in 16, 8, 4, 2, 1:
            low, high = emit_shuffle(builder, values, range(half)), emit_shuffle(builder, values, range(half, 2 * half))
            values = combine(builder, low, high)
        return builder.extract_element(values, I32(0))

    return reduce


reduce_min, reduce_max, reduce_sum = (
    make_reduction(make_extremum_emitter("<")),
    make_reduction(make_extremum_emitter(">")),
    make_reduction(make_arithmetic_emitter("add")),
)


def truncate_to_int32(builder: Any, value: Any) -> Any:
    return value if value.type == I32 else builder.trunc(value, I32)


@primitive(lambda array, index: Vector(array.dtype))
def load(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return builder.load(get_vector_pointer(builder, array, index), align=1)


@primitive(lambda array, index: Vector(array.dtype))
def load_invariant(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return mark_invariant(builder.load(get_vector_pointer(builder, array, index), align=1))


@primitive(lambda array, index: array.dtype)
def read_invariant(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return mark_invariant(builder.load(builder.gep(array, [index])))


@primitive(lambda value: types.int64)
def to_index(context: Any, builder: Any, signature: Any, value: Any) -> Any:
    return context.cast(builder, value, signature.args[0], types.int64)


@primitive(lambda value: types.int64)
def to_mask(context: Any, builder: Any, signature: Any, value: Any) -> Any:
    return builder.zext(context.cast(builder, value, signature.args[0], types.uint32), I64)


@primitive(lambda mask: types.int32)
def to_int32(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    return context.cast(builder, mask, signature.args[0], types.int32)


@primitive(lambda fields: make_state_type(fields, field_bytes=8 * LANES))
def make_state(context: Any, builder: Any, signature: Any, fields: Any) -> Any:
    return emit_state(context, builder, signature, fields)


@primitive(lambda record: record)
def copy_opaque(context: Any, builder: Any, signature: Any, record: Any) -> Any:
    return emit_opaque_copy(context, builder, signature.return_type, record, constraint="r")


@primitive(lambda: types.CPointer(types.int32))
def allocate_counters(context: Any, builder: Any, signature: Any) -> Any:
    """On the CPU only: MAX_COUNTERS uninitialized int32 on the stack."""
    return builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(I32, MAX_COUNTERS)), I32.as_pointer())


@primitive(lambda mask: LANE_ITERATOR)
def get_own_lanes(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    return cgutils.alloca_once_value(builder, context.cast(builder, mask, signature.args[0], types.int64))


@primitive(lambda: types.none)
def sync_lanes(context: Any, builder: Any, signature: Any) -> None:
    """Emit nothing: one thread runs all the lanes."""


@primitive(lambda values, lane, value: values)
def replace_lane(context: Any, builder: Any, signature: Any, values: Any, lane: Any, value: Any) -> Any:
    """A comparison and a blend, since `insertelement` at a variable index goes through memory."""
    vector_type, lane_type, value_type = signature.args
    lane = cast_to_lanes(context, builder, lane, lane_type, Vector(types.int32))
    is_replaced = builder.icmp_unsigned("==", lane.type(list(range(LANES))), lane)
    return builder.select(is_replaced, cast_to_lanes(context, builder, value, value_type, vector_type), values)


@primitive(lambda condition, words, bit: words)
def set_bit_where(context: Any, builder: Any, signature: Any, condition: Any, words: Any, bit: Any) -> Any:
    word = builder.shl(I32(1), context.cast(builder, bit, signature.args[2], types.int32))
    bits = cast_to_lanes(context, builder, word, types.int32, signature.return_type)
    return builder.or_(words, builder.and_(builder.sext(condition, words.type), bits))


@primitive(lambda array, index, values: types.none if values == Vector(array.dtype) else None)
def store(context: Any, builder: Any, signature: Any, array: Any, index: Any, values: Any) -> None:
    builder.store(values, get_vector_pointer(builder, array, index), align=1)


@primitive(lambda value: Vector(types.unliteral(value)))
def splat(context: Any, builder: Any, signature: Any, value: Any) -> Any:
    return cast_to_lanes(context, builder, value, signature.args[0], signature.return_type)


@primitive(lambda mask, chosen, others: chosen)
def select(context: Any, builder: Any, signature: Any, mask: Any, chosen: Any, others: Any) -> Any:
    bits = builder.bitcast(truncate_to_int32(builder, mask), ir.VectorType(I1, LANES))
    return builder.select(
        bits, chosen, cast_to_lanes(context, builder, others, signature.args[2], signature.return_type)
    )


@primitive(lambda values, lane: values.dtype)
def broadcast_lane(context: Any, builder: Any, signature: Any, values: Any, lane: Any) -> Any:
    return builder.extract_element(values, lane)


@primitive(lambda condition: types.int64)
def ballot(context: Any, builder: Any, signature: Any, condition: Any) -> Any:
    return builder.zext(builder.bitcast(condition, I32), I64)


@primitive(lambda x: x)
def absolute(context: Any, builder: Any, signature: Any, x: Any) -> Any:
    return call_llvm(builder, "fabs", x)


@primitive(lambda x, y: x)
def multiply(context: Any, builder: Any, signature: Any, x: Any, y: Any) -> Any:
    value_type = signature.return_type
    may_fuse = getattr(value_type, "dtype", value_type) == types.float32
    return builder.fmul(
        x, cast_to_lanes(context, builder, y, signature.args[1], value_type), flags=["contract"] * may_fuse
    )


@primitive(lambda x, p: x)
def power(context: Any, builder: Any, signature: Any, x: Any, p: Any) -> Any:
    return call_llvm(builder, "pow", x, cast_to_lanes(context, builder, p, signature.args[1], signature.return_type))


@primitive(lambda x: x)
def estimate_sqrt(context: Any, builder: Any, signature: Any, x: Any) -> Any:
    return call_llvm(builder, "sqrt", x)


@primitive(lambda x, byte: x)
def replace_low_byte(context: Any, builder: Any, signature: Any, x: Any, byte: Any) -> Any:
    float_type = signature.return_type
    word_type = types.Integer.from_bitwidth(getattr(float_type, "dtype", float_type).bitwidth)
    bits_type = Vector(word_type) if isinstance(float_type, Vector) else word_type
    high_mask = cast_to_lanes(context, builder, I64(-256), types.int64, bits_type)
    high_bits = builder.and_(builder.bitcast(x, high_mask.type), high_mask)
    low_bits = cast_to_lanes(context, builder, byte, signature.args[1], bits_type)
    return builder.bitcast(builder.or_(high_bits, low_bits), x.type)


@primitive(lambda x: types.int64)
def get_low_byte(context: Any, builder: Any, signature: Any, x: Any) -> Any:
    bits = builder.bitcast(x, ir.IntType(signature.args[0].bitwidth))
    return builder.zext(builder.trunc(bits, ir.IntType(8)), I64)


@primitive(lambda words: words)
def count_ones(context: Any, builder: Any, signature: Any, words: Any) -> Any:
    return call_llvm(builder, "ctpop", words)


@primitive(lambda mask: mask)
def find_first_lane(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    return builder.cttz(mask, I1(1))


@primitive(lambda word: word)
def find_highest_bit(context: Any, builder: Any, signature: Any, word: Any) -> Any:
    return builder.sub(I64(63), builder.ctlz(word, I1(1)))


@primitive(lambda partial, term: partial)
def accumulate(context: Any, builder: Any, signature: Any, partial: Any, term: Any) -> Any:
    return builder.fadd(partial, term, flags=["reassoc", "nsz"])


@primitive(lambda partial: partial)
def reduce_partial_sums(context: Any, builder: Any, signature: Any, partial: Any) -> Any:
    return partial


@primitive(lambda array, index, value: types.none)
def store_scalar(context: Any, builder: Any, signature: Any, array: Any, index: Any, value: Any) -> None:
    builder.store(context.cast(builder, value, signature.args[2], signature.args[0].dtype), builder.gep(array, [index]))


@primitive(lambda array, index: types.int64)
def atomic_load(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return builder.sext(builder.load_atomic(builder.gep(array, [index]), "monotonic", 4), I64)


@primitive(lambda array, index, value: types.none)
def lane_atomic_store(context: Any, builder: Any, signature: Any, array: Any, index: Any, value: Any) -> None:
    builder.store_atomic(truncate_to_int32(builder, value), builder.gep(array, [index]), "monotonic", 4)


@primitive(lambda array, index, old, new: types.boolean)
def lane_compare_and_swap(
    context: Any, builder: Any, signature: Any, array: Any, index: Any, old: Any, new: Any
) -> Any:
    array_type, _, old_type, new_type = signature.args
    old = context.cast(builder, old, old_type, array_type.dtype)
    new = context.cast(builder, new, new_type, array_type.dtype)
    return builder.extract_value(builder.cmpxchg(builder.gep(array, [index]), old, new, "monotonic"), 1)


@primitive(lambda array, index, amount: types.int64)
def fetch_add(context: Any, builder: Any, signature: Any, array: Any, index: Any, amount: Any) -> Any:
    # Ordered, because threads also publish finished work to the caller through it.
    return builder.atomic_rmw("add", builder.gep(array, [index]), amount, "acq_rel")


@primitive(lambda array, index, amount: types.none)
def lane_atomic_add(context: Any, builder: Any, signature: Any, array: Any, index: Any, amount: Any) -> None:
    amount = context.cast(builder, amount, signature.args[2], types.int64)
    builder.atomic_rmw("add", builder.gep(array, [index]), amount, "monotonic")


@primitive(lambda array, index, value: types.none)
def lane_atomic_min(context: Any, builder: Any, signature: Any, array: Any, index: Any, value: Any) -> None:
    value = context.cast(builder, value, signature.args[2], signature.args[0].dtype)
    builder.atomic_rmw("min", builder.gep(array, [index]), value, "monotonic")


@primitive(lambda counters, index: types.int64)
def count_arrival(context: Any, builder: Any, signature: Any, counters: Any, index: Any) -> Any:
    return builder.add(builder.atomic_rmw("add", builder.gep(counters, [index]), I64(1), "acq_rel"), I64(1))


@primitive(lambda array, index: types.none)
def prefetch(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
    hint = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    for_reading, every_cache_level, data = I32(0), I32(3), I32(1)
    address = builder.bitcast(builder.gep(array, [index]), cgutils.voidptr_t)
    builder.call(hint, [address, for_reading, every_cache_level, data])


@primitive(lambda array, dtype: types.CPointer(dtype.dtype))
def view(context: Any, builder: Any, signature: Any, array: Any, dtype: Any) -> Any:
    return builder.bitcast(array, context.get_value_type(signature.return_type))


# One thread runs all iterations of a per-lane loop, and a mask is an int64.
count_upwards = distribute_range = range
get_lane_value, lane_atomic_load = broadcast_lane, atomic_load
make_uniform = prevent_hoisting = reduce_partial_maxima = reduce_partial_masks = reduce_partial_sums
popcount, find_last_lane = count_ones, find_highest_bit
