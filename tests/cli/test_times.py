"""`--time` and `--time-eps`."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

pa = pytest.importorskip("pyarrow")


def write_times(write, cells):
    write("x,y,when\n" + "".join(f'0.5,0.5,"{cell}"\n' for cell in cells))


def fit_times(run, flags, name="in.csv"):
    output = run(f"fit {name} --eps 1 --min-samples 2 --time when -o - {flags}").out
    return [row["cluster"] for row in csv.DictReader(output.splitlines())]


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31 23:58:00", "2024-02-01T00:03:00", "2024-02-01 00:08:00.000001"],
        ["2024-01-31 23:58", " 2024-02-01 00:03 ", "2024-02-01 00:08:00.000000001"],
        ["2024-01-31T23:58:00Z", "2024-02-01 05:33:00+05:30", "2024-01-31 19:08:01 -0500"],
        ["2024-01-31 23:58:00 UTC", "2024-02-01 01:03:00+01", "Thu, 01 Feb 2024 00:08:01 GMT"],
        ["2024/1/31 23:58", "2024/2/1 0:03", "2024/2/1 0:09"],
        ["1/31/2024 11:58 PM", "2/1/2024 12:03:00\N{NARROW NO-BREAK SPACE}AM", "2/1/2024 12:08 p.m."],
        ["1/31/24 23:58", "2/1/24 0:03", "2/1/24 0:09"],
        ["31/01/2024 23:58", "01/02/2024 00:03", "01/02/2024 00:09"],
        ["01.02.2024 23:58:00", "02.02.2024 00:03:00", "02.02.2024 00:08:00,5"],
        ["31-Jan-24 23:58", "February 1st, 2024, 12:03 am", "1 Sept 2024"],
        ["20240131235800", "20240201000300", "20240201000801"],
        ["20240131T235800Z", "20240201T000300Z", "20240201T000801Z"],
        ["23:58:00", "24:03:00", "24:08:00.5"],
    ],
    ids=lambda cells: cells[0],
)
def test_the_first_two_are_exactly_five_minutes_apart(run, write, cells):
    write_times(write, cells)
    assert fit_times(run, "--time-eps 5min") == ["0", "0", "-1"]
    assert fit_times(run, "--time-eps 299.999s") == ["-1", "-1", "-1"]


def test_integers_are_not_rounded(run, write):
    write_times(write, [1_700_000_000_000_000_001 + offset for offset in (0, 100, 201)])
    assert fit_times(run, "--time-eps 100") == ["0", "0", "-1"]
    write("x,y,when\n0,0,0.25\n0,0,0.5\n0,0,1\n")
    assert fit_times(run, "--time-eps 0.25") == ["0", "0", "-1"]


def test_an_ambiguous_date_needs_date_order(run, write):
    write_times(write, ["01/02/2024", "02/02/2024", "01/03/2024"])
    error = run("fit in.csv --eps 1 --time when --time-eps 1d", status=1).err
    assert "row 1 (line 2), column when: '01/02/2024' may be day/month/year or month/day/year" in error
    assert fit_times(run, "--time-eps 1d --date-order dmy") == ["0", "0", "-1"]
    assert fit_times(run, "--time-eps 1d --date-order mdy") == ["0", "-1", "0"]


@pytest.mark.parametrize(
    ("cells", "flags", "message"),
    [
        (["13/02/2024", "02/13/2024"], "--time-eps 1d", "'02/13/2024' is a date only as month/day/year"),
        (["2024-02-29", "2023-02-29"], "--time-eps 1d", "row 2 (line 3), column when: '2023-02-29' is not a valid"),
        (["2024-01-01", ""], "--time-eps 1d", "row 2 (line 3), column when: the cell is empty"),
        (["2024-01-01 10:00 CST"], "--time-eps 1d", "a time zone is Z, UTC or an offset"),
        (["2024-01-01 10:00Z", "2024-01-01 10:00"], "--time-eps 1d", "has no time zone, unlike the first row"),
        (["2024-01-01"], "--time-eps 5", "holds dates, so --time-eps needs a unit"),
        (["1700000000"], "--time-eps 5min", "must be a number in that unit: 300 if they are seconds"),
        (["1", "2", "soon"], "--time-eps 5", "'soon' is not a finite number"),
        (["1", str(2**63)], "--time-eps 5", "exceeds int64"),
        (["1"], "", "--time needs --time-eps"),
    ],
)
def test_errors_name_the_cause(run, write, cells, flags, message):
    write_times(write, cells)
    assert message in run(f"fit in.csv --eps 1 --time when {flags}", status=1).err


def test_time_flags_need_time(run, write):
    write_times(write, ["1"])
    for flags in "--time-eps 1", "--date-order dmy":
        assert "--time COLUMN" in run(f"fit in.csv --eps 1 {flags}", status=1).err


def test_skip_invalid_skips_rows_without_a_time(run, write):
    write_times(write, ["2024-01-01", "", "NA", "2024-01-02"])
    assert fit_times(run, "--time-eps 1d --skip-invalid") == ["0", "-1", "-1", "0"]


@pytest.mark.parametrize(
    ("data_type", "time_eps"),
    [
        (pa.timestamp("ns", "Asia/Tokyo"), "100ns"),
        (pa.duration("ms"), "0.1s"),
        (pa.date32(), "100d"),
        (pa.time32("ms"), "100ms"),
        (pa.uint16(), "100"),
        (pa.float32(), "100"),
    ],
    ids=str,
)
def test_parquet_types(run, data_type, time_eps):
    import pyarrow.parquet as pq

    ticks = pa.array([0, 100, 201, None], pa.int64() if data_type.bit_width == 64 else pa.int32())
    pq.write_table(pa.table({"x": [0.5] * 4, "y": [0.5] * 4, "when": ticks.cast(data_type)}), "in.parquet")
    assert fit_times(run, f"--time-eps {time_eps} --skip-invalid", "in.parquet") == ["0", "0", "-1", "-1"]


def test_las_gps_time_is_in_seconds(run):
    laspy = pytest.importorskip("laspy")
    scan = laspy.create(point_format=6, file_version="1.4")
    scan.x = scan.y = scan.z = np.zeros(3)
    scan.gps_time = 3e8 + np.array([0, 0.5, 1.25])
    scan.write("scan.las")
    run("fit scan.las --eps 1 --min-samples 2 --time gps_time --time-eps 500ms -o labels.npy")
    assert np.load("labels.npy").tolist() == [0, 0, -1]


def test_summary_and_json_have_the_times(run, write):
    write_times(write, ["2024-01-01 10:00+01:00", "2024-01-01 09:04Z"])
    outcome = run("fit in.csv --eps 1 --min-samples 2 --time when --time-eps 5min --summary stays.csv --json")
    assert json.loads(outcome.out)["time_eps"] == "5min"
    (row,) = csv.DictReader(Path("stays.csv").read_text().splitlines())
    assert (row["start_time"], row["end_time"]) == ("2024-01-01 09:00:00.000000Z", "2024-01-01 09:04:00.000000Z")


def test_eps_command_uses_the_times(run, write):
    write("x,when\n" + "".join(f"{row % 7 / 7},{row // 7 * 10}\n" for row in range(70)))
    sweep = json.loads(run("eps in.csv --time when --time-eps 1 --min-samples 3 --json").out)["sweep"]
    assert sweep[-1]["clusters"] == 10
