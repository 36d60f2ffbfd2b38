"""Encode `groups` as int32 codes into the sorted distinct values, the *keys*.

Two rows get one code only if their values are equal: no conversion may round integers or turn numbers into text.
Codes stay on the GPU if the groups are there. Keys are always a NumPy array, since estimators pickle them.
"""

import datetime
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import Array, get_array_module, is_on_gpu, to_array, to_host, use_device_of
from gpudbscan.inputs.validation import check_column_shape

UNKNOWN_GROUP = -1  # the code of a query's group that the fit did not have
KEY_KINDS = (  # durations come first, since NumPy registers timedelta64 as an integer
    ("durations", (datetime.timedelta, np.timedelta64)),
    ("dates", (datetime.date, np.datetime64)),
    ("numbers", (Number, np.bool_)),
    ("text", str),
    ("bytes", bytes),
)


def to_group_array(groups: Any) -> Array:
    """`groups` as a NumPy or CuPy array in which every value is unchanged. A masked value becomes None."""
    if isinstance(groups, list | tuple):
        return convert_python_values(groups)
    if np.ma.isMaskedArray(groups) and np.ma.is_masked(groups):
        values = np.ma.getdata(groups).astype(object)
        values[np.ma.getmaskarray(groups)] = None
        return values
    return to_array(groups)


def convert_python_values(values: Sequence[Any]) -> np.ndarray:
    """NumPy's own conversion only where all values have one type that it keeps; else an array of objects."""
    types = set(map(type, values))
    if len(types) == 1 and not isinstance(values[0], str | bytes):  # NumPy's strings drop trailing NULs
        array = np.asarray(values)
        if not (types == {int} and array.dtype.kind == "f"):  # int64 and uint64 values promote to float64
            return array
    return np.array(values, dtype=object)


def encode_groups(groups: Any, row_count: int) -> tuple[np.ndarray, Array]:
    """The keys, and each row's index in them."""
    column = to_group_array(groups)
    check_column_shape("groups", column, row_count)
    if is_on_gpu(column):
        return encode_gpu_groups(column)
    if column.dtype.kind in "OT":
        return encode_object_groups(column.tolist())
    check_none_missing(column != column)
    run_starts = np.flatnonzero(np.append(True, column[1:] != column[:-1]))  # groups mostly come in runs
    keys, run_codes = np.unique(column[run_starts], return_inverse=True)
    return keys, np.repeat(run_codes.astype(np.int32), np.diff(run_starts, append=row_count))


def encode_gpu_groups(column: Array) -> tuple[np.ndarray, Array]:
    with use_device_of(column):
        device_keys, codes = get_array_module(column).unique(column, return_inverse=True)
        keys = device_keys.get()
        if (keys != keys).any():
            check_none_missing(column != column)
        return keys, codes.astype(np.int32)


def encode_object_groups(values: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    if any(issubclass(kind, np.number) for kind in set(map(type, values))):
        values = list(map(unwrap_numpy_number, values))
    try:
        distinct = set(values)
        if any(map(is_missing, distinct)):
            check_none_missing(np.array(list(map(is_missing, values))))
        keys = sorted(distinct)
    except TypeError:
        type_names = ", ".join(sorted({type(value).__name__ for value in values}))
        raise TypeError(f"groups must be all numbers or all text; got values of type {type_names}") from None
    code_by_key = {key: code for code, key in enumerate(keys)}
    codes = np.fromiter(map(code_by_key.__getitem__, values), np.int32, len(values))
    return np.fromiter(keys, object, len(keys)), codes


def unwrap_numpy_number(value: Any) -> Any:
    """Python compares an int with a float exactly, whereas NumPy's scalars round the int first."""
    return value.item() if isinstance(value, np.number) and not isinstance(value, np.timedelta64) else value


def is_missing(value: Any) -> bool:
    """Whether it is None, or not equal to itself, like NaN, NaT and pandas' NA."""
    is_equal = value == value
    return value is None or not (isinstance(is_equal, bool | np.bool_) and is_equal)


def check_none_missing(missing_mask: Array) -> None:
    if missing_mask.any():
        raise InvalidValueError("groups is missing", row=int(missing_mask.argmax()), advice="give every row a group")


def merge_group_keys(key_arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The keys of a whole input, from those of its chunks, whose dtypes may differ."""
    kinds = {keys.dtype.kind for keys in key_arrays}
    merged = np.concatenate(key_arrays, dtype=object if len(kinds) > 1 else None)
    return encode_groups(merged, len(merged))[0]


def encode_query_groups(training_keys: np.ndarray | None, groups: Any, row_count: int) -> Array | None:
    """Each row's index in `training_keys`, or UNKNOWN_GROUP; None if the fit had no groups."""
    if (groups is None) != (training_keys is None):
        raise ValueError("predict needs groups if the fit had groups, and only then")
    if training_keys is None:
        return None
    keys, codes = encode_groups(groups, row_count)
    kind = get_key_kind(training_keys[0])
    if get_key_kind(keys[0]) != kind:
        raise TypeError(f"groups must be of the fit's kind, such as {training_keys[0]!r}; got {keys[0]!r}")
    if kind in ("dates", "durations"):  # `tolist` gives another type for each time unit
        training_keys, keys = to_time_array(training_keys, kind), to_time_array(keys, kind)
        common_dtype = np.result_type(training_keys, keys)
        training_keys, keys = training_keys.astype(common_dtype), keys.astype(common_dtype)
    code_by_key = {key: code for code, key in enumerate(training_keys.tolist())}
    translation = np.array([code_by_key.get(key, UNKNOWN_GROUP) for key in keys.tolist()], np.int32)
    with use_device_of(codes):
        return get_array_module(codes).asarray(translation).take(codes)


def get_key_kind(key: Any) -> str:
    return next((name for name, types in KEY_KINDS if isinstance(key, types)), "objects")


def to_time_array(keys: np.ndarray, kind: str) -> np.ndarray:
    """As datetime64 or timedelta64. pandas' scalars convert themselves, since NumPy would drop their nanoseconds."""
    if keys.dtype != object:
        return keys
    values = [key.to_numpy() if hasattr(key, "to_numpy") else key for key in keys]
    return np.array(values, "M8" if kind == "dates" else "m8")


def count_group_sizes(codes: Array) -> np.ndarray:
    """The number of rows with each code, on the host."""
    if not is_on_gpu(codes):
        return np.bincount(codes)
    xp = get_array_module(codes)
    with use_device_of(codes):  # CuPy's `bincount` keeps hundreds of copies of its bins
        sizes = xp.zeros(int(codes.max()) + 1, np.int32)
        xp.add.at(sizes, codes, 1)
    return np.asarray(to_host(sizes))
