"""Reduce a filter's candidates to the edges that a query requires, with the float64 test where the filter is unsure."""

from math import sqrt

from numpy import float32, float64, inf, int32

from gpudbscan.kernels.dense.scheduling import (
    BLOCK_TILES,
    EXCLUDED,
    NO_COMPONENT,
    Batch,
    PointSet,
    QueryState,
    locate_strip,
)
from gpudbscan.kernels.formulas import bound_above, bound_below, compute_reduced_distance
from gpudbscan.kernels.masks import make_lane_mask, make_prefix_mask
from gpudbscan.kernels.rows import (
    Norm,
    Rows,
    compute_axis_term,
    get_period,
    get_row_scale,
    read_element,
    wrap_gap,
)
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    LANES_ARE_THREADS,
    Mask,
    accumulate,
    ballot,
    copy_opaque,
    distribute_range,
    find_first_lane,
    load,
    maximum,
    multiply,
    reduce_partial_maxima,
    reduce_partial_sums,
    splat,
    store_scalar,
    to_index,
    to_mask,
    view,
)
from gpudbscan.kernels.runtime.records import Int32s, Record
from gpudbscan.kernels.runtime.variant import (
    DTYPE_CODE,
    FORMULA,
    L2,
    LINF,
    NORM,
    PERIODIC,
    PLAIN_NORM,
    QUERY_DTYPE_CODE,
    TIME,
)
from gpudbscan.kernels.times import TimeThreshold, find_overlapping_ranges, view_times

ACCEPT_NONE, ACCEPT_MARKED, ACCEPT_ALL = range(3)  # which candidates skip the float64 test
MIN_FLOAT32_WIDTH, MAX_FLOAT32_WIDTH = 48, 1 << 20  # the columns at which a float32 sum is faster, and accurate
MAX_FLOAT32_SCALE = 1e30  # of a row, and its inverse: then it is a normal float32


class Acceptance(Record):
    mode: int
    # For ACCEPT_MARKED. `Batch.accepted` holds only between rows whose squared norms are below this: the others may
    # have been clipped, which shortens their distances.
    max_unclipped_squared_norm: int = 0
    query_squared_norms: Int32s = None
    target_squared_norms: Int32s = None


class VerificationArguments(Record):
    queries: PointSet
    targets: PointSet
    state: QueryState
    acceptance: Acceptance
    time_threshold: TimeThreshold
    norm: Norm
    zero_row_distance: float  # the reduced distance from a row of zeros to any other


def sum_in_any_order(norm: Norm, query_rows: Rows, query_row: int, target_rows: Rows, target_row: int) -> float:
    """Return the coordinates' reduced distance within `2 * width` roundings, with the columns spread over the lanes."""
    queries, targets, reduced = copy_opaque(query_rows), copy_opaque(target_rows), 0.0
    query_scale, target_scale = get_row_scale(queries, query_row), get_row_scale(targets, target_row)
    for column in distribute_range(0, queries.width):
        x = multiply(read_element(queries.data, QUERY_DTYPE_CODE, query_row * queries.width + column), query_scale)
        y = multiply(read_element(targets.data, DTYPE_CODE, target_row * queries.width + column), target_scale)
        term = compute_axis_term(norm, wrap_gap(x - y, get_period(norm, column)))
        reduced = maximum(reduced, term) if NORM == LINF else accumulate(reduced, term)
    return reduce_partial_maxima(reduced) if NORM == LINF else reduce_partial_sums(reduced)


def sums_in_float32(width: int) -> bool:
    """Whether to try `bound_in_float32` first. Converting float32 rows takes most of a CPU's time in a float64 sum."""
    is_float32_euclidean = DTYPE_CODE == 0 and QUERY_DTYPE_CODE == 0 and NORM == L2 and not PERIODIC
    return not LANES_ARE_THREADS and is_float32_euclidean and MIN_FLOAT32_WIDTH <= width <= MAX_FLOAT32_WIDTH


