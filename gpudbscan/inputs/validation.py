"""Check arguments and points. Each error names the parameter, the invalid value and the remedy."""

import math
import re
from numbers import Integral, Real
from typing import Any, NamedTuple, cast

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import (
    HOST_BLOCK_ELEMENTS,
    Array,
    get_array_module,
    is_on_gpu,
    is_sparse,
    iterate_row_blocks,
    to_array,
    use_device_of,
)
from gpudbscan.inputs.precision import check_integer_precision

MAX_ROWS = 1_000_000_000  # a tile is half full at worst on ordinary data, and slots are 32-bit
EPS_RANGE = 1e-150, 1e150  # so that eps * eps neither overflows nor underflows
ALGORITHMS = ("auto", "tree", "kd_tree", "ball_tree", "brute")
BORDERS = ("first", "nearest", "noise")
NON_REAL_TYPES = (str, bytes, complex, np.datetime64, np.timedelta64)  # `astype` would convert these to float64
BYTE_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}


class Settings(NamedTuple):
    """The execution options. None of them changes a result."""

    device: str = "auto"
    algorithm: str = "auto"
    n_jobs: int | None = None
    max_memory: int | None = None
    progress: bool | str = "auto"


class CoreThreshold(NamedTuple):
    """What makes a core: `min_weight` neighbors, or that much fixed-point weight."""

    min_weight: int
    weights: Array | None = None
    is_monotone: bool = True  # no weight is negative, so a partial sum that reaches the threshold decides


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | bool) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def check_count(name: str, value: Any) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1; got {value}")
    return int(value)


def check_max_cluster_size(max_cluster_size: Any, min_cluster_size: int) -> int | None:
    if max_cluster_size is None:
        return None
    if check_count("max_cluster_size", max_cluster_size) < min_cluster_size:
        raise ValueError(
            f"max_cluster_size must be at least min_cluster_size, {min_cluster_size}; got {max_cluster_size}"
        )
    return int(max_cluster_size)


def unwrap_scalar(value: Any) -> Any:
    """Convert an array of no dimensions, which is what indexing gives in CuPy and PyTorch, to a Python scalar."""
    return value.item() if hasattr(value, "item") and getattr(value, "shape", None) == () else value


def check_eps(eps: Any) -> float:
    if type(eps) is not float:
        eps = unwrap_scalar(eps)
        if isinstance(eps, bool) or not isinstance(eps, Real):
            raise TypeError(f"eps must be a number; got {eps!r}")
    if not 0 < cast(float, eps) < np.inf:
        raise ValueError(f"eps must be positive and finite; got {eps}")
    eps = eps if isinstance(eps, int) else float(eps)
    if not EPS_RANGE[0] <= eps <= EPS_RANGE[1]:
        raise ValueError(f"eps must be between 1e-150 and 1e150; got {eps}. Rescale X and eps by the same factor")
    return float(eps)


def check_bytes(size: Any) -> int:
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d++\.?\d*)\s*+([kmgt]i?|)b?\s*", size.lower())
        size = float(match[1]) * BYTE_UNITS[match[2]] if match else size
    if isinstance(size, bool) or not isinstance(size, Real) or not 1 <= float(size) < np.inf:
        raise ValueError(f'max_memory must be a number of bytes, or text such as "4GB"; got {size!r}')
    return int(float(size))


def check_settings(device: Any, algorithm: Any, n_jobs: Any, max_memory: Any, progress: Any) -> Settings:
    if device not in ("auto", "cpu") and not re.fullmatch(r"cuda(:\d+)?", str(device)):
        raise ValueError(f'device must be "auto", "cpu", "cuda" or such as "cuda:1"; got {device!r}')
    if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be a number of threads, or -1 or None for every core; got {n_jobs!r}")
    return Settings(
        str(device),
        check_choice("algorithm", algorithm, ALGORITHMS),
        None if n_jobs is None else int(n_jobs),
        None if max_memory is None else check_bytes(max_memory),
        check_choice("progress", progress, ("auto", True, False)),
    )


