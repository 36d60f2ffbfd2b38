"""The time condition of the neighbor rule: `abs(t[i] - t[j]) <= time_eps`.

Dates, durations and integers are int64 *ticks*, and `time_eps` is rounded down to whole ticks, which changes no
comparison. Other numbers are float64. Only these values decide a pair. *Time coordinates* are rounded, and serve to
order and to partition the rows.
"""

import math
import re
from collections.abc import Sequence
from fractions import Fraction
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import Array, get_array_module, get_value_range, take_rows, to_host, use_device_of
from gpudbscan.inputs.time_columns import (
    DURATIONS,
    MAX_INT64,
    MIN_INT64,
    NANOSECONDS_PER_UNIT,
    NUMBERS,
    TimeColumn,
    count_nanoseconds,
    get_scalar_kind,
    get_tick_nanoseconds,
    make_range_error,
    read_time_column,
)

UNIT_NAMES = {
    "ns": "ns nanosecond nanoseconds",
    "us": "us µs μs microsecond microseconds",
    "ms": "ms millisecond milliseconds",
    "s": "s sec secs second seconds",
    "m": "m min mins minute minutes",
    "h": "h hr hrs hour hours",
    "D": "d day days",
    "W": "w week weeks",
}
NANOSECONDS_BY_NAME = {name: NANOSECONDS_PER_UNIT[unit] for unit, names in UNIT_NAMES.items() for name in names.split()}
DURATION_TERM = re.compile(r"((?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:[eE][-+]?\d{1,2})?)\s*([^\W\d]+)\s*")
SAMPLE_SIZE = 256
MAX_WINDOW_COUNT = 2**16  # across most times: more would leave too few bits of a sort key for the other axes
MAX_COORDINATE = 2**29  # so that a coordinate's rounding error is below 1e-6, and its window number fits an int32


class TimeRule(NamedTuple):
    """What all the times of one fit share."""

    dtype: np.dtype  # what the values stand for: datetime64 or timedelta64 with its unit, int64, or float64
    has_time_zone: bool
    time_eps: Any  # as given
    threshold: Any  # `time_eps` as an int of ticks, or as a float
    origin: Any  # a typical value: its time coordinate is 0
    window: float  # the unit of time coordinates. It exceeds `threshold` by more than their rounding errors

    def are_within_threshold(self, left: Array, right: Array) -> Array:
        """Return the mask of the pairs of values that pass. The two arrays broadcast."""
        xp = get_array_module(left)
        if self.dtype.kind == "f":
            with np.errstate(over="ignore"):
                return xp.abs(left - right) <= self.threshold
        gaps = xp.maximum(left, right).view(np.uint64) - xp.minimum(left, right).view(np.uint64)
        return gaps <= np.uint64(self.threshold)


class Times(NamedTuple):
    values: Array  # int64 or float64, on either kind of device
    rule: TimeRule

    def take_rows(self, rows: Array) -> "Times":
        return self._replace(values=take_rows(self.values, rows))

    def to_plain_data(self) -> dict[str, Any]:
        """Return a form whose pickle names none of this package's classes."""
        return {"values": to_host(self.values), "rule": self.rule._asdict()}

    @classmethod
    def from_plain_data(cls, plain: dict[str, Any]) -> "Times":
        return cls(values=plain["values"], rule=TimeRule(**plain["rule"]))

    def to_column(self) -> TimeColumn:
        dtype = self.rule.dtype
        values = to_host(self.values).view(dtype) if dtype.kind in "Mm" else self.values
        return TimeColumn(values=values, has_time_zone=self.rule.has_time_zone)

    def compute_coordinates(self) -> Array:
        """Return a float64 for each row. Those of two neighbors differ by less than 1.

        Clipping keeps the order and never widens a gap. It also keeps the subtraction from overflowing.
        """
        origin, reach = self.rule.origin, MAX_COORDINATE * self.rule.window
        if self.rule.dtype.kind == "f":
            reach = min(reach, 1e307)
            lower, upper = origin - reach, origin + reach
        else:
            reach = min(int(reach), 2**62)
            lower, upper = max(origin - reach, MIN_INT64), min(origin + reach, MAX_INT64)
        offsets = self.values.clip(lower, upper)
        offsets -= origin
        return offsets / self.rule.window

    def compute_window_numbers(self) -> Array:
        """Return an int64 for each row, from 1 to below 2**32 - 1. Those of two neighbors differ by at most 1."""
        return get_array_module(self.values).floor(self.compute_coordinates()).astype(np.int64) + 2**31


