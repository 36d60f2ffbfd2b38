"""Number the clusters, and write the labels.

A border only reads its neighbors' numbers: a union through it would merge clusters.

Before `write_labels`, each root's row holds its cluster's number, every other row holds 0, and every row is flagged as
a core. The scatter, which misses the cache at each write, then skips whatever is right already.
"""

from typing import Any, NamedTuple

from numpy import int32

from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    ballot,
    broadcast_lane,
    distribute_range,
    find_first_lane,
    get_lane_value,
    get_own_lanes,
    load,
    load_invariant,
    make_state,
    make_uniform,
    popcount,
    prefetch,
    read_invariant,
    replace_lane,
    select,
    splat,
    to_index,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Bytes, Int32s, Int64s, Record
from gpudbscan.kernels.runtime.variant import REAL
from gpudbscan.kernels.tree.cores import EMPTY, ClusterState
from gpudbscan.kernels.tree.counting import NO_TILE
from gpudbscan.kernels.tree.layout import PREFETCH_SLOTS, Tree, get_valid_lane_mask, sum_prefix
from gpudbscan.kernels.tree.linking import find_connected_lanes
from gpudbscan.kernels.tree.search import (
    Search,
    find_near_children,
    find_near_queries,
    find_neighbors,
    get_accept_threshold,
    is_aborted,
)
from gpudbscan.kernels.tree.traversal import make_top_down_traversal
from gpudbscan.kernels.union_find import find_root

UNSET = 2**31 - 1  # above every row and every cluster's number


class Numbering(Record):
    row_count: int
    chunk_size: int  # a multiple of 32
    flags: Bytes  # first of the roots' rows, with 32 zeros of padding; then of the cores' rows
    root_counts: Int32s  # for each chunk, with 32 elements of padding
    cluster_count: Int64s  # one word
    labels: Int64s


class LabelContext(Record):
    clusters: ClusterState
    numbering: Numbering


class AttachState(NamedTuple):
    query_item: int
    max_distance: float
    pending_mask: Mask  # the border candidates that need a traversal
    accept_threshold: float
    labels: Lanes


def count_roots(chunk: int, numbering: Numbering) -> None:
    """Stage: count the flags in a chunk of rows."""
    start, root_count = chunk * numbering.chunk_size, 0
    for row in range(start, min(numbering.row_count, start + numbering.chunk_size), LANES):
        root_count += popcount(ballot(load_invariant(numbering.flags, row) != 0))
    numbering.root_counts[chunk] = root_count


def number_roots(chunk: int, numbering: Numbering) -> None:
    """Stage: number the roots in a chunk of rows, set the other labels to 0, and set every flag."""
    number, start = to_index(sum_prefix(numbering.root_counts, chunk)), chunk * numbering.chunk_size
    stop = min(numbering.row_count, start + numbering.chunk_size)
    for block in range(start, stop, LANES):
        root_mask = ballot(load(numbering.flags, block) != 0)
        for row in distribute_range(block, min(stop, block + LANES)):
            numbering.labels[row] = 0
            numbering.flags[row] = 1
        if root_mask:
            for lane in get_own_lanes(root_mask):
                numbering.labels[block + lane] = number + popcount(root_mask & make_lane_mask(lane) - 1)
            number = to_index(number + popcount(root_mask))
    if stop == numbering.row_count:
        numbering.cluster_count[0] = number


def find_next_cluster(tree: Tree, context: LabelContext, tile: int, core_mask: Mask) -> tuple[Mask, Any]:
    """Return the first core of `core_mask` with others of its cluster, and that cluster's number."""
    clusters = context.clusters
    representative = to_index(read_invariant(clusters.representatives, tile))
    cluster_mask, member = find_connected_lanes(clusters, tile, representative, core_mask)
    root = make_uniform(find_root(clusters.parents, member))
    return cluster_mask, int32(context.numbering.labels[read_invariant(tree.rows, root)])


def attach_to_tile(search: Search, context: LabelContext, state: Any, query_mask: Mask, target_tile: int) -> None:
    """Lower the labels of the queries `query_mask` to the lowest number among their core neighbors in `target_tile`."""
    tile, core_mask = state.query_item, to_mask(read_invariant(context.clusters.core_masks, target_tile))
    is_filtered = False
    while query_mask and core_mask:
        cluster_mask, number = find_next_cluster(search.tree, context, target_tile, core_mask)
        core_mask ^= cluster_mask
        improvable_mask = query_mask & ballot(state.labels > number)
        if not is_filtered and improvable_mask & improvable_mask - 1:  # one box test pays for several queries
            query_mask, is_filtered = query_mask & find_near_queries(search, tile, target_tile), True
            improvable_mask &= query_mask
        while improvable_mask:
            lane = find_first_lane(improvable_mask)
            improvable_mask &= improvable_mask - 1
            if find_neighbors(search, tile, state.accept_threshold, lane, target_tile, cluster_mask):
                state.labels = replace_lane(state.labels, lane, number)


