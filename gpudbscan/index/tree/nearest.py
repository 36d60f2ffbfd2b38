"""Launch the tree's k-nearest stages, in batches whose working memory is bounded."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.spanning import NearestLists
from gpudbscan.index.tree.search import PreparedSearch
from gpudbscan.inputs.arrays import Array
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.tree.nearest_heaps import Heaps, NearestQuery, find_nearest_with_heaps
from gpudbscan.kernels.tree.nearest_lists import (
    MAX_CANDIDATE_COUNT,
    MAX_LIST_K,
    SortedLists,
    find_nearest_with_lists,
)

MAX_CHUNK_WORK_MICROSECONDS = 20_000  # of the consecutive tiles that share one item's working memory
MAX_CHUNK_SIZE = 64


class Batch(NamedTuple):
    items: range
    start: int  # the first tile
    stop: int
    chunk_size: int  # tiles in an item


def estimate_item_bytes(k: int) -> int:
    """Return the working memory of one item: its heaps or, before those, its lists in float64."""
    list_bytes = 8 * (k + 1) + 4 * (MAX_CANDIDATE_COUNT + k + 1) if k <= MAX_LIST_K else 0
    return LANES * max(list_bytes, 12 * k + 12)


def get_item_count(device: Device, tile_count: int, k: int) -> int:
    """Return the items whose working memory is held at once."""
    busy_count = min(4 * max(device.parallelism, 1), device.batch_bytes // estimate_item_bytes(k))
    return min(tile_count, max(2 * device.threads, busy_count))


def iterate_batches(tile_count: int, item_count: int, tile_work: float) -> Iterator[Batch]:
    chunk_size = max(1, min(MAX_CHUNK_SIZE, int(MAX_CHUNK_WORK_MICROSECONDS / tile_work), -(-tile_count // item_count)))
    for start in range(0, tile_count, item_count * chunk_size):
        stop = min(tile_count, start + item_count * chunk_size)
        yield Batch(items=range(-((start - stop) // chunk_size)), start=start, stop=stop, chunk_size=chunk_size)


def launch_lists(device: Device, search: PreparedSearch, query: NearestQuery, work: float) -> None:
    k, tile_count = query.k, search.record.queries.tile_count
    item_count = get_item_count(device, tile_count, k)
    lists = SortedLists(
        k=k,
        keys=device.empty(item_count * LANES * (k + 1), search.variant.real),
        slots=device.empty(item_count * LANES * (MAX_CANDIDATE_COUNT + k + 1), np.int32),
    )
    for items, start, stop, chunk_size in iterate_batches(tile_count, item_count, work):
        device.progress.narrow(start / tile_count, stop / tile_count)
        arguments = search.record, query, lists, start, stop, chunk_size
        device.launch(find_nearest_with_lists, items, *arguments, variant=search.variant, work=work * chunk_size)


def launch_heaps(device: Device, search: PreparedSearch, query: NearestQuery, work: float) -> None:
    k, tile_count = query.k, search.record.queries.tile_count
    item_count = get_item_count(device, tile_count, k)
    heaps = Heaps(
        k=k,
        reduced=device.empty(item_count * LANES * k, np.float64),
        rows=device.empty(item_count * LANES * k, np.int32),
        free_counts=device.empty(item_count * LANES, np.int32),
        radii=device.empty(item_count * LANES, search.variant.real),
    )
    for items, start, stop, chunk_size in iterate_batches(tile_count, item_count, work):
        if query.has_estimates:  # the lists have taken nearly all the time
            device.progress.narrow(1.0, 1.0)
        else:
            device.progress.narrow(start / tile_count, stop / tile_count)
        arguments = search.record, query, heaps, start, stop, chunk_size
        device.launch(find_nearest_with_heaps, items, *arguments, variant=search.variant, work=work * chunk_size)


def write_nearest(
    device: Device, search: PreparedSearch, k: int, stride: int, rows: Array | None, reduced: Array, tile_work: float
) -> None:
    """Write `rows` and `reduced` as `NearestQuery` describes them."""
    query = NearestQuery(
        k=k,
        stride=stride,
        is_self_query=search.record.queries is search.record.tree,
        keeps_lists=rows is not None,
        rows=rows,
        reduced=reduced,
        has_estimates=k <= MAX_LIST_K,
        unresolved_masks=device.empty(search.record.queries.tile_count, np.uint32),
    )
    work = tile_work * (4 + k / 2)
    if query.has_estimates:
        launch_lists(device, search, query, work)
    launch_heaps(device, search, query, work * (0.1 if query.has_estimates else 3))


def find_kth_distances(device: Device, search: PreparedSearch, k: int, stride: int, tile_work: float) -> Array:
    reduced = device.empty(search.record.query_rows.row_count, np.float64)
    write_nearest(device, search, k, stride, None, reduced, tile_work)
    return device.xp.ascontiguousarray(reduced[::stride])


def find_lists(device: Device, search: PreparedSearch, k: int, tile_work: float) -> NearestLists:
    size = search.record.query_rows.row_count * k
    rows, reduced = device.empty(size, np.int32), device.empty(size, np.float64)
    write_nearest(device, search, k, 1, rows, reduced, tile_work)
    return NearestLists(rows=rows.reshape(-1, k), reduced=reduced.reshape(-1, k))
