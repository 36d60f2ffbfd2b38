"""The state of Borůvka's minimum spanning forest, and the stages that merge components. `forest_search` finds edges.

An edge's *weight* is the largest of its exact distance and its two ends' *floors*. In each round every component takes
one of its lightest edges to another. Weights never rise along a path of such edges, so those of a cycle are equal. The
union-find drops one edge of each cycle, and the rest extend a minimum spanning forest however ties were resolved.

A component is named by its root's slot. Weights are not negative, so their bits compare as int64 as they do as floats.
"""

from typing import Any

from numpy import inf, int32

from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    ballot,
    broadcast_lane,
    distribute_range,
    fetch_add,
    find_first_lane,
    get_own_lanes,
    int64,
    lane_atomic_min,
    lane_compare_and_swap,
    load,
    make_uniform,
    minimum,
    popcount,
    prefetch,
    reduce_min,
    reduce_partial_masks,
    select,
    splat,
    store,
    sync_lanes,
    to_mask,
    view,
)
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Int64s, Masks, Reals, Record, Untyped
from gpudbscan.kernels.runtime.variant import REAL
from gpudbscan.kernels.tree.layout import NO_NODE, PREFETCH_SLOTS, Tree, finish_node, get_valid_lane_mask
from gpudbscan.kernels.union_find import find_root, union

MIXED = -1  # an item whose active points are in several components
INFINITY_BITS = 0x7FF << 52
MAX_LANE_FLOOR = 1e38  # fits a float32. Lowering a floor in the filter only passes more edges


class Forest(Record):
    """A point is *active* if the search for edges needs it: its floor is finite, and it repeats no other point."""

    floors: Float64s  # of each slot
    lane_floors: Reals  # of each slot: rounded, and infinite if it is not active
    lower_bounds: Float64s  # of each slot: no edge from it to another component is lighter
    targets: Int32s  # of each slot in `candidate_masks`: the end of such an edge whose weight is its lower bound
    candidate_masks: Masks  # for each tile
    components: Int32s  # of each active slot at the start of the round
    parents: Int32s  # the union-find over slots
    best_weights: Float64s  # for each component: of its lightest candidate; infinite between rounds
    item_components: Int32s  # the one component of the active points under each item, or MIXED
    item_floors: Reals  # the least of `lane_floors` under each item
    edge_count: Int64s  # one word
    edge_left: Int32s  # rows
    edge_right: Int32s
    edge_weights: Float64s


class ListedNeighbors(Record):
    k: int
    rows: Int32s  # rows x k, as in `NearestLists`
    reduced: Float64s  # rows x k: the last is the floor
    slots: Int32s  # of each row


class RowIdentity(Record):
    """Everything that a row's distances depend on."""

    data: Untyped
    row_bytes: int
    has_groups: int
    groups: Int32s


def are_rows_identical(identity: RowIdentity, a: int, b: int) -> bool:
    if identity.has_groups and identity.groups[a] != identity.groups[b]:
        return False
    size, index = identity.row_bytes, 0
    while index < size and identity.data[a * size + index] == identity.data[b * size + index]:
        index += 1
    return index == size


def get_previous_slot(tree: Tree, slot: int) -> int:
    """Return the slot of the point before another in key order. The first point has none."""
    return slot - 1 if slot & LANES - 1 else slot - LANES + tree.child_counts[(slot >> 5) - 1] - 1


def get_listed_floor(listed: ListedNeighbors, row: int) -> float:
    return listed.reduced[(row + 1) * listed.k - 1]


def gather_floors(tile: int, tree: Tree, forest: Forest, listed: ListedNeighbors, identity: RowIdentity) -> None:
    """Stage: write the floors of a tile's slots, and the slots of its rows.

    A point that repeats the one before it is not active: that one has an edge as light as each of its own.
    """
    store(forest.floors, tile * LANES, splat(inf))
    store(forest.lane_floors, tile * LANES, splat(REAL(inf)))
    for slot in distribute_range(tile * LANES, tile * LANES + tree.child_counts[tile]):
        later_row = tree.rows[min(slot + PREFETCH_SLOTS, tree.tile_count * LANES - 1)]
        prefetch(listed.reduced, (later_row + 1) * listed.k - 1)
        row, previous_row = tree.rows[slot], tree.rows[get_previous_slot(tree, slot) if slot else slot]
        floor = get_listed_floor(listed, row)
        may_repeat = slot > 0 and floor == get_listed_floor(listed, previous_row)
        listed.slots[row] = slot
        forest.floors[slot] = floor
        if floor < inf and not (may_repeat and are_rows_identical(identity, row, previous_row)):
            forest.lane_floors[slot] = minimum(floor, MAX_LANE_FLOOR)


def append_edges(tree: Tree, forest: Forest, tile: int, edge_mask: Mask, weights: Float64s) -> None:
    """Append the edges from the lanes `edge_mask` of a tile to their `targets`."""
    if edge_mask:
        first_edge = fetch_add(forest.edge_count, 0, popcount(edge_mask))
        for lane in get_own_lanes(edge_mask):
            slot, edge = tile * LANES + lane, first_edge + popcount(edge_mask & make_lane_mask(lane) - 1)
            forest.edge_left[edge] = tree.rows[slot]
            forest.edge_right[edge] = tree.rows[forest.targets[slot]]
            forest.edge_weights[edge] = weights[slot]


