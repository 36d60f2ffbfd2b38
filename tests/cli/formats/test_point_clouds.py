"""PLY and PCD. The inputs are built here from the formats' specifications, and an output is compared byte by byte."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest

from tests.cli.formats.points import OPTIONS, X, compute_expected, compute_expected_with_skipped_rows

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
imagecodecs = pytest.importorskip("imagecodecs")

POINTS = X.astype(np.float32)
KIND_CODES = {"noise": 0, "border": 1, "core": 2, "skipped": 3}
PLY_ENCODINGS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
PCD_ENCODINGS = ["ascii", "binary", "binary_compressed"]
FACES = [[0, 1, 2], [2, 3, 4, 5], [5, 6, 7]]
COLORS = np.arange(0xFF7FFF00, 0xFF7FFF00 + 300, dtype="<u4")  # as float32, the last are infinity and signaling NaNs


def make_label_columns(labels, kinds):
    return [np.array(labels, "i4"), np.array([KIND_CODES[kind] for kind in kinds], "u1")]


def encode_points(columns, encoding, byte_order="<", line_end="\n"):
    columns = [column.reshape(len(column), -1) for column in columns]
    if encoding == "ascii":
        lines = (" ".join(str(value) for part in row for value in part) for row in zip(*columns, strict=True))
        return "".join(line + line_end for line in lines).encode()
    columns = [column.astype(column.dtype.newbyteorder(byte_order)) for column in columns]
    if encoding == "binary_compressed":
        data = b"".join(column.tobytes() for column in columns)
        compressed = imagecodecs.lzf_encode(data, out=2 * len(data))
        return struct.pack("<II", len(compressed), len(data)) + compressed
    return np.hstack([np.ascontiguousarray(column).view("u1") for column in columns]).tobytes()


def make_ply(encoding, label_columns=(), faces=FACES, line_end="\n", are_faces_first=False):
    byte_order = PLY_ENCODINGS[encoding]
    vertex_header = ["element vertex 300", *(f"property float {axis}" for axis in "xyz"), "property uint16 ring"]
    vertex_header += ["property int cluster", "property uchar kind"] if label_columns else []
    vertex_data = encode_points([POINTS, np.arange(300, dtype="u2"), *label_columns], encoding, byte_order, line_end)
    face_header = [f"element face {len(faces)}", "property list uchar int vertex_indices", "property short material"]
    if encoding == "ascii":
        face_data = "".join(" ".join(map(str, [len(face), *face, 7])) + line_end for face in faces).encode()
    else:
        face_data = b"".join(struct.pack(f"{byte_order}B{len(face)}ih", len(face), *face, 7) for face in faces)
    header = face_header + vertex_header if are_faces_first else vertex_header + face_header
    header = ["ply", f"format {encoding} 1.0", "comment Zürich, not end_header", "obj_info scan 7", *header]
    data = face_data + vertex_data if are_faces_first else vertex_data + face_data
    return line_end.join([*header, "end_header", ""]).encode() + data


def make_pcd(encoding, points=POINTS, label_columns=()):
    """An organized cloud with packed colors, padding and a field of two elements."""
    names, sizes, kinds, counts = (" cluster kind", " 4 1", " I U", " 1 1") if label_columns else [""] * 4
    header = (
        "# .PCD v0.7 - Point Cloud Data file format\n# sensor 7\nVERSION 0.7\n"
        f"FIELDS x y z _ rgb moments{names}\nSIZE 4 4 4 1 4 8{sizes}\n"
        f"TYPE F F F U {'U' if encoding == 'ascii' else 'F'} I{kinds}\nCOUNT 1 1 1 4 1 2{counts}\n"
        f"WIDTH 20\nHEIGHT 15\nVIEWPOINT 1.5 0 0 1 0 0 0\nPOINTS 300\nDATA {encoding}\n"
    )
    padding = [] if encoding == "binary_compressed" else [np.full((300, 4), 9, "u1")]
    moments = 2**62 + np.arange(600).reshape(300, 2)
    return header.encode() + encode_points([*points.T, *padding, COLORS, moments, *label_columns], encoding)


@pytest.fixture(params=["one batch", "many batches"])
def batch_size(request, monkeypatch):
    if request.param == "many batches":
        monkeypatch.setattr("gpudbscan.cli.formats.reader.BATCH_CELLS", 200)
        monkeypatch.setattr("gpudbscan.cli.formats.point_records.LINE_BATCH_VALUES", 200)


@pytest.mark.parametrize("encoding", PLY_ENCODINGS)
@pytest.mark.parametrize("layout", [{}, {"line_end": "\r\n", "faces": FACES[::2]}, {"are_faces_first": True}])
def test_ply_output_is_the_input_with_two_more_properties(run, write, batch_size, encoding, layout):
    write(make_ply(encoding, **layout), "in.ply")
    run(f"fit in.ply {OPTIONS} --where 'ring % 5 != 0' -o out.ply")
    label_columns = make_label_columns(*compute_expected_with_skipped_rows(POINTS, np.arange(300) % 5 == 0))
    assert Path("out.ply").read_bytes() == make_ply(encoding, label_columns, **layout)


@pytest.mark.parametrize("encoding", PCD_ENCODINGS)
def test_pcd_output_is_the_input_with_two_more_fields(run, write, batch_size, encoding):
    points = POINTS.copy()
    points[::7] = np.nan
    write(make_pcd(encoding, points) + (b"" if encoding == "ascii" else bytes(100)), "in.pcd")
    assert json.loads(run(f"fit in.pcd {OPTIONS} -o out.pcd --json").out)["skipped"] == 43
    label_columns = make_label_columns(*compute_expected_with_skipped_rows(points, np.isnan(points[:, 0])))
    assert Path("out.pcd").read_bytes() == make_pcd(encoding, points, label_columns)


@pytest.mark.parametrize("encoding", PCD_ENCODINGS)
def test_pcd_as_parquet_keeps_types_colors_and_the_header(run, write, encoding):
    write(make_pcd(encoding), "scan")  # recognized by its first bytes
    run(f"fit scan {OPTIONS} -o out.parquet")
    table = pq.read_table("out.parquet")
    assert table.column_names == ["x", "y", "z", "rgb", "moments", "cluster", "kind"]
    assert (table["x"].type, table["x"].to_pylist()) == (pa.float32(), POINTS[:, 0].tolist())
    assert table["rgb"].to_pylist() == COLORS.tolist()
    assert table["moments"][299].as_py() == [2**62 + 598, 2**62 + 599]
    assert table["cluster"].to_pylist() == compute_expected(POINTS)[0]
    assert b"HEIGHT 15\nVIEWPOINT 1.5" in table.schema.metadata[b"pcd:header"]


def test_other_libraries_read_the_output_and_write_the_input(run):
    trimesh = pytest.importorskip("trimesh")
    mesh = trimesh.Trimesh(POINTS, FACES[::2], process=False)
    mesh.export("in.ply")
    run(f"fit in.ply {OPTIONS} -o out.ply")
    output = trimesh.load("out.ply", process=False)
    assert output.faces.tolist() == FACES[::2]
    assert output.metadata["_ply_raw"]["vertex"]["data"]["cluster"].tolist() == compute_expected(POINTS)[0]


@pytest.mark.parametrize(
    ("text_format", "offset", "expected_type"),
    [("%.3f", 5e6, pa.float64()), ("%.17g", 0, pa.float64()), ("%.3f", 0, pa.float32()), ("%.5e", 0, pa.float32())],
)
def test_ascii_digits_beyond_the_declared_float_are_kept(run, write, text_format, offset, expected_type):
    cells = np.char.mod(text_format, X + offset)
    header = "ply\nformat ascii 1.0\nelement vertex 300\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    write(header + "end_header\n" + "\n".join(" ".join(row) for row in cells), "in.ply")
    run(f"fit in.ply {OPTIONS} -o out.parquet")
    table = pq.read_table("out.parquet")
    assert table["x"].type == expected_type
    assert table["cluster"].to_pylist() == compute_expected(cells.astype(expected_type.to_pandas_dtype()))[0]


@pytest.mark.parametrize("text_format", ["%r", "%.8g", "%.9g", "%f", "%.10f", "%.18e"])
def test_any_printed_float32_stays_float32(text_format):
    from gpudbscan.cli.formats.point_records import _fits_float32

    rng = np.random.default_rng(0)
    values = (rng.normal(size=5000) * 10.0 ** rng.integers(-5, 7, 5000)).astype(np.float32)
    texts = map(str, values) if text_format == "%r" else np.char.mod(text_format, values)
    assert _fits_float32(np.array([float(text) for text in texts]))


@pytest.mark.parametrize("suffix", ["ply", "pcd"])
@pytest.mark.parametrize("source", ["in.parquet", "in.npz", "in.csv"])
def test_a_table_of_numbers_converts(run, write, suffix, source):
    ring = np.arange(300, dtype="u2")
    table = pa.table({"x": X[:, 0], "y": X[:, 1], "z": X[:, 2], "ring": ring}, metadata={"crs": "é \n" * 99})
    pq.write_table(table, "in.parquet")
    np.savez("in.npz", X=X, ring=ring)
    np.savetxt("in.csv", np.c_[X, ring], "%.17g", ",", header="x,y,z,ring", comments="")
    run(f"fit {source} --columns {'X' if source == 'in.npz' else 'x,y,z'} {OPTIONS} -o out.{suffix}")
    run(f"fit out.{suffix} {OPTIONS} -o back.parquet")
    output = pq.read_table("back.parquet")
    assert output.select(range(4)).to_pydict() == table.to_pydict()
    assert output["cluster"].to_pylist() == output["cluster_2"].to_pylist() == compute_expected(X)[0]
    if source == "in.parquet":
        assert output["ring"].type == pa.uint16()
        lines = output.schema.metadata[f"{suffix}:header".encode()].decode().splitlines()
        metadata = json.loads("".join(line.split()[-1] for line in lines if "gpudbscan:metadata" in line))
        assert metadata["table"]["crs"] == "é \n" * 99


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"z": [0.0], "name": ["a"]}, "column name of in.parquet, which holds string"),
        ({"z": [0.0], "time": [2**60]}, "column time of in.parquet, which holds int64"),
        ({"z": [0.0], "range": pa.array([None], pa.float32())}, "the empty cells in column range"),
        ({"z": [0.0], "a b": [0.0]}, "the column name 'a b'"),
        ({}, "needs columns named x, y and z"),
    ],
)
def test_what_ply_cannot_keep_is_refused(run, columns, cause):
    pq.write_table(pa.table({"x": [0.0], "y": [0.0], **columns}), "in.parquet")
    assert cause in run("fit in.parquet --columns x,y --eps 1 -o out.ply", status=1).err
    assert not Path("out.ply").exists()


@pytest.mark.parametrize("flags", ["-o out.csv", "-o out.parquet", "-o out.pcd", "-o out.ply --deduplicate"])
def test_an_output_that_would_lose_the_faces_is_refused(run, write, flags):
    write(make_ply("ascii"), "in.ply")
    assert "face elements" in run(f"fit in.ply {OPTIONS} {flags}", status=1).err


@pytest.mark.parametrize("name", [*(f"{name}.ply" for name in PLY_ENCODINGS), *(f"{n}.pcd" for n in PCD_ENCODINGS)])
def test_deduplicate_updates_the_counts(run, write, name):
    encoding, suffix = name.split(".")
    write(make_ply(encoding, faces=[]) if suffix == "ply" else make_pcd(encoding), name)
    run(f"fit {name} {OPTIONS} --deduplicate -o out.{suffix}")
    run(f"fit {name} {OPTIONS} --deduplicate -o expected.parquet")
    run(f"fit out.{suffix} {OPTIONS} -o actual.parquet")
    actual, expected = (pq.read_table(f"{stem}.parquet", columns=["x", "cluster"]) for stem in ("actual", "expected"))
    assert actual.to_pydict() == expected.to_pydict()


@pytest.mark.parametrize("name", [*(f"{name}.ply" for name in PLY_ENCODINGS), *(f"{n}.pcd" for n in PCD_ENCODINGS)])
def test_a_wrong_count_or_a_truncated_file_is_an_error(run, write, name):
    encoding, suffix = name.split(".")
    content = make_ply(encoding) if suffix == "ply" else make_pcd(encoding)
    wrong_counts = [
        content.replace(b"vertex 300", b"vertex %d" % (15 * width))
        .replace(b"WIDTH 20", b"WIDTH %d" % width)
        .replace(b"POINTS 300", b"POINTS %d" % (15 * width))
        for width in (19, 21, 10**20)
    ]
    for corrupt in [*wrong_counts, content[:-100], content[:50], b""]:
        write(corrupt, name)
        assert f"cannot read {name} as {suffix.upper()}: " in run(f"fit {name} {OPTIONS}", status=1).err


def test_an_invalid_ascii_value_names_the_point(run, write):
    write(make_ply("ascii").replace(b" 123\n", b" 70000\n"), "in.ply")
    assert "point 124 does not match" in run(f"fit in.ply {OPTIONS}", status=1).err
