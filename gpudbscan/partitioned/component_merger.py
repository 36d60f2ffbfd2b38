"""The driver's union-find over component IDs. It stores only the IDs that have been merged with another."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SENTINEL_ID = np.iinfo(np.int64).max  # larger than any ID, so that every binary search ends inside the array


class ComponentMerger:
    def __init__(self) -> None:
        self.component_ids = self.roots = np.array([SENTINEL_ID])
        self.record_count = 0

    def merge_records(self, records: list[np.ndarray]) -> None:
        """Merge the two IDs in each column of each 2-row array. The root of a set is its lowest ID."""
        self.record_count += sum(array.shape[1] for array in records)
        edges = np.hstack([[self.component_ids, self.roots], *records])
        self.component_ids, (sources, targets) = np.unique(edges, return_inverse=True)
        id_count = len(self.component_ids)
        graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(id_count, id_count))
        _, set_indices = connected_components(graph, directed=False)
        _, first_members = np.unique(set_indices, return_index=True)
        self.roots = self.component_ids[first_members][set_indices]

    def find_roots(self, component_ids: np.ndarray) -> np.ndarray:
        indices = np.searchsorted(self.component_ids, component_ids)
        return np.where(self.component_ids[indices] == component_ids, self.roots[indices], component_ids)

    def find_common_root(self, component_ids: np.ndarray) -> int | None:
        """Return the root of the one set that contains all of `component_ids`, or None if there is no such set."""
        roots = self.find_roots(component_ids)
        return int(roots[0]) if len(roots) and (roots == roots[0]).all() else None
