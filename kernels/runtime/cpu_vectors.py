"""The CPU's `Lanes`: the Numba type of an LLVM vector, its operators, and the emitters that primitives share."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from gpudbscan.kernels.runtime.lanes import LANES

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)
Emitter = Callable[..., Any]


class Vector(types.Type):
    """The Numba type of 32 lanes."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


def primitive(typer: Callable[..., Any]) -> Callable[[Emitter], Any]:
    """Make a primitive whose result type is `typer(*types)` from `emit(context, builder, signature, *values)`."""

    def define(emit: Emitter) -> Emitter:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(context, builder, signature, *values)
            return context.get_dummy_value() if signature.return_type == types.none else result

        emit.is_primitive = True  # type: ignore[attr-defined]
        type_callable(emit)(lambda _: typer)
        lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return define


def emit_shuffle(builder: Any, vector: Any, positions: range | list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, len(positions))(list(positions)))


def cast_to_lanes(context: Any, builder: Any, value: Any, value_type: Any, target_type: Any) -> Any:
    """Convert `value` to `target_type`. A scalar is cast, and repeated in each lane if that is a vector."""
    if isinstance(value_type, Vector):
        assert value_type == target_type, f"{value_type} is mixed with {target_type}"
        return value
    if not isinstance(target_type, Vector):
        return context.cast(builder, value, value_type, target_type)
    undefined = context.get_value_type(target_type)(ir.Undefined)
    first = builder.insert_element(undefined, context.cast(builder, value, value_type, target_type.dtype), I32(0))
    return emit_shuffle(builder, first, [0] * LANES)


def call_llvm(builder: Any, name: str, *values: Any) -> Any:
    """Call one of LLVM's overloaded intrinsics, whose result has the type of its first operand."""
    value_type = values[0].type
    suffix = (
        f"v{value_type.count}{value_type.element.intrinsic_name}"
        if isinstance(value_type, ir.VectorType)
        else value_type.intrinsic_name
    )
    function_type = ir.FunctionType(value_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}"), values)


def is_float(value: Any) -> bool:
    return not isinstance(getattr(value.type, "element", value.type), ir.IntType)


def make_arithmetic_emitter(name: str) -> Emitter:
    """An addition fuses with a product only if both allow it, and only `multiply` in float32 does."""
    return lambda b, x, y: getattr(b, "f" + name)(x, y, flags=["contract"]) if is_float(x) else getattr(b, name)(x, y)


def make_comparison_emitter(predicate: str) -> Emitter:
    return lambda b, x, y: b.fcmp_ordered(predicate, x, y) if is_float(x) else b.icmp_signed(predicate, x, y)


def make_extremum_emitter(predicate: str) -> Emitter:
    return lambda b, x, y: b.select(make_comparison_emitter(predicate)(b, x, y), x, y)


def define_lanewise_operator(name: Any, emit: Emitter, result: Vector | None = None) -> None:
    """Define the binary function `name` for lanes with lanes, and for lanes with a scalar."""

    def find_vector_type(x: Any, y: Any) -> Vector | None:
        return x if isinstance(x, Vector) else y if isinstance(y, Vector) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = find_vector_type(*signature.args)
        return emit(
            builder,
            *(cast_to_lanes(context, builder, *pair, vector) for pair in zip(values, signature.args, strict=True)),
        )

    type_callable(name)(lambda _: lambda x, y: find_vector_type(x, y) and (result or find_vector_type(x, y)))
    for operand_types in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(name, *operand_types)(lower)


define_lanewise_operator(operator.add, make_arithmetic_emitter("add"))
define_lanewise_operator(operator.sub, make_arithmetic_emitter("sub"))
define_lanewise_operator(operator.truediv, ir.IRBuilder.fdiv)
define_lanewise_operator(operator.and_, ir.IRBuilder.and_)
define_lanewise_operator(operator.or_, ir.IRBuilder.or_)
define_lanewise_operator(operator.rshift, ir.IRBuilder.ashr)
for name, predicate in {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "ge": ">=", "gt": ">"}.items():
    define_lanewise_operator(getattr(operator, name), make_comparison_emitter(predicate), Vector(types.boolean))


def get_vector_pointer(builder: Any, array: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), ir.VectorType(array.type.pointee, LANES).as_pointer())
