"""A subset of the points, with the per-row data that travels with it between tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpudbscan.inputs.times import TimeRule, Times


class Partition(NamedTuple):
    X: np.ndarray
    ids: np.ndarray  # int64: each point's row index in the input; for cores, its component ID or cluster label
    weights: np.ndarray | None = None  # in fixed point
    group: np.ndarray | None = None
    times: np.ndarray | None = None  # `Times.values`

    @property
    def row_count(self) -> int:
        return len(self.ids)

    def slice_rows(self, rows: slice) -> "Partition":
        return Partition(**{name: array[rows] for name, array in self._asdict().items() if array is not None})

    def take_rows(self, rows: np.ndarray) -> "Partition":
        weights = None if self.weights is None else self.weights.take(rows)
        return self.take_rows_with_ids(rows, self.ids.take(rows))._replace(weights=weights)

    def take_rows_with_ids(self, rows: np.ndarray, ids: np.ndarray) -> "Partition":
        """Return `rows` under new `ids` and without weights, which matter only until the cores are known."""
        group = None if self.group is None else self.group.take(rows)
        times = None if self.times is None else self.times.take(rows)
        return Partition(X=self.X.take(rows, axis=0), ids=ids, group=group, times=times)

    def get_times(self, rule: TimeRule | None) -> Times | None:
        return rule and Times(values=self.times, rule=rule)


def concatenate_partitions(partitions: Sequence[Partition]) -> Partition:
    first = partitions[0]
    if len(partitions) == 1:
        return first
    fields = [field for field in Partition._fields if getattr(first, field) is not None]
    return Partition(**{field: np.concatenate([getattr(other, field) for other in partitions]) for field in fields})
