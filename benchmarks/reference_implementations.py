"""What a user would write with SciPy, scikit-learn or CuPy for a job that no peer offers.

Each `prepare_` function prepares one call, inside a worker. Many also serve as the reference for gpudbscan's output.
"""

from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.cases import Call

MATMUL_BLOCK_ELEMENTS = 2**29  # 2 GB, which keeps a GPU busy and fits on any recent one


def build_kd_tree(X: Any, **options: Any) -> Any:
    from scipy.spatial import cKDTree

    return cKDTree(X, **options)


def fit_sklearn(X: Any, sample_weight: Any = None, **options: Any) -> Any:
    from sklearn.cluster import DBSCAN

    return DBSCAN(**options).fit(X, sample_weight=sample_weight)


def prepare_scipy_counts(X: Any, eps: float) -> Call:
    return lambda: build_kd_tree(X).query_ball_point(X, eps, workers=-1, return_length=True)


def prepare_sklearn_counts(X: Any, eps: float) -> Call:
    from sklearn.neighbors import KDTree

    return lambda: KDTree(X).query_radius(X, eps, count_only=True)


def prepare_scipy_graph(X: Any, eps: float) -> Call:
    def call() -> Any:
        low, high = build_kd_tree(X).query_pairs(eps, output_type="ndarray").T
        upper = sparse.csr_array((np.ones(len(low)), (low, high)), shape=(len(X), len(X)))
        return upper + upper.T + sparse.eye_array(len(X), format="csr")

    return call


def prepare_sklearn_graph(X: Any, eps: float) -> Call:
    from sklearn.neighbors import radius_neighbors_graph

    return lambda: radius_neighbors_graph(X, eps, include_self=True, n_jobs=-1)


def prepare_scipy_k_distances(X: Any, k: int) -> Call:
    return lambda: build_kd_tree(X).query(X, [k], workers=-1)[0][:, 0]


def find_lowest_labels(size: int, points: Any, labels: Any) -> np.ndarray:
    """For each of `size` points, the lowest of the labels paired with it, or else -1."""
    sentinel = np.iinfo(np.int64).max
    lowest = np.full(size, sentinel)
    np.minimum.at(lowest, points, labels.astype(np.int64))
    return np.where(lowest == sentinel, -1, lowest)


def prepare_periodic_dbscan(X: Any, eps: float, min_samples: int, boxsize: list[float]) -> Call:
    from scipy.sparse.csgraph import connected_components

    def call() -> Any:
        n = len(X)
        wrapped = X % boxsize % boxsize  # a tiny negative value rounds up to the box's length the first time
        pairs = build_kd_tree(wrapped, boxsize=boxsize).query_pairs(eps, output_type="ndarray")
        core_mask = np.bincount(pairs.ravel(), minlength=n) + 1 >= min_samples
        core_pairs = pairs[core_mask[pairs[:, 0]] & core_mask[pairs[:, 1]]]
        graph = sparse.csr_array((np.ones(len(core_pairs)), tuple(core_pairs.T)), shape=(n, n))
        labels = np.full(n, -1)
        labels[core_mask] = np.unique(connected_components(graph, directed=False)[1][core_mask], return_inverse=True)[1]
        border_pairs = pairs[core_mask[pairs[:, 0]] != core_mask[pairs[:, 1]]]
        cores, borders = border_pairs[core_mask[border_pairs]], border_pairs[~core_mask[border_pairs]]
        return np.where(core_mask, labels, find_lowest_labels(n, borders, labels[cores]))

    return call


def prepare_deduplicated_fit(X: Any, **options: Any) -> Call:
    """Duplicates become weights, which gives the same labels where their pairs would not fit in memory."""

    def call() -> Any:
        _, first, inverse, duplicate_counts = np.unique(
            X, axis=0, return_index=True, return_inverse=True, return_counts=True
        )
        order = np.argsort(first)  # clusters are numbered by where they first appear
        labels = fit_sklearn(X[first[order]], duplicate_counts[order], **options).labels_
        return labels[np.argsort(order)[inverse.ravel()]]

    return call


def prepare_per_group_fit(X: Any, groups: Any, **options: Any) -> Call:
    """A loop over groups, whose rows must be consecutive."""

    def call() -> Any:
        group_labels, cluster_count = [], 0
        for points in np.split(X, np.flatnonzero(np.diff(groups)) + 1):
            labels = fit_sklearn(points, **options).labels_
            group_labels.append(np.where(labels < 0, -1, labels + cluster_count))
            cluster_count += labels.max() + 1
        return np.concatenate(group_labels)

    return call


