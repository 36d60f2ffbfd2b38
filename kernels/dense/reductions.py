"""Stages that fold an adjacency list into per-point state, with one edge or one query per lane."""

from gpudbscan.kernels.dense.adjacency import Adjacency, EdgeList, get_edge_range
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    distribute_range,
    fetch_add,
    int64,
    lane_atomic_add,
    lane_atomic_min,
    maximum,
)
from gpudbscan.kernels.runtime.records import Float64s, Int32s, Int64s, Record


class Heaps(Record):
    """A max-heap by distance for each query."""

    size: int
    distances: Float64s
    targets: Int32s


def add_edge_weights(
    item: int, item_count: int, adjacency: Adjacency, has_weights: int, weights: Int64s, weight_sums: Int64s
) -> None:
    """Stage: add the weight of each end of an edge, or else 1, to the other end's sum."""
    edges, start = adjacency.edges, item * LANES
    while start < edges.count[0]:
        for edge in distribute_range(start, min(start + LANES, edges.count[0])):
            query, target = edges.queries[edge], edges.targets[edge]
            lane_atomic_add(weight_sums, target, weights[query] if has_weights else 1)
            if has_weights:
                lane_atomic_add(weight_sums, query, weights[target])
            elif edge == 0 or edges.queries[edge - 1] != query:  # one addition covers the query's whole row
                lane_atomic_add(weight_sums, query, get_edge_range(adjacency, query)[1] - edge)
        start += item_count * LANES


def propagate_min_labels(
    item: int, item_count: int, edges: EdgeList, is_symmetric: int, target_labels: Int32s, labels: Int32s
) -> None:
    """Stage: lower each query's label to its targets', and if `is_symmetric` each target's to its queries'."""
    start = item * LANES
    while start < edges.count[0]:
        for edge in distribute_range(start, min(start + LANES, edges.count[0])):
            query, target = edges.queries[edge], edges.targets[edge]
            if target_labels[target] < labels[query]:  # labels only fall, so a stale one skips nothing wrongly
                lane_atomic_min(labels, query, target_labels[target])
            if is_symmetric and target_labels[query] < labels[target]:
                lane_atomic_min(labels, target, target_labels[query])
        start += item_count * LANES


def append_row_pairs(
    item: int, item_count: int, edges: EdgeList, order: Int32s, pair_count: Int64s, pairs: Int64s
) -> None:
    """Stage: append `row << 32 | neighbor` for both directions of each edge."""
    start = item * LANES
    while start < edges.count[0]:
        chunk_size = min(LANES, edges.count[0] - start)
        first_pair = fetch_add(pair_count, 0, 2 * chunk_size)
        for lane in distribute_range(0, chunk_size):
            query_row = int64(order[edges.queries[start + lane]])
            target_row = int64(order[edges.targets[start + lane]])
            pairs[first_pair + lane] = query_row << 32 | target_row
            pairs[first_pair + chunk_size + lane] = target_row << 32 | query_row
        start += item_count * LANES


def update_nearest_labels(
    tile: int,
    adjacency: Adjacency,
    distances: Float64s,
    target_labels: Int32s,
    no_label: int,
    min_distances: Float64s,
    labels: Int32s,
) -> None:
    """Stage: keep the least (distance, label) of each query in one tile, among the targets that have a label."""
    first_query = adjacency.first_query + tile * LANES
    for query in distribute_range(first_query, first_query + LANES):
        start, stop = get_edge_range(adjacency, query)
        for edge in range(start, stop):
            distance, label = distances[edge], target_labels[adjacency.edges.targets[edge]]
            is_lower_tie = distance == min_distances[query] and label < labels[query]
            if label != no_label and (distance < min_distances[query] or is_lower_tie):
                min_distances[query] = distance
                labels[query] = label


def replace_heap_maximum(heaps: Heaps, heap_start: int, distance: float, target: int) -> None:
    node, child = heap_start, heap_start + 1
    heap_stop = heap_start + heaps.size
    while child < heap_stop:
        if child + 1 < heap_stop and heaps.distances[child + 1] > heaps.distances[child]:
            child += 1
        if heaps.distances[child] <= distance:
            break
        heaps.distances[node], heaps.targets[node] = heaps.distances[child], heaps.targets[child]
        node, child = child, 2 * child - heap_start + 1
    heaps.distances[node], heaps.targets[node] = distance, target


def update_heaps(
    tile: int, adjacency: Adjacency, distances: Float64s, first_position: int, heaps: Heaps, skips_self: int
) -> None:
    """Stage: keep the nearest targets of each query in one tile in its max-heap."""
    first_query = adjacency.first_query + tile * LANES
    for query in distribute_range(first_query, first_query + LANES):
        start, stop = get_edge_range(adjacency, query)
        heap_start = (query - first_position) * heaps.size
        for edge in range(start, stop):
            target = adjacency.edges.targets[edge]
            if distances[edge] < heaps.distances[heap_start] and not (skips_self and target == query):
                replace_heap_maximum(heaps, heap_start, distances[edge], target)


def update_lightest(
    tile: int, adjacency: Adjacency, distances: Float64s, floors: Float64s, weights: Float64s, targets: Int32s
) -> None:
    """Stage: keep the least weight of each query in one tile, and its target."""
    first_query = adjacency.first_query + tile * LANES
    for query in distribute_range(first_query, first_query + LANES):
        start, stop = get_edge_range(adjacency, query)
        for edge in range(start, stop):
            target = adjacency.edges.targets[edge]
            weight = maximum(distances[edge], maximum(floors[query], floors[target]))
            if weight < weights[query]:
                weights[query], targets[query] = weight, target
