"""Clusterings from a dendrogram, on the host and with no search: HDBSCAN's selection, and cuts at one weight."""

from typing import NamedTuple

import numpy as np

from gpudbscan.algorithms.hierarchy.host_passes import HostRunner
from gpudbscan.index.base import Labeling, make_chunk_range
from gpudbscan.index.spanning import NearestLists
from gpudbscan.kernels.hierarchy import condensing, dendrogram
from gpudbscan.kernels.hierarchy.condensing import ROOT, Clusters, Membership, RowScores, SelectionRule
from gpudbscan.kernels.hierarchy.dendrogram import NOISE, BorderSearch, Dendrogram

SELECTION_METHODS = "eom", "leaf"


class SelectionOptions(NamedTuple):
    min_cluster_size: int
    method: str
    epsilon: float
    allow_single_cluster: bool
    max_cluster_size: int | None


class CondensedTree(NamedTuple):
    """Every cluster of at least `min_cluster_size` rows. The arrays are by cluster, and the root is first."""

    parents: np.ndarray
    sizes: np.ndarray
    birth_weights: np.ndarray
    death_weights: np.ndarray
    labels: np.ndarray  # -1 unless it is selected
    node_exits: np.ndarray  # these two are as in `Membership`
    node_clusters: np.ndarray


class HdbscanClusters(NamedTuple):
    labels: np.ndarray
    probabilities: np.ndarray
    outlier_scores: np.ndarray
    max_weights: np.ndarray  # by label: the greatest mutual reachability at which a new row joins the cluster
    condensed_tree: CondensedTree


def condense_dendrogram(runner: HostRunner, tree: Dendrogram, min_cluster_size: int) -> tuple[Membership, Clusters]:
    row_count = tree.row_count
    min_size = min(min_cluster_size, row_count)  # the root is a cluster at any size
    capacity = 2 * (row_count // min_size)  # the leaves are disjoint, and any other cluster has two children or more
    nodes = Membership(exits=np.empty(row_count, np.int32), clusters=np.empty(row_count, np.int32))
    clusters = Clusters(
        count=np.zeros(1, np.int64),
        parents=np.empty(capacity, np.int32),
        first_children=np.empty(capacity, np.int32),
        next_siblings=np.empty(capacity, np.int32),
        sizes=np.empty(capacity, np.int32),
        birth_weights=np.empty(capacity),
        death_weights=np.empty(capacity),
        stabilities=np.empty(capacity),
    )
    runner.launch(condensing.condense, tree, min_size, np.zeros(row_count, np.int32), nodes, clusters)
    return nodes, clusters


def select_hdbscan_clusters(runner: HostRunner, tree: Dendrogram, options: SelectionOptions) -> HdbscanClusters:
    row_count = tree.row_count
    nodes, clusters = condense_dendrogram(runner, tree, options.min_cluster_size)
    count = int(clusters.count[0])
    rule = SelectionRule(
        selects_leaves=options.method == "leaf",
        epsilon=options.epsilon,
        allows_root=options.allow_single_cluster,
        max_size=min(options.max_cluster_size or row_count, row_count),
    )
    owners = np.empty(count, np.int32)
    runner.launch(condensing.select_clusters, clusters, rule, np.empty(count), np.empty(count, bool), owners)

    birth_weights, death_weights = clusters.birth_weights[:count], clusters.death_weights[:count]
    root_limit, numbers = options.epsilon or float(death_weights[ROOT]), np.full(count, NOISE, np.int32)
    scores = RowScores(
        labels=np.empty(row_count, np.int64), probabilities=np.empty(row_count), outlier_scores=np.empty(row_count)
    )
    least_weights = death_weights.copy()
    runner.launch(condensing.label_rows, tree, nodes, clusters, owners, root_limit, least_weights, numbers, scores)

    selected = np.flatnonzero(numbers != NOISE)
    max_weights = np.empty(len(selected))
    max_weights[numbers[selected]] = np.where(selected == ROOT, root_limit, birth_weights[selected])
    return HdbscanClusters(
        labels=scores.labels,
        probabilities=scores.probabilities,
        outlier_scores=scores.outlier_scores,
        max_weights=max_weights,
        condensed_tree=CondensedTree(
            parents=clusters.parents[:count],
            sizes=clusters.sizes[:count],
            birth_weights=birth_weights,
            death_weights=death_weights,
            labels=numbers,
            node_exits=nodes.exits,
            node_clusters=nodes.clusters,
        ),
    )


def cut_at_weight(
    runner: HostRunner, tree: Dendrogram, max_weight: float, included_mask: np.ndarray | None = None
) -> np.ndarray:
    """Label the components under the edges up to `max_weight`, by their lowest rows. Rows not included are noise."""
    node_count = int(np.searchsorted(tree.weights, max_weight, side="right"))
    included_mask = np.ones(tree.row_count, bool) if included_mask is None else included_mask
    top_nodes, numbers = np.empty(node_count, np.int32), np.full(node_count, NOISE, np.int32)
    labels = np.empty(tree.row_count, np.int64)
    runner.launch(dendrogram.cut_dendrogram, tree, node_count, included_mask, top_nodes, numbers, labels)
    return labels


def cut_dbscan_clusters(
    runner: HostRunner, tree: Dendrogram, lists: NearestLists, eps: float, reduced_eps: float
) -> Labeling:
    """Return DBSCAN's labels at `eps`, from `lists` on the host.

    A row that is not a core has fewer than k neighbors, so its list holds them all.
    """
    core_mask = lists.reduced[:, -1] <= reduced_eps
    labels = cut_at_weight(runner, tree, eps, core_mask)
    cluster_count = int(labels.max()) + 1
    if cluster_count:
        row_count, k = lists.rows.shape
        rows, reduced = lists.rows.ravel(), lists.reduced.ravel()
        search = BorderSearch(row_count=row_count, k=k, rows=rows, reduced=reduced, reduced_eps=reduced_eps)
        item_count = len(make_chunk_range(row_count, dendrogram.ROWS_PER_ITEM))
        runner.launch(dendrogram.attach_borders, search, core_mask, labels, item_count=item_count, work=30)
    return Labeling(labels=labels, selected_mask=core_mask, component_count=cluster_count)
