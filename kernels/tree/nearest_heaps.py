"""Find each query's k nearest points with a max-heap of exact distances. It takes any k, and resolves any tie.

Lanes select a tile's candidates for each query. Each query's lane then measures its own, and updates its own heap.
"""

from typing import Any, NamedTuple

from numpy import inf, int32

from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    ballot,
    broadcast_lane,
    find_first_lane,
    get_lane_value,
    get_own_lanes,
    load,
    make_state,
    make_uniform,
    maximum,
    minimum,
    prevent_hoisting,
    reduce_partial_masks,
    reduce_partial_maxima,
    reduce_partial_sums,
    replace_lane,
    splat,
    to_index,
    to_int32,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Masks, Reals, Record
from gpudbscan.kernels.runtime.variant import REAL
from gpudbscan.kernels.tree.layout import get_parent, get_valid_lane_mask
from gpudbscan.kernels.tree.search import Search, compute_pair_distances, find_close_tile, is_aborted
from gpudbscan.kernels.tree.shrinking import (
    compute_exact_distance,
    compute_lane_radius,
    count_rechecks,
    get_query_tile,
    make_shrinking_traversal,
    set_radii,
)

NO_ROW = -1
MIN_SUBNORMAL = 5e-324
GUESS_FACTOR = 1.1  # of the largest k-th distance in the previous tile


class NearestQuery(Record):
    k: int
    stride: int  # only the rows that are multiples of this are queries
    is_self_query: int
    keeps_lists: int
    rows: Int32s  # if `keeps_lists`, query rows x k
    reduced: Float64s  # query rows x k if `keeps_lists`; else each row's k-th distance alone
    has_estimates: int  # if so, only `unresolved_masks` are queries, and their k-th distances so far are upper bounds
    unresolved_masks: Masks  # for each query tile


class Heaps(Record):
    """One heap for each lane of each item. It fills from its end, and until it is full its top is the search limit."""

    k: int
    reduced: Float64s  # items x 32 x k
    rows: Int32s  # items x 32 x k
    free_counts: Int32s  # items x 32
    radii: Reals  # items x 32: the lane radius of each top


class HeapState(NamedTuple):
    query_item: int
    max_distance: float
    pending_mask: Mask
    radii: Lanes
    start_leaf: int
    recheck_count: int
    first_heap: int


def get_kth_index(query: NearestQuery, row: int) -> int:
    """Return the index of a row's k-th distance in `query.reduced`."""
    return (row + 1) * query.k - 1 if query.keeps_lists else row + 0


def get_chunk_bounds(item: int, start: int, stop: int, chunk_size: int) -> tuple[int, int]:
    return to_index(start + item * chunk_size), to_index(min(stop, start + (item + 1) * chunk_size))


def find_query_lanes(search: Search, query: NearestQuery, tile: int) -> Mask:
    valid_mask, strided_mask = get_valid_lane_mask(search.queries, tile), to_mask(0)
    if query.stride == 1:
        return valid_mask
    for lane in get_own_lanes(valid_mask):
        if search.queries.rows[tile * LANES + lane] % query.stride == 0:
            strided_mask |= make_lane_mask(lane)
    return reduce_partial_masks(strided_mask)


def sift_down(heaps: Heaps, heap: int, size: int, position: int, distance: float, row: int) -> None:
    """Put an entry into the subtree at `position`, whose root is vacant, among the first `size` of a heap."""
    while 2 * position + 1 < size:
        start, child = prevent_hoisting(heap) * heaps.k, 2 * position + 1
        child += heaps.reduced[start + min(child + 1, size - 1)] > heaps.reduced[start + child]
        if heaps.reduced[start + child] <= distance:
            break
        heaps.reduced[start + position] = heaps.reduced[start + child]
        heaps.rows[start + position] = heaps.rows[start + child]
        position = to_index(child)
    index = prevent_hoisting(heap) * heaps.k + position
    heaps.reduced[index], heaps.rows[index] = distance, row


def push_entry(heaps: Heaps, heap: int, distance: float, row: int) -> None:
    """Fill the last free position, which over all k is Floyd's linear heap construction; or else replace the top."""
    position = to_index(max(heaps.free_counts[heap] - 1, 0))
    heaps.free_counts[heap] = position
    sift_down(heaps, heap, heaps.k, position, distance, row)


