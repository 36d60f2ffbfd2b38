"""The operands of the dense filters, and the filter for sets of bits.

A filter takes the listed pairs of a `Batch`. For each tile pair with a candidate it writes the occupancy and all 32
words of `Batch.candidates`. The product filter is per device: `cpu_filter.py` and `filter.cu`.
"""

from numpy import int32

from gpudbscan.kernels.dense.scheduling import BLOCK_TILES, Batch, locate_strip
from gpudbscan.kernels.masks import make_lane_mask, make_prefix_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Mask,
    ballot,
    broadcast_lane,
    count_ones,
    find_first_lane,
    load,
    minimum,
    select,
    splat,
    store_scalar,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Float64s, Int16s, Int32s, Int64s, Record


class Panels(Record):
    """The product filter must mark each pair within `reach`, and may accept only pairs within `accept_reach`."""

    depth: int  # a multiple of 16
    queries: Int16s  # see `projection.get_panel_index`; whole blocks, padded with zeros
    targets: Int16s
    query_squared_norms: Int32s  # at most slightly above PANEL_RADIUS ** 2
    target_squared_norms: Int32s
    reach: Int64s  # as in `QueryState`
    accepts: int  # whether to write `Batch.accepted`, at least for the queries that have a candidate
    accept_reach: Int64s
    is_symmetric: int = 0  # CPU only: the targets are the queries, and a pair within its target's reach is marked too


class BitPanels(Record):
    depth: int  # 32-bit words in a row
    queries: Int32s  # tiles x depth x 32
    targets: Int32s
    query_bit_counts: Int32s
    target_bit_counts: Int32s
    limits: Float64s  # as in `QueryState`
    level_count: int
    levels: Float64s  # ascending. A query's limit is rounded up to one of these
    table_size: int
    min_overlaps: Int32s  # levels x table_size: by the sum of two bit counts, the least overlap within that level


def find_level(panels: BitPanels, limit: float) -> int:
    """Return the index of the first level that is at least `limit`."""
    low, high = 0, panels.level_count - 1
    while low < high:
        middle = (low + high) >> 1
        if panels.levels[middle] < limit:
            low = middle + 1
        else:
            high = middle
    return low


def find_overlapping_targets(panels: BitPanels, query_tile: int, lane: int, target_tile: int) -> Mask:
    """Return the mask of the targets in one tile that are within a query's level."""
    query = query_tile * LANES + lane
    if panels.limits[query] < 0:
        return to_mask(0)
    query_bit_count = panels.query_bit_counts[query]
    table_start = find_level(panels, panels.limits[query]) * panels.table_size + query_bit_count
    bit_counts = load(panels.target_bit_counts, target_tile * LANES)
    min_overlaps, remaining = splat(int32(0)), make_prefix_mask(LANES)
    while remaining:
        bit_count = broadcast_lane(bit_counts, find_first_lane(remaining))
        same_count = ballot(bit_counts == bit_count)
        min_overlaps = select(same_count, splat(panels.min_overlaps[table_start + bit_count]), min_overlaps)
        remaining &= ~same_count
    if not ballot(minimum(bit_counts, query_bit_count) >= min_overlaps):  # an overlap is at most the smaller count
        return to_mask(0)
    overlaps = splat(int32(0))
    for word in range(panels.depth):
        query_word = panels.queries[(query_tile * panels.depth + word) * LANES + lane]
        target_words = load(panels.targets, (target_tile * panels.depth + word) * LANES)
        overlaps = overlaps + count_ones(target_words & query_word)
    return ballot(overlaps >= min_overlaps)


def mark_overlaps(item: int, item_count: int, batch: Batch, panels: BitPanels) -> None:
    """Stage: filter every `item_count`-th strip of rows of bits. The result is exact for each query's level."""
    strip = item
    while strip < batch.pair_count[0] * BLOCK_TILES:
        query_tile, first_target_tile, first_tile_pair = locate_strip(batch, strip)
        for offset in range(BLOCK_TILES):
            occupancy = to_mask(0)
            for lane in range(LANES):
                marks = find_overlapping_targets(panels, query_tile, lane, first_target_tile + offset)
                store_scalar(batch.candidates, (first_tile_pair + offset) * LANES + lane, marks)
                if marks:
                    occupancy |= make_lane_mask(lane)
            store_scalar(batch.occupancy, first_tile_pair + offset, occupancy)
        strip += item_count
