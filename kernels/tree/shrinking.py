"""Searches in which each query has a radius of its own that shrinks: k-nearest lists and the spanning forest.

Lanes only filter, and the defining formula decides. A *lane distance* is a reduced distance as the tree's coordinates
give it, and an *exact distance* is the defining formula's. Besides the traversal's fields, the state of a search has

    radii          for each query, the lane distance from which on it needs no point; 0 if it needs none at all
    start_leaf     where the traversal starts
    recheck_count  for `count_rechecks`, if the search calls it

Comparisons are strict, so where lanes are the defining arithmetic, a search skips any number of tied points.
"""

from collections.abc import Callable
from typing import Any

from numpy import float32, inf, int32

from gpudbscan.kernels.formulas import bound_above, compute_reduced_distance
from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.rows import add_coordinate_gap
from gpudbscan.kernels.runtime.binding import copy_function
from gpudbscan.kernels.runtime.lanes import (
    LANES_ARE_THREADS,
    Lanes,
    Mask,
    ballot,
    broadcast_lane,
    estimate_sqrt,
    fetch_add,
    find_first_lane,
    minimum,
    popcount,
    prevent_hoisting,
    read_invariant,
    reduce_max,
    reduce_min,
    select,
    set_bit_where,
    splat,
    to_index,
    to_mask,
)
from gpudbscan.kernels.runtime.variant import DTYPE_CODE, FORMULA, L2, NORM, PLAIN_NORM, QUERY_DTYPE_CODE, REAL
from gpudbscan.kernels.tree.layout import get_valid_lane_mask
from gpudbscan.kernels.tree.search import (
    Search,
    compute_child_distances,
    compute_point_child_distances,
    compute_query_distances,
    is_aborted,
)
from gpudbscan.kernels.tree.traversal import make_bottom_up_traversal

FLOAT32_UNDERFLOW_ERROR = 1e-36  # above what underflow adds to or takes from a float32 sum over a million axes
RECHECK_REPORT_COUNT = 256  # a tile reports its rechecks in batches of at least this many, so most tiles report none

# Set in each copy of `visit_node`.
find_eligible_queries: Any = None
find_eligible_children: Any = None
search_tile: Any = None


def add_storage_error(search: Search, reduced: float) -> float:
    """From a reduced distance of float64 coordinates, return an upper bound on the lane distance.

    It is also a bound the other way, for a pair whose coordinates are not clamped.
    """
    error = search.storage_error
    if error.gain == 1:
        return reduced
    if NORM == L2:
        reduced += FLOAT32_UNDERFLOW_ERROR
        distance = estimate_sqrt(float32(minimum(reduced, error.max_lane_distance))) * (1 + 2.0**-20)
        return (reduced + (2 * distance + error.distance) * error.distance) * error.gain + FLOAT32_UNDERFLOW_ERROR
    return (reduced + error.distance) * error.gain + FLOAT32_UNDERFLOW_ERROR


def compute_lane_radius(search: Search, limit: float) -> Any:
    """Return a finite radius above the lane distance of every pair whose exact distance is below `limit`."""
    radius = add_storage_error(search, bound_above(search.filter_error, limit)) if limit > 0 else 0.0
    return REAL(minimum(radius, search.storage_error.max_lane_distance))


def compute_exact_distance(search: Search, query_row: int, target_row: int) -> float:
    """`compute_reduced_distance`. On a GPU, unrolling its loop and hoisting its addresses would take 30 registers."""
    norm, queries, targets = search.norm, search.query_rows, search.rows
    if FORMULA != PLAIN_NORM or not LANES_ARE_THREADS:
        return compute_reduced_distance(norm, queries, QUERY_DTYPE_CODE, query_row, targets, DTYPE_CODE, target_row)
    reduced, axis = 0.0, to_index(0)
    while axis < queries.dim:
        a_row, b_row = prevent_hoisting(query_row), prevent_hoisting(target_row)
        reduced = add_coordinate_gap(norm, reduced, axis, queries, QUERY_DTYPE_CODE, a_row, targets, DTYPE_CODE, b_row)
        axis = prevent_hoisting(axis + 1)
    return reduced


def get_query_tile(state: Any) -> int:
    """Return the query tile, so that on a GPU no address derived from it holds registers throughout the search."""
    return prevent_hoisting(state.query_item)


