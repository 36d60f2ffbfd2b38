"""Counts, the graph and k-distances."""

import numpy as np
import pytest
from scipy import sparse

import gpudbscan
from gpudbscan.devices.cpu import Cpu
from tests import reference
from tests.samples import make_edge_case_input, make_gaussian_clusters


def assert_is_least_eps(distances, squares):
    finite = np.isfinite(squares)
    assert np.isinf(distances[~finite]).all()
    distances, squares = distances[finite], squares[finite]
    assert (distances * distances >= squares).all()
    assert ((np.nextafter(distances, 0) ** 2 < squares) | (distances == 0)).all()


@pytest.mark.parametrize("seed", range(40, 48))
def test_counts_and_graph(backend, seed):
    X, eps, _ = make_edge_case_input(seed, widths=(1, 5, 33), max_rows=513)
    squares = reference.compute_squared_distances(X)
    expected = sparse.csr_matrix(squares <= eps * eps)
    np.testing.assert_array_equal(gpudbscan.neighbor_counts(X, eps, **backend), np.diff(expected.indptr))
    for mode in "connectivity", "distance":
        graph = gpudbscan.radius_graph(X, eps, mode, **backend)
        np.testing.assert_array_equal(graph.indptr, expected.indptr)
        np.testing.assert_array_equal(graph.indices, expected.indices)
        if mode == "distance":
            assert_is_least_eps(graph.data, squares[squares <= eps * eps])
        else:
            assert (graph.data == 1).all()


@pytest.mark.parametrize("seed", range(60, 72))
def test_k_distances(backend, seed):
    X, _, k = make_edge_case_input(seed, widths=(1, 5, 33), max_rows=700)
    k = min(k, len(X))
    assert_is_least_eps(
        gpudbscan.k_distances(X, k, **backend), np.sort(reference.compute_squared_distances(X))[:, k - 1]
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan", "geographic", "canberra"])
def test_a_k_distance_is_where_its_point_becomes_a_core(metric):
    X = make_gaussian_clusters(0, 100, 2)
    distances = gpudbscan.k_distances(X, 5, metric=metric)
    for row in range(0, 100, 9):
        assert gpudbscan.fit(X, distances[row], 5, metric=metric).core_mask[row]
        assert not gpudbscan.fit(X, np.nextafter(distances[row], 0), 5, metric=metric).core_mask[row]


def test_a_graph_that_exceeds_free_memory_is_refused_with_its_size(monkeypatch):
    monkeypatch.setattr(Cpu, "get_free_memory", lambda self: 100 << 20)
    with pytest.raises(MemoryError, match="the graph has 9,000,000 edges"):
        gpudbscan.radius_graph(np.zeros((3000, 1)), 1, device="cpu")
