"""A column of equal-length lists, as embeddings are usually stored, is a matrix with one row for each list.

No library is imported here that the input does not come from.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import is_library_instance

NULL_LENGTH = -1
ROW_TYPES = (list, tuple, np.ndarray)


def unpack_list_column(X: Any) -> Any:
    """Return the matrix if `X` is a column of lists or a table of one such column, and any other `X` unchanged."""
    if type(X) is np.ndarray and not X.dtype.hasobject:
        return X
    column = _get_only_column(X)
    if is_library_instance(column, "pandas", "Series"):
        if isinstance(column.dtype, sys.modules["pandas"].ArrowDtype):
            column = sys.modules["pyarrow"].array(column)
        elif column.dtype == object:
            column = column.to_numpy()
    matrix = None
    if is_library_instance(column, "pyarrow", "Array") or is_library_instance(column, "pyarrow", "ChunkedArray"):
        matrix = _unpack_arrow_lists(column)
    elif is_library_instance(column, "polars", "Series"):
        matrix = _unpack_polars_lists(column)
    elif type(column) is np.ndarray and column.ndim == 1:
        matrix = _unpack_objects(column.tolist())
    return X if matrix is None else matrix


def is_list_type(data_type: Any) -> bool:
    """Whether an Arrow type is one of the five list types."""
    pa = sys.modules["pyarrow"]
    return isinstance(
        data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    )


def get_list_lengths(lists: Any) -> np.ndarray:
    """The length of each of Arrow's `lists`, or NULL_LENGTH."""
    import pyarrow.compute as pc

    return pc.list_value_length(lists).fill_null(NULL_LENGTH).to_numpy()


def check_list_lengths(lengths: np.ndarray, width: int | None = None) -> int:
    """Return the length that all lists have, which must be `width` if that is given, and at least 1."""
    width = width or int(lengths[0])
    if (is_invalid := (lengths != width) | (lengths < 1)).any():
        row = int(is_invalid.argmax())
        if lengths[row] < 1:
            problem = "X has a null" if lengths[row] == NULL_LENGTH else "X has an empty list"
            raise InvalidValueError(problem, row=row, advice="drop that row or fill it in")
        advice = f"every list must have the length of the first, {width}"
        raise InvalidValueError(f"X has a list of length {lengths[row]}", row=row, advice=advice)
    return width


def _get_only_column(X: Any) -> Any:
    if is_library_instance(X, "pandas", "DataFrame") and X.shape[1] == 1:
        return X.iloc[:, 0]
    if is_library_instance(X, "polars", "DataFrame") and X.shape[1] == 1:
        return X.to_series()
    is_arrow_table = is_library_instance(X, "pyarrow", "Table") or is_library_instance(X, "pyarrow", "RecordBatch")
    return X.column(0) if is_arrow_table and X.num_columns == 1 else X


def _unpack_arrow_lists(column: Any) -> np.ndarray | None:
    import pyarrow.compute as pc

    storage_type = getattr(column.type, "storage_type", column.type)  # of an extension type, such as a tensor
    if not len(column) or not is_list_type(storage_type):
        return None
    lists = column.cast(storage_type)
    width = check_list_lengths(get_list_lengths(lists))
    return pc.list_flatten(lists).to_numpy(zero_copy_only=False).reshape(-1, width)


def _unpack_polars_lists(column: Any) -> np.ndarray | None:
    polars = sys.modules["polars"]
    if not len(column) or not isinstance(column.dtype, polars.List | polars.Array):
        return None
    lengths = column.list.len() if isinstance(column.dtype, polars.List) else column.arr.len()
    width = check_list_lengths(lengths.cast(polars.Int64).fill_null(NULL_LENGTH).to_numpy())
    values = column.explode().to_numpy()
    return values.reshape(len(column), width, *values.shape[1:])


def _unpack_objects(rows: Sequence[Any]) -> Any:
    """Rows of mixed types stay a Python list, in which `check_integer_precision` can see the values as given."""
    if not any(isinstance(row, ROW_TYPES) for row in rows):
        return None
    check_list_lengths(np.array([len(row) if isinstance(row, ROW_TYPES) else NULL_LENGTH for row in rows]))
    has_one_dtype = all(isinstance(row, np.ndarray) and row.dtype == rows[0].dtype for row in rows)
    return np.array(rows) if has_one_dtype else rows
