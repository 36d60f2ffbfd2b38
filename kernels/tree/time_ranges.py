"""The tree's time axis: each slot's time, and the range of the times under each item.

Times are stored as given, apart from the coordinates, so every test of them is exact in any precision of the boxes.
"""

from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Lanes,
    Mask,
    broadcast_lane,
    distribute_range,
    load,
    load_invariant,
    read_invariant,
    reduce_max,
    reduce_min,
    select,
    sync_lanes,
)
from gpudbscan.kernels.runtime.records import Int64s, Untyped
from gpudbscan.kernels.times import TimeThreshold, find_overlapping_ranges, view_times
from gpudbscan.kernels.tree.layout import NO_NODE, Tree, finish_node, get_valid_lane_mask


def get_range_offset(tree: Tree, item: int) -> int:
    """Return the index in `time_ranges` of an item's first time. Its last time is 32 elements later."""
    position = read_invariant(tree.positions, item)
    return (position >> 5) * (2 * LANES) + (position & LANES - 1)


def store_time_range(tree: Tree, item: int, starts: Lanes, ends: Lanes) -> None:
    ranges, offset = view_times(tree.time_ranges), get_range_offset(tree, item)
    ranges[offset] = reduce_min(starts)
    ranges[offset + LANES] = reduce_max(ends)


def fill_times(leaf: int, tree: Tree, row_times: Untyped, arrivals: Int64s) -> None:
    """Stage: gather the times of a leaf's slots, and write the range under each item."""
    slot_times, ranges, first_tile = view_times(tree.times), view_times(tree.time_ranges), tree.first_child[leaf]
    for slot in distribute_range(first_tile * LANES, (first_tile + tree.child_counts[leaf]) * LANES):
        slot_times[slot] = view_times(row_times)[tree.rows[slot]]
    sync_lanes()
    for tile in range(first_tile, first_tile + tree.child_counts[leaf]):
        store_time_range(tree, tile, load(slot_times, tile * LANES), load(slot_times, tile * LANES))
    sync_lanes()
    node = leaf
    while node != NO_NODE:
        valid_mask, children = get_valid_lane_mask(tree, node), (node - tree.tile_count) * (2 * LANES)
        starts, ends = load(ranges, children), load(ranges, children + LANES)
        starts = select(valid_mask, starts, broadcast_lane(starts, 0))
        store_time_range(tree, node, starts, select(valid_mask, ends, broadcast_lane(ends, 0)))
        node = finish_node(tree, arrivals, node)


def match_points_to_point(threshold: TimeThreshold, tree: Tree, tile: int, other: Tree, slot: int) -> Mask:
    """Return the points of a tile of `tree` that are within the threshold of one point of `other`."""
    times, time = load_invariant(view_times(tree.times), tile * LANES), read_invariant(view_times(other.times), slot)
    return find_overlapping_ranges(threshold, times, times, time, time)


def match_points_to_item(threshold: TimeThreshold, tree: Tree, tile: int, other: Tree, item: int) -> Mask:
    """Return the points of a tile of `tree` that are within the threshold of the range of an item of `other`."""
    times, ranges = load_invariant(view_times(tree.times), tile * LANES), view_times(other.time_ranges)
    offset = get_range_offset(other, item)
    start, end = read_invariant(ranges, offset), read_invariant(ranges, offset + LANES)
    return find_overlapping_ranges(threshold, times, times, start, end)


def match_points_to_whole_item(threshold: TimeThreshold, tree: Tree, tile: int, other: Tree, item: int) -> Mask:
    """Return the points of a tile of `tree` that are within the threshold of every time under an item of `other`.

    Those are at most the threshold after its first time, and before its last: the overlap test with the ends swapped.
    """
    times, ranges = load_invariant(view_times(tree.times), tile * LANES), view_times(other.time_ranges)
    offset = get_range_offset(other, item)
    start, end = read_invariant(ranges, offset), read_invariant(ranges, offset + LANES)
    return find_overlapping_ranges(threshold, times, times, end, start)


def match_children_to_range(threshold: TimeThreshold, tree: Tree, node: int, start: float, end: float) -> Mask:
    """The result's lanes beyond the node's children are arbitrary: their boxes are empty."""
    ranges, children = view_times(tree.time_ranges), (node - tree.tile_count) * (2 * LANES)
    starts, ends = load_invariant(ranges, children), load_invariant(ranges, children + LANES)
    return find_overlapping_ranges(threshold, starts, ends, start, end)


def match_children_to_point(threshold: TimeThreshold, tree: Tree, node: int, other: Tree, slot: int) -> Mask:
    """Return the children of a node of `tree` whose ranges are within the threshold of one point of `other`."""
    time = read_invariant(view_times(other.times), slot)
    return match_children_to_range(threshold, tree, node, time, time)


def match_children_to_item(threshold: TimeThreshold, tree: Tree, node: int, other: Tree, item: int) -> Mask:
    """Return the children of a node of `tree` whose ranges are within the threshold of an item's of `other`."""
    ranges, offset = view_times(other.time_ranges), get_range_offset(other, item)
    start, end = read_invariant(ranges, offset), read_invariant(ranges, offset + LANES)
    return match_children_to_range(threshold, tree, node, start, end)
