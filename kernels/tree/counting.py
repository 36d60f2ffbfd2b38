"""Count each point's neighbors, or sum their weights, bottom-up from its tile."""

from typing import Any, NamedTuple

from numpy import int32

from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    ballot,
    broadcast_lane,
    count_ones,
    distribute_range,
    find_first_lane,
    get_lane_value,
    get_own_lanes,
    int64,
    load,
    load_invariant,
    make_state,
    popcount,
    read_invariant,
    reduce_sum,
    replace_lane,
    select,
    set_bit_where,
    splat,
    sync_lanes,
    to_index,
    to_int32,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Int64s, Record
from gpudbscan.kernels.runtime.variant import REAL, WEIGHTED
from gpudbscan.kernels.tree.layout import NO_NODE, Tree, finish_node, get_parent, get_valid_lane_mask
from gpudbscan.kernels.tree.search import (
    Search,
    compute_pair_distances,
    compute_point_child_distances,
    find_covering_queries,
    find_near_children,
    find_near_queries,
    find_neighbors,
    find_queries_near_child,
    get_accept_threshold,
    is_aborted,
)
from gpudbscan.kernels.tree.traversal import ALL_CHILDREN, make_bottom_up_traversal

NO_TILE = -1
MAX_UNFILTERED_QUERIES = 3  # so few are tested against a leaf's tiles without a test of their own tile's box first
BULK_COUNT_MIN_NEIGHBORS = LANES  # from this count on, it pays to test whether a whole item is within eps


class CountThresholds(Record):
    core_threshold: int  # the count, or fixed-point weight, that makes a core
    early_exit_threshold: int  # counting stops here: at `core_threshold`, or never if a weight is negative
    slot_weights: Int64s  # if WEIGHTED
    item_weights: Int64s  # if WEIGHTED: the sum under each item


class CountState(NamedTuple):
    """The last four fields serve `find_cores` and `estimate_tile_cost`; elsewhere the compiler removes them."""

    query_item: int
    max_distance: float
    pending_mask: Mask  # the queries below `early_exit_threshold`
    accept_threshold: float
    counts: Lanes
    adjacent_tiles: Lanes  # up to 32 tiles in which the pending queries have neighbors
    adjacent_queries: Lanes  # for each of those tiles: the mask of the queries that have neighbors in it
    overflow_mask: Mask  # the queries for which that list is incomplete
    test_budget: int  # lane tests. The traversal ends when it reaches 0; if it starts at 0, it is unlimited


def sum_weights(leaf: int, tree: Tree, thresholds: CountThresholds, row_weights: Int64s, arrivals: Int64s) -> None:
    """Stage: gather the weights of a leaf's slots, and sum them under each item."""
    for tile in range(tree.first_child[leaf], tree.first_child[leaf] + tree.child_counts[leaf]):
        for slot in distribute_range(tile * LANES, (tile + 1) * LANES):
            thresholds.slot_weights[slot] = row_weights[tree.rows[slot]]
        weights = select(get_valid_lane_mask(tree, tile), load(thresholds.slot_weights, tile * LANES), 0)
        thresholds.item_weights[tile] = reduce_sum(weights)
    sync_lanes()
    node = leaf
    while node != NO_NODE:
        weights = select(get_valid_lane_mask(tree, node), load(thresholds.item_weights, tree.first_child[node]), 0)
        thresholds.item_weights[node] = reduce_sum(weights)
        node = finish_node(tree, arrivals, node)


def to_count(value: int) -> Any:
    return int64(value) if WEIGHTED else int32(value)


