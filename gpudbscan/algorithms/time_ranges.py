"""The first and the last time of each cluster. They are reduced on the host, where dates are."""

from typing import Any, NamedTuple

import numpy as np

from gpudbscan.inputs.arrays import Array, iterate_row_blocks, to_host
from gpudbscan.inputs.time_columns import MAX_INT64, MIN_INT64, TimeColumn, read_time_column
from gpudbscan.inputs.times import TimeRule, encode_column


class TimeRanges(NamedTuple):
    starts: np.ndarray  # as `Times.values`, for each cluster
    ends: np.ndarray

    def merge(self, other: "TimeRanges") -> "TimeRanges":
        return TimeRanges(starts=np.minimum(self.starts, other.starts), ends=np.maximum(self.ends, other.ends))


def compute_time_ranges(times: Any, rule: TimeRule, labels: Array, cluster_count: int) -> TimeRanges:
    """`times` and `labels` describe the same rows. A cluster that has none of them gets an empty range."""
    is_float = rule.dtype.kind == "f"
    starts = np.full(cluster_count + 1, np.inf if is_float else MAX_INT64)  # the last element takes label -1
    ends = np.full(cluster_count + 1, -np.inf if is_float else MIN_INT64)
    column = read_time_column(times, len(labels))
    for rows in iterate_row_blocks(column.values):
        values = to_host(encode_column(TimeColumn(values=column.values[rows]), rule).values)
        block_labels = to_host(labels[rows])
        np.minimum.at(starts, block_labels, values)
        np.maximum.at(ends, block_labels, values)
    return TimeRanges(starts=starts[:-1], ends=ends[:-1])
