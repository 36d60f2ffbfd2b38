"""`--where` and `--skip-invalid`: the selected rows get scikit-learn's labels, and the others stay in the output."""

import csv
import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from tests.cli.formats.points import OPTIONS, X, compute_expected_with_skipped_rows

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytest.importorskip("duckdb")

CLASSES = np.random.default_rng(1).integers(1, 6, len(X)).astype(np.uint8)
SMALL_FIT = "fit in.csv --columns x,y --eps 1 --min-samples 1 -o out.csv"


def read_rows(name="out.csv", delimiter=","):
    with open(name, newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def read_labels_and_kinds():
    rows = read_rows()
    return [int(row["cluster"]) for row in rows], [row["kind"] for row in rows]


def get_fitted_rows(name="out.csv", delimiter=","):
    return [index for index, row in enumerate(read_rows(name, delimiter)) if row["kind"] != "skipped"]


def write_scan(name, points):
    """Write `points` and CLASSES, and return the names of the coordinate columns and of the class column."""
    table = pa.table({"x": points[:, 0], "y": points[:, 1], "z": points[:, 2], "classification": CLASSES})
    if name == "in.npy":
        np.save(name, np.column_stack([points, CLASSES]))
        return "1,2,3", "column4"
    if name == "in.csv":
        np.savetxt(name, np.c_[points, CLASSES], "%.17g", ",", header=",".join(table.column_names), comments="")
    elif name == "in.parquet":
        pq.write_table(table, name)
    else:
        Path(name).mkdir()
        for part in range(3):
            pq.write_table(table.slice(100 * part, 100), f"{name}/part.{part}.parquet")
    return "x,y,z", "classification"


@pytest.mark.parametrize("name", ["in.csv", "in.parquet", "in.npy", "directory"])
@pytest.mark.parametrize("is_in_memory", [True, False])
def test_both_flags_skip_rows_of_every_format(run, monkeypatch, name, is_in_memory):
    if not is_in_memory:
        monkeypatch.setattr("gpudbscan.cli.fit_input.get_available_memory", lambda: 100)
        monkeypatch.setattr("gpudbscan.cli.formats.reader.BATCH_CELLS", 100)
        monkeypatch.setattr("gpudbscan.cli.formats.text.BLOCK_CHARACTERS", 2000)
    points = X.copy()
    points[[0, 150, 299], [0, 1, 2]] = np.nan, np.inf, -np.inf
    points[100:200:3, 0] = np.nan
    columns, class_name = write_scan(name, points)
    flags = f"--columns {columns} --where '{class_name} != 2' --skip-invalid"
    outcome = run(f"fit {name} {OPTIONS} {flags} -o out.csv --json")
    is_invalid = ~np.isfinite(points).all(axis=1)
    skipped_mask = is_invalid | (CLASSES == 2)
    assert read_labels_and_kinds() == compute_expected_with_skipped_rows(X, skipped_mask)
    assert (json.loads(outcome.out)["rows"], json.loads(outcome.out)["skipped"]) == (300, skipped_mask.sum())
    assert f"Skipping {(CLASSES == 2).sum()} of 300 rows: --where is false" in outcome.err
    assert f"Skipping {(is_invalid & (CLASSES != 2)).sum()} of 300 rows: one of" in outcome.err


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_where_adds_to_the_withheld_points_of_a_scan(run, suffix):
    laspy = pytest.importorskip("laspy")
    scan = laspy.create(point_format=3)
    scan.x, scan.y, scan.z = X.T
    scan.classification, scan.withheld = CLASSES, np.arange(300) % 7 == 0
    scan.write(f"in.{suffix}")
    run(f"fit in.{suffix} {OPTIONS} --where 'classification != 2 and z < 8' --skip-invalid -o out.{suffix}")
    output = laspy.read(f"out.{suffix}")
    skipped_mask = (CLASSES == 2) | (np.array(scan.z) >= 8) | (np.arange(300) % 7 == 0)
    assert output.cluster.tolist() == compute_expected_with_skipped_rows(scan.xyz, skipped_mask)[0]
    assert ((output.kind == 3) == skipped_mask).all()


@pytest.mark.parametrize(
    ("cells", "condition", "expected_rows"),
    [
        (["9", "10", " 11 "], "v > 9", [1, 2]),
        (["1.5", "", "NA", "nan", "2e1", "−3", "+4"], "v > 1", [0, 4, 6]),
        (["1.5", "", "NA"], "v IS NULL", [1, 2]),
        (["1", "2", ""], "v IS DISTINCT FROM 2", [0, 2]),
        (["1"] * 300 + ["1.5"], "v > 1.2", [300]),
        (["9007199254740993", "9007199254740992"], "v = 9007199254740993", [0]),
        (["18446744073709551615", "18446744073709551614"], "v = 18446744073709551615", [0]),
        (["07", "7"], "v = '07'", [0]),
        (["10001", "10002"], "v IN ('10001', NULL)", [0]),
        (["2", "3"], "v > 2.4", [1]),
        (["0x10", "16"], "v = '16'", [1]),
        (["NA", "DE", ""], "v != 'DE'", [0]),
        (["5", "lost", "1"], "TRY_CAST(v AS DOUBLE) > 2", [0]),
        (["True", "false", "TRUE"], "v", [0, 2]),
        (["2024-01-02T09:00:00", "2024-01-02 11:00:00", "2024-01-01"], "v < '2024-01-02 10:00'", [0, 2]),
        (["2024-01-02T09:00+09:00", "2024-01-02T03:00Z"], "v < '2024-01-02 01:00'", [0]),
        (["2024-01-02 03:00", "2024-01-02 05:00"], "v > '2024-01-02 09:00:00+05:00'", [1]),
        (["2024-01-02 03:00:00.000000001", "2024-01-02 03:00"], "v > '2024-01-02 03:00:00'", [0]),
        (["03/01/2024", "12/01/2023"], "strptime(v, '%d/%m/%Y') > '2023-06-01'", [0]),
        (["bus", "car", "bike"], "V IN ('bus', 'bike') AND \"1\" == 0", [0, 2]),
        (["", ""], "v IS NULL", [0, 1]),
    ],
)
def test_where_infers_the_types_of_text(run, write, cells, condition, expected_rows):
    write("x,y,v\n" + "".join(f"0,0,{cell}\n" for cell in cells))
    run(f"{SMALL_FIT} --where {json.dumps(condition)}")
    assert get_fitted_rows() == expected_rows
    assert [row["v"] for row in read_rows()] == cells


def test_where_reads_decimal_commas(run, write):
    write("x;y;speed in km/h\n0,5;0;1,250\n0,5;0;10\n")
    run(f"""{SMALL_FIT} --where '"speed in km/h" < 2'""")
    assert get_fitted_rows(delimiter=";") == [0]


@pytest.mark.parametrize(
    ("values", "condition", "expected_rows"),
    [
        (pa.array([np.nan, 1, None, 9], pa.float32()), "v > 5", [3]),
        (pa.array(np.float16([np.nan, 9])), "v > 5", [1]),
        (pa.array([0.1, 0.2], pa.float32()), "v = 0.1", [0]),
        (pa.array([200, 100], pa.uint8()), "v + v > 300", [0]),
        (pa.array(["a", "b"]).dictionary_encode(), "v = 'b'", [1]),
        (pa.array([{"depth": 1}, {"depth": 2}]), "v.depth = 2", [1]),
        (pa.array([datetime(2024, 1, 1, hour, tzinfo=UTC) for hour in (1, 9)]), "hour(v) = 9", [1]),
    ],
)
def test_where_on_typed_columns(run, values, condition, expected_rows):
    pq.write_table(pa.table({"x": np.zeros(len(values)), "v": values}), "in.parquet")
    run(f"fit in.parquet --columns x --eps 1 -o out.csv --where {json.dumps(condition)}")
    assert get_fitted_rows() == expected_rows


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("speed > 1", "has no column 'speed'. Its columns are x, y, v"),
        ('v = "bus"', "use single quotes: 'bus'"),
        ("x >", "syntax error"),
        ("", "not a valid SQL condition"),
        ("(x > 0) & (y > 0)", "AND, OR and NOT"),
        ("x + 1", "write a condition"),
        ("'x' = 'y'", "uses no column"),
        ("v > 1", "compares v, which is text, with a number"),
        ("v IN (2, 3)", "compares v, which is text, with a number"),
        ("x = v", "compares v, which is text, with a number"),
        ("x = '1.4'", "compares x, which holds numbers, with the text '1.4'"),
        ("'0.6' <= X", "with the text '0.6'"),
        ("x NOT IN ('3', '1.4')", "with the text '1.4'"),
        ("x BETWEEN '1.4' AND 3", "with the text '1.4'"),
        ("x > avg(x)", "aggregates"),
        ("x > avg(x) OVER ()", "window function"),
        ("x IN (SELECT x FROM 'in.csv')", "subquery"),
        ("x > 0; COPY (SELECT 1) TO 'out.csv'", "more than one statement"),
        ("__import__('os') > x", "__import__"),
        ("x > 100", "no rows left to cluster: --where is false"),
    ],
)
def test_an_invalid_condition_names_the_cause(run, write, condition, cause):
    write("x,y,v\n1,2,bus\n3,4,car\n")
    error = run(f"{SMALL_FIT} --where {json.dumps(condition)}", status=1).err.splitlines()[-1]
    assert error.startswith("gpudbscan: error:")
    assert cause in error
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(
    "row",
    [",2,1,7", "n/a,2,1,7", "1,lost,1,7", "1,inf,1,7", "1,1e999,1,7", "91,2,1,7", "1,2,,7", "1,2,1,", "1,2,1,NA"],
)
def test_the_error_for_an_invalid_cell_names_the_flag_that_skips_it(run, write, row):
    write(f"lat,lon,w,g\n1,2,1,7\n1,2,1,7\n-90,179,1,7\n{row}\n1,2,1,8\n")
    command = "fit in.csv --eps 10 --min-samples 2 --weights w --groups g -o out.csv"
    assert "pass --skip-invalid" in run(command, status=1).err
    report = run(f"{command} --skip-invalid").err
    assert "Skipping 1 of 5 rows" in report
    assert "first in row 4 (line 5)" in report
    assert read_labels_and_kinds() == ([0, 0, -1, -1, -1], ["core", "core", "noise", "skipped", "noise"])
    assert Path("out.csv").read_text().splitlines()[4] == f"{row},-1,skipped"


