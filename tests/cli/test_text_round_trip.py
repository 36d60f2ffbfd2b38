"""Random tables that the `csv` module writes are read back cell for cell, or refused with the flag that decides."""

import csv
import io
import random

import pytest

from gpudbscan.cli.arguments import build_parser
from gpudbscan.cli.input_files import open_input
from gpudbscan.cli.messages import InputError

pytest.importorskip("pyarrow")

TEXTS = [
    *("a", "Route 66", '5" nail', '"Joe" Diner', "a,b", "x;y", "a|b", "a\tb", "one\ntwo", "one\r\ntwo", "C:\\new\\"),
    *("", "NA", " pad ", "é", "#1", '\\"', '"', "=1", "12 Main St, Apt 4", "2024-01-02 09:00"),
]
SEED_COUNT = 200


def make_table(rng):
    """Return the text of a file and its data rows."""
    delimiter, texts = rng.choice(",,;\t| "), rng.sample(TEXTS, rng.randint(1, 4))
    names = ["x", "y", "name", "note 2"][: rng.randint(2, 4)]
    rng.shuffle(names)
    rows = [
        [f"{rng.uniform(-99, 99):.3f}" if name in ("x", "y") else rng.choice(texts) for name in names]
        for _ in range(rng.choice([1, 2, 3, 12, 30]))
    ]
    line_end, has_header = rng.choice(["\n", "\r\n"]), rng.random() < 0.7
    file = io.StringIO()
    if has_header and rng.random() < 0.3:
        file.write(rng.choice(["My survey", "# made by a tool, v2"]) + line_end)
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(file, delimiter=delimiter, lineterminator=line_end, quoting=quoting).writerows(
        [names] * has_header + rows
    )
    return file.getvalue().removesuffix(rng.choice(["", line_end])), rows


def test_a_random_table_is_read_exactly_or_refused(tmp_path, monkeypatch):
    path = tmp_path / "in.csv"
    args = build_parser().parse_args(["fit", str(path)])
    refusals = []
    for seed in range(SEED_COUNT):
        rng = random.Random(seed)
        text, expected_rows = make_table(rng)
        path.write_bytes(text.encode())
        monkeypatch.setattr("gpudbscan.cli.formats.text.BLOCK_CHARACTERS", rng.choice([100, 10_000]))
        try:
            with open_input(args) as reader:
                batches = [[cells.to_pylist() for cells in batch.columns] for batch in reader.iterate_batches()]
        except InputError as error:
            refusals.append(str(error))
            continue
        assert [list(row) for columns in batches for row in zip(*columns, strict=True)] == expected_rows, text
    assert all("--" in message for message in refusals)
    assert len(refusals) < SEED_COUNT / 20
