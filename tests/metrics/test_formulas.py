"""The scaled metrics' coordinates stay within their error bounds, and all backends evaluate the same formula."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist

import gpudbscan
from gpudbscan.metrics.formulas import measure_raw_pairs
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import resolve_metric

RNG = np.random.default_rng(0)
WEIGHTS, FACTOR = np.array([3, 0.1, 0, 7, 1e-3]), RNG.normal(size=(5, 5))
ILL_CONDITIONED = FACTOR * [1, 1e-1, 1e-2, 1e-3, 1e-4]
SPECS = {
    **{f"weighted p={p}": Spec("minkowski", p, {"w": WEIGHTS}) for p in (0.5, 1, 2, 2.5, 7)},
    "tiny weights": Spec("minkowski", 2, {"w": WEIGHTS * 1e-250}),
    "seuclidean": Spec("seuclidean", None, {"V": WEIGHTS + 0.3}),
    "mahalanobis": Spec("mahalanobis", None, {"VI": FACTOR @ FACTOR.T}),
    "ill-conditioned": Spec("mahalanobis", None, {"VI": ILL_CONDITIONED @ ILL_CONDITIONED.T}),
    "singular": Spec("mahalanobis", None, {"VI": FACTOR[:, :2] @ FACTOR[:, :2].T}),
    "unused column": Spec("mahalanobis", None, {"VI": np.diag(WEIGHTS)}),
    "cosine": Spec("cosine"),
    "correlation": Spec("correlation"),
}


def make_points(offset):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(120, 5)) * 10.0 ** rng.integers(-6, 2, size=(120, 1)) + offset * rng.normal(size=5)
    X[::2] = (8 * X[::2]).round() + np.arange(5)
    return X


def measure_all_pairs(spec, X):
    metric = resolve_metric(spec, X)
    points, (left, right) = metric.prepare(X), np.triu_indices(len(X), 1)
    return metric, points, measure_raw_pairs(metric, points, left, points, right)


@pytest.mark.parametrize("offset", [0, 1e3, 1e12])
@pytest.mark.parametrize("case", SPECS)
def test_the_filter_bounds_hold(case, offset):
    metric, points, exact = measure_all_pairs(SPECS[case], make_points(offset))
    coordinates = points.X if points.scale is None else points.X * points.scale[:, None]
    left, right = np.triu_indices(len(coordinates), 1)
    approximate = (np.abs(coordinates[left] - coordinates[right]) ** metric.p).sum(axis=1)
    lower, upper = metric.compute_filter_thresholds(exact, 2 * points.coordinate_error)
    assert ((lower <= approximate) & (approximate <= upper)).all()
    for radius in 1e-9, 1.0:
        gain, offset = metric.linearize_filter_error(radius, 2 * points.coordinate_error)
        assert ((approximate <= exact * gain + offset) & (exact <= approximate * gain + offset)).all()


@pytest.mark.parametrize("case", ["weighted p=2", "seuclidean", "mahalanobis", "cosine"])
def test_every_backend_returns_the_formulas_bits(native_backend, case):
    X, spec = make_points(1.0), SPECS[case]
    metric, _, expected = measure_all_pairs(spec, X)
    metric.convert_to_distances(expected)
    np.testing.assert_allclose(expected, pdist(X, spec.metric, **spec.metric_params or {}), rtol=1e-9, atol=1e-15)
    options = {"metric": spec.metric, "p": spec.p, "metric_params": spec.metric_params, **native_backend}
    graph = gpudbscan.radius_graph(X, 1e6, "distance", **options)
    np.testing.assert_array_equal(graph.toarray()[np.triu_indices(len(X), 1)], expected)
    k_distances = gpudbscan.k_distances(X, 4, **options)
    np.testing.assert_array_equal(k_distances, np.sort(graph.toarray(), axis=1)[:, 3])
