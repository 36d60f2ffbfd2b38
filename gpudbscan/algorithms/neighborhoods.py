"""Neighbor counts, the radius graph and k-distances. Results stay on the device that computes them."""

from typing import NamedTuple

import numpy as np

from gpudbscan.devices.base import UNCHECKED_ALLOCATION_BYTES, Device
from gpudbscan.index.base import NeighborIndex, NeighborPredicate
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import Array, iterate_row_blocks
from gpudbscan.metrics.metric import ZERO_ROW_REDUCED_DISTANCE
from gpudbscan.planning.execution import run_with_index
from gpudbscan.planning.validated_input import ValidatedInput

EDGE_BYTES = 16  # a float64 and an index; the pairs are sorted in the memory that then holds the values
K_DISTANCES_RELATIVE_COST = 3  # compared with one fit


class CsrArrays(NamedTuple):
    values: Array
    indices: Array
    indptr: Array


def count_neighbors(data: ValidatedInput, eps: float) -> Array:
    predicate = data.make_predicate(eps)

    def count(index: NeighborIndex) -> Array:
        index.device.progress.begin("count neighbors")
        return index.count_neighbors(predicate)

    return run_with_index(data, Workload(name="neighbor-counts", reduced_eps=predicate.reduced_eps), count)[0]


def compute_radius_graph(data: ValidatedInput, eps: float, with_distances: bool) -> CsrArrays:
    predicate = data.make_predicate(eps)
    workload = Workload(name="radius-graph", reduced_eps=predicate.reduced_eps, relative_cost=2)
    return run_with_index(data, workload, lambda index: list_edges(index, predicate, with_distances))[0]


def list_edges(index: NeighborIndex, predicate: NeighborPredicate, with_distances: bool) -> CsrArrays:
    device, xp = index.device, index.device.xp
    device.progress.begin("count neighbors")
    offsets = xp.concatenate([xp.zeros(1, np.int64), index.count_neighbors(predicate).cumsum()])
    edge_count = int(offsets[-1])
    check_graph_memory(device, edge_count)
    device.progress.begin("list neighbors")
    pairs = device.sort(index.list_neighbors(predicate, offsets))
    index_dtype = np.int32 if edge_count < 2**31 else np.int64
    indices, values = device.empty(edge_count, index_dtype), pairs.view(np.float64)

    def unpack_pairs(block: slice) -> None:
        xp.bitwise_and(pairs[block], 0xFFFFFFFF, out=indices[block], casting="unsafe")
        if with_distances:
            distances = index.measure_pairs(pairs[block] >> 32, indices[block])
            index.metric.convert_to_distances(distances)
        values[block] = distances if with_distances else 1.0

    device.map(unpack_pairs, iterate_row_blocks(pairs))
    return CsrArrays(values=values, indices=indices, indptr=offsets.astype(index_dtype))


def check_graph_memory(device: Device, edge_count: int) -> None:
    """The graph is a result, so `max_memory` does not bound it; free memory does."""
    size = EDGE_BYTES * edge_count
    if size > UNCHECKED_ALLOCATION_BYTES and size > (free_bytes := device.get_free_memory()):
        raise MemoryError(
            f"the graph has {edge_count:,} edges, which need {size:,} bytes, but device={device.name!r} has "
            f"{free_bytes:,} bytes free; lower eps, or use neighbor_counts or fit, which store no graph"
        )


def compute_k_distances(data: ValidatedInput, k: int) -> Array:
    """Rows of zeros are first isolated, which allows a tree. If they could be among a row's k nearest, it repeats."""

    def rank_without_zero_rows(index: NeighborIndex) -> Array | None:
        index.device.progress.begin("rank neighbors")
        reduced, zero_row_mask = index.find_kth_nearest(k, stride=1), index.points.zero_row_mask
        if zero_row_mask is not None and k > 1:
            is_restricted = data.group is not None or data.times is not None
            if is_restricted or ((reduced > ZERO_ROW_REDUCED_DISTANCE) & ~zero_row_mask).any():
                return None
            reduced = index.device.xp.where(zero_row_mask, ZERO_ROW_REDUCED_DISTANCE, reduced)
        return convert_to_distances(index, reduced)

    workload = Workload(
        name="k-distances", reduced_eps=None, relative_cost=K_DISTANCES_RELATIVE_COST, early_exit_count=k, k=k
    )
    distances = run_with_index(data, workload, rank_without_zero_rows)[0]
    if distances is None:
        workload = workload._replace(reaches_zero_rows=True)
        distances = run_with_index(data, workload, lambda index: find_k_distances(index, k))[0]
    return distances


def find_k_distances(index: NeighborIndex, k: int, stride: int = 1) -> Array:
    """For every `stride`-th row. The index's workload has `reaches_zero_rows` set."""
    index.device.progress.begin("rank neighbors")
    return convert_to_distances(index, index.find_kth_nearest(k, stride))


def convert_to_distances(index: NeighborIndex, reduced: Array) -> Array:
    """In place: each reduced distance becomes the least eps that passes it."""
    index.device.map(lambda block: index.metric.convert_to_distances(reduced[block]), iterate_row_blocks(reduced))
    return reduced