def bound_in_float32(queries: Rows, query_row: int, targets: Rows, target_row: int) -> tuple[float, float]:
    """Bound the squared Euclidean distance between the coordinates of float32 rows from below and above.

    With u = 2**-24, the sum errs by under `(width + 3) u` of itself in any order, and its root by half that. Scaled
    rows have length at most 1, and rounding moves each by at most 2u. Underflow changes the root by under 1e-15.
    """
    width, query_scale, target_scale = (
        queries.width,
        get_row_scale(queries, query_row),
        get_row_scale(targets, target_row),
    )
    query_factor, target_factor = float32(query_scale), float32(target_scale)
    partial_sum = float32(0)
    for column in distribute_range(0, width):
        x = multiply(view(queries.data, float32)[query_row * width + column], query_factor)
        y = multiply(view(targets.data, float32)[target_row * width + column], target_factor)
        partial_sum = accumulate(partial_sum, multiply(x - y, x - y))  # type: ignore[arg-type, assignment]
    distance = sqrt(reduce_partial_sums(float64(partial_sum)))
    has_normal_scales = max(query_scale, target_scale) < MAX_FLOAT32_SCALE
    has_normal_scales &= min(query_scale, target_scale) > 1 / MAX_FLOAT32_SCALE
    if not (has_normal_scales and distance < inf):
        return 0.0, inf
    error = distance * (width + 8) * 2.0**-24 + (2.0**-21 if queries.scaled else 1e-15)
    lower, upper = maximum(distance - error, 0.0), distance + error
    return lower * lower, upper * upper


def is_within_limit(arguments: VerificationArguments, query: int, target: int) -> bool:
    """Run the defining test. A faster sum with an error bound mostly decides."""
    query_row, target_row = arguments.queries.order[query], arguments.targets.order[target]
    limit, norm = arguments.state.limits[query], arguments.norm
    error, width = arguments.state.filter_error, arguments.queries.rows.width
    if sums_in_float32(width):
        lower, upper = bound_in_float32(arguments.queries.rows, query_row, arguments.targets.rows, target_row)
        if bound_below(error, lower) > limit:
            return False
        if upper < inf and bound_above(error, upper) <= limit:
            return True
    reduced = sum_in_any_order(norm, arguments.queries.rows, query_row, arguments.targets.rows, target_row)
    if FORMULA == PLAIN_NORM:
        is_uncertain = abs(reduced - limit) <= limit * (width + 32) * 2.0**-51
    else:  # the filter's error covers any order of the sum
        is_uncertain = bound_below(error, reduced) <= limit < bound_above(error, reduced)
    if is_uncertain:
        queries, targets = copy_opaque(arguments.queries.rows), copy_opaque(arguments.targets.rows)
        reduced = compute_reduced_distance(norm, queries, QUERY_DTYPE_CODE, query_row, targets, DTYPE_CODE, target_row)
    return reduced <= limit


def find_eligible_targets(arguments: VerificationArguments, query: int, first_target: int) -> Mask:
    """Return the mask of the targets in one tile that position, group, time and rows of zeros do not rule out."""
    queries, targets = arguments.queries, arguments.targets
    eligible = make_prefix_mask(min(max(targets.rows.row_count - first_target, 0), LANES))
    if arguments.state.upper_only:
        eligible &= ~make_prefix_mask(min(max(query + 1 - first_target, 0), LANES))
    if queries.has_groups and targets.has_groups:
        eligible &= ballot(load(targets.groups, first_target) == queries.groups[query])
    if TIME:
        times, time = load(view_times(targets.times), first_target), view_times(queries.times)[query]
        eligible &= find_overlapping_ranges(arguments.time_threshold, times, times, time, time)
    # A row of zeros lies at the origin, where its coordinates give only a lower bound on its distances.
    if (queries.has_zero_rows or targets.has_zero_rows) and arguments.state.limits[query] < arguments.zero_row_distance:
        if queries.has_zero_rows and queries.zero_row_flags[query]:
            return to_mask(0)
        if targets.has_zero_rows:
            eligible &= ballot(load(targets.zero_row_flags, first_target) == 0)
    return eligible


