import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

import gpudbscan
from gpudbscan.algorithms import stability
from tests import reference
from tests.samples import make_gaussian_clusters

LABELED = {
    "moons": make_moons(1500, noise=0.06, random_state=7),
    "circles": make_circles(1500, noise=0.04, factor=0.5, random_state=7),
    "blobs": make_blobs(1500, 20, centers=6, random_state=7),
}


def test_a_sweep_equals_separate_fits_in_the_order_given(backend):
    X, values = make_gaussian_clusters(0, width=3), [0.9, 0.02, 40.0, 0.5, 0.9]
    results = gpudbscan.sweep(X, np.array(values), 4, **backend)
    assert [result.eps for result in results] == values
    for result, eps in zip(results, values, strict=True):
        reference.assert_same_clustering(result, reference.run_dbscan(reference.compute_adjacency(X, eps), 4))


@pytest.mark.parametrize("width", [2, 40])
def test_a_sweep_over_many_magnitudes_and_ties(native_backend, width):
    rng, values = np.random.default_rng(1), [1e-14, 0.1, 1e-7, 0.2, 1e5]
    X = rng.integers(12, size=(900, 2)) * 0.1 @ np.linalg.qr(rng.normal(size=(width, 2)))[0].T
    for result, eps in zip(gpudbscan.sweep(X, values, 9, **native_backend), values, strict=True):
        reference.assert_same_clustering(result, reference.run_dbscan(reference.compute_adjacency(X, eps), 9))


def test_rows_of_zeros_are_in_reach_only_of_the_eps_that_reach_them(backend):
    results = gpudbscan.sweep([[1, 0], [1, 0.01], [0, 0], [0, 0]], [0.01, 0.6, 1], 2, metric="cosine", **backend)
    assert [result.labels.tolist() for result in results] == [[0, 0, -1, -1], [0, 0, -1, -1], [0, 0, 0, 0]]


@pytest.mark.parametrize(("n", "width"), [(100, 1), (400, 2), (2000, 2)])
def test_pairs_that_are_close_by_chance_are_not_taken_for_the_structure(n, width):
    for seed in range(10):
        assert gpudbscan.fit(np.random.default_rng(seed).normal(size=(n, width)), "auto", 2).noise_mask.mean() < 0.7


def test_a_few_near_duplicates_are_found():
    X = np.random.default_rng(0).normal(size=(500, 30))
    assert gpudbscan.fit(np.vstack([X, X[:10] + 0.01]), "auto", 2).sizes.tolist() == [2] * 10


@pytest.mark.parametrize(("values", "error"), [([], ValueError), (0.5, TypeError), ([0.5, -1], ValueError)])
def test_a_sweep_needs_a_list_of_eps(values, error):
    with pytest.raises(error, match="eps"):
        gpudbscan.sweep([[0.0]], values)


@pytest.mark.parametrize("name", LABELED)
def test_the_suggestion_finds_the_known_clusters(name):
    X, truth = LABELED[name]
    result = gpudbscan.fit(X, "auto")
    assert result.eps == gpudbscan.suggest_eps(X)
    assert adjusted_rand_score(truth, result.labels) > 0.9


def test_the_suggestion_follows_the_scale_on_every_index(native_backend):
    X = LABELED["moons"][0][:600]
    expected = gpudbscan.suggest_eps(X, device="cpu")
    assert gpudbscan.suggest_eps(X, **native_backend) == expected
    assert gpudbscan.suggest_eps(X * 1e6 + 5, **native_backend) == pytest.approx(expected * 1e6)


def test_a_samples_suggestion_is_rescaled_to_all_the_points():
    X, truth = make_moons(60_000, noise=0.05, random_state=7)
    assert adjusted_rand_score(truth, gpudbscan.fit(X, "auto", 10).labels) > 0.95


@pytest.mark.parametrize("sample_weight", [None, 2])
def test_the_suggestion_for_a_large_min_samples_uses_a_thinned_sample(sample_weight):
    X, truth = make_blobs(40_000, centers=[[0, 0], [9, 0], [0, 9]], random_state=7)
    result = gpudbscan.fit(X, "auto", 600, sample_weight=sample_weight)
    assert adjusted_rand_score(truth, result.labels) > 0.9


@pytest.mark.parametrize("min_samples", [1, 5, 60])
def test_the_dense_hierarchy_suggests_what_fits_on_the_tree_do(min_samples):
    X = make_blobs(2500, 3, centers=6, random_state=min_samples)[0].round(1)  # with ties and duplicates
    expected = gpudbscan.suggest_eps(X, min_samples, algorithm="tree")
    assert gpudbscan.suggest_eps(X, min_samples, algorithm="brute") == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_suggestion_in_the_gap_between_clusters_and_noise_stays_there(seed):
    X, truth = make_blobs(12_000, 20, centers=5, center_box=(-25, 25), random_state=seed)
    X = np.vstack([X, np.random.default_rng(seed).uniform(-28, 28, (400, 20))])
    assert adjusted_rand_score(np.append(truth, [-1] * 400), gpudbscan.fit(X, "auto").labels) > 0.95


@pytest.mark.parametrize("copies", [1, 20, 300])
def test_distant_sets_of_duplicates_stay_separate(copies):
    X = np.repeat([[0.0], [0.001], [0.002], [50.0], [50.001], [50.002]], copies, axis=0)
    labels = gpudbscan.fit(X, "auto", 2).labels
    assert labels.min() == 0 and labels[0] != labels[-1]


def test_identical_points_are_one_cluster_and_too_few_are_refused():
    assert gpudbscan.fit(np.ones((30, 2)), "auto").n_clusters == 1
    with pytest.raises(ValueError, match="more than the 3 rows"):
        gpudbscan.suggest_eps(np.eye(3))
    with pytest.raises(ValueError, match="more than the 3 rows of the largest group"):
        gpudbscan.suggest_eps(np.eye(6), groups=[0, 1] * 3)
    with pytest.raises(TypeError, match="no option border; its further options are metric, p"):
        gpudbscan.suggest_eps(np.eye(6), border="noise")


def test_the_adjusted_rand_index_equals_scikit_learns():
    a, b = np.random.default_rng(0).integers(-1, 4, (2, 200))
    b[:120] = a[:120]
    assert stability.compute_adjusted_rand_index(a, b) == pytest.approx(adjusted_rand_score(a, b))
