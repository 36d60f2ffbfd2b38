"""Seeded truncations and mutations of small files and of flags. Each is read, or refused in one line with the cause."""

import io
import random
import re
import shlex
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from tests.cli.formats.test_point_clouds import PCD_ENCODINGS, make_pcd, make_ply

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
laspy = pytest.importorskip("laspy")
pytest.importorskip("duckdb")

SEED_COUNT = 40
TOKENS = [b"", b"0", b"-1", b"4294967295", b"9" * 30, b"1e999", b"\xff\xff\xff\x7f", b"\0", b"\n", b'"', b" ", b","]
POINTS = np.random.default_rng(0).uniform(0, 3, (12, 3)).round(2)
TEXT = b'Survey\nname,x,y,t\n"a, ""b""",0.5,1.5,2024-01-31 13:05\n"c\nd",1.5,1.5,31.01.2024 13:06\ne,2.5,-7,2024-2-1\n'
# What Python and NumPy say about an unchecked index, key, size or type. It tells a user nothing about the file.
INTERNAL_MESSAGE = re.compile(
    r"(Index|Key|Attribute|Type|Assertion|Overflow|Recursion|ZeroDivision|Memory)Error|StopIteration|"
    r"index out of range|unpack requires|invalid shape|reshape|too large to convert|as \w+: '\w+'$"
)


def make_las(version, point_format, is_compressed):
    scan = laspy.create(point_format=point_format, file_version=version)
    scan.add_extra_dim(laspy.ExtraBytesParams("height", "i2"))
    scan.x, scan.y, scan.z = POINTS.T
    if version == "1.4":
        scan.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 1, record_data=b"notes")])
    file = io.BytesIO()
    scan.write(file, do_compress=is_compressed)
    return file.getvalue()


def make_parquet():
    columns = {
        "x": POINTS[:, 0],
        "y": POINTS[:, 1],
        "clock": pa.array(range(12), pa.time32("ms")),
        "tags": [["a"]] * 12,
    }
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, store_schema=False, row_group_size=6)
    return file.getvalue()


# By file name: the function that makes the content, and the slice of it that describes the layout.
SAMPLES = {
    "ascii.ply": (partial(make_ply, "ascii"), slice(300)),
    "binary.ply": (partial(make_ply, "binary_big_endian", are_faces_first=True), slice(350)),
    **{f"{encoding}.pcd": (partial(make_pcd, encoding), slice(260)) for encoding in PCD_ENCODINGS},
    "old.las": (partial(make_las, "1.2", 3, False), slice(480)),
    "new.las": (partial(make_las, "1.4", 6, False), slice(630)),
    "new.laz": (partial(make_las, "1.4", 6, True), slice(750)),
    "table.parquet": (make_parquet, slice(-1000, None)),
    "table.csv": (lambda: TEXT, slice(None)),
    "padded.txt": (lambda: b'# x y name\n 0.5   1.5 "a  b"\n 1.5   1.5 c\n 2.5  -7.0 "d\\"e"\n', slice(None)),
}
FLAGS = {
    "--where": "x > 0.25 AND (name IN ('e', 'a') OR y BETWEEN -9 AND 2) AND \"x\" + 1 != 7",
    "--time-eps": "1h 30.5min",
    "--eps": "1.5e2 km",
    "--max-memory": "1.5GiB",
}


@cache
def get_sample(name):
    return SAMPLES[name][0]()


def mutate_bytes(content, region, rng):
    position = rng.choice(range(len(content))[region if rng.random() < 0.8 else slice(None)])
    head, tail, token = content[:position], content[position:], rng.choice(TOKENS)
    match rng.randrange(6):
        case 0:
            return head
        case 1:
            return head + bytes([tail[0] ^ 1 << rng.randrange(8)]) + tail[1:]
        case 2:
            return head + rng.randbytes(1) + tail[1:]
        case 3:
            return head + token + tail[len(token) :]
        case 4:
            return head + re.sub(rb"\d+", token, tail, count=1)
    return head + tail[rng.randint(1, 20) :]


def make_file_command(name, seed):
    Path(name).write_bytes(mutate_bytes(get_sample(name), SAMPLES[name][1], random.Random(seed)))
    return f"fit {name} --eps 1 --columns x,y -o out{Path(name).suffix}"


def make_flag_command(flag, seed):
    Path("table.csv").write_bytes(TEXT)
    value = mutate_bytes(FLAGS[flag].encode(), slice(None), random.Random(seed)).replace(b"\0", b"")
    argument = shlex.quote(f"{flag}={value.decode(errors='replace')}")
    return f"fit table.csv --columns y,x --metric geographic --eps 1 --time t --time-eps 1h {argument}"


def assert_error_names(subject, stderr):
    message = stderr[stderr.index("gpudbscan: error:") :].removesuffix("\n")
    assert message.isprintable(), message
    assert len(message) < 600, message
    assert re.search(subject, message), message
    assert not INTERNAL_MESSAGE.search(message), message


