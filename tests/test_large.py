"""Inputs of a million points or more. Run them with `pytest -m large`."""

import numpy as np
import pytest
from scipy.spatial import cKDTree
from sklearn.cluster import DBSCAN

import gpudbscan
from tests import reference
from tests.conftest import select_backend

pytestmark = pytest.mark.large


@pytest.fixture(params=["cpu-tree", pytest.param("gpu-tree", marks=pytest.mark.gpu)])
def tree_options(request):
    return select_backend(request, request.param)


def test_an_eps_larger_than_the_data(tree_options):
    result = gpudbscan.fit(np.random.default_rng(0).random((5_000_000, 3)), 10, **tree_options)
    assert result.core_mask.all() and not result.labels.any()


@pytest.mark.parametrize(
    ("distinct", "row_count", "eps"),
    [
        (np.ones((1, 2)), 5_000_000, 0.03),
        (np.random.default_rng(0).random((1000, 2)), 5_000_000, 0.03),
        (np.indices((30, 30)).reshape(2, -1).T * 0.1, 1_000_000, 0.1),
    ],
    ids=["one point", "a thousand points", "a grid that ties with eps"],
)
def test_many_duplicate_points(tree_options, distinct, row_count, eps):
    row_ids = np.append(np.arange(len(distinct)), np.random.default_rng(1).integers(len(distinct), size=row_count))
    labels, core_mask = reference.run_dbscan(reference.compute_adjacency(distinct, eps), 5, np.bincount(row_ids))
    reference.assert_same_clustering(
        gpudbscan.fit(distinct[row_ids], eps, 5, **tree_options), (labels[row_ids], core_mask[row_ids])
    )


def test_a_far_outlier_changes_nothing(tree_options):
    X = np.random.default_rng(0).normal(size=(1_000_000, 2))
    labels = gpudbscan.fit(np.vstack([X, [1e30, 1e30]]), 0.004, **tree_options).labels
    np.testing.assert_array_equal(labels, np.append(DBSCAN(0.004).fit(X).labels_, -1))


def test_a_huge_min_samples(tree_options):
    X = np.random.default_rng(0).normal(size=(1_000_000, 2))
    result, sample = gpudbscan.fit(X, 0.2, 10_000, **tree_options), X[:3000]
    core_mask = cKDTree(X).query_ball_point(sample, 0.2, return_length=True) >= 10_000
    has_core_neighbor = cKDTree(X[result.core_mask]).query(sample)[0] <= 0.2
    np.testing.assert_array_equal(result.core_mask[:3000], core_mask)
    np.testing.assert_array_equal(result.labels[:3000], np.where(has_core_neighbor, 0, -1))


def test_more_clusters_than_float32_has_integers(tree_options):
    row_count = 2**24 + 5
    np.testing.assert_array_equal(
        gpudbscan.fit(np.arange(row_count)[:, None], 0.5, 1, **tree_options).labels, np.arange(row_count)
    )


@pytest.mark.parametrize("backend_name", ["cpu-dense", pytest.param("gpu-dense", marks=pytest.mark.gpu)])
def test_more_than_two_to_the_31_values(backend_name, request):
    """Only the last rows, whose offsets need 64 bits, are a cluster."""
    row_count = 2**19 + 64
    X = np.zeros((row_count, 4096), np.uint8)
    X[:, :3] = np.stack(np.unravel_index(np.arange(row_count), (82, 82, 82)), axis=1) * 3
    X[-5:] = X[-1]
    labels = gpudbscan.fit(X, 1, 5, **select_backend(request, backend_name)).labels
    assert np.flatnonzero(labels == 0).tolist() == list(range(row_count - 5, row_count)) and labels.max() == 0
