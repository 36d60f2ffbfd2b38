"""Build the hierarchy: nearest lists, a minimum spanning tree of mutual reachability, and its dendrogram.

The searches and the sort run on the index's device. The dendrogram is on the host.
"""

from typing import NamedTuple

import numpy as np

from gpudbscan.algorithms.hierarchy.host_passes import HostRunner
from gpudbscan.algorithms.neighborhoods import convert_to_distances
from gpudbscan.devices.compilation import may_compile
from gpudbscan.devices.cpu import CPU
from gpudbscan.errors import MemoryLimitError
from gpudbscan.index.base import NeighborIndex
from gpudbscan.index.spanning import Edges, NearestLists
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import Array, to_host
from gpudbscan.kernels.hierarchy.dendrogram import Dendrogram, assign_parents, merge_edges
from gpudbscan.planning.execution import Plan, run_with_index
from gpudbscan.planning.validated_input import ValidatedInput

RELATIVE_COST = 10  # compared with one fit
LIST_ENTRY_BYTES = 12
TREE_BYTES_PER_ROW = 80  # the edges before and after the sort, its permutation, and the dendrogram
EDGES_PER_LAUNCH = 1 << 20  # Ctrl-C and progress are served between launches
FIT_ADVICE = "gpudbscan.fit clusters such input in partitions, at one eps"


class SpanningTree(NamedTuple):
    """The hierarchy. Its edges are in the order of the dendrogram's nodes."""

    lists: NearestLists  # on the device that built it
    reduced_core_distances: Array  # likewise
    edges: np.ndarray  # int32, (rows - 1) x 2
    children: np.ndarray  # int32, (rows - 1) x 2: the members that each edge merges
    dendrogram: Dendrogram
    runner: HostRunner


def build_from_index(index: NeighborIndex, min_samples: int, alpha: float = 1.0) -> SpanningTree:
    """`alpha` divides the distances between points, but not their core distances, as in robust single linkage."""
    device = index.device
    device.check_memory_budget(index.row_count * (LIST_ENTRY_BYTES * min_samples + TREE_BYTES_PER_ROW), "the hierarchy")
    device.progress.begin("find core distances")
    lists = index.find_nearest(min_samples)
    reduced_core_distances = lists.reduced[:, -1]
    device.progress.begin("find spanning tree")
    forest = index.find_spanning_forest(lists if alpha == 1 else scale_floors(index, reduced_core_distances, alpha))
    device.progress.begin("merge components")
    edges, weights = sort_forest(index, forest)
    del forest
    if alpha != 1:
        weights /= alpha
    runner = HostRunner(row_count=index.row_count, always_compiles=device.compiled and may_compile.get())
    dendrogram, children = build_dendrogram(runner, edges, weights)
    return SpanningTree(
        lists=lists,
        reduced_core_distances=reduced_core_distances,
        edges=edges,
        children=children,
        dendrogram=dendrogram,
        runner=runner,
    )


def build_spanning_tree(data: ValidatedInput, min_samples: int, alpha: float = 1.0) -> tuple[SpanningTree, Plan]:
    if data.traits.is_precomputed:
        from gpudbscan.index.precomputed import check_symmetric

        check_symmetric(to_host(data.X))
    workload = Workload(
        name="hierarchy",
        reduced_eps=None,
        relative_cost=RELATIVE_COST,
        early_exit_count=min_samples,
        k=min_samples,
        keeps_lists=True,
        reaches_zero_rows=True,
    )
    try:
        return run_with_index(data, workload, lambda index: build_from_index(index, min_samples, alpha))
    except MemoryLimitError as error:
        message = f"{error}. A hierarchy needs all of X in memory; {FIT_ADVICE}"
        raise MemoryLimitError(message, required_bytes=error.required_bytes, consumer=error.consumer) from None


def scale_floors(index: NeighborIndex, reduced_core_distances: Array, alpha: float) -> NearestLists:
    """Return lists that hold only each point itself, at `alpha` times its core distance."""
    floors = convert_to_distances(index, reduced_core_distances.copy()) * alpha
    xp, is_finite = index.device.xp, floors < np.inf
    reduced = xp.where(is_finite, index.metric.to_reduced_distance(xp.where(is_finite, floors, 0.0)), np.inf)
    own_rows = xp.where(is_finite, xp.arange(index.row_count), -1).astype(np.int32)
    return NearestLists(rows=own_rows[:, None], reduced=reduced[:, None])


def sort_forest(index: NeighborIndex, forest: Edges) -> tuple[np.ndarray, np.ndarray]:
    """Return `n - 1` edges and `n` distances on the host, ascending. Beyond the forest, they are unset and infinite."""
    xp, edge_count = index.device.xp, len(forest.left)
    order = xp.argsort(forest.reduced)
    edges, weights = xp.empty((index.row_count - 1, 2), np.int32), xp.full(index.row_count, np.inf)
    edges[:edge_count] = xp.stack([forest.left, forest.right], axis=1).take(order, axis=0)
    weights[:edge_count] = convert_to_distances(index, forest.reduced.take(order))
    return to_host(edges), to_host(weights)


def build_dendrogram(runner: HostRunner, edges: np.ndarray, weights: np.ndarray) -> tuple[Dendrogram, np.ndarray]:
    """Return the dendrogram and each node's children. It sets the infinite edges, which join the forest's trees."""
    row_count, finite_count = len(weights), int(np.searchsorted(weights, np.inf))
    sizes, parents = np.empty(row_count, np.int32), np.empty(2 * row_count, np.int32)
    sizes[-1] = row_count
    tree = Dendrogram(row_count=row_count, weights=weights, sizes=sizes, parents=parents)
    links, children = ~np.arange(row_count, dtype=np.int32), np.empty_like(edges)

    def merge_range(start: int, stop: int) -> None:
        for first in range(start, stop, EDGES_PER_LAUNCH):
            CPU.progress.report(first / row_count)
            last = min(first + EDGES_PER_LAUNCH, stop)
            runner.launch(merge_edges, first, last, tree, edges.ravel(), links, children.ravel())

    merge_range(0, finite_count)
    if finite_count < len(edges):
        root_rows = np.flatnonzero(links < 0)
        edges[finite_count:, 0], edges[finite_count:, 1] = root_rows[0], root_rows[1:]
        merge_range(finite_count, len(edges))
    runner.launch(assign_parents, tree, children.ravel())
    return tree, children
