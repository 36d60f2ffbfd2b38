"""Build the tree: sort the rows, cut them into tiles and nodes, and fill in coordinates and boxes.

Unless cells are overfull, it synchronizes with the device once, to read the size of each level.
"""

import math

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.base import get_time_type
from gpudbscan.index.tree.ordering import Ordering, make_keys
from gpudbscan.index.tree.refinement import refine_ordering
from gpudbscan.inputs.arrays import Array, to_host
from gpudbscan.inputs.times import Times
from gpudbscan.kernels.rows import Rows
from gpudbscan.kernels.runtime.lanes import LANES
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.kernels.tree import filling
from gpudbscan.kernels.tree.filling import TileSource
from gpudbscan.kernels.tree.layout import Tree
from gpudbscan.kernels.tree.levels import MAX_LEVELS, Levels, Runs, cut_level, get_run_capacity, link_children
from gpudbscan.kernels.tree.time_ranges import fill_times

CUT_CHUNK_SIZES = 512, 4096  # the range of keys in one group. A tile never crosses groups, so small ones add tiles
OVERFULL_TILE_COUNT, EXTENTS, SUMMARY_SIZE = (
    MAX_LEVELS,
    MAX_LEVELS + 1,
    MAX_LEVELS + 3,
)  # the words after `Levels.stops`


