"""`find_nearest` and `find_spanning_forest` on every index, against the full matrix of distances."""

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import cdist

import gpudbscan
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import to_host
from gpudbscan.planning.execution import run_with_index
from gpudbscan.planning.validated_input import validate_options


def make_points(kind, row_count=150):
    rng = np.random.default_rng(0)
    if kind == "lattice":
        return rng.integers(0, 9, (row_count, 2)).astype(float)
    if kind == "equal":
        return np.ones((row_count, 2))
    return rng.normal(size=(row_count, 2)) + 20 * rng.integers(0, 3, (row_count, 1))


def compute_squared_distances(A, B):
    return ((A[:, None] - B) ** 2).sum(axis=2)


def compute_forest_weights(weights):
    values, ranks = np.unique(weights, return_inverse=True)  # SciPy reads a weight of 0 as no edge
    forest = minimum_spanning_tree(np.where(weights < np.inf, ranks + 1, 0))
    return np.sort(values[forest.data.astype(int) - 1])


def check_lists(lists, reduced, k):
    rows, listed = to_host(lists.rows), to_host(lists.reduced)
    np.testing.assert_array_equal(listed, np.sort(reduced, axis=1)[:, :k])
    np.testing.assert_array_equal(np.where(rows < 0, np.inf, np.take_along_axis(reduced, rows, axis=1)), listed)
    np.testing.assert_array_equal(rows < 0, listed == np.inf)
    sorted_rows = np.sort(rows, axis=1)
    assert not ((sorted_rows[:, 1:] == sorted_rows[:, :-1]) & (sorted_rows[:, 1:] >= 0)).any()


@pytest.mark.parametrize(
    ("kind", "k", "is_grouped"),
    [("blobs", 1, False), ("blobs", 5, False), ("lattice", 4, False), ("equal", 3, False), ("blobs", 5, True)],
)
def test_lists_and_forest_match_the_distance_matrix(backend, kind, k, is_grouped):
    X = make_points(kind)
    groups = np.where(np.arange(len(X)) < 3, 2, np.arange(len(X)) % 2) if is_grouped else None
    reduced = compute_squared_distances(X, X)
    if is_grouped:
        reduced[groups[:, None] != groups] = np.inf

    def run_queries(index):
        lists = index.find_nearest(k)
        return lists, index.find_spanning_forest(lists)

    workload = Workload(name="hierarchy", reduced_eps=None, early_exit_count=k, k=k, keeps_lists=True)
    lists, forest = run_with_index(validate_options(X, groups=groups, **backend), workload, run_queries)[0]
    check_lists(lists, reduced, k)
    floors = np.sort(reduced, axis=1)[:, k - 1]
    weights = np.maximum(reduced, np.maximum(floors[:, None], floors))
    left, right, forest_weights = map(to_host, forest)
    np.testing.assert_array_equal(weights[left, right], forest_weights)
    np.testing.assert_array_equal(np.sort(forest_weights), compute_forest_weights(weights))
    graph = coo_array((np.ones(len(left)), (left, right)), weights.shape)
    assert connected_components(graph, directed=False)[0] == len(X) - len(left)


def test_dense_forest_keeps_edges_that_their_queries_replace(native_backend):
    """A scan of several rounds finds an edge from one end, which then finds a lighter one that the other end lacks."""
    X = np.random.default_rng(0).normal(size=(1000, 16))
    edge_weights = gpudbscan.build_hierarchy(X, min_samples=1, **native_backend).edge_weights
    np.testing.assert_allclose(edge_weights, compute_forest_weights(cdist(X, X)), rtol=1e-12)