def attach_to_node(search: Search, context: LabelContext, state: Any, node: int) -> Mask:
    """The visitor, for the border candidates whose list of adjacent tiles overflowed."""
    tree, first_child = search.tree, read_invariant(search.tree.first_child, node)
    query_mask = state.pending_mask & find_near_queries(search, state.query_item, node)
    if not query_mask:
        return to_mask(0)
    child_mask = ballot(load_invariant(context.clusters.representatives, first_child) != EMPTY)
    if node >= to_index(tree.leaf_stop):
        return child_mask
    child_mask &= find_near_children(search, state.query_item, node)
    while child_mask:
        target_tile = to_index(first_child + find_first_lane(child_mask))
        child_mask &= child_mask - 1
        attach_to_tile(
            search, context, state, query_mask & find_near_queries(search, state.query_item, target_tile), target_tile
        )
    return to_mask(0)


traverse_attaching = make_top_down_traversal(attach_to_node)


def attach_borders(search: Search, context: LabelContext, tile: int, inner_mask: Mask, labels: Lanes) -> Lanes:
    """Search the tile itself for the points `inner_mask`, and the tiles that counting listed for the border candidates.

    Only the candidates whose list overflowed need a traversal.
    """
    clusters = context.clusters
    candidate_mask, adjacent_tiles = to_mask(clusters.border_candidate_masks[tile]), splat(int32(NO_TILE))
    state = make_state(
        AttachState(
            query_item=to_index(tile),
            max_distance=REAL(search.reject_threshold),
            pending_mask=to_mask(clusters.overflow_masks[tile] if candidate_mask else 0),
            accept_threshold=get_accept_threshold(search, tile),
            labels=labels,
        )
    )
    if candidate_mask:
        adjacent_tiles = load_invariant(clusters.adjacent_tiles, tile * LANES)
    target_tile, query_mask, adjacent_mask = to_index(tile), inner_mask, ballot(adjacent_tiles != NO_TILE)
    while True:
        attach_to_tile(search, context, state, query_mask, target_tile)
        if not adjacent_mask:
            break
        target_tile, query_mask = (
            to_index(broadcast_lane(adjacent_tiles, find_first_lane(adjacent_mask))),
            candidate_mask,
        )
        adjacent_mask &= adjacent_mask - 1
    traverse_attaching(search, context, state, to_index(search.tree.root + 1), to_mask(1))
    return state.labels


def write_labels(tile: int, search: Search, context: LabelContext, with_borders: int) -> None:
    """Stage: a core takes its root's number; any other point the lowest adjacent one if `with_borders`, or -1."""
    if is_aborted(search):
        return
    tree, clusters, numbering = search.tree, context.clusters, context.numbering
    valid_mask, core_mask = get_valid_lane_mask(tree, tile), to_mask(clusters.core_masks[tile])
    labels, unlabeled_mask = splat(int32(UNSET)), core_mask
    inner_mask = to_mask(clusters.inner_border_masks[tile] if with_borders else 0)
    while unlabeled_mask:
        cluster_mask, number = find_next_cluster(tree, context, tile, unlabeled_mask)
        unlabeled_mask ^= cluster_mask
        if cluster_mask == core_mask:  # the inner borders can only be next to this cluster
            cluster_mask, inner_mask = cluster_mask | inner_mask, to_mask(0)
        labels = select(cluster_mask, splat(number), labels)
    if inner_mask or (with_borders and clusters.border_candidate_masks[tile]):
        prefetch(clusters.adjacent_tiles, (tile + 2) * LANES)
        prefetch(clusters.adjacent_tiles, (tile + 2) * LANES + LANES // 2)
        labels = attach_borders(search, context, tile, inner_mask, labels)
    for lane in get_own_lanes(valid_mask ^ core_mask):
        numbering.flags[tree.rows[tile * LANES + lane]] = 0
    if ballot(labels != 0) & valid_mask:
        labels = select(ballot(labels < UNSET), labels, int32(-1))
        for lane in distribute_range(0, LANES):
            prefetch(
                numbering.labels, tree.rows[min(tile * LANES + lane + PREFETCH_SLOTS, tree.tile_count * LANES - 1)]
            )
        for lane in distribute_range(0, tree.child_counts[tile]):
            numbering.labels[tree.rows[tile * LANES + lane]] = get_lane_value(labels, lane)
