"""Condense a dendrogram into clusters, select among them, and label the rows. Each pass takes linear time.

A node is *large* if it has at least `min_size` rows and is not tied with its parent. A cluster is a path of large
nodes. Cluster 0 is the root, and a child has a higher number than its parent. Lambda is 1 / weight.
"""

import math

from numpy import inf

from gpudbscan.kernels.hierarchy.dendrogram import NOISE, PREFETCH_DISTANCE, Dendrogram
from gpudbscan.kernels.runtime.lanes import prefetch
from gpudbscan.kernels.runtime.records import Bytes, Float64s, Int32s, Int64s, Record

ROOT = 0
NO_CLUSTER = -1
LIMB_BITS = 31  # of `sum_over_children`: 2**31 such integers add up within an int64


class Clusters(Record):
    count: Int64s  # one element
    parents: Int32s
    first_children: Int32s  # with `next_siblings`, a linked list that ends in NO_CLUSTER
    next_siblings: Int32s
    sizes: Int32s  # at birth
    birth_weights: Float64s  # at which its parent splits
    death_weights: Float64s  # at which it splits, or its last rows leave
    stabilities: Float64s


class Membership(Record):
    """By node."""

    exits: Int32s  # a large node itself; for another, the large node at which its rows leave their cluster
    clusters: Int32s  # of the large nodes only


class SelectionRule(Record):
    selects_leaves: int  # else excess of mass
    epsilon: float
    allows_root: int
    max_size: int


class RowScores(Record):
    labels: Int64s
    probabilities: Float64s
    outlier_scores: Float64s


def to_lambda(weight: float) -> float:
    return 1 / weight if weight > 0 else inf


def add_cluster(clusters: Clusters, parent: int, size: int, birth_weight: float) -> int:
    cluster = clusters.count[0]
    clusters.count[0] += 1
    clusters.parents[cluster], clusters.sizes[cluster] = parent, size
    clusters.birth_weights[cluster] = clusters.death_weights[cluster] = birth_weight
    clusters.stabilities[cluster] = 0.0
    clusters.first_children[cluster] = clusters.next_siblings[cluster] = NO_CLUSTER
    if parent != NO_CLUSTER:
        clusters.next_siblings[cluster] = clusters.first_children[parent]
        clusters.first_children[parent] = cluster
    return cluster


def condense(
    _: int, tree: Dendrogram, min_size: int, retained_sizes: Int32s, nodes: Membership, clusters: Clusters
) -> None:
    """Host stage: find the clusters and their stabilities. `retained_sizes` and `clusters.count` start as zeros.

    A cluster's weights fall strictly along its path, so its stability has one term per weight, in a fixed order.
    """
    row_count, weights, sizes, parents = tree.row_count, tree.weights, tree.sizes, tree.parents
    root = row_count - 1
    for node in range(root):  # `retained_sizes` becomes the size of a node's only large child, or -1 if it has several
        if sizes[node] >= min_size and weights[parents[row_count + node]] > weights[node]:
            parent = parents[row_count + node]
            retained_sizes[parent] = -1 if retained_sizes[parent] else sizes[node]
    nodes.exits[root], nodes.clusters[root] = root, add_cluster(clusters, NO_CLUSTER, row_count, inf)
    for node in range(root - 1, -1, -1):
        parent = parents[row_count + node]
        if sizes[node] < min_size or weights[parent] == weights[node]:
            nodes.exits[node] = nodes.exits[parent]
            continue
        cluster = nodes.clusters[parent]
        if retained_sizes[parent] < 0:
            cluster = add_cluster(clusters, cluster, sizes[node], weights[parent])
        nodes.exits[node], nodes.clusters[node] = node, cluster
        clusters.death_weights[cluster] = weights[node]
        exit_lambda, birth_lambda = to_lambda(weights[node]), to_lambda(clusters.birth_weights[cluster])
        if exit_lambda > birth_lambda:  # both are infinite if the weights are subnormal
            clusters.stabilities[cluster] += (exit_lambda - birth_lambda) * (sizes[node] - max(retained_sizes[node], 0))


def sum_over_children(clusters: Clusters, cluster: int, values: Float64s) -> float:
    """Sum non-negative values in fixed point, to 62 bits below the largest, so that their order has no effect."""
    largest, child = 0.0, clusters.first_children[cluster]
    while child != NO_CLUSTER:
        largest, child = max(largest, values[child]), clusters.next_siblings[child]
    if largest == inf:
        return inf
    shift, high, low = LIMB_BITS - math.frexp(largest)[1], 0, 0
    child = clusters.first_children[cluster]
    while child != NO_CLUSTER:
        scaled = math.ldexp(values[child], shift)
        high += int(scaled)
        low += int((scaled - int(scaled)) * (1 << LIMB_BITS))
        child = clusters.next_siblings[child]
    return math.ldexp(high + low / (1 << LIMB_BITS), -shift)


def count_rows_of_children(clusters: Clusters, cluster: int) -> int:
    row_count, child = 0, clusters.first_children[cluster]
    while child != NO_CLUSTER:
        row_count, child = row_count + int(clusters.sizes[child]), clusters.next_siblings[child]
    return row_count


