"""The filter for the ratio metrics. It evaluates their defining formula in lanes, so each candidate is a neighbor.

A query is measured against a tile of targets only if the box of that tile, and of its block, may be within its limit.
"""

from numpy import int32

from gpudbscan.kernels.dense.scheduling import BLOCK_TILES, Batch, locate_strip
from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.ratios import add_box_column, add_point_column, finish_ratio
from gpudbscan.kernels.rows import Rows, read_element
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Mask,
    ballot,
    distribute_range,
    find_first_lane,
    load,
    reduce_max,
    reduce_min,
    splat,
    store,
    store_scalar,
    sync_lanes,
    to_mask,
    view,
)
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Record
from gpudbscan.kernels.runtime.variant import DTYPE_CODE


class Boxes(Record):
    lower_bounds: Float64s  # boxes x width
    upper_bounds: Float64s


class RatioPanels(Record):
    width: int
    weights: Float64s
    queries: Float64s  # tiles x width x 32. The last position pads the last block
    targets: Float64s
    block_boxes: Boxes  # of the targets
    tile_boxes: Boxes
    limits: Float64s  # as in `QueryState`


def pack_tile(tile: int, rows: Rows, order: Int32s, panel: Float64s, boxes: Boxes) -> None:
    """Stage: copy one tile's rows into the panel, and write its box."""
    for lane in distribute_range(0, LANES):
        row = order[min(tile * LANES + lane, rows.row_count - 1)]
        for column in range(rows.width):
            value = read_element(rows.data, DTYPE_CODE, row * rows.width + column)
            panel[(tile * rows.width + column) * LANES + lane] = value
    sync_lanes()
    for index in range(tile * rows.width, (tile + 1) * rows.width):
        values = load(panel, index * LANES)
        store_scalar(boxes.lower_bounds, index, reduce_min(values))
        store_scalar(boxes.upper_bounds, index, reduce_max(values))


def find_distant_queries(panels: RatioPanels, query_tile: int, boxes: Boxes, box: int) -> Mask:
    """Return the mask of the queries in one tile that have no point of a box within their limit."""
    sums = splat(0.0), splat(0.0)
    for column in range(panels.width):
        x, index = load(panels.queries, (query_tile * panels.width + column) * LANES), box * panels.width + column
        interval = boxes.lower_bounds[index], boxes.upper_bounds[index]
        sums = add_box_column(sums, panels.weights[column], (x, x), interval)
    return ballot(finish_ratio(sums) > load(panels.limits, query_tile * LANES))


def find_near_targets(panels: RatioPanels, query_tile: int, lane: int, target_tile: int) -> Mask:
    """Return the mask of the targets in one tile that are within a query's limit."""
    sums = splat(0.0), splat(0.0)
    for column in range(panels.width):
        targets = load(panels.targets, (target_tile * panels.width + column) * LANES)
        query = panels.queries[(query_tile * panels.width + column) * LANES + lane]
        sums = add_point_column(sums, panels.weights[column], targets, query)
    return ballot(finish_ratio(sums) <= panels.limits[query_tile * LANES + lane])


def mark_tile_pair(
    batch: Batch, panels: RatioPanels, tile_pair: int, query_tile: int, target_tile: int, queries: Mask
) -> None:
    """Write a tile pair's bitmap and occupancy, for the mask of the `queries` that may have a neighbor in it."""
    store(view(batch.candidates, int32), tile_pair * LANES, splat(int32(0)))
    occupancy = to_mask(0)
    while queries:
        lane = find_first_lane(queries)
        queries &= queries - 1
        marks = find_near_targets(panels, query_tile, lane, target_tile)
        if marks:
            store_scalar(batch.candidates, tile_pair * LANES + lane, marks)
            occupancy |= make_lane_mask(lane)
    store_scalar(batch.occupancy, tile_pair, occupancy)


def mark_ratio_neighbors(item: int, item_count: int, batch: Batch, panels: RatioPanels) -> None:
    """Stage: filter every `item_count`-th strip. `select_block_pairs` has cleared the occupancy."""
    strip = item
    while strip < batch.pair_count[0] * BLOCK_TILES:
        query_tile, first_target_tile, first_tile_pair = locate_strip(batch, strip)
        active = ballot(load(panels.limits, query_tile * LANES) >= 0)
        if active:
            active &= ~find_distant_queries(panels, query_tile, panels.block_boxes, first_target_tile >> 3)
        for offset in range(BLOCK_TILES if active else 0):
            target_tile = first_target_tile + offset
            queries = active & ~find_distant_queries(panels, query_tile, panels.tile_boxes, target_tile)
            if queries:
                mark_tile_pair(batch, panels, first_tile_pair + offset, query_tile, target_tile, queries)
        strip += item_count
