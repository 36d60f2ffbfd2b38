"""HDBSCAN from its definition, on a full matrix of distances. It builds no spanning tree and shares no product code."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse.csgraph import connected_components


@dataclass(eq=False)
class Cluster:
    rows: np.ndarray
    birth: float
    parent: "Cluster | None" = None
    death: float = math.inf
    children: list = field(default_factory=list)
    exits: dict = field(default_factory=dict)  # row: the weight at which it becomes noise

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def compute_stability(self):
        weights = [*self.exits.values(), *(self.death for child in self.children for _ in child.rows)]
        return math.fsum(invert(weight) - invert(self.birth) for weight in weights)


def invert(weight):
    return 1 / weight if weight else math.inf


def compute_distances(A, B=None, groups=None, query_groups=None):
    """Euclidean distances as the least float64 whose square reaches the sum of squares."""
    B = A if B is None else B
    squares = sum((A[:, None, column] - B[:, column]) ** 2 for column in range(A.shape[1]))
    distances = np.sqrt(squares)
    distances = np.where(distances * distances < squares, np.nextafter(distances, np.inf), distances)
    lower = np.nextafter(distances, 0)
    distances = np.where(lower * lower >= squares, lower, distances)
    if groups is not None:
        distances[(groups if query_groups is None else query_groups)[:, None] != groups] = np.inf
    return distances


def compute_reachability(distances, min_samples):
    core_distances = np.sort(distances, axis=1)[:, min_samples - 1]
    return np.maximum(distances, np.maximum(core_distances[:, None], core_distances)), core_distances


def compute_minimax(weights):
    """For each pair, the least weight at which a path joins it: Floyd and Warshall's algorithm."""
    minimax = weights.copy()
    np.fill_diagonal(minimax, 0)
    for middle in range(len(minimax)):
        minimax = np.minimum(minimax, np.maximum(minimax[:, middle, None], minimax[middle]))
    return minimax


def grow_cluster(cluster, minimax, min_cluster_size):
    rows = cluster.rows
    while True:
        block = minimax[np.ix_(rows, rows)]
        cluster.death = float(block.max())
        count, components = connected_components(block < cluster.death, directed=False)
        parts = [rows[components == component] for component in range(count)]
        large = [part for part in parts if len(part) >= min_cluster_size]
        cluster.exits |= {row: cluster.death for part in parts if len(part) < min_cluster_size for row in part}
        if len(large) != 1:
            children = [Cluster(part, cluster.death, cluster) for part in large]
            cluster.children = [grow_cluster(child, minimax, min_cluster_size) for child in children]
            return cluster
        rows = large[0]


def select_by_stability(cluster, allow_single_cluster, max_cluster_size):
    outcomes = [select_by_stability(child, allow_single_cluster, max_cluster_size) for child in cluster.children]
    children_sum, stability = math.fsum(total for total, _ in outcomes), cluster.compute_stability()
    size = len(cluster.rows) if cluster.parent else sum(len(child.rows) for child in cluster.children)
    if (cluster.parent or allow_single_cluster) and size <= max_cluster_size and stability >= children_sum:
        return stability, [cluster]
    return children_sum, [selected for _, selection in outcomes for selected in selection]


def merge_below_epsilon(cluster, epsilon, allow_single_cluster):
    if cluster.birth >= epsilon:
        return cluster
    while cluster.birth <= epsilon and (cluster.parent.parent or allow_single_cluster):
        cluster = cluster.parent
    return cluster


@dataclass
class Expected:
    labels: np.ndarray
    probabilities: np.ndarray
    outlier_scores: np.ndarray
    births: list


def run_hdbscan(
    minimax, min_cluster_size=5, method="eom", epsilon=0.0, allow_single_cluster=False, max_cluster_size=None
):
    row_count = len(minimax)
    root = grow_cluster(Cluster(np.arange(row_count), math.inf), minimax, min_cluster_size)
    if method == "eom":
        selected = select_by_stability(root, allow_single_cluster, max_cluster_size or row_count)[1]
    else:
        selected = [cluster for cluster in root.walk() if cluster.parent and not cluster.children]
    selected = [merge_below_epsilon(cluster, epsilon, allow_single_cluster) for cluster in selected]
    exits, outlier_scores = np.empty(row_count), np.empty(row_count)
    for cluster in root.walk():
        least = min(descendant.death for descendant in cluster.walk())
        for row, weight in cluster.exits.items():
            exits[row] = weight
            outlier_scores[row] = 1 if weight == math.inf else 0 if weight == least else 1 - least / weight
    root_limit = epsilon or root.death
    owners = {row: cluster for cluster in root.walk() if cluster in selected for row in cluster.rows}
    labels, probabilities, numbers = np.full(row_count, -1), np.zeros(row_count), {}
    for row, owner in sorted(owners.items()):
        if exits[row] < math.inf and (owner.parent or exits[row] <= root_limit):
            labels[row] = numbers.setdefault(owner, len(numbers))
            probabilities[row] = 1 if exits[row] <= owner.death else owner.death / exits[row]
    births = [owner.birth if owner.parent else root_limit for owner in numbers]
    return Expected(labels, probabilities, outlier_scores, births)


def predict_labels(query_distances, core_distances, min_samples, expected):
    labels = []
    for distances in query_distances:
        own_core_distance = np.sort(np.append(distances, 0))[min_samples - 1]
        weights = np.maximum(np.maximum(distances, core_distances), own_core_distance)
        weight, _, _, label = min(zip(weights, distances, expected.labels < 0, expected.labels, strict=True))
        labels.append(label if label >= 0 and weight < math.inf and weight <= expected.births[label] else -1)
    return np.array(labels)
