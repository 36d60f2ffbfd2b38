"""Latitude and longitude columns are recognized by name."""

import pytest

from gpudbscan.inputs.coordinates import find_coordinate_columns, find_coordinate_order

PAIRS = [
    ("lat", "lon"),
    ("# lat", "lng"),
    ("LAT", "Long"),
    ("pickup_latitude", "pickup_longitude"),
    ("start_lat", "start_long"),
    ("Latitude (deg)", "Longitude (deg)"),
    ("decimalLatitude", "decimalLongitude"),
    ("decimallatitude", "decimallongitude"),
    ("LAT_DD", "LON_DD"),
    ("GPSLat", "GPSLng"),
    ("INTPTLAT", "INTPTLON"),
    ("XLAT", "XLONG"),
    ("lat1", "lon1"),
    ("location.lat", "location.lon"),
    ("Lat (N)", "Long (E)"),
    ("Breitengrad", "Längengrad"),
]
UNRELATED_NAMES = ["latency", "longest", "platform", "long_name", "salon", "flat", "longitudinal", "lat_lon", "x", "y"]


@pytest.mark.parametrize(("latitude", "longitude"), PAIRS)
def test_a_pair_is_found_in_any_position(latitude, longitude):
    assert find_coordinate_columns([longitude, "latency", "longest", "platform", latitude]).pair == (4, 0)
    assert find_coordinate_order([latitude, longitude]) == (0, 1)
    assert find_coordinate_order([longitude, latitude]) == (1, 0)


def test_unrelated_names_do_not_match():
    found = find_coordinate_columns(UNRELATED_NAMES)
    assert (found.matches, found.pair, found.is_ambiguous) == ([], None, False)
    assert find_coordinate_columns([*UNRELATED_NAMES, "gps_lon", "gps_lat"]).pair == (11, 10)


@pytest.mark.parametrize(
    "names",
    [
        ["start_lat", "start_lng", "end_lat", "end_lng"],
        ["lat1", "long1", "lat2", "long2"],
        ["lat", "lon", "latitude", "longitude"],
        ["lat", "lon", "lon"],
        ["lat", "altitude"],
        ["y", "pickup_longitude"],
    ],
)
def test_several_pairs_or_half_a_pair_are_ambiguous(names):
    found = find_coordinate_columns(names)
    assert found.is_ambiguous
    assert found.pair is None


def test_an_unqualified_pair_takes_precedence():
    assert find_coordinate_columns(["lat_error", "lon_error", "lat", "lon"]).pair == (2, 3)


def test_the_search_can_be_restricted_to_some_columns():
    assert find_coordinate_columns(["start_lat", "start_lng", "end_lat", "end_lng"], among=[3, 2]).pair == (2, 3)


def test_the_order_of_two_geographic_columns():
    assert find_coordinate_order(["lon", "north"]) == (1, 0)
    assert find_coordinate_order(["y", "x"]) == (0, 1)
    assert find_coordinate_order(["a", "b"]) is None
    with pytest.raises(ValueError, match="both latitudes"):
        find_coordinate_order(["start_lat", "end_lat"])
    with pytest.raises(ValueError, match="pass the columns as 'POINT_Y', 'POINT_X'"):
        find_coordinate_order(["POINT_X", "POINT_Y"])
