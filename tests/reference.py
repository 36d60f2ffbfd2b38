"""DBSCAN's four rules, pair by pair. The computation shares no code with the package."""

import numpy as np


def compute_squared_distances(X, Y=None, box=None):
    """Rule 1's sum of squared differences: float64, in column order. A nonzero `box[column]` is that axis's period."""
    X = np.asarray(X, np.float64)
    Y = X if Y is None else np.asarray(Y, np.float64)
    sums = np.zeros((len(X), len(Y)))
    with np.errstate(over="ignore"):
        for column in range(X.shape[1]):
            difference = np.abs(X[:, column, None] - Y[:, column])
            if box is not None and box[column]:
                difference %= box[column]
                difference = np.minimum(difference, box[column] - difference)
            sums += difference * difference
    return sums


def compute_adjacency(X, eps, Y=None):
    """The boolean matrix of the pairs whose Euclidean distance is at most `eps`."""
    return compute_squared_distances(X, Y) <= eps * eps


def compute_time_adjacency(times, time_eps):
    """The boolean matrix of the pairs within `time_eps`. Integers are Python's where int64 could overflow."""
    if times.dtype.kind == "i" and int(times.max()) - int(times.min()) >= 2**63:
        times = times.astype(object)
    with np.errstate(over="ignore"):
        return np.abs(times[:, None] - times) <= time_eps


def run_dbscan(adjacency, min_samples, weights=None):
    """Return the labels and the core mask for a symmetric adjacency matrix."""
    adjacency = adjacency | np.eye(len(adjacency), dtype=bool)
    core_mask = (adjacency.sum(axis=1) if weights is None else adjacency @ weights) >= min_samples
    labels, cluster_count = np.full(len(adjacency), -1), 0
    for start in np.flatnonzero(core_mask):
        if labels[start] < 0:
            labels[start], stack = cluster_count, [start]
            while stack:
                unlabeled_cores = np.flatnonzero(adjacency[stack.pop()] & core_mask & (labels < 0))
                labels[unlabeled_cores] = cluster_count
                stack.extend(unlabeled_cores)
            cluster_count += 1
    labels[~core_mask] = compute_border_labels(adjacency[~core_mask], labels, core_mask)
    return labels, core_mask


def compute_border_labels(adjacency, labels, core_mask, distances=None):
    """For each row of `adjacency`, the lowest label of its adjacent cores; with `distances`, of the nearest ones."""
    border_labels = np.full(len(adjacency), -1)
    for row, adjacent_cores in enumerate(adjacency & core_mask):
        if adjacent_cores.any():
            if distances is not None:
                adjacent_cores &= distances[row] == distances[row, adjacent_cores].min()
            border_labels[row] = labels[adjacent_cores].min()
    return border_labels


def assert_same_clustering(result, expected):
    """`expected` is a pair of labels and a core mask."""
    from gpudbscan.inputs.arrays import to_host

    labels, core_mask = expected
    np.testing.assert_array_equal(to_host(result.core_mask), core_mask)
    np.testing.assert_array_equal(to_host(result.labels), labels)
    assert result.n_clusters == max(labels) + 1
