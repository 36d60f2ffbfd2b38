"""CSV and TSV as people and spreadsheets save them."""

import csv
import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.cluster import DBSCAN

CLEAN = "name,x,y\na,0.5,1.5\nb,1.5,1.5\nc,2.5,1.5\nd,9.5,-7.25\n"
LABELED = "name,x,y,cluster,kind\na,0.5,1.5,0,border\nb,1.5,1.5,0,core\nc,2.5,1.5,0,border\nd,9.5,-7.25,-1,noise\n"
FIT = "fit in.csv --eps 1 --min-samples 3"
HEADERLESS = CLEAN.partition("\n")[2]
SEMICOLONS = CLEAN.replace(",", ";")

EQUIVALENT_FORMS = {
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "space after comma": CLEAN.replace(",", ", "),
    "byte-order mark": "\ufeffx,y\n0.5,1.5\n1.5,1.5\n2.5,1.5\n9.5,-7.25\n",
    "byte-order mark, no header": "\ufeff0.5,1.5\n1.5,1.5\n2.5,1.5\n9.5,-7.25\n",
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "title": "Survey\n\n" + CLEAN,
    "title, crlf": ("\nSurvey\n\n" + CLEAN).replace("\n", "\r\n"),
    "padded title": "Survey,,\n,,\n" + CLEAN,
    "padded title with a year": "Survey,2024,\n" + CLEAN,
    "title with commas": "Survey, north, 2024, final\n" + SEMICOLONS,
    "title of two lines": '"Survey\nnorth",,\n' + CLEAN,
    "comments": "# made: 2024\n# by: logger\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "blank lines": CLEAN.replace("\nb", "\n\n  \n,\nb") + "\n\n",
    "no header": HEADERLESS,
    "names like exponents": CLEAN.replace("x,y", "e0,e1"),
    "capitals": CLEAN.upper(),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "all quoted": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"\n',
    "apostrophes": CLEAN.replace("\na", "\n'a").replace("\nb", "\nb'"),
    "backslash escapes": CLEAN.replace("\na", '\n"a \\"b\\", c"'),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas, no header": "0,5;1,5\n1,5;1,5\n2,5;1,5\n9,5;-7,25\n",
    "quoted decimal commas": 'x,y\n"0,5","1,5"\n"1,5","1,5"\n"2,5","1,5"\n"9,5","-7,25"\n',
    "padded with spaces": "name      x      y\na       0.5    1.5\nb       1.5    1.5\nc  2.5 1.5  \n  d  9.5  -7.25\n",
    "padded, no header": "  0.5  1.5\n  1.5  1.5\n  2.5  1.5\n  9.5 -7.25\n",
    "padded, quoted": CLEAN.replace(",", "   ").replace("\na", '\n"a  b"').replace("\nb", '\n""'),
    "padded around commas": CLEAN.replace(",", "  , ").replace("x", '"x"').replace("\na", '\n"a, b"'),
    "single spaces, empty cell": CLEAN.replace(",", " ").replace("\nb", "\n"),
    "spaces, decimal commas": "0,5 1,5\n1,5 1,5\n2,5 1,5\n9,5 -7,25\n",
    "numbers in a text cell": "0.5,1.5,Route 66 1\n1.5,1.5,Route 9 2\n2.5,1.5,Route 1 3\n9.5,-7.25,Route 5 4\n",
    "other delimiter in every row": "x,y,tags\n0.5,1.5,a;b\n1.5,1.5,a;c\n2.5,1.5,b;c\n9.5,-7.25,a;d\n",
    "savetxt header": "# x y\n0.5 1.5\n1.5 1.5\n2.5 1.5\n9.5 -7.25\n",
    "savetxt header, commas": "# x,y\n0.5,1.5\n1.5,1.5\n2.5,1.5\n9.5,-7.25\n",
    "unnamed first column": CLEAN.replace("name", ""),
    "title with an unclosed quote": '"Survey\n' + CLEAN,
    "cell of 300 lines": CLEAN.replace("\na", '\n"' + "text\n" * 300 + '"'),
    "cell of 200 kB": CLEAN.replace("\na", '\n"' + "a" * 200_000 + '"'),
    "signs and exponents": CLEAN.replace("0.5", "+5E-1").replace("-7", "\N{MINUS SIGN}7"),
}


