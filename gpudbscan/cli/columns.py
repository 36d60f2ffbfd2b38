"""Selects the coordinate columns and the default metric.

A wrong selection gives plausible clusters and no error. So an inferred selection is printed, and an ambiguous one is an
error that names the flag which resolves it.
"""

import glob
import re
import shlex
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from enum import Enum, auto
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any, NamedTuple

from gpudbscan.cli.formats.reader import SAMPLE_ROWS, TableReader, make_column_name
from gpudbscan.cli.messages import InputError, format_column_names, print_to_stderr
from gpudbscan.cli.tokens import is_missing_marker, is_number_like
from gpudbscan.inputs.coordinates import find_coordinate_columns, find_coordinate_order, split_words
from gpudbscan.metrics.registry import DEFAULT_METRIC, DEGREES_METRIC, get_traits

MAX_EXAMPLE_COLUMNS = 3
NUMBER_WITH_UNIT = re.compile(r"\s*[-+−]?\d+([.,]\d+\s?|\s)°?[^\W\d]{1,3}\s*")  # 2.5m, 40.7°N, 3 km

# Words in a column's name that mark something other than a position.
NON_COORDINATE_WORDS = {
    *("id", "fid", "gid", "objectid", "idx", "index", "key", "row", "unnamed", "no", "number", "zip", "code"),
    *("label", "class", "target", "cluster", "kind", "group", "weight", "count", "population"),
    *("time", "timestamp", "date", "year", "frame"),
}
# Words that keep a name such as lat_rad or lat_error from being a position in degrees.
NON_DEGREE_WORDS = {"rad", "radian", "radians", "err", "error", "std", "sigma", "delta", "diff", "scaled", "norm"}


class ColumnContent(Enum):
    TEXT = auto()
    MIXED = auto()  # numbers among text or missing values, or numbers with a unit
    COUNTER = auto()
    INTEGERS = auto()
    FRACTIONS = auto()
    VECTORS = auto()


class ColumnSelection(NamedTuple):
    columns: list[int]
    metric: str


def find_column(reader: TableReader, name: str) -> int:
    """The index of the column with this name; failing that, in another letter case; failing that, at this position."""
    name = name.strip()
    names = reader.column_names
    matches = [index for index, candidate in enumerate(names) if candidate == name]
    matches = matches or [index for index, candidate in enumerate(names) if _fold_name(candidate) == _fold_name(name)]
    if len(matches) > 1:
        positions = " and ".join(str(index + 1) for index in matches)
        raise InputError(f"{reader.name} has columns named {name!r} at positions {positions}; pass a position instead")
    if matches:
        return matches[0]
    if name.isdecimal() and 1 <= int(name) <= len(names):
        return int(name) - 1
    raise InputError(f"{reader.name} has no column {name!r}. Its columns are {format_column_names(names)}")


def select_columns(
    reader: TableReader, requested: str | None, metric: str | None, reserved_columns: Sequence[int]
) -> ColumnSelection:
    """Resolve `--columns` and `--metric`. `reserved_columns` hold weights, groups or times, and are never inferred."""
    candidates = [index for index in range(len(reader.column_names)) if index not in reserved_columns]
    is_spherical = metric is not None and get_traits(metric).is_spherical
    if requested is not None:
        columns = _find_requested_columns(reader, requested, candidates)
    elif reader.coordinate_columns is not None:
        columns = [index for index in reader.coordinate_columns if index not in reserved_columns]
    else:
        columns = _find_geographic_pair(reader, candidates, may_be_spherical=metric is None or is_spherical)
        columns = columns or _infer_coordinate_columns(reader, candidates)
    if not columns:
        names = format_column_names(reader.column_names)
        raise InputError(f"{reader.name} has no column left for coordinates. Its columns are {names}")

    is_geographic = metric is None and _check_geographic_names(reader, columns)
    if is_geographic or (is_spherical and reader.coordinate_columns is None):
        columns = _order_latitude_first(reader, columns)
    if requested is None:
        print_to_stderr(f"Using columns {_format_names(reader, columns)}; --columns selects others.")
    if is_geographic:
        print_to_stderr(
            f"{_format_names(reader, columns)} are latitude and longitude, so the metric is {DEGREES_METRIC} and eps "
            "is in meters."
        )
    return ColumnSelection(columns=columns, metric=metric or (DEGREES_METRIC if is_geographic else DEFAULT_METRIC))


