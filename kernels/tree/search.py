"""The neighbor predicate on lanes: which of these 32 boxes or points are within eps of a query?

A box test applies the pair test's own operations to gaps that are no larger (or, in `find_covering_queries`, no
smaller) than any pair's. Rounding is monotonic, so it never contradicts the pair test.

Float64 lanes are the defining arithmetic, and both thresholds equal `reduced_eps`. Other lanes only filter, as do all
lanes under a scaled metric: a pair above `accept_threshold` and at most `reject_threshold` is *uncertain*, and is
rechecked with the defining formula.

With times, every distance to a point or box that is beyond the time threshold is infinite.
"""

from typing import Any

from numpy import inf, int32

from gpudbscan.kernels.formulas import MAX_FLOAT64, FilterError, compute_reduced_distance
from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.rows import Norm, Rows, add_axis, get_period, wrap_gap
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    atomic_load,
    ballot,
    copy_opaque,
    fetch_add,
    find_first_lane,
    get_own_lanes,
    load_invariant,
    maximum,
    minimum,
    popcount,
    read_invariant,
    reduce_min,
    reduce_partial_masks,
    replace_lane,
    select,
    splat,
    to_index,
    to_mask,
    view,
)
from gpudbscan.kernels.runtime.records import Int64s, Reals, Record
from gpudbscan.kernels.runtime.variant import PERIODIC, REAL, TIME
from gpudbscan.kernels.times import TimeThreshold
from gpudbscan.kernels.tree.layout import Tree, get_box_offset, get_dim, get_stride
from gpudbscan.kernels.tree.time_ranges import (
    match_children_to_item,
    match_children_to_point,
    match_points_to_item,
    match_points_to_point,
    match_points_to_whole_item,
)


class StorageError(Record):
    """How float32 lanes differ from float64 lanes, at any radius. The defaults describe float64 lanes."""

    distance: float = 0.0  # storing the coordinates changes a distance by at most this, apart from clamping
    gain: float = 1.0  # the arithmetic changes a reduced distance by at most this factor
    max_unclamped_distance: float = MAX_FLOAT64  # reduced; a tile not `near_clamp` has no clamped point this near
    max_lane_distance: float = MAX_FLOAT64  # reduced, and above that of any pair that does not overflow float64


class Search(Record):
    """Tiles of `queries` search for points of `tree`. In a fit the two are the same."""

    tree: Tree
    queries: Tree
    norm: Norm
    reduced_eps: float
    time_threshold: TimeThreshold
    accept_threshold: float
    reject_threshold: float
    rows: Rows
    query_rows: Rows
    filter_error: FilterError  # of float64 lanes
    storage_error: StorageError
    recheck_budget: int
    recheck_count: Int64s  # one word. Above `recheck_budget` the results are void, and the host repeats in float64


def is_aborted(search: Search) -> bool:
    return atomic_load(view(search.recheck_count, int32), 0) > search.recheck_budget  # the count fits its low half


def get_accept_threshold(search: Search, tile: int) -> Any:
    """Clamping shortens distances, so a query tile near the clamp limit accepts no pair without a recheck."""
    return REAL(-1.0 if read_invariant(search.queries.near_clamp, tile) else search.accept_threshold)


def compute_box_distances(
    search: Search, boxes: Reals, offset: int, upper_offset: int, other: Reals, other_offset: int, other_upper: int
) -> Lanes:
    """Return the minimum reduced distances from the 32 boxes at `offset` to the one box at `other_offset`.

    The upper bounds follow the lower ones at `upper_offset` and `other_upper`, which are 0 for points.
    """
    distances = splat(REAL(0))
    for axis in range(get_dim(search.tree)):
        lower = load_invariant(boxes, offset + axis * LANES)
        upper = load_invariant(boxes, offset + upper_offset + axis * LANES)
        other_low = read_invariant(other, other_offset + axis * LANES)
        other_high = read_invariant(other, other_offset + other_upper + axis * LANES)
        gap = maximum(maximum(lower - other_high, other_low - upper), REAL(0))
        if PERIODIC and get_period(search.norm, axis) > 0:
            span = maximum(upper - other_low, other_high - lower)
            gap = minimum(gap, maximum(REAL(get_period(search.norm, axis)) - span, REAL(0)))
        distances = add_axis(search.norm, distances, gap)
    return distances


