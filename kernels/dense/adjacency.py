"""Turn a batch's verified bitmap into a CSR adjacency list: count each query's edges, scan the counts, and fill.

The list has a fixed capacity, so it holds one *window* of the batch's edges, from `window_start` on. The number of
edges stays on the device, so each of `item_count` items of a stage over edges takes every `item_count`-th chunk of 32.
"""

from numpy import int32

from gpudbscan.kernels.dense.scheduling import BLOCK_SIZE, BLOCK_TILES, Batch, PointSet
from gpudbscan.kernels.formulas import compute_reduced_distance
from gpudbscan.kernels.masks import make_prefix_mask
from gpudbscan.kernels.rows import Norm
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Mask,
    ballot,
    count_ones,
    distribute_range,
    find_first_lane,
    get_lane_value,
    get_own_lanes,
    load,
    splat,
    store_scalar,
    sync_lanes,
    to_mask,
    view,
)
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Int64s, Record
from gpudbscan.kernels.runtime.variant import DTYPE_CODE, QUERY_DTYPE_CODE


class EdgeList(Record):
    capacity: int
    count: Int64s  # one counter: the edges in the list
    queries: Int32s  # each edge's two positions
    targets: Int32s


class Adjacency(Record):
    """An edge list that is sorted by query, with its row offsets."""

    edges: EdgeList
    first_query: int
    query_count: int  # a multiple of BLOCK_SIZE
    offsets: Int64s  # query_count + 1, over all the edges of the batch
    window_start: int


class PairSource(Record):
    """All that determines the distance between a query's and a target's position."""

    norm: Norm
    queries: PointSet
    targets: PointSet
    zero_row_distance: float  # the reduced distance from a row of zeros to any other


def get_edge_range(adjacency: Adjacency, query: int) -> tuple[int, int]:
    """Return the start and stop of a query's edges in the list."""
    row, count = query - adjacency.first_query, adjacency.edges.count[0]
    start = adjacency.offsets[row] - adjacency.window_start
    stop = adjacency.offsets[row + 1] - adjacency.window_start
    return min(max(start, 0), count), min(max(stop, 0), count)


def find_occupied_tile_pairs(batch: Batch, start: int, stop: int) -> Mask:
    """Return the mask of the occupied tile pairs among the first 32 from `start` to `stop`."""
    return ballot(load(batch.occupancy, start) != 0) & make_prefix_mask(min(stop - start, LANES))


def count_edges(tile: int, batch: Batch, counts: Int64s) -> None:
    """Stage: count the edges of each query in one of the batch's tiles."""
    row_length = batch.turn_count * BLOCK_TILES
    tile_counts = splat(int32(0))
    for start in range(tile * row_length, (tile + 1) * row_length, LANES):
        occupied = find_occupied_tile_pairs(batch, start, (tile + 1) * row_length)
        while occupied:
            words = load(view(batch.candidates, int32), (start + find_first_lane(occupied)) * LANES)
            tile_counts = tile_counts + count_ones(words)
            occupied &= occupied - 1
    for lane in distribute_range(0, LANES):
        counts[tile * LANES + lane] = get_lane_value(tile_counts, lane)


def write_edges(edges: EdgeList, index: int, query: int, first_target: int, mask: Mask) -> None:
    """Write one edge per bit of `mask` from `index` on, except those outside the window."""
    while mask:
        if 0 <= index < edges.capacity:
            edges.queries[index] = query
            edges.targets[index] = first_target + find_first_lane(mask)
        index += 1
        mask &= mask - 1


def fill_adjacency(tile: int, batch: Batch, adjacency: Adjacency, overflow_code: int, overflow_status: Int64s) -> None:
    """Stage: write the edges of one of the batch's tiles, with one query per lane.

    A nonzero `overflow_code` says that the host will not ask for further windows. If the batch needs any, the list is
    then left empty and the code is stored in `overflow_status`, so that the host can repeat the batch.
    """
    edges, offsets, window_start = adjacency.edges, adjacency.offsets, adjacency.window_start
    edge_count = offsets[adjacency.query_count] - window_start
    is_discarded = overflow_code != 0 and edge_count > edges.capacity
    if tile == 0:
        store_scalar(edges.count, 0, 0 if is_discarded else min(edge_count, edges.capacity))
        if is_discarded:
            store_scalar(overflow_status, 0, overflow_code)
    first_row = tile * LANES
    tile_start, tile_stop = offsets[first_row] - window_start, offsets[first_row + LANES] - window_start
    if is_discarded or max(tile_start, 0) >= min(tile_stop, edges.capacity):
        return
    row_length, first_slot = batch.turn_count * BLOCK_TILES, (tile >> 3) * batch.turn_count
    written_counts = splat(int32(0))
    for start in range(tile * row_length, (tile + 1) * row_length, LANES):
        occupied = find_occupied_tile_pairs(batch, start, (tile + 1) * row_length)
        while occupied:
            tile_pair = start + find_first_lane(occupied)
            occupied &= occupied - 1
            words = load(view(batch.candidates, int32), tile_pair * LANES)
            column = tile_pair - tile * row_length
            first_target = batch.target_blocks[first_slot + (column >> 3)] * BLOCK_SIZE
            first_target += (column & BLOCK_TILES - 1) * LANES
            for lane in get_own_lanes(ballot(words != 0)):
                query = adjacency.first_query + first_row + lane
                index = offsets[first_row + lane] - window_start + get_lane_value(written_counts, lane)
                write_edges(edges, index, query, first_target, to_mask(batch.candidates[tile_pair * LANES + lane]))
            sync_lanes()
            written_counts = written_counts + count_ones(words)


def measure_pair(source: PairSource, query: int, target: int) -> float:
    """Return a reduced distance by the defining formula."""
    queries, targets = source.queries, source.targets
    if queries.has_zero_rows and queries.zero_row_flags[query]:
        return source.zero_row_distance
    if targets.has_zero_rows and targets.zero_row_flags[target]:
        return source.zero_row_distance
    query_row, target_row = queries.order[query], targets.order[target]
    return compute_reduced_distance(
        source.norm, queries.rows, QUERY_DTYPE_CODE, query_row, targets.rows, DTYPE_CODE, target_row
    )


def measure_edges(item: int, item_count: int, edges: EdgeList, source: PairSource, distances: Float64s) -> None:
    """Stage: compute each edge's reduced distance."""
    start = item * LANES
    while start < edges.count[0]:
        for edge in distribute_range(start, min(start + LANES, edges.count[0])):
            distances[edge] = measure_pair(source, edges.queries[edge], edges.targets[edge])
        start += item_count * LANES