def find_lower_neighbor(forest: Forest, listed: ListedNeighbors, slot: int, row: int) -> int:
    """Return an active listed neighbor that precedes `slot` by floor and then by slot, or else `slot`."""
    for index in range(row * listed.k, (row + 1) * listed.k):
        neighbor = int64(listed.slots[listed.rows[index]])
        floor = forest.floors[neighbor]
        is_lower = floor < forest.floors[slot] or (floor == forest.floors[slot] and neighbor < slot)
        if is_lower and forest.lane_floors[neighbor] < REAL(inf):
            return neighbor
    return slot


def link_listed_neighbors(tile: int, tree: Tree, forest: Forest, listed: ListedNeighbors) -> None:
    """Stage, the first round: link each point to a listed neighbor with a lower floor, or to the point it repeats.

    That edge's weight is the point's own floor, so none of its edges is lighter; and the order excludes cycles.
    """
    edge_mask = to_mask(0)
    for slot in distribute_range(tile * LANES, (tile + 1) * LANES):
        later_row = tree.rows[min(slot + PREFETCH_SLOTS, tree.tile_count * LANES - 1)]
        prefetch(listed.rows, later_row * listed.k)
        prefetch(listed.slots, later_row)
        is_active, parent = forest.lane_floors[slot] < REAL(inf), slot
        if is_active:
            parent = find_lower_neighbor(forest, listed, slot, tree.rows[slot])
        elif forest.floors[slot] < inf:
            parent = get_previous_slot(tree, slot)
        forest.parents[slot] = parent
        forest.targets[slot] = parent
        forest.components[slot] = slot
        forest.lower_bounds[slot] = forest.floors[slot] if is_active else inf
        forest.best_weights[slot] = inf
        if parent != slot:
            edge_mask |= make_lane_mask(slot & LANES - 1)
    append_edges(tree, forest, tile, reduce_partial_masks(edge_mask), forest.floors)
    forest.candidate_masks[tile] = to_mask(0)
    forest.item_components[tile] = MIXED
    forest.item_floors[tile] = reduce_min(load(forest.lane_floors, tile * LANES))


def find_only_component(components: Lanes, active_mask: Mask) -> Any:
    """Return the component of all the lanes `active_mask`, or MIXED. An empty mask may give either."""
    component = broadcast_lane(components, find_first_lane(active_mask | make_lane_mask(LANES - 1)))
    return int32(MIXED) if active_mask & ballot(components != component) else component


def propose_edge(forest: Forest, slot: int) -> None:
    """In a per-lane loop: lower the best weight of a candidate's component to the candidate's."""
    component = forest.components[slot]
    if forest.lower_bounds[slot] < forest.best_weights[component]:
        lane_atomic_min(view(forest.best_weights, int64), component, view(forest.lower_bounds, int64)[slot])


def update_tile(forest: Forest, tile: int) -> None:
    """Look up the components of a tile's points, and propose again the candidates that still leave theirs."""
    active_mask = ballot(load(forest.lane_floors, tile * LANES) < REAL(inf))
    component = forest.item_components[tile]
    if component == MIXED:
        for lane in get_own_lanes(active_mask):
            slot = tile * LANES + lane
            forest.components[slot] = find_root(forest.parents, forest.components[slot])
        component = find_only_component(load(forest.components, tile * LANES), active_mask)
    else:
        component = make_uniform(int32(find_root(forest.parents, component)))
        store(forest.components, tile * LANES, splat(component))
    kept_mask = to_mask(0)
    for lane in get_own_lanes(to_mask(forest.candidate_masks[tile])):
        slot = tile * LANES + lane
        if find_root(forest.parents, forest.targets[slot]) != forest.components[slot]:
            kept_mask |= make_lane_mask(lane)
            propose_edge(forest, slot)
    kept_mask = reduce_partial_masks(kept_mask)
    sync_lanes()
    forest.candidate_masks[tile] = kept_mask
    forest.item_components[tile] = component


def update_components(leaf: int, tree: Tree, forest: Forest, arrivals: Int64s) -> None:
    """Stage, before each search: update the tiles of a leaf, and the components and floors of the nodes above."""
    for tile in range(tree.first_child[leaf], tree.first_child[leaf] + tree.child_counts[leaf]):
        update_tile(forest, tile)
    sync_lanes()
    node = leaf
    while node != NO_NODE:
        floors = select(get_valid_lane_mask(tree, node), load(forest.item_floors, tree.first_child[node]), REAL(inf))
        components = load(forest.item_components, tree.first_child[node])
        forest.item_floors[node] = reduce_min(floors)
        forest.item_components[node] = find_only_component(components, ballot(floors < REAL(inf)))
        node = finish_node(tree, arrivals, node)


def merge_components(tile: int, tree: Tree, forest: Forest) -> None:
    """Stage, after each search: one lightest candidate of each component resets its best weight, and merges it."""
    edge_mask, best_weights = to_mask(0), view(forest.best_weights, int64)
    for lane in get_own_lanes(to_mask(forest.candidate_masks[tile])):
        slot = tile * LANES + lane
        component, weight = forest.components[slot], view(forest.lower_bounds, int64)[slot]
        if (
            best_weights[component] == weight
            and lane_compare_and_swap(best_weights, component, weight, INFINITY_BITS)
            and union(forest.parents, tree.rows, component, forest.components[forest.targets[slot]])
        ):
            edge_mask |= make_lane_mask(lane)
    append_edges(tree, forest, tile, reduce_partial_masks(edge_mask), forest.lower_bounds)