def fit_labels(run, options=""):
    run(f"{FIT} -o out.npy {options}")
    return np.load("out.npy").tolist()


@pytest.mark.parametrize("form", EQUIVALENT_FORMS)
def test_equivalent_form_gives_same_labels(run, write, form):
    write(EQUIVALENT_FORMS[form])
    assert fit_labels(run) == [0, 0, 0, -1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("2.5", "n/a"), "row 3 (line 4), column x: 'n/a' is not a finite number"),
        ("Title\n\n" + CLEAN.replace("\nb,1.5", '\n\n"b\nb",'), "row 2 (line 6), column x: the cell is empty"),
        (CLEAN.replace("-7.25", "NaN"), "row 4 (line 5), column y: 'NaN' is not a finite number"),
        (CLEAN.replace("0.5", "1e999"), "row 1 (line 2), column x: '1e999'"),
        (HEADERLESS.replace("0.5", ""), "row 1 (line 1), column column2: the cell is empty"),
        (CLEAN.replace("y\n", "y\n,m,m\n"), "row 1 (line 2), column x: 'm' is not"),
        (CLEAN.replace("b,1.5,", "b,"), "row 2 (line 3): expected 3 cells separated by ',', but found 2"),
        (SEMICOLONS.replace("b;", "b;b;"), "row 2 (line 3): expected 3 cells separated by ';', but found 4"),
        ('x,y,name\n0,0,a\n1,0,"b\n2,0,c\n', "line 3: a quote is not closed"),
        ("x;y\n1,250;2,500\n3,750;4,000\n", "column x: '1,250' has a comma. For a decimal comma pass --decimal ,"),
        ("x;y\n1,5;2,5\n1.000,5;4,5\n", "row 2 (line 3), column x: '1.000,5' has a point"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "the header (x,y) has 2 cells, but the rows have 4"),
        ("Title\n" + HEADERLESS, "pass --skip-rows 1"),
        ("0,1\n0.5,1.5\n1.5,1.5\n", "pass --header or --no-header"),
        (CLEAN.replace("a,", "é,").encode("cp1252"), "--encoding cp1252"),
        (CLEAN.encode("utf-16"), "--encoding utf-16"),
        ("x,y,\n0.5,1.5,\nn/a,n/a,no signal\n1.5,1.5,\n2.5,1.5,\n", "row 2 (line 3), column x: 'n/a'"),
        ("x,y,x\n0.5,1.5,2.5\n", "columns named 'x' at positions 1 and 3"),
        (",x,y\na,NA,NA\nb,1,1\nc,2,2\nd,3,3\n", "row 1 (line 2), column x: 'NA' is not"),
        (",x,y\na,lost,unknown\nb,1,1\nc,2,2\nd,3,3\n", "row 1 (line 2), column x: 'lost' is not"),
        ("x,y,\nNA,NA,no signal\n1,1,\n2,2,\n3,3,\n", "row 1 (line 2), column x: 'NA' is not"),
        ("a,NA,NA\n" + HEADERLESS, "row 1 (line 1), column column2: 'NA' is not"),
        ("a,0.5,\nb,?,?\n" + HEADERLESS, "row 2 (line 2), column column2: '?' is not"),
        ("a,,\n" + HEADERLESS, "line 1 is empty in every numeric column"),
        ("name  x  y\na  1  1\nNew York  2  2\nb  3  3\nc  4  4\n", "row 2 (line 3): expected 3 cells"),
        ("x y\n" + "1 2\n" * 300 + "1  2\n", "pass --delimiter spaces"),
        ("name,x,400\n" + HEADERLESS, "x, 400 could be column names or data"),
        ("x,y\n1,2\n3,4\nend", "row 3 (line 4): expected 2 cells"),
        ("a,[1.5 2.5 3.5]\nb,[1.5 2.25 3.5]\n", "has no column of numbers"),
        ("", "no rows"),
        ("x,y\n", "no rows"),
    ],
)
def test_invalid_file_reports_cause_and_line_and_writes_nothing(run, write, content, message):
    write(content)
    assert message in run(f"{FIT} -o out.csv", status=1).err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Title\n" + HEADERLESS, "--skip-rows 1"),
        ("a,b,c\n" + CLEAN, "--skip-rows 1"),
        ("a,b,c\n" + HEADERLESS, "--skip-rows 1 --no-header"),
        ("0,1\n0.5,1.5\n1.5,1.5\n2.5,1.5\n9.5,-7.25\n", "--header"),
        ("0,1\n1,1\n2,1\n9,-7\n", "--no-header"),
        (CLEAN.replace(",", "  "), "--delimiter spaces"),
        ("Survey,,\n" + HEADERLESS, "--skip-rows 1"),
        (CLEAN.replace(",", ":"), "--delimiter :"),
        (CLEAN.replace(",", "\t"), "--delimiter tab"),
        ("x;y\n1,500;1,000\n2,500;1,000\n3,500;1,000\n9,000;7,250\n", "--decimal ,"),
        (CLEAN.replace("a,", "é,").encode("cp1252"), "--encoding cp1252"),
        (CLEAN.encode("utf-16"), "--encoding utf-16"),
    ],
)
def test_flag_resolves_ambiguous_file(run, write, content, options):
    write(content)
    assert fit_labels(run, options) == [0, 0, 0, -1]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("header", ["x,y\n", "Survey,\n,\nx,y\n", ""])
