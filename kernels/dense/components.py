"""The union-find over an edge list, with one edge per lane. A component's id is its lowest row."""

from gpudbscan.kernels.dense.adjacency import EdgeList
from gpudbscan.kernels.masks import make_lane_mask, make_prefix_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Mask,
    distribute_range,
    fetch_add,
    get_own_lanes,
    int64,
    popcount,
    reduce_partial_masks,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Int32s, Int64s, Record
from gpudbscan.kernels.union_find import find_root, union


class DisjointSets(Record):
    """A union-find over positions. Only *selected* points are joined: those with `weight_sums >= min_weight`."""

    parent: Int32s
    order: Int32s  # the row at each position
    weight_sums: Int64s
    min_weight: int


def append_edges(source: EdgeList, start: int, mask: Mask, destination: EdgeList) -> None:
    """Append the edges of one chunk that are in `mask`. On overflow the destination's count exceeds its capacity."""
    first_index = fetch_add(destination.count, 0, popcount(mask))
    if first_index + popcount(mask) <= destination.capacity:
        for lane in get_own_lanes(mask):
            index = first_index + popcount(mask & make_prefix_mask(lane))
            destination.queries[index] = source.queries[start + lane]
            destination.targets[index] = source.targets[start + lane]


def join_edges(
    item: int, item_count: int, edges: EdgeList, sets: DisjointSets, retains: int, retained: EdgeList
) -> None:
    """Stage: join the ends of each edge between selected points. If `retains`, append the others to `retained`."""
    start = item * LANES
    while start < edges.count[0]:
        unjoined = to_mask(0)
        for lane in distribute_range(0, min(LANES, edges.count[0] - start)):
            query, target = int64(edges.queries[start + lane]), int64(edges.targets[start + lane])
            if min(sets.weight_sums[query], sets.weight_sums[target]) >= sets.min_weight:
                union(sets.parent, sets.order, query, target)
            else:
                unjoined |= make_lane_mask(lane)
        unjoined = reduce_partial_masks(unjoined)
        if retains and unjoined:
            append_edges(edges, start, unjoined, retained)
        start += item_count * LANES


def write_component_ids(
    tile: int, point_count: int, sets: DisjointSets, unselected_id: int, component_ids: Int32s
) -> None:
    """Stage: write the component ids of one tile."""
    for position in distribute_range(tile * LANES, min((tile + 1) * LANES, point_count)):
        if sets.weight_sums[position] >= sets.min_weight:
            component_ids[position] = sets.order[find_root(sets.parent, position)]
        else:
            component_ids[position] = unselected_id