def find_tile_adjacency(search: Search, tile: int, accept_threshold: Any) -> Lanes:
    """Return, for each point of a tile, the mask of its neighbors in that tile."""
    valid_mask = get_valid_lane_mask(search.tree, tile)
    if not valid_mask & ~find_covering_queries(search, tile, accept_threshold, tile):
        return splat(to_int32(valid_mask))
    adjacency = accepted = splat(int32(0))
    for lane in range(search.tree.child_counts[tile]):  # distances are symmetric, so each lane builds its own mask
        distances = compute_pair_distances(search, tile, lane, tile)
        adjacency = set_bit_where(distances <= REAL(search.reject_threshold), adjacency, lane)
        accepted = set_bit_where(distances <= accept_threshold, accepted, lane)
    uncertain_mask = ballot(adjacency != accepted) & valid_mask
    while uncertain_mask:
        lane = find_first_lane(uncertain_mask)
        uncertain_mask &= uncertain_mask - 1
        adjacency = replace_lane(
            adjacency, lane, find_neighbors(search, tile, accept_threshold, lane, tile, valid_mask)
        )
    return adjacency


def count_within_tile(thresholds: CountThresholds, tile: int, adjacency: Lanes) -> Lanes:
    if not WEIGHTED:
        return count_ones(adjacency)
    sums = splat(int64(0))
    for lane in range(LANES):
        weight = read_invariant(thresholds.slot_weights, tile * LANES + lane)
        sums = select(ballot(adjacency & int32(1 << lane) != 0), sums + weight, sums)
    return sums


def count_in_tile(search: Search, thresholds: CountThresholds, state: Any, query_mask: Mask, target_tile: int) -> None:
    """Add the neighbors in `target_tile` of the queries `query_mask`, and list that tile if a pending one has any."""
    tile, target_mask = state.query_item, get_valid_lane_mask(search.tree, target_tile)
    added, matched_mask = splat(to_count(0)), to_mask(0)
    if not WEIGHTED and thresholds.early_exit_threshold >= BULK_COUNT_MIN_NEIGHBORS:
        covering_mask = query_mask & find_covering_queries(search, tile, state.accept_threshold, target_tile)
        added = select(covering_mask, splat(to_count(popcount(target_mask))), 0)
        query_mask ^= covering_mask
    while query_mask:
        lane = find_first_lane(query_mask)
        query_mask &= query_mask - 1
        neighbor_mask = find_neighbors(search, tile, state.accept_threshold, lane, target_tile, target_mask)
        if not WEIGHTED:
            added = replace_lane(added, lane, popcount(neighbor_mask))
        elif neighbor_mask:
            weights = select(neighbor_mask, load_invariant(thresholds.slot_weights, target_tile * LANES), 0)
            added = replace_lane(added, lane, reduce_sum(weights))
            matched_mask |= make_lane_mask(lane)
    if not WEIGHTED:
        matched_mask = ballot(added != 0)
    state.counts = state.counts + added
    state.pending_mask &= ballot(state.counts < to_count(thresholds.early_exit_threshold))
    if matched_mask & state.pending_mask:
        free_mask = ballot(state.adjacent_queries & to_int32(state.pending_mask) == 0)
        if free_mask:
            state.adjacent_tiles = replace_lane(state.adjacent_tiles, find_first_lane(free_mask), target_tile)
            state.adjacent_queries = replace_lane(state.adjacent_queries, find_first_lane(free_mask), matched_mask)
        else:
            state.overflow_mask |= matched_mask


def find_queries_of_children(search: Search, tile: int, query_mask: Mask, node: int) -> Lanes:
    """Return `find_near_queries` for each child of a node, with one test for each query instead of each child."""
    query_masks = splat(int32(0))
    while query_mask:
        lane = find_first_lane(query_mask)
        query_mask &= query_mask - 1
        distances = compute_point_child_distances(search, tile, lane, node)
        query_masks = set_bit_where(distances <= REAL(search.reject_threshold), query_masks, lane)
    return query_masks


def charge_tests(state: Any, test_count: int) -> None:
    if state.test_budget:
        state.test_budget = max(state.test_budget - test_count, 1)
        if state.test_budget == 1:
            state.pending_mask = 0


