"""Exact DBSCAN, on a CUDA GPU where there is one and on the CPU everywhere."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpudbscan.api.fit import fit
from gpudbscan.api.result import Result

if TYPE_CHECKING:
    from gpudbscan.api.hdbscan_result import HdbscanResult
    from gpudbscan.api.hierarchy import Hierarchy, build_hierarchy
    from gpudbscan.api.neighbors import k_distances, neighbor_counts, radius_graph
    from gpudbscan.api.plot_condensed_tree import plot_condensed_tree
    from gpudbscan.api.plotting import plot, plot_k_distances
    from gpudbscan.api.summary import Summary
    from gpudbscan.api.tuning import suggest_eps, sweep
    from gpudbscan.estimator import DBSCAN, dbscan
    from gpudbscan.hdbscan_estimator import HDBSCAN

__all__ = [
    "DBSCAN",
    "HDBSCAN",
    "HdbscanResult",
    "Hierarchy",
    "Result",
    "Summary",
    "build_hierarchy",
    "dbscan",
    "fit",
    "k_distances",
    "neighbor_counts",
    "plot",
    "plot_condensed_tree",
    "plot_k_distances",
    "radius_graph",
    "suggest_eps",
    "sweep",
]

# `fit` needs none of these, and some need scikit-learn or matplotlib, which take a second to load.
LAZY = {
    "HdbscanResult": "api.hdbscan_result",
    "Hierarchy": "api.hierarchy",
    "build_hierarchy": "api.hierarchy",
    "k_distances": "api.neighbors",
    "neighbor_counts": "api.neighbors",
    "radius_graph": "api.neighbors",
    "suggest_eps": "api.tuning",
    "sweep": "api.tuning",
    "Summary": "api.summary",
    "DBSCAN": "estimator",
    "HDBSCAN": "hdbscan_estimator",
    "dbscan": "estimator",
    "plot": "api.plotting",
    "plot_condensed_tree": "api.plot_condensed_tree",
    "plot_k_distances": "api.plotting",
}


def __getattr__(name: str) -> Any:
    if name not in LAZY:
        raise AttributeError(f"module 'gpudbscan' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gpudbscan.{LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
