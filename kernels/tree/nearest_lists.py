"""Find each query's k nearest points, for a small k, with sorted lists of lane distances: one list in each lane.

A *candidate* is a point that is within the radius of any query of the tile. It enters all 32 lists at once, by
k + 1 minima and maxima of lanes. A *key* is its lane distance with its number as the low byte, which leads to its slot.

Every point that is not among a list's first k has a lane distance of at least the query's final radius. If that radius
covers the exact distances of those k, they are the result. Otherwise, as at a tie, the query is *unresolved*, and
`nearest_heaps` repeats it.
"""

from typing import Any, NamedTuple

from numpy import inf, int32

from gpudbscan.kernels.formulas import bound_above
from gpudbscan.kernels.masks import make_lane_mask, make_prefix_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    LANES_ARE_THREADS,
    Lanes,
    Mask,
    ballot,
    broadcast_lane,
    find_first_lane,
    get_lane_value,
    get_low_byte,
    get_own_lanes,
    load,
    make_state,
    maximum,
    minimum,
    multiply,
    popcount,
    prefetch,
    prevent_hoisting,
    read_invariant,
    reduce_partial_masks,
    replace_low_byte,
    splat,
    store,
    to_index,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Int32s, Reals, Record
from gpudbscan.kernels.runtime.variant import REAL
from gpudbscan.kernels.tree.layout import get_lane_in_parent, get_parent, get_valid_lane_mask
from gpudbscan.kernels.tree.nearest_heaps import NearestQuery, find_query_lanes, get_chunk_bounds, get_kth_index
from gpudbscan.kernels.tree.search import Search, compute_pair_distances, compute_target_distances, find_close_tile
from gpudbscan.kernels.tree.shrinking import (
    add_storage_error,
    compute_exact_distance,
    compute_lane_radius,
    get_query_tile,
    make_shrinking_traversal,
    set_radii,
)

MAX_LIST_K = 64  # an insertion is linear in k, so beyond this the heaps are faster
MAX_CANDIDATE_COUNT = 256  # the numbers that a byte holds
RADIUS_FACTOR = 1 + 2.0**-6  # of the k-th lane distance. Any factor is correct; one below the lanes' error is slow


class SortedLists(Record):
    k: int
    keys: Reals  # items x (k + 1) x 32, ascending
    slots: Int32s  # items x (MAX_CANDIDATE_COUNT + k + 1) x 32: for each number, and room to renumber


class ListState(NamedTuple):
    query_item: int
    max_distance: float
    pending_mask: Mask
    radii: Lanes
    start_leaf: int
    first_key: int  # the item's offsets in `SortedLists`
    first_slot: int
    empty_key: float  # the search's limit. Only a lower key has a slot
    candidate_count: int  # the numbers in use
    seed_mask: Mask  # the tiles of `start_leaf` that are inserted before the traversal


def get_key_index(state: Any, rank: int) -> int:
    return to_index(state.first_key + rank * LANES)


def get_slot_index(state: Any, number: int) -> int:
    return to_index(state.first_slot + number * LANES)


def insert_candidate(search: Search, lists: SortedLists, state: Any, target_tile: int, lane: int) -> None:
    """The maximum is taken last, because LLVM turns the stored minimum of a loaded value into a slow masked store."""
    distances = compute_target_distances(search, get_query_tile(state), target_tile, lane)
    keys, previous_keys = replace_low_byte(minimum(distances, state.empty_key), state.candidate_count), splat(REAL(0))
    index = get_key_index(state, 0)
    last_index = get_key_index(state, min(state.candidate_count, lists.k))  # the later keys are empty
    while index <= last_index:
        listed_keys = load(lists.keys, index)
        store(lists.keys, index, maximum(minimum(keys, listed_keys), previous_keys))
        index = prevent_hoisting(index + LANES)
        previous_keys = listed_keys
    store(lists.slots, get_slot_index(state, state.candidate_count), splat(int32(target_tile * LANES + lane)))
    state.candidate_count += 1


