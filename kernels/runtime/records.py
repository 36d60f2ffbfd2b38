"""The types of a stage's arguments: `int`, `float`, the pointers below, and records of these.

Each crosses from the host to a kernel as 8-byte words. The host passes a flat array for a pointer, or None where
the stage does not dereference it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, dataclass_transform

WORD_BYTES = 8

Bytes = Annotated[Any, "uint8"]
Int16s = Annotated[Any, "int16"]
Int32s = Annotated[Any, "int32"]
Masks = Annotated[Any, "uint32"]
Int64s = Annotated[Any, "int64"]
Float64s = Annotated[Any, "float64"]
Reals = Annotated[Any, "REAL"]  # of `Variant.real`
Untyped = Annotated[Any, "void"]  # any dtype; the stage takes a `view`

Stage = Callable[..., None]  # its first parameter is the item's index


@dataclass_transform(eq_default=False)
class Record:
    """A struct of kernel arguments. Its fields are never reassigned, so a device packs it once, into `words`."""

    words: bytes | None = None

    def __init_subclass__(cls) -> None:
        dataclass(cls, eq=False, repr=False)


def get_parameters(owner: Any) -> dict[str, Any]:
    """Return the names and types of a record's fields, or of a stage's parameters after the item."""
    annotations = [(name, annotation) for name, annotation in owner.__annotations__.items() if name != "return"]
    return dict(annotations if isinstance(owner, type) else annotations[1:])


def is_record(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Record)


def get_element_type(annotation: Any) -> str | None:
    """Return the name of a pointer's element type, or None if `annotation` is not a pointer."""
    return getattr(annotation, "__metadata__", [None])[0]


def get_word_types(owner: Any) -> list[Any]:
    """Return the type of each word of a record, or of a stage's arguments."""
    return [
        word_type
        for annotation in get_parameters(owner).values()
        for word_type in (get_word_types(annotation) if is_record(annotation) else [annotation])
    ]
