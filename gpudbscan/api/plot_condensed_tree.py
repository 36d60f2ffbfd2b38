"""HDBSCAN's condensed tree as an icicle plot: distance falls downward, and a cluster is as wide as its rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpudbscan.algorithms.hierarchy.extraction import CondensedTree
from gpudbscan.api.base_result import format_count
from gpudbscan.api.hdbscan_result import HdbscanResult
from gpudbscan.api.plotting import assign_colors, get_or_create_axes
from gpudbscan.inputs.arrays import to_host
from gpudbscan.kernels.hierarchy.dendrogram import Dendrogram
from gpudbscan.metrics.registry import get_eps_unit

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_DRAWN_CLUSTERS = 2000  # the largest; the others are narrower than a pixel
MAX_STEPS = 200  # of one cluster's outline
MAX_ANNOTATED_CLUSTERS = 30
MIN_ANNOTATED_WIDTH = 0.025  # of the rows
MARGIN_FACTOR = 1.5  # between the finite weights and the ends of the logarithmic axis


def plot_condensed_tree(result: HdbscanResult, *, ax: Axes | None = None) -> Axes:
    """Draw how the clusters shrink and split as the distance falls. Selected ones have the colors of `plot`.

    A horizontal line at a distance crosses the clusters that DBSCAN's cores form at that eps.

    Parameters
    ----------
    result : HdbscanResult
        The return value of `Hierarchy.extract_hdbscan`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    from matplotlib.collections import PolyCollection  # by now, `plotting` has reported a missing matplotlib
    from matplotlib.ticker import FuncFormatter

    if not isinstance(result, HdbscanResult):
        raise TypeError(f"result must be what Hierarchy.extract_hdbscan returns; got a {type(result).__name__}")
    tree, dendrogram = result.condensed_tree, result.training.dendrogram
    finite_weights = dendrogram.weights[(dendrogram.weights > 0) & (dendrogram.weights < np.inf)]
    all_weights = np.append(tree.death_weights, finite_weights[-1:])
    shown_weights = all_weights[(all_weights > 0) & (all_weights < np.inf)]
    shown_weights = np.append(shown_weights, finite_weights[:1] if all_weights.min() == 0 else [])
    low, high = (shown_weights.min(), shown_weights.max()) if len(shown_weights) else (1.0, 1.0)
    limits = low / MARGIN_FACTOR, high * MARGIN_FACTOR

    # A parent is at least as large as its children and precedes them, so the drawn clusters form a tree.
    drawn = np.sort(np.argsort(-tree.sizes, kind="stable")[:MAX_DRAWN_CLUSTERS])
    centers, labels = lay_out_clusters(tree, drawn)
    outlines = trace_outlines(tree, dendrogram, drawn, centers, limits)
    colors = assign_colors(to_host(result.sizes))[labels[drawn]]

    ax = get_or_create_axes(ax)
    is_wide = tree.sizes[drawn] >= MIN_ANNOTATED_WIDTH * dendrogram.row_count
    edge_colors = np.where(is_wide[:, None], 1.0, colors)  # a white edge would hide a narrow cluster
    ax.add_collection(PolyCollection(outlines, facecolors=colors, edgecolors=edge_colors, linewidths=0.6))
    for cluster in drawn[(tree.labels[drawn] >= 0) & is_wide][:MAX_ANNOTATED_CLUSTERS]:
        top = centers[cluster], min(tree.birth_weights[cluster], limits[1])
        style = {"ha": "center", "va": "top", "color": "white", "fontsize": "small", "fontweight": "bold"}
        ax.annotate(str(tree.labels[cluster]), top, (0, -2), textcoords="offset points", **style)  # type: ignore[arg-type]
    unit = get_eps_unit(result.training_data.spec)
    ax.set(xlim=(0, dendrogram.row_count), yscale="log", ylim=limits, xlabel="rows")
    ax.set_ylabel("mutual reachability distance" + (f" ({unit})" if unit else ""))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda weight, _: f"{weight:g}"))
    title = f"{format_count(result.n_clusters, 'selected cluster')}, min_cluster_size {result.min_cluster_size}"
    ax.set_title(title, fontsize="medium")
    return ax


def lay_out_clusters(tree: CondensedTree, drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's center, with siblings side by side under their parent, and the label that its rows have."""
    centers, labels = np.zeros(len(tree.sizes)), tree.labels.copy()
    children_sizes = np.bincount(tree.parents[1:], tree.sizes[1:], len(tree.sizes))
    centers[0] = tree.sizes[0] / 2
    used_widths = np.zeros(len(tree.sizes))
    for cluster in drawn[1:]:
        parent, size = tree.parents[cluster], tree.sizes[cluster]
        centers[cluster] = centers[parent] - children_sizes[parent] / 2 + used_widths[parent] + size / 2
        used_widths[parent] += size
        labels[cluster] = labels[cluster] if labels[cluster] >= 0 else labels[parent]
    return centers, labels


def trace_outlines(
    tree: CondensedTree, dendrogram: Dendrogram, drawn: np.ndarray, centers: np.ndarray, limits: tuple[float, float]
) -> list[np.ndarray]:
    """Return a polygon for each drawn cluster, which narrows in a step at each of its nodes."""
    nodes = np.flatnonzero(tree.node_exits == np.arange(dendrogram.row_count))[::-1]
    nodes = nodes[np.argsort(tree.node_clusters[nodes], kind="stable")]
    starts = np.searchsorted(tree.node_clusters[nodes], np.arange(len(tree.sizes) + 1))
    outlines = []
    for cluster in drawn:
        path = nodes[starts[cluster] : starts[cluster + 1]]
        if len(path) > MAX_STEPS:  # evenly by rank, and evenly along the axis
            weights = dendrogram.weights[path].clip(*limits)
            by_weight = np.searchsorted(-weights, -np.geomspace(weights[0], weights[-1], MAX_STEPS // 2))
            by_rank = np.linspace(0, len(path) - 1, MAX_STEPS // 2).round().astype(int)
            path = path[np.union1d(by_rank, by_weight.clip(0, len(path) - 1))]
        heights = np.append(tree.birth_weights[cluster], dendrogram.weights[path]).clip(*limits).repeat(2)[1:-1]
        half_widths = dendrogram.sizes[path].repeat(2) / 2
        offsets = np.concatenate([-half_widths, half_widths[::-1]])
        outlines.append(np.column_stack([centers[cluster] + offsets, np.concatenate([heights, heights[::-1]])]))
    return outlines
