"""Quotes and backslashes in text input: every row and cell is kept, or an error names the line and the flag."""

import csv
import io
import random
import subprocess
import sys
from pathlib import Path

import pytest

FIT = "fit in.csv --eps 1 --columns x,y -o out.csv"


def read_output_rows():
    with open("out.csv", newline="", encoding="utf-8") as file:
        return [row[:-2] for row in csv.reader(file)][1:]


def make_table(notes, note_column=2, delimiter=","):
    rows = [["x", "y"], *([str(row), f"{row}.5"] for row in range(len(notes)))]
    for row, note in zip(rows, ["note", *notes], strict=True):
        row.insert(note_column, note)
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.fixture(params=[7, 2**22], ids=["small blocks", "one block"])
def block_size(request, monkeypatch):
    monkeypatch.setattr("gpudbscan.cli.formats.text.BLOCK_CHARACTERS", request.param)


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("preceding_row_count", [2, 300])
def test_irregular_quotes_and_backslashes_keep_their_text(run, write, preceding_row_count):
    expected_by_cell = {
        '"Joe" Diner': '"Joe" Diner',
        '"Joe, Jr" Diner': '"Joe, Jr" Diner',
        '5" nail': '5" nail',
        r"C:\new\t": r"C:\new\t",
        r'"a \"b\", C:\new"': r'a "b", C:\new',
        r'"D:\a, b\"': "D:\\a, b\\",
        r'"5\""': '5"',
        '"a ""b"", c"': 'a "b", c',
        '"two\nlines"': "two\nlines",
        "end\\": "end\\",
    }
    write(make_table(["a"] * preceding_row_count + list(expected_by_cell)))
    run(FIT)
    assert [row[2] for row in read_output_rows()] == ["a"] * preceding_row_count + list(expected_by_cell.values())


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("note_column", [0, 1, 2])
@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(("first", "second"), [('"open', '"other'), ('"open', "b"), ('"open', '5"'), ('"', '"')])
def test_stray_quotes_name_the_line_and_quoting_none_keeps_every_row(run, write, first, second, delimiter, note_column):
    notes = ["a", "a", first, "b", second, "c", "d"]
    write(make_table(notes, note_column, delimiter))
    message = run(FIT, status=1).err
    assert "line 4:" in message and "--quoting none" in message
    run(f"{FIT} --quoting none")
    assert [row[note_column] for row in read_output_rows()] == notes


def test_stray_quotes_below_the_sample_are_found(run, write):
    notes = ["a"] * 1000
    notes[300], notes[700] = '"open', 'closed"'
    write(make_table(notes, delimiter="\t"))
    assert "line 302: a quote in column note encloses lines that look like rows" in run(FIT, status=1).err
    run(f"{FIT} --quoting double")
    assert len(read_output_rows()) == 600


def test_quote_in_header_does_not_enclose_rows(run, write):
    write('x,y,"note\n1,1,a\n2,2,5"\n3,3,b\n4,4,c\n')
    assert "line 1: a quote in column" in run(FIT, status=1).err


def test_unclosed_quote_is_reported_without_reading_to_the_end(run, write, monkeypatch):
    monkeypatch.setattr("gpudbscan.cli.formats.text.BLOCK_CHARACTERS", 100)
    monkeypatch.setattr("gpudbscan.cli.formats.text.MAX_QUOTED_CELL_BYTES", 1000)
    write(make_table(['"open', *["a"] * 20_000]).encode() + b"\xff")
    assert "line 2: a quote is not closed" in run(FIT, status=1).err


def test_backslash_before_closing_quote_is_resolved_by_flag(run, write):
    write(make_table(["a", r'"5\", long"', '"Joe" Diner', "c"]))
    assert "pass --quoting backslash" in run(FIT, status=1).err
    run(f"{FIT} --quoting backslash")
    assert read_output_rows()[1][2] == '5", long'


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_random_cells_from_the_csv_module_round_trip(run, write, quoting, line_end):
    generator = random.Random(0)
    alphabet = ["a", "é", '"', ",", ";", " ", "\\", "\n", "\r", "\r\n", "\t", "\ufeff"]

    def make_cell():
        return "".join(generator.choices(alphabet, k=generator.randrange(6)))

    rows = [[make_cell(), str(row), f"{row}.5", make_cell()] for row in range(300)]
    text = io.StringIO(newline="")
    csv.writer(text, quoting=quoting, lineterminator=line_end).writerows([["a", "x", "y", "b"], *rows])
    write(text.getvalue())
    run(FIT)
    assert read_output_rows() == rows

    write(text.getvalue() + "a,1,oops,b")
    expected_line = len(text.getvalue().splitlines()) + 1
    assert f"row 301 (line {expected_line}), column y" in run(FIT, status=1).err


def test_importing_the_text_reader_leaves_the_csv_field_limit_unchanged():
    code = "import csv; limit = csv.field_size_limit(); import gpudbscan.cli.formats.text"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert csv.field_size_limit() == limit"],
        cwd=Path(__file__).parents[2],
        check=True,
    )
