"""Refuse integers that float64 cannot hold.

Distances are computed in float64, which rounds distinct integers above 2**53 to one value. Such values, as in
timestamps in nanoseconds, would be neighbors at any eps.
"""

from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import Array, get_array_module, get_value_range, is_on_gpu, is_sparse, iterate_row_blocks
from gpudbscan.inputs.tables import is_table, read_column_values

MAX_EXACT_INTEGER = 2**53  # float64 holds every integer up to this magnitude

RoundedValue = tuple[Any, int, int]  # the value as given, its row and its column


def check_integer_precision(source: Any, array: Array, name: str = "X") -> None:
    """Raise InvalidValueError for an integer that float64 rounds. `array` is `source` as a numeric array.

    A list, a table or an object array may have been rounded on its way to `array`, so its own values are compared.
    """
    if is_sparse(array):
        rounded_values = iterate_rounded_sparse_values(array)
    elif has_wide_significand(array.dtype):
        rounded_values = iterate_rounded_values(array)
    elif array.dtype == np.float64 and may_have_been_rounded(source):
        rounded_values = iterate_rounded_source_values(source, array)
    else:
        return
    for value, row, column in rounded_values:
        problem = f"{name} has {value}, which float64 cannot hold exactly,"
        if array.ndim == 1:
            raise InvalidValueError(problem, row=row, advice="pass an int64 array")
        advice = "subtract an offset, such as the column's minimum, in integer arithmetic"
        raise InvalidValueError(problem, row=row, column=column, advice=advice)


def has_wide_significand(dtype: np.dtype) -> bool:
    """Whether it is int64, uint64 or long double."""
    return (dtype.kind in "iu" and dtype.itemsize == 8) or (dtype.kind == "f" and dtype.itemsize > 8)


def may_have_been_rounded(source: Any) -> bool:
    if isinstance(source, np.ndarray):
        return source.dtype.kind != "f"
    return not is_on_gpu(source) and (isinstance(source, list | tuple) or is_table(source))


def exceeds_exact_range(array: Array) -> bool:
    """It is also true if `array` has NaN, which hides the range. 2**53 itself may be a rounded 2**53 + 1."""
    minimum, maximum = get_value_range(array)
    return not -MAX_EXACT_INTEGER < minimum <= maximum < MAX_EXACT_INTEGER


def find_rounded_integers(values: Array) -> Array:
    """The mask of the values of at least 2**53 in magnitude that change on a round trip through float64."""
    xp = get_array_module(values)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(np.float64)
        changed = rounded.astype(values.dtype) != values
    if values.dtype.kind != "f":  # the largest integers round up out of range, and the cast back may saturate
        changed |= rounded >= float(np.iinfo(values.dtype).max)
    return changed & (xp.absolute(rounded) >= float(MAX_EXACT_INTEGER)) & xp.isfinite(rounded)


def iterate_rounded_values(array: Array) -> Iterator[RoundedValue]:
    """The first of each block of rows."""
    if not exceeds_exact_range(array):
        return
    matrix = array.reshape(len(array), -1)
    for rows in iterate_row_blocks(matrix):
        rounded_mask = find_rounded_integers(matrix[rows])
        if rounded_mask.any():
            row, column = divmod(int(rounded_mask.argmax()), matrix.shape[1])
            yield int(matrix[rows.start + row, column]), rows.start + row, column


def iterate_rounded_sparse_values(matrix: Any) -> Iterator[RoundedValue]:
    if has_wide_significand(matrix.dtype):
        entries = matrix.tocoo()
        for index in np.flatnonzero(find_rounded_integers(entries.data)):
            yield entries.data[index], entries.row[index], entries.col[index]


def iterate_rounded_source_values(source: Any, array: np.ndarray) -> Iterator[RoundedValue]:
    """Compare the values of at least 2**53 in magnitude with `source`'s, column by column."""
    if not exceeds_exact_range(array):
        return
    objects = None if is_table(source) else np.asarray(source, dtype=object).reshape(len(array), -1)
    for column, values in enumerate(array.reshape(len(array), -1).T):
        rows = np.flatnonzero((np.abs(values) >= MAX_EXACT_INTEGER) & np.isfinite(values))
        if not len(rows):
            continue
        given_values = read_column_values(source, column) if objects is None else objects[:, column]
        for row in rows.tolist():
            given: Any = given_values[row]
            if not isinstance(given, Number) or int(given_values[row]) != int(values[row]):
                yield given, row, column
