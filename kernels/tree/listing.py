"""List every pair of neighbors, row by row, for a CSR graph."""

from typing import Any, NamedTuple

from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    broadcast_lane,
    find_first_lane,
    get_own_lanes,
    int64,
    make_state,
    popcount,
    read_invariant,
    replace_lane,
    splat,
    to_index,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Int64s
from gpudbscan.kernels.runtime.variant import REAL
from gpudbscan.kernels.tree.layout import get_valid_lane_mask
from gpudbscan.kernels.tree.search import (
    Search,
    find_near_children,
    find_near_queries,
    find_neighbors,
    get_accept_threshold,
    is_aborted,
)
from gpudbscan.kernels.tree.traversal import ALL_CHILDREN, make_top_down_traversal


class ListState(NamedTuple):
    query_item: int
    max_distance: float
    pending_mask: Mask
    cursors: Lanes  # where each query's next pair is written


def list_in_tile(search: Search, pairs: Int64s, state: Any, target_tile: int) -> None:
    tree, tile = search.tree, state.query_item
    query_mask = state.pending_mask & find_near_queries(search, tile, target_tile)
    accept_threshold, target_mask = get_accept_threshold(search, tile), get_valid_lane_mask(tree, target_tile)
    while query_mask:
        lane = find_first_lane(query_mask)
        query_mask &= query_mask - 1
        neighbor_mask = find_neighbors(search, tile, accept_threshold, lane, target_tile, target_mask)
        if neighbor_mask:
            cursor, row = broadcast_lane(state.cursors, lane), int64(tree.rows[tile * LANES + lane])
            state.cursors = replace_lane(state.cursors, lane, cursor + popcount(neighbor_mask))
            for target_lane in get_own_lanes(neighbor_mask):
                rank = popcount(neighbor_mask & make_lane_mask(target_lane) - 1)
                pairs[cursor + rank] = row << 32 | tree.rows[target_tile * LANES + target_lane]


def list_in_node(search: Search, pairs: Int64s, state: Any, node: int) -> Mask:
    """The visitor."""
    if not state.pending_mask & find_near_queries(search, state.query_item, node):
        return to_mask(0)
    if node >= to_index(search.tree.leaf_stop):
        return to_mask(ALL_CHILDREN)
    first_tile, tile_mask = (
        read_invariant(search.tree.first_child, node),
        find_near_children(search, state.query_item, node),
    )
    while tile_mask:
        list_in_tile(search, pairs, state, to_index(first_tile + find_first_lane(tile_mask)))
        tile_mask &= tile_mask - 1
    return to_mask(0)


traverse_listing = make_top_down_traversal(list_in_node)


def list_neighbors(tile: int, search: Search, offsets: Int64s, pairs: Int64s) -> None:
    """Stage: from each row's offset on, write `row << 32 | neighbor` for all its neighbors, in any order."""
    if is_aborted(search):
        return
    tree, cursors = search.tree, splat(int64(0))
    for lane in range(tree.child_counts[tile]):
        cursors = replace_lane(cursors, lane, offsets[tree.rows[tile * LANES + lane]])
    state = make_state(
        ListState(
            query_item=to_index(tile),
            max_distance=REAL(search.reject_threshold),
            pending_mask=get_valid_lane_mask(tree, tile),
            cursors=cursors,
        )
    )
    traverse_listing(search, pairs, state, to_index(tree.root + 1), to_mask(1))
