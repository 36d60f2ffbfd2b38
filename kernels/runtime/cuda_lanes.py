"""The primitives of `lanes` on a GPU, where 32 lanes are one warp and each lane's value is a plain scalar.

Numba widens int32 scalars to int64 in arithmetic, so whatever depends on a lane's width casts first. Each primitive
emits its instructions directly, which compiles much faster than a device function. Only `cuda_entry` imports this.
"""

# mypy: disable-error-code="attr-defined, call-arg"
# mypy reads the `numba.cuda` that Numba bundles, which numba-cuda replaces as Python starts.

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import core_models, intrinsic, register_model

from gpudbscan.kernels.runtime.cuda_emitters import (
    I1,
    I32,
    I64,
    SHUFFLE_BUTTERFLY,
    VOID,
    Emitter,
    call_libdevice,
    emit_access,
    emit_add,
    emit_ballot,
    emit_call,
    emit_fence,
    emit_fetch_add,
    emit_shuffle,
    get_lane_id,
    is_own_lane_set,
    make_extremum_emitter,
    primitive,
    sync_warp,
)
from gpudbscan.kernels.runtime.cuda_loops import LoopIterator, emit_loop_iterator
from gpudbscan.kernels.runtime.cuda_masks import MASK
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.numba_types import (
    RecordType,
    emit_opaque_copy,
    emit_state,
    make_state_type,
    mark_invariant,
)

LANES_ARE_THREADS = True
compile_device_function = cuda.jit(device=True, forceinline=True, debug=False, opt=True, lto=False)
register_model(RecordType)(core_models.RecordModel)


def make_conversion(target_type: Any) -> Any:
    return primitive(lambda _, value: target_type(target_type))(lambda context, builder, signature, value: value)


def make_binary_primitive(emit: Emitter) -> Any:
    return primitive(lambda _, x, y: x(x, x))(lambda context, builder, signature, x, y: emit(builder, x, y))


def make_reduction(combine: Emitter) -> Any:
    """Both lanes of a pair combine the same two values, and `combine` commutes, so all lanes end with equal bits."""

    @primitive(lambda _, values: values(values))
    def reduce(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        for distance in 16, 8, 4, 2, 1:
            values = combine(builder, values, emit_shuffle(builder, values, I32(distance), SHUFFLE_BUTTERFLY))
        return values

    return reduce


emit_maximum, emit_minimum = make_extremum_emitter(">"), make_extremum_emitter("<")
maximum, minimum, accumulate = map(make_binary_primitive, (emit_maximum, emit_minimum, emit_add))
reduce_max, reduce_min, reduce_sum = map(make_reduction, (emit_maximum, emit_minimum, emit_add))
reduce_partial_sums, reduce_partial_maxima = reduce_sum, reduce_max
to_mask, to_int32, to_index = make_conversion(MASK), make_conversion(types.int32), make_conversion(types.int32)
make_state = primitive(lambda _, fields: make_state_type(fields, field_bytes=8)(fields))(emit_state)


@primitive(lambda _, record: record(record))
def copy_opaque(context: Any, builder: Any, signature: Any, record: Any) -> Any:
    return emit_opaque_copy(context, builder, signature.return_type, record, constraint="l")


@primitive(lambda _, index: types.int32(types.int32))
def prevent_hoisting(context: Any, builder: Any, signature: Any, index: Any) -> Any:
    return builder.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [index], side_effect=True)


def get_lane_pointer(builder: Any, array: Any, index: Any) -> Any:
    return builder.gep(array, [builder.add(index, builder.zext(get_lane_id(builder), I64))], inbounds=True)


