"""Recognize latitude and longitude columns by name, for the library and the command line.

A swapped or wrongly paired column gives plausible clusters and no error, so an ambiguous match is reported, never
resolved by position.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A name is a latitude or longitude if one of its words is listed here, or if it contains the unabbreviated term.
LATITUDE_WORDS = frozenset(
    {"lat", "lats", "latitude", "latitudes", "latitud", "latitudine", "breitengrad"}
    | {"breedtegraad", "широта", "纬度", "緯度"}
)
LONGITUDE_WORDS = frozenset(
    {"lon", "lons", "lng", "lngs", "longitude", "longitudes", "longitud", "longitudine", "langengrad", "laengengrad"}
    | {"lengtegraad", "долгота", "经度", "經度", "経度"}
)
LONGITUDE_ABBREVIATIONS = "lon", "lng", "long"
WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")  # decimal|Latitude, GPS|Lat


class CoordinateColumns(NamedTuple):
    """The indices of the columns whose names denote a latitude or a longitude."""

    latitudes: list[int]
    longitudes: list[int]

    @property
    def pair(self) -> tuple[int, int] | None:
        """The (latitude, longitude) indices, if there is exactly one of each."""
        if len(self.latitudes) == len(self.longitudes) == 1:
            return self.latitudes[0], self.longitudes[0]
        return None

    @property
    def matches(self) -> list[int]:
        """All matched indices, in ascending order."""
        return sorted(self.latitudes + self.longitudes)

    @property
    def is_ambiguous(self) -> bool:
        """Whether some names match without forming one pair: several pairs, or half of one."""
        return bool(self.matches) and self.pair is None


def split_words(name: str) -> list[str]:
    """The lowercase words of a column name, without accents, split at case changes and at every non-letter."""
    letters = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.findall(r"[^\W\d_]+", WORD_BOUNDARY.sub(" ", letters).casefold())


def find_coordinate_columns(names: Sequence[str], among: Iterable[int] | None = None) -> CoordinateColumns:
    """Find the latitude and longitude columns in `names`, or in its indices `among`.

    An unqualified pair, such as `lat` and `lon`, takes precedence over names such as `lat_error`.

    >>> find_coordinate_columns(["latency", "pickup_longitude", "pickup_latitude"]).pair
    (2, 1)
    >>> find_coordinate_columns(["start_lat", "start_lng", "end_lat", "end_lng"]).is_ambiguous
    True
    """
    indices = range(len(names)) if among is None else among
    words = {index: split_words(names[index]) for index in indices}
    latitudes = {index for index in words if contains_term(words[index], LATITUDE_WORDS, "latitude")}
    longitudes = {index for index in words if contains_term(words[index], LONGITUDE_WORDS, "longitude")}
    longitudes |= {index for index in words if words[index] == ["long"]}
    for latitude, longitude in find_abbreviated_pairs(words):
        latitudes.add(latitude)
        longitudes.add(longitude)
    if latitudes and not longitudes:  # "long" is also an adjective, as in long_name, so it only completes a pair
        longitudes = {index for index in words if "long" in words[index]}
    combined = latitudes & longitudes  # such as lat_lon: one column that holds both
    found = CoordinateColumns(latitudes=sorted(latitudes - combined), longitudes=sorted(longitudes - combined))

    def select_unqualified(matches: list[int]) -> list[int]:
        return [index for index in matches if names[index].strip("# ").casefold() in unqualified_names]

    unqualified_names = LATITUDE_WORDS | LONGITUDE_WORDS | {"long"}
    unqualified = CoordinateColumns(
        latitudes=select_unqualified(found.latitudes), longitudes=select_unqualified(found.longitudes)
    )
    return unqualified if unqualified.pair else found


def contains_term(words: list[str], vocabulary: frozenset[str], term: str) -> bool:
    return any(word in vocabulary or term in word for word in words)


def find_abbreviated_pairs(words: dict[int, list[str]]) -> list[tuple[int, int]]:
    """Pairs of names that differ only by "lat" against "lon", "lng" or "long", such as INTPTLAT and INTPTLON."""
    index_by_name = {"".join(name): index for index, name in words.items()}
    return [
        (index, index_by_name[counterpart])
        for name, index in index_by_name.items()
        for match in re.finditer("lat", name)
        for abbreviation in LONGITUDE_ABBREVIATIONS
        if (counterpart := name[: match.start()] + abbreviation + name[match.end() :]) in index_by_name
    ]


def find_coordinate_order(names: Sequence[str] | None) -> tuple[int, int] | None:
    """The (latitude, longitude) indices of two columns that are known to be geographic; None if the names are silent.

    One recognized name is enough, since the other column must be its counterpart.

    Raises
    ------
    ValueError
        If both names denote the same axis, or if they are x and y in that order. By convention x is the longitude,
        but by position it is the latitude, and either may be intended.
    """
    if names is None or len(names) != 2:
        return None
    found = find_coordinate_columns(names)
    if len(found.latitudes) == 2 or len(found.longitudes) == 2:
        axis = "latitudes" if found.latitudes else "longitudes"
        raise ValueError(f"columns {names[0]!r} and {names[1]!r} are both {axis}; pass one latitude and one longitude")
    if found.matches:
        return (0, 1) if found.latitudes == [0] or found.longitudes == [1] else (1, 0)
    first_words, second_words = map(split_words, names)
    if "x" in first_words and "y" in second_words:
        raise ValueError(
            f"the metric takes (latitude, longitude), but by convention column {names[0]!r} is the longitude and "
            f"{names[1]!r} the latitude; pass the columns as {names[1]!r}, {names[0]!r}, or rename them lat and lon"
        )
    return (0, 1) if "y" in first_words and "x" in second_words else None