def compute_query_distances(search: Search, tile: int, item: int) -> Lanes:
    """Return the minimum reduced distances from the points of a query tile to an item's box."""
    tree, stride = search.tree, get_stride(search.tree)
    box = get_box_offset(tree, item)
    distances = compute_box_distances(search, search.queries.points, tile * stride, 0, tree.boxes, box, stride)
    if TIME:
        return select(
            match_points_to_item(search.time_threshold, search.queries, tile, tree, item), distances, REAL(inf)
        )
    return distances


def compute_child_distances(search: Search, query_item: int, node: int) -> Lanes:
    """Return the minimum reduced distances from a node's children to the box of a query item."""
    tree, stride = search.tree, get_stride(search.tree)
    children, box = (node - tree.tile_count) * (2 * stride), get_box_offset(search.queries, query_item)
    distances = compute_box_distances(search, tree.boxes, children, stride, search.queries.boxes, box, stride)
    if TIME:
        time_mask = match_children_to_item(search.time_threshold, tree, node, search.queries, query_item)
        return select(time_mask, distances, REAL(inf))
    return distances


def compute_point_child_distances(search: Search, tile: int, lane: int, node: int) -> Lanes:
    """Return the minimum reduced distances from a node's children to one point of a query tile."""
    tree, stride = search.tree, get_stride(search.tree)
    children, query = (node - tree.tile_count) * (2 * stride), tile * stride + lane
    distances = compute_box_distances(search, tree.boxes, children, stride, search.queries.points, query, 0)
    if TIME:
        time_mask = match_children_to_point(search.time_threshold, tree, node, search.queries, tile * LANES + lane)
        return select(time_mask, distances, REAL(inf))
    return distances


def find_close_tile(search: Search, tile: int) -> int:
    """Return a tile near a query tile, found by one greedy descent."""
    tree, item = search.tree, to_index(search.tree.root)
    while item >= tree.tile_count:
        distances = compute_child_distances(search, tile, item)
        item = to_index(tree.first_child[item] + find_first_lane(ballot(distances == reduce_min(distances))))
    return item


def find_near_queries(search: Search, tile: int, item: int) -> Mask:
    """Return the points of a query tile that may be within eps of an item's box."""
    return ballot(compute_query_distances(search, tile, item) <= REAL(search.reject_threshold))


def find_queries_near_child(search: Search, tile: int, node: int, lane: int) -> Mask:
    """`find_near_queries` for the child in one lane of `node`, whose box is found without a memory access."""
    tree, stride = search.tree, get_stride(search.tree)
    box = (node - tree.tile_count) * (2 * stride) + lane
    distances = compute_box_distances(search, search.queries.points, tile * stride, 0, tree.boxes, box, stride)
    return ballot(distances <= REAL(search.reject_threshold))


def find_near_children(search: Search, query_item: int, node: int) -> Mask:
    """Return the children of a node that may be within eps of a query item's box."""
    return ballot(compute_child_distances(search, query_item, node) <= REAL(search.reject_threshold))


def find_covering_queries(search: Search, tile: int, accept_threshold: Any, item: int) -> Mask:
    """Return the points of a query tile that certainly have all of an item's points within eps."""
    tree, stride, box = search.tree, get_stride(search.tree), get_box_offset(search.tree, item)
    distances = splat(REAL(0))
    for axis in range(get_dim(tree)):
        x = load_invariant(search.queries.points, tile * stride + axis * LANES)
        lower = read_invariant(tree.boxes, box + axis * LANES)
        upper = read_invariant(tree.boxes, box + stride + axis * LANES)
        span = maximum(x - lower, upper - x)
        if PERIODIC and get_period(search.norm, axis) > 0:
            span = minimum(span, REAL(get_period(search.norm, axis) / 2))
        distances = add_axis(search.norm, distances, span)
    covering_mask = ballot(distances <= accept_threshold)
    if TIME:
        covering_mask &= match_points_to_whole_item(search.time_threshold, search.queries, tile, tree, item)
    return covering_mask


