"""The hierarchy against its definition, against scikit-learn, and against `fit`."""

import pickle
from itertools import product

import numpy as np
import pytest
import sklearn.cluster
from scipy.cluster.hierarchy import cophenet, is_valid_linkage
from scipy.sparse import csr_array
from scipy.spatial.distance import squareform

import gpudbscan
from tests.algorithms.hierarchy import reference
from tests.conftest import select_backend

SELECTIONS = [
    {"min_cluster_size": size, "method": method, "allow_single_cluster": allows_root, **extra}
    for size, method, allows_root, extra in product(
        (2, 5, 20), ("eom", "leaf"), (False, True), ({}, {"epsilon": 1.0}, {"epsilon": 2.7}, {"max_cluster_size": 25})
    )
]


def make_blobs(row_count=160, column_count=2, seed=0):
    rng = np.random.default_rng(seed)
    blobs = rng.integers(0, 5, row_count)
    centers, spreads = rng.uniform(-12, 12, (5, column_count)), np.array([0.2, 0.5, 1, 1, 3])
    return centers[blobs] + spreads[blobs, None] * rng.normal(size=(row_count, column_count))


def make_case(name):
    """Return X, min_samples and groups."""
    rng = np.random.default_rng(1)
    return {
        "blobs": lambda: (make_blobs(), 5, None),
        "single-linkage": lambda: (make_blobs(), 1, None),
        "lattice": lambda: (np.argwhere(rng.random((18, 18)) < 0.5).astype(float), 3, None),
        "duplicates": lambda: (make_blobs().round(), 4, None),
        "equal": lambda: (np.ones((70, 2)), 5, None),
        "few": lambda: (make_blobs(4), 2, None),
        "two": lambda: (make_blobs(2), 2, None),
        "groups": lambda: (make_blobs(), 4, np.append(rng.integers(0, 3, 157), [3, 3, 4])),
        "tiny-groups": lambda: (make_blobs(12), 4, np.arange(12) // 2),
    }[name]()


CASES = "blobs", "single-linkage", "lattice", "duplicates", "equal", "few", "two", "groups", "tiny-groups"


def renumber(labels):
    """Number the clusters by their lowest rows."""
    numbers = {-1: -1}
    return np.array([numbers.setdefault(label, len(numbers) - 1) for label in labels])


def assert_matches(result, expected):
    np.testing.assert_array_equal(result.labels, expected.labels)
    np.testing.assert_allclose(result.probabilities, expected.probabilities, atol=1e-14)
    np.testing.assert_allclose(result.outlier_scores, expected.outlier_scores, atol=1e-14)
    assert result.sizes.tolist() == np.bincount(expected.labels + 1)[1:].tolist()


@pytest.mark.parametrize("name", CASES)
def test_the_hierarchy_matches_the_definition(backend, name):
    X, min_samples, groups = make_case(name)
    hierarchy = gpudbscan.build_hierarchy(X, min_samples, groups=groups, **backend)
    weights, core_distances = reference.compute_reachability(reference.compute_distances(X, groups=groups), min_samples)
    minimax = reference.compute_minimax(weights)
    np.testing.assert_array_equal(hierarchy.core_distances, core_distances)
    np.testing.assert_array_equal(hierarchy.edge_weights, weights[tuple(hierarchy.edges.T)])
    linkage = hierarchy.to_linkage()
    assert is_valid_linkage(linkage)
    np.testing.assert_array_equal(cophenet(linkage), squareform(minimax))
    for options in SELECTIONS[:: 1 if backend["device"] == "cpu" and backend["algorithm"] == "tree" else 7]:
        assert_matches(hierarchy.extract_hdbscan(**options), reference.run_hdbscan(minimax, **options))


@pytest.mark.parametrize("name", CASES)
def test_extract_dbscan_equals_fit_at_and_beside_edge_weights(native_backend, name):
    X, min_samples, groups = make_case(name)
    hierarchy = gpudbscan.build_hierarchy(X, min_samples, groups=groups, **native_backend)
    weights = np.unique(hierarchy.edge_weights)
    weights = weights[(weights > 0) & (weights < np.inf)][:: 1 + len(weights) // 12]
    for eps in [1e-9, 1e9, *weights, *np.nextafter(weights, 0)]:
        result = hierarchy.extract_dbscan(eps)
        expected = gpudbscan.fit(X, eps, min_samples, groups=groups, **native_backend)
        np.testing.assert_array_equal(result.labels, expected.labels)
        np.testing.assert_array_equal(result.core_mask, expected.core_mask)
        assert result.n_clusters == expected.n_clusters


@pytest.mark.parametrize("name", ["lattice", "duplicates", "groups"])
def test_shuffling_changes_only_the_numbering(native_backend, name):
    X, min_samples, groups = make_case(name)
    hierarchy = gpudbscan.build_hierarchy(X, min_samples, groups=groups, **native_backend)
    order = np.random.default_rng(2).permutation(len(X))
    shuffled_groups = None if groups is None else groups[order]
    shuffled = gpudbscan.build_hierarchy(X[order], min_samples, groups=shuffled_groups, **native_backend)
    np.testing.assert_array_equal(shuffled.edge_weights, hierarchy.edge_weights)
    for options in SELECTIONS:
        result, expected = shuffled.extract_hdbscan(**options), hierarchy.extract_hdbscan(**options)
        np.testing.assert_array_equal(result.labels, renumber(expected.labels[order]))
        np.testing.assert_array_equal(result.probabilities, expected.probabilities[order])
        np.testing.assert_array_equal(result.outlier_scores, expected.outlier_scores[order])


def test_a_tie_in_stability_selects_the_parent():
    # Each group of 4 is born at weight 2 and splits at 1: 4 x (1 - 1/2). Its pairs end at 2/3: 2 x 2 x (3/2 - 1).
    pair_weight = 2 / 3
    distances = np.full((8, 8), 2.0)
    for size, weight in (4, 1.0), (2, pair_weight), (1, 0.0):
        distances[np.arange(8)[:, None] // size == np.arange(8) // size] = weight
    hierarchy = gpudbscan.build_hierarchy(distances, 1, metric="precomputed")
    assert hierarchy.extract_hdbscan(2).labels.tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    distances[distances == pair_weight] = 0.66
    assert gpudbscan.build_hierarchy(distances, 1, metric="precomputed").extract_hdbscan(2).n_clusters == 4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("min_samples", [1, 2])
def test_it_equals_scikit_learn_without_ties(seed, min_samples):
    X = make_blobs(200, seed=seed)
    hierarchy = gpudbscan.build_hierarchy(X, min_samples)
    assert len(np.unique(hierarchy.edge_weights)) == len(X) - 1
    for options in SELECTIONS:
        if "epsilon" in options:
            continue  # scikit-learn raises TypeError for it under current NumPy
        expected = sklearn.cluster.HDBSCAN(
            options["min_cluster_size"],
            min_samples,
            max_cluster_size=options.get("max_cluster_size"),
            cluster_selection_method=options["method"],
            allow_single_cluster=options["allow_single_cluster"],
            copy=True,
        ).fit(X)
        result = hierarchy.extract_hdbscan(**options)
        np.testing.assert_array_equal(result.labels, renumber(expected.labels_))
        np.testing.assert_allclose(result.probabilities, expected.probabilities_, atol=1e-12)


@pytest.mark.parametrize(("column_count", "decimals"), [(2, 0), (3, 9), (40, 0), (40, 9)])
def test_edge_weights_equal_scikit_learns_on_several_blocks(native_backend, column_count, decimals):
    X = make_blobs(1500, column_count).round(decimals)
    expected = sklearn.cluster.HDBSCAN(min_samples=7, copy=True).fit(X)._single_linkage_tree_["value"]
    hierarchy = gpudbscan.build_hierarchy(X, 7, **native_backend)
    np.testing.assert_allclose(hierarchy.edge_weights, expected, rtol=1e-14)
    np.testing.assert_array_equal(hierarchy.core_distances, gpudbscan.k_distances(X, 7, **native_backend))


def make_metric_case(name):
    X = make_blobs(300, 6)
    sparse = np.where(X > 3, X, 0)
    return {
        "manhattan": lambda: (X, {"metric": "manhattan"}),
        "minkowski": lambda: (X, {"metric": "minkowski", "p": 3}),
        "mahalanobis": lambda: (X, {"metric": "mahalanobis"}),
        "cosine-zero-rows": lambda: (sparse * (np.arange(300) % 40 > 0)[:, None], {"metric": "cosine"}),
        "correlation-constant-rows": lambda: (np.vstack([X, np.ones((2, 6))]), {"metric": "correlation"}),
        "geographic": lambda: (X[:, :2], {"metric": "geographic"}),
        "periodic": lambda: (X[:, :2], {"boxsize": 10}),
        "jaccard": lambda: (make_blobs(300, 40) > 3, {"metric": "jaccard"}),
        "hamming": lambda: (make_blobs(300, 40) > 3, {"metric": "hamming"}),
        "canberra": lambda: (X, {"metric": "canberra"}),
        "callable": lambda: (X[:60], {"metric": lambda a, b: abs(a - b).max()}),
        "sparse": lambda: (csr_array(sparse), {}),
        "sparse-cosine": lambda: (csr_array(sparse), {"metric": "cosine"}),
        "precomputed": lambda: (reference.compute_distances(X), {"metric": "precomputed"}),
        "precomputed-sparse": lambda: (gpudbscan.radius_graph(X, 3, "distance"), {"metric": "precomputed"}),
    }[name]()


METRIC_CASES = (
    *("manhattan", "minkowski", "mahalanobis", "cosine-zero-rows", "correlation-constant-rows", "geographic"),
    *("periodic", "jaccard", "hamming", "canberra", "callable", "sparse", "sparse-cosine", "precomputed"),
    "precomputed-sparse",
)


@pytest.mark.parametrize("name", METRIC_CASES)
@pytest.mark.parametrize("index", ["numpy", "cpu-tree"])
def test_every_kind_of_metric_matches_its_radius_graph(request, index, name):
    select_backend(request, index)  # only its startup costs apply, so the planner chooses the index
    X, options = make_metric_case(name)
    options |= {"device": "cpu"}
    graph = gpudbscan.radius_graph(X, 1e8, "distance", **options).tocoo()
    distances = np.full(graph.shape, np.inf)
    distances[graph.row, graph.col] = graph.data
    weights, core_distances = reference.compute_reachability(distances, 4)
    minimax = reference.compute_minimax(weights)
    hierarchy = gpudbscan.build_hierarchy(X, 4, **options)
    np.testing.assert_array_equal(hierarchy.core_distances, core_distances)
    np.testing.assert_array_equal(cophenet(hierarchy.to_linkage()), squareform(minimax))
    result, expected = hierarchy.extract_hdbscan(8), reference.run_hdbscan(minimax, 8)
    assert_matches(result, expected)
    eps = np.median(core_distances[core_distances > 0])
    np.testing.assert_array_equal(hierarchy.extract_dbscan(eps).labels, gpudbscan.fit(X, eps, 4, **options).labels)
    queries = np.arange(1, 40)  # none is a row of zeros, whose distance to a copy of itself is not 0
    expected_labels = reference.predict_labels(distances[queries], core_distances, 4, expected)
    np.testing.assert_array_equal(result.predict(X[queries]), expected_labels)


@pytest.mark.parametrize("name", ["blobs", "single-linkage", "lattice", "duplicates", "equal", "groups"])
def test_predict_takes_the_nearest_row_by_mutual_reachability(backend, name):
    X, min_samples, groups = make_case(name)
    rng = np.random.default_rng(3)
    queries = np.vstack([X[:30], rng.uniform(-20, 20, (60, 2)), rng.integers(-20, 40, (60, 2)) / 2])
    query_groups = None if groups is None else rng.integers(0, 6, len(queries))
    weights, core_distances = reference.compute_reachability(reference.compute_distances(X, groups=groups), min_samples)
    options = {"allow_single_cluster": name == "equal"}
    expected = reference.run_hdbscan(reference.compute_minimax(weights), **options)
    distances = reference.compute_distances(queries, X, groups, query_groups)
    expected_labels = reference.predict_labels(distances, core_distances, min_samples, expected)
    assert expected_labels.min() == -1 < expected_labels.max()
    result = gpudbscan.build_hierarchy(X, min_samples, groups=groups, **backend).extract_hdbscan(**options)
    for _ in range(2):  # the second call reuses the index
        np.testing.assert_array_equal(result.predict(queries, query_groups), expected_labels)


def test_a_pickled_hierarchy_and_result_do_not_refer_to_the_originals(native_backend):
    X = make_blobs()
    hierarchy = gpudbscan.build_hierarchy(X, 5, **native_backend)
    result = hierarchy.extract_hdbscan()
    labels, predicted = result.labels.copy(), result.predict(X)
    hierarchy_copy, result_copy = pickle.loads(pickle.dumps((hierarchy, result)))
    hierarchy.tree.dendrogram.weights[:] = 0
    np.testing.assert_array_equal(hierarchy_copy.extract_hdbscan().labels, labels)
    np.testing.assert_array_equal(result_copy.predict(X), predicted)