@pytest.mark.parametrize("empty_row", [",", '"",""', " , ", '"\n",', "\N{NO-BREAK SPACE},"])
def test_a_row_of_empty_cells_is_kept_as_skipped(run, write, monkeypatch, delimiter, header, empty_row):
    monkeypatch.setattr("gpudbscan.cli.formats.text.BLOCK_CHARACTERS", 30)
    rows = [empty_row, "0.5,1.5", "", empty_row, "1.5,1.5", "2.5,1.5", "9.5,1.5", empty_row]
    write((header + "\r\n".join(rows)).replace(",", delimiter))
    assert "Skipping 3 of 7 rows: every cell is empty" in run(f"{FIT} --columns 1,2 -o out.npy").err
    assert np.load("out.npy").tolist() == [-1, 0, -1, 0, 0, -1, -1]


@pytest.mark.parametrize("cache_bytes", [0, 1000])
def test_a_missing_value_in_the_only_column_is_kept_as_skipped(run, write, monkeypatch, cache_bytes):
    monkeypatch.setattr("gpudbscan.cli.formats.text.MAX_CACHE_BYTES", cache_bytes)
    write('x\n0.5\n""\n\n9.5\n')
    assert run(f"{FIT} -o -").out == "x,cluster,kind\n0.5,-1,noise\n,-1,skipped\n9.5,-1,noise\n"


@pytest.mark.parametrize("last_row", ["Total,14,-2.75", "Total,14,-2.75\n,,\n", "Mean,3.5,-0.688"])
def test_summary_row_is_rejected(run, write, last_row):
    write(CLEAN + last_row)
    assert "row 5 (line 6) is labeled" in run(FIT, status=1).err


def test_last_point_named_total_is_kept(run, write):
    write(CLEAN + "Total,3,1.5\n")
    assert fit_labels(run) == [0, 0, 0, -1, 0]