def mark_excess_of_mass(clusters: Clusters, rule: SelectionRule, best_sums: Float64s, selected_mask: Bytes) -> None:
    """Mark each cluster that is at least as stable as the best selection among its descendants."""
    for cluster in range(clusters.count[0] - 1, -1, -1):
        # As in scikit-learn, the root counts only the rows that reach its children.
        size = count_rows_of_children(clusters, ROOT) if cluster == ROOT else clusters.sizes[cluster]
        is_allowed = size <= rule.max_size and (cluster != ROOT or rule.allows_root != 0)
        children_sum = sum_over_children(clusters, cluster, best_sums)
        selected_mask[cluster] = is_allowed and clusters.stabilities[cluster] >= children_sum
        best_sums[cluster] = clusters.stabilities[cluster] if selected_mask[cluster] else children_sum


def find_owners(clusters: Clusters, selected_mask: Bytes, owners: Int32s, prefers_highest: bool) -> None:
    """Write the highest or the lowest selected cluster among each cluster and its ancestors, or NO_CLUSTER."""
    for cluster in range(clusters.count[0]):
        owners[cluster] = NO_CLUSTER if cluster == ROOT else owners[clusters.parents[cluster]]
        if selected_mask[cluster] and not (prefers_highest and owners[cluster] != NO_CLUSTER):
            owners[cluster] = cluster


def apply_epsilon(clusters: Clusters, rule: SelectionRule, selected_mask: Bytes, targets: Int32s) -> None:
    """Replace each selected cluster born below epsilon by its lowest ancestor born above it, or the highest allowed."""
    targets[ROOT] = ROOT
    for cluster in range(1, clusters.count[0]):
        parent, birth_weight = clusters.parents[cluster], clusters.birth_weights[cluster]
        is_target = birth_weight > rule.epsilon or (parent == ROOT and not rule.allows_root)
        targets[cluster] = cluster if is_target else targets[parent]
        if selected_mask[cluster] and birth_weight < rule.epsilon:
            selected_mask[cluster] = False
            selected_mask[targets[cluster]] = True


def select_clusters(
    _: int, clusters: Clusters, rule: SelectionRule, scratch: Float64s, selected_mask: Bytes, owners: Int32s
) -> None:
    """Host stage: write the selected cluster that each cluster's rows belong to, or NO_CLUSTER."""
    if rule.selects_leaves:
        for cluster in range(clusters.count[0]):
            selected_mask[cluster] = cluster != ROOT and clusters.first_children[cluster] == NO_CLUSTER
    else:
        mark_excess_of_mass(clusters, rule, scratch, selected_mask)
        find_owners(clusters, selected_mask, owners, True)
        for cluster in range(clusters.count[0]):
            selected_mask[cluster] = owners[cluster] == cluster
    apply_epsilon(clusters, rule, selected_mask, owners)
    find_owners(clusters, selected_mask, owners, False)


def label_rows(
    _: int,
    tree: Dendrogram,
    nodes: Membership,
    clusters: Clusters,
    owners: Int32s,
    root_limit: float,
    least_weights: Float64s,
    numbers: Int32s,
    scores: RowScores,
) -> None:
    """Host stage: label and score the rows, and write the label of each selected cluster in `numbers`.

    `numbers` starts as NOISE, and `least_weights` as the death weights. A selected root keeps only the rows that leave
    at a weight of at most `root_limit`.
    """
    for cluster in range(clusters.count[0] - 1, 0, -1):
        parent = clusters.parents[cluster]
        least_weights[parent] = min(least_weights[parent], least_weights[cluster])
    label_count, last_row = 0, tree.row_count - 1
    for row in range(tree.row_count):
        prefetch(nodes.exits, tree.parents[min(row + 2 * PREFETCH_DISTANCE, last_row)])
        node_ahead = nodes.exits[tree.parents[min(row + PREFETCH_DISTANCE, last_row)]]
        prefetch(tree.weights, node_ahead)
        prefetch(nodes.clusters, node_ahead)
        node = nodes.exits[tree.parents[row]]
        weight, cluster = tree.weights[node], nodes.clusters[node]
        owner = owners[cluster]
        scores.outlier_scores[row] = 1 - divide_weights(least_weights[cluster], weight)
        if owner == NO_CLUSTER or (owner == ROOT and weight > root_limit) or weight == inf:
            scores.labels[row], scores.probabilities[row] = NOISE, 0.0
            continue
        if numbers[owner] == NOISE:
            numbers[owner] = label_count
            label_count += 1
        scores.labels[row] = numbers[owner]
        scores.probabilities[row] = divide_weights(clusters.death_weights[owner], weight)


def divide_weights(reference_weight: float, weight: float) -> float:
    """Return the ratio of a row's lambda to a reference lambda, at most 1. It is 0 for a row that no path reaches."""
    if weight == inf:
        return 0.0
    return reference_weight / weight if weight > reference_weight else 1.0
