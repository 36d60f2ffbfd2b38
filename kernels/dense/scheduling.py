"""The records of one batch of the dense pipeline, and the stages that decide which pairs of blocks it computes.

Points are addressed by *position* in their layout. A *tile* is 32 consecutive positions and a *block* is 8 tiles. In
each *turn* a query block is paired with one target block. A *batch* is a range of query blocks times a range of turns.

A *tile pair* is one query tile against one target tile. A batch numbers them by query tile, then turn, then target
tile, so those of one query are consecutive. A bitmap has 32 words per tile pair: each query's mask of targets.
"""

from math import sqrt

from numpy import float64

from gpudbscan.kernels.formulas import FilterError, bound_above, bound_below
from gpudbscan.kernels.masks import make_prefix_mask
from gpudbscan.kernels.ratios import add_box_column, finish_ratio
from gpudbscan.kernels.rows import Norm, Rows
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    ballot,
    distribute_range,
    fetch_add,
    get_own_lanes,
    int64,
    load,
    maximum,
    minimum,
    popcount,
    power,
    reduce_partial_maxima,
    store_scalar,
)
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Int64s, Masks, Record, Untyped
from gpudbscan.kernels.runtime.variant import L2, LP, NORM, RATIO

BLOCK_TILES = 8
BLOCK_SIZE = BLOCK_TILES * LANES
PANEL_RADIUS = 32_000  # the longest row of a panel before rounding, so that products and their sums fit an int32
MAX_REACH = 2.5 * PANEL_RADIUS  # exceeds the distance between any two rows of a panel
NO_REACH = -4  # a squared distance at which no filter marks anything; the integer filter may exceed its reach by 2
NO_COMPONENT, EXCLUDED = -1, -2  # the component ids of a point that has none yet, and of one that is not a target

QUERY_BLOCK, TARGET_BLOCK, FIRST_TILE_PAIR, PAIR_FIELDS = range(4)  # the fields of an entry of `Batch.pairs`


class PointSet(Record):
    """Queries or targets. Arrays by position other than `order` are padded to whole blocks."""

    rows: Rows
    order: Int32s  # the row at each position
    has_groups: int
    groups: Int32s
    has_zero_rows: int
    zero_row_flags: Int32s  # under cosine, 1 for a row of zeros
    axis_count: int
    lower_bounds: Float64s  # blocks x axis_count, in the units of the panel
    upper_bounds: Float64s
    times: Untyped  # if TIME


class ReachRule(Record):
    """Converts a query's limit on the reduced distance to distances between rows of a panel."""

    p: float
    scale: float  # every neighbor is within `radius * scale + margin`
    margin: float
    accept_scale: float  # every unclipped row within `radius * accept_scale - margin` is a neighbor; 0 if unknown


class QueryState(Record):
    """A snapshot of an `EdgeQuery` for one round, padded to whole blocks."""

    upper_only: int
    is_symmetric: int
    has_components: int
    ranks_components: int
    limits: Float64s
    component_ids: Int32s
    filter_error: FilterError
    reach: Int64s  # the greatest squared distance that the filter must mark, below 2 ** 33; NO_REACH for none
    accept_reach: Int64s  # the greatest squared distance that it may accept; NO_REACH for none
    block_reach: Float64s  # the maximum of `reach` in each block, or if RATIO of `limits`
    block_component_ids: Int32s  # the id shared by a block's points that are not EXCLUDED, or else NO_COMPONENT


class Batch(Record):
    first_block: int
    first_turn: int
    turn_count: int
    pair_count: Int64s  # one counter: the entries in `pairs`
    pairs: Int32s  # the pairs of blocks that were not pruned, in any order
    target_blocks: Int32s  # query blocks x turns; -1 where the pair was pruned
    occupancy: Masks  # per tile pair, the queries that have a candidate. Its words in the bitmaps are unset if 0
    candidates: Masks  # a bitmap. After `verify_candidates` it holds the edges
    accepted: Masks  # a bitmap of the candidates that are proven neighbors, if the filter writes one


class TargetRanges(Record):
    """For each query block from `first_block` on, the target blocks that its groups and times can reach."""

    first_block: int
    starts: Int32s
    stops: Int32s
    origins: Int32s  # its target block in turn 0


def get_turn_offset(turn: int, upper_only: int) -> int:
    """Return a turn's target block relative to turn 0's: 0, 1, 2, ... if `upper_only`, else 0, 1, -1, 2, -2, ..."""
    return turn if upper_only else ((turn + 1) >> 1) * ((turn & 1) * 2 - 1)


def locate_strip(batch: Batch, strip: int) -> tuple[int, int, int]:
    """Return the query tile, first target tile and first tile pair of a *strip*: one query tile of a listed pair."""
    entry = (strip >> 3) * PAIR_FIELDS
    tile_in_block = strip & BLOCK_TILES - 1
    return (
        batch.pairs[entry + QUERY_BLOCK] * BLOCK_TILES + tile_in_block,
        batch.pairs[entry + TARGET_BLOCK] * BLOCK_TILES,
        batch.pairs[entry + FIRST_TILE_PAIR] + tile_in_block * batch.turn_count * BLOCK_TILES,
    )


def get_radius(rule: ReachRule, reduced: float) -> float:
    return sqrt(reduced) if NORM == L2 else power(reduced, 1 / rule.p) if NORM == LP else reduced


