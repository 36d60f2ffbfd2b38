"""How the input's format is selected, and how unreadable inputs are reported."""

import gzip
import io
import struct
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cli.formats.points import OPTIONS, X, compute_expected
from tests.cli.formats.test_las import make_cloud, patch_file
from tests.cli.test_output_files import start_command


@pytest.fixture
def input_files(run, write):
    np.save("in.npy", X)
    pq.write_table(pa.table(dict(zip("xyz", X.T.copy(), strict=True))), "in.parquet")
    write(gzip.compress("\n".join(map(str, X[:, 0])).encode()), "in.csv.gz")
    for name in ("in.las", "in.laz"):
        make_cloud(version="1.2", point_format=3, scale=1e-7).write(name)


@pytest.mark.parametrize("name", ["in.parquet", "in.npy", "in.las", "in.laz", "in.csv.gz"])
@pytest.mark.parametrize("kept_fraction", [0, 0.7])
def test_a_truncated_file_is_refused_by_name(run, write, input_files, name, kept_fraction):
    content = Path(name).read_bytes()
    write(content[: int(kept_fraction * len(content))], name)
    assert name in run(f"fit {name} {OPTIONS}", status=1).err.splitlines()[-1]


@pytest.mark.parametrize("name", ["in.parquet", "in.npy", "in.laz"])
def test_a_binary_format_is_recognized_on_standard_input(run, input_files, monkeypatch, name):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes())))
    run(f"fit - {OPTIONS} -o out.npy")
    assert np.load("out.npy").tolist() == compute_expected(X)[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.zip", b"PK\x03\x04"),
        ("in.bin", b"1111"),
        ("in.SHP", b"SQLite format 3\0"),
        ("in.arrow", b"ARROW1\0\0"),
        ("in.geojsonl", b'{"type": "Feature", "geometry": null}'),
        ("in.jsonl", b"[1,2,3]\n[4,5,6]\n"),
        ("in.jsonl.gz", gzip.compress(b"[1,2,3]\n[4,5,6]\n")),
        ("in.parquet.gz", gzip.compress(b"PAR1\x15\0")),
        ("in.unknown", X.astype(np.float32).tobytes()),
        ("in", b'{"x": 1, "y": 2}\n{"x": 3, "y": 4}\n'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_format_gets_the_list_of_formats(run, write, name, content):
    write(content, name)
    error = run(f"fit {name} --eps 1", status=1).err
    assert name in error and ".parquet" in error and ".laz" in error and "encoding" not in error


@pytest.mark.parametrize(
    ("name", "encoding", "flags"),
    [("in.dat", "utf-8", ""), ("in.dat", "utf-16-le", "--encoding utf-16-le"), ("in.bin", "utf-8", "--delimiter ,")],
)
def test_delimited_text_is_read_under_other_names(run, write, name, encoding, flags):
    write("PAR1,PAR2\n0.5,0.5\n0.5,1.5\n".encode(encoding), name)
    run(f"fit {name} --eps 1 --min-samples 2 {flags} -o out.npy")
    assert np.load("out.npy").tolist() == [0, 0]


LASZIP_PAYLOAD_OFFSET = 227 + 54


@pytest.mark.parametrize(
    ("offset", "data"),
    [
        (LASZIP_PAYLOAD_OFFSET + 36, bytes(2)),  # the size of the first item
        (LASZIP_PAYLOAD_OFFSET + 32, bytes(2)),  # the number of items
        (100, struct.pack("<I", 2**32 - 1)),  # the number of VLRs
    ],
)
def test_a_corrupt_laz_file_gives_one_line(input_files, offset, data):
    patch_file("in.laz", offset, data)
    with start_command("fit in.laz --eps 1 --columns x,y") as process:
        (line,) = process.stderr.read().splitlines()
    assert process.returncode == 1 and line.startswith("gpudbscan: error: cannot read in.laz as LAS: ")


def test_an_unexpected_exception_gives_one_line_with_the_input_name(run, input_files, monkeypatch):
    def raise_overflow(*args, **options):
        raise OverflowError("date value\nout of range")

    monkeypatch.setattr("gpudbscan.fit", raise_overflow)
    error = run("fit in.npy --eps 1 --columns 1,2", status=1).err
    assert error == "gpudbscan: error: in.npy: OverflowError: date value out of range\n"