def test_cells_round_trip_unchanged(run, write):
    rows = [
        ["id", "x", "y", " note ", "day", ""],
        ["007", "0.50", "1e0", 'a "b", c', "01/02/2024", ""],
        ["12345678901234567890123", "1.5", "+1", "two\r\nlines", "2024-01-02T03:04:05+01:00", ""],
        ["C:\\new\\", "1.5", "1", "D:\\a, b\\", "\\", "=1+1"],
        ["1E5", " 2.5", "1.000", "NULL", "", "日本"],
    ]
    text = io.StringIO(newline="")
    csv.writer(text).writerows(rows)
    write(text.getvalue())
    run(f"{FIT} --columns x,y -o out.csv")
    added = [["cluster", "kind"], *[["0", "core"]] * 4]
    with open("out.csv", newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [row + added_cells for row, added_cells in zip(rows, added, strict=True)]


@pytest.mark.parametrize(
    ("content", "output", "delimiter"),
    [(CLEAN, "out.tsv", "\t"), (CLEAN.replace(",", "\t"), "out.CSV", ","), (SEMICOLONS, "out.csv", ";")],
)
def test_output_suffix_selects_delimiter(run, write, content, output, delimiter):
    write(content)
    run(f"{FIT} -o {output}")
    assert Path(output).read_text() == LABELED.replace(",", delimiter)


def test_gzipped_text_is_read_and_written(run, write):
    write(gzip.compress(CLEAN.encode()), "in [1].csv.GZ")
    run("fit 'in [1].csv.GZ' --eps 1 --min-samples 3 -o out.tsv.gz")
    assert gzip.decompress(Path("out.tsv.gz").read_bytes()).decode() == LABELED.replace(",", "\t")


def test_stdout_holds_only_rows_when_piped(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    outcome = run("fit - --eps 1 --min-samples 3 -o -")
    assert outcome.out == LABELED
    assert "cluster" in outcome.err


@pytest.mark.parametrize("cache_bytes", [5000, 2**27])
def test_row_and_line_numbers_are_correct_across_blocks(run, write, monkeypatch, cache_bytes):
    monkeypatch.setattr("gpudbscan.cli.formats.text.MAX_CACHE_BYTES", cache_bytes)
    monkeypatch.setattr("gpudbscan.cli.formats.text.BLOCK_CHARACTERS", 1000)
    X = np.random.default_rng(0).uniform(0, 25, (700, 2))
    lines = ["x,y", *(f"{x!r},{y!r}" + "\n " * (row % 50 == 0) for row, (x, y) in enumerate(X.tolist()))]
    write("\n".join(lines))
    run(f"{FIT} -o out.csv")
    written = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=[0, 1, 2])
    np.testing.assert_array_equal(written, np.column_stack([X, DBSCAN(1, min_samples=3).fit_predict(X)]))

    write("\n".join([*lines, "1,oops"]))
    assert "row 701 (line 716), column y: 'oops'" in run(FIT, status=1).err
    write("\n".join([*lines, "1,é"]).encode("cp1252"))
    assert "--encoding" in run(FIT, status=1).err


@pytest.mark.parametrize(
    "content",
    [
        "a,lost,unknown\nb,1.5,2.5\nc,2.5,3.5\n",
        "a,No fix,#VALUE!\nb,1.5,2.5\nc,2.5,3.5\n",
        "a,weg,fort\nb,1.5,2.5\nc,weg,3.5\nd,2.5,3.5\ne,2.5,3.5\n",
        "2024-01-01,weg,fort\n2024-01-02,1.5,2.5\n2024-01-03,2.5,3.5\n",
    ],
)
def test_a_first_row_of_placeholders_is_not_taken_for_the_header(run, write, content):
    write(content)
    command = "fit in.csv --columns 2,3 --eps 1 --skip-invalid -o -"
    assert "could be column names or data; pass --header or --no-header" in run(command, status=1).err
    assert run(f"{command} --no-header").out.splitlines()[1] == f"{content.splitlines()[0]},-1,skipped"
    assert run(f"{command} --header").out.splitlines()[0] == f"{content.splitlines()[0]},cluster,kind"


@pytest.mark.parametrize(("title", "delimiter"), [("Depots, by city", ","), ("# my tool, v2", ","), ("My survey", " ")])
def test_a_title_with_as_many_cells_as_the_header_is_skipped(run, write, title, delimiter):
    write(f"{title}\n" + "lat,lon\n40.7,-74.0\n51.5,-0.1\n".replace(",", delimiter))
    outcome = run("fit in.csv --eps 200 --min-samples 2 --skip-invalid -o -")
    assert "Taking line 2" in outcome.err
    assert outcome.out.replace(delimiter, ",") == "lat,lon,cluster,kind\n40.7,-74.0,-1,noise\n51.5,-0.1,-1,noise\n"


@pytest.mark.parametrize("prefix", ["", "name,", "name\t", "name;"])
@pytest.mark.parametrize("point", ["POINT (1.5 2.5)", "POINT(1 2)", "POINT Z (1 2 3)", "SRID=32633;POINT (1 2)"])
def test_wkt_is_not_split_at_its_spaces(run, write, prefix, point):
    pytest.importorskip("shapely")
    point = f'"{point}"' if ";" in point and ";" in prefix else point
    write(f"{prefix}geometry\n" + f"{prefix.replace('name', 'a')}{point}\n" * 3)
    run(f"{FIT} --metric euclidean -o out.npy")
    assert np.load("out.npy").tolist() == [0, 0, 0]
