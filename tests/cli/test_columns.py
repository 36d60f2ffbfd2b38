"""Which columns are clustered, and when the command requires a flag."""

import json
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

# Two points 111 m apart, and one far away. Swapped, 120 is not a valid latitude.
POSITIONS = [(60.0, 120.0), (60.0, 120.002), (10.0, 20.0)]


def fit_summary(run, options=""):
    return json.loads(run(f"fit in.csv --eps 1 --json {options}").out)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("name,Y,X,day\na,1,0.5,2024-01-02\nb,2,0.7,31.01.2024\nc,3,0.1,1/2/2024\n", ["X", "Y"]),
        ("x,y,z\n1,2,3\n", ["x", "y", "z"]),
        ("width,height,kind\n0.5,1.5,a\n2,1.25,b\n", ["width", "height"]),
        ("a,b\n1,5\n7,2\n3,3\n", ["a", "b"]),
        ("a,b,note\n" + "0.5,1.5,\n" * 300 + "2.5,3.5,late\n", ["a", "b"]),
        ("x,y,geom\n0.5,1.5,POINT(0.5 1.5)\n", ["x", "y"]),
        ("timestamp\n1\n2\n3\n", ["timestamp"]),
    ],
)
def test_unambiguous_numeric_columns_are_selected_and_printed(run, write, content, columns):
    write(content)
    assert f"Using columns {', '.join(columns)};" in run("fit in.csv --eps 1").err
    assert fit_summary(run)["columns"] == columns


@pytest.mark.parametrize(
    ("content", "ambiguous", "example", "numeric"),
    [
        ("id,x,y\n7,0.5,1.5\n", "id", "x,y", "id, x, y"),
        ("x,y,speed\n0.5,1.5,2.5\n", "speed", "x,y", "x, y, speed"),
        ("a,b,userId\n0.5,1.5,2.0\n", "userId", "a,b", "a, b, userId"),
        ("a,b,c\n0.5,1.5,17\n", "c", "a,b", "a, b, c"),
        (",a,b\n0,5,7\n1,9,7\n2,3,1\n", "column1", "a,b", "column1, a, b"),
        ("a,b\n0.5,n/a\n1.5,n/a\n2.5,3.5\n", "b", "a", "a, b"),
        ("a,b\n0.5,2.5 m\n1.5,3 m\n", "b", "a", "a, b"),
        ("id,name\n7.0,a\n3.0,b\n", "id", "id", "id"),
        ("name,residents\na,120\nb,90000\n", "residents", "residents", "residents"),
        ("a,b\n" + "0.5,\n1.5,NA\n" * 150 + "2.5,3.5\n", "b", "a", "a, b"),
        ("x,y,home_lat,home_lon\n1.5,2.5,3.5,4.5\n", "home_lat, home_lon", "x,y", "x, y, home_lat, home_lon"),
    ],
)
def test_ambiguous_column_requires_columns_flag(run, write, content, ambiguous, example, numeric):
    write(content)
    message = run("fit in.csv --eps 1", status=1).err
    assert f"whether to cluster on {ambiguous}." in message
    assert f"--columns {example}." in message
    assert message.endswith(f"The columns with numbers are {numeric}\n")


def test_unsupported_number_format_is_not_classified_as_text(run, write):
    write("a,b\n0.5,$1.50\n1.5,$2.50\n")
    assert "column b: '$1.50' is not a finite number" in run("fit in.csv --eps 1", status=1).err


@pytest.mark.parametrize(
    ("requested", "columns"),
    [("'E_1, id'", ["e_1", "id"]), ("e_*", ["e_1", "e_2"]), ("3,1", ["e_2", "id"]), ("A,a", ["A", "a"])],
)
def test_columns_are_named_in_any_case_by_pattern_or_by_position(run, write, requested, columns):
    write("id,e_1,e_2,a,A\n1,2,3,4,5\n")
    assert fit_summary(run, f"--columns {requested}")["columns"] == columns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--columns y,w", "no column 'w'. Its columns are x, x, y, lat, lon"),
        ("--columns 0", "no column '0'"),
        ("--columns q*", "no column 'q*'"),
        ("--columns y,Y", "twice"),
        ("--columns x,y", "positions 1 and 2"),
        ("--columns lat,lon,y", "--metric euclidean"),
        ("--groups who", "no column 'who'"),
    ],
)
def test_invalid_column_selection_is_rejected(run, write, options, message):
    write("x,x,y,lat,lon\n1,2,3,4,5\n")
    assert message in run(f"fit in.csv --eps 1 {options}", status=1).err