@primitive(lambda _, array, index: array.dtype(array, types.int64))
def load(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return builder.load(get_lane_pointer(builder, array, index))


@primitive(lambda _, array, index: array.dtype(array, types.int64))
def load_invariant(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return mark_invariant(builder.load(get_lane_pointer(builder, array, index)))


@primitive(lambda _, array, index: array.dtype(array, types.int64))
def read_invariant(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return mark_invariant(builder.load(builder.gep(array, [index], inbounds=True)))


@primitive(lambda _, array, index, values: types.none(array, types.int64, array.dtype))
def store(context: Any, builder: Any, signature: Any, array: Any, index: Any, values: Any) -> None:
    builder.store(values, get_lane_pointer(builder, array, index))


@primitive(lambda _, value: value(value))
def splat(context: Any, builder: Any, signature: Any, value: Any) -> Any:
    return value


@primitive(lambda _, mask, chosen, others: chosen(MASK, chosen, chosen))
def select(context: Any, builder: Any, signature: Any, mask: Any, chosen: Any, others: Any) -> Any:
    return builder.select(is_own_lane_set(builder, mask), chosen, others)


@primitive(lambda _, values, lane, value: values(values, types.int32, values))
def replace_lane(context: Any, builder: Any, signature: Any, values: Any, lane: Any, value: Any) -> Any:
    return builder.select(builder.icmp_unsigned("==", get_lane_id(builder), lane), value, values)


@primitive(lambda _, condition, words, bit: types.int32(types.boolean, types.int32, types.int32))
def set_bit_where(context: Any, builder: Any, signature: Any, condition: Any, words: Any, bit: Any) -> Any:
    return builder.select(condition, builder.or_(words, builder.shl(I32(1), bit)), words)


@primitive(lambda _, values, lane: values(values, types.int32))
def broadcast_lane(context: Any, builder: Any, signature: Any, values: Any, lane: Any) -> Any:
    return emit_shuffle(builder, values, lane)


@primitive(lambda _, value: value(value))
def make_uniform(context: Any, builder: Any, signature: Any, value: Any) -> Any:
    return emit_shuffle(builder, value, I32(0))


@primitive(lambda _, values, lane: values(values, lane))
def get_lane_value(context: Any, builder: Any, signature: Any, values: Any, lane: Any) -> Any:
    return values


@primitive(lambda _, condition: MASK(types.boolean))
def ballot(context: Any, builder: Any, signature: Any, condition: Any) -> Any:
    return emit_ballot(builder, condition)


@primitive(lambda _, partial: MASK(MASK))
def reduce_partial_masks(context: Any, builder: Any, signature: Any, partial: Any) -> Any:
    return emit_ballot(builder, builder.icmp_unsigned("!=", partial, I32(0)))


@primitive(lambda _, x: x(x))
def absolute(context: Any, builder: Any, signature: Any, x: Any) -> Any:
    return call_libdevice(builder, "fabs", x)


@primitive(lambda _, x, y: x(x, x))
def multiply(context: Any, builder: Any, signature: Any, x: Any, y: Any) -> Any:
    return builder.fmul(x, y) if x.type == ir.FloatType() else call_libdevice(builder, "dmul_rn", x, y)


@primitive(lambda _, x, p: x(x, x))
def power(context: Any, builder: Any, signature: Any, x: Any, p: Any) -> Any:
    return call_libdevice(builder, "pow", x, p)


@primitive(lambda _, x: types.float32(types.float32))
def estimate_sqrt(context: Any, builder: Any, signature: Any, x: Any) -> Any:
    """One instruction, where a rounded root calls a subroutine."""
    return emit_call(builder, "llvm.nvvm.sqrt.approx.f", x.type, x)


@primitive(lambda _, x, byte: x(x, types.Integer.from_bitwidth(x.bitwidth)))
def replace_low_byte(context: Any, builder: Any, signature: Any, x: Any, byte: Any) -> Any:
    high_bits = builder.and_(builder.bitcast(x, byte.type), byte.type(-256))
    return builder.bitcast(builder.or_(high_bits, byte), x.type)


@primitive(lambda _, x: types.int32(x))
def get_low_byte(context: Any, builder: Any, signature: Any, x: Any) -> Any:
    bits = builder.bitcast(x, ir.IntType(signature.args[0].bitwidth))
    return builder.zext(builder.trunc(bits, ir.IntType(8)), I32)


@primitive(lambda _, words: types.int32(types.int32))
def count_ones(context: Any, builder: Any, signature: Any, words: Any) -> Any:
    return builder.ctpop(words)


@primitive(lambda _, mask: types.int32(MASK))
def popcount(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    return builder.ctpop(mask)


@primitive(lambda _, mask: types.int32(MASK))
def find_first_lane(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    return builder.ctlz(builder.bitreverse(mask), I1(1))


@primitive(lambda _, mask: types.int32(MASK))
def find_last_lane(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    return builder.sub(I32(LANES - 1), builder.ctlz(mask, I1(1)))


@primitive(lambda _, word: types.int64(types.int64))
def find_highest_bit(context: Any, builder: Any, signature: Any, word: Any) -> Any:
    return builder.sub(I64(63), builder.ctlz(word, I1(1)))


@intrinsic
def count_upwards(typing_context: Any, *bound_types: Any) -> Any:
    """`range`, for a positive step."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
        bounds = [context.cast(builder, value, value_type, index_type) for value, value_type in pairs]
        zero, one = bounds[0].type(0), bounds[0].type(1)
        return emit_loop_iterator(builder, *[[zero, *bounds, one], [*bounds, one], bounds][len(bounds) - 1])

    index_type = types.int32 if set(bound_types) == {types.int32} else types.int64
    return LoopIterator(index_type)(types.StarArgTuple.from_types(bound_types)), lower


@primitive(lambda _, start, stop: LoopIterator(types.int64)(types.int64, types.int64))
def distribute_range(context: Any, builder: Any, signature: Any, start: Any, stop: Any) -> Any:
    return emit_loop_iterator(builder, builder.add(start, builder.zext(get_lane_id(builder), I64)), stop, I64(LANES))


@primitive(lambda _, mask: LoopIterator(types.int32, runs_once=True)(MASK))
def get_own_lanes(context: Any, builder: Any, signature: Any, mask: Any) -> Any:
    stop = builder.select(is_own_lane_set(builder, mask), I32(LANES), I32(0))
    return emit_loop_iterator(builder, get_lane_id(builder), stop, I32(1))


@primitive(lambda _: types.none())
def sync_lanes(context: Any, builder: Any, signature: Any) -> None:
    sync_warp(builder)


@primitive(lambda _, array, index, value: types.none(array, types.int64, array.dtype))
def store_scalar(context: Any, builder: Any, signature: Any, array: Any, index: Any, value: Any) -> None:
    sync_warp(builder)  # a slower lane may not have read the old value yet
    with builder.if_then(builder.icmp_unsigned("==", get_lane_id(builder), I32(0))):
        builder.store(value, builder.gep(array, [index]))
    sync_warp(builder)


@primitive(lambda _, array, index: types.int32(array, types.int64))
def atomic_load(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    value = emit_access(builder, "ld.relaxed.gpu.global.b32", I32, array, index)
    return emit_shuffle(builder, value, I32(0))  # the lanes may have read different values


@primitive(lambda _, array, index, amount: types.int64(array, types.int64, types.int64))
def fetch_add(context: Any, builder: Any, signature: Any, array: Any, index: Any, amount: Any) -> Any:
    return emit_fetch_add(builder, array, index, amount)


@primitive(lambda _, counters, index: types.int64(counters, types.int64))
def count_arrival(context: Any, builder: Any, signature: Any, counters: Any, index: Any) -> Any:
    """The warp syncs extend the first lane's release and acquire to the other lanes."""
    sync_warp(builder)
    emit_fence(builder)
    previous = emit_fetch_add(builder, counters, index, I64(1))
    emit_fence(builder)
    sync_warp(builder)
    return builder.add(previous, I64(1))


@primitive(lambda _, array, index: types.int32(array, types.int64))
def lane_atomic_load(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> Any:
    return emit_access(builder, "ld.relaxed.gpu.global.b32", I32, array, index)


@primitive(lambda _, array, index, value: types.none(array, types.int64, types.int32))
def lane_atomic_store(context: Any, builder: Any, signature: Any, array: Any, index: Any, value: Any) -> None:
    emit_access(builder, "st.relaxed.gpu.global.b32", VOID, array, index, value)


@primitive(lambda _, array, index, old, new: types.boolean(array, types.int64, array.dtype, array.dtype))
def lane_compare_and_swap(
    context: Any, builder: Any, signature: Any, array: Any, index: Any, old: Any, new: Any
) -> Any:
    previous = emit_access(builder, f"atom.relaxed.gpu.global.cas.b{old.type.width}", old.type, array, index, old, new)
    return builder.icmp_unsigned("==", previous, old)


@primitive(lambda _, array, index, amount: types.none(array, types.int64, types.int64))
def lane_atomic_add(context: Any, builder: Any, signature: Any, array: Any, index: Any, amount: Any) -> None:
    emit_access(builder, "atom.relaxed.gpu.global.add.u64", I64, array, index, amount)


@primitive(lambda _, array, index, value: types.none(array, types.int64, array.dtype))
def lane_atomic_min(context: Any, builder: Any, signature: Any, array: Any, index: Any, value: Any) -> None:
    emit_access(builder, f"atom.relaxed.gpu.global.min.s{value.type.width}", value.type, array, index, value)


@primitive(lambda _, array, index: types.none(array, index))
def prefetch(context: Any, builder: Any, signature: Any, array: Any, index: Any) -> None:
    """Emit nothing: other warps run while one waits for memory."""


@primitive(lambda _, array, dtype: types.CPointer(dtype.dtype)(array, dtype))
def view(context: Any, builder: Any, signature: Any, array: Any, dtype: Any) -> Any:
    return builder.bitcast(array, context.get_value_type(signature.return_type))