def has_named_coordinates(reader: TableReader, reserved_columns: Sequence[int]) -> bool:
    """Whether columns are named as x and y, or as a latitude and a longitude."""
    candidates = [index for index in range(len(reader.column_names)) if index not in reserved_columns]
    found = find_coordinate_columns(reader.column_names, candidates)
    return bool((found.latitudes and found.longitudes) or _find_axis_columns(reader, candidates))


def _find_requested_columns(reader: TableReader, requested: str, candidates: list[int]) -> list[int]:
    columns: list[int] = []
    for name in requested.split(","):
        matches = []
        if "*" in name and name not in reader.column_names:
            pattern = "*".join(map(glob.escape, _fold_name(name.strip()).split("*")))
            matches = [index for index in candidates if fnmatchcase(_fold_name(reader.column_names[index]), pattern)]
        columns += matches or [find_column(reader, name)]
    if len(set(columns)) < len(columns):
        raise InputError(f"--columns {requested} names a column twice")
    return columns


def _find_geographic_pair(reader: TableReader, candidates: list[int], *, may_be_spherical: bool) -> list[int]:
    """The latitude and longitude columns, if they are the coordinates whatever else the table holds."""
    found = find_coordinate_columns(reader.column_names, candidates)
    if not (found.latitudes and found.longitudes):
        return []
    # Beside x and y, or under a metric such as cosine, pickup_lat may be just one of the table's features.
    has_qualifier = any(len(split_words(reader.column_names[index])) > 1 for index in found.matches)
    if has_qualifier and (not may_be_spherical or _find_axis_columns(reader, candidates)):
        return []
    if found.pair is None:
        raise InputError(
            f"{reader.name} has more than one latitude or longitude: {_format_names(reader, found.matches)}. Select "
            f"a pair, as in {_format_columns_flag(reader, [found.latitudes[0], found.longitudes[0]])}"
        )
    return list(found.pair)


def _check_geographic_names(reader: TableReader, columns: list[int]) -> bool:
    """Return whether `columns` are a latitude and a longitude in degrees. Raise if their names leave that open."""
    found = find_coordinate_columns(reader.column_names, columns)
    if not found.matches:
        return False
    names = _format_names(reader, found.matches)
    if found.pair is None:
        raise InputError(
            f"the latitude and longitude names among the selected columns ({names}) do not form one pair. Pass "
            f"--metric {DEGREES_METRIC} with two --columns for degrees, or --metric {DEFAULT_METRIC} for plain numbers"
        )
    if len(columns) > 2:
        raise InputError(
            f"columns {names} select metric {DEGREES_METRIC!r}, which requires exactly 2 columns; got {len(columns)}. "
            f"Pass {_format_columns_flag(reader, found.pair)}, or --metric {DEFAULT_METRIC} to use all {len(columns)}"
        )
    if any(NON_DEGREE_WORDS.intersection(split_words(reader.column_names[index])) for index in columns):
        raise InputError(
            f"columns {names} may not be positions in degrees. Pass --metric {DEGREES_METRIC} for degrees, --metric "
            f"haversine for radians, or --metric {DEFAULT_METRIC} for plain numbers; --columns selects others"
        )
    return True


def _order_latitude_first(reader: TableReader, columns: list[int]) -> list[int]:
    try:
        order = find_coordinate_order([reader.column_names[index] for index in columns])
    except ValueError as error:
        raise InputError(f"{error} (--columns takes the latitude first)") from error
    return columns if order is None else [columns[position] for position in order]


def _find_axis_columns(reader: TableReader, candidates: list[int]) -> list[int]:
    """The columns named x, y and z, in that order, provided that x and y exist."""
    names = {index: _fold_name(reader.column_names[index]) for index in candidates}
    if not {"x", "y"} <= set(names.values()):
        return []
    return [index for axis in "xyz" for index in candidates if names[index] == axis]


