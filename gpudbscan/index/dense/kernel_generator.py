"""The scan of the generators that run as kernels. Nothing in a round waits for the device.

For each batch, kernels select the pairs of blocks, filter them into a bitmap, verify the candidates and count each
query's edges. A prefix sum and a fill then give a CSR adjacency list of fixed capacity.

A batch with more edges than that takes several windows, and only the device knows how many. So on a GPU, batches are
queued *speculatively*, on the assumption that one window suffices. A batch that overflows yields no edges, and neither
does any after it. The host checks for that once per group of batches, and resumes from the one that overflowed with
*checked* batches, whose edge counts it reads. On the CPU that read is free, and every batch is checked.
"""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.devices.base import SLICE_SECONDS, Device
from gpudbscan.index.base import get_time_type, make_norm_record, make_rows_record, make_time_threshold_record
from gpudbscan.index.dense.edge_generator import BlockLayout, EdgeGenerator, EdgeQuery, UnionFind
from gpudbscan.index.dense.kernel_edges import (
    KernelEdges,
    KernelUnionFind,
    allocate_edge_list,
    get_count_bound,
    launch_strided,
    make_edges,
)
from gpudbscan.index.dense.schedule import Schedule
from gpudbscan.inputs.arrays import Array, get_array_module
from gpudbscan.kernels.dense.adjacency import (
    Adjacency,
    PairSource,
    count_edges,
    fill_adjacency,
    measure_edges,
)
from gpudbscan.kernels.dense.scheduling import (
    BLOCK_SIZE,
    BLOCK_TILES,
    PAIR_FIELDS,
    Batch,
    PointSet,
    QueryState,
    ReachRule,
    TargetRanges,
    select_block_pairs,
    snapshot_queries,
)
from gpudbscan.kernels.dense.verification import ACCEPT_MARKED, Acceptance, VerificationArguments, verify_candidates
from gpudbscan.kernels.formulas import FilterError
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.metrics.metric import ZERO_ROW_REDUCED_DISTANCE, Metric, Points

STATE_BYTES = 128  # for each point: a query's arrays, and the leading coordinates while a layout is built
PAIR_BITMAP_BYTES = BLOCK_SIZE**2 // 8
BITMAP_BYTES_PER_EDGE = 16  # the size of a batch's bitmap, per edge of its capacity
MAX_TURNS = 32  # per round, unless the query blocks are too few to fill a batch: one item counts or fills all turns
FIRST_GROUP_SIZE, MAX_GROUP_SIZE = 8, 256  # speculative batches between two checks


@dataclass(kw_only=True)
class KernelLayout(BlockLayout):
    block_size: int = BLOCK_SIZE
    axis_count: int = 0
    lower_bounds: Array | None = None  # as in `PointSet`
    upper_bounds: Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        groups, zero_row_mask = self.points.group, self.points.zero_row_mask
        self.point_set = PointSet(
            rows=make_rows_record(self.points),
            order=self.order,
            has_groups=groups is not None,
            groups=None if groups is None else pad_to_blocks(groups[self.order]),
            has_zero_rows=zero_row_mask is not None,
            zero_row_flags=None if zero_row_mask is None else pad_to_blocks(zero_row_mask[self.order]),
            axis_count=self.axis_count,
            lower_bounds=self.lower_bounds,
            upper_bounds=self.upper_bounds,
            times=None if self.times is None else pad_to_blocks(self.times, self.times.dtype),
        )


