"""Every library's times give the same pairs, and bad ones an error that names the cause."""

import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pytest

import gpudbscan
from gpudbscan.errors import InvalidValueError

TICKS = 1_700_000_000_000_000_001 + np.array([0, 100, 201])
DATES = TICKS.view("M8[ns]")


def count_neighbors(times, time_eps):
    return gpudbscan.neighbor_counts(np.zeros((len(times), 1)), 1, times=times, time_eps=time_eps).tolist()


def make_library_columns(library):
    """Yield the columns of DATES, TICKS and durations, each with a `time_eps` of 100 ticks."""
    module = pytest.importorskip(library)
    if library == "numpy":
        dates, integers = [DATES, DATES.astype(">M8[ns]"), list(DATES), np.ma.array(DATES)], [TICKS.astype(np.uint64)]
        integers.append(TICKS.tolist())
    elif library == "pandas":
        zoned = module.Series(DATES).dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")
        dates = [module.Series(DATES), zoned, module.Index(zoned), zoned.tolist(), zoned.astype("category")]
        dates += [zoned.astype("timestamp[ns, tz=UTC][pyarrow]"), module.Series(DATES - DATES[0]).tolist()]
        integers = [module.Series(TICKS, dtype=dtype) for dtype in ("int64", "Int64", "int64[pyarrow]")]
    elif library == "polars":
        dates = [
            module.Series(DATES),
            module.Series(DATES).dt.replace_time_zone("UTC"),
            module.Series(DATES - DATES[0]),
        ]
        integers = [module.Series(TICKS)]
    else:
        zoned = module.array(TICKS, module.timestamp("ns", "Europe/Paris"))
        dates = [zoned, zoned.dictionary_encode(), module.chunked_array([DATES[:1], DATES[1:]])]
        integers = [module.array(TICKS)]
    yield from ((column, "100 ns") for column in dates)
    yield from ((column, 100.9) for column in integers)


@pytest.mark.parametrize("library", ["numpy", "pandas", "polars", "pyarrow"])
def test_nanoseconds_survive_each_library(library):
    for column, time_eps in make_library_columns(library):
        assert count_neighbors(column, time_eps) == [2, 2, 1], column


@pytest.mark.parametrize("library", ["numpy", "pandas", "polars", "pyarrow"])
def test_a_missing_time_has_its_row(library):
    module, dates = pytest.importorskip(library), np.array(["2024-01-01", "NaT"], "M8[us]")
    if library == "numpy":
        columns = [dates, np.array([0, np.nan]), np.ma.array([0, 1], mask=[0, 1]), [dt.date(2024, 1, 1), None]]
    elif library == "pandas":
        columns = [module.Series(dates).dt.tz_localize("UTC"), module.Series([1, None], dtype="Int64")]
        columns.append([module.Timestamp(0), module.NaT])
    else:
        make_column = module.Series if library == "polars" else module.array
        columns = [make_column([1, None]), make_column([dt.datetime(2024, 1, 1), None])]
    for column in columns:
        with pytest.raises(InvalidValueError, match="times is missing at row 1"):
            count_neighbors(column, 0)


def test_python_dates_compare_as_instants():
    """Clocks in New York skip from 2:00 to 3:00 on this day, and Python's own subtraction ignores that."""
    zone = ZoneInfo("America/New_York")
    times = [dt.datetime(2024, 3, 10, hour, minute, tzinfo=zone) for hour, minute in [(1, 59), (3, 1), (3, 4)]]
    assert count_neighbors(times, dt.timedelta(minutes=2)) == [2, 2, 1]
    assert count_neighbors([dt.date(1, 1, 1), dt.date(1, 1, 2), dt.date(9999, 12, 31)], "1 day") == [2, 2, 1]
    assert count_neighbors(np.array(["2024-02", "2024-03", "2024-04"], "M8[M]"), "29 days") == [2, 2, 1]


@pytest.mark.parametrize(
    "time_eps", ["90s", "1.5 min", " 1m 30 SEC ", "0.025h", "9e4 ms", "90.999 s", np.timedelta64(9, "10s")]
)
def test_spellings_of_ninety_seconds(time_eps):
    assert count_neighbors(np.array([0, 90, 181], "m8[s]"), time_eps) == [2, 2, 1]