def _infer_coordinate_columns(reader: TableReader, candidates: list[int]) -> list[int]:
    """The numeric columns, provided that nothing suggests that one of them is not a coordinate."""
    axes = _find_axis_columns(reader, candidates)
    for index in axes:
        find_column(reader, reader.column_names[index])  # rejects a name that occurs twice
    contents = _classify_columns(reader, [index for index in candidates if index not in axes])
    numeric_columns = [index for index, content in contents.items() if content is not ColumnContent.TEXT]
    if not numeric_columns:
        if axes or not candidates:
            return axes
        hint = "" if reader.delimiter is None else ". If those are wrong, pass --delimiter or --skip-rows"
        names = format_column_names(reader.column_names)
        raise InputError(f"{reader.name} has no column of numbers. Its columns are {names}{hint}")

    ambiguous_columns = [
        index
        for index in numeric_columns
        if axes or index in reader.index_columns or _is_ambiguous(reader.column_names[index], index, contents)
    ]
    if ambiguous_columns:
        example = axes or [index for index in numeric_columns if index not in ambiguous_columns] or numeric_columns
        raise InputError(
            f"cannot tell whether to cluster on {_format_names(reader, ambiguous_columns)}. Name the coordinates, as "
            f"in {_format_columns_flag(reader, example)}. The columns with numbers are "
            f"{_format_names(reader, sorted(axes + numeric_columns))}"
        )
    return numeric_columns


def _is_ambiguous(name: str, index: int, contents: dict[int, ColumnContent]) -> bool:
    content = contents[index]
    if content is ColumnContent.MIXED:
        return True
    if len(contents) == 1:  # the table offers no alternative
        return False
    if content is ColumnContent.COUNTER or NON_COORDINATE_WORDS.intersection(split_words(name)):
        return True
    other_contents = {other for other_index, other in contents.items() if other_index != index} - {ColumnContent.TEXT}
    if ColumnContent.VECTORS in other_contents:
        return True
    # Integers are coordinates only beside other integers; otherwise they are more likely a count or an id.
    return content is ColumnContent.INTEGERS and (not other_contents or ColumnContent.FRACTIONS in other_contents)


def _classify_columns(reader: TableReader, columns: list[int]) -> dict[int, ColumnContent]:
    if not columns:
        return {}
    sample = reader.read_sample()
    contents = {index: _classify_values(sample[index]) for index in columns}
    # A column without a value in the sample may have numbers further down. A trailing delimiter adds an unnamed one.
    undecided_columns = [
        index
        for index in columns
        if len(sample[index]) == SAMPLE_ROWS
        and all(_is_empty(value) or (isinstance(value, str) and is_missing_marker(value)) for value in sample[index])
        and (index + 1 < len(sample) or reader.column_names[index] != make_column_name("", index))
    ]
    if undecided_columns:
        for index, value in reader.read_first_values(undecided_columns).items():
            if _classify_values([value]) is not ColumnContent.TEXT:
                contents[index] = ColumnContent.MIXED
    return contents


def _classify_values(values: list[Any]) -> ColumnContent:
    values = [value for value in values if not _is_empty(value)]
    if values and isinstance(values[0], list):
        has_numbers = any(isinstance(element, int | float | Decimal) for value in values for element in value)
        return ColumnContent.VECTORS if has_numbers else ColumnContent.TEXT
    texts = [
        str(value).strip()
        for value in values
        if isinstance(value, int | float | Decimal) or (isinstance(value, str) and is_number_like(value))
    ]
    if 2 * len(texts) <= len(values):
        unit_count = sum(isinstance(value, str) and bool(NUMBER_WITH_UNIT.fullmatch(value)) for value in values)
        return ColumnContent.MIXED if texts or 2 * unit_count > len(values) else ColumnContent.TEXT
    with suppress(ValueError):
        numbers = [float(text) for text in texts]
        if len(numbers) > 2 and numbers[0].is_integer() and all(b - a == 1 for a, b in pairwise(numbers)):
            return ColumnContent.COUNTER
    has_fractions = any(re.search(r"[.,]|[eE]-", text) for text in texts)
    return ColumnContent.FRACTIONS if has_fractions else ColumnContent.INTEGERS


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _fold_name(name: str) -> str:
    """`name` without letter case, and without the comment marker that `np.savetxt` puts before a header."""
    return unicodedata.normalize("NFC", name).casefold().removeprefix("# ")


def _format_names(reader: TableReader, columns: Sequence[int]) -> str:
    return format_column_names([reader.column_names[index] for index in columns])


def _format_columns_flag(reader: TableReader, columns: Sequence[int]) -> str:
    names = [reader.column_names[index] for index in columns[:MAX_EXAMPLE_COLUMNS]]
    if len(columns) > MAX_EXAMPLE_COLUMNS:
        names.append("...")
    return f"--columns {shlex.quote(','.join(names))}"