def renumber_keys(lists: SortedLists, state: Any) -> None:
    """Number each key by its rank, which frees the other numbers."""
    for rank in range(lists.k + 1):
        for lane in get_own_lanes(make_prefix_mask(LANES)):
            number = get_low_byte(lists.keys[get_key_index(state, rank) + lane])
            slot = lists.slots[get_slot_index(state, number) + lane]
            lists.slots[get_slot_index(state, MAX_CANDIDATE_COUNT + rank) + lane] = slot
    for rank in range(lists.k + 1):
        keys = load(lists.keys, get_key_index(state, rank))
        slots = load(lists.slots, get_slot_index(state, MAX_CANDIDATE_COUNT + rank))
        store(lists.keys, get_key_index(state, rank), replace_low_byte(keys, rank))
        store(lists.slots, get_slot_index(state, rank), slots)
    state.candidate_count = lists.k + 1


def shrink_radii(search: Search, lists: SortedLists, state: Any) -> None:
    kth_distances = replace_low_byte(load(lists.keys, get_key_index(state, lists.k - 1)), 0)
    next_distances = replace_low_byte(load(lists.keys, get_key_index(state, lists.k)), 0)
    set_radii(search, state, minimum(multiply(kth_distances, REAL(RADIUS_FACTOR)), next_distances))


def insert_tile(search: Search, lists: SortedLists, state: Any, query_mask: Mask, target_tile: int) -> None:
    """Insert the points of `target_tile` that are within the radius of any query of `query_mask`."""
    min_excesses = splat(REAL(0))  # of a distance over a radius
    while query_mask:
        lane = find_first_lane(query_mask)
        query_mask &= query_mask - 1
        distances = compute_pair_distances(search, get_query_tile(state), lane, target_tile)
        min_excesses = minimum(distances - broadcast_lane(state.radii, lane), min_excesses)
    candidate_mask = get_valid_lane_mask(search.tree, target_tile) & ballot(min_excesses < REAL(0))
    if not candidate_mask:
        return
    if state.candidate_count + popcount(candidate_mask) > MAX_CANDIDATE_COUNT:
        renumber_keys(lists, state)
    while candidate_mask:
        insert_candidate(search, lists, state, target_tile, find_first_lane(candidate_mask))
        candidate_mask &= candidate_mask - 1
    shrink_radii(search, lists, state)


def get_unseeded_children(search: Search, lists: SortedLists, state: Any, node: int) -> Mask:
    return get_valid_lane_mask(search.tree, node) & ~(state.seed_mask if node == state.start_leaf else to_mask(0))


traverse_inserting = make_shrinking_traversal(insert_tile, find_eligible_children=get_unseeded_children)


def seed_lists(search: Search, lists: SortedLists, state: Any, close_tile: int) -> None:
    """Insert each point of `close_tile`, and those of the adjacent tiles of its leaf until the lists are full."""
    for rank in range(lists.k + 1):
        store(lists.keys, get_key_index(state, rank), splat(state.empty_key))
    tree, close_lane, step = search.tree, get_lane_in_parent(search.tree, close_tile), 0
    while state.candidate_count <= lists.k and step < 2 * LANES:
        offset = (step + 1) // 2 * (1 if step & 1 else -1)  # alternate outwards
        step += 1
        if 0 <= close_lane + offset < read_invariant(tree.child_counts, state.start_leaf):
            state.seed_mask |= make_lane_mask(close_lane + offset)
            for lane in range(read_invariant(tree.child_counts, close_tile + offset)):
                insert_candidate(search, lists, state, close_tile + offset, lane)
    shrink_radii(search, lists, state)


def get_listed_row(search: Search, lists: SortedLists, state: Any, lane: int, key: Any) -> int:
    return search.tree.rows[lists.slots[get_slot_index(state, get_low_byte(key)) + lane]]


def prefetch_queries(search: Search, query: NearestQuery, tile: int, query_mask: Mask) -> None:
    """Prefetch the rows and the results of a tile's queries, which are scattered in memory."""
    for lane in get_own_lanes(query_mask):
        row, rows = search.queries.rows[tile * LANES + lane], search.query_rows
        prefetch(rows.data, row * rows.width * rows.itemsize)
        prefetch(query.reduced, get_kth_index(query, row))
        if query.keeps_lists:
            prefetch(query.reduced, row * query.k)
            prefetch(query.rows, row * query.k)


