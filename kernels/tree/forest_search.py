"""One round of Borůvka's algorithm: each tile searches for the lightest edges that leave its points' components.

A query's *limit* is the weight of the lightest such edge of its component that the tile knows of. When the search ends,
the query has no lighter edge, so its limit is its lower bound in every later round.
"""

from typing import Any, NamedTuple

from numpy import inf

from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    ballot,
    broadcast_lane,
    find_first_lane,
    get_own_lanes,
    load,
    load_invariant,
    make_state,
    make_uniform,
    maximum,
    prevent_hoisting,
    read_invariant,
    reduce_min,
    select,
    splat,
    store,
    store_scalar,
    to_index,
    to_mask,
)
from gpudbscan.kernels.runtime.variant import REAL
from gpudbscan.kernels.tree.forest import MIXED, Forest, find_only_component, propose_edge
from gpudbscan.kernels.tree.layout import get_parent, get_valid_lane_mask
from gpudbscan.kernels.tree.search import Search, compute_pair_distances, is_aborted
from gpudbscan.kernels.tree.shrinking import (
    compute_exact_distance,
    compute_lane_radius,
    count_rechecks,
    get_query_tile,
    make_shrinking_traversal,
    set_radii,
)


class EdgeState(NamedTuple):
    query_item: int
    max_distance: float
    pending_mask: Mask  # the queries whose lower bound is below their limit
    radii: Lanes  # they also exceed the lane floor of each point that a lighter edge leads to
    start_leaf: int
    recheck_count: int
    limits: Lanes  # float64
    component: int  # of all the pending queries, or MIXED
    found_mask: Mask  # the queries that have an edge whose weight is their limit


def load_components(forest: Forest, tile: int) -> Lanes:
    return load_invariant(forest.components, tile * LANES)


def find_foreign_children(search: Search, forest: Forest, state: Any, node: int) -> Mask:
    """Return the children that may have an active point outside the queries' component."""
    first_child = read_invariant(search.tree.first_child, node)
    child_mask = get_valid_lane_mask(search.tree, node)
    if state.component != MIXED:
        child_mask &= ballot(load_invariant(forest.item_components, first_child) != state.component)
    return child_mask


def find_improvable_queries(search: Search, forest: Forest, state: Any, item: int) -> Mask:
    """Return the queries for which an item may have a point of another component, with a floor below their limit."""
    is_foreign = load_components(forest, get_query_tile(state)) != read_invariant(forest.item_components, item)
    is_light = state.radii > read_invariant(forest.item_floors, item)
    return state.pending_mask & ballot(is_foreign) & ballot(is_light)


def record_edge(search: Search, forest: Forest, state: Any, lane: int, target: int, weight: float) -> None:
    """Make an edge the candidate of a query, and its weight the limit of the tile's queries in that component."""
    start, components = get_query_tile(state) * LANES, load_components(forest, get_query_tile(state))
    member_mask = ballot(components == read_invariant(forest.components, start + lane))
    store_scalar(forest.targets, start + lane, target)
    state.found_mask = state.found_mask & ~member_mask | make_lane_mask(lane)
    state.limits = select(member_mask, splat(weight), state.limits)
    state.pending_mask &= ballot(load(forest.lower_bounds, start) < state.limits)
    set_radii(search, state, select(member_mask, splat(compute_lane_radius(search, weight)), state.radii))


def measure_edge(search: Search, forest: Forest, state: Any, lane: int, target: int) -> None:
    """Record the edge from a query to the slot `target`, if its exact weight is below the query's limit."""
    slot, limit = get_query_tile(state) * LANES + lane, broadcast_lane(state.limits, lane)
    floor = maximum(read_invariant(forest.floors, slot), read_invariant(forest.floors, target))
    if floor >= limit:
        return
    distance = compute_exact_distance(search, search.tree.rows[slot], search.tree.rows[target])
    if distance < limit and distance < search.reduced_eps:
        record_edge(search, forest, state, lane, target, maximum(distance, floor))
    else:
        count_rechecks(search, state, 1)


def find_edges_to_tile(search: Search, forest: Forest, state: Any, query_mask: Mask, target_tile: int) -> None:
    """Measure each query's edges to other components in `target_tile`, in the order of their weights in lanes."""
    while query_mask:
        lane, tile, target_tile = find_first_lane(query_mask), get_query_tile(state), prevent_hoisting(target_tile)
        query_mask &= query_mask - 1
        distances = compute_pair_distances(search, tile, lane, target_tile)
        weights = maximum(distances, load_invariant(forest.lane_floors, target_tile * LANES))
        is_foreign = load_components(forest, target_tile) != read_invariant(forest.components, tile * LANES + lane)
        target_mask = ballot(weights < broadcast_lane(state.radii, lane)) & ballot(is_foreign)
        if target_mask:
            target_mask &= ballot(distances < state.max_distance)  # other groups are beyond it, at any limit
        while target_mask:
            min_weight = reduce_min(select(target_mask, weights, REAL(inf)))
            target_lane = find_first_lane(target_mask & ballot(weights == min_weight))
            measure_edge(search, forest, state, prevent_hoisting(lane), to_index(target_tile * LANES + target_lane))
            target_mask &= ~make_lane_mask(target_lane) & ballot(weights < broadcast_lane(state.radii, lane))
            query_mask &= state.pending_mask


traverse_edges = make_shrinking_traversal(find_edges_to_tile, find_improvable_queries, find_foreign_children)


def find_lightest_edges(tile: int, search: Search, forest: Forest) -> None:
    """Stage: search from the points of a tile whose lower bound is below the best weight of their component."""
    lower_bounds, components = load(forest.lower_bounds, tile * LANES), load_components(forest, tile)
    limits, radii, query_mask = splat(0.0), splat(REAL(0)), to_mask(0)
    remaining_mask = ballot(lower_bounds < inf)
    while remaining_mask:
        component = broadcast_lane(components, find_first_lane(remaining_mask))
        member_mask = remaining_mask & ballot(components == component)
        remaining_mask ^= member_mask
        limit = make_uniform(forest.best_weights[component])  # a stale value is higher, and as correct
        member_mask &= ballot(lower_bounds < limit)
        if member_mask:
            query_mask |= member_mask
            limits = select(member_mask, splat(limit), limits)
            radii = select(member_mask, splat(compute_lane_radius(search, limit)), radii)
    if not query_mask or is_aborted(search):
        return
    state = make_state(
        EdgeState(
            query_item=to_index(tile),
            max_distance=REAL(0),
            pending_mask=query_mask,
            radii=radii,
            start_leaf=get_parent(search.tree, tile),
            recheck_count=to_index(0),
            limits=limits,
            component=find_only_component(components, query_mask),
            found_mask=to_mask(0),
        )
    )
    set_radii(search, state, radii)
    traverse_edges(search, forest, state, state.start_leaf)
    tile = get_query_tile(state)
    lower_bounds = load(forest.lower_bounds, tile * LANES)
    store(forest.lower_bounds, tile * LANES, select(query_mask, maximum(lower_bounds, state.limits), lower_bounds))
    for lane in get_own_lanes(state.found_mask):
        propose_edge(forest, tile * LANES + lane)
    store_scalar(forest.candidate_masks, tile, to_mask(forest.candidate_masks[tile]) | state.found_mask)