def pad_to_blocks(values: Array, dtype: Any = np.int32) -> Array:
    """Return `values` as `dtype`, padded with zeros to whole blocks."""
    padded = get_array_module(values).zeros(-(-len(values) // BLOCK_SIZE) * BLOCK_SIZE, dtype)
    padded[: len(values)] = values
    return padded


class Filter(NamedTuple):
    """A generator's filter, prepared for one scan."""

    mark_candidates: Callable[[Batch, int], None]  # takes an upper bound on the batch's pair count
    acceptance: Acceptance


class BatchRange(NamedTuple):
    blocks: range
    turns: range
    progress_start: float
    progress_stop: float


class KernelGenerator[Layout: KernelLayout](EdgeGenerator[Layout, KernelEdges]):
    block_size = BLOCK_SIZE
    reach_rule: ReachRule

    def __init__(self, device: Device, metric: Metric, points: Points, panel_row_bytes: int) -> None:
        super().__init__(device, metric)
        layout_bytes = points.X.shape[0] * (STATE_BYTES + panel_row_bytes) + 3 * PAIR_BITMAP_BYTES
        self.max_batch_edges = self.reserve_memory(layout_bytes, min_batch_edges=LANES * BLOCK_SIZE)
        self.max_batch_pairs = BITMAP_BYTES_PER_EDGE * self.max_batch_edges // PAIR_BITMAP_BYTES
        self.norm = make_norm_record(device, metric)

    @abstractmethod
    def create_filter(self, queries: Layout, targets: Layout, query: EdgeQuery, state: QueryState) -> Filter:
        """Prepare the filter for a scan whose first round has this `query`. Each round rewrites `state`."""

    def get_variant(self, queries: Layout, targets: Layout) -> Variant:
        return Variant(
            norm=self.metric.norm,
            periodic=self.metric.period is not None,
            formula=self.metric.raw_formula.kind,
            ratio=self.metric.ratio,
            dtype_code=targets.point_set.rows.dtype_code,
            query_dtype_code=queries.point_set.rows.dtype_code,
        )

    def get_filter_error(self, queries: Layout, targets: Layout) -> FilterError:
        return FilterError()

    def scan(
        self, queries: Layout, targets: Layout, get_query: Callable[[], EdgeQuery], blocks: range | None = None
    ) -> Iterator[KernelEdges]:
        return KernelScan(self, queries, targets, get_query, blocks).iterate_edges()

    def make_source_record(self, queries: Layout, targets: Layout) -> PairSource:
        return PairSource(
            norm=self.norm,
            queries=queries.point_set,
            targets=targets.point_set,
            zero_row_distance=ZERO_ROW_REDUCED_DISTANCE,
        )

    def measure_pairs(self, queries: Layout, targets: Layout, query_positions: Array, target_positions: Array) -> Array:
        return self.measure_edges(queries, targets, make_edges(self.device, query_positions, target_positions))

    def measure_edges(self, queries: Layout, targets: Layout, edges: KernelEdges) -> Array:
        distances = self.device.empty(edges.max_edge_count, np.float64)
        edges.launch_per_edge(
            measure_edges,
            edges.edge_list,
            self.make_source_record(queries, targets),
            distances,
            variant=self.get_variant(queries, targets),
            work=0.004 + targets.point_set.rows.width / 1000,
        )
        return distances

    def create_union_find(self, layout: Layout, weight_sums: Array, max_retained_edges: int) -> UnionFind:
        return KernelUnionFind(self.device, layout.order, weight_sums, max_retained_edges)


class KernelScan:
    """One scan and its buffers, which all its batches share."""

    def __init__(
        self,
        generator: KernelGenerator[Any],
        queries: KernelLayout,
        targets: KernelLayout,
        get_query: Callable[[], EdgeQuery],
        blocks: range | None,
    ) -> None:
        self.device, self.generator, self.get_query = generator.device, generator, get_query
        self.queries, self.targets, self.variant = queries, targets, generator.get_variant(queries, targets)
        if targets.times is not None:
            self.variant = self.variant._replace(time=get_time_type(targets.points.times))
        query = get_query()
        self.schedule = schedule = Schedule(queries, targets, query.upper_only, blocks)
        ranges = self.device.copy_to_device(np.array([schedule.starts, schedule.stops, schedule.origins], np.int32))
        self.ranges = TargetRanges(
            first_block=schedule.blocks.start, starts=ranges[0], stops=ranges[1], origins=ranges[2]
        )
        self.state = self.allocate_state(query)
        self.take_snapshot(query)
        self.filter = generator.create_filter(queries, targets, query, self.state)
        self.verification = VerificationArguments(
            queries=queries.point_set,
            targets=targets.point_set,
            state=self.state,
            acceptance=self.filter.acceptance,
            time_threshold=make_time_threshold_record(targets.points.times),
            norm=generator.norm,
            zero_row_distance=ZERO_ROW_REDUCED_DISTANCE,
        )
        self.allocate_batch_buffers()

    def allocate_state(self, query: EdgeQuery) -> QueryState:
        empty, block_count = self.device.empty, self.queries.block_count
        return QueryState(
            upper_only=query.upper_only,
            is_symmetric=query.is_symmetric,
            has_components=query.component_ids is not None,
            ranks_components=query.ranks_components,
            limits=empty(block_count * BLOCK_SIZE, np.float64),
            component_ids=empty(block_count * BLOCK_SIZE, np.int32),
            filter_error=self.generator.get_filter_error(self.queries, self.targets),
            reach=empty(block_count * BLOCK_SIZE, np.int64),
            accept_reach=empty(block_count * BLOCK_SIZE, np.int64),
            block_reach=empty(block_count, np.float64),
            block_component_ids=empty(block_count, np.int32),
        )

    def allocate_batch_buffers(self) -> None:
        """Arrays that kernels read 32 elements at a time have that many to spare."""
        device, block_count = self.device, len(self.schedule.blocks)
        pair_count = min(self.generator.max_batch_pairs, block_count * max(1, int(self.schedule.turn_counts.max())))
        self.pairs = device.empty(pair_count * PAIR_FIELDS, np.int32)
        self.target_blocks = device.empty(pair_count + LANES, np.int32)
        self.occupancy = device.empty(pair_count * BLOCK_TILES**2 + LANES, np.uint32)
        self.candidates = device.empty(pair_count * PAIR_BITMAP_BYTES // 4, np.uint32)
        has_accepted = self.filter.acceptance.mode == ACCEPT_MARKED
        self.accepted = device.empty(len(self.candidates), np.uint32) if has_accepted else None
        self.counts = device.xp.zeros(1 + min(block_count, pair_count) * BLOCK_SIZE, np.int64)  # the first stays 0
        capacity = min(self.generator.max_batch_edges, pair_count * BLOCK_SIZE**2)
        self.edge_list = allocate_edge_list(device, capacity, count=device.empty(1, np.int64))

    def take_snapshot(self, query: EdgeQuery) -> None:
        blocks = self.schedule.blocks if query.component_ids is None else range(self.queries.block_count)
        self.device.launch(
            snapshot_queries,
            blocks,
            self.queries.point_count,
            query.limits,
            query.component_ids,
            self.generator.reach_rule,
            self.state,
            variant=self.variant,
            work=1.0,
        )

    def iterate_batch_ranges(self) -> Iterator[BatchRange]:
        max_pairs, block_count = self.generator.max_batch_pairs, len(self.schedule.blocks)
        first_turn_count = max(1, self.device.parallelism // (block_count * BLOCK_TILES))  # enough to fill the device
        max_turn_count = min(max_pairs, max(MAX_TURNS, max_pairs // block_count))
        for current in self.schedule.iterate_rounds(first_turn_count, max_turn_count):
            blocks, step = current.blocks, max_pairs // len(current.turns)
            for start in range(0, len(blocks), step):
                yield BatchRange(
                    blocks=blocks[start : start + step],
                    turns=current.turns,
                    progress_start=current.get_progress(start / len(blocks)),
                    progress_stop=current.get_progress((start + step) / len(blocks)),
                )

    def iterate_edges(self) -> Iterator[KernelEdges]:
        device, remaining, pending = self.device, self.iterate_batch_ranges(), deque[BatchRange]()
        is_checked, group_size, snapshot_turn = device.is_synchronous, FIRST_GROUP_SIZE, 0
        while True:
            batch_count = 1 if is_checked else group_size
            pending.extend(islice(remaining, max(0, batch_count - len(pending))))
            if not (group := list(islice(pending, batch_count))):
                return
            # The number from 1 of the batch that overflowed, and then each batch's pair count.
            status, start_time = device.xp.zeros(1 + len(group), np.int64), time.perf_counter()
            for number, batch_range in enumerate(group, start=1):
                if batch_range.turns.start != snapshot_turn:
                    self.take_snapshot(self.get_query())
                    snapshot_turn = batch_range.turns.start
                device.progress.narrow(batch_range.progress_start, batch_range.progress_stop)
                batch = self.make_batch_record(batch_range, pair_count=status[number:])
                offsets = self.find_edges(batch, batch_range.blocks, status)
                if not is_checked:
                    yield self.fill_window(batch, offsets, 0, status, overflow_code=number)
                    continue
                edge_count = 0 if offsets is None else int(offsets[-1])
                for window_start in range(0, edge_count, self.edge_list.capacity):
                    yield self.fill_window(batch, offsets, window_start, status, overflow_code=0)
            finished_count = len(group)
            if is_checked:
                is_checked = device.is_synchronous or 2 * edge_count > self.edge_list.capacity
            elif overflow_number := int(status[0]):
                finished_count, is_checked, group_size = overflow_number - 1, True, FIRST_GROUP_SIZE
            else:  # the check is also when Ctrl-C takes effect, so a group should take about SLICE_SECONDS
                growth = min(4.0, SLICE_SECONDS / (time.perf_counter() - start_time + 1e-9))
                group_size = max(1, min(int(group_size * growth), MAX_GROUP_SIZE))
            for _ in range(finished_count):
                pending.popleft()

    def make_batch_record(self, batch_range: BatchRange, pair_count: Array) -> Batch:
        return Batch(
            first_block=batch_range.blocks.start,
            first_turn=batch_range.turns.start,
            turn_count=len(batch_range.turns),
            pair_count=pair_count,
            pairs=self.pairs,
            target_blocks=self.target_blocks,
            occupancy=self.occupancy,
            candidates=self.candidates,
            accepted=self.accepted,
        )

    def find_edges(self, batch: Batch, blocks: range, status: Array) -> Array | None:
        """Mark a batch's edges in its bitmap, and return their row offsets; None if it is known to have no pairs."""
        device, queries, targets = self.device, self.queries.point_set, self.targets.point_set
        arguments = self.generator.norm, queries, targets, self.state, self.ranges, status, batch
        device.launch(select_block_pairs, blocks, *arguments, variant=self.variant, work=batch.turn_count / 50)
        if not (max_pair_count := get_count_bound(device, batch.pair_count, len(blocks) * batch.turn_count)):
            return None
        self.filter.mark_candidates(batch, max_pair_count)
        max_strip_count = max_pair_count * BLOCK_TILES
        split_bits = min(5, (4 * device.parallelism // max_strip_count >> 1).bit_length())  # 4 units per warp
        launch_strided(
            device,
            verify_candidates,
            max_strip_count << split_bits,
            split_bits,
            batch,
            self.verification,
            variant=self.variant,
            work=2.0,
        )
        tiles = range(len(blocks) * BLOCK_TILES)
        device.launch(count_edges, tiles, batch, self.counts[1:], work=0.02 + batch.turn_count / 100)
        return self.counts[: 1 + len(blocks) * BLOCK_SIZE].cumsum()

    def fill_window(
        self, batch: Batch, offsets: Array, window_start: int, status: Array, overflow_code: int
    ) -> KernelEdges:
        device, query_count = self.device, len(offsets) - 1
        adjacency = Adjacency(
            edges=self.edge_list,
            first_query=batch.first_block * BLOCK_SIZE,
            query_count=query_count,
            offsets=offsets,
            window_start=window_start,
        )
        tiles = range(query_count // LANES)
        edge_count = get_count_bound(device, offsets[-1:], self.edge_list.capacity) if device.is_synchronous else 0
        work = 0.02 + batch.turn_count / 100 + edge_count / len(tiles) / 100
        device.launch(fill_adjacency, tiles, batch, adjacency, overflow_code, status, work=work)
        return KernelEdges(device, self.edge_list, adjacency)
