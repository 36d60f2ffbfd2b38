"""Seeded edge cases against the four rules, on every index and device."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.index.tree import precision
from tests import reference
from tests.conftest import select_backend
from tests.samples import make_edge_case_input, make_gaussian_clusters


def assert_matches_reference(X, eps, min_samples, **options):
    original = X.copy()
    result = gpudbscan.fit(X, eps, min_samples, **options)
    reference.assert_same_clustering(result, reference.run_dbscan(reference.compute_adjacency(X, eps), min_samples))
    np.testing.assert_array_equal(X, original)
    return result


@pytest.mark.parametrize("seed", range(12))
def test_edge_case_inputs(backend, seed):
    assert_matches_reference(*make_edge_case_input(seed), **backend)


@pytest.mark.parametrize("first_seed", range(100, 400, 100))
def test_many_edge_case_inputs_in_float64_and_float32(native_backend, first_seed):
    for seed in range(first_seed, first_seed + 50):
        X, eps, min_samples = make_edge_case_input(seed)
        assert_matches_reference(X, eps, min_samples, **native_backend)
        if abs(X).max() < 1e38:
            assert_matches_reference(X.astype(np.float32), eps, min_samples, **native_backend)


@pytest.mark.parametrize("algorithm", ["tree", "brute"])
def test_labels_do_not_depend_on_the_thread_count(request, algorithm):
    options = select_backend(request, "cpu-tree") | {"algorithm": algorithm}
    X = np.random.default_rng(0).random((40_000, 2))
    expected = gpudbscan.fit(X, 0.0062, 5, **options | {"n_jobs": 1})
    assert expected.n_clusters > 100
    for n_jobs in 2, 3, 16, -1, -50:
        result = gpudbscan.fit(X, 0.0062, 5, **options | {"n_jobs": n_jobs})
        reference.assert_same_clustering(result, (expected.labels, expected.core_mask))


def make_near_threshold_pairs(width, spread, offset, seed=0, pair_count=333):
    """Isolated pairs whose distance differs from 1 by 1e-15 to 1e-4, in columns of very different scales."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(pair_count, width)) * np.geomspace(spread, spread / 30, width) + offset
    steps = rng.normal(size=(pair_count, width)) * np.geomspace(1, 1e-6, width)
    lengths = 1 + rng.choice([-1, 1], (pair_count, 1)) * 10.0 ** rng.uniform(-15, -4, (pair_count, 1))
    steps *= lengths / np.linalg.norm(steps, axis=1, keepdims=True)
    return np.concatenate([centers, centers + steps])


@pytest.mark.parametrize(("width", "spread", "offset"), [(3, 300, 0), (19, 20, 1e6), (70, 500, 0), (131, 1e5, 1e5)])
@pytest.mark.parametrize("scale", [1, 2.0**-40, 2.0**40], ids=["plain", "below float16", "above float16"])
def test_filters_classify_near_threshold_pairs_exactly(backend, width, spread, offset, scale):
    result = assert_matches_reference(make_near_threshold_pairs(width, spread, offset) * scale, scale, 2, **backend)
    assert 100 < result.n_clusters < 250


def test_tree_misclassifies_pairs_with_a_smaller_error_bound(request, monkeypatch):
    monkeypatch.setattr(precision, "FLOAT32_UNIT_ROUNDOFF", precision.FLOAT32_UNIT_ROUNDOFF / 1000)
    monkeypatch.setattr(precision, "NEGLIGIBLE_RELATIVE_ERROR", 0.0)  # the bound is at least this
    with pytest.raises(AssertionError):
        assert_matches_reference(make_near_threshold_pairs(3, 300, 0), 1, 2, **select_backend(request, "cpu-tree"))


@pytest.mark.parametrize("noise", [0, 1e-4, 3e-3])
def test_wide_points_on_a_plane(backend, noise):
    rng = np.random.default_rng(0)
    plane = np.linalg.qr(rng.normal(size=(60, 2)))[0].T
    X = rng.integers(45, size=(1500, 2)) @ plane + 100 + noise * rng.normal(size=(1500, 60))
    result = assert_matches_reference(X, 1.0, 3, **backend)
    assert result.plan.engine == "dense" or "lie on 2 axes" in result.plan.reason


@pytest.mark.parametrize("scale", [1, 1e100], ids=["uncertain pairs", "beyond float32"])
def test_projected_points_fall_back_to_all_columns_in_float64(native_backend, scale):
    rng = np.random.default_rng(0)
    plane = np.linalg.qr(rng.normal(size=(20, 2)))[0].T
    X = rng.integers(14, size=(3000, 2)) @ plane * scale
    assert_matches_reference(X, scale, 40, **native_backend)


def test_projection_accounts_for_one_point_off_the_plane(backend):
    X = np.zeros((1000, 30))
    X[:, :2] = np.random.default_rng(0).random((1000, 2)) * 10
    X[501, 17] = 0.49
    X[502, 11] = 7.0
    assert_matches_reference(X, 0.5, 6, **backend)


def test_duplicate_points_at_distance_eps(native_backend):
    """The float32 rechecks exceed `recheck_budget`, so the tree repeats the fit in float64."""
    X = np.random.default_rng(0).integers(8, size=(4000, 2)) * 0.1
    assert assert_matches_reference(X, 0.1, 5, **native_backend).n_clusters > 1


@pytest.mark.parametrize("min_samples", [40, 64, 300, 1500])
def test_large_min_samples(backend, min_samples):
    X = make_gaussian_clusters(0, 2000, 2)
    eps = np.median(np.sqrt(np.sort(reference.compute_squared_distances(X), axis=1)[:, min_samples]))
    assert assert_matches_reference(X, eps, min_samples, **backend).border_mask.any()
