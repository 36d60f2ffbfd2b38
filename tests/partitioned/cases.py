"""Inputs that are hard to cluster in partitions: each is X and the options of `fit`."""

import numpy as np


def make_blobs(row_count=600, column_count=2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 10, (8, column_count))[rng.integers(8, size=row_count)] + rng.normal(
        0, 0.5, (row_count, column_count)
    )
    X[: row_count // 5] = rng.uniform(0, 10, (row_count // 5, column_count))
    return rng.permutation(X)


def make_spiral():
    """One cluster that is a single chain, and visits every partition several times."""
    angle = np.sqrt(np.linspace(10, 900, 900))
    return np.random.default_rng(0).permutation(np.c_[angle * np.cos(angle), angle * np.sin(angle)])


def make_bridged_clusters():
    """A line of clusters in shuffled order, with a border point of both clusters between each adjacent pair."""
    cluster = np.array([0.0, 0.5, 0.5, 0.5, 0.5, 1.0, 2.0])
    line = (3.0 * np.arange(60)[:, None] + cluster).ravel()
    return np.random.default_rng(1).permutation(np.c_[line, np.zeros(len(line))])


def make_lattice(row_count=600):
    """Every split passes through points, and every neighbor that is no duplicate is exactly eps away."""
    return np.random.default_rng(2).integers(0, 22, (row_count, 2)).astype(np.float64)


def make_duplicate_points():
    rng = np.random.default_rng(3)
    return rng.permutation(np.r_[np.zeros((200, 2)), np.full((200, 2), 0.8), rng.uniform(-5, 5, (150, 2))])


def make_signed_weights(row_count):
    return np.random.default_rng(4).choice([-1.5, 0.0, 0.1, 1 / 3, 1.0, 2.5], row_count)


def replace_rows(X, rows, value):
    X = X.copy()
    X[rows] = value
    return X


CASES = {
    "blobs": (make_blobs(), {"eps": 0.35}),
    "one cluster spans every partition": (make_spiral(), {"eps": 0.7, "min_samples": 2}),
    "borders between clusters of different partitions": (make_bridged_clusters(), {"eps": 1.0}),
    "points on the splits": (make_lattice(), {"eps": 1.0, "min_samples": 7}),
    "eps is wider than a partition": (make_blobs(), {"eps": 2.5, "min_samples": 130}),
    "eps spans everything": (make_blobs(), {"eps": 1e9}),
    "all points are identical": (np.ones((500, 2)), {"eps": 0.1}),
    "identical points, one fewer than min_samples": (np.ones((300, 2)), {"eps": 0.1, "min_samples": 301}),
    "two sets of duplicates just over eps apart": (make_duplicate_points(), {"eps": 1.0, "min_samples": 202}),
    "every point is a cluster": (make_blobs(), {"eps": 1e-6, "min_samples": 1}),
    "all points are noise": (make_blobs(), {"eps": 1e-6}),
    "nearest borders with ties": (make_lattice(), {"eps": 1.5, "min_samples": 14, "border": "nearest"}),
    "nearest borders over many batches": (make_blobs(), {"eps": 2.0, "min_samples": 110, "border": "nearest"}),
    "borders are noise": (make_blobs(), {"eps": 0.35, "border": "noise"}),
    "small clusters are dropped": (make_lattice(), {"eps": 1.0, "min_samples": 8, "min_cluster_size": 15}),
    "large clusters are dropped": (make_lattice(), {"eps": 1.0, "min_samples": 8, "max_cluster_size": 15}),
    "fractional weights": (make_blobs(), {"eps": 0.4, "sample_weight": abs(make_signed_weights(600))}),
    "negative weights": (make_blobs(), {"eps": 0.5, "min_samples": 3, "sample_weight": make_signed_weights(600)}),
    "weights over many batches": (
        make_blobs(),
        {"eps": 2.5, "min_samples": 110, "sample_weight": abs(make_signed_weights(600))},
    ),
    "one weight for all": (make_blobs(), {"eps": 0.35, "min_samples": 1, "sample_weight": 0.2}),
    "groups": (make_blobs(), {"eps": 0.6, "groups": np.random.default_rng(5).choice(list("aaaaabbc"), 600)}),
}
