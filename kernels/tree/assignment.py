"""Give query points the lowest label within eps, or the lowest among their nearest targets. Float64 lanes only."""

from typing import Any, NamedTuple

from numpy import inf, int32

from gpudbscan.kernels.formulas import bound_above, bound_below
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
    read_invariant,
    reduce_max,
    reduce_min,
    replace_lane,
    select,
    splat,
    sync_lanes,
    to_index,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Int32s, Int64s, Record
from gpudbscan.kernels.runtime.variant import FORMULA, PLAIN_NORM
from gpudbscan.kernels.tree.labeling import UNSET
from gpudbscan.kernels.tree.layout import NO_NODE, Tree, finish_node, get_valid_lane_mask
from gpudbscan.kernels.tree.search import (
    Search,
    compute_child_distances,
    compute_pair_distances,
    compute_query_distances,
    find_close_tile,
    refine_distances,
)
from gpudbscan.kernels.tree.traversal import ALL_CHILDREN, make_top_down_traversal


class TargetLabels(Record):
    slot_labels: Int32s  # UNSET for a point that is not a target
    min_labels: Int32s  # the lowest label under each item


class AssignState(NamedTuple):
    query_item: int
    max_distance: float  # the largest of `radii`, as a bound on the coordinates' distances
    pending_mask: Mask  # the queries that need a label
    nearest_only: int
    radii: Lanes  # reduced. With `nearest_only` they shrink to the distance of the nearest target so far
    labels: Lanes


def gather_labels(leaf: int, tree: Tree, targets: TargetLabels, row_labels: Int64s, arrivals: Int64s) -> None:
    """Stage: gather the labels of a leaf's slots, and write the lowest under each item."""
    for tile in range(tree.first_child[leaf], tree.first_child[leaf] + tree.child_counts[leaf]):
        for slot in distribute_range(tile * LANES, (tile + 1) * LANES):
            label = row_labels[tree.rows[slot]]
            targets.slot_labels[slot] = label if label >= 0 else UNSET
        targets.min_labels[tile] = reduce_min(load(targets.slot_labels, tile * LANES))
    sync_lanes()
    node = leaf
    while node != NO_NODE:
        labels = select(get_valid_lane_mask(tree, node), load(targets.min_labels, tree.first_child[node]), int32(UNSET))
        targets.min_labels[node] = reduce_min(labels)
        node = finish_node(tree, arrivals, node)


def find_improvable_queries(search: Search, targets: TargetLabels, state: Any, item: int) -> Mask:
    """Return the queries for which an item may hold a lower label within reach, or a nearer target."""
    min_label = read_invariant(targets.min_labels, item)
    if min_label == UNSET:
        return to_mask(0)
    distances = bound_below(search.filter_error, compute_query_distances(search, state.query_item, item))
    query_mask = ballot(distances <= state.radii) & ballot(state.labels > min_label)
    if state.nearest_only:
        query_mask |= ballot(distances < state.radii)
    return state.pending_mask & query_mask


def find_uncertain_targets(search: Search, distances: Lanes, radius: float, nearest_only: int) -> Mask:
    """Return the targets whose coordinates' `distances` could give another label than the defining formula's."""
    error = search.filter_error
    if nearest_only:  # the others are beyond `radius`, or beyond the nearest, by both measures
        return ballot(distances <= bound_above(error, min(radius, bound_above(error, reduce_min(distances)))))
    return ballot(distances <= bound_above(error, radius)) & ballot(distances >= bound_below(error, radius))


def update_query_labels(search: Search, targets: TargetLabels, state: Any, query_mask: Mask, target_tile: int) -> None:
    """Update the radii and labels of the queries `query_mask` with the targets of `target_tile`."""
    target_labels = load_invariant(targets.slot_labels, target_tile * LANES)
    target_mask = ballot(target_labels < UNSET)
    while query_mask:
        lane = find_first_lane(query_mask)
        query_mask &= query_mask - 1
        distances = select(target_mask, compute_pair_distances(search, state.query_item, lane, target_tile), inf)
        radius = broadcast_lane(state.radii, lane)
        if FORMULA != PLAIN_NORM:
            uncertain_mask = find_uncertain_targets(search, distances, radius, state.nearest_only) & target_mask
            distances = refine_distances(search, state.query_item, lane, target_tile, distances, uncertain_mask)
        if not ballot(distances <= radius):
            continue
        label = broadcast_lane(state.labels, lane)
        if state.nearest_only and ballot(distances < radius):
            radius, label = reduce_min(distances), int32(UNSET)
            state.radii = replace_lane(state.radii, lane, radius)
        lowest_label = reduce_min(select(ballot(distances <= radius), target_labels, int32(UNSET)))
        state.labels = replace_lane(state.labels, lane, min(label, lowest_label))
    if state.nearest_only:
        state.max_distance = bound_above(search.filter_error, reduce_max(state.radii))


def assign_from_node(search: Search, targets: TargetLabels, state: Any, node: int) -> Mask:
    """The visitor."""
    if not find_improvable_queries(search, targets, state, node):
        return to_mask(0)
    if node >= to_index(search.tree.leaf_stop):
        return to_mask(ALL_CHILDREN)
    tile_mask = ballot(compute_child_distances(search, state.query_item, node) <= state.max_distance)
    while tile_mask:
        target_tile = to_index(read_invariant(search.tree.first_child, node) + find_first_lane(tile_mask))
        tile_mask &= tile_mask - 1
        query_mask = find_improvable_queries(search, targets, state, target_tile)
        if query_mask:
            update_query_labels(search, targets, state, query_mask, target_tile)
    return to_mask(0)


traverse_assigning = make_top_down_traversal(assign_from_node)


def assign_labels(
    tile: int, search: Search, targets: TargetLabels, nearest_only: int, is_self_query: int, labels: Int64s
) -> None:
    """Stage: give each query the lowest label within eps, or among its nearest targets within eps; else -1.

    In a self-query the queries are the tree's own points, and each target keeps its label.
    """
    valid_mask = get_valid_lane_mask(search.queries, tile)
    initial_labels = load_invariant(targets.slot_labels, tile * LANES) if is_self_query else splat(int32(UNSET))
    pending_mask = valid_mask & ballot(initial_labels == UNSET)
    state = make_state(
        AssignState(
            query_item=to_index(tile),
            max_distance=bound_above(search.filter_error, search.reduced_eps),
            pending_mask=pending_mask,
            nearest_only=nearest_only,
            radii=select(pending_mask, splat(search.reduced_eps), -1.0),
            labels=initial_labels,
        )
    )
    if nearest_only and pending_mask:
        first_tile = to_index(tile) if is_self_query else find_close_tile(search, tile)
        update_query_labels(search, targets, state, pending_mask, first_tile)
    traverse_assigning(search, targets, state, to_index(search.tree.root + 1), to_mask(1))
    final_labels = select(ballot(state.labels < UNSET), state.labels, int32(-1))
    for lane in get_own_lanes(valid_mask):
        labels[search.queries.rows[tile * LANES + lane]] = get_lane_value(final_labels, lane)