def assert_output_has_the_input_points(name, stdout, stderr):
    """Compare through another reader, where the format has one that is as tolerant."""
    output = f"out{Path(name).suffix}"
    if name.endswith((".las", ".laz")):
        expected, written = (laspy.open(path, read_evlrs=False).read_points(-1).array for path in (name, output))
        assert len(expected) == len(written)
        assert all((written[axis] == expected[axis]).all() for axis in "XYZ")
    elif name.endswith(".parquet"):
        expected, written = (pq.ParquetFile(path).read() for path in (name, output))
        assert written.drop_columns(["cluster", "kind"]).equals(expected)
    elif name.endswith((".ply", ".pcd")):
        assert "in 300 points" in stdout or "of 300 rows" in stderr


@pytest.mark.parametrize("name", SAMPLES)
def test_a_corrupt_file_is_read_or_refused_in_one_line(run, name):
    statuses = set()
    for seed in range(SEED_COUNT):
        outcome = run(make_file_command(name, seed), status=None)
        statuses.add(outcome.status)
        if outcome.status:
            assert_error_names(re.escape(name), outcome.err)
        else:
            assert_output_has_the_input_points(name, outcome.out, outcome.err)
    assert statuses == {0, 1}


@pytest.mark.parametrize("flag", FLAGS)
def test_a_mistyped_flag_is_used_or_refused_in_one_line(run, flag):
    errors = [outcome.err for seed in range(15) if (outcome := run(make_flag_command(flag, seed), status=None)).status]
    assert errors
    for error in errors:
        assert_error_names(flag.removeprefix("--").replace("-", "[-_]"), error)


def make_parquet_with_row_count(encoded_count):
    """The count is a zigzag varint. It follows the schema, and precedes the list of row groups."""
    content = make_parquet()
    footer_start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    footer = content[footer_start:-8].replace(b"\x16\x18\x19", b"\x16%b\x19" % encoded_count, 1)
    return content[:footer_start] + footer + len(footer).to_bytes(4, "little") + b"PAR1"


def make_interrupted_las():
    content = get_sample("old.las")
    return content[:107] + (5).to_bytes(4, "little") + content[111:-1]


@pytest.mark.parametrize(
    ("name", "make_content", "cause"),
    [
        ("in.pcd", lambda: make_pcd("ascii").replace(b"4 1 2\n", b"4 1 200000000\n"), "the limit is 65,536"),
        ("in.pcd", lambda: make_pcd("binary_compressed").partition(b"compressed\n")[0] + b"compressed\n1", "truncated"),
        ("in.ply", lambda: make_ply("ascii").replace(b"face 3", b"face " + b"9" * 30), "where a count is expected"),
        ("in.parquet", partial(make_parquet_with_row_count, b"\x00"), "declares 0 rows, but 12"),
        ("in.parquet", partial(make_parquet_with_row_count, b"\x02"), "declares 1 rows, but 12"),
        ("in.parquet", partial(make_parquet_with_row_count, b"\xfe\xff\xff\xff\x0f"), "2,147,483,647 rows, but 12"),
        ("in.las", make_interrupted_las, "declares 5 points, but it holds 11"),
    ],
)
def test_a_wrong_count_is_refused(run, write, name, make_content, cause):
    write(make_content(), name)
    assert_error_names(f"{name}.*{cause}", run(f"fit {name} --eps 1 --columns x,y", status=1).err)


def test_zeros_after_the_points_of_a_las_file_are_padding(run, write):
    write(get_sample("old.las") + bytes(512), "in.las")
    assert "in 12 points" in run("fit in.las --eps 1").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--where x{'+1' * 900}>1", "--where nests too many"),
        ("--where 'x \x01ND y'", "--where .* syntax error"),
        (f"--columns {'*a' * 20}b", "has no column"),
        (f"--time x --time-eps {'1' * 5000}s", "time_eps must be a duration"),
    ],
    ids=["nested", "control character", "wildcards", "digits"],
)
def test_an_extreme_flag_is_refused(run, write, flags, cause):
    write(f"x,y,{'a' * 60}\n1.5,2.5,text\n")
    message = run(f"fit in.csv --eps 1 {flags}", status=1).err.splitlines()[-1]
    assert message.isprintable()
    assert re.search(cause, message)


def test_corrupt_column_statistics_do_not_abort_the_process(run, write):
    """The list's element becomes required, so its level histogram has one entry too many."""
    content = make_parquet()
    assert content.count(b"\x25\x02\x18\x07element") == 1
    write(content.replace(b"\x25\x02\x18\x07element", b"\x25\x00\x18\x07element"), "in.parquet")
    assert_error_names("in.parquet.*histogram", run("fit in.parquet --eps 1 --columns x,y", status=1).err)
