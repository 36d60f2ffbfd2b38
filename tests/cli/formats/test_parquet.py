"""Parquet files, read back with Arrow and DuckDB and compared with scikit-learn's labels."""

import csv
import datetime
import json
import struct
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.formats.points import OPTIONS, X, compute_expected


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("gpudbscan.cli.formats.reader.BATCH_CELLS", 256)


def test_parquet_keeps_its_types_values_and_metadata(run):
    columns = {
        "id": pa.array(2**62 + np.arange(300)),
        "z": X[:, 2].astype(np.float32),
        "x": X[:, 0],
        "y": X[:, 1],
        "at": pa.array(np.arange(300), pa.timestamp("ns", "Asia/Tokyo")),
        "code": pa.array(["007", None, "b"] * 100).dictionary_encode(),
        "tags": [[{"a": 1}], [], None] * 100,
    }
    pq.write_table(pa.table(columns, metadata={"source": "survey"}), "in.parquet", row_group_size=70)
    run(f"fit in.parquet {OPTIONS} --columns x,y,z -o out.parquet")
    table, written = pq.read_table("in.parquet"), pq.read_table("out.parquet")
    assert written.drop_columns(["cluster", "kind"]).equals(table)
    assert written.schema.metadata[b"source"] == b"survey"
    labels, kinds = compute_expected(np.column_stack([columns[name] for name in "xyz"]))
    assert (written["cluster"].to_pylist(), written["kind"].to_pylist()) == (labels, kinds)
    assert "The columns with numbers are id, z, x, y" in run("fit in.parquet", status=1).err


@pytest.mark.parametrize("list_type", [pa.list_(pa.float64()), pa.list_(pa.float64(), 3), pa.large_list(pa.float64())])
def test_a_parquet_column_of_lists_is_a_vector(run, list_type):
    pq.write_table(pa.table({"text": ["a"] * 300, "embedding": pa.array(X.tolist(), list_type)}), "in.parquet")
    assert "Using columns embedding" in run(f"fit in.parquet {OPTIONS} -o out.npy").err
    assert np.load("out.npy").tolist() == compute_expected(X)[0]


def test_parquet_values_of_every_type_are_serialized_in_csv(run):
    row = {
        "x": Decimal("1.10"),
        "y": 0.1 + 0.2,
        "id": 2**62 + 1,
        "day": datetime.date(2024, 1, 2),
        "tags": ["a", "é"],
        "raw": b"\xff\x00",
        "none": None,
    }
    pq.write_table(pa.Table.from_pylist([row]), "in.parquet")
    _, written = csv.reader(run("fit in.parquet --eps 1 --columns x,y -o -").out.splitlines())
    expected = ["1.10", "0.30000000000000004", "4611686018427387905", "2024-01-02", '["a", "é"]', "ff00", ""]
    assert written == [*expected, "-1", "noise"]


def test_from_text_to_parquet_only_coordinates_that_fit_become_numbers(run, write):
    write("id,x,y,\n007,0.50,9007199254740994,\n008,1.50,9007199254740994,\n")
    run("fit in.csv --eps 1 --min-samples 2 --columns x,y -o out.parquet")
    first = {"id": "007", "x": 0.5, "y": "9007199254740994", "": "", "cluster": 0, "kind": "core"}
    assert pq.read_table("out.parquet").to_pylist()[0] == first
    run("fit out.parquet --eps 0.5 --min-samples 1 --columns x,y -o out.npy")
    assert np.load("out.npy").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1] * 299 + [None], "row 300, column x: the cell is empty"),
        ([1.0] * 299 + [np.inf], "row 300, column x: 'inf' is not a finite number"),
        ([[1.0, 2.0]] * 299 + [[1.0]], "row 300, column x: its list has 1 numbers"),
        ([[1.0, 2.0]] * 299 + [[1.0, np.nan]], "row 300, column x: 'nan'"),
        ([datetime.date(2024, 1, 2)], "holds date32[day], not numbers"),
        (pa.array([], pa.float64()), "no rows"),
    ],
)
def test_an_invalid_cell_is_reported_with_its_location(run, column, message):
    pq.write_table(pa.table({"x": column}), "in.parquet")
    assert message in run("fit in.parquet --eps 1 --columns x", status=1).err


FAR_DATES = [datetime.datetime(9999, 12, 31, 23, 59, 59, 999999), datetime.datetime(1, 1, 1), None]


def write_int96(**columns):
    table = pa.table({"x": [0.0, 1.0, 2.0], **columns})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    return table


@pytest.mark.parametrize(
    "values",
    [
        FAR_DATES,
        [{"dates": FAR_DATES, "count": 1}] * 3,
        pa.array([[("end", FAR_DATES[0])]] * 3, pa.map_(pa.string(), pa.timestamp("us"))),
        pa.array([-1, 1_700_000_000_123_456_789, None], pa.timestamp("ns")),
    ],
)
def test_int96_timestamps_keep_their_values(run, values):
    table = write_int96(time=values)
    run("fit in.parquet --eps 1 --columns x -o out.parquet")
    assert pq.read_table("out.parquet")["time"].to_pylist() == table["time"].to_pylist()


def test_int96_far_dates_are_kept_in_text(run):
    write_int96(time=FAR_DATES)
    assert "9999-12-31 23:59:59.999999" in run("fit in.parquet --eps 1 --columns x -o -").out


