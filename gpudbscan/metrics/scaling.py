"""The metrics that scale or mix columns: weighted Minkowski, standardized Euclidean and Mahalanobis.

Each has a defining formula on the raw rows, and coordinates that filter. The error bounds between the two are derived
here, in terms of u = 2**-53; `Metric.compute_filter_thresholds` applies them.
"""

from functools import partial

import numpy as np

from gpudbscan.inputs.arrays import Array, get_array_module, get_value_range, iterate_row_blocks, to_host
from gpudbscan.kernels.runtime.variant import QUADRATIC_FORM, STANDARDIZED_SUM, WEIGHTED_SUM
from gpudbscan.metrics.metric import Metric, Points, RawFormula

MAX_RELATIVE_FORM_ERROR = 1e-3  # beyond this, a quadratic form counts as singular and its error bound is absolute
OVERFLOW_MESSAGE = "X overflows float64 once metric_params has scaled it; rescale X"


def bound_relative_error(width: int) -> float:
    """Of a distance. The formula and the norm of the coordinates each round by under `(width + 4) u`.

    A factor `w ** (1 / p)` errs by `|log(factor)| u` through its rounded exponent, which is under 2**-43.
    """
    return 2.0**-40 + (width + 8) * 2.0**-50


def apply_column_weights(metric: Metric, weights: np.ndarray) -> None:
    """Make `metric` the sum of `weights * |gap| ** p`."""
    factors = np.sign(weights) * weights ** (1 / metric.p)
    are_powers_of_two = np.isin(np.frexp(factors)[0], (0, 0.5)).all()
    if metric.p == np.inf or (are_powers_of_two and metric.p.is_integer() and (factors**metric.p == weights).all()):
        metric.prepare = partial(scale_columns_exactly, factors)  # the coordinates give the formula's own bits
        return
    metric.prepare = partial(scale_columns, factors, metric.p)
    # A power of two moves from each weight to its column, so that `|gap| ** p` has the range of the weighted term.
    exponents = np.trunc(np.frexp(weights)[1] / metric.p).astype(int) * metric.p.is_integer()
    coefficients = np.ldexp(np.sign(weights), exponents), np.ldexp(weights, -exponents * int(metric.p))
    metric.raw_formula = RawFormula(
        kind=WEIGHTED_SUM, coefficients=np.stack(coefficients), relative_error=bound_relative_error(len(weights))
    )


def apply_column_variances(metric: Metric, variances: np.ndarray) -> None:
    """Make `metric` the sum of `gap ** 2 / variances`."""
    metric.prepare = partial(scale_columns, 1 / np.sqrt(variances), metric.p)
    exponents = np.frexp(variances)[1] // 2
    coefficients = np.ldexp(1.0, -exponents), np.ldexp(variances, -2 * exponents)
    metric.raw_formula = RawFormula(
        kind=STANDARDIZED_SUM, coefficients=np.stack(coefficients), relative_error=bound_relative_error(len(variances))
    )


def scale_columns(factors: np.ndarray, p: float, X: Array) -> Points:
    with np.errstate(over="ignore"):
        coordinates = X * get_array_module(X).asarray(factors)
    minimum, maximum = get_value_range(coordinates)
    if not -np.inf < minimum <= maximum < np.inf:
        raise ValueError(OVERFLOW_MESSAGE)
    # Each coordinate is one product, which errs by u of its size, or by the least subnormal.
    error = max(-minimum, maximum) * 2.0**-52 + 2.0**-1074
    return Points(coordinates, raw_rows=X, coordinate_error=len(factors) * error ** min(p, 1))


def scale_columns_exactly(factors: np.ndarray, X: Array) -> Points:
    return Points(scale_columns(factors, 1.0, X).X)


def apply_inverse_covariance(metric: Metric, VI: np.ndarray) -> None:
    """Make `metric` the quadratic form `gaps @ VI @ gaps`, whose coordinates come from a factorization of `VI`.

    Let h be the gaps times `units`, and S the form in those units, with S ≈ N Nᵀ. The formula errs by under
    `(2 width + 4) u |S| |h|²`, and the factorization by `|S - N Nᵀ| |h|²`; `form_error |h|²` covers both. That is a
    relative error if the least eigenvalue of S is far above `form_error`, and else is bounded by the rows' sizes.
    """
    width = len(VI)
    is_unused = ~(VI.any(axis=0) | VI.any(axis=1))
    units = np.ldexp(1.0, np.frexp(VI.diagonal())[1] // 2)  # exact factors, so that columns' scales cost no precision
    form = VI / units[:, None] / units + np.diag(is_unused)
    units[is_unused] = 0
    symmetric = (form + form.T) / 2
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric)
    if eigenvalues[0] < -1e-9 * abs(eigenvalues[-1]):
        raise ValueError("VI must be positive semi-definite, as an inverse covariance is")
    root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    rounding_error = (width + 4) * 2.0**-50 * (np.linalg.norm(form) + np.abs(eigenvalues).sum())
    form_error = float(np.linalg.norm(symmetric - root @ root.T) + rounding_error)

    matrix, relative_error = units[:, None] * root, bound_relative_error(width)
    error_factors = np.abs(matrix).sum(axis=1) * (width + 2) * 2.0**-52  # a coordinate adds `width` rounded products
    if form_error < MAX_RELATIVE_FORM_ERROR * eigenvalues[0]:
        relative_error += 2 * form_error / eigenvalues[0]
    else:
        error_factors += 2 * form_error**0.5 * units
    metric.prepare = partial(multiply_by_matrix, matrix, error_factors)
    metric.raw_formula = RawFormula(
        kind=QUADRATIC_FORM, coefficients=np.ascontiguousarray(VI), relative_error=relative_error
    )


def multiply_by_matrix(matrix: np.ndarray, error_factors: np.ndarray, X: Array) -> Points:
    """`X @ matrix`, added up in column order: BLAS's order depends on the device and on the number of rows.

    A row's coordinates err by at most the sum of its magnitudes times `error_factors`.
    """
    xp = get_array_module(X)
    coordinates, matrix, magnitudes = xp.zeros(X.shape), xp.asarray(matrix), xp.zeros(X.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        for rows in iterate_row_blocks(X):
            columns = X[rows].T.astype(np.float64, order="C")
            block = xp.zeros(columns.shape)
            for column, factors in zip(columns, matrix, strict=True):
                block += factors[:, None] * column
            coordinates[rows] = block.T
            magnitudes = xp.maximum(magnitudes, abs(columns).max(axis=1))
    if not xp.isfinite(coordinates).all():
        raise ValueError(OVERFLOW_MESSAGE)
    return Points(coordinates, raw_rows=X, coordinate_error=float(to_host(magnitudes) @ error_factors) + 2.0**-1000)
