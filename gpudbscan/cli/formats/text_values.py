"""Formats Arrow values of any type as text that keeps their meaning, or raises `UnsupportedValueError`."""

import json
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpudbscan.cli.formats.cells import decode_array, is_list_type, is_text_type

# Arrow's calendar has the years -32767 to 32767. Outside them it prints a placeholder or wraps around.
MAX_ABSOLUTE_DAYS = 11_000_000
SECONDS_PER_DAY = 86_400
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# Extension types whose storage value means the same without the type. A pandas period, stored as an ordinal, does not.
SELF_DESCRIBING_EXTENSIONS = ("arrow.uuid", "arrow.json", "arrow.bool8", "arrow.fixed_shape_tensor", "geoarrow.")


class UnsupportedValueError(ValueError):
    """A value has no text form. The message describes the value."""


def format_values(values: pa.Array) -> pa.Array:
    """Return `values` as large strings, with nulls kept: bytes in hexadecimal, lists and structs as JSON."""
    values = decode_array(values)
    data_type = values.type
    if pa.types.is_nested(data_type):
        texts = [None if value is None else json.dumps(value, ensure_ascii=False) for value in convert_to_json(values)]
        return pa.array(texts, pa.large_string())
    if pa.types.is_duration(data_type):
        return join_text(values.cast(pa.int64()).cast(pa.large_string()), f" {data_type.unit}")
    if pa.types.is_interval(data_type):
        return pa.array([value and _format_interval(*value) for value in values.to_pylist()], pa.large_string())
    if pa.types.is_temporal(data_type):
        return _format_times(values)
    if is_text_type(data_type) or pa.types.is_primitive(data_type) or pa.types.is_decimal(data_type):
        return values.cast(pa.large_string())
    return pa.array([None if value is None else value.hex() for value in values.to_pylist()], pa.large_string())


def check_field(field: pa.Field) -> bool:
    """Raise if the type of `field` has no text form. Return whether only some of its values may have none."""
    data_type = field.type
    extension_name = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()  # if it is not registered
    if isinstance(data_type, pa.BaseExtensionType):
        extension_name, data_type = data_type.extension_name, data_type.storage_type
    if extension_name and not extension_name.startswith(SELF_DESCRIBING_EXTENSIONS):
        raise UnsupportedValueError(f"values of type {extension_name}")
    if pa.types.is_union(data_type):
        raise UnsupportedValueError(f"values of type {data_type}")
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    child_results = [check_field(data_type.field(index)) for index in range(data_type.num_fields)]
    return pa.types.is_temporal(data_type) or any(child_results)


def join_text(*parts: pa.Array | str, separator: str = "") -> pa.Array:
    """Concatenate large-string arrays and constants element by element."""
    arguments = (pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, separator))
    return pc.binary_join_element_wise(*arguments)


def _format_interval(months: int, days: int, nanoseconds: int) -> str:
    return f"{months} months {days} days {nanoseconds} ns"


def _format_times(values: pa.Array) -> pa.Array:
    """Dates, times of day and timestamps."""
    data_type = values.type
    ticks = values.view(pa.int32() if data_type.bit_width == 32 else pa.int64())
    ticks_per_second = TICKS_PER_SECOND[getattr(data_type, "unit", "ms")]
    ticks_per_day = 1 if pa.types.is_date32(data_type) else SECONDS_PER_DAY * ticks_per_second
    is_time_of_day = pa.types.is_time(data_type)
    for extreme in pc.min_max(ticks).as_py().values():
        day = (extreme or 0) // ticks_per_day
        if abs(day) > (0 if is_time_of_day else MAX_ABSOLUTE_DAYS):
            raise UnsupportedValueError(f"a {data_type} value outside the calendar ({extreme})")
    if getattr(data_type, "tz", None) is None:
        return values.cast(pa.large_string())
    try:
        local_ticks = pc.local_timestamp(values).view(pa.int64())
    except pa.ArrowInvalid as error:
        raise UnsupportedValueError(f"timestamps in the unknown time zone {data_type.tz!r}") from error
    # Arrow prints an offset in whole minutes. Historical offsets also have seconds, so those times are written in UTC.
    offsets = pc.fill_null(pc.subtract(local_ticks, ticks), 0).to_numpy()
    has_seconds = offsets % (60 * ticks_per_second) != 0
    texts = values.cast(pa.large_string())
    if not has_seconds.any():
        return texts
    return pc.if_else(has_seconds, values.cast(pa.timestamp(data_type.unit, "UTC")).cast(pa.large_string()), texts)


def convert_to_json(values: pa.Array) -> list[Any]:
    """`to_pylist`, but with text for what JSON lacks. Python's own types would overflow or drop nanoseconds."""
    values = decode_array(values)
    data_type = values.type
    items: list[Any]
    if pa.types.is_map(data_type):  # a list of [key, value] pairs
        entry_type = pa.struct([data_type.key_field, data_type.item_field])
        entries = convert_to_json(values.cast(pa.list_(entry_type)))
        return [entry and [list(pair.values()) for pair in entry] for entry in entries]
    if pa.types.is_struct(data_type):
        children = [convert_to_json(child) for child in values.flatten()]
        items = [dict(zip(data_type.names, row, strict=True)) for row in zip(*children, strict=True)]
    elif is_list_type(data_type):
        elements = convert_to_json(values.flatten())
        ends = np.cumsum(pc.fill_null(pc.list_value_length(values), 0).to_numpy()).tolist()
        items = [elements[start:end] for start, end in pairwise([0, *ends])]
    elif pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_boolean(data_type):
        return values.to_pylist()
    else:
        return format_values(values).to_pylist()
    return [item if is_valid else None for item, is_valid in zip(items, values.is_valid().to_pylist(), strict=True)]
