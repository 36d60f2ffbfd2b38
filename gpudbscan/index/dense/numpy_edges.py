"""Edge batches and the union-find as whole-array NumPy steps, for where no kernel may be compiled."""

from dataclasses import dataclass

import numpy as np

from gpudbscan.index.dense.edge_generator import NO_LABEL, EdgeBatch, UnionFind
from gpudbscan.index.spanning import Edges, NearestLists, assign_edge_weights, insert_nearest


@dataclass(kw_only=True)
class NumpyEdges(EdgeBatch):
    queries: np.ndarray
    targets: np.ndarray

    def select(self, mask: np.ndarray) -> "NumpyEdges":
        return NumpyEdges(queries=self.queries[mask], targets=self.targets[mask])

    def add_weights(self, weights: np.ndarray | None, weight_sums: np.ndarray) -> None:
        np.add.at(weight_sums, self.queries, np.int64(1) if weights is None else weights.take(self.targets))
        np.add.at(weight_sums, self.targets, np.int64(1) if weights is None else weights.take(self.queries))

    def propagate_min_labels(self, target_labels: np.ndarray, labels: np.ndarray, is_symmetric: bool = False) -> None:
        np.minimum.at(labels, self.queries, target_labels[self.targets])
        if is_symmetric:
            np.minimum.at(labels, self.targets, target_labels[self.queries])

    def append_row_pairs(self, order: np.ndarray, pair_count: np.ndarray, pairs: np.ndarray) -> None:
        query_rows, target_rows = order[self.queries].astype(np.int64), order[self.targets].astype(np.int64)
        for rows, neighbors in (query_rows, target_rows), (target_rows, query_rows):
            pairs[pair_count[0] : pair_count[0] + len(rows)] = rows << 32 | neighbors
            pair_count[0] += len(rows)

    def update_nearest_labels(
        self, distances: np.ndarray, target_labels: np.ndarray, min_distances: np.ndarray, labels: np.ndarray
    ) -> None:
        has_label = target_labels[self.targets] != NO_LABEL
        edges, distances = self.select(has_label), distances[has_label]
        labels[edges.queries[distances < min_distances[edges.queries]]] = NO_LABEL
        np.minimum.at(min_distances, edges.queries, distances)
        edges.select(distances == min_distances[edges.queries]).propagate_min_labels(target_labels, labels)

    def update_heaps(self, distances: np.ndarray, first_position: int, heaps: NearestLists, skips_self: bool) -> None:
        """Each heap stays in descending order, so that its reverse is a sorted list."""
        distances = np.where(self.queries == self.targets, np.inf, distances) if skips_self else distances
        lists = NearestLists(rows=heaps.rows[:, ::-1], reduced=heaps.reduced[:, ::-1])
        insert_nearest(lists, Edges(left=self.queries - first_position, right=self.targets, reduced=distances))

    def update_lightest(
        self, distances: np.ndarray, floors: np.ndarray, weights: np.ndarray, targets: np.ndarray
    ) -> None:
        edges = assign_edge_weights(Edges(left=self.queries, right=self.targets, reduced=distances), floors)
        np.minimum.at(weights, edges.left, edges.reduced)
        is_lightest = edges.reduced == weights[edges.left]
        targets[edges.left[is_lightest]] = edges.right[is_lightest]


class NumpyUnionFind(UnionFind):
    """Its members are rows, and a root is the lowest of its set."""

    def __init__(self, order: np.ndarray, weight_sums: np.ndarray, max_retained_edges: int) -> None:
        self.order, self.weight_sums = order, weight_sums
        self.parent = np.arange(len(order), dtype=np.int32)
        self.retained: list[EdgeBatch] = []
        self.spare_capacity = max_retained_edges

    def join_selected(self, edges: EdgeBatch, min_weight: int, retains: bool = False) -> None:
        assert isinstance(edges, NumpyEdges)
        retains = retains and self.spare_capacity >= 0
        if not retains and self.weight_sums.max() < min_weight:
            return
        weight_sums = self.weight_sums
        is_joined = (weight_sums.take(edges.queries) >= min_weight) & (weight_sums.take(edges.targets) >= min_weight)
        self.join_rows(self.order[edges.queries[is_joined]], self.order[edges.targets[is_joined]])
        if retains:
            unjoined = edges.select(~is_joined)
            self.retained.append(unjoined)
            self.spare_capacity -= len(unjoined.queries)
            if self.spare_capacity < 0:
                self.retained.clear()

    def get_component_ids(self, min_weight: int, unselected_id: int) -> np.ndarray:
        self.compress_paths(self.order)
        return np.where(self.weight_sums >= min_weight, self.parent[self.order], np.int32(unselected_id))

    def get_retained_edges(self) -> list[EdgeBatch] | None:
        return self.retained if self.spare_capacity >= 0 else None

    def join_rows(self, left: np.ndarray, right: np.ndarray) -> None:
        """Repeatedly make each root a child of the lowest root that it has an edge to."""
        while len(left):
            left, right = self.find_roots(left), self.find_roots(right)
            differs = left != right
            left, right = np.minimum(left, right)[differs], np.maximum(left, right)[differs]
            np.minimum.at(self.parent, right, left)
            self.compress_paths(right)

    def find_roots(self, members: np.ndarray) -> np.ndarray:
        roots = self.parent[members]
        while ((parents := self.parent[roots]) != roots).any():
            roots = parents
        self.parent[members] = roots
        return roots

    def compress_paths(self, members: np.ndarray) -> None:
        """Halve the paths among `members` until none is left, so that a chain takes logarithmic time."""
        while len(members):
            parents = self.parent[members]
            self.parent[members] = grandparents = self.parent[parents]
            members = members[grandparents != parents]
