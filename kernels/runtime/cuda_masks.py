"""The GPU's `Mask`: 32 bits, which Numba does not widen as it widens every integer type to 64 bits.

A 64-bit mask would cost two registers, and two instructions for each operation. Only `cuda_lanes` imports this.
"""

# mypy: disable-error-code="attr-defined, call-arg, name-defined"
# mypy reads the `numba.cuda` that Numba bundles, which numba-cuda replaces as Python starts.

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.cudaimpl import lower, lower_cast
from numba.cuda.extending import core_models, register_model, type_callable
from numba.cuda.typeconv import Conversion

I32 = ir.IntType(32)


class MaskType(types.Type):
    """Integers convert to it implicitly. It converts to none, or Numba's integer operators would claim it."""

    def unify(self, typing_context: Any, other: Any) -> Any:
        return self if isinstance(other, types.Integer) else None

    def can_convert_from(self, typing_context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Integer) else None


MASK = MaskType("Mask")
register_model(MaskType)(lambda manager, mask_type: core_models.PrimitiveModel(manager, mask_type, I32))


@lower_cast(types.Integer, MaskType)
@lower_cast(types.IntegerLiteral, MaskType)
def cast_to_mask(context: Any, builder: Any, from_type: Any, to_type: Any, value: Any) -> Any:
    return context.cast(builder, value, from_type, types.uint32)


@lower_cast(MaskType, types.Integer)
def cast_from_mask(context: Any, builder: Any, from_type: Any, to_type: Any, value: Any) -> Any:
    return context.cast(builder, value, types.uint32, to_type)


def define_binary_operator(function: Any, emit: Callable[..., Any], result_type: Any = MASK) -> None:
    def infer_type(x: Any, y: Any) -> Any:
        return result_type if MASK in (x, y) and all(isinstance(z, MaskType | types.Integer) for z in (x, y)) else None

    def lower_operator(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *(context.cast(builder, *pair, MASK) for pair in zip(values, signature.args, strict=True)))

    type_callable(function)(lambda _: infer_type)
    for operand_types in (MaskType, MaskType), (MaskType, types.Integer), (types.Integer, MaskType):
        lower(function, *operand_types)(lower_operator)


def define_unary_operator(function: Any, emit: Callable[..., Any], result_type: Any = MASK) -> None:
    type_callable(function)(lambda _: lambda x: result_type if x == MASK else None)
    lower(function, MaskType)(lambda context, builder, signature, values: emit(builder, *values))


for name, instruction in {
    "and": "and_",
    "or": "or_",
    "xor": "xor",
    "sub": "sub",
    "lshift": "shl",
    "rshift": "lshr",
}.items():
    for variant_name in f"__{name}__", f"__i{name}__":
        define_binary_operator(getattr(operator, variant_name), getattr(ir.IRBuilder, instruction))
define_binary_operator(operator.eq, lambda builder, x, y: builder.icmp_unsigned("==", x, y), types.boolean)
define_binary_operator(operator.ne, lambda builder, x, y: builder.icmp_unsigned("!=", x, y), types.boolean)
define_unary_operator(operator.neg, ir.IRBuilder.neg)
define_unary_operator(operator.invert, ir.IRBuilder.not_)
define_unary_operator(bool, lambda builder, x: builder.icmp_unsigned("!=", x, I32(0)), types.boolean)
define_unary_operator(operator.not_, lambda builder, x: builder.icmp_unsigned("==", x, I32(0)), types.boolean)