def test_int96_timestamps_that_no_unit_holds_are_refused_before_the_fit(run):
    write_int96(far=FAR_DATES, precise=pa.array([1, 2, 3], pa.timestamp("ns")))
    error = run("fit in.parquet --columns x --eps 1 -o out.parquet", status=1).err
    assert "column far" in error and "column precise" in error and len(error.splitlines()) == 1
    run("fit in.parquet --eps 1 --columns x -o out.npy")


@pytest.mark.parametrize(
    "expression",
    [
        "interval '1 month 2 days 3 seconds' * i",
        "[{'count': i, 'period': interval '1 month' * i}]",
        "timetz '01:02:03+00'",
        "time '01:02:03'",
        "{'a': i}::variant",
        "'8d1f7e3c-0000-4000-8000-000000000001'::uuid",
        "'{}'::json",
        "i::decimal(4, 1)",
        "i::usmallint",
        "map {'a': i}",
        "timestamptz '2024-01-02 03:04:05+00'",
        "'POINT(1 2)'::geometry",
    ],
)
def test_logical_types_survive_a_round_trip(run, expression):
    duckdb.sql(f"copy (select i::double as x, {expression} as v from range(300) t(i)) to 'in.parquet'")
    run("fit in.parquet --eps 1 --columns x -o out.parquet")
    original, written = (
        duckdb.sql(f"select typeof(v), v::varchar from '{name}'").fetchall() for name in ("in.parquet", "out.parquet")
    )
    assert written == original
    assert pq.read_table("out.parquet").num_rows == 300


def test_an_interval_is_refused_as_text(run):
    duckdb.sql("copy (select 1.0::double as x, interval '1 month' as period) to 'in.parquet'")
    assert "column period of in.parquet has type INTERVAL" in run("fit in.parquet -o out.csv", status=1).err


class WkbType(pa.ExtensionType):
    """Arrow writes this extension type as GEOMETRY or GEOGRAPHY."""

    def __init__(self, parameters):
        self.parameters = parameters
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return json.dumps(self.parameters).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls(json.loads(serialized))


def write_geometry(name, **parameters):
    points = pa.array([struct.pack("<BIdd", 1, 1, 10, 50), None])
    table = pa.table({"x": [0.0, 1.0], "shape": pa.ExtensionArray.from_storage(WkbType(parameters), points)})
    pq.write_table(table, name, store_schema=False)


@pytest.mark.parametrize(
    "parameters", [{"crs": "EPSG:32633"}, {"crs": "srid:5"}, {"crs": "EPSG:4269", "edges": "spherical"}]
)
def test_geometry_keeps_its_logical_type_and_crs(run, parameters):
    write_geometry("in.parquet", **parameters)
    run("fit in.parquet --eps 1 --columns x -o out.parquet")
    original, written = pq.ParquetFile("in.parquet"), pq.ParquetFile("out.parquet")
    assert parameters["crs"] in written.schema.column(1).logical_type.to_json()
    assert written.schema.column(1).logical_type.to_json() == original.schema.column(1).logical_type.to_json()
    assert written.read()["shape"] == original.read()["shape"]
    assert not written.metadata.row_group(0).column(1).is_stats_set
    assert "lacks the CRS" in run("fit in.parquet --eps 1 --columns x -o out.csv").err


def test_field_metadata_and_keys_added_after_the_schema_are_kept(run):
    schema = pa.schema([pa.field("x", pa.float64(), False, {"unit": "m", "PARQUET:field_id": "7"})], {"early": "1"})
    with pq.ParquetWriter("in.parquet", schema) as writer:
        writer.write_table(pa.table([X[:, 0]], schema=schema))
        writer.add_key_value_metadata({"late": "2"})
    run("fit in.parquet --eps 1 --columns x -o out.parquet")
    written = pq.read_schema("out.parquet")
    assert written.field("x").equals(schema.field("x"), check_metadata=True)
    assert written.metadata == {b"early": b"1", b"late": b"2"}


def test_a_pandas_frame_keeps_its_index_and_categories(run):
    grades = pd.Categorical(["low"] * 150 + ["high"] * 150, ["low", "unused", "high"], ordered=True)
    frame = pd.DataFrame({"x": X[:, 0], "grade": grades}, pd.Index(np.arange(300)[::-1] ** 2, name="key"))
    frame.to_parquet("in.parquet")
    run("fit in.parquet --eps 1 --columns x -o out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet")[["x", "grade"]], frame)


def test_columns_with_one_name_are_selected_by_position(run):
    pq.write_table(pa.table(list(X.T.copy()), ["v", "v", "v"]), "in.parquet")
    run(f"fit in.parquet {OPTIONS} --columns 3,1 -o out.npy")
    assert np.load("out.npy").tolist() == compute_expected(X[:, [2, 0]])[0]


def test_a_page_that_fails_its_checksum_is_an_error(run, write):
    table = pa.table({"x": [1.5, 2.5]})
    pq.write_table(table, "in.parquet", write_page_checksum=True, compression="none", write_statistics=False)
    write(Path("in.parquet").read_bytes().replace(struct.pack("d", 2.5), struct.pack("d", 9.5)), "in.parquet")
    assert "checksum" in run("fit in.parquet --eps 1 --columns x", status=1).err


def test_a_batch_of_lists_counts_their_elements(run, monkeypatch):
    monkeypatch.setattr("gpudbscan.cli.formats.reader.BATCH_CELLS", 1000)
    pq.write_table(pa.table({"vector": [[0.5] * 99] * 30}), "in.parquet")
    run("fit in.parquet --eps 1 -o out.parquet")
    assert pq.read_metadata("out.parquet").num_row_groups == 3  # one for each batch