def set_radii(search: Search, state: Any, radii: Lanes) -> None:
    """Replace the radii of the pending queries, and update the traversal's fields."""
    state.radii = select(state.pending_mask, radii, REAL(0))
    state.pending_mask = ballot(state.radii > REAL(0))
    state.max_distance = minimum(reduce_max(state.radii), REAL(search.reject_threshold))


def count_rechecks(search: Search, state: Any, recheck_count: int) -> None:
    """Count exact distances that lowered no limit, and end the search once all tiles' exceed `recheck_budget`."""
    state.recheck_count += recheck_count
    if state.recheck_count >= RECHECK_REPORT_COUNT:
        if is_aborted(search):
            state.pending_mask = to_mask(0)
        else:
            fetch_add(search.recheck_count, 0, state.recheck_count)
        state.recheck_count = 0


def get_pending_queries(search: Search, context: Any, state: Any, item: int) -> Mask:
    return state.pending_mask


def get_all_children(search: Search, context: Any, state: Any, node: int) -> Mask:
    return get_valid_lane_mask(search.tree, node)


def find_queries_in_radius(search: Search, state: Any, item: int) -> Mask:
    distances = compute_query_distances(search, get_query_tile(state), item)
    return ballot(distances < minimum(state.radii, state.max_distance))


def find_queries_near_children(search: Search, state: Any, query_mask: Mask, node: int) -> Lanes:
    """Return, for each child of `node`, the int32 mask of those queries of `query_mask` whose radii reach it."""
    query_masks = splat(int32(0))
    while query_mask:
        lane = find_first_lane(query_mask)
        query_mask &= query_mask - 1
        distances = compute_point_child_distances(search, get_query_tile(state), lane, node)
        query_masks = set_bit_where(distances < broadcast_lane(state.radii, lane), query_masks, lane)
    return query_masks


def visit_node(search: Search, context: Any, state: Any, node: int) -> Mask:
    """The visitor. At a leaf it makes one box test for each query or for each tile, whichever are fewer.

    The first leaf shrinks the radii most, so there it always tests tiles, the nearest first.
    """
    child_mask = find_eligible_children(search, context, state, node)
    query_mask = find_eligible_queries(search, context, state, node) if child_mask else to_mask(0)
    if query_mask:
        query_mask &= find_queries_in_radius(search, state, node)
    if not query_mask:
        return to_mask(0)
    if node >= to_index(search.tree.leaf_stop):
        return child_mask
    distances, query_masks = compute_child_distances(search, get_query_tile(state), node), splat(int32(0))
    child_mask &= ballot(distances < state.max_distance)
    tests_queries = node != state.start_leaf and popcount(query_mask) <= popcount(child_mask)
    if tests_queries:
        query_masks = find_queries_near_children(search, state, query_mask, node)
        child_mask &= ballot(query_masks != 0)
    while child_mask and state.pending_mask:
        lane = find_first_lane(child_mask)
        if node == state.start_leaf:
            child_mask &= ballot(distances < state.max_distance)
            if not child_mask:
                break
            min_distance = reduce_min(select(child_mask, distances, REAL(inf)))
            lane = find_first_lane(child_mask & ballot(distances == min_distance))
        child_mask ^= make_lane_mask(lane)
        target_tile = to_index(read_invariant(search.tree.first_child, prevent_hoisting(node)) + lane)
        query_mask = find_eligible_queries(search, context, state, target_tile)
        if tests_queries:
            query_mask &= to_mask(broadcast_lane(query_masks, lane))
        elif query_mask:
            query_mask &= find_queries_in_radius(search, state, target_tile)
        if query_mask:
            search_tile(search, context, state, query_mask, target_tile)
    return to_mask(0)


def make_shrinking_traversal(
    search_tile: Callable[..., None],
    find_eligible_queries: Callable[..., Mask] = get_pending_queries,
    find_eligible_children: Callable[..., Mask] = get_all_children,
) -> Callable[..., None]:
    """Return `traverse_bottom_up` for three functions whose first arguments are `search, context, state`.

    `search_tile(..., query_mask, target_tile)` handles a tile's points. Distances aside, `find_eligible_queries(...,
    item)` returns the queries that may need a point under an item, and `find_eligible_children(..., node)` the children
    that any query may need.
    """
    callees = {
        "search_tile": search_tile,
        "find_eligible_queries": find_eligible_queries,
        "find_eligible_children": find_eligible_children,
    }
    return make_bottom_up_traversal(copy_function(visit_node, f"visit_to_{search_tile.__name__}", callees))
