"""Turn rows into coordinates in which a metric is a plain norm.

Everything is elementwise float64 arithmetic in a fixed order, so NumPy and CuPy agree to the bit, apart from their
sines and cosines. The input is never changed.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import Array, get_array_module, is_sparse, iterate_row_blocks
from gpudbscan.metrics.metric import Points

SAFE_SQUARED_NORM_RANGE = 1e-100, 1e100  # the product of two such sums of squares neither overflows nor underflows


def sum_by_row(values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """The sums of CSR rows. `bincount` adds in order, so they equal those of the same rows held dense."""
    rows = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    return np.bincount(rows, values, len(indptr) - 1).astype(np.float64, copy=False)


def sum_columns(X: Array, squared: bool) -> Array:
    """Each row's sum, or sum of squares, in float64 and in column order."""
    if is_sparse(X):
        return sum_by_row(X.data * X.data if squared else X.data, X.indptr)
    xp = get_array_module(X)
    sums = xp.zeros(len(X))
    for rows in iterate_row_blocks(X):
        columns, block_sums = X[rows].T.astype(np.float64, order="C"), sums[rows]
        if squared:
            columns *= columns
        for column in columns:
            block_sums += column
    return sums


def rescale_rows(X: Array) -> Array:
    """`X` with each row's largest value brought near 1, by a power of two."""
    if is_sparse(X):
        X = X.copy()
        exponents = np.frexp(abs(X).max(axis=1).toarray().ravel())[1]
        X.data = np.ldexp(X.data, np.repeat(-exponents, np.diff(X.indptr)))
        return X
    xp = get_array_module(X)
    return xp.ldexp(X, -xp.frexp(abs(X).max(axis=1, keepdims=True))[1])


def normalize_rows(X: Array, sum_columns: Callable[..., Array] = sum_columns) -> Points:
    """Rows with the factor that gives each length 1."""
    with np.errstate(over="ignore"):
        squared_norms = sum_columns(X, squared=True)
    xp = get_array_module(squared_norms)
    if X.dtype == np.float64:
        unsafe_rows = xp.flatnonzero(
            (squared_norms < SAFE_SQUARED_NORM_RANGE[0]) | (squared_norms > SAFE_SQUARED_NORM_RANGE[1])
        )
        if len(unsafe_rows) and abs(X[unsafe_rows]).max() > 0:
            X = rescale_rows(X)
            squared_norms = sum_columns(X, squared=True)
    zero_row_mask = squared_norms == 0
    return Points(
        X,
        scale=1 / xp.sqrt(xp.where(zero_row_mask, 1.0, squared_norms)),
        zero_row_mask=zero_row_mask if zero_row_mask.any() else None,
        coordinate_error=bound_unit_row_error(X.shape[1]),
    )


def bound_unit_row_error(width: int) -> float:
    """Half of what a distance between rounded unit rows may differ from the root of the cosine formula's value.

    With u = 2**-53, a unit row errs by under `(width / 2 + 3) u`. `1 - dot / (|a| |b|)` errs by under
    `(2 width + 4) u`, and applies only where the root is above 1/3, which then errs by under `(6 width + 12) u`.
    """
    return (width + 8) * 2.0**-50


def normalize_centered_rows(X: Array, sum_columns: Callable[..., Array] = sum_columns) -> Points:
    """Correlation is the cosine of centered rows. It is undefined for a constant row."""
    constant_mask = (X[:, :1] == X).all(axis=1)
    points = normalize_rows(X - (sum_columns(X, squared=False) / X.shape[1])[:, None], sum_columns)
    return points._replace(zero_row_mask=None, undefined_distance_mask=constant_mask if constant_mask.any() else None)


def wrap_into_box(period: np.ndarray, X: Array) -> Points:
    """Coordinates in [0, period] on each periodic axis."""
    xp, periodic_axes = get_array_module(X), np.flatnonzero(period)
    if float(X.min()) >= 0 and float(X.max()) <= period[periodic_axes].min():
        return Points(X)
    wrapped = X.astype(np.float64)
    for axis in periodic_axes.tolist():
        column = wrapped[:, axis]
        outside = xp.flatnonzero((column < 0) | (column >= period[axis]))
        remainder = xp.fmod(column[outside], period[axis])
        column[outside] = remainder + (remainder < 0) * period[axis]
    return Points(wrapped)


def project_to_sphere(degrees: bool, X: Array, map_blocks: Callable[..., Iterable[Any]] = map) -> Points:
    """Latitudes and longitudes as unit vectors. `map_blocks` may run the blocks of rows on several threads."""
    xp = get_array_module(X)
    max_latitude, vectors = MAX_LATITUDES["degrees" if degrees else "radians"], xp.empty((len(X), 3))

    def project_block(rows: slice) -> float:
        """Return the largest magnitude of a latitude."""
        angles = X[rows].T.astype(np.float64, order="C")
        latitude, longitude = angles * (np.pi / 180) if degrees else angles
        cos_latitude = xp.cos(latitude)
        xp.multiply(cos_latitude, xp.cos(longitude), out=vectors[rows, 0])
        xp.multiply(cos_latitude, xp.sin(longitude), out=vectors[rows, 1])
        vectors[rows, 2] = xp.sin(latitude)
        return float(abs(angles[0]).max())

    if max(map_blocks(project_block, iterate_row_blocks(vectors))) > max_latitude:
        row = int((abs(X[:, 0].astype(np.float64)) > max_latitude).argmax())
        raise InvalidValueError(f"X has latitude {float(X[row, 0]):g}", row=row, advice=LATITUDE_ADVICE[degrees])
    return Points(vectors)


MAX_LATITUDES = {"degrees": 90.0, "radians": np.pi / 2 * (1 + 1e-6)}  # float32's pi / 2 is a little above
LATITUDE_ADVICE = {
    True: "metric='geographic' takes (latitude, longitude) in degrees, in that order",
    False: "the values look like degrees. metric='haversine' takes (latitude, longitude) in radians; "
    "for degrees, with eps in meters, use metric='geographic'",
}


def compute_squared_chord(angle: Any) -> Any:
    """The squared straight distance between unit vectors at an angle. From pi on, it covers any rounded pair."""
    xp = get_array_module(angle)
    chord = 2 * xp.sin(xp.minimum(angle, np.pi) / 2)
    return xp.where(angle < np.pi, chord * chord, 4.0 + 1e-9)


def compute_chord_angle(squared: Array) -> Array:
    xp = get_array_module(squared)
    return 2 * xp.arcsin(xp.minimum(xp.sqrt(squared) / 2, 1.0))
