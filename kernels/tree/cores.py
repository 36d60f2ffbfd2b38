"""Find the cores of each tile, and link those within it."""

from typing import Any, NamedTuple

from numpy import int32

from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    ballot,
    count_ones,
    find_first_lane,
    load_invariant,
    make_state,
    read_invariant,
    reduce_min,
    select,
    splat,
    store,
    to_index,
    to_int32,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Int32s, Masks, Record
from gpudbscan.kernels.runtime.variant import REAL, WEIGHTED
from gpudbscan.kernels.tree.counting import (
    NO_TILE,
    CountThresholds,
    find_tile_adjacency,
    start_count,
    to_count,
    traverse_counting,
)
from gpudbscan.kernels.tree.layout import Tree, get_parent, get_valid_lane_mask
from gpudbscan.kernels.tree.search import (
    Search,
    find_covering_queries,
    find_near_children,
    find_near_queries,
    get_accept_threshold,
    is_aborted,
)
from gpudbscan.kernels.tree.traversal import ALL_CHILDREN, make_bottom_up_traversal

MIXED, EMPTY = -1, -2  # the representative of an item whose cores are in several sets, or that has none
MAX_ROW = 2**31 - 1
BOX_BOUND_MIN_NEIGHBORS = 8 * LANES  # from this count on, boxes alone decide most points


class ClusterState(Record):
    core_masks: Masks  # per tile
    inner_border_masks: Masks  # per tile: the points that are not cores, and have a core neighbor in the tile
    border_candidate_masks: Masks  # per tile: the points that are not cores, and may have one in another tile
    # Per tile: the border candidates whose neighbor tiles are not all in `adjacent_tiles` (capacity 32).
    # `attach_borders` runs a full traversal for these points.
    overflow_masks: Masks
    adjacent_tiles: Int32s  # 32 per tile that has border candidates: the tiles of their neighbors, or NO_TILE
    parents: Int32s  # the union-find over slots; EMPTY where there is no core
    representatives: Int32s  # per item: a slot of the one set that holds all its cores, or MIXED, or EMPTY


class BoundState(NamedTuple):
    query_item: int
    max_distance: float
    pending_mask: Mask  # the queries whose lower bound is below the core threshold
    accept_threshold: float
    lower_bounds: Lanes  # the points of the items that are entirely within eps
    uncertain_counts: Lanes  # the points of the tiles that are partly within eps


def add_box_bounds(search: Search, state: Any, near_mask: Mask, covering_mask: Mask, item: int) -> None:
    point_count = read_invariant(search.tree.point_counts, item)
    state.lower_bounds = select(covering_mask, state.lower_bounds + point_count, state.lower_bounds)
    state.uncertain_counts = select(
        near_mask ^ covering_mask, state.uncertain_counts + point_count, state.uncertain_counts
    )


def bound_counts_in_node(search: Search, core_threshold: int, state: Any, node: int) -> Mask:
    """The visitor of `bound_counts_by_boxes`."""
    tree, tile = search.tree, state.query_item
    near_mask = state.pending_mask & find_near_queries(search, tile, node)
    if not near_mask & ~find_covering_queries(search, tile, state.accept_threshold, node):
        add_box_bounds(search, state, near_mask, near_mask, node)
    elif node >= to_index(tree.leaf_stop):
        return to_mask(ALL_CHILDREN)
    else:
        tile_mask = find_near_children(search, tile, node)
        while tile_mask:
            target_tile = to_index(read_invariant(tree.first_child, node) + find_first_lane(tile_mask))
            tile_mask &= tile_mask - 1
            near_mask = state.pending_mask & find_near_queries(search, tile, target_tile)
            if near_mask:
                covering_mask = near_mask & find_covering_queries(search, tile, state.accept_threshold, target_tile)
                add_box_bounds(search, state, near_mask, covering_mask, target_tile)
    state.pending_mask &= ballot(state.lower_bounds < core_threshold)
    return to_mask(0)


traverse_bounding = make_bottom_up_traversal(bound_counts_in_node)


