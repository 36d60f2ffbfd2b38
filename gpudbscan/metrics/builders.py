"""Build a `Metric` from checked points X and the metric's `metric_params`, which are the keyword arguments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from gpudbscan.inputs.arrays import Array, is_sparse, iterate_row_blocks, sample_row_indices, take_rows, to_host
from gpudbscan.kernels.runtime.variant import COSINE
from gpudbscan.metrics import scaling, transforms
from gpudbscan.metrics.metric import Metric, Points, RawFormula, raise_to_power
from gpudbscan.metrics.moments import compute_array_statistic

MAX_P = 1000  # an integer power takes p products, and gaps soon overflow
SYMMETRY_SAMPLE_ROWS = 8
SYMMETRY_TOLERANCE = 1e-3  # of the largest distance: above float32's rounding, even after a square root


def square(eps: Any) -> Any:
    return eps * eps


def square_root(reduced: Any) -> Any:
    return reduced**0.5


def check_parameter_array(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(to_host(values), np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite and have shape {shape}, to match X; got shape {array.shape}")
    return array


def check_column_weights(w: Any, X: Array) -> np.ndarray:
    weights = check_parameter_array("w", w, X.shape[1:])
    if (weights < 0).any():
        raise ValueError("w must not be negative")
    return weights


def build_euclidean(X: Array) -> Metric:
    return Metric("norm", to_reduced_distance=square, estimate_eps=square_root)


def build_minkowski(X: Array, p: Any = 2.0, w: Any = None) -> Metric:
    if isinstance(p, bool) or not isinstance(p, Real) or not (0 < float(p) <= MAX_P or p == np.inf):
        raise ValueError(f"p must be above 0 and at most {MAX_P}, or infinity; got {p!r}")
    p = float(p)
    if is_sparse(X) and (p not in (1, 2) or w is not None):
        raise ValueError("sparse X needs metric 'minkowski' with p=1 or p=2 and without w; pass X.toarray()")
    metric = Metric("norm", p)
    if p not in (1, np.inf):
        metric.to_reduced_distance, metric.estimate_eps = partial(raise_to_power, p=p), metric.compute_radius
    if w is not None:
        scaling.apply_column_weights(metric, check_column_weights(w, X))
    return metric


def build_seuclidean(X: Array, V: Any = None) -> Metric:
    if V is None:
        V = compute_array_statistic("variance", X)
    V = check_parameter_array("V", V, X.shape[1:])
    if (V <= 0).any():
        raise ValueError(
            f"seuclidean divides by each column's variance V, and column {(V <= 0).argmax()} has variance 0"
        )
    metric = replace(build_euclidean(X), learned_parameters={"V": V})
    scaling.apply_column_variances(metric, V)
    return metric


def build_mahalanobis(X: Array, VI: Any = None, V: Any = None) -> Metric:
    shape = X.shape[1], X.shape[1]
    if VI is None:
        V = check_parameter_array("V", compute_array_statistic("covariance", X) if V is None else V, shape)
        if np.linalg.matrix_rank(V / np.sqrt(np.outer(V.diagonal(), V.diagonal()).clip(1e-300))) < len(V):
            raise ValueError("mahalanobis needs a covariance that has an inverse; drop redundant columns, or pass VI")
        VI = np.linalg.inv(V)
    VI = check_parameter_array("VI", VI, shape)
    metric = replace(build_euclidean(X), learned_parameters={"VI": VI})
    scaling.apply_inverse_covariance(metric, VI)
    return metric


def build_angular(X: Array, prepare: Callable[[Array], Points]) -> Metric:
    """The reduced distance is twice 1 - cos, which is the squared distance between unit rows."""
    return Metric(
        "norm",
        prepare=prepare,
        takes_row_sums=True,
        to_reduced_distance=lambda eps: 2 * eps,
        estimate_eps=lambda reduced: reduced / 2,
        raw_formula=RawFormula(kind=COSINE, relative_error=scaling.bound_relative_error(X.shape[1])),
    )


def build_spherical(X: Array, degrees: bool, radius: float) -> Metric:
    if X.shape[1] != 2:
        raise ValueError(f"X must have 2 columns, latitude and longitude, for this metric; got {X.shape[1]}")
    return Metric(
        "norm",
        prepare=partial(transforms.project_to_sphere, degrees),
        takes_block_map=True,
        to_reduced_distance=lambda eps: transforms.compute_squared_chord(eps / radius),
        estimate_eps=lambda reduced: transforms.compute_chord_angle(reduced) * radius,
    )


def build_library(name: str | Callable[..., float], **parameters: Any) -> Metric:
    from scipy.spatial.distance import cdist

    return Metric("library", formula=partial(cdist, metric=name, **parameters))


def build_weighted_library(name: str, X: Array, w: Any = None) -> Metric:
    return build_library(name) if w is None else build_library(name, w=check_column_weights(w, X))


def build_ratio(name: str, ratio: int, X: Array, w: Any = None) -> Metric:
    weights = np.ones(X.shape[1]) if w is None else check_column_weights(w, X).copy()
    return replace(build_weighted_library(name, X, w), family="ratio", p=1.0, ratio=ratio, ratio_weights=weights)


def is_binary(X: Array) -> bool:
    return X.dtype == bool or all(((X[rows] == 0) | (X[rows] == 1)).all() for rows in iterate_row_blocks(X))


def build_hamming(X: Array, w: Any = None) -> Metric:
    if w is None and is_binary(X):
        return Metric("bits", formula=lambda shared, differing, width: differing / width)
    return build_weighted_library("hamming", X, w)


def build_yule(X: Array) -> Metric:
    return replace(build_library("yule"), prepare=lambda X: Points(X != 0))


def compute_nan_euclidean(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """scikit-learn's definition, by differences: its own function multiplies out the squares, and so loses ties."""
    squares, present_counts = np.zeros((2, len(A), len(B)))
    for a, b in zip(A.T.astype(np.float64), B.T.astype(np.float64), strict=True):
        gaps = a[:, None] - b
        present_counts += gaps == gaps
        squares += np.fmax(gaps * gaps, 0.0)
    return np.sqrt(squares * (A.shape[1] / present_counts))


def build_callable(function: Callable[..., float], X: Array, parameters: dict[str, Any]) -> Metric:
    function = partial(function, **parameters)
    if is_sparse(X):
        metric = Metric("library", formula=partial(apply_to_sparse_pairs, function))
    else:
        metric = build_library(function)
    check_symmetry(metric, X)
    return metric


def apply_to_sparse_pairs(function: Callable[..., float], A: Any, B: Any) -> np.ndarray:
    from scipy.sparse import csr_matrix

    target_rows = list(csr_matrix(B))
    return np.array([[function(a, b) for b in target_rows] for a in csr_matrix(A)], np.float64)


def check_symmetry(metric: Metric, X: Array) -> None:
    """An index measures each pair in one order only, so refuse a callable that a sample shows to be asymmetric."""
    sample = to_host(take_rows(X, sample_row_indices(X.shape[0], SYMMETRY_SAMPLE_ROWS)))
    with np.errstate(all="ignore"):
        distances = metric.formula(sample, sample)
    tolerance = SYMMETRY_TOLERANCE * np.abs(distances[np.isfinite(distances)]).max(initial=0)
    if not np.allclose(distances, distances.T, rtol=0, atol=tolerance, equal_nan=True):
        raise ValueError(
            "the metric callable must be symmetric, but metric(a, b) differs from metric(b, a); "
            "for an asymmetric distance, pass its matrix with metric='precomputed'"
        )