def prefetch_kth_points(search: Search, lists: SortedLists, state: Any, query_mask: Mask) -> None:
    for lane in get_own_lanes(query_mask):
        key, rows = lists.keys[get_key_index(state, lists.k - 1) + lane], search.rows
        if not LANES_ARE_THREADS and key < state.empty_key:
            prefetch(rows.data, get_listed_row(search, lists, state, lane, key) * rows.width * rows.itemsize)


def write_list(search: Search, query: NearestQuery, lists: SortedLists, state: Any, lane: int) -> float:
    """In a per-lane loop: measure a full list from its end, sort it into the result, and return its k-th distance.

    Without `keeps_lists`, it stops where the rest of the list is certainly no farther.
    """
    row, kth_distance = search.queries.rows[get_query_tile(state) * LANES + lane], 0.0
    for measured_count in range(lists.k):
        rank = lists.k - 1 - measured_count
        key = lists.keys[get_key_index(state, rank) + lane]
        if not query.keeps_lists and measured_count and not search.queries.near_clamp[get_query_tile(state)]:
            upper_bound = bound_above(search.filter_error, add_storage_error(search, replace_low_byte(key, 255)))
            if upper_bound <= minimum(kth_distance, search.storage_error.max_unclamped_distance):
                break
        target_row = get_listed_row(search, lists, state, lane, key)
        distance = compute_exact_distance(search, row, target_row)
        kth_distance = maximum(kth_distance, distance)
        if query.keeps_lists:
            index = row * lists.k + rank
            while index + 1 < (row + 1) * lists.k and query.reduced[index + 1] < distance:
                query.reduced[index], query.rows[index] = query.reduced[index + 1], query.rows[index + 1]
                index += 1
            query.reduced[index], query.rows[index] = distance, target_row
    return kth_distance


def find_nearest_with_lists(
    item: int, search: Search, query: NearestQuery, lists: SortedLists, start: int, stop: int, chunk_size: int
) -> None:
    """Stage: write the results and `unresolved_masks` of one chunk of the query tiles from `start` to `stop`."""
    empty_key = replace_low_byte(compute_lane_radius(search, search.reduced_eps), 0)
    first_tile, tile_stop = get_chunk_bounds(item, start, stop, chunk_size)
    for tile in range(first_tile, tile_stop):
        query_mask, unresolved_mask = find_query_lanes(search, query, tile), to_mask(0)
        if not query_mask:
            query.unresolved_masks[tile] = query_mask
            continue
        close_tile = to_index(tile) if query.is_self_query else find_close_tile(search, tile)
        state = make_state(
            ListState(
                query_item=to_index(tile),
                max_distance=REAL(0),
                pending_mask=query_mask,
                radii=splat(REAL(0)),
                start_leaf=get_parent(search.tree, close_tile),
                first_key=prevent_hoisting(item * (lists.k + 1) * LANES),
                first_slot=prevent_hoisting(item * (MAX_CANDIDATE_COUNT + lists.k + 1) * LANES),
                empty_key=empty_key,
                candidate_count=to_index(0),
                seed_mask=to_mask(0),
            )
        )
        prefetch_queries(search, query, tile, query_mask)
        seed_lists(search, lists, state, close_tile)
        traverse_inserting(search, lists, state, state.start_leaf)
        prefetch_kth_points(search, lists, state, query_mask)
        for lane in get_own_lanes(query_mask):
            is_full = lists.keys[get_key_index(state, lists.k - 1) + lane] < empty_key
            kth_distance = write_list(search, query, lists, state, lane) if is_full else inf
            query.reduced[get_kth_index(query, search.queries.rows[tile * LANES + lane])] = kth_distance
            radius = get_lane_value(state.radii, lane)
            if kth_distance >= search.reduced_eps or compute_lane_radius(search, kth_distance) > radius:
                unresolved_mask |= make_lane_mask(lane)
        query.unresolved_masks[tile] = reduce_partial_masks(unresolved_mask)