def test_skip_invalid_on_lists(run):
    vectors = [None, [0.0, 0.0], [], [0.0, None], [np.nan, 0.0], [0.0, 0.5], None]
    pq.write_table(pa.table({"vector": vectors}), "in.parquet")
    run("fit in.parquet --eps 1 --min-samples 2 --skip-invalid -o out.csv")
    assert get_fitted_rows() == [1, 5]


def test_skip_invalid_does_not_hide_a_rounded_integer_or_a_total(run, write):
    write("x,y\n1,2\n,2\n9007199254740993,2\n")
    assert "row 3 (line 4), column x: the integer" in run(f"{SMALL_FIT} --skip-invalid", status=1).err
    write("name,x,y\na,1,2\nb,,2\nc,3,4\nd,5,6\nTotal,9,14\n")
    assert "row 5 (line 6) is labeled 'Total'" in run(f"{SMALL_FIT} --skip-invalid", status=1).err
    assert "Warning" not in run(f"""{SMALL_FIT} --skip-invalid --where "name != 'Total'" """).err


@pytest.mark.parametrize("rows", ["1;2\n" * 250 + "1,5;2\n", "1.5;2\n1,234.5;2\n", "1,5;2\n1.234,5;2\n"])
def test_a_number_in_another_notation_is_not_skipped(run, write, rows):
    write(f"x;y\n{rows}")
    assert "decimal" in run(f"{SMALL_FIT} --skip-invalid", status=1).err.splitlines()[-1]