def check_numeric(name: str, array: Array) -> Array:
    if array.dtype.kind == "O" and not any(isinstance(value, NON_REAL_TYPES) for value in array.flat):
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"{name} must hold real numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        descriptions = {
            "c": "complex numbers",
            "O": "text, times or complex numbers",
            "M": "dates",
            "m": "durations",
            "V": "records",
        }
        content = descriptions.get(array.dtype.kind, "text")
        raise TypeError(f"{name} holds {content}; pass real numbers, one column for each coordinate")
    return array


def check_shape(X: Array) -> None:
    if X.ndim != 2:
        advice = "; for points on a line, pass X.reshape(-1, 1), and for one point, [X]" if X.ndim == 1 else ""
        raise ValueError(f"X must be 2-D, with a row for each point; got shape {X.shape}{advice}")
    if 0 in X.shape:
        raise ValueError(f"X must have at least one row and one column; got shape {X.shape}")
    if X.shape[0] > MAX_ROWS:
        raise ValueError(f"X has {X.shape[0]:,} rows, and the limit for one array is {MAX_ROWS:,}")


def raise_non_finite_error(value: float, row: int, column: int) -> None:
    value_name = "NaN" if np.isnan(value) else "infinity"
    raise InvalidValueError(f"X has {value_name}", row=row, column=column, advice="drop or impute it")


def check_finite(X: Array, allow_nan: bool = False) -> None:
    if X.dtype.kind != "f":
        return
    xp = get_array_module(X)
    if is_on_gpu(X):
        # One reduction, with no temporary: a sum is finite only if every term is. An overflow takes the search below.
        if math.isfinite(float(X.sum(dtype=np.promote_types(X.dtype, np.float32)))):
            return
    elif X.size < HOST_BLOCK_ELEMENTS and np.count_nonzero(np.isfinite(X)) == X.size:  # twice as fast as `all`
        return
    for rows in iterate_row_blocks(X):
        valid_mask = ~xp.isinf(X[rows]) if allow_nan else xp.isfinite(X[rows])
        if not valid_mask.all():
            row, column = divmod(int(valid_mask.argmin()), X.shape[1])
            raise_non_finite_error(float(X[rows.start + row, column]), rows.start + row, column)


def check_sparse(X: Any) -> Any:
    from scipy.sparse import csr_array

    X = csr_array(X, dtype=np.float64)
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    if not np.isfinite(X.data).all():
        index = int(np.isfinite(X.data).argmin())
        raise_non_finite_error(X.data[index], int(np.searchsorted(X.indptr, index, "right")) - 1, X.indices[index])
    return X


def check_points(X: Any, allow_nan: bool = False, allow_rounding: bool = False) -> Array:
    """`X` as a finite 2-D array in C order and native byte order, or as canonical CSR. It is copied at most once.

    Unless `allow_rounding` is set, an integer that float64 cannot hold is an error.
    """
    try:
        points = to_array(X)
    except ValueError as error:
        raise ValueError(f"X must be a table of numbers whose rows have equal lengths: {error}") from None
    check_shape(points)
    points = check_numeric("X", points)
    with use_device_of(points):
        if not allow_rounding:
            check_integer_precision(X, points)
        if is_sparse(points):
            return check_sparse(points)
        dtype = points.dtype.newbyteorder("=") if points.dtype.itemsize <= 8 else np.dtype(np.float64)
        if points.dtype != dtype or not points.flags.c_contiguous or not getattr(points.flags, "aligned", True):
            points = points.astype(dtype, order="C")
        check_finite(points, allow_nan)
    return points


def check_column_shape(name: str, column: Array, row_count: int) -> None:
    if column.shape != (row_count,):
        raise ValueError(f"{name} must have one value for each of the {row_count} rows of X; got shape {column.shape}")
