"""The time condition on lanes. It is exact in both forms that `TIME` selects.

Integer times are compared with limits that saturate, so nothing overflows. Float times take the defining subtraction,
whose rounding is monotonic: a test of ranges therefore never contradicts a test of the times in them.
"""

from typing import Any

from numpy import float64

from gpudbscan.kernels.runtime.lanes import Lanes, Mask, Pointer, ballot, int64, view
from gpudbscan.kernels.runtime.records import Record, Untyped
from gpudbscan.kernels.runtime.variant import FLOAT_TIME, TIME

MIN_INT64, MAX_INT64 = -(2**63), 2**63 - 1


class TimeThreshold(Record):
    ticks: int = 0  # for INTEGER_TIME
    value: float = 0.0  # for FLOAT_TIME


def view_times(times: Untyped) -> Pointer:
    return view(times, float64) if TIME == FLOAT_TIME else view(times, int64)


def find_overlapping_ranges(threshold: TimeThreshold, starts: Lanes, ends: Lanes, start: Any, end: Any) -> Mask:
    """Return the lanes that start at most `threshold` after `end`, and end at most `threshold` before `start`."""
    if TIME == FLOAT_TIME:
        return ballot((starts - end <= threshold.value) & (start - ends <= threshold.value))
    latest = min(end, MAX_INT64 - threshold.ticks) + threshold.ticks
    earliest = max(start, MIN_INT64 + threshold.ticks) - threshold.ticks
    return ballot((starts <= latest) & (ends >= earliest))
