"""The kernel generator for sets of bits. Bit counts and an overlap give the distance, so a table decides exactly."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.dense.edge_generator import EdgeQuery, sort_by_group_and_time
from gpudbscan.index.dense.kernel_edges import KernelEdges, launch_strided
from gpudbscan.index.dense.kernel_generator import Filter, KernelGenerator, KernelLayout, pad_to_blocks
from gpudbscan.inputs.arrays import Array, iterate_row_blocks
from gpudbscan.kernels.dense.filters import BitPanels, mark_overlaps
from gpudbscan.kernels.dense.scheduling import BLOCK_SIZE, BLOCK_TILES, Batch, QueryState, ReachRule
from gpudbscan.kernels.dense.verification import ACCEPT_ALL, Acceptance
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.metrics.metric import Metric, Points

MAX_LEVEL_COUNT = 128


def count_bits(words: Array) -> Array:
    """Count the set bits in each row of uint32 words. CuPy has no `bitwise_count`."""
    words = words - (words >> 1 & 0x55555555)
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return ((words + (words >> 4) & 0x0F0F0F0F) * np.uint32(0x01010101) >> 24).sum(axis=1).astype(np.int32)


@dataclass(kw_only=True)
class BitsLayout(KernelLayout):
    words: Array  # as in `BitPanels`
    bit_counts: Array


class BitsGenerator(KernelGenerator[BitsLayout]):
    reach_rule = ReachRule(p=2.0, scale=0.0, margin=0.0, accept_scale=0.0)  # its layouts have no boxes

    def __init__(self, device: Device, metric: Metric, points: Points) -> None:
        self.width = points.X.shape[1]
        self.depth, self.table_size = -(-self.width // 32), 2 * self.width + 1
        super().__init__(device, metric, points, panel_row_bytes=12 * self.depth)

    def build_layout(self, points: Points) -> BitsLayout:
        xp, X = self.device.xp, points.X
        words, bit_counts = xp.empty((len(X), self.depth), np.uint32), xp.empty(len(X), np.int32)
        for rows in iterate_row_blocks(X):
            bits = xp.zeros((len(X[rows]), 32 * self.depth), np.uint8)
            bits[:, : self.width] = X[rows] != 0
            words[rows] = xp.packbits(bits.ravel()).view(np.uint32).reshape(len(bits), -1)
            bit_counts[rows] = count_bits(words[rows])
        order = sort_by_group_and_time(points, xp.argsort(bit_counts))  # so that a tile has few bit counts to look up
        tiles = words[pad_to_blocks(order)].reshape(-1, LANES, self.depth).transpose(0, 2, 1)
        return BitsLayout(
            points=points,
            order=order,
            words=xp.ascontiguousarray(tiles).view(np.int32),
            bit_counts=pad_to_blocks(bit_counts[order]),
        )

    def get_variant(self, queries: BitsLayout, targets: BitsLayout) -> Variant:
        """Its kernels never read the rows, so one variant serves every dtype."""
        return Variant()

    def build_tables(self, levels: np.ndarray) -> tuple[Array, Array]:
        """Return `levels` and `BitPanels.min_overlaps` on the device. The overlaps are found by bisection."""
        sums = np.arange(self.table_size)
        low = np.broadcast_to(np.maximum(sums - self.width, 0), (len(levels), len(sums)))
        high = np.broadcast_to(sums // 2 + 1, low.shape)
        with np.errstate(invalid="ignore", divide="ignore"):
            for _ in range((self.width + 1).bit_length()):
                middle = (low + high) // 2
                passes = self.metric.formula(middle, sums - 2 * middle, self.width) <= levels[:, None]
                low, high = np.where(passes | (low == high), low, middle + 1), np.where(passes, middle, high)
        min_overlaps = np.where(high > sums // 2, self.width + 1, high).astype(np.int32)
        return self.device.copy_to_device(levels), self.device.copy_to_device(min_overlaps)

    @cached_property
    def graded_tables(self) -> tuple[Array, Array]:
        """The tables for limits that differ between queries, which are rounded up since the caller measures each edge.

        Distances lie from 0 to 1. A search for nearer points has a limit just below a distance, and so have the levels.
        """
        level_count = max(1, min(MAX_LEVEL_COUNT, self.max_batch_edges // self.table_size))
        levels = np.nextafter(np.arange(1, level_count + 1) / level_count, 0)
        return self.build_tables(np.append(levels, np.inf))

    def create_filter(self, queries: BitsLayout, targets: BitsLayout, query: EdgeQuery, state: QueryState) -> Filter:
        limit = query.uniform_limit
        levels, min_overlaps = self.graded_tables if limit is None else self.build_tables(np.array([limit]))
        panels = BitPanels(
            depth=self.depth,
            queries=queries.words,
            targets=targets.words,
            query_bit_counts=queries.bit_counts,
            target_bit_counts=targets.bit_counts,
            limits=state.limits,
            level_count=len(levels),
            levels=levels,
            table_size=self.table_size,
            min_overlaps=min_overlaps,
        )

        def mark_candidates(batch: Batch, max_pair_count: int) -> None:
            work = BLOCK_SIZE * self.depth / 1000
            launch_strided(self.device, mark_overlaps, max_pair_count * BLOCK_TILES, batch, panels, work=work)

        return Filter(mark_candidates=mark_candidates, acceptance=Acceptance(mode=ACCEPT_ALL))

    def measure_pairs(
        self, queries: BitsLayout, targets: BitsLayout, query_positions: Array, target_positions: Array
    ) -> Array:
        reduced, step = self.device.empty(len(query_positions), np.float64), max(1, self.max_batch_edges // self.depth)
        for start in range(0, len(reduced), step):
            part = slice(start, start + step)
            left, right = query_positions[part], target_positions[part]
            shared_words = queries.words[left >> 5, :, left & 31] & targets.words[right >> 5, :, right & 31]
            overlaps = count_bits(shared_words.view(np.uint32))
            differences = queries.bit_counts[left] + targets.bit_counts[right] - 2 * overlaps
            with np.errstate(invalid="ignore", divide="ignore"):
                reduced[part] = self.metric.formula(overlaps.astype(np.int64), differences, self.width)
        return reduced

    def measure_edges(self, queries: BitsLayout, targets: BitsLayout, edges: KernelEdges) -> Array:
        """The metric's formula works on whole arrays, so this waits for the edge count."""
        edge_list = edges.edge_list
        edge_count = int(edge_list.count[0])
        return self.measure_pairs(queries, targets, edge_list.queries[:edge_count], edge_list.targets[:edge_count])
