"""The dense index's heaps, which rank by bounds and may serve both ends of a pair, against sums in column order."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.devices.cpu import CPU
from gpudbscan.index.dense import nearest
from gpudbscan.index.dense.forest import ForestSearch
from gpudbscan.inputs.arrays import to_host
from tests.index.dense.test_pipeline import build_index
from tests.index.test_spanning import check_lists, compute_forest_weights
from tests.samples import make_edge_case_input, make_gaussian_clusters


def compute_reduced_distances(X):
    reduced = np.zeros((len(X), len(X)))
    for column in X.T.astype(np.float64):
        reduced += (column[:, None] - column) ** 2
    return reduced


def check_rankings(index, X, k):
    reduced = compute_reduced_distances(X)
    check_lists(index.find_nearest(k), reduced, k)
    for stride in 1, 7:
        expected = np.sort(reduced[::stride], axis=1)[:, k - 1]
        np.testing.assert_array_equal(to_host(index.find_kth_nearest(k, stride)), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_distances_that_differ_only_by_rounding_are_ranked_by_the_defining_sum(device, dtype):
    """Each group's rows are permutations of one offset from its center, so only the order of the sum separates them."""
    rng = np.random.default_rng(0)
    groups = []
    for number in range(9):
        offsets = rng.permuted(np.tile(rng.normal(size=60), (30, 1)), axis=1)
        groups.append(np.column_stack([np.full(31, 30.0 * number), np.vstack([np.zeros(60), offsets])]))
    X = np.concatenate(groups).astype(dtype)
    assert len(np.unique(compute_reduced_distances(X)[0, 1:31])) > 2
    check_rankings(build_index(device, X, 8.0), X, k=4)


@pytest.mark.parametrize("seed", range(40))
def test_rankings_of_edge_cases(seed):
    X, eps, k = make_edge_case_input(seed, widths=(2, 17, 33))
    with CPU.activate():
        check_rankings(build_index(CPU, X, eps), X, min(k, len(X)))


@pytest.mark.parametrize("max_symmetric_k", [0, 100])
def test_heaps_that_exceed_one_batch(monkeypatch, max_symmetric_k):
    monkeypatch.setattr(nearest, "MAX_SYMMETRIC_K", max_symmetric_k)
    monkeypatch.setattr(nearest, "MAX_SYMMETRIC_BYTES", 0)
    X = make_gaussian_clusters(0, n=1400, width=24) * np.random.default_rng(0).uniform(0.5, 2, (1400, 1))
    with CPU.activate():
        index = build_index(CPU, X, 5.0)
        index.generator.max_batch_edges = 1 << 13
        check_rankings(index, X, k=30)


@pytest.mark.parametrize("zero_row_count", [0, 3])
def test_cosine_k_distances_of_near_duplicates_equal_the_pairwise_ones(dense_backend, zero_row_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 20))[rng.integers(40, size=280)] * rng.uniform(0.5, 2, (280, 1))
    X[:zero_row_count] = 0
    graph = gpudbscan.radius_graph(X, 2.5, metric="cosine", mode="distance", device="cpu")
    expected = np.sort(graph.toarray(), axis=1)[:, 5]
    np.testing.assert_array_equal(to_host(gpudbscan.k_distances(X, 6, metric="cosine", **dense_backend)), expected)


def test_forest_deepens_a_filter_that_cannot_separate_the_clusters():
    """A few axes rule out other clusters at the radius of one, but not at the distance between two."""
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(100, 200)), 12, axis=0) + 0.1 * rng.normal(size=(1200, 200))
    with CPU.activate():
        index = build_index(CPU, X, 2.0)
        search = ForestSearch(index.generator, index.layout, index.find_nearest(1))
        weights = np.sort(search.find_forest().reduced)
    assert search.generator.plan.depth > index.generator.plan.depth
    np.testing.assert_array_equal(weights, compute_forest_weights(compute_reduced_distances(X)))
