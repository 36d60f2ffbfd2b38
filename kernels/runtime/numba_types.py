"""The Numba types of a stage's arguments and local state, and the lowering that both devices share."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from gpudbscan.kernels.runtime.records import WORD_BYTES, get_element_type, get_parameters
from gpudbscan.kernels.runtime.variant import Variant


class RecordType(types.Record):
    """A record whose fields may be pointers or lanes. It is passed by address, which keeps compilation fast."""

    @property
    def dtype(self) -> Any:
        return np.dtype((np.void, self.size))

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        return "Record", tuple(member for _, member in self.members if isinstance(member, RecordType | types.CPointer))


def get_numba_type(annotation: Any, variant: Variant) -> Any:
    """Convert an annotation to a Numba type. A stage stands for the record of its arguments."""
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    if element := get_element_type(annotation):
        return types.CPointer(getattr(types, {"REAL": variant.real, "void": "uint8"}.get(element, element)))
    fields: list[Any] = []
    offset = 0
    for name, field_annotation in get_parameters(annotation).items():
        field_type = get_numba_type(field_annotation, variant)
        fields.append((name, {"type": field_type, "offset": offset}))
        offset += field_type.size if isinstance(field_type, RecordType) else WORD_BYTES
    return RecordType(fields, offset, aligned=True)


def unpack_arguments(context: Any, builder: Any, record: RecordType, memory: Any, tuple_type: Any) -> Any:
    """Emit the tuple of the fields of the `record` that is stored at `memory`."""
    start = builder.bitcast(memory, context.get_value_type(record))
    values = [context.get_getattr(record, name)(context, builder, record, start, name) for name, _ in record.members]
    return context.make_tuple(builder, tuple_type, values)


def make_state_type(tuple_type: Any, field_bytes: int) -> RecordType:
    """Return the mutable record for a named tuple, none of whose fields is larger than `field_bytes`."""
    fields: list[Any] = [
        (name, {"type": types.unliteral(field_type), "offset": index * field_bytes})
        for index, (name, field_type) in enumerate(zip(tuple_type.fields, tuple_type, strict=True))
    ]
    return RecordType(fields, len(fields) * field_bytes, aligned=False)


def emit_state(context: Any, builder: Any, signature: Any, fields: Any) -> Any:
    """Lower `make_state`. Once every function is inlined, LLVM promotes the stack memory to registers."""
    record = signature.return_type
    memory = cgutils.alloca_once(builder, ir.ArrayType(ir.IntType(64), record.size // WORD_BYTES))
    state = builder.bitcast(memory, context.get_value_type(record))
    for index, ((name, _), value_type) in enumerate(zip(record.members, signature.args[0], strict=True)):
        set_field = context.get_setattr(name, types.none(record, value_type))
        set_field(builder, (state, builder.extract_value(fields, index)))
    return state


def emit_opaque_copy(context: Any, builder: Any, record_type: RecordType, record: Any, constraint: str) -> Any:
    """Lower `copy_opaque`: pass each field through an empty volatile assembly block, in a `constraint` register."""
    word_type, word_count = ir.IntType(64), record_type.size // WORD_BYTES
    memory = cgutils.alloca_once(builder, ir.ArrayType(word_type, word_count))
    source, target = (builder.bitcast(pointer, word_type.as_pointer()) for pointer in (record, memory))
    for index in map(word_type, range(word_count)):
        word = builder.load(builder.gep(source, [index]))
        word = builder.asm(ir.FunctionType(word_type, [word_type]), "", f"={constraint},0", [word], side_effect=True)
        builder.store(word, builder.gep(target, [index]))
    return builder.bitcast(memory, context.get_value_type(record_type))


def mark_invariant(load: Any) -> Any:
    load.set_metadata("invariant.load", load.module.add_metadata([]))
    return load