@pytest.mark.parametrize("header", ["id,lon,lat", "id,LNG,Latitude", "id,pickup_longitude,pickup_latitude"])
@pytest.mark.parametrize("options", ["", "--columns 2,3"])
def test_latitude_and_longitude_are_found_in_any_order_and_eps_is_in_meters(run, write, header, options):
    write("\n".join([header, *(f"{row},{lon},{lat}" for row, (lat, lon) in enumerate(POSITIONS))]))
    for eps, labels in [("120", [0, 0, -1]), ("100", [-1, -1, -1]), ("0.12km", [0, 0, -1])]:
        assert "geographic" in run(f"fit in.csv --eps {eps} --min-samples 2 -o out.npy {options}").err
        assert np.load("out.npy").tolist() == labels


def test_out_of_range_latitude_reports_line_and_column(run, write):
    write("lon,lat\n2.3,48.8\n2.3,-999\n")
    assert "row 2 (line 3), column lat: -999.0 is not a latitude" in run("fit in.csv --eps 1", status=1).err


def test_explicit_metric_overrides_column_names(run, write):
    write("lat,lon\n" + "".join(f"{lat},{lon}\n" for lat, lon in POSITIONS))
    summary = fit_summary(run, "--metric euclidean --min-samples 2")
    assert (summary["metric"], summary["sizes"]) == ("euclidean", [2])


def test_weights_and_groups_are_columns_but_not_coordinates(run, write):
    write("x,y,w,day\n0,0,2,07\n0,1,1,07\n0,0,1,7\n0,1,1,7\n0,0,3,8\n")
    run("fit in.csv --eps 1 --min-samples 3 --sample-weight W --groups day -o out.npy")
    assert np.load("out.npy").tolist() == [0, 0, -1, -1, 1]


def test_empty_group_is_rejected(run, write):
    write("x,y,day\n0,0,a\n0,1,\n")
    assert "row 2 (line 3), column day: the group is empty" in run("fit in.csv --groups day", status=1).err


@pytest.mark.parametrize("delimiter", [",", " "])
def test_savetxt_header_selects_geographic_metric(run, delimiter):
    np.savetxt("in.csv", POSITIONS, delimiter=delimiter, header=delimiter.join(["lat", "lon"]))
    for options in ["", "--columns lon,lat"]:
        summary = json.loads(run(f"fit in.csv --eps 120 --min-samples 2 --json {options}").out)
        assert (summary["metric"], summary["sizes"]) == ("geographic", [2])


@pytest.mark.parametrize(
    ("header", "options", "message"),
    [
        ("start_lat,start_lng,end_lat,end_lng", "", "--columns start_lat,start_lng"),
        ("lat,east", "", "--metric geographic"),
        ("lat,east", "--columns lat,east", "--metric geographic"),
        ("lat_rad,lon_rad", "", "--metric haversine"),
        ("x,y", "--metric geographic", "--columns takes the latitude first"),
    ],
)
def test_ambiguous_latitude_and_longitude_name_the_flag(run, write, header, options, message):
    write(f"{header}\n" + ",".join(f"0.{index + 1}" for index in range(header.count(",") + 1)))
    assert message in run(f"fit in.csv --eps 1 {options}", status=1).err


def test_one_recognized_name_orders_columns_under_explicit_metric(run, write):
    write("east,lat\n" + "".join(f"{lon},{lat}\n" for lat, lon in POSITIONS))
    assert fit_summary(run, "--metric geographic")["columns"] == ["lat", "east"]


POINT_WKB = struct.pack("<BIdd", 1, 1, 10.4, 50.9)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("POINT(10.4 50.9)", "pass --crs"),
        ('"MULTIPOLYGON (((0 0, 1 1, 1 0, 0 0)))"', "centroids"),
        ('"{""type"": ""Point"", ""coordinates"": [1, 2]}"', "pass --crs"),
        ('"(40.7, -74.0)"', "holds geometry in column geom that is not WKT"),
        (POINT_WKB.hex().upper(), "pass --crs"),
    ],
)
def test_text_geometry_column_takes_precedence_over_numbers(run, write, cell, message):
    write(f"area,geom\n1.5,{cell}\n2.5,{cell}\n")
    assert message in run("fit in.csv --eps 800", status=1).err
    assert fit_summary(run, "--columns area")["columns"] == ["area"]