def store_reach(state: QueryState, rule: ReachRule, query: int, limit: float) -> None:
    reach, accept_reach = NO_REACH, NO_REACH
    if limit >= 0:
        radius = get_radius(rule, bound_above(state.filter_error, limit))
        outer = minimum(radius * rule.scale + rule.margin, MAX_REACH)
        reach = int64(outer * outer + 1)
        if rule.accept_scale > 0:
            radius = get_radius(rule, bound_below(state.filter_error, limit))
            inner = maximum(minimum(radius * rule.accept_scale - rule.margin, MAX_REACH), 0.0)
            accept_reach = int64(inner * inner - 4)  # the integer filter halves its terms, and so may exceed it by 2
    state.limits[query] = limit
    state.reach[query] = reach
    state.accept_reach[query] = accept_reach


def snapshot_queries(
    block: int, query_count: int, limits: Float64s, component_ids: Int32s, rule: ReachRule, state: QueryState
) -> None:
    """Stage: write one query block's part of `state`."""
    max_reach, max_id, negated_min_id = float64(NO_REACH), float64(EXCLUDED), -(2.0**31)
    for query in distribute_range(block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE):
        store_reach(state, rule, query, limits[query] if query < query_count else -1.0)
        max_reach = maximum(max_reach, state.limits[query] if RATIO else float64(state.reach[query]))
        if state.has_components:
            component_id = component_ids[query] if query < query_count else EXCLUDED
            state.component_ids[query] = component_id
            if component_id != EXCLUDED:
                max_id = maximum(max_id, float64(component_id))
                negated_min_id = maximum(negated_min_id, -float64(component_id))
    store_scalar(state.block_reach, block, reduce_partial_maxima(max_reach))
    block_id, min_id = reduce_partial_maxima(max_id), -reduce_partial_maxima(negated_min_id)
    store_scalar(state.block_component_ids, block, int64(block_id) if block_id <= min_id else NO_COMPONENT)


def get_interval(points: PointSet, block: int, axis: int) -> tuple[float, float]:
    index = block * points.axis_count + axis
    return points.lower_bounds[index], points.upper_bounds[index]


def bound_ratio_distance(norm: Norm, queries: PointSet, block: int, targets: PointSet, target_block: int) -> float:
    sums = 0.0, 0.0
    for axis in range(queries.axis_count):
        query_interval, target_interval = get_interval(queries, block, axis), get_interval(targets, target_block, axis)
        sums = add_box_column(sums, norm.coefficients[axis], query_interval, target_interval)
    return finish_ratio(sums)


def is_pair_required(
    norm: Norm, queries: PointSet, targets: PointSet, state: QueryState, block: int, target_block: int
) -> bool:
    """Return whether a pair of blocks may hold an edge that the query requires."""
    if state.has_components:
        query_id, target_id = state.block_component_ids[block], state.block_component_ids[target_block]
        is_one_component = query_id >= 0 and query_id == target_id
        if target_id == EXCLUDED or (is_one_component and (state.upper_only or state.ranks_components)):
            return False
    if RATIO:
        return not bound_ratio_distance(norm, queries, block, targets, target_block) > state.block_reach[block]
    squared_gap = 0.0
    for axis in range(queries.axis_count):
        query_lower, query_upper = get_interval(queries, block, axis)
        target_lower, target_upper = get_interval(targets, target_block, axis)
        gap = maximum(maximum(query_lower - target_upper, target_lower - query_upper), 0.0)
        squared_gap += gap * gap
    reach = maximum(state.block_reach[block], state.block_reach[target_block if state.is_symmetric else block])
    return squared_gap <= reach * (1 + 1e-9)


def select_block_pairs(
    block: int,
    norm: Norm,
    queries: PointSet,
    targets: PointSet,
    state: QueryState,
    ranges: TargetRanges,
    overflow_status: Int64s,
    batch: Batch,
) -> None:
    """Stage: list one query block's required pairs, and clear its occupancy. After an overflow it lists none."""
    first_slot = (block - batch.first_block) * batch.turn_count
    first_tile_pair = first_slot * BLOCK_TILES * BLOCK_TILES
    for tile_pair in distribute_range(first_tile_pair, first_tile_pair + batch.turn_count * BLOCK_TILES * BLOCK_TILES):
        batch.occupancy[tile_pair] = 0
    start, stop = ranges.starts[block - ranges.first_block], ranges.stops[block - ranges.first_block]
    origin = ranges.origins[block - ranges.first_block]
    for first_turn in range(0, batch.turn_count, LANES):
        turn_stop = min(first_turn + LANES, batch.turn_count)
        for turn in distribute_range(first_turn, turn_stop):
            target_block = origin + get_turn_offset(batch.first_turn + turn, state.upper_only)
            is_valid = overflow_status[0] == 0 and start <= target_block < stop
            is_required = is_valid and is_pair_required(norm, queries, targets, state, block, target_block)
            batch.target_blocks[first_slot + turn] = target_block if is_required else -1
        required = ballot(load(batch.target_blocks, first_slot + first_turn) >= 0)
        required &= make_prefix_mask(turn_stop - first_turn)
        if required:
            first_entry = fetch_add(batch.pair_count, 0, popcount(required))
            for lane in get_own_lanes(required):
                entry = (first_entry + popcount(required & make_prefix_mask(lane))) * PAIR_FIELDS
                batch.pairs[entry + QUERY_BLOCK] = block
                batch.pairs[entry + TARGET_BLOCK] = batch.target_blocks[first_slot + first_turn + lane]
                batch.pairs[entry + FIRST_TILE_PAIR] = first_tile_pair + (first_turn + lane) * BLOCK_TILES