def compute_pair_distances(search: Search, tile: int, lane: int, target_tile: int) -> Lanes:
    """Return the reduced distances from one point of a query tile to the points of `target_tile`."""
    tree, stride, distances = search.tree, get_stride(search.tree), splat(REAL(0))
    for axis in range(get_dim(tree)):
        x = read_invariant(search.queries.points, tile * stride + lane + axis * LANES)
        gap = load_invariant(tree.points, target_tile * stride + axis * LANES) - x
        distances = add_axis(search.norm, distances, wrap_gap(gap, REAL(get_period(search.norm, axis))))
    if TIME:
        time_mask = match_points_to_point(search.time_threshold, tree, target_tile, search.queries, tile * LANES + lane)
        return select(time_mask, distances, REAL(inf))
    return distances


def compute_target_distances(search: Search, tile: int, target_tile: int, lane: int) -> Lanes:
    """Return the reduced distances from the points of a query tile to one point of `target_tile`."""
    tree, stride, distances = search.tree, get_stride(search.tree), splat(REAL(0))
    for axis in range(get_dim(tree)):
        x = read_invariant(tree.points, target_tile * stride + lane + axis * LANES)
        gap = load_invariant(search.queries.points, tile * stride + axis * LANES) - x
        distances = add_axis(search.norm, distances, wrap_gap(gap, REAL(get_period(search.norm, axis))))
    if TIME:
        time_mask = match_points_to_point(search.time_threshold, search.queries, tile, tree, target_tile * LANES + lane)
        return select(time_mask, distances, REAL(inf))
    return distances


def recheck_in_float64(search: Search, slot: int, target_tile: int, uncertain_mask: Mask) -> Mask:
    """Return the lanes of `uncertain_mask` in `target_tile` that fail the defining test with the point in `slot`."""
    if is_aborted(search):
        return uncertain_mask
    fetch_add(search.recheck_count, 0, popcount(uncertain_mask))
    rows, failed_mask = copy_opaque(search.rows), to_mask(0)
    for lane in get_own_lanes(uncertain_mask):
        query_row, target_row = search.tree.rows[slot], search.tree.rows[target_tile * LANES + lane]
        distance = compute_reduced_distance(
            search.norm, rows, rows.dtype_code, query_row, rows, rows.dtype_code, target_row
        )
        if distance > search.reduced_eps:
            failed_mask |= make_lane_mask(lane)
    return reduce_partial_masks(failed_mask)


def refine_distances(search: Search, tile: int, lane: int, target_tile: int, distances: Lanes, mask: Mask) -> Lanes:
    """Return the result of `compute_pair_distances` with the defining formula's values in the lanes `mask`."""
    queries, targets, query_row = search.query_rows, search.rows, search.queries.rows[tile * LANES + lane]
    while mask:
        target_lane = find_first_lane(mask)
        mask &= mask - 1
        target_row = search.tree.rows[target_tile * LANES + target_lane]
        distance = compute_reduced_distance(
            search.norm, queries, queries.dtype_code, query_row, targets, targets.dtype_code, target_row
        )
        distances = replace_lane(distances, target_lane, distance)
    return distances


def find_neighbors(
    search: Search, tile: int, accept_threshold: Any, lane: int, target_tile: int, target_mask: Mask
) -> Mask:
    """Return exactly those points `target_mask` of `target_tile` that are within eps of one point of a query tile."""
    distances = compute_pair_distances(search, tile, lane, target_tile)
    neighbor_mask = ballot(distances <= REAL(search.reject_threshold)) & target_mask
    uncertain_mask = neighbor_mask & ballot(distances > accept_threshold)
    if uncertain_mask:
        neighbor_mask ^= recheck_in_float64(search, tile * LANES + lane, target_tile, uncertain_mask)
    return neighbor_mask
