"""Directories of Parquet files, compared with the table that pandas reads."""

import datetime
import json
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpudbscan
from tests.cli.formats.points import OPTIONS, X
from tests.cli.formats.test_parquet import write_geometry

COMMAND = "fit in --eps 1 --columns x -o out.parquet"


def write_part(name, metadata=None, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": [0.0], **columns}, metadata=metadata), name)


def assert_output_equals_pandas_table():
    expected = pd.read_parquet("in")
    written = pd.read_parquet("out.parquet").drop(columns=["cluster", "kind"])
    pd.testing.assert_frame_equal(written.astype(object), expected.astype(object))


def test_partition_columns_are_read_and_can_be_groups(run):
    frame = pd.DataFrame(X, columns=list("xyz")).assign(driver=["a/b", "c d"] * 150, month=[2, 10, 11] * 100)
    frame.to_parquet("in", partition_cols=["driver", "month"], index=False)
    run(f"fit in {OPTIONS} --columns x,y --groups driver -o out.parquet")
    assert_output_equals_pandas_table()
    table = pd.read_parquet("in")
    expected = gpudbscan.fit(table[["x", "y"]], 1, 4, groups=table.driver.astype(str).to_numpy())
    np.testing.assert_array_equal(pd.read_parquet("out.parquet").cluster, expected.labels)
    assert ",c d,10," in run(f"fit in {OPTIONS} --columns x,y -o -").out


@pytest.mark.parametrize(
    ("texts", "expected"), [(["07", "7"], ["07", "7"]), (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None])]
)
def test_distinct_and_missing_partition_values_stay_distinct(run, texts, expected):
    for text in texts:
        write_part(f"in/key={text}/part.parquet")
    run(COMMAND)
    assert pq.read_table("out.parquet")["key"].to_pylist() == expected


def test_a_partition_column_that_the_files_also_hold_keeps_their_type(run):
    write_part("in/day=2024-01-02/part.parquet", day=[datetime.date(2024, 1, 2)])
    run(COMMAND)
    assert pq.read_table("out.parquet")["day"].to_pylist() == [datetime.date(2024, 1, 2)]


def test_linked_directories_and_files_without_a_suffix_are_read(run, write):
    write_part("in/a.parquet"), write_part("in/000000_0", x=[1.0]), write_part("elsewhere/b.parquet", x=[2.0])
    os.symlink("../elsewhere", "in/linked")
    write("", "in/_SUCCESS")
    run(COMMAND)
    assert_output_equals_pandas_table()
    write("x\n3\n", "in/more.csv")
    assert "not Parquet: more.csv" in run(COMMAND).err


@pytest.mark.parametrize(("target", "message"), [(".", "a directory that contains it"), ("../absent", "No such file")])
def test_a_cyclic_or_dangling_link_is_an_error(run, target, message):
    write_part("in/a.parquet")
    os.symlink(target, "in/link")
    assert message in run(COMMAND, status=1).err


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array(["a"]), pa.array(["b"], pa.large_string())),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.string_view())),
        (pa.array([None]), pa.array(["b"])),
        (pa.array([1.5], pa.float32()), pa.array([0.1])),
        (pa.array([1], pa.int32()), pa.array([2**40])),
        (pa.array([1]), pa.array([1.5])),
    ],
)
def test_types_that_differ_between_files_are_widened(run, first, second):
    write_part("in/a.parquet", value=first), write_part("in/b.parquet", value=second)
    run(COMMAND)
    assert pq.read_table("out.parquet")["value"].to_pylist() == first.to_pylist() + second.to_pylist()


@pytest.mark.parametrize(("first", "second"), [("a", 1), ("a", b"b"), (Decimal("0.1"), 0.5), (2**60 + 1, 0.5)])
def test_types_that_cannot_be_widened_exactly_are_refused_before_the_fit(run, first, second):
    write_part("in/a.parquet", value=[first]), write_part("in/b.parquet", value=[second])
    assert "column value" in run(f"{COMMAND} --min-samples 0", status=1).err


def test_columns_are_matched_by_name_and_missing_ones_are_null(run):
    write_part("in/a.parquet", first=[1])
    pq.write_table(pa.table({"second": ["b"], "x": [5.0]}), "in/b.parquet")
    run(COMMAND)
    written = pq.read_table("out.parquet", columns=["x", "first", "second"]).to_pydict()
    assert written == {"x": [0, 5], "first": [1, None], "second": [None, "b"]}


def make_geo_metadata(bbox, **column):
    return json.dumps({"columns": {"shape": {"encoding": "WKB", "geometry_types": ["Point"], "bbox": bbox, **column}}})


def test_the_metadata_of_every_file_is_kept(run):
    write_part("in/a.parquet", {"tile": "A", "geo": make_geo_metadata([0, 0, 1, 1])})
    write_part("in/b.parquet", {"tile": "B", "only": "here", "geo": make_geo_metadata([-1, 0, 0, 3])})
    run(COMMAND)
    metadata = pq.read_schema("out.parquet").metadata
    assert metadata[b"only"] == b"here"
    assert json.loads(metadata[b"geo"]) == json.loads(make_geo_metadata([-1, 0, 1, 3]))
    assert json.loads(metadata[b"gpudbscan:file_metadata"]) == {"a.parquet": {"tile": "A"}, "b.parquet": {"tile": "B"}}


def test_files_with_different_crs_are_refused(run):
    write_part("in/a.parquet", {"geo": make_geo_metadata([0, 0, 1, 1])})
    write_part("in/b.parquet", {"geo": make_geo_metadata([0, 0, 1, 1], crs=None)})
    assert "the crs of column shape differs" in run(COMMAND, status=1).err
    write_geometry("in/a.parquet", crs="EPSG:32633"), write_geometry("in/b.parquet", crs="EPSG:32634")
    assert "CRS of column shape differs" in run(COMMAND, status=1).err


def test_files_with_different_field_metadata_are_refused(run):
    os.mkdir("in")
    for unit in ("m", "ft"):
        schema = pa.schema([pa.field("x", pa.float64(), metadata={"unit": unit})])
        pq.write_table(pa.table([[0.0]], schema=schema), f"in/{unit}.parquet")
    assert "metadata 'unit' of column x differs" in run(COMMAND, status=1).err


def test_an_int96_far_date_in_a_later_file_is_kept(run):
    os.mkdir("in")
    dates = [datetime.datetime(2024, 1, 2), datetime.datetime(9999, 12, 31)]
    for index, date in enumerate(dates):
        table = pa.table({"x": [0.0], "time": [date]})
        pq.write_table(table, f"in/{index}.parquet", use_deprecated_int96_timestamps=True)
    run(COMMAND)
    assert pq.read_table("out.parquet")["time"].to_pylist() == dates


@pytest.mark.parametrize("output", ["target.parquet", "hard.parquet", "elsewhere/new.parquet", "in/outward.csv"])
def test_an_output_that_would_change_the_dataset_is_refused(run, output):
    write_part("in/a.parquet"), write_part("target.parquet"), write_part("elsewhere/b.parquet")
    Path("outside.csv").touch()
    os.link("in/a.parquet", "hard.parquet")
    os.symlink("../target.parquet", "in/link.parquet"), os.symlink("../elsewhere", "in/linked")
    os.symlink("../outside.csv", "in/outward.csv")
    assert "the input" in run(f"fit in --eps 1 --columns x -o {output}", status=1).err
