"""Typed values in text output keep their meaning, or the command fails before the fit."""

import csv
import io
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpudbscan

FIT = "fit in.parquet --eps 1 -o -"


def write_column(values):
    pq.write_table(pa.table({"x": [0.5] * len(values), "y": [1.5] * len(values), "value": values}), "in.parquet")


def parse_ticks(timestamp, unit):
    return int(np.datetime64(timestamp, unit).astype(np.int64))


@pytest.mark.parametrize(
    ("value", "data_type", "expected"),
    [
        (10**6, pa.duration("us"), "1000000 us"),
        ([1, None], pa.list_(pa.duration("s")), '["1 s", null]'),
        (
            {"t": parse_ticks("11103-08-29", "us")},
            pa.struct({"t": pa.timestamp("us")}),
            '{"t": "11103-08-29 00:00:00.000000"}',
        ),
        ([1], pa.list_(pa.timestamp("ns"), 1), '["1970-01-01 00:00:00.000000001"]'),
        ([("k", 1)], pa.map_(pa.string(), pa.duration("ms")), '[["k", "1 ms"]]'),
        ({"b": b"\xff", "d": Decimal("1.10")}, None, '{"b": "ff", "d": "1.10"}'),
        (0, pa.timestamp("ms", "Asia/Tokyo"), "1970-01-01 09:00:00.000+0900"),
        # Tokyo's offset was then 9:18:59.
        (parse_ticks("1880-01-01", "ms"), pa.timestamp("ms", "Asia/Tokyo"), "1880-01-01 00:00:00.000Z"),
        (3_600_000, pa.time32("ms"), "01:00:00.000"),
    ],
)
def test_typed_value_is_written_with_its_meaning(run, value, data_type, expected):
    write_column(pa.array([None, value, value], data_type))
    rows = csv.DictReader(io.StringIO(run(FIT).out))
    assert [row["value"] for row in rows] == ["", expected, expected]


@pytest.mark.parametrize(
    "values",
    [
        pa.array([0, 2**62], pa.timestamp("us")),
        pa.array([[0], [2**62]], pa.list_(pa.timestamp("us", "UTC"))),
        pa.array([2**31 - 1], pa.date32()),
        pa.array([0], pa.timestamp("ms", "Mars/Olympus")),
        pa.ExtensionArray.from_storage(pa.opaque(pa.int64(), "period", "vendor"), pa.array([648])),
    ],
)
def test_value_without_text_form_is_rejected_before_the_fit(run, monkeypatch, values):
    write_column(values)
    monkeypatch.setattr(gpudbscan, "fit", lambda *args, **options: pytest.fail("the fit ran"))
    outcome = run(FIT, status=1)
    assert "column value of in.parquet holds" in outcome.err and "write .parquet" in outcome.err
    assert outcome.out == ""