def count_in_node(search: Search, thresholds: CountThresholds, state: Any, node: int) -> Mask:
    """The visitor. The query tile's own points are counted already."""
    tree, tile, is_own_leaf = search.tree, state.query_item, node == get_parent(search.tree, state.query_item)
    query_mask = state.pending_mask if is_own_leaf else state.pending_mask & find_near_queries(search, tile, node)
    charge_tests(state, 4)
    if not query_mask:
        return to_mask(0)
    counts_in_bulk = thresholds.early_exit_threshold >= BULK_COUNT_MIN_NEIGHBORS and not is_own_leaf
    if counts_in_bulk and not query_mask & ~find_covering_queries(search, tile, state.accept_threshold, node):
        weight = thresholds.item_weights[node] if WEIGHTED else tree.point_counts[node]
        state.counts = select(query_mask, state.counts + weight, state.counts)
        state.pending_mask &= ballot(state.counts < to_count(thresholds.early_exit_threshold))
        state.overflow_mask |= query_mask
        return to_mask(0)
    if node >= to_index(tree.leaf_stop):
        return to_mask(ALL_CHILDREN)

    first_tile, tile_mask = read_invariant(tree.first_child, node), to_mask(ALL_CHILDREN)
    if popcount(query_mask) > MAX_UNFILTERED_QUERIES:
        tile_mask = find_near_children(search, tile, node)
    if is_own_leaf:
        tile_mask &= ~make_lane_mask(tile - first_tile)
    query_masks, is_transposed = splat(int32(0)), popcount(query_mask) < popcount(tile_mask)
    if is_transposed:
        query_masks = find_queries_of_children(search, tile, query_mask, node)
        tile_mask &= ballot(query_masks != 0)
    while tile_mask and query_mask & state.pending_mask:
        lane = find_first_lane(tile_mask)
        tile_mask &= tile_mask - 1
        target_tile = to_index(first_tile + lane)
        if is_transposed:
            near_mask = state.pending_mask & to_mask(broadcast_lane(query_masks, lane))
        else:
            near_mask = state.pending_mask & find_queries_near_child(search, tile, node, lane)
        if near_mask:
            count_in_tile(search, thresholds, state, near_mask, target_tile)
        charge_tests(state, 2 + popcount(near_mask))
    return to_mask(0)


traverse_counting = make_bottom_up_traversal(count_in_node)


def start_count(search: Search, thresholds: CountThresholds, tile: int, adjacency: Lanes) -> CountState:
    """Return the state in which the neighbors within the tile are counted."""
    counts = count_within_tile(thresholds, tile, adjacency)
    return CountState(
        query_item=to_index(tile),
        max_distance=REAL(search.reject_threshold),
        pending_mask=get_valid_lane_mask(search.tree, tile)
        & ballot(counts < to_count(thresholds.early_exit_threshold)),
        accept_threshold=get_accept_threshold(search, tile),
        counts=counts,
        adjacent_tiles=splat(int32(NO_TILE)),
        adjacent_queries=splat(int32(0)),
        overflow_mask=to_mask(0),
        test_budget=0,
    )


def count_neighbors(tile: int, search: Search, thresholds: CountThresholds, counts: Int64s) -> None:
    """Stage: write the neighbor counts, or weight sums, of a tile's rows."""
    if is_aborted(search):
        return
    adjacency = find_tile_adjacency(search, tile, get_accept_threshold(search, tile))
    state = make_state(start_count(search, thresholds, tile, adjacency))
    traverse_counting(search, thresholds, state, get_parent(search.tree, tile))
    for lane in get_own_lanes(get_valid_lane_mask(search.tree, tile)):
        counts[search.tree.rows[tile * LANES + lane]] = get_lane_value(state.counts, lane)


def estimate_tile_cost(trial: int, search: Search, thresholds: CountThresholds, budget: int, tests: Int64s) -> None:
    """Stage: write the lane tests, at most `budget`, that counting takes for one of some evenly scattered tiles."""
    tile = to_index((trial + 1) * 2654435761 % search.tree.tile_count)
    adjacency = find_tile_adjacency(search, tile, get_accept_threshold(search, tile))
    state = make_state(start_count(search, thresholds, tile, adjacency))
    state.test_budget = budget + 1
    traverse_counting(search, thresholds, state, get_parent(search.tree, tile))
    tests[trial] = budget + 1 - state.test_budget
