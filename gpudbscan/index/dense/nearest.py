"""The dense index's k nearest points: a scan whose limit for each query is the maximum of its heap.

Each measured pair costs as much as about a hundred filtered ones, so the heaps start from a tight upper bound.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.index.dense.edge_generator import EDGE_BYTES, BlockLayout, EdgeGenerator, EdgeQuery, HeapSet
from gpudbscan.index.spanning import NO_ROW, NearestLists
from gpudbscan.inputs.arrays import Array, get_array_module

HEAP_ENTRY_BYTES = 12
MAX_SYMMETRIC_K, MAX_SYMMETRIC_BYTES = 128, 1 << 28  # all the heaps are held at once if they are within either


class NearestSearch(NamedTuple):
    """If `queries` is `targets`, a point is not a candidate for its own heap."""

    generator: EdgeGenerator[Any, Any]
    queries: BlockLayout
    targets: BlockLayout
    query_mask: Array | None = None  # by position, in a search of points against themselves: the heaps to fill

    def iterate_heaps(self, k: int, needs_targets: bool) -> Iterator[tuple[slice, NearestLists]]:
        """Yield ranges of query positions, each with its k nearest target positions in any order.

        Unless `needs_targets`, only the first distance is valid, and is the k-th least.
        """
        generator, block_size = self.generator, self.generator.block_size
        generator.device.check_memory_budget(k * block_size * EDGE_BYTES, f"ranking {k:,} neighbors")
        step, point_count = max(1, 2 * generator.max_batch_edges // (k * block_size)), self.queries.point_count
        starts = range(0, point_count, step * block_size)
        ranges = [slice(start, min(start + starts.step, point_count)) for start in starts]
        if not self.is_symmetric(k, len(ranges)):
            for positions in ranges:
                yield positions, self.fill_heaps(k, positions, self.bound_kth_other(k, positions), needs_targets, False)
            return
        bounds = generator.device.xp.concatenate([self.bound_kth_other(k, positions) for positions in ranges])
        heaps = self.fill_heaps(k, slice(0, point_count), bounds, needs_targets, is_symmetric=True)
        for positions in ranges:
            yield positions, NearestLists(rows=heaps.rows[positions], reduced=heaps.reduced[positions])

    def is_symmetric(self, k: int, range_count: int) -> bool:
        """Return whether to visit each pair once, for both its ends. That needs all the heaps at once."""
        device, layout = self.generator.device, self.targets
        is_full_search = self.queries is layout and self.query_mask is None
        if not (is_full_search and self.generator.can_scan_symmetrically(layout)):
            return False
        if range_count == 1:
            return True
        heap_bytes = layout.point_count * k * HEAP_ENTRY_BYTES  # `max_memory` is already shared out, without these
        is_small = k <= MAX_SYMMETRIC_K or heap_bytes <= MAX_SYMMETRIC_BYTES
        return is_small and not device.max_memory and device.fits_memory_budget(2 * heap_bytes)

    def fill_heaps(
        self, k: int, positions: slice, bounds: Array, needs_targets: bool, is_symmetric: bool
    ) -> NearestLists:
        """Each heap starts as k placeholders at an upper bound, and the scan finds what is nearer than its maximum."""
        generator, queries, targets, xp = self.generator, self.queries, self.targets, self.generator.device.xp
        if needs_targets:
            bounds = xp.nextafter(bounds, np.inf)
        entries = NearestLists(
            rows=xp.full((len(bounds), k), NO_ROW, np.int32), reduced=xp.repeat(bounds[:, None], k, axis=1)
        )
        heaps = HeapSet(
            queries=queries, targets=targets, first_position=positions.start, entries=entries, is_symmetric=is_symmetric
        )
        limits = xp.full(queries.point_count, -1.0)

        def get_query() -> EdgeQuery:
            limits[positions] = xp.nextafter(entries.reduced[:, 0], -1.0)
            return EdgeQuery(limits=limits, nearest_count=k, upper_only=is_symmetric, is_symmetric=is_symmetric)

        blocks = range(positions.start // generator.block_size, -(-positions.stop // generator.block_size))
        for edges in generator.scan(queries, targets, get_query, blocks):
            generator.update_heaps(heaps, edges)
        generator.measure_heaps(heaps, measures_all=needs_targets)
        return entries

    def bound_kth_other(self, k: int, positions: slice) -> Array:
        """Bound each position's k-th least distance to another point, by those to the generator's candidates.

        A position outside `query_mask` gets 0, so that it requires no edges.
        """
        generator, layout, xp = self.generator, self.targets, self.generator.device.xp
        queries = xp.arange(positions.start, positions.stop, dtype=np.int32)
        if self.queries is not layout:
            return xp.full(len(queries), np.inf)
        kth_bounds, selected = xp.zeros(len(queries)), slice(None)
        if self.query_mask is not None:
            selected = self.query_mask[positions]
        if len(queries := queries[selected]):
            candidates = generator.suggest_nearest(layout, positions, k)[selected]
            centers = xp.repeat(queries, candidates.shape[1])
            is_valid, others = check_pairs(layout, centers, candidates.ravel())
            bounds = generator.bound_distances(layout, centers, others)
            bounds = xp.where(is_valid & (bounds == bounds), bounds, np.inf)
            kth_bounds[selected] = xp.sort(bounds.reshape(candidates.shape), axis=1)[:, k - 1]
        return kth_bounds


def check_pairs(layout: BlockLayout, left: Array, right: Array) -> tuple[Array, Array]:
    """Return the mask of the pairs of positions that could be neighbors, and `right` with every position in range."""
    is_valid, groups = (right >= 0) & (right < layout.point_count) & (right != left), layout.points.group
    right = get_array_module(right).where(is_valid, right, left)
    if groups is not None:
        is_valid &= groups[layout.order[left]] == groups[layout.order[right]]
    if layout.times is not None:
        is_valid &= layout.match_times(left, layout, right)
    return is_valid, right


def measure_within_groups(generator: EdgeGenerator[Any, Any], layout: BlockLayout, left: Array, right: Array) -> Array:
    """Return reduced distances between int32 positions: infinity if undefined, out of range, or never neighbors."""
    xp, (is_valid, right) = generator.device.xp, check_pairs(layout, left, right)
    reduced = generator.measure_pairs(layout, layout, left, right)
    return xp.where(is_valid & (reduced == reduced), reduced, np.inf)


def list_nearest(search: NearestSearch, k: int) -> NearestLists:
    """Return the lists in row order. In a search of points against themselves, each list starts with its own point."""
    xp, query_rows = search.generator.device.xp, search.queries.order
    shape, own_count = (len(query_rows), k), int(search.queries is search.targets)
    lists = NearestLists(rows=xp.empty(shape, np.int32), reduced=xp.empty(shape, np.float64))
    if own_count:
        lists.rows[:, 0], lists.reduced[:, 0] = xp.arange(len(query_rows)), 0.0
    for positions, heaps in search.iterate_heaps(k - own_count, needs_targets=True) if k > own_count else ():
        entries = xp.arange(len(heaps.rows))[:, None], xp.argsort(heaps.reduced, axis=1)
        targets, rows = heaps.rows[entries], query_rows[positions]
        lists.rows[rows, own_count:] = xp.where(targets == NO_ROW, np.int32(NO_ROW), search.targets.order[targets])
        lists.reduced[rows, own_count:] = xp.where(targets == NO_ROW, np.inf, heaps.reduced[entries])
    return lists
