"""Read `times` from any library as a column of dates, durations or numbers, without rounding a date or an integer."""

import datetime
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import (
    Array,
    decode_arrow_dictionary,
    get_array_module,
    is_library_instance,
    to_array,
    use_device_of,
)
from gpudbscan.inputs.groups import is_missing
from gpudbscan.inputs.precision import MAX_EXACT_INTEGER
from gpudbscan.inputs.validation import check_column_shape

MIN_INT64, MAX_INT64 = -(2**63), 2**63 - 1  # NumPy's NaT is the minimum
NANOSECONDS_PER_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
NANOSECONDS_PER_UNIT |= {"D": 86_400 * 10**9, "W": 7 * 86_400 * 10**9}
NAIVE_DATES, ZONED_DATES = "dates without a time zone", "dates with a time zone"
DURATIONS, NUMBERS = "durations", "numbers"
EPOCH = datetime.datetime(1970, 1, 1)
MICROSECOND = datetime.timedelta(microseconds=1)


class TimeColumn(NamedTuple):
    values: Array  # datetime64, timedelta64 or numbers, none of them missing. It may share memory with the input
    has_time_zone: bool = False  # if so, the dates are in UTC

    @property
    def kind(self) -> str:
        """Only times of one kind can be compared."""
        dates = ZONED_DATES if self.has_time_zone else NAIVE_DATES
        return {"M": dates, "m": DURATIONS}.get(self.values.dtype.kind, NUMBERS)


def read_time_column(times: Any, row_count: int) -> TimeColumn:
    """Validate `times`. Numbers on a GPU stay there."""
    if isinstance(times, TimeColumn):
        return times
    values, has_time_zone = convert_library_column(times)
    check_column_shape("times", values, row_count)
    if values.dtype.kind == "O":
        values, has_time_zone = convert_objects(values.tolist())
    elif values.dtype.kind not in "Mmiuf":
        raise make_type_error("text" if values.dtype.kind in "SUT" else f"dtype {values.dtype}")
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    with use_device_of(values):
        check_time_values(values)
    if values.dtype.kind in "Mm":
        values = convert_calendar_unit(values)
        get_tick_nanoseconds("times", values.dtype)
    return TimeColumn(values=values, has_time_zone=has_time_zone)


def convert_library_column(times: Any) -> TimeColumn:
    """Missing values are checked first, since a library may convert integers that have any to floats."""
    if isinstance(times, list | tuple):
        return TimeColumn(values=np.array(times, dtype=object))
    if np.ma.isMaskedArray(times):
        check_none_missing(np.ma.getmaskarray(times))
        return TimeColumn(values=np.ma.getdata(times))
    if is_library_instance(times, "polars", "Series"):
        check_none_missing(times.is_null().to_numpy())
        return TimeColumn(values=times.to_numpy(), has_time_zone=bool(getattr(times.dtype, "time_zone", None)))
    if is_library_instance(times, "pyarrow", "Array") or is_library_instance(times, "pyarrow", "ChunkedArray"):
        times = decode_arrow_dictionary(times)
        check_none_missing(np.asarray(times.is_null()))
        return TimeColumn(values=np.asarray(times), has_time_zone=bool(getattr(times.type, "tz", None)))
    dtype: Any = getattr(times, "dtype", None)
    if is_library_instance(dtype, "pandas", "ArrowDtype"):
        return convert_library_column(getattr(times, "array", times).__arrow_array__())
    if is_library_instance(dtype, "pandas", "DatetimeTZDtype"):
        return TimeColumn(values=times.to_numpy(dtype.base), has_time_zone=True)
    if hasattr(times, "isna") and not isinstance(dtype, np.dtype) and times.ndim == 1:
        check_none_missing(np.asarray(times.isna()))
    return TimeColumn(values=to_array(times))


def make_type_error(description: str) -> TypeError:
    advice = "; parse it first, as with pandas.to_datetime" if description == "text" else ""
    return TypeError(f"times must hold dates, durations or numbers; got {description}{advice}")


def check_none_missing(missing_mask: Array) -> None:
    if missing_mask.any():
        advice = "drop that row, or give it a time"
        raise InvalidValueError("times is missing", row=int(missing_mask.argmax()), advice=advice)


def check_time_values(values: Array) -> None:
    """Valid values need no temporary array."""
    xp, kind = get_array_module(values), values.dtype.kind
    if kind in "Mm" and values.view(np.int64).min() == MIN_INT64:
        check_none_missing(np.isnat(values))
    if kind == "f" and not max(-float(values.min()), float(values.max())) < np.inf:
        check_none_missing(xp.isnan(values))
        row = int(xp.abs(values).argmax())
        raise InvalidValueError("times is infinite in float64", row=row, advice="drop that row, or give it a time")
    if kind == "u" and int(values.max()) > MAX_INT64:
        raise make_range_error(int(values.argmax()), "int64")


