"""The GPU's loop iterators. Only `cuda_lanes` imports this.

Numba's `range` keeps a 64-bit trip count beside the index and supports either direction, which costs a short loop more
instructions than its body. These iterators only count upwards, in 32 bits where their bounds allow.
"""

# mypy: disable-error-code="attr-defined, call-arg, name-defined"
# mypy reads the `numba.cuda` that Numba bundles, which numba-cuda replaces as Python starts.

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.cudaimpl import lower
from numba.cuda.extending import core_models, register_model

INDEX, STOP, STEP = range(3)


class LoopIterator(types.SimpleIteratorType):
    """Its value points to an index, a stop and a positive step. With `runs_once`, it yields at most one index."""

    def __init__(self, index_type: Any, runs_once: bool = False) -> None:
        self.runs_once = runs_once
        super().__init__(f"LoopIterator({index_type}, {runs_once})", index_type)


@register_model(LoopIterator)
class LoopIteratorModel(core_models.PrimitiveModel):
    def __init__(self, manager: Any, iterator: LoopIterator) -> None:
        super().__init__(manager, iterator, ir.ArrayType(ir.IntType(iterator.yield_type.bitwidth), 3).as_pointer())


def emit_loop_iterator(builder: Any, start: Any, stop: Any, step: Any) -> Any:
    return cgutils.alloca_once_value(builder, cgutils.pack_array(builder, [start, stop, step]))


@lower("iternext", LoopIterator)
@iternext_impl(RefType.UNTRACKED)
def get_next_index(context: Any, builder: Any, signature: Any, values: Any, result: Any) -> None:
    index_pointer, stop_pointer, step_pointer = (
        cgutils.gep_inbounds(builder, values[0], 0, field) for field in (INDEX, STOP, STEP)
    )
    index, stop = builder.load(index_pointer), builder.load(stop_pointer)
    result.set_valid(builder.icmp_signed("<", index, stop))
    result.yield_(index)
    is_last = signature.args[0].runs_once
    builder.store(stop if is_last else builder.add(index, builder.load(step_pointer), flags=["nsw"]), index_pointer)
