"""The calls that are checked and timed on a GPU: the standard GPU rows, and every other public function and option."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpudbscan
from benchmarks import inputs, workloads

STANDARD_ROWS = (
    *("gpu-blobs-10m", "moons-1m", "moons-1m-wide", "uniform-1m"),
    *("gpu-uniform-100m", "kitti", "lonestar", "blobs-3d", "blobs-8d"),
    *("blobs-64d", "gpu-embeddings"),
)
FEATURE_ROW_COUNT = 10**7
MIN_SAMPLES = 10
CORE_FRACTION = 0.8

Call = Callable[[], Any]


def prepare_fit(X: Any, **options: Any) -> Call:
    return lambda: gpudbscan.fit(X, **options).labels


def prepare_predict(X: Any, queries: Any, **options: Any) -> Call:
    return partial(gpudbscan.fit(X, **options).predict, queries)


def prepare_summary(X: Any, **options: Any) -> Call:
    result = gpudbscan.fit(X, **options)
    return lambda: result.summarize(X).representatives  # they depend on the bounds and the centroids


def prepare_hdbscan(X: Any, **options: Any) -> Call:
    return lambda: gpudbscan.build_hierarchy(X, MIN_SAMPLES, **options).extract_hdbscan(50).labels


def prepare_estimator(X: Any, **options: Any) -> Call:
    return lambda: gpudbscan.DBSCAN(**options).fit(X).labels_


def prepare_function(name: str, X: Any, **options: Any) -> Call:
    return partial(getattr(gpudbscan, name), X, **options)


def prepare_sweep(X: Any, **options: Any) -> Call:
    return lambda: gpudbscan.sweep(X, **options)[-1].labels


@dataclass(frozen=True)
class Workload:
    """`prepare(**arguments, device=...)` returns the timed call. Its array arguments are moved to that device."""

    prepare: Callable[..., Call]
    arguments: dict[str, Any]
    expected_counts: tuple[int, int] | None = None  # clusters and noise points; if given, the CPU is not run
    peer_options: dict[str, Any] = field(default_factory=dict)  # empty where no peer does the same job


def make_feature_workloads(X: np.ndarray, eps: float) -> dict[str, Callable[[], Workload]]:
    """One workload for each public function and option, on 3-D points whose coordinates lie in [0, 1)."""
    random, row_count = np.random.default_rng(1), len(X)

    def make_fit(prepare: Callable[..., Call] = prepare_fit, **options: Any) -> Workload:
        return Workload(prepare, {"X": X, "eps": eps, "min_samples": MIN_SAMPLES} | options)

    def make_call(name: str, **options: Any) -> Workload:
        return Workload(partial(prepare_function, name), {"X": X} | options)

    def make_wide(rows: np.ndarray, metric: str) -> Workload:
        wide_eps = inputs.choose_eps(rows, MIN_SAMPLES, CORE_FRACTION, metric)
        return make_fit(X=rows, eps=wide_eps, metric=metric, algorithm="brute")

    wide_row_count = max(row_count // 100, min(row_count, 600))
    return {
        "weights": lambda: make_fit(sample_weight=random.integers(1, 16, row_count) / 8),
        "groups": lambda: make_fit(groups=np.arange(row_count) * 8 // row_count, eps=2 * eps),
        "times": lambda: make_fit(times=random.integers(16 * 10**12, size=row_count), time_eps=10**12, eps=2 * eps),
        "boxsize": lambda: make_fit(boxsize=1.0),
        "border-nearest": lambda: make_fit(border="nearest"),
        "min-cluster-size": lambda: make_fit(min_cluster_size=50),
        "manhattan": lambda: make_fit(metric="manhattan", eps=1.46 * eps),
        "geographic": lambda: make_fit(X=X[:, :2] * 10.0, metric="geographic", eps=2e6 / row_count**0.5),
        "estimator": lambda: make_fit(prepare_estimator),
        "predict": lambda: make_fit(prepare_predict, queries=random.random(X.shape, np.float32)),
        "summarize": lambda: make_fit(prepare_summary, eps=0.85 * eps),
        "hdbscan": lambda: Workload(prepare_hdbscan, {"X": X[: max(row_count // 10, 1000)]}),
        "hdbscan-dense": lambda: Workload(
            prepare_hdbscan, {"X": inputs.generate_blobs(wide_row_count, 48), "metric": "cosine", "algorithm": "brute"}
        ),
        "neighbor-counts": lambda: make_call("neighbor_counts", eps=eps),
        "radius-graph": lambda: make_call("radius_graph", eps=eps, mode="distance"),
        "k-distances": lambda: make_call("k_distances", k=MIN_SAMPLES),
        "suggest-eps": lambda: make_call("suggest_eps", min_samples=MIN_SAMPLES),
        "sweep": lambda: Workload(prepare_sweep, {"X": X, "eps_values": [0.6 * eps, 0.8 * eps, eps]}),
        "dense-cosine": lambda: make_wide(inputs.generate_blobs(wide_row_count, 48).astype(np.float32), "cosine"),
        "dense-jaccard": lambda: make_wide(inputs.generate_blobs(wide_row_count, 256) > 8, "jaccard"),
    }


FEATURES = tuple(make_feature_workloads(np.empty((0, 3)), 1.0))
NAMES = *STANDARD_ROWS, *FEATURES


def load_workload(name: str, data_directory: Path | None, max_rows: int | None) -> Workload | None:
    """The workload called `name`, with at most `max_rows` rows; None if its data file is absent."""
    if name in FEATURES:
        row_count = min(FEATURE_ROW_COUNT, max_rows or FEATURE_ROW_COUNT)
        X = np.random.default_rng(0).random((row_count, 3), np.float32)
        eps = (MIN_SAMPLES / (4.19 * row_count)) ** (1 / 3)  # a ball of this radius holds MIN_SAMPLES points on average
        return make_feature_workloads(X, eps)[name]()
    ((table, row),) = [(table, row) for table in workloads.TABLES.values() for row in table.rows if row.name == name]
    if not (loaded := workloads.load_row(row, table, data_directory)):
        return None
    X, options = loaded
    is_too_slow_on_cpu = name == "gpu-embeddings" and not max_rows
    return Workload(
        prepare_fit, {"X": X[:max_rows], **options}, row.expected_counts if is_too_slow_on_cpu else None, options
    )