def prepare_time_filtered_fit(X: Any, times: Any, radians: float, seconds: int, min_samples: int) -> Call:
    """The radius graph of latitudes and longitudes, without the pairs more than `seconds` apart, as precomputed."""
    from sklearn.neighbors import radius_neighbors_graph

    def call() -> Any:
        graph = radius_neighbors_graph(np.radians(X), radians, metric="haversine", include_self=True, n_jobs=-1)
        gaps = np.abs(np.repeat(times, np.diff(graph.indptr)) - times[graph.indices])
        graph.data[gaps > np.timedelta64(seconds, "s")] = 0
        graph.eliminate_zeros()
        return fit_sklearn(graph, eps=1, min_samples=min_samples, metric="precomputed").labels_

    return call


def prepare_time_sorted_fit(X: Any, times: Any, radians: float, seconds: int, min_samples: int) -> Call:
    """The same labels from each row's successors in time, where the radius graph would be quadratic."""

    def call() -> Any:
        order, edges = np.argsort(times), []
        for shift in range(len(X)):
            left, right = order[: len(X) - shift], order[shift:]
            if not (is_timely := times[right] - times[left] <= np.timedelta64(seconds, "s")).any():
                break
            left, right = left[is_timely], right[is_timely]
            first, second = np.radians(X[left]).T, np.radians(X[right]).T
            terms = np.sin((first - second) / 2) ** 2
            is_near = terms[0] + np.cos(first[0]) * np.cos(second[0]) * terms[1] <= np.sin(radians / 2) ** 2
            edges.append(np.stack([left[is_near], right[is_near]]))
        left, right = np.concatenate(edges, axis=1)
        graph = sparse.csr_array((np.ones(len(left)), (left, right)), shape=(len(X), len(X)))
        return fit_sklearn(graph.maximum(graph.T), eps=1, min_samples=min_samples, metric="precomputed").labels_

    return call


def prepare_nearest_core_query(model: Any, queries: Any) -> Call:
    """Index a fitted model's cores, for a call that gives each query the label of the nearest within eps."""
    tree = build_kd_tree(model.components_)
    labels = np.append(model.labels_[model.core_sample_indices_], -1)  # cKDTree reports no neighbor as the index n
    return lambda: labels[tree.query(queries, distance_upper_bound=np.nextafter(model.eps, np.inf), workers=-1)[1]]


def prepare_nearest_border_fit(X: Any, **options: Any) -> Call:
    def call() -> Any:
        model = fit_sklearn(X, n_jobs=-1, **options)
        non_core_rows = np.delete(np.arange(len(X)), model.core_sample_indices_)
        model.labels_[non_core_rows] = prepare_nearest_core_query(model, X[non_core_rows])()
        return model.labels_

    return call


def prepare_predict_nearest(X: Any, queries: Any, **options: Any) -> Call:
    return prepare_nearest_core_query(fit_sklearn(X, n_jobs=-1, **options), queries)


def prepare_predict_first(X: Any, queries: Any, **options: Any) -> Call:
    model = fit_sklearn(X, n_jobs=-1, **options)
    tree, labels = build_kd_tree(model.components_), model.labels_[model.core_sample_indices_]

    def call() -> Any:
        pairs = build_kd_tree(queries).sparse_distance_matrix(tree, model.eps, output_type="ndarray")
        return find_lowest_labels(len(queries), pairs["i"], labels[pairs["j"]])

    return call


def prepare_matmul_passes(X: Any, eps: float, is_on_device: bool) -> Call:
    """All n² cosines in float32 and a threshold, twice: the lower bound for a design that counts, then links.

    It finds no clusters, so its output is empty.
    """
    import cupy

    points = cupy.asarray(X) if is_on_device else X
    block_rows = max(MATMUL_BLOCK_ELEMENTS // len(X), 1)

    def call() -> Any:
        unit_rows = cupy.asarray(points, dtype=cupy.float32)
        unit_rows = unit_rows / cupy.linalg.norm(unit_rows, axis=1, keepdims=True)
        for start in [*range(0, len(X), block_rows)] * 2:
            cupy.greater_equal(cupy.matmul(unit_rows[start : start + block_rows], unit_rows.T), cupy.float32(1 - eps))
        cupy.cuda.Device().synchronize()
        return []

    return call


def prepare_pandas_centroids(X: np.ndarray, **options: Any) -> Call:
    import pandas as pd
    from sklearn.cluster import DBSCAN

    labels = DBSCAN(**options).fit_predict(X)
    frame = pd.DataFrame(X, dtype=np.float64)
    return lambda: frame.groupby(labels).mean().drop(index=-1, errors="ignore").to_numpy(np.float32)