def test_a_pandas_timedelta_keeps_its_nanoseconds():
    assert count_neighbors(DATES, pytest.importorskip("pandas").Timedelta(100)) == [2, 2, 1]


def test_float32_times_are_subtracted_in_float64():
    assert count_neighbors(np.array([-1, 2**24], np.float32), 2.0**24) == [1, 1]


@pytest.mark.parametrize(
    ("times", "time_eps", "error", "message"),
    [
        (DATES, 5, TypeError, "times holds dates, so time_eps needs a unit"),
        (TICKS, "5 min", TypeError, "times holds numbers, so time_eps must be a number"),
        (DATES, "5", ValueError, "must be a duration such as '5 min'"),
        (DATES, "1 M", ValueError, "must be a duration"),
        (DATES, "-5 min", ValueError, "must be a duration"),
        (DATES, dt.timedelta(seconds=-1), ValueError, "must be from 0 to"),
        (DATES, "20000 weeks", ValueError, r"from 0 to 2\*\*63 - 1 units of datetime64\[ns\]"),
        (DATES, np.timedelta64(1, "M"), ValueError, "time_eps must have a unit from nanoseconds to weeks"),
        (DATES, np.timedelta64("NaT", "s"), ValueError, "must not be missing"),
        (DATES, DATES[0], TypeError, "must be a number, a timedelta, or text"),
        ([0.0, 1.0], np.nan, ValueError, "must not be missing"),
        ([0.0, 1.0], np.inf, ValueError, "must be from 0 to"),
        ([0.0, np.inf], 1, InvalidValueError, "infinite in float64 at row 1"),
        ([0, 2**63], 1, InvalidValueError, "exceeds the range of int64 at row 1"),
        (np.array([0, 2**63], np.uint64), 1, InvalidValueError, "exceeds the range of int64 at row 1"),
        (["2024-01-01", "2024-01-02"], "1 d", TypeError, "got text; parse it first"),
        ([True, False], 1, TypeError, "of type bool"),
        (np.zeros((2, 2)), 1, ValueError, "times must have one value for each of the 2 rows"),
        ([dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)], "1 s", ValueError, "mixes dates without"),
    ],
)
def test_errors_name_the_cause(times, time_eps, error, message):
    with pytest.raises(error, match=message):
        count_neighbors(times, time_eps)


def test_predict_refuses_times_that_cannot_be_compared_exactly():
    X = np.zeros((3, 1))
    with pytest.raises(TypeError, match="must be dates without a time zone, as in the fit; got dates with a time zone"):
        gpudbscan.fit(X, 1, 1, times=DATES, time_eps="1 s").predict(X[:1], times=[dt.datetime.now(dt.UTC)])
    with pytest.raises(InvalidValueError, match=r"exceeds the range of datetime64\[ns\] at row 0"):
        gpudbscan.fit(X, 1, 1, times=DATES, time_eps="1 s").predict(X[:1], times=[dt.date(1500, 1, 1)])
    with pytest.raises(ValueError, match="float64, which cannot hold the fit's times exactly"):
        gpudbscan.fit(X, 1, 1, times=TICKS, time_eps=1).predict(X[:1], times=[1.7e18])
    assert gpudbscan.fit(X, 1, 1, times=[0, 0, 0], time_eps=1.5).predict(X[:2], times=[1.5, 1.6]).tolist() == [0, -1]
    assert gpudbscan.fit(X, 1, 9, times=[0, 0, 0], time_eps=1).predict(X[:1], times=[0.5]).tolist() == [-1]


def test_large_integer_times_in_a_list_are_not_rounded():
    start = 1_700_000_000_000_000_000
    decimals = [Decimal(start), Decimal(start + 100)]
    assert gpudbscan.fit([[0]] * 2, 1, 2, times=decimals, time_eps=10).labels.tolist() == [-1, -1]
    with pytest.raises(ValueError, match="integers in float64 at row 1"):
        gpudbscan.fit([[0]] * 3, 1, 2, times=[start, start + 100, 0.5], time_eps=10)
