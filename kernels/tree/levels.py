"""Cut sorted keys into tiles, and each level's items into the nodes of the next, without a host round trip.

A level is cut in *groups*, one per item of a launch. A group of the first level is a chunk of keys, and a group of any
other level takes the runs of 32 groups below it, so the host knows each launch's size. The launch that has a single
group continues to the root.
"""

from gpudbscan.kernels.runtime.lanes import (
    LANES,
    ballot,
    distribute_range,
    fetch_add,
    find_highest_bit,
    find_last_lane,
    load,
    popcount,
    reduce_max,
    store_scalar,
    sync_lanes,
)
from gpudbscan.kernels.runtime.records import Int32s, Int64s, Record
from gpudbscan.kernels.tree.layout import Tree, sum_prefix

MIN_MEAN_RUN_LENGTH = 4  # enforced, so that the host can size the arrays before it knows the runs
RUN_SLACK = 8  # runs by which a group may be ahead of that mean
MAX_LEVELS = 24
OVERFULL_CELL_ROWS = 8 * LANES  # a Morton cell with more rows is worth ordering at a finer scale


class Runs(Record):
    """One level's runs, before they are numbered consecutively."""

    group_count: int
    capacity: int  # runs in a group
    starts: Int32s  # group_count x capacity: each run's first key, or first item of the level below
    counts: Int32s  # for each group, with 32 elements of padding


class Levels(Record):
    keys: Int64s  # sorted
    has_strengths: int  # whether the keys hold boundary strengths, as `refinement` leaves them, and not codes
    key_count: int
    row_bits: int
    chunk_size: int
    first_child: Int32s  # as in `Tree`
    first_keys: Int64s  # for each item
    stops: Int64s  # MAX_LEVELS: the end of each level's items; 0 above the root
    overfull_tile_count: Int64s  # one word: the tiles that lie in overfull cells


def get_run_capacity(length: int) -> int:
    """On the host: the most runs that `cut_runs` makes of `length` keys."""
    return length // MIN_MEAN_RUN_LENGTH + RUN_SLACK + 2


def cut_runs(levels: Levels, level: int, start: int, stop: int, runs: Runs, group: int) -> None:
    """Cut a range of keys into runs of at most 32, each time at the coarsest Morton boundary among the next 32."""
    keys, index, run_count, overfull_count = levels.first_keys if level else levels.keys, start, 0, 0
    while index < stop:
        runs.starts[group * runs.capacity + run_count] = index
        run_count += 1
        if index + LANES >= stop:
            break
        shift = find_highest_bit(keys[index] ^ keys[index + LANES])
        if (run_count - RUN_SLACK) * MIN_MEAN_RUN_LENGTH > index - start:
            index += LANES
        elif levels.has_strengths:
            strengths = load(keys, index + 1) >> levels.row_bits
            index += 1 + find_last_lane(ballot(strengths == reduce_max(strengths)))
        elif shift >= levels.row_bits:
            index += popcount(ballot(load(keys, index) < keys[index + LANES] >> shift << shift))
        else:
            if level == 0 and index + OVERFULL_CELL_ROWS < levels.key_count:
                overfull_count += (keys[index] ^ keys[index + OVERFULL_CELL_ROWS]) >> levels.row_bits == 0
            index += LANES
    if overfull_count:
        fetch_add(levels.overfull_tile_count, 0, overfull_count)
    store_scalar(runs.counts, group, run_count)


def number_runs(levels: Levels, level: int, runs: Runs, first_group: int) -> tuple[int, int]:
    """Make items of the runs of up to 32 groups, and return their range."""
    keys = levels.first_keys if level else levels.keys
    start = stop = (levels.stops[level - 1] if level else 0) + sum_prefix(runs.counts, first_group)
    for group in range(first_group, min(first_group + LANES, runs.group_count)):
        run_count = runs.counts[group]
        for run in distribute_range(0, run_count):
            first_child = runs.starts[group * runs.capacity + run]
            levels.first_child[stop + run] = first_child
            levels.first_keys[stop + run] = keys[first_child]
        sync_lanes()
        stop += run_count
    if first_group + LANES >= runs.group_count:
        store_scalar(levels.stops, level, stop)
    return start, stop


def cut_level(group: int, levels: Levels, level: int, runs_below: Runs, runs: Runs) -> None:
    """Stage: cut one group of a level. The first level has no `runs_below`."""
    start, stop = group * levels.chunk_size, min(levels.key_count, (group + 1) * levels.chunk_size)
    if level:
        start, stop = number_runs(levels, level - 1, runs_below, group * LANES)
    while True:
        cut_runs(levels, level, start, stop, runs, group)
        if runs.group_count > 1:
            return
        start, stop = number_runs(levels, level, runs, 0)
        if level and stop - start == 1:  # the root is a node even where there is one tile
            return
        level += 1


def link_children(node: int, tree: Tree) -> None:
    """Stage: count a node's children, and give them their positions. The root also sets up the sentinel."""
    first_child = tree.first_child[node]
    child_count = (node if node == tree.root else tree.first_child[node + 1]) - first_child
    tree.child_counts[node] = child_count
    for lane in distribute_range(0, child_count):
        tree.positions[first_child + lane] = (node - tree.tile_count) * LANES + lane
    if node == tree.root:
        tree.first_child[node + 1] = node
        tree.positions[node] = (node + 1 - tree.tile_count) * LANES
