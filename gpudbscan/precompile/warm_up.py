"""Compile kernels by making public calls on generated points. The calls determine the kernels; nothing lists them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpudbscan.api.fit import fit
from gpudbscan.api.hierarchy import build_hierarchy
from gpudbscan.api.neighbors import k_distances, neighbor_counts, radius_graph
from gpudbscan.devices import process_state
from gpudbscan.devices.compilation import WarmUpRequest
from gpudbscan.devices.process_state import FREE_STARTUP_COSTS
from gpudbscan.metrics.registry import get_traits
from gpudbscan.planning.costs import LOW_DIMENSION_MAX_COLUMNS

TREE_ROW_COUNT = 40_000  # enough for three levels of the tree, so that every stage runs
DENSE_ROW_COUNT = 6000
SMALL_ROW_COUNT = 2000
LOW_RANK = 4
CLUSTER_COUNT = 20
NOISE_FRACTION = 0.1
TINY_EPS_FACTOR = 1e-7  # float32 cannot resolve such an eps, so the tree stores float64


def run_prediction(X: Any, eps: float, **options: Any) -> None:
    fit(X, eps, **options).predict(X, groups=options["groups"])


def run_hdbscan(X: Any, eps: float, **options: Any) -> None:
    hierarchy = build_hierarchy(X, **options)
    hierarchy.extract_hdbscan()
    hierarchy.extract_dbscan(eps)


# Each takes X, eps and options. The keys are the workloads' names, and the values of `gpudbscan compile --operations`.
OPERATIONS: dict[str, Callable[..., object]] = {
    "fit": fit,
    "weighted-fit": lambda X, eps, **options: fit(X, eps, sample_weight=np.full(len(X), 1.5), **options),
    "nearest-fit": lambda X, eps, **options: fit(X, eps, border="nearest", **options),
    "auto-eps-fit": lambda X, eps, **options: fit(X, "auto", **options),
    "predict": run_prediction,
    "summarize": lambda X, eps, **options: fit(X, eps, **options).summarize(X),
    "hierarchy": run_hdbscan,
    "neighbor-counts": neighbor_counts,
    "radius-graph": radius_graph,
    "k-distances": lambda X, eps, **options: k_distances(X, 5, **options),
}


@contextmanager
def replace_startup_costs(costs: dict[str, process_state.StartupCosts]) -> Iterator[None]:
    state = process_state.current
    previous_costs, state.startup_costs = state.startup_costs, costs
    try:
        yield
    finally:
        state.startup_costs = previous_costs


def generate_points(request: WarmUpRequest, row_count: int) -> np.ndarray:
    """Return clusters and noise, with values that fit any dtype and are valid angles."""
    rng, traits = np.random.default_rng(0), get_traits(request.metric)
    shape = row_count, request.column_count
    centers = rng.uniform(10, 80, (CLUSTER_COUNT, request.column_count))
    X = centers[rng.integers(CLUSTER_COUNT, size=row_count)] + rng.normal(size=shape)
    X = np.where(rng.random((row_count, 1)) < NOISE_FRACTION, rng.uniform(0, 90, shape), X)
    if traits.family == "bits":
        return (X > 45).astype(request.dtype)
    return (np.radians(X) if traits.angle_unit == "radians" else X).astype(request.dtype)


def choose_eps(X: np.ndarray, metric: str) -> float:
    """Return an eps at which some of the points are cores. NumPy finds it, so that no other kernel is compiled."""
    never = process_state.StartupCosts(per_call=np.inf, loading=np.inf, compiling=np.inf)
    with replace_startup_costs(dict.fromkeys(FREE_STARTUP_COSTS, never)):
        distances = k_distances(X[:SMALL_ROW_COUNT], 5, metric=metric, device="cpu")
    return float(np.median(distances)) or 0.1


def run_warm_up(request: WarmUpRequest, is_exhaustive: bool) -> None:
    """With `is_exhaustive`, also take the paths that only some data takes: either index, and a tree in float64."""
    is_wide = request.column_count > LOW_DIMENSION_MAX_COLUMNS
    X = generate_points(request, DENSE_ROW_COUNT if is_wide else TREE_ROW_COUNT)
    eps = choose_eps(X, request.metric)
    calls = [(X[:SMALL_ROW_COUNT], eps, "auto"), (X, eps, "auto")]
    if is_exhaustive and get_traits(request.metric).family == "norm":
        if is_wide:
            calls.append((X, eps, "brute"))
            # The tree has the same kernels for all wider points. It stores those of a low rank on a few axes.
            X = generate_points(request._replace(column_count=LOW_DIMENSION_MAX_COLUMNS + 1), TREE_ROW_COUNT)
            eps = choose_eps(X, request.metric)
            calls += [(X, eps, "tree"), (X[:, np.arange(X.shape[1]) % LOW_RANK], eps / 4, "tree")]
        calls.append((X, eps * TINY_EPS_FACTOR, "tree"))
    with replace_startup_costs(FREE_STARTUP_COSTS):
        for points, call_eps, algorithm in calls:
            groups = np.arange(len(points)) % 2 if request.has_groups else None
            OPERATIONS[request.operation](
                points, call_eps, metric=request.metric, groups=groups, device=request.device, algorithm=algorithm
            )