def check_times_given_together(times: Any, time_eps: Any) -> None:
    if times is None and time_eps is not None:
        raise ValueError(f"time_eps={time_eps!r} needs times, with one time for each row of X")
    if time_eps is None and times is not None:
        raise ValueError("times needs time_eps, the greatest time between two neighbors")


def encode_times(times: Any, time_eps: Any, row_count: int) -> Times:
    """Validate both arguments. The result shares no memory with `times`."""
    check_times_given_together(times, time_eps)
    column = read_time_column(times, row_count)
    return encode_column(column, make_time_rule([sample_time_column(column)], time_eps))


def encode_query_times(training_times: Times | None, times: Any, row_count: int) -> Times | None:
    """Return the queries' times under the fit's rule, or under a new one if they have a finer unit."""
    if (times is None) != (training_times is None):
        raise ValueError("predict needs times if the fit had times, and only then")
    if training_times is None:
        return None
    column, rule = read_time_column(times, row_count), training_times.rule
    training_kind = TimeColumn(values=np.empty(0, rule.dtype), has_time_zone=rule.has_time_zone).kind
    if column.kind != training_kind:
        raise TypeError(f"times must be {training_kind}, as in the fit; got {column.kind}")
    dtype = find_common_dtype([rule.dtype, column.values.dtype])
    if dtype != rule.dtype:
        sampled_column = training_times.to_column() if len(training_times.values) else column
        rule = make_time_rule([sample_time_column(sampled_column)], rule.time_eps, dtype)
    return encode_column(column, rule)


def convert_training_times(times: Times, rule: TimeRule) -> Times:
    """Return a fit's times under the rule that `encode_query_times` chose."""
    if rule.dtype == times.rule.dtype:
        return times
    try:
        return encode_column(times.to_column(), rule)
    except InvalidValueError:
        advice = f"convert times to {times.rule.dtype}"
        raise ValueError(f"times is {rule.dtype}, which cannot hold the fit's times exactly; {advice}") from None


