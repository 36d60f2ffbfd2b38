"""The order in which a scan visits pairs of blocks, for every generator and device.

In each *turn* every query block is paired with one target block, nearest in the layout first. A *round* is a range of
turns, and rounds grow. The state after one round, such as which points are in one component already, lets the later
and larger rounds skip most of their work.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpudbscan.index.dense.edge_generator import BlockLayout


class Round(NamedTuple):
    turns: range
    blocks: range  # covers the query blocks that have a target in these turns
    progress_start: float  # the fractions of the whole query that are done before and after it
    progress_stop: float

    def get_progress(self, fraction: float) -> float:
        return self.progress_start + min(fraction, 1.0) * (self.progress_stop - self.progress_start)


class Schedule:
    """For each query block in `blocks`, the target blocks from `starts` to `stops`, outward from `origins`."""

    def __init__(self, queries: BlockLayout, targets: BlockLayout, upper_only: bool, blocks: range | None) -> None:
        self.blocks = range(queries.block_count) if blocks is None else blocks
        self.query_block_count = queries.block_count
        numbers = np.arange(self.blocks.start, self.blocks.stop)
        key_reach = int(queries.times is not None)  # neighbors may be in adjacent time windows
        lowest_keys, highest_keys = queries.first_keys[numbers] - key_reach, queries.last_keys[numbers] + key_reach
        self.starts = numbers if upper_only else np.searchsorted(targets.last_keys, lowest_keys)
        self.stops = np.searchsorted(targets.first_keys, highest_keys, "right")
        self.origins = np.maximum(np.minimum(numbers, self.stops - 1), self.starts)
        above, below = self.stops - self.origins, self.origins - self.starts
        self.turn_counts = above if upper_only else np.maximum(np.maximum(2 * above - 2, 2 * below + 1), 1)

    def iterate_rounds(self, first_turn_count: int, max_turn_count: int) -> Iterator[Round]:
        turn_stop, total = int(self.turn_counts.max()), int(self.turn_counts.sum())
        start, turn_count, progress = 0, first_turn_count, self.blocks.start / self.query_block_count
        while start < turn_stop:
            stop = min(start + min(turn_count, max_turn_count), turn_stop)
            active = self.blocks.start + np.flatnonzero(self.turn_counts > start)
            done = int(np.minimum(self.turn_counts, stop).sum()) / total
            progress_stop = (self.blocks.start + done * len(self.blocks)) / self.query_block_count
            yield Round(
                turns=range(start, stop),
                blocks=range(int(active[0]), int(active[-1]) + 1),
                progress_start=progress,
                progress_stop=progress_stop,
            )
            start, turn_count, progress = stop, stop if stop < 4 else 3 * stop, progress_stop
