"""Bray-Curtis and Canberra in kernels: SciPy's values to the bit, whatever the boxes prune."""

import numpy as np
import pytest
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist

import gpudbscan
from gpudbscan.errors import MemoryLimitError
from gpudbscan.index.dense.ratio_generator import RatioGenerator
from tests import processes, reference
from tests.conftest import select_backend
from tests.samples import make_gaussian_clusters

pytestmark = pytest.mark.parametrize("metric", ["braycurtis", "canberra"])


@pytest.fixture(params=["cpu-dense", pytest.param("gpu-dense", marks=pytest.mark.gpu)])
def kernel_backend(request):
    return select_backend(request, request.param)


def make_rows(kind, row_count=900, width=5):
    rng, X = np.random.default_rng(1), make_gaussian_clusters(1, row_count, width)
    if kind == "counts":
        return (X.clip(0) * (rng.random((row_count, 1)) < 0.95)).astype(np.uint8)
    if kind == "extremes":  # differences and sums overflow, and weighted terms underflow
        return X.round() * rng.choice([5e-324, 1e-310, 1, 1e306, 1.2e307], (row_count, 1))
    return {"signed": X, "positive": (X + 20).astype(np.float32), "ties": X.round(), "offset": X + 1e12}[kind]


def compute_distances(A, B, metric, parameters):
    distances = cdist(A, B, metric, **parameters)
    return np.where(np.isnan(distances), np.inf, distances)


def compute_own_distances(X, metric, parameters):
    distances = compute_distances(X, X, metric, parameters)
    np.fill_diagonal(distances, 0)
    return distances


def choose_tied_eps(distances, k=6):
    """Return a distance that occurs, so that one wrong bit changes the neighbors."""
    k_distances = np.sort(distances, axis=1)[:, k - 1 :]
    k_distances = np.where(k_distances > 0, k_distances, np.inf).min(axis=1)
    return float(np.quantile(k_distances, 0.4, method="lower"))


@pytest.mark.parametrize("width", [1, 5, 40])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", ["signed", "positive", "ties", "counts", "offset", "extremes"])
def test_neighbors_and_distances_equal_scipys(kernel_backend, metric, kind, is_weighted, width):
    X = make_rows(kind, width=width)
    parameters = {"w": np.resize([0.3, 0, 1.7, 1e-3, 1], width)} if is_weighted else {}
    distances = compute_own_distances(X, metric, parameters)
    eps, options = choose_tied_eps(distances), {"metric": metric, "metric_params": parameters, **kernel_backend}
    reference.assert_same_clustering(gpudbscan.fit(X, eps, 6, **options), reference.run_dbscan(distances <= eps, 6))
    np.testing.assert_array_equal(gpudbscan.k_distances(X, 6, **options), np.sort(distances, axis=1)[:, 5])
    graph = gpudbscan.radius_graph(X, eps, mode="distance", **options)
    rows, columns = np.nonzero(distances <= eps)
    np.testing.assert_array_equal(graph.indices, columns)
    np.testing.assert_array_equal(graph.data, distances[rows, columns])


@pytest.mark.parametrize("border", ["first", "nearest"])
def test_groups_and_prediction(dense_backend, metric, border):
    rows, parameters = make_rows("signed", 700, 3), {"w": np.array([0.5, 1, 3])}
    X, queries, groups = rows[:600], rows[600:].round(1), np.arange(700) % 2
    distances = compute_distances(np.concatenate([X, queries]), X, metric, parameters)
    distances[groups[:, None] != groups[:600]] = np.inf
    eps, options = choose_tied_eps(distances), {"metric": metric, "metric_params": parameters, **dense_backend}
    result = gpudbscan.fit(X, eps, 6, groups=groups[:600], border=border, **options)
    labels, core_mask = reference.run_dbscan(distances[:600] <= eps, 6)
    ranking = distances if border == "nearest" else None
    expected = reference.compute_border_labels(distances <= eps, labels, core_mask, ranking)
    np.testing.assert_array_equal(result.labels, expected[:600])
    np.testing.assert_array_equal(result.predict(queries, groups=groups[600:]), expected[600:])


def test_spanning_tree_has_the_reference_weights(kernel_backend, metric):
    X = make_rows("signed")
    distances = compute_own_distances(X, metric, {})
    core_distances = np.sort(distances, axis=1)[:, 4]
    reachabilities = np.maximum(distances, np.maximum.outer(core_distances, core_distances))
    hierarchy = gpudbscan.build_hierarchy(X, min_samples=5, metric=metric, **kernel_backend)
    np.testing.assert_array_equal(hierarchy.edge_weights, np.sort(minimum_spanning_tree(reachabilities).data))


def test_a_small_fit_needs_no_compiler(tmp_path, metric):
    script = f"""
        import sys, numpy, gpudbscan
        result = gpudbscan.fit(numpy.random.default_rng(0).random((500, 4)), 4.0, metric={metric!r})
        print(result.n_clusters, "numba" in sys.modules)
    """
    assert processes.run_script(script, NUMBA_CACHE_DIR=tmp_path) == "1 False"


def test_boxes_prune_most_pairs_of_blocks(monkeypatch, request, metric):
    pair_counts, create_filter = [], RatioGenerator.create_filter

    def create_counting_filter(*arguments):
        original = create_filter(*arguments)

        def mark_candidates(batch, pair_count):
            pair_counts.append(pair_count)
            original.mark_candidates(batch, pair_count)

        return original._replace(mark_candidates=mark_candidates)

    monkeypatch.setattr(RatioGenerator, "create_filter", create_counting_filter)
    X = np.random.default_rng(0).lognormal(size=(100 * 256, 2))
    gpudbscan.fit(X, 0.003, 5, metric=metric, **select_backend(request, "cpu-dense"))
    assert 100 <= sum(pair_counts) < 100 * 100 / 2 / 4


def test_scipy_serves_a_budget_that_the_panel_exceeds(request, metric):
    X, backend = make_rows("positive", 12_000, 200), select_backend(request, "cpu-dense")
    options = {"metric": metric, "groups": np.arange(len(X)) // 100, **backend}
    expected = gpudbscan.k_distances(X, 3, **options)
    np.testing.assert_array_equal(gpudbscan.k_distances(X, 3, max_memory="22MB", **options), expected)


def test_the_stated_memory_requirement_is_the_least(request, metric):
    X, options = make_rows("signed"), {"metric": metric, **select_backend(request, "cpu-dense")}
    with pytest.raises(MemoryLimitError) as raised:
        gpudbscan.neighbor_counts(X, 0.3, max_memory="1MB", **options)
    with pytest.raises(MemoryLimitError):
        gpudbscan.neighbor_counts(X, 0.3, max_memory=raised.value.required_bytes - 1, **options)
    counts = gpudbscan.neighbor_counts(X, 0.3, max_memory=raised.value.required_bytes, **options)
    np.testing.assert_array_equal(counts, (cdist(X, X, metric) <= 0.3).sum(axis=1))


def test_negative_weights_are_refused(metric):
    with pytest.raises(ValueError, match="w must not be negative"):
        gpudbscan.fit(make_rows("signed", 10, 2), 0.1, metric=metric, metric_params={"w": [1, -1]})
