"""The tree's k-nearest lists and spanning forest, on inputs of several leaves, against the matrix of distances."""

import numpy as np
import pytest

from gpudbscan.index.spanning import NearestLists
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import to_host
from gpudbscan.kernels.tree.nearest_lists import MAX_LIST_K
from gpudbscan.metrics.metric import Points
from gpudbscan.planning.execution import run_with_index
from gpudbscan.planning.validated_input import validate_options
from tests import reference
from tests.conftest import select_backend
from tests.index.test_spanning import check_lists, compute_forest_weights

ROW_COUNT = 1500


@pytest.fixture(params=["cpu-tree", pytest.param("gpu-tree", marks=pytest.mark.gpu)])
def tree_backend(request):
    return select_backend(request, request.param)


def make_points(kind, row_count=ROW_COUNT, column_count=2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    match kind:
        case "blobs":
            return X * rng.choice([0.1, 1], (row_count, 1)) + 9 * rng.integers(0, 3, (row_count, column_count))
        case "lattice":  # inexact in float32
            return 0.1 * rng.integers(0, 45, X.shape)
        case "near ties":  # that float32 cannot order
            return rng.integers(0, 45, X.shape) + 1e-9 * X
        case "duplicates":
            return X[np.minimum(rng.geometric(0.02, row_count), rng.geometric(0.02, row_count))]
        case "outliers":  # that float32 storage clamps
            X[:3] = 1e6 * X[:3] + 1e9
        case "dense cluster":  # below float32's resolution
            X[: row_count // 3] = 1 + 1e-11 * X[: row_count // 3]
        case "huge float32":
            X[:3] *= 1e30
            return X.astype(np.float32)
        case "tiny float32":
            X[: row_count // 30] *= 1e-30
            return X.astype(np.float32)
    return X


def query_tree(X, k, run_queries, query_count=0, **options):
    workload = Workload(name="test", reduced_eps=None, k=k, keeps_lists=True, query_count=query_count)
    return run_with_index(validate_options(X, **options), workload, run_queries)[0]


def check_forest(forest, reduced, floors):
    weights = np.maximum(reduced, np.maximum(floors[:, None], floors))
    left, right, forest_weights = map(to_host, forest)
    np.testing.assert_array_equal(weights[left, right], forest_weights)
    np.testing.assert_array_equal(np.sort(forest_weights), compute_forest_weights(weights))
    chosen_weights = np.full_like(weights, np.inf)
    chosen_weights[left, right] = forest_weights
    assert len(compute_forest_weights(chosen_weights)) == len(left)  # no cycle


def check_queries(X, k, reduced=None, **options):
    """Without `reduced`, the reference is the defining formula on every pair. Return the coordinates' final type."""

    def run_queries(index):
        lists, xp = index.find_nearest(k), index.device.xp
        left, right = (xp.asarray(rows.ravel()) for rows in np.indices((len(X), len(X)), np.int32))
        matrix = to_host(index.measure_pairs(left, right)).reshape(len(X), -1) if reduced is None else reduced
        kth_distances = [to_host(index.find_kth_nearest(k, stride)) for stride in (1, 7)]
        return matrix, lists, kth_distances, index.find_spanning_forest(lists), index.variant.real

    matrix, lists, kth_distances, forest, real = query_tree(X, k, run_queries, **options)
    floors = np.sort(matrix, axis=1)[:, k - 1]
    check_lists(lists, matrix, k)
    np.testing.assert_array_equal(kth_distances[0], floors)
    np.testing.assert_array_equal(kth_distances[1], floors[::7])
    check_forest(forest, matrix, floors)
    return real


@pytest.mark.parametrize("k", [1, 2, 10, MAX_LIST_K, MAX_LIST_K + 1])
@pytest.mark.parametrize(
    "kind", ["blobs", "lattice", "near ties", "duplicates", "outliers", "dense cluster", "huge float32", "tiny float32"]
)
def test_results_are_those_of_float64(tree_backend, kind, k):
    X = make_points(kind)
    check_queries(X, k, reference.compute_squared_distances(X), **tree_backend)


@pytest.mark.parametrize(("kind", "k"), [("near ties", 6), ("duplicates", 3), ("outliers", MAX_LIST_K + 1)])
def test_emulated_results_are_those_of_float64(request, kind, k):
    X = make_points(kind, 900)
    check_queries(X, k, reference.compute_squared_distances(X), **select_backend(request, "emulated-tree"))


@pytest.mark.parametrize(("kind", "expected"), [("blobs", "float32"), ("dense cluster", "float64")])
def test_coordinates_stay_float32_unless_they_filter_badly(tree_backend, kind, expected):
    assert check_queries(make_points(kind), 5, **tree_backend) == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metric": "manhattan", "boxsize": 4.5},
        {"metric": "chebyshev"},
        {"metric": "minkowski", "p": 3},
        {"metric": "cosine"},
    ],
    ids=str,
)
def test_results_are_those_of_the_defining_formula(tree_backend, options):
    X = 0.05 + make_points("lattice", 1000, 7)
    X[::10] = X[1]
    check_queries(X, 40, **options, **tree_backend)


@pytest.mark.parametrize("k", [1, 4, MAX_LIST_K + 1])
def test_groups_stay_apart(tree_backend, k):
    X, groups = make_points("duplicates"), np.random.default_rng(1).geometric(0.1, ROW_COUNT)
    reduced = np.where(groups[:, None] == groups, reference.compute_squared_distances(X), np.inf)
    check_queries(X, k, reduced, groups=groups, **tree_backend)


def test_floors_may_be_arbitrary(tree_backend):
    X, rng = make_points("duplicates"), np.random.default_rng(2)
    floors, groups = rng.choice([0, 0.01, 0.3, 1e60, np.inf], ROW_COUNT), rng.integers(0, 2, ROW_COUNT)

    def find_forest(index):
        xp = index.device.xp
        rows = xp.arange(ROW_COUNT, dtype=np.int32)[:, None]
        return index.find_spanning_forest(NearestLists(rows=rows, reduced=xp.asarray(floors)[:, None]))

    reduced = np.where(groups[:, None] == groups, reference.compute_squared_distances(X), np.inf)
    check_forest(query_tree(X, 1, find_forest, groups=groups, **tree_backend), reduced, floors)


@pytest.mark.parametrize("k", [3, ROW_COUNT])
@pytest.mark.parametrize("group_count", [1, 3])
def test_external_queries_find_their_groups_from_any_distance(tree_backend, k, group_count):
    X, queries = make_points("lattice"), make_points("outliers", 200).round(1)
    groups, query_groups = (np.arange(len(rows), dtype=np.int32) % group_count for rows in (X, queries))
    options = {"groups": groups} if group_count > 1 else {}

    def find_lists(index):
        to_device = index.device.copy_to_device
        return index.find_nearest(k, Points(X=to_device(queries), group=to_device(query_groups) if options else None))

    reduced = np.where(query_groups[:, None] == groups, ((queries[:, None] - X) ** 2).sum(axis=2), np.inf)
    check_lists(query_tree(X, k, find_lists, len(queries), **options, **tree_backend), reduced, k)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_large_sets_of_duplicates_are_joined_by_one_edge(tree_backend, metric):
    """There are 2e10 tied pairs between the sets, so measuring each would time out."""
    X = np.array([[0.1, 0.2], [0.7, 0.3]])[np.random.default_rng(0).integers(0, 2, 300_000)]
    forest = query_tree(
        X, 5, lambda index: index.find_spanning_forest(index.find_nearest(5)), metric=metric, **tree_backend
    )
    left, right, weights = map(to_host, forest)
    assert len(weights) == len(X) - 1 and np.count_nonzero(weights) == 1
    np.testing.assert_array_equal(X[left, 0] != X[right, 0], weights > 0)