def make_range_error(row: int, dtype: Any) -> InvalidValueError:
    advice = "subtract an origin from all times, or use a coarser unit"
    return InvalidValueError(f"times exceeds the range of {dtype}", row=row, advice=advice)


def convert_calendar_unit(values: Any) -> Any:
    """Convert dates in years or months, whose lengths vary, to days."""
    is_calendar_unit = values.dtype.kind == "M" and np.datetime_data(values.dtype)[0] in ("Y", "M")
    return values.astype("M8[D]") if is_calendar_unit else values


def get_tick_nanoseconds(name: str, dtype: np.dtype) -> int:
    """Return the length of one *tick*: the unit of a datetime64 or timedelta64."""
    unit, count = np.datetime_data(dtype)
    if unit not in NANOSECONDS_PER_UNIT:
        raise ValueError(f"{name} must have a unit from nanoseconds to weeks; got dtype {dtype}")
    return NANOSECONDS_PER_UNIT[unit] * count


def get_scalar_kind(value: Any) -> str | None:
    if isinstance(value, datetime.timedelta | np.timedelta64):  # first, since NumPy registers it as an integer
        return DURATIONS
    if isinstance(value, datetime.date | np.datetime64):
        is_zoned = isinstance(value, datetime.datetime) and value.utcoffset() is not None
        return ZONED_DATES if is_zoned else NAIVE_DATES
    return NUMBERS if isinstance(value, Real | Decimal) and not isinstance(value, bool) else None


def count_nanoseconds(value: Any, name: str = "times") -> int:
    """Return the length of a duration, or the time of a date since 1970, as an integer of any size."""
    if hasattr(value, "to_numpy"):  # pandas' scalars have nanoseconds, and convert to UTC
        value = value.to_numpy()
    if isinstance(value, np.generic):
        value = convert_calendar_unit(value)
        return int(value.astype(np.int64)) * get_tick_nanoseconds(name, value.dtype)
    if isinstance(value, datetime.datetime):
        value = value.replace(tzinfo=None) - EPOCH - (value.utcoffset() or datetime.timedelta())
    elif isinstance(value, datetime.date):
        value = value - EPOCH.date()
    return int(value // MICROSECOND) * 1000


def convert_objects(values: list[Any]) -> TimeColumn:
    check_none_missing(np.fromiter(map(is_missing, values), bool, len(values)))
    kinds = list(map(get_scalar_kind, values))
    if None in kinds:
        value = values[kinds.index(None)]
        raise make_type_error("text" if isinstance(value, str | bytes) else f"a value of type {type(value).__name__}")
    if len(set(kinds)) > 1:
        row = next(row for row, kind in enumerate(kinds) if kind != kinds[0])
        raise InvalidValueError(f"times mixes {kinds[0]} and {kinds[row]}", row=row, advice="convert them to one kind")
    if kinds[0] == NUMBERS:
        return TimeColumn(values=convert_numbers(values))
    ticks, unit = list(map(count_nanoseconds, values)), "ns"
    if not any(tick % 1000 for tick in ticks):  # microseconds have the range of every Python date
        ticks, unit = [tick // 1000 for tick in ticks], "us"
    dtype = np.dtype(f"{'m8' if kinds[0] == DURATIONS else 'M8'}[{unit}]")
    return TimeColumn(values=convert_integers(ticks, dtype), has_time_zone=kinds[0] == ZONED_DATES)


def convert_numbers(values: list[Any]) -> np.ndarray:
    """Return int64 if every value is an integer or a whole decimal, and else float64, which must round no integer."""
    integer_mask = np.fromiter(map(is_exact_integer, values), bool, len(values))
    if integer_mask.all():
        return convert_integers(list(map(int, values)), np.dtype(np.int64))
    numbers = np.array(values, np.float64)
    for row in np.flatnonzero(integer_mask & (np.abs(numbers) >= MAX_EXACT_INTEGER)).tolist():
        if int(values[row]) != numbers[row].item():
            raise make_range_error(row, "the integers in float64")
    return numbers


def is_exact_integer(value: Any) -> bool:
    if isinstance(value, Decimal):
        return value.is_finite() and value == value.to_integral_value()
    return isinstance(value, Integral)


def convert_integers(integers: list[int], dtype: np.dtype) -> np.ndarray:
    with suppress(OverflowError):
        return np.array(integers, np.int64).view(dtype)
    raise make_range_error(
        next(row for row, value in enumerate(integers) if not MIN_INT64 <= value <= MAX_INT64), dtype
    )
