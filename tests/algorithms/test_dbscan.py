"""Small inputs of kinds that have broken other DBSCANs, with their right answers."""

import numpy as np
import pytest
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs, make_moons

import gpudbscan

BETWEEN_TWO = [0, 1, 2, 10, 20, 30, 38, 39, 40]
THREE_ARMS = [
    (2, 0),
    (3, 0),
    (2, -1),
    (-2, 0),
    (-3, 0),
    (-2, -1),
    (0, 2),
    (0, 3),
    (1, 2),
    (1, 0),
    (-1, 0),
    (0, 1),
    (0, 0),
]
CUBE = [(0, 0, 0), (1, 1, 1)]

CASES = {
    "a border between two clusters": (BETWEEN_TWO, 10, 4, [0, 0, 0, 0, 0, 1, 1, 1, 1]),
    "the same reversed": (BETWEEN_TWO[::-1], 10, 4, [0, 0, 0, 0, 0, 1, 1, 1, 1]),
    "a point counts itself once": (range(10), 1, 4, [-1] * 10),
    "a core whose neighbors went elsewhere": (THREE_ARMS, 1, 4, [0, 0, 0, 1, 1, 1, 2, 2, 2, 0, 1, 2, 3]),
    "exactly eps": ([(0, 0), (3, 4)], 5, 2, [0, 0]),
    "one rounding past eps": ([(0, 0), (3, 4)], np.nextafter(5, 0), 2, [-1, -1]),
    "a root that rounds down": (CUBE, np.sqrt(3), 2, [-1, -1]),
    "the same in a wider box": ([*CUBE, (9, 9, 9)], np.sqrt(3), 2, [-1, -1, -1]),
    "the float above that root": ([*CUBE, (9, 9, 9)], np.nextafter(np.sqrt(3), 2), 2, [0, 0, -1]),
    "duplicate points at distance eps": ([0] * 200 + [1] * 200, 1, 5, [0] * 400),
    "far from the origin": ([(1e9, 1e9), (1e9 + 1, 1e9), (1e9 + 5, 1e9)], 2, 1, [0, 0, 1]),
    "a range far larger than eps": ([0, 0.005, 1e8, 1e8 + 0.005], 0.01, 2, [0, 0, 1, 1]),
    "differences that overflow": ([-1.7e308, -1.7e308, 1.7e308, 0, 1], 1, 2, [0, 0, -1, 1, 1]),
    "the least eps": ([0, 1e-150, 3e-150], 1e-150, 2, [0, 0, -1]),
    "the greatest eps": ([0, 1e150, 3e150], 1e150, 2, [0, 0, -1]),
    "one point as a core": ([7], 1, 1, [0]),
    "one point as noise": ([7], 1, 2, [-1]),
    "min_samples past any integer type": ([0, 0], 1, 10**30, [-1, -1]),
}


@pytest.mark.parametrize("case", CASES)
def test_gives_the_known_labels(backend, case):
    points, eps, min_samples, labels = CASES[case]
    X = np.array(points, np.float64).reshape(len(labels), -1)
    assert gpudbscan.fit(X, eps, min_samples, **backend).labels.tolist() == labels


def test_ties_on_a_lattice(backend):
    result = gpudbscan.fit(np.indices((20, 20), np.float64).reshape(2, -1).T, 1, 5, **backend)
    assert result.core_mask.sum() == 324
    assert np.flatnonzero(result.noise_mask).tolist() == [0, 19, 380, 399]
    assert result.border_mask.sum() == 72
    assert result.sizes.tolist() == [396]


def test_a_long_shuffled_chain_is_one_cluster(native_backend):
    X = np.random.default_rng(0).permutation(50_000).astype(np.float64)[:, None]
    assert not gpudbscan.fit(X, 1, 3, **native_backend).labels.any()


def test_duplicates_in_many_dimensions_are_at_distance_zero(backend):
    X = np.tile(np.random.default_rng(0).random((200, 768)), (2, 1))
    assert gpudbscan.fit(X, 1e-8, 2, **backend).labels.tolist() == [*range(200)] * 2


def test_more_clusters_than_int16_can_number(native_backend):
    X = np.arange(70_000.0).repeat(2).reshape(-1, 2)
    assert gpudbscan.fit(X, 0.5, 1, **native_backend).labels.tolist() == [*range(70_000)]


@pytest.mark.parametrize(
    ("X", "eps", "min_samples"),
    [
        (make_moons(300, noise=0.07, random_state=0)[0], 0.2, 5),
        (make_moons(3000, noise=0.08, random_state=1)[0], 0.03, 6),
        (make_blobs(2500, 3, centers=8, random_state=2)[0], 0.45, 5),
        (make_blobs(1500, 7, centers=5, random_state=3)[0], 1.9, 8),
        (make_blobs(1200, 40, centers=6, random_state=4)[0], 7.0, 4),
    ],
    ids=["moons", "noisy moons", "3-D", "7-D", "40-D"],
)
def test_equals_scikit_learn(backend, X, eps, min_samples):
    expected = DBSCAN(eps, min_samples=min_samples, algorithm="kd_tree").fit(X)
    result = gpudbscan.fit(X, eps, min_samples, **backend)
    assert result.labels.dtype == np.int64
    np.testing.assert_array_equal(result.labels, expected.labels_)
    np.testing.assert_array_equal(np.flatnonzero(result.core_mask), expected.core_sample_indices_)
    assert result.n_clusters == expected.labels_.max() + 1