def push_tile(search: Search, heaps: Heaps, state: Any, query_mask: Mask, target_tile: int) -> None:
    valid_mask, candidate_masks = get_valid_lane_mask(search.tree, target_tile), splat(int32(0))
    while query_mask:
        lane = find_first_lane(query_mask)
        query_mask &= query_mask - 1
        distances = compute_pair_distances(search, get_query_tile(state), lane, target_tile)
        is_near = distances < broadcast_lane(state.radii, lane)
        candidate_masks = replace_lane(candidate_masks, lane, to_int32(valid_mask & ballot(is_near)))
    recheck_count = to_index(0)
    for lane in get_own_lanes(ballot(candidate_masks != 0)):
        heap, candidate_mask = prevent_hoisting(state.first_heap + lane), to_mask(get_lane_value(candidate_masks, lane))
        while candidate_mask:
            row = search.tree.rows[prevent_hoisting(target_tile) * LANES + find_first_lane(candidate_mask)]
            candidate_mask &= candidate_mask - 1
            distance = compute_exact_distance(search, search.queries.rows[get_query_tile(state) * LANES + lane], row)
            if distance < heaps.reduced[prevent_hoisting(heap) * heaps.k]:
                push_entry(heaps, heap, distance, row)
            else:
                recheck_count = to_index(recheck_count + 1)
        heaps.radii[heap] = compute_lane_radius(search, heaps.reduced[prevent_hoisting(heap) * heaps.k])
    count_rechecks(search, state, make_uniform(reduce_partial_sums(recheck_count)))
    set_radii(search, state, load(heaps.radii, prevent_hoisting(state.first_heap)))


traverse_pushing = make_shrinking_traversal(push_tile)


def write_heap(query: NearestQuery, heaps: Heaps, heap: int, row: int) -> None:
    """Write a query's k-th distance, or else heapsort its list into the result."""
    start = heap * heaps.k
    while heaps.free_counts[heap]:
        push_entry(heaps, heap, inf, NO_ROW)
    if not query.keeps_lists:
        query.reduced[row] = heaps.reduced[start]
        return
    for sorted_count in range(query.k):
        rank = query.k - 1 - sorted_count
        query.reduced[row * query.k + rank] = heaps.reduced[start]
        query.rows[row * query.k + rank] = heaps.rows[start]
        sift_down(heaps, heap, rank, to_index(0), heaps.reduced[start + rank], heaps.rows[start + rank])


def fill_heaps(
    search: Search, query: NearestQuery, heaps: Heaps, item: int, tile: int, query_mask: Mask, guess: float
) -> None:
    """Push the points that are within each query's estimate or, if there are no estimates, within `guess`."""
    for lane in get_own_lanes(query_mask):
        heap, row = item * LANES + lane, search.queries.rows[tile * LANES + lane]
        estimate = query.reduced[get_kth_index(query, row)] if query.has_estimates else guess
        limit = minimum(estimate * (1 + 2.0**-50) + MIN_SUBNORMAL, search.reduced_eps)  # the comparison is strict
        heaps.reduced[heap * heaps.k] = limit
        heaps.radii[heap] = compute_lane_radius(search, limit)
        heaps.free_counts[heap] = heaps.k
    state = make_state(
        HeapState(
            query_item=tile,
            max_distance=REAL(0),
            pending_mask=query_mask,
            radii=splat(REAL(0)),
            start_leaf=get_parent(search.tree, tile if query.is_self_query else find_close_tile(search, tile)),
            recheck_count=to_index(0),
            first_heap=to_index(item * LANES),
        )
    )
    set_radii(search, state, load(heaps.radii, prevent_hoisting(state.first_heap)))
    traverse_pushing(search, heaps, state, state.start_leaf)


def find_nearest_with_heaps(
    item: int, search: Search, query: NearestQuery, heaps: Heaps, start: int, stop: int, chunk_size: int
) -> None:
    """Stage: write the results of one chunk of the query tiles from `start` to `stop`.

    The k-th distances of one tile are a guess at the next one's, with which few entries replace a top. A query that
    has fewer than k points within the guess repeats without it.
    """
    guess = inf
    first_tile, tile_stop = get_chunk_bounds(item, start, stop, chunk_size)
    for tile in range(first_tile, tile_stop):
        query_mask = (
            to_mask(query.unresolved_masks[tile]) if query.has_estimates else find_query_lanes(search, query, tile)
        )
        while query_mask and not is_aborted(search):
            fill_heaps(search, query, heaps, prevent_hoisting(item), to_index(tile), query_mask, guess)
            repeat_mask, max_distance = to_mask(0), 0.0
            if guess < inf:
                repeat_mask = query_mask & ballot(load(heaps.free_counts, item * LANES) > 0)
            for lane in get_own_lanes(query_mask ^ repeat_mask):
                row = search.queries.rows[tile * LANES + lane]
                write_heap(query, heaps, item * LANES + lane, row)
                max_distance = maximum(max_distance, query.reduced[get_kth_index(query, row)])
            max_distance = make_uniform(reduce_partial_maxima(max_distance))
            guess = inf if repeat_mask or query.has_estimates else GUESS_FACTOR * max_distance
            query_mask = repeat_mask