def find_accepted_targets(acceptance: Acceptance, batch: Batch, word: int, query: int, first_target: int) -> Mask:
    """Return the mask of the targets in one tile that are neighbors if they are candidates."""
    if acceptance.mode == ACCEPT_ALL:
        return make_prefix_mask(LANES)
    max_squared_norm = acceptance.max_unclipped_squared_norm
    if acceptance.mode == ACCEPT_NONE or acceptance.query_squared_norms[query] >= max_squared_norm:
        return to_mask(0)
    return to_mask(batch.accepted[word]) & ballot(
        load(acceptance.target_squared_norms, first_target) < max_squared_norm
    )


def find_required_edges(
    arguments: VerificationArguments, batch: Batch, word: int, query: int, first_target: int
) -> Mask:
    """Return the neighbors among a query's candidates in one tile, but one per component where that suffices."""
    state = arguments.state
    remaining = to_mask(batch.candidates[word])
    target_ids, deduplicated = splat(int32(NO_COMPONENT)), to_mask(0)
    if state.has_components:
        query_id, target_ids = state.component_ids[query], load(state.component_ids, first_target)
        remaining &= ballot(target_ids != EXCLUDED)
        if query_id >= 0:
            remaining &= ballot(target_ids != query_id)
        if not remaining:
            return to_mask(0)
        if not state.ranks_components and (query_id >= 0 or not state.upper_only):
            deduplicated = ballot(target_ids >= 0)
    remaining &= find_eligible_targets(arguments, query, first_target)
    accepted = find_accepted_targets(arguments.acceptance, batch, word, query, first_target)
    edges = remaining & accepted & ~deduplicated
    remaining ^= edges
    while remaining:
        lane = find_first_lane(remaining)
        remaining &= remaining - 1
        if accepted >> lane & 1 or is_within_limit(arguments, query, first_target + lane):
            edges |= make_lane_mask(lane)
            if deduplicated >> lane & 1:
                remaining &= ballot(target_ids != state.component_ids[first_target + lane])
    return edges


def verify_candidates(
    item: int, item_count: int, split_bits: int, batch: Batch, arguments: VerificationArguments
) -> None:
    """Stage: clear the candidates that are not required edges, in every `item_count`-th unit.

    Each strip is split by its queries into `2 ** split_bits` units, so that a small batch still fills a GPU.
    """
    unit, queries_per_unit = to_index(item), LANES >> split_bits
    while unit < batch.pair_count[0] * BLOCK_TILES << split_bits:
        query_tile, first_target_tile, first_tile_pair = locate_strip(batch, unit >> split_bits)
        first_tile_pair = to_index(first_tile_pair)
        first_query, first_block_target = to_index(query_tile * LANES), to_index(first_target_tile * LANES)
        unit_queries = make_prefix_mask(queries_per_unit) << (unit & (1 << split_bits) - 1) * queries_per_unit
        occupied = ballot(load(batch.occupancy, first_tile_pair) != 0) & make_prefix_mask(BLOCK_TILES)
        while occupied:
            offset = find_first_lane(occupied)
            occupied &= occupied - 1
            remaining = to_mask(batch.occupancy[first_tile_pair + offset]) & unit_queries
            while remaining:
                lane = find_first_lane(remaining)
                remaining &= remaining - 1
                word = to_index((first_tile_pair + offset) * LANES + lane)
                query, first_target = to_index(first_query + lane), to_index(first_block_target + offset * LANES)
                store_scalar(batch.candidates, word, find_required_edges(arguments, batch, word, query, first_target))
        unit = to_index(unit + item_count)