def sample_time_column(column: TimeColumn) -> TimeColumn:
    step = max(1, len(column.values) // SAMPLE_SIZE)
    with use_device_of(column.values):
        return column._replace(values=to_host(column.values[::step].copy()))


def find_common_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    """Return the dtype in which times of one kind are compared."""
    if dtypes[0].kind in "Mm":
        return np.result_type(*dtypes)
    return np.dtype(np.float64 if any(dtype.kind == "f" for dtype in dtypes) else np.int64)


def convert_time_samples(samples: Sequence[TimeColumn], dtype: np.dtype) -> np.ndarray:
    """Return `Times.values` for all `samples`, unchecked: `encode_column` refuses a row that overflows here."""
    if dtype.kind not in "Mm":
        return np.concatenate([sample.values.astype(dtype) for sample in samples])
    return np.concatenate(
        [sample.values.view(np.int64) * get_tick_ratio(sample.values.dtype, dtype) for sample in samples]
    )


def get_tick_ratio(coarse_dtype: np.dtype, fine_dtype: np.dtype) -> int:
    return get_tick_nanoseconds("times", coarse_dtype) // get_tick_nanoseconds("times", fine_dtype)


def make_time_rule(samples: Sequence[TimeColumn], time_eps: Any, dtype: np.dtype | None = None) -> TimeRule:
    """`samples` has one from each chunk of the input. By default the rule takes their common dtype."""
    if len(kinds := sorted({sample.kind for sample in samples})) > 1:
        raise TypeError(f"times mixes {' and '.join(kinds)}; convert them to one kind")
    if dtype is None:
        dtype = find_common_dtype([sample.values.dtype for sample in samples])
    threshold = parse_time_eps(time_eps, dtype)
    values = np.sort(convert_time_samples(samples, dtype))
    decile = len(values) // 10
    lowest, lower, origin, upper, highest = values[[0, decile, len(values) // 2, -1 - decile, -1]].tolist()
    spread = (upper - lower) or (highest - lowest)
    window = max(threshold * (1 + 1e-5), min(spread / MAX_WINDOW_COUNT, 1e300), 1e-290 if dtype.kind == "f" else 0.5)
    return TimeRule(
        dtype=dtype,
        has_time_zone=samples[0].has_time_zone,
        time_eps=time_eps,
        threshold=threshold,
        origin=origin,
        window=window,
    )


def encode_column(column: TimeColumn, rule: TimeRule) -> Times:
    """Copy `column` in the rule's dtype. Raise if a date or an integer would change."""
    values, dtype = column.values, rule.dtype
    with use_device_of(values):
        if dtype.kind in "Mm":
            factor = get_tick_ratio(values.dtype, dtype)
            values = values.view(np.int64)
            if factor > 1:
                check_magnitudes(values, MAX_INT64 // factor, dtype)
            return Times(values=values * factor, rule=rule)
        if dtype.kind == "f" and values.dtype.kind != "f":
            check_magnitudes(values, 2**53, "the integers in float64")
        return Times(values=values.astype(dtype, order="C"), rule=rule)


def check_magnitudes(integers: Array, max_magnitude: int, dtype: Any) -> None:
    minimum, maximum = get_value_range(integers) if len(integers) else (0, 0)
    if max(-minimum, maximum) > max_magnitude:
        raise make_range_error(int(integers.argmax() if maximum > max_magnitude else integers.argmin()), dtype)


def parse_duration(text: str) -> int:
    """Return the whole nanoseconds in text such as "5 min" or "1h 30min"."""
    terms, position, stripped = [], 0, text.strip()
    while match := DURATION_TERM.match(stripped, position):
        if match[2] == "M" or match[2].lower() not in NANOSECONDS_BY_NAME:  # "M" may mean months
            break
        terms.append(Fraction(match[1]) * NANOSECONDS_BY_NAME[match[2].lower()])
        position = match.end()
    if not terms or position < len(stripped):
        raise ValueError(
            f"time_eps must be a duration such as '5 min', in ns, us, ms, s, min, h, days or weeks; got {text!r}"
        )
    return math.floor(sum(terms))


def parse_time_eps(time_eps: Any, dtype: np.dtype) -> Any:
    """Return `TimeRule.threshold` for times of `dtype`."""
    kind = DURATIONS if isinstance(time_eps, str) else get_scalar_kind(time_eps)
    if kind not in (DURATIONS, NUMBERS):
        raise TypeError(f"time_eps must be a number, a timedelta, or text such as '5 min'; got {time_eps!r}")
    if time_eps != time_eps:
        raise ValueError(f"time_eps must not be missing; got {time_eps!r}")
    if kind == NUMBERS:
        if dtype.kind in "Mm" and time_eps != 0:
            raise TypeError(
                f"times holds {'dates' if dtype.kind == 'M' else 'durations'}, so time_eps needs a unit, "
                f"as in '5 min' or a timedelta; got {time_eps!r}"
            )
        amount = int(time_eps) if isinstance(time_eps, Integral) else float(time_eps)
    else:
        amount = parse_duration(time_eps) if isinstance(time_eps, str) else count_nanoseconds(time_eps, "time_eps")
        if dtype.kind not in "Mm":
            raise TypeError(f"times holds numbers, so time_eps must be a number in their unit; got {time_eps!r}")
        amount //= get_tick_nanoseconds("times", dtype)
    if not 0 <= amount <= (1e300 if dtype.kind == "f" else MAX_INT64):
        limit = "1e300" if dtype.kind == "f" else f"2**63 - 1 units of {dtype}"
        raise ValueError(f"time_eps must be from 0 to {limit}; got {time_eps!r}")
    return float(amount) if dtype.kind == "f" else math.floor(amount)