def cut_levels(device: Device, ordering: Ordering, summary: Array, has_strengths: bool) -> Array:
    """Queue the cutting of all levels, which writes to `summary`, and return `Tree.first_child`."""
    key_count = len(ordering.keys)
    chunk_size = device.choose_chunk_size(key_count, *CUT_CHUNK_SIZES)
    group_count, capacity = -(-key_count // chunk_size), get_run_capacity(min(chunk_size, key_count))
    all_runs = []
    while True:
        starts, counts = device.empty(group_count * capacity, np.int32), device.empty(group_count + LANES, np.int32)
        all_runs.append(Runs(group_count=group_count, capacity=capacity, starts=starts, counts=counts))
        if group_count == 1:
            break
        group_count, capacity = -(-group_count // LANES), get_run_capacity(min(group_count, LANES) * capacity)
    # The levels above the last launch's first shrink geometrically, down to single nodes.
    item_capacity = sum(runs.group_count * runs.capacity for runs in all_runs) + capacity + 4 * MAX_LEVELS
    levels = Levels(
        keys=ordering.keys,
        has_strengths=has_strengths,
        key_count=key_count,
        row_bits=ordering.row_bits,
        chunk_size=chunk_size,
        first_child=device.empty(item_capacity, np.int32),
        first_keys=device.empty(item_capacity, np.int64),
        stops=summary,
        overfull_tile_count=summary[OVERFULL_TILE_COUNT:],
    )
    for level, runs in enumerate(all_runs):
        device.launch(cut_level, range(runs.group_count), levels, level, all_runs[level - 1], runs, work=3)
    return levels.first_child


class Tiling:
    """A tree's shape, which does not depend on the type of its coordinates; and its `tree`, once that is filled."""

    tree: Tree

    def __init__(self, device: Device, rows: Rows, radius: float, times: Times | None = None) -> None:
        self.device, self.row_count, self.times = device, rows.row_count, times
        summary = device.xp.zeros(SUMMARY_SIZE, np.int64)
        ordering = make_keys(device, rows, radius, extents=summary[EXTENTS:].view(np.float64), times=times)
        ordering = ordering._replace(keys=device.sort_morton_keys(ordering.keys, ordering.row_bits))
        self.first_child = cut_levels(device, ordering, summary, has_strengths=False)
        self.keys: Array | None = ordering.keys
        self.row_bits, self.medians = ordering.row_bits, ordering.medians

        host_summary = to_host(summary)
        self.extent, self.trimmed_extent = host_summary[EXTENTS:].view(np.float64).tolist()
        if host_summary[OVERFULL_TILE_COUNT] ** 2 > 16 * host_summary[0]:  # their pairs could outweigh all other work
            refine_ordering(device, ordering)
            summary.fill(0)
            self.first_child = cut_levels(device, ordering, summary, has_strengths=True)
            host_summary = to_host(summary)
        level_stops = [stop for stop in host_summary[:MAX_LEVELS].tolist() if stop]
        self.height, self.item_count = len(level_stops) - 1, level_stops[-1]
        self.tiles, self.leaves = range(level_stops[0]), range(level_stops[0], level_stops[1])
        self.nodes = range(level_stops[0], self.item_count)
        if len(self.tiles) * LANES >= 2**31:
            raise ValueError(
                f"these {rows.row_count:,} rows need more than 2**31 slots; pass max_memory, to partition them"
            )
        self.child_counts = self.allocate_per_item(np.int32)
        self.point_counts = self.allocate_per_item(np.int32)
        self.positions = self.allocate_per_item(np.int32)
        self.slot_rows = self.allocate_per_slot(np.int32)
        self.is_filled = False

    def allocate_per_item(self, dtype: type) -> Array:
        return self.device.empty(self.item_count + LANES, dtype)  # a lane load may overhang the last item

    def allocate_per_slot(self, dtype: type) -> Array:
        return self.device.empty(len(self.tiles) * LANES, dtype)

    def allocate_per_row(self) -> Array:
        """Return an int64 for each row. The first call reuses the keys, because fresh memory is slow to touch."""
        keys, self.keys = self.keys, None
        return self.device.empty(self.row_count, np.int64) if keys is None else keys

    def make_arrival_counters(self) -> Array:
        """Return the zeros that `layout.finish_node` needs."""
        return self.device.xp.zeros(len(self.nodes), np.int64)

    def measure_max_coordinate(self) -> float:
        """Return the largest magnitude of a stored coordinate, from the root's box. This synchronizes the device."""
        sentinel_boxes = to_host(self.tree.boxes[-2 * self.tree.dim * LANES :])
        return float(abs(sentinel_boxes[::LANES]).max())

    def fill(self, rows: Rows, variant: Variant, clamp_limit: float = math.inf) -> None:
        """Store the coordinates of `rows` in the variant's type. With a `clamp_limit`, center and clamp them."""
        device, dim = self.device, rows.dim
        vars(self).pop("tree", None)  # free any earlier coordinates first
        self.tree = tree = Tree(
            dim=dim,
            tile_count=len(self.tiles),
            leaf_stop=self.leaves.stop,
            root=self.item_count - 1,
            first_child=self.first_child,
            child_counts=self.child_counts,
            point_counts=self.point_counts,
            positions=self.positions,
            rows=self.slot_rows,
            near_clamp=device.empty(len(self.tiles), np.uint8),
            points=device.empty(len(self.tiles) * dim * LANES, variant.real),
            boxes=device.empty((len(self.nodes) + 1) * 2 * dim * LANES, variant.real),
            times=self.times and self.allocate_per_slot(np.int64),
            time_ranges=self.times and device.empty((len(self.nodes) + 1) * 2 * LANES, np.int64),
        )
        source = TileSource(
            rows=rows,
            has_keys=self.keys is not None,
            keys=self.keys,
            row_mask=(1 << self.row_bits) - 1,
            is_centered=clamp_limit < math.inf,
            center=self.medians,
            clamp_limit=clamp_limit,
        )
        variant = Variant(dim=variant.dim, real=variant.real, dtype_code=rows.dtype_code)
        if not self.is_filled:
            device.launch(link_children, self.nodes, tree, variant=variant, work=0.02)
        device.launch(filling.fill_tile, self.tiles, tree, source, variant=variant, work=0.05 * dim)
        device.launch(
            filling.fill_nodes, self.leaves, tree, self.make_arrival_counters(), variant=variant, work=0.02 * dim
        )
        if self.times is not None:
            arguments = tree, self.times.values, self.make_arrival_counters()
            time_variant = Variant(real=variant.real, time=get_time_type(self.times))
            device.launch(fill_times, self.leaves, *arguments, variant=time_variant, work=2)
        self.is_filled = True
