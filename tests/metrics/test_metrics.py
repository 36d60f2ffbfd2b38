"""Every metric against SciPy's or scikit-learn's own distances."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.metrics.pairwise import haversine_distances, nan_euclidean_distances
from sklearn.neighbors import kneighbors_graph

import gpudbscan
from gpudbscan.metrics.registry import METRICS
from tests import reference
from tests.samples import choose_eps, make_gaussian_clusters

MIXING_MATRIX = np.random.default_rng(0).normal(size=(5, 5))
WEIGHTS = np.array([1, 0.5, 0, 2, 3])

# Our name and options, and SciPy's where they differ.
NORM_CASES = {
    "sqeuclidean": ({}, {}),
    "manhattan": ({}, {"metric": "cityblock"}),
    "chebyshev": ({}, {}),
    "cosine": ({}, {}),
    "correlation": ({}, {}),
    "minkowski": ({"p": 3}, {"p": 3}),
    "minkowski 1.5": ({"metric_params": {"p": 1.5}}, {"p": 1.5}),
    "minkowski 0.5": ({"p": 0.5}, {"p": 0.5}),
    "minkowski weighted": ({"p": 3, "metric_params": {"w": WEIGHTS}}, {"p": 3, "w": WEIGHTS}),
    "minkowski infinite": ({"p": np.inf}, {"metric": "chebyshev"}),
    "seuclidean": ({"metric_params": {"V": WEIGHTS + 1}}, {"V": WEIGHTS + 1}),
    "mahalanobis": (
        {"metric_params": {"VI": MIXING_MATRIX @ MIXING_MATRIX.T}},
        {"VI": MIXING_MATRIX @ MIXING_MATRIX.T},
    ),
    "mahalanobis by V": (
        {"metric_params": {"V": MIXING_MATRIX @ MIXING_MATRIX.T}},
        {"VI": np.linalg.inv(MIXING_MATRIX @ MIXING_MATRIX.T)},
    ),
}
BIT_METRICS = "jaccard", "dice", "hamming", "rogerstanimoto", "russellrao", "sokalsneath"
LIBRARY_METRICS = "braycurtis", "canberra", "yule", "hamming"


def make_fingerprints(width=75):
    rng = np.random.default_rng(0)
    X = (rng.random((9, width)) < 0.3)[rng.integers(9, size=600)] ^ (rng.random((600, width)) < 0.06)
    X[[5, 50, 500]] = False
    return X


def assert_fit_matches(distances, X, eps=None, **options):
    eps = eps or choose_eps(distances)
    result = gpudbscan.fit(X, eps, 5, **options)
    reference.assert_same_clustering(result, reference.run_dbscan(distances <= eps, 5))
    assert result.core_mask.any()
    assert not result.core_mask.all()


def assert_k_distances_match(distances, X, **options):
    np.fill_diagonal(distances, 0)
    expected = np.sort(np.nan_to_num(distances, nan=np.inf), axis=1)[:, 3]
    np.testing.assert_allclose(gpudbscan.k_distances(X, 4, **options), expected, rtol=1e-9, atol=1e-12)


def test_every_metric_is_tested():
    tested_names = {
        *NORM_CASES,
        *BIT_METRICS,
        *LIBRARY_METRICS,
        "euclidean",
        "haversine",
        "geographic",
        "nan_euclidean",
        "precomputed",
    }
    assert {entry.traits.name for entry in METRICS.values()} <= tested_names


@pytest.mark.parametrize("case", NORM_CASES)
def test_norms(backend, case):
    (options, scipy_options), name, X = NORM_CASES[case], case.split()[0], make_gaussian_clusters(1)
    assert_fit_matches(cdist(X, X, **{"metric": name} | scipy_options), X, metric=name, **options, **backend)


@pytest.mark.parametrize("case", NORM_CASES)
def test_k_distances_of_norms(native_backend, case):
    (options, scipy_options), name, X = NORM_CASES[case], case.split()[0], make_gaussian_clusters(2)
    assert_k_distances_match(
        cdist(X, X, **{"metric": name} | scipy_options), X, metric=name, **options, **native_backend
    )


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis"])
def test_variances_learned_in_the_fit_are_used_by_predict(metric):
    X, queries = (
        make_gaussian_clusters(3) * [1, 1e-4, 1e4, 1, 1],
        make_gaussian_clusters(3, 430)[:60] * [1, 1e-4, 1e4, 1, 1],
    )
    learned = {"V": X.var(axis=0, ddof=1)} if metric == "seuclidean" else {"VI": np.linalg.inv(np.cov(X.T))}
    eps = choose_eps(cdist(X, X, metric, **learned))
    labels, core = reference.run_dbscan(cdist(X, X, metric, **learned) <= eps, 5)
    result = gpudbscan.fit(X, eps, metric=metric)
    reference.assert_same_clustering(result, (labels, core))
    expected = reference.compute_border_labels(cdist(queries, X, metric, **learned) <= eps, labels, core)
    np.testing.assert_array_equal(result.predict(queries), expected)


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev"])
def test_ties_in_other_norms(backend, metric):
    X = np.random.default_rng(0).integers(7, size=(500, 5)).astype(np.float64)
    name, eps = ("cityblock", 3) if metric == "manhattan" else (metric, 1)
    assert_fit_matches(cdist(X, X, name), X, eps, metric=metric, **backend)


@pytest.mark.parametrize("metric", BIT_METRICS)
def test_bit_metrics_divide_as_scipy_does(backend, metric):
    X, options = make_fingerprints(), backend | {"algorithm": "brute"}
    distances = cdist(X, X, metric)
    tie = np.quantile(np.nan_to_num(np.sort(distances, axis=1)[:, 4], nan=1), 0.5, method="lower")
    assert_fit_matches(distances, X, tie, metric=metric, **options)
    assert_k_distances_match(distances, X, metric=metric, **options)


def test_bit_metrics_take_any_non_zero_as_set():
    X = make_fingerprints()
    assert_fit_matches(cdist(X, X, "jaccard"), X * np.arange(-80.0, -5), metric="jaccard")


@pytest.mark.parametrize("metric", LIBRARY_METRICS)
def test_library_metrics(metric):
    X = make_fingerprints() if metric == "yule" else make_gaussian_clusters(4, 600, 8).round()
    assert_fit_matches(cdist(X, X, metric), X, metric=metric)
    assert_k_distances_match(cdist(X, X, metric), X, metric=metric)


def test_hamming_predicts_values_absent_from_the_fit():
    result = gpudbscan.fit([[0, 0, 0, 1], [0, 0, 0, 1], [1, 1, 1, 0], [1, 1, 1, 0]], 0.25, 2, metric="hamming")
    assert result.predict([[0, 0, 0, 7], [0, 0, 7, 7], [1, 1, 1, 1]]).tolist() == [0, -1, 1]


def test_nan_euclidean():
    X = make_gaussian_clusters(5)
    X[np.random.default_rng(0).random(X.shape) < 0.1] = X[7] = np.nan
    assert_fit_matches(nan_euclidean_distances(X), X, metric="nan_euclidean")


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_a_callable_gets_its_parameters(convert):
    X = make_gaussian_clusters(6, 60, 2)
    options = {"metric": lambda a, b, factor: factor * abs(a - b).sum(), "metric_params": {"factor": 3}}
    assert_fit_matches(3 * cdist(X, X, "cityblock"), convert(X), **options)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_an_asymmetric_callable_is_refused(convert):
    with pytest.raises(ValueError, match="must be symmetric"):
        gpudbscan.fit(convert([[0.0], [1.0], [3.0]]), 1, 2, metric=lambda a, b: max((a - b).sum(), 0))


def test_cosine_keeps_its_input_unchanged_and_zero_rows_as_noise(backend):
    X = np.array([(1, 0), (100, 1), (0, 1), (1, 50), (0, 0), (0, 0)], np.float64)
    original = X.copy()
    assert gpudbscan.fit(X[:4], 0.01, 2, metric="cosine", **backend).labels.tolist() == [0, 0, 1, 1]
    assert gpudbscan.fit(X, 0.01, 2, metric="cosine", **backend).labels.tolist() == [0, 0, 1, 1, -1, -1]
    np.testing.assert_array_equal(X, original)


@pytest.mark.parametrize("n", [6, 300])
def test_a_zero_row_is_at_cosine_distance_one(native_backend, n):
    X = make_gaussian_clusters(7, n)
    X[[0, 3]] = 0
    distances, options = np.nan_to_num(cdist(X, X, "cosine"), nan=1.0), {"metric": "cosine", **native_backend}
    assert_k_distances_match(distances, X, **options)
    for eps in 0.999, 1.0, 2.0:
        graph = gpudbscan.radius_graph(X, eps, "distance", **options)
        np.testing.assert_array_equal(np.diff(graph.indptr), (distances <= eps).sum(axis=1))
        np.testing.assert_allclose(graph.toarray(), distances * (distances <= eps), atol=1e-12)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_cosine_distinguishes_near_duplicates(backend, scale):
    rng = np.random.default_rng(0)
    frames = np.linalg.qr(rng.normal(size=(100, 48, 2)))[0]
    angles = 2 * np.arcsin(np.sqrt(1e-6 / 2)) * np.where(np.arange(100) % 2, 1 + 1e-9, 1 - 1e-9)[:, None]
    rotated = np.cos(angles) * frames[..., 0] + np.sin(angles) * frames[..., 1]
    result = gpudbscan.fit(np.concatenate([frames[..., 0], 3 * rotated]) * scale, 1e-6, 2, metric="cosine", **backend)
    assert result.core_mask.tolist() == [True, False] * 100


def test_a_constant_row_has_no_correlation(backend):
    X = np.array([[0.1] * 5, [0.1] * 5, [1, 2, 3, 4, 5], [2, 4, 6, 8, 10]])
    assert gpudbscan.fit(X, 2, 2, metric="correlation", **backend).labels.tolist() == [-1, -1, 0, 0]


@pytest.mark.parametrize("positions", [[(0, 179.9995), (0, -179.9995), (0, 0)], [(89.9995, 0), (89.9995, 180), (0, 0)]])
def test_the_date_line_and_the_pole(backend, positions):
    for eps, labels in (200, [0, 0, -1]), ("0.2 km", [0, 0, -1]), ("111 m", [-1] * 3), ("112m", [0, 0, -1]):
        assert gpudbscan.fit(positions, eps, 2, metric="geographic", **backend).labels.tolist() == labels


def test_positions_on_the_sphere(backend):
    X = np.random.default_rng(0).uniform((-90, -180), (90, 180), (500, 2))
    angles = haversine_distances(np.radians(X))
    assert_fit_matches(angles, np.radians(X), metric="haversine", **backend)
    assert_fit_matches(angles * 6_371_008.8, X, metric="geographic", **backend)
    assert_k_distances_match(angles * 6_371_008.8, X, metric="geographic", **backend)
    assert gpudbscan.fit([(0, 0), (0, np.pi)], 4, 2, metric="haversine", **backend).n_clusters == 1


def make_documents(n=1300):
    """Rows of a few of 50,000 Zipf-distributed words, around topics; some are empty."""
    rng = np.random.default_rng(0)
    words = (rng.zipf(1.3, (40, 12)) % 50_000)[rng.integers(40, size=n)]
    words = np.where(rng.random(words.shape) < 0.25, rng.zipf(1.3, words.shape) % 50_000, words)
    values = rng.uniform(0.5, 1.5, words.shape) * rng.choice([1, -1], words.shape, p=[0.97, 0.03])
    values[::97] = 0
    return sparse.csr_matrix((values.ravel(), words.ravel(), np.arange(n + 1) * 12), (n, 50_000))


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "cityblock"])
def test_sparse_rows(metric):
    X = make_documents()
    original, dense = X.copy(), X[:, np.unique(X.indices)].toarray()
    distances = np.nan_to_num(cdist(dense, dense, metric), nan=1.0)
    for k in 5, 300:
        eps = choose_eps(distances, k)
        reference.assert_same_clustering(
            gpudbscan.fit(X, eps, k, metric=metric), reference.run_dbscan(distances <= eps, k)
        )
    assert_k_distances_match(distances, X, metric=metric)
    eps = choose_eps(distances)
    result = gpudbscan.fit(X[:900], eps, metric=metric)
    expected = reference.compute_border_labels(distances[900:, :900] <= eps, result.labels, result.core_mask)
    np.testing.assert_array_equal(result.predict(X[900:]), expected)
    assert X.indices.tolist() == original.indices.tolist()


def test_sparse_precomputed_with_an_empty_row_and_no_diagonal():
    D = sparse.csr_matrix(([0.5, 0.5], ([1, 2], [2, 1])), (3, 3))
    assert gpudbscan.fit(D, 1, 2, metric="precomputed").labels.tolist() == [-1, 0, 0]
    assert D.nnz == 2


@pytest.mark.parametrize("seed", range(6))
def test_precomputed_is_a_directed_graph(seed):
    rng = np.random.default_rng(seed)
    graph = kneighbors_graph(make_gaussian_clusters(seed, 300, 2).round(1), 4, mode="distance")
    matrix, weights = rng.random((150, 150)), rng.integers(-1, 4, 150)
    for D, eps, weight in (graph, 0.6, None), (matrix, 0.012, None), (matrix, 0.012, weights):
        expected = DBSCAN(eps, min_samples=3, metric="precomputed").fit(D, sample_weight=weight)
        result = gpudbscan.fit(D, eps, 3, metric="precomputed", sample_weight=weight)
        np.testing.assert_array_equal(result.labels, expected.labels_)
        np.testing.assert_array_equal(np.flatnonzero(result.core_mask), expected.core_sample_indices_)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_precomputed_agrees_with_its_points(convert):
    X, groups = make_gaussian_clusters(8, 300), np.arange(300) % 2
    D, options = cdist(X, X), {"border": "nearest", "groups": groups}
    expected, result = gpudbscan.fit(X, 2.0, **options), gpudbscan.fit(convert(D), 2.0, metric="precomputed", **options)
    reference.assert_same_clustering(result, (expected.labels, expected.core_mask))
    queries = X[:50] + 0.3
    np.testing.assert_array_equal(
        result.predict(convert(cdist(queries, X)), groups[:50]), expected.predict(queries, groups[:50])
    )
    assert_k_distances_match(D, convert(D), metric="precomputed")
    np.testing.assert_array_equal(
        gpudbscan.radius_graph(convert(D), 2, "distance", metric="precomputed").toarray(), D * (D <= 2)
    )


def test_float32_distances_are_not_compared_with_a_rounded_eps():
    D = np.array([[0, 0.1], [0.1, 0]], np.float32)
    assert gpudbscan.fit(D, 0.1, 2, metric="precomputed").n_clusters == 0
