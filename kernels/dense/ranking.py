"""Rank candidates by cheap bounds on their distances, and run the defining formula only where two intervals overlap.

An entry of a heap is *measured*, or else *bounded*: it holds an upper bound, and its target is stored encoded, below
NO_TARGET. An insertion discards an entry only once that is proven to be the farthest, so a heap holds the same
distances as one whose entries are all measured.
"""

from gpudbscan.kernels.dense.adjacency import Adjacency, EdgeList, PairSource, get_edge_range, measure_pair
from gpudbscan.kernels.dense.reductions import Heaps, replace_heap_maximum
from gpudbscan.kernels.dense.verification import bound_in_float32, sum_in_any_order, sums_in_float32
from gpudbscan.kernels.formulas import MAX_FLOAT64, FilterError, bound_above, bound_below
from gpudbscan.kernels.runtime.lanes import LANES, distribute_range, int64, minimum, store_scalar
from gpudbscan.kernels.runtime.records import Float64s, Record

NO_TARGET = -1  # of a placeholder, which counts as measured
MAX_FLOAT32_K = 32  # in a larger heap, distances are so close that float32 intervals often overlap


class Ranking(Record):
    source: PairSource
    error: FilterError
    first_position: int  # the query of the first heap
    heaps: Heaps
    skips_self: int


def toggle_encoding(target: int) -> int:
    return NO_TARGET - 1 - target


def get_summation_error(source: PairSource) -> float:
    """Bound the relative difference between two orders of summing the same terms."""
    return (source.targets.rows.width + 32) * 2.0**-51


def get_float32_tolerance(source: PairSource, k: int) -> float:
    """Return the greatest relative width of an interval from `bound_in_float32` that is used; 0 if none is."""
    width = source.targets.rows.width
    return (width + 200) * 2.0**-22 if sums_in_float32(width) and k <= MAX_FLOAT32_K else 0.0


def bound_coordinate_distance(source: PairSource, k: int, query_row: int, target_row: int) -> float:
    """Return the float64 sum, or a value above it by at most the float32 tolerance times that value."""
    queries, targets = source.queries.rows, source.targets.rows
    tolerance = get_float32_tolerance(source, k)
    if sums_in_float32(targets.width) and tolerance > 0:  # the first test folds away at compile time
        lower, upper = bound_in_float32(queries, query_row, targets, target_row)
        if lower > upper * (1 - tolerance) > 0:
            return upper
    return sum_in_any_order(source.norm, queries, query_row, targets, target_row)


def bound_edges(
    item: int, item_count: int, edges: EdgeList, source: PairSource, error: FilterError, k: int, bounds: Float64s
) -> None:
    """Stage: bound each edge's reduced distance from above for heaps of size `k`, faster than measuring it."""
    queries, targets, start = source.queries, source.targets, item * LANES
    while start < edges.count[0]:
        for edge in range(start, min(start + LANES, edges.count[0])):
            query, target = edges.queries[edge], edges.targets[edge]
            reduced = bound_coordinate_distance(source, k, queries.order[query], targets.order[target])
            bound = bound_above(error, reduced * (1 + get_summation_error(source)))
            if queries.has_zero_rows and queries.zero_row_flags[query]:
                bound = source.zero_row_distance
            if targets.has_zero_rows and targets.zero_row_flags[target]:
                bound = source.zero_row_distance
            store_scalar(bounds, edge, bound)
        start += item_count * LANES


def get_lower_bound(ranking: Ranking, upper_bound: float) -> float:
    """Invert `bound_edges` to get at most the sum, and bound the reduced distance below that by the same errors."""
    tolerance = 3 * get_summation_error(ranking.source) + get_float32_tolerance(ranking.source, ranking.heaps.size)
    reduced = minimum(upper_bound, MAX_FLOAT64) * (1 - tolerance)
    return float(bound_below(ranking.error, bound_below(ranking.error, reduced)))


def insert_bounded(ranking: Ranking, query: int, target: int, upper_bound: float) -> None:
    """Insert a target, and discard the farthest of it and the heap's entries."""
    heaps, heap_start = ranking.heaps, (query - ranking.first_position) * ranking.heaps.size
    distance, entry = upper_bound, int64(toggle_encoding(target))
    while True:
        if distance < heaps.distances[heap_start]:
            top_distance, top_entry = heaps.distances[heap_start], heaps.targets[heap_start]
            replace_heap_maximum(heaps, heap_start, distance, entry)
            distance, entry = top_distance, top_entry
        if entry >= NO_TARGET or get_lower_bound(ranking, distance) >= heaps.distances[heap_start]:
            return
        entry = toggle_encoding(entry)
        distance = measure_pair(ranking.source, query, entry)


def insert_targets(tile: int, adjacency: Adjacency, bounds: Float64s, ranking: Ranking) -> None:
    """Stage: insert the targets of each query in one tile into its heap."""
    first_query = adjacency.first_query + tile * LANES
    for query in distribute_range(first_query, first_query + LANES):
        start, stop = get_edge_range(adjacency, query)
        for edge in range(start, stop):
            target = adjacency.edges.targets[edge]
            if not (ranking.skips_self and target == query):
                insert_bounded(ranking, query, target, bounds[edge])


def insert_queries(item: int, item_mask: int, edges: EdgeList, bounds: Float64s, ranking: Ranking) -> None:
    """Stage: insert each edge's query into its target's heap. An item owns the tiles that equal it under the mask.

    Every item reads all the edges in one lane, which suits the few threads of a CPU.
    """
    for _ in distribute_range(0, 1):
        for edge in range(edges.count[0]):
            if edges.targets[edge] // LANES & item_mask == item:
                insert_bounded(ranking, edges.targets[edge], edges.queries[edge], bounds[edge])


def measure_heaps(tile: int, heap_count: int, measures_all: int, ranking: Ranking) -> None:
    """Stage: in one tile of heaps, measure all the entries, which breaks their order, or else only the maximum."""
    heaps = ranking.heaps
    for heap in distribute_range(tile * LANES, min((tile + 1) * LANES, heap_count)):
        node, heap_stop = heap * heaps.size, (heap + 1) * heaps.size
        while node < heap_stop:
            if heaps.targets[node] >= NO_TARGET:
                node = node + 1 if measures_all else heap_stop
                continue
            target = toggle_encoding(heaps.targets[node])
            distance = measure_pair(ranking.source, ranking.first_position + heap, target)
            if measures_all:
                heaps.distances[node], heaps.targets[node] = distance, target
            else:
                replace_heap_maximum(heaps, node, distance, target)