@pytest.mark.parametrize("condition", ["v > '04/01/2023'", "v BETWEEN '01/01/2023' AND '31/12/2023'"])
def test_dates_that_stay_text_are_not_ordered_alphabetically(run, write, condition):
    write("x,y,v\n1,2,03/01/2024\n1,2,12/01/2023\n")
    assert "strptime" in run(f"{SMALL_FIT} --where {json.dumps(condition)}", status=1).err


def test_all_rows_invalid_is_an_error(run, write):
    write("x,y\n,1\n2,\n")
    assert "no rows left to cluster: one of x, y is empty" in run(f"{SMALL_FIT} --skip-invalid", status=1).err


def test_a_precomputed_matrix_has_no_rows_to_skip(run):
    np.save("in.npy", np.zeros((3, 3)))
    assert "precomputed" in run("fit in.npy --metric precomputed --eps 1 --skip-invalid", status=1).err


def test_parquet_output_has_numbers_unless_a_skipped_cell_is_text(run, write):
    write("x,y\n1.5,2\n,3\n4,lost\n")
    run("fit in.csv --columns x,y --eps 1 --skip-invalid -o out.parquet")
    table = pq.read_table("out.parquet")
    assert (table["x"].to_pylist(), table["y"].to_pylist()) == ([1.5, None, 4], ["2", "3", "lost"])


def test_eps_takes_both_flags(run):
    write_scan("in.parquet", X)
    outcome = run("eps in.parquet --columns x,y,z --where 'classification = 2' --skip-invalid --json")
    counts = json.loads(outcome.out)["sweep"][0]
    assert counts["core"] + counts["border"] + counts["noise"] == (CLASSES == 2).sum()