@pytest.mark.parametrize(
    ("geometry", "metadata"),
    [([POINT_WKB], None), ([{"x": 1.0, "y": 2.0}], {"geo": '{"columns": {"shape": {"encoding": "point"}}}'})],
)
def test_parquet_geometry_column_takes_precedence_over_numbers(run, geometry, metadata):
    pq.write_table(pa.table({"shape": geometry, "population": [120]}, metadata=metadata), "in.parquet")
    assert "Using the geometry in column shape" in run("fit in.parquet --eps 1 --crs EPSG:4326").err
    run("fit in.parquet --eps 1 --columns population")


@pytest.mark.parametrize("options", ["--columns t", "--columns x --weights t"])
@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_integer_that_float64_would_round_is_rejected(run, write, name, options):
    times = [1_700_000_000_000_000_000, 1_700_000_000_000_000_100]
    write(f"x,t\n0.5,{times[0]}\n1.5,{times[1]}\n")
    pq.write_table(pa.table({"x": [0.5, 1.5], "t": times}), "in.parquet")
    message = run(f"fit {name} --eps 10 {options}", status=1).err
    assert f"column t: the integer {times[1]} has no exact float64 value; subtract an offset" in message


@pytest.mark.parametrize("groups", [(2**63 + 1, 2**63 + 2), ("1", "01"), ("NA", "ZA")])
def test_distinct_text_groups_are_not_merged(run, write, groups):
    write(f"x,y,g\n0,0,{groups[0]}\n0,0,{groups[1]}\n0,0, {groups[1]}\n")
    run("fit in.csv --eps 1 --min-samples 2 --groups g -o out.npy")
    assert np.load("out.npy").tolist() == [-1, 0, 0]


def test_parquet_groups_are_not_trimmed(run):
    pq.write_table(pa.table({"x": [0.5, 0.5], "g": ["a", "a "]}), "in.parquet")
    run("fit in.parquet --eps 1 --min-samples 2 --groups g -o out.npy")
    assert np.load("out.npy").tolist() == [-1, -1]


@pytest.mark.parametrize("marker", ["NA", "nan", "NULL"])
def test_missing_marker_among_numeric_groups_is_rejected(run, write, marker):
    write(f"x,y,g\n0,0,1\n0,1,{marker}\n")
    assert "row 2 (line 3), column g: the group is missing" in run("fit in.csv --groups g", status=1).err


def test_weights_use_decimal_mark_of_coordinates(run, write):
    write("x;y;w\n0,5;1,5;1.500\n2,5;1,5;2.500\n")
    assert "column w: '1.500' has a point" in run("fit in.csv --eps 1 --weights w", status=1).err


@pytest.mark.parametrize("names", [["a", "b"], ["x", "y"]])
@pytest.mark.parametrize("keys", [[3, 7, 7], [0.5, 1.5, 1.5]])
def test_a_partition_column_is_a_coordinate_only_on_request(run, names, keys):
    frame = pd.DataFrame([[1, 4], [5, 1], [3, 9]], columns=names).assign(shard=keys)
    frame.to_parquet("in", partition_cols=["shard"])
    assert json.loads(run("fit in --eps 1 --json").out)["columns"] == names
    assert json.loads(run("fit in --eps 1 --json --columns 1,shard").out)["columns"] == [names[0], "shard"]


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_a_pandas_index_is_not_taken_for_a_coordinate(run, name):
    frame = pd.DataFrame({"a": [1, 5, 3], "b": [4, 1, 9]}, index=[5, 2, 9])
    frame.to_csv("in.csv")
    frame.rename_axis("customer").to_parquet("in.parquet")
    assert "as in --columns a,b" in run(f"fit {name} --eps 1", status=1).err


def test_a_pandas_period_is_not_taken_for_a_coordinate(run):
    periods = pd.PeriodIndex(["2024-01", "2024-07", "2024-02"], freq="M")
    pd.DataFrame({"a": [1, 5, 3], "b": [4, 1, 9], "season": periods}).to_parquet("in.parquet")
    assert json.loads(run("fit in.parquet --eps 1 --json").out)["columns"] == ["a", "b"]