def bound_counts_by_boxes(search: Search, core_threshold: int, count_state: Any) -> None:
    """Decide the points whose count bounds are on one side of `core_threshold`, and give them their upper bound."""
    tree, tile, accept_threshold = search.tree, count_state.query_item, count_state.accept_threshold
    valid_mask, start = get_valid_lane_mask(tree, tile), get_parent(tree, tile)
    while start != tree.root:  # start at the highest ancestor that is entirely within eps
        if valid_mask & ~find_covering_queries(search, tile, accept_threshold, get_parent(tree, start)):
            break
        start = get_parent(tree, start)
    state = make_state(
        BoundState(
            query_item=tile,
            max_distance=REAL(search.reject_threshold),
            pending_mask=valid_mask,
            accept_threshold=accept_threshold,
            lower_bounds=splat(int32(0)),
            uncertain_counts=splat(int32(0)),
        )
    )
    traverse_bounding(search, core_threshold, state, start)
    upper_bounds = state.lower_bounds + state.uncertain_counts
    decided_mask = valid_mask & (~state.pending_mask | ballot(upper_bounds < core_threshold))
    count_state.counts = select(decided_mask, upper_bounds, count_state.counts)
    count_state.pending_mask &= ~decided_mask
    count_state.overflow_mask = decided_mask


def link_within_tile(tree: Tree, clusters: ClusterState, tile: int, core_mask: Mask, adjacency: Lanes) -> None:
    """Flood-fill a tile's cores with masks. Each component's root is its lowest row."""
    rows, parents, representative = load_invariant(tree.rows, tile * LANES), splat(int32(EMPTY)), to_index(EMPTY)
    while core_mask:
        previous_mask, component_mask = to_mask(0), core_mask & -core_mask
        while component_mask != previous_mask and component_mask != core_mask:
            previous_mask = component_mask
            component_mask |= core_mask & ballot(adjacency & to_int32(component_mask) != 0)
        lowest_row = reduce_min(select(component_mask, rows, int32(MAX_ROW)))
        root = to_index(tile * LANES + find_first_lane(ballot(rows == lowest_row)))
        parents = select(component_mask, splat(int32(root)), parents)
        representative = root if representative == EMPTY else to_index(MIXED)
        core_mask ^= component_mask
    store(clusters.parents, tile * LANES, parents)
    clusters.representatives[tile] = representative


def find_cores(tile: int, search: Search, thresholds: CountThresholds, clusters: ClusterState) -> None:
    """Stage: decide which points of a tile are cores, and link those within it."""
    if is_aborted(search):
        return
    adjacency = find_tile_adjacency(search, tile, get_accept_threshold(search, tile))
    state = make_state(start_count(search, thresholds, tile, adjacency))
    if not WEIGHTED and thresholds.core_threshold >= BOX_BOUND_MIN_NEIGHBORS:
        bound_counts_by_boxes(search, thresholds.core_threshold, state)
    if state.pending_mask:
        traverse_counting(search, thresholds, state, get_parent(search.tree, tile))
    valid_mask = get_valid_lane_mask(search.tree, tile)
    core_mask = valid_mask & ballot(state.counts >= to_count(thresholds.core_threshold))
    candidate_mask = valid_mask & ~core_mask
    clusters.inner_border_masks[tile] = candidate_mask & ballot(adjacency & to_int32(core_mask) != 0)
    if not WEIGHTED:
        candidate_mask &= ballot(state.counts > count_ones(adjacency))
    clusters.core_masks[tile] = core_mask
    clusters.border_candidate_masks[tile] = candidate_mask
    if candidate_mask:
        clusters.overflow_masks[tile] = state.overflow_mask & candidate_mask
        used_mask = ballot(state.adjacent_queries & to_int32(candidate_mask) != 0)
        store(clusters.adjacent_tiles, tile * LANES, select(used_mask, state.adjacent_tiles, int32(NO_TILE)))
    link_within_tile(search.tree, clusters, tile, core_mask, adjacency)
