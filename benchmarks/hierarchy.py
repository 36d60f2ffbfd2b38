"""HDBSCAN from points to labels, beside the fastest exact peers. Each `prepare_` function runs inside a worker.

Libraries break ties between equal edges differently, so their labels may differ slightly. What is verified is the
sorted weights of the spanning tree, which no tie affects.
"""

from typing import Any

import numpy as np

from benchmarks.cases import BenchmarkCase, Call, Implementation, Target
from benchmarks.peers import SKLEARN_TREE_MAX_COLUMNS, make_baseline

MIN_CLUSTER_SIZE, MIN_SAMPLES = 50, 10


def prepare_labels(X: Any, device: str) -> Call:
    import gpudbscan
    from benchmarks.calls import disable_startup_costs

    disable_startup_costs()
    return lambda: gpudbscan.build_hierarchy(X, MIN_SAMPLES, device=device).extract_hdbscan(MIN_CLUSTER_SIZE).labels


def prepare_weights(X: Any, device: str) -> Call:
    import gpudbscan
    from benchmarks.calls import disable_startup_costs

    disable_startup_costs()
    return lambda: gpudbscan.build_hierarchy(X, MIN_SAMPLES, device=device).edge_weights


def prepare_quitefastmst(X: Any, returns_weights: bool) -> Call:
    from fast_hdbscan.hdbscan import clusters_from_spanning_tree
    from quitefastmst import mst_euclid

    def call() -> Any:
        weights, edges = mst_euclid(X, M=MIN_SAMPLES - 1)[:2]  # its M leaves the point itself out
        if returns_weights:
            return np.sort(weights)
        return clusters_from_spanning_tree(np.column_stack([edges, weights]), min_cluster_size=MIN_CLUSTER_SIZE)[0]

    return call


def prepare_sklearn(X: Any, algorithm: str, returns_weights: bool) -> Call:
    from sklearn.cluster import HDBSCAN

    def call() -> Any:
        model = HDBSCAN(MIN_CLUSTER_SIZE, MIN_SAMPLES, algorithm=algorithm, n_jobs=-1, copy=True).fit(X)
        return model._single_linkage_tree_["value"] if returns_weights else model.labels_

    return call


def make_hdbscan_cases(table: str, name: str, X: np.ndarray, device: str, target: Target) -> list[BenchmarkCase]:
    """In few dimensions the peer is quitefastmst, and in many it is scikit-learn's brute force."""

    def make_peer(returns_weights: bool) -> Implementation:
        if X.shape[1] <= SKLEARN_TREE_MAX_COLUMNS:
            return make_baseline(
                "quitefastmst", "quitefastmst", prepare_quitefastmst, X, returns_weights=returns_weights
            )
        return make_baseline(
            "scikit-learn", "sklearn", prepare_sklearn, X, algorithm="brute", returns_weights=returns_weights
        )

    case = BenchmarkCase(
        table=table,
        name=name,
        candidate=Implementation("gpudbscan", prepare_labels, {"X": X, "device": device}),
        verified=Implementation("gpudbscan", prepare_weights, {"X": X, "device": device}, warms_up_on_all_rows=False),
        baselines=[make_peer(returns_weights=False)],
        references=[make_peer(returns_weights=True)],
        target=target,
    )
    return [case]
