"""Parses a column of dates and times as people write them, to the nanosecond.

The order of day, month and year is taken from the column only if a single order can explain it. Nothing is guessed.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DATE_ORDERS = "dmy", "mdy", "ymd"
MONTH_NAMES = "january february march april may june july august september october november december"
MONTH_NUMBERS = {name[:size]: number for number, name in enumerate(MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
FIRST_TWO_DIGIT_YEAR = 1969  # as in POSIX
MAX_NANOSECOND_SECONDS = 2**63 // 10**9 - 1

# RE2 patterns. A group that takes no part in a match is empty.
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
DATE = (
    r"(?P<first>\d{4}|\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?(?P<separator>[-/]|\. ?| )"
    r"(?P<second>\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?(?:[-/.]|[.,]? )(?P<third>\d{4}|\d\d?)"
)
FRACTION = r"(?:[.,](?P<fraction>\d{1,9})0*)?"
CLOCK = rf"(?P<hours>\d\d?):(?P<minutes>\d\d)(?::(?P<seconds>\d\d){FRACTION})?(?: ?(?P<meridiem>[ap])\.?m\.?)?"
ZONE = r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?(?P<sign>[-+])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>\d\d))?(?: utc)?)?"
TIMESTAMP = rf"^{WEEKDAY}{DATE}(?:(?:[t:_]|,? ){CLOCK}{ZONE})?$"
ELAPSED_TIME = rf"^(?P<hours>\d{{1,6}}):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d){FRACTION}$"
COMPACT_DATE = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)"


class ParsedTimes(NamedTuple):
    values: np.ndarray  # arbitrary where a cell is invalid
    invalid_mask: np.ndarray
    zoned_mask: np.ndarray | None = None  # the dates that have a time zone, and are now in UTC
    date_order: str | None = None  # if it was inferred


class DateOrderError(ValueError):
    """The date at `row` does not settle the order of day, month and year, or contradicts the other rows."""

    def __init__(self, problem: str, *, row: int) -> None:
        super().__init__(problem)
        self.row = row


class Fields:
    """The groups of a pattern in each cell."""

    def __init__(self, texts: pa.Array, pattern: str) -> None:
        matches = pc.extract_regex(texts, pattern)
        self.matched_mask = np.asarray(matches.is_valid())
        groups = zip(matches.type.names, matches.flatten(), strict=True)
        self.texts = {name: pc.fill_null(values, "") for name, values in groups}

    def read_integers(self, name: str) -> np.ndarray:
        """0 for a group that is empty or a word."""
        texts = self.texts[name]
        return np.asarray(pc.if_else(pc.ascii_is_decimal(texts), texts, "0").cast(pa.int64()))

    def read_nanoseconds(self) -> np.ndarray:
        return np.asarray(pc.utf8_rpad(self.texts["fraction"], 9, "0").cast(pa.int64()))

    def read_month_names(self, name: str) -> np.ndarray:
        """0 for a group that is not the name of a month."""
        indices = pc.fill_null(pc.index_in(self.texts[name], pa.array(list(MONTH_NUMBERS), pa.large_string())), -1)
        return np.array([*MONTH_NUMBERS.values(), 0])[np.asarray(indices)]

    def get_lengths(self, name: str) -> np.ndarray:
        return np.asarray(pc.binary_length(self.texts[name]))

    def compare_text(self, name: str, text: str) -> np.ndarray:
        return np.asarray(pc.equal(self.texts[name], text))


def parse_timestamps(texts: pa.Array, date_order: str | None) -> ParsedTimes:
    """`texts` are large strings without padding. Cells such as 13:05:00, which have no date, become durations."""
    for time_zone in None, "UTC":  # ISO 8601, many times faster
        with suppress(pa.ArrowInvalid):
            values = np.asarray(texts.cast(pa.timestamp("us", time_zone)))
            return ParsedTimes(values, invalid_mask=np.isnat(values), zoned_mask=np.full(len(texts), bool(time_zone)))
    texts = pc.replace_substring_regex(pc.ascii_lower(texts), r"[\s\pZ]+", " ")
    texts = pc.replace_substring_regex(texts, rf"{COMPACT_DATE}[t _]?(\d\d)(\d\d)(\d\d)(\D|$)", r"\1-\2-\3 \4:\5:\6\7")
    texts = pc.replace_substring_regex(texts, rf"{COMPACT_DATE}([t ]|$)", r"\1-\2-\3\4")
    fields = Fields(texts, TIMESTAMP)
    if not fields.matched_mask.any():
        return parse_elapsed_times(texts)
    days, inferred_order = resolve_dates(fields, date_order)
    clock_seconds, is_valid_clock = read_clock(fields)
    invalid_mask = np.isnat(days) | ~is_valid_clock
    seconds = np.where(invalid_mask, 0, days.view(np.int64)) * 86_400 + clock_seconds
    values, is_out_of_range = combine_seconds(seconds, fields.read_nanoseconds(), "M8")
    zoned_mask = fields.get_lengths("zone") > 0
    return ParsedTimes(values, invalid_mask | is_out_of_range, zoned_mask=zoned_mask, date_order=inferred_order)


def parse_elapsed_times(texts: pa.Array) -> ParsedTimes:
    fields = Fields(texts, ELAPSED_TIME)
    hours, minutes, seconds = map(fields.read_integers, ("hours", "minutes", "seconds"))
    values, _ = combine_seconds(3600 * hours + 60 * minutes + seconds, fields.read_nanoseconds(), "m8")
    return ParsedTimes(values, invalid_mask=~fields.matched_mask)


def combine_seconds(seconds: np.ndarray, nanoseconds: np.ndarray, type_code: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the times in microseconds if that is exact, and the mask of those that are out of range."""
    if not (nanoseconds % 1000).any():
        return (seconds * 10**6 + nanoseconds // 1000).view(f"{type_code}[us]"), np.zeros(len(seconds), bool)
    return (seconds * 10**9 + nanoseconds).view(f"{type_code}[ns]"), np.abs(seconds) > MAX_NANOSECOND_SECONDS


def read_clock(fields: Fields) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds since the date's midnight in UTC, and the mask of the valid times. 60 is a leap second."""
    hours, minutes, seconds, zone_hours, zone_minutes = map(
        fields.read_integers, ("hours", "minutes", "seconds", "zone_hours", "zone_minutes")
    )
    has_meridiem = fields.get_lengths("meridiem") > 0
    is_valid = np.where(has_meridiem, (hours >= 1) & (hours <= 12), hours < 24) & (minutes < 60) & (seconds <= 60)
    is_valid &= (zone_hours < 24) & (zone_minutes < 60)
    hours = np.where(has_meridiem, hours % 12 + 12 * fields.compare_text("meridiem", "p"), hours)
    offsets = np.where(fields.compare_text("sign", "-"), -1, 1) * (3600 * zone_hours + 60 * zone_minutes)
    return 3600 * hours + 60 * minutes + seconds - offsets, is_valid


def read_dates(fields: Fields, date_order: str) -> np.ndarray:
    """Return each cell's date under one of DATE_ORDERS, or NaT."""
    names = dict(zip(date_order, ("first", "second", "third"), strict=True))
    years, days = fields.read_integers(names["y"]), fields.read_integers(names["d"])
    months = fields.read_integers(names["m"]) + fields.read_month_names(names["m"])
    year_lengths = fields.get_lengths(names["y"])
    is_valid = (year_lengths == 2) | ((year_lengths == 4) & (years > 0))
    is_valid &= (months >= 1) & (months <= 12) & (fields.get_lengths(names["d"]) <= 2)
    years = np.where(year_lengths == 2, FIRST_TWO_DIGIT_YEAR + (years - FIRST_TWO_DIGIT_YEAR) % 100, years)
    month_starts = (12 * (years - 1970) + months - 1).view("M8[M]")
    dates = month_starts.astype("M8[D]") + (days - 1).view("m8[D]")
    return np.where(is_valid & (dates.astype("M8[M]") == month_starts), dates, np.datetime64("NaT", "D"))


def resolve_dates(fields: Fields, date_order: str | None) -> tuple[np.ndarray, str | None]:
    """Return each cell's date or NaT, and the order if it had to be inferred.

    A leading year of four digits or a month's name settles a cell's order, and so by default do points as in 1.2.2024.
    """
    dates = {order: read_dates(fields, order) for order in DATE_ORDERS}
    is_day_first = fields.read_month_names("second") > 0
    if date_order is None:
        is_day_first |= np.asarray(pc.starts_with(fields.texts["separator"], "."))
    has_leading_year = (fields.get_lengths("first") == 4) & (fields.read_integers("first") > 0)
    conditions = [has_leading_year, fields.read_month_names("first") > 0, is_day_first & (date_order != "ymd")]
    settled_dates = [dates["ymd"], dates["mdy"], dates["dmy"]]
    dates = {order: np.select(conditions, settled_dates, dates[order]) for order in DATE_ORDERS}
    if date_order is not None:
        return dates[date_order], None

    valid_masks = {order: ~np.isnat(values) for order, values in dates.items()}
    best_order = max(DATE_ORDERS, key=lambda order: np.count_nonzero(valid_masks[order]))
    for order in DATE_ORDERS:
        if (contradicts := valid_masks[order] & ~valid_masks[best_order]).any():
            problem = f"is a date only as {describe_order(order)}, but other rows are {describe_order(best_order)}"
            raise DateOrderError(problem, row=int(contradicts.argmax()))
        differs = dates[order].view(np.int64) != dates[best_order].view(np.int64)
        if differs.any() and np.array_equal(valid_masks[order], valid_masks[best_order]):
            problem = f"may be {describe_order(best_order)} or {describe_order(order)}"
            raise DateOrderError(problem, row=int(differs.argmax()))
    is_inferred = (valid_masks[best_order] & ~np.logical_or.reduce(conditions)).any()
    return dates[best_order], best_order if is_inferred else None


def describe_order(date_order: str) -> str:
    return "/".join({"d": "day", "m": "month", "y": "year"}[letter] for letter in date_order)
