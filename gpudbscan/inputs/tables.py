"""The columns of pandas, Polars, Arrow and Dask tables: their types, their names, and the order that those imply."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudbscan.inputs.arrays import decode_arrow_dictionary, is_library_instance
from gpudbscan.inputs.coordinates import find_coordinate_order


def is_table(X: Any) -> bool:
    return hasattr(type(X), "columns")


def check_column_types(X: Any) -> Any:
    """Return `X` in a form whose conversion to NumPy changes no value. Raise TypeError for a column of times.

    Beside a column of numbers, Polars converts a date or a duration to a count in the unit that it is stored in.
    """
    if type(X) is np.ndarray:
        return X
    time_names = []
    if is_library_instance(X, "pandas", "DataFrame"):
        time_names = [name for name, dtype in X.dtypes.items() if dtype.kind in "Mm"]
    elif is_library_instance(X, "polars", "DataFrame"):
        time_names = [name for name, dtype in X.schema.items() if dtype.is_temporal()]
    elif is_library_instance(X, "polars", "Series") and X.dtype == sys.modules["polars"].Struct:
        check_column_types(X.struct.unnest())
    elif is_library_instance(X, "pyarrow", "Table") or is_library_instance(X, "pyarrow", "RecordBatch"):
        if any(is_library_instance(field.type, "pyarrow", "DictionaryType") for field in X.schema):
            X = type(X).from_arrays(list(map(decode_arrow_dictionary, X.columns)), X.column_names)
        time_names = [field.name for field in X.schema if sys.modules["pyarrow"].types.is_temporal(field.type)]
    if time_names:
        raise TypeError(
            f"column {time_names[0]!r} of X holds dates, times or durations; convert it to numbers in the unit of eps, "
            "or remove it from X. For a separate threshold on time, pass it as times, with time_eps"
        )
    return X


def read_column_values(table: Any, index: int) -> np.ndarray:
    """One column of an in-memory table as Python objects, so that nothing is rounded."""
    if hasattr(type(table), "column_names"):
        values = table.column(index).to_pylist()
    else:
        values = getattr(table, "iloc", table)[:, index].to_list()
    return np.array(values, dtype=object)


def get_column_names(X: Any) -> tuple[str, ...] | None:
    """The column names of a table; None for an array, or if no name is a string, as with pandas' default labels."""
    if not is_table(X):
        return None
    names = tuple(X.column_names if hasattr(type(X), "column_names") else X.columns)  # Arrow's `columns` are the data
    return tuple(map(str, names)) if any(isinstance(name, str | tuple) for name in names) else None


def is_longitude_first(names: Sequence[str] | None) -> bool:
    return find_coordinate_order(names) == (1, 0)


def order_coordinate_columns(X: Any) -> Any:
    """`X` as (latitude, longitude) where its column names give the order, and else unchanged. It is idempotent."""
    if not is_longitude_first(get_column_names(X)):
        return X
    if hasattr(type(X), "column_names"):
        return X.select([1, 0])
    return X[list(X.columns)[::-1]]


def align_query_columns(X: Any, training_names: Sequence[str] | None, is_spherical: bool) -> Any:
    """`predict`'s input with its columns in the order of the fit's coordinates, whose table had `training_names`."""
    names = get_column_names(X)
    if is_spherical and find_coordinate_order(names):
        return order_coordinate_columns(X)
    if training_names is None:
        return X
    if names is not None and names != tuple(training_names):
        raise ValueError(
            f"X must have the column names of the fit, in the same order: expected {list(training_names)}, "
            f"got {list(names)}"
        )
    if is_spherical and is_longitude_first(training_names):
        raise ValueError(
            f"the fit's columns {list(training_names)} had the longitude first, so the column order of an unnamed X "
            "is ambiguous; pass a table with those column names"
        )
    return X
