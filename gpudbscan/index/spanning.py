"""Nearest lists and Borůvka's minimum spanning forest, as whole-array steps over a stream of measured pairs.

An edge's *weight* is the largest of its reduced distance and its two ends' *floors*. A point's floor is the last
distance of its nearest list. Memory is linear, apart from one batch of pairs.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from gpudbscan.inputs.arrays import Array, get_array_module

NO_ROW = -1


class NearestLists(NamedTuple):
    """Each point's k nearest points in ascending order of distance. Ties are resolved in any way."""

    rows: Array  # int32, points x k. NO_ROW exactly where the distance is infinite
    reduced: Array  # float64, points x k


class Edges(NamedTuple):
    left: Array  # int32
    right: Array  # int32
    reduced: Array  # float64: distances, or weights


def make_empty_lists(xp: Array, point_count: int, k: int) -> NearestLists:
    return NearestLists(rows=xp.full((point_count, k), NO_ROW, np.int32), reduced=xp.full((point_count, k), np.inf))


def insert_nearest(lists: NearestLists, pairs: Edges) -> None:
    """Insert each `right` into the list of its `left`, if it is nearer than the last entry. No pair may repeat."""
    xp, k = get_array_module(lists.rows), lists.rows.shape[1]
    left, right, reduced = select_edges(pairs, pairs.reduced < lists.reduced[pairs.left, k - 1])
    changed = xp.unique(left)
    left = xp.concatenate([xp.repeat(changed, k), left])
    right = xp.concatenate([lists.rows[changed].ravel(), right])
    reduced = xp.concatenate([lists.reduced[changed].ravel(), reduced])
    by_distance = xp.argsort(reduced)
    keys = xp.sort(left[by_distance].astype(np.int64) << 32 | xp.arange(len(left)))
    starts = xp.searchsorted(keys, changed.astype(np.int64) << 32)
    kept = by_distance[keys[starts[:, None] + xp.arange(k)] & 0xFFFFFFFF]
    lists.rows[changed], lists.reduced[changed] = right[kept], reduced[kept]


def select_edges(edges: Edges, selector: Array) -> Edges:
    return Edges(left=edges.left[selector], right=edges.right[selector], reduced=edges.reduced[selector])


def concatenate_edges(parts: list[Edges]) -> Edges:
    concatenate = get_array_module(parts[0].left).concatenate
    return Edges(
        left=concatenate([part.left for part in parts]),
        right=concatenate([part.right for part in parts]),
        reduced=concatenate([part.reduced for part in parts]),
    )


def assign_edge_weights(pairs: Edges, floors: Array) -> Edges:
    maximum = get_array_module(floors).maximum
    return pairs._replace(reduced=maximum(pairs.reduced, maximum(floors[pairs.left], floors[pairs.right])))


def keep_lightest(component_ids: Array, component_count: int, batches: Iterable[Edges]) -> Edges:
    """Return each component's lightest edge to another, with `left` inside it, or else an infinite weight."""
    xp = get_array_module(component_ids)
    weights, ends = xp.full(component_count, np.inf), xp.zeros(component_count, np.int64)
    for edges in batches:
        for left, right in (edges.left, edges.right), (edges.right, edges.left):
            owners = component_ids[left]
            lighter = xp.flatnonzero((edges.reduced < weights[owners]) & (owners != component_ids[right]))
            lighter = lighter[xp.argsort(edges.reduced[lighter])]
            keys = xp.sort(owners[lighter].astype(np.int64) << 32 | xp.arange(len(lighter)))
            is_first = xp.ones(len(keys), bool)
            is_first[1:] = keys[1:] >> 32 != keys[:-1] >> 32
            lightest = lighter[keys[is_first] & 0xFFFFFFFF]
            weights[owners[lightest]] = edges.reduced[lightest]
            ends[owners[lightest]] = left[lightest].astype(np.int64) << 32 | right[lightest]
    return Edges(left=(ends >> 32).astype(np.int32), right=ends.astype(np.int32), reduced=weights)


def merge_components(component_ids: Array, lightest: Edges) -> tuple[Array, Edges]:
    """Merge each component along its finite edge in `lightest`. Return the new ids, from 0, and the edges used.

    Every component points to one other, or to itself, so each path ends in a cycle. Weights never rise along a path,
    so those of a cycle are equal, and the edges without one of each cycle extend a minimum spanning forest, however
    ties were resolved. The lowest component of a cycle drops its edge. Pointer doubling finds it.
    """
    xp, component_count = get_array_module(component_ids), len(lightest.left)
    own_ids = xp.arange(component_count, dtype=np.int32)
    successors, lowest_ids = xp.where(lightest.reduced < np.inf, component_ids[lightest.right], own_ids), own_ids
    for _ in range(component_count.bit_length()):
        lowest_ids, successors = xp.minimum(lowest_ids, lowest_ids[successors]), successors[successors]
    roots = lowest_ids[successors]
    is_root = roots == own_ids
    new_ids = (xp.cumsum(is_root) - 1).astype(np.int32)
    return new_ids[roots][component_ids], select_edges(lightest, ~is_root)


def run_boruvka(component_ids: Array, find_lightest: Callable[[Array, int], Edges]) -> Edges:
    """Merge components, numbered from 0, until `find_lightest(component_ids, component_count)` has no finite edge.

    It returns what `keep_lightest` does. It may give an infinite weight for a component whose edge it has not found.
    """
    xp, component_count = get_array_module(component_ids), int(component_ids.max()) + 1
    parts = [Edges(left=xp.zeros(0, np.int32), right=xp.zeros(0, np.int32), reduced=xp.zeros(0))]
    while component_count > 1:
        component_ids, edges = merge_components(component_ids, find_lightest(component_ids, component_count))
        if not len(edges.left):
            break
        parts.append(edges)
        component_count -= len(edges.left)
    return concatenate_edges(parts)
