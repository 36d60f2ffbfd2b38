"""Under a scaled metric, a pair whose textbook distance is exactly eps are neighbors, and not at any smaller eps."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

import gpudbscan
from tests import reference
from tests.partitioned.fitting import fit_partitioned

# The options, a step between two points, and its exact length.
SCALED_CASES = {
    "weighted p=2": ({"metric": "minkowski", "metric_params": {"w": [2, 2]}}, [1, 1], 2),
    "powers of two": ({"metric": "minkowski", "metric_params": {"w": [4, 0.25]}}, [2, 6], 5),
    "weighted p=1": ({"metric": "minkowski", "p": 1, "metric_params": {"w": [1 + 2**-40, 3 - 2**-40]}}, [1, 1], 4),
    "weighted p=3": ({"metric": "minkowski", "p": 3, "metric_params": {"w": [3, 5]}}, [1, 1], 2),
    "seuclidean": ({"metric": "seuclidean", "metric_params": {"V": [3, 6]}}, [3, 6], 3),
    "mahalanobis": ({"metric": "mahalanobis", "metric_params": {"VI": [[2, 1], [1, 5]]}}, [1, 1], 3),
    "singular mahalanobis": ({"metric": "mahalanobis", "metric_params": {"VI": [[1, 3], [3, 9]]}}, [2, 1], 5),
}
# The metric, two rows, and their exact distance.
ANGULAR_CASES = {
    "orthogonal": ("cosine", [1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], 1.0),
    "orthogonal with irrational norms": ("cosine", [1, 2, 0, 0, 0, 0], [0, 0, 1, 1, 1, 0], 1.0),
    "60 degrees": ("cosine", [1, 1, 0, 0, 0, 0], [0, 7, 7, 0, 0, 0], 0.5),
    "opposite": ("cosine", [1, 2, 3, 0, 0, 0], [-3, -6, -9, 0, 0, 0], 2.0),
    "near with exact norms": ("cosine", [3072, 0, 0, 0, 0, 0], [7161, 315, 28, 14, 7, 7], 2.0**-10),
    "near with irrational norms": ("cosine", [3, 2, 1, 1, 4, 1], [3, 2, 1, 1, 4, -1], 2.0**-4),
    "nearer with irrational norms": ("cosine", [11, 2, 1, 1, 0, 1], [11, 2, 1, 1, 0, -1], 2.0**-6),
    "correlation": ("correlation", [6, 4, 5, 5, 5, 5], [1e9 + 3, 1e9, 1e9 - 3, 1e9, 1e9, 1e9], 0.5),
}


def assert_tie(X, eps, options):
    """Consecutive rows of X are exactly `eps` apart, and other pairs are farther."""
    row_count, below = X.shape[0], np.nextafter(eps, 0)
    assert gpudbscan.fit(X, eps, 2, **options).labels.tolist() == [0] * row_count
    assert gpudbscan.fit(X, below, 2, **options).n_clusters == 0
    assert gpudbscan.k_distances(X, 2, **options).tolist() == [eps] * row_count
    graph = gpudbscan.radius_graph(X, eps, "distance", **options)
    assert sorted(graph.data) == [0] * row_count + [eps] * (2 * row_count - 2)
    for border in "first", "nearest":
        assert (gpudbscan.fit(X[::2], eps, 1, border=border, **options).predict(X[1::2]) >= 0).all()
        assert (gpudbscan.fit(X[::2], below, 1, border=border, **options).predict(X[1::2]) < 0).all()


@pytest.mark.parametrize("case", SCALED_CASES)
def test_steps_of_exactly_eps(native_backend, case):
    options, step, eps = SCALED_CASES[case]
    for offset in 0, 1e6 + 1, 1e15 + 1:
        assert_tie(np.arange(100.0)[:, None] * step + offset, eps, options | native_backend)


@pytest.mark.parametrize("case", ANGULAR_CASES)
def test_angles_of_exactly_eps(native_backend, case):
    metric, first_row, second_row, eps = ANGULAR_CASES[case]
    for scale in 1, 2.0**-400, 2.0**600:
        assert_tie(np.array([first_row, second_row]) * float(scale), eps, {"metric": metric} | native_backend)


@pytest.mark.parametrize("case", [case for case in ANGULAR_CASES if case != "correlation"])
def test_angles_of_exactly_eps_between_sparse_rows(case):
    _, first_row, second_row, eps = ANGULAR_CASES[case]
    assert_tie(sparse.csr_array([first_row, second_row]), eps, {"metric": "cosine"})


@pytest.mark.parametrize("case", ["weighted p=2", "mahalanobis"])
def test_a_grid_with_groups_and_duplicates(backend, case):
    options, _, eps = SCALED_CASES[case]
    rng = np.random.default_rng(0)
    X, groups = rng.integers(22, size=(400, 2)) + 10**9, rng.integers(2, size=400)
    distances = np.where(groups[:, None] == groups, cdist(X, X, options["metric"], **options["metric_params"]), np.inf)
    result = gpudbscan.fit(X, eps, 5, groups=groups, **options, **backend)
    reference.assert_same_clustering(result, reference.run_dbscan(distances <= eps, 5))
    k_distances = gpudbscan.k_distances(X, 5, groups=groups, **options, **backend)
    np.testing.assert_array_equal(k_distances <= eps, result.core_mask)


@pytest.mark.parametrize("eps", [0.25, 0.5])
def test_cosine_on_binary_rows_matches_integer_arithmetic(backend, eps):
    X = np.random.default_rng(0).random((200, 6)).round() + np.eye(6)[0]
    dots = X @ X.T
    adjacency = dots**2 >= (1 - eps) ** 2 * np.outer(dots.diagonal(), dots.diagonal())
    counts = gpudbscan.neighbor_counts(X, eps, metric="cosine", **backend)
    np.testing.assert_array_equal(counts, adjacency.sum(axis=1))


@pytest.mark.parametrize(
    "rows",
    [[[2**26, 1], [2**26, 2]], [[1, 1e-9], [1, 2e-9]], [[2**15, 1], [2**15 - 1, 1]], [[46368, 28657], [28657, 17711]]],
)
def test_cosine_of_near_duplicates_does_not_cancel(native_backend, rows):
    (a, b), (c, d) = ([Fraction(value) for value in row] for row in rows)
    squared_sine = (a * d - b * c) ** 2 / ((a * a + b * b) * (c * c + d * d))
    X = np.pad(np.array(rows, np.float64), ((0, 0), (0, 4)))
    distances = gpudbscan.k_distances(X, 2, metric="cosine", **native_backend)
    np.testing.assert_allclose(distances, float(squared_sine) / 2, rtol=1e-5)


@pytest.mark.parametrize("case", SCALED_CASES)
@pytest.mark.parametrize("offset", [0, 1e15 + 1])
def test_ties_across_partitions(case, offset):
    options, step, eps = SCALED_CASES[case]
    X = np.arange(300.0)[:, None] * step + offset
    result = fit_partitioned(X, 50, eps=eps, min_samples=3, **options)
    assert result.plan.parts > 1
    assert result.labels.tolist() == [0] * 300


@pytest.mark.parametrize("metric", ["cosine", "mahalanobis"])
def test_nearest_borders_on_a_grid_match_the_graph(native_backend, metric):
    """Many borders have several nearest cores at exactly one distance, of which the lowest cluster wins."""
    options = SCALED_CASES.get(metric, [{"metric": metric}])[0] | native_backend
    X = np.random.default_rng(0).integers(*((1, 7, (600, 5)) if metric == "cosine" else (0, 40, (600, 2)))) * 1.0
    eps = np.quantile(gpudbscan.k_distances(X, 5, **options), 0.4, method="lower")
    distances = gpudbscan.radius_graph(X, 1e3, "distance", **options).toarray()
    labels, core_mask = reference.run_dbscan(distances <= eps, 5)
    core_distances = np.where(core_mask & (distances <= eps), distances, np.inf)
    is_nearest = (core_distances == core_distances.min(axis=1, keepdims=True)) & (core_distances < np.inf)
    expected = reference.compute_border_labels(is_nearest, labels, core_mask)
    result = gpudbscan.fit(X, eps, 5, border="nearest", **options)
    assert result.n_clusters > 1 and result.border_mask.any()
    np.testing.assert_array_equal(result.labels, expected)
    np.testing.assert_array_equal(result.predict(X), expected)
