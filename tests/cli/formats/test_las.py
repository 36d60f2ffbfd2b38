"""LAS and LAZ files, read back with laspy and as bytes, and compared with scikit-learn's labels."""

import base64
import io
import json
import shutil
import struct
from pathlib import Path

import laspy
import lazrs
import numpy as np
import pyarrow.parquet as pq
import pyproj
import pytest

from tests.cli.formats.points import OPTIONS, X, compute_expected


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("gpudbscan.cli.formats.las.CHUNK_POINTS", 128)


def write_point_cloud(name, version="1.4", point_format=7):
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.offsets, header.scales = [500_000, 4_000_000, 0], [0.001] * 3
    header.add_extra_dim(laspy.ExtraBytesParams("height", np.int16, scales=[0.1], offsets=[5]))
    header.vlrs.append(laspy.VLR("survey", 1, record_data=b"short"))
    cloud = laspy.LasData(header)
    cloud.xyz = X + header.offsets
    cloud.intensity, cloud.classification, cloud.height = np.arange(300), np.arange(300) % 9, X[:, 2]
    if version == "1.4":
        cloud.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 2, record_data=b"long")])
    cloud.write(name)
    return laspy.read(name)


@pytest.mark.parametrize(
    ("name", "output", "version", "point_format"), [("in.las", "out.laz", "1.4", 7), ("in.laz", "out.las", "1.2", 3)]
)
def test_las_keeps_its_points_and_records_and_gains_two_dimensions(run, name, output, version, point_format):
    cloud = write_point_cloud(name, version, point_format)
    run(f"fit {name} {OPTIONS} -o {output}")
    written = laspy.read(output)
    for dimension in ["x", "y", "z", *cloud.point_format.dimension_names]:
        np.testing.assert_array_equal(np.array(written[dimension]), np.array(cloud[dimension]))
    labels, kinds = compute_expected(cloud.xyz)
    assert written.cluster.tolist() == labels
    assert [("noise", "border", "core")[code] for code in written.kind] == kinds
    assert written.header.are_points_compressed == output.endswith(".laz")
    assert written.vlrs.get_by_id("survey")[0].record_data == b"short"
    assert [record.record_data for record in written.evlrs or []] == [b"long"] * (version == "1.4")


def test_las_becomes_a_table_of_its_dimensions(run):
    cloud = write_point_cloud("in.las")
    run(f"fit in.las {OPTIONS} --columns X,Y -o out.parquet")
    written = pq.read_table("out.parquet")
    assert written["x"].to_pylist() == list(cloud.x)
    assert written["classification"].to_pylist() == list(cloud.classification)
    assert written["cluster"].to_pylist() == compute_expected(cloud.xyz[:, :2])[0]


def make_cloud(points=X, version="1.4", point_format=6, vlrs=(), extra_dimensions=(), scale=0.001):
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.offsets, header.scales = [0] * 3, [scale] * 3
    header.vlrs.extend(vlrs)
    header.add_extra_dims(list(extra_dimensions))
    cloud = laspy.LasData(header)
    cloud.xyz = np.array(points, float)
    return cloud


def patch_file(name, offset, data):
    with open(name, "r+b") as file:
        file.seek(offset)
        file.write(data)


def get_descriptors(name):
    return laspy.read(name).vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs


def make_wkt_vlr(crs):
    return laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS(crs).to_wkt("WKT1_GDAL"))


def make_geotiff_vlr(keys):
    rows = [(1, 1, 0, len(keys)), *((key, 0, 1, value) for key, value in keys.items())]
    return laspy.VLR("LASF_Projection", 34735, record_data=np.array(rows, "<u2").tobytes())


@pytest.mark.parametrize("point_format", range(11))
def test_every_byte_of_each_point_format_survives_compression(run, point_format):
    cloud = make_cloud(point_format=point_format)
    point_bytes = cloud.points.array.view(np.uint8).reshape(300, -1)
    point_bytes[:, 12:] = np.random.default_rng(0).integers(0, 256, point_bytes[:, 12:].shape)
    cloud.write("in.las")
    run(f"fit in.las {OPTIONS} -o out.laz")
    written = laspy.read("out.laz").points.array.view(np.uint8).reshape(300, -1)
    np.testing.assert_array_equal(written[:, :-5], point_bytes)


def test_existing_descriptors_are_copied_and_ours_have_their_range(run):
    height = laspy.ExtraBytesParams("height", np.int16, "d" * 32, offsets=[5], scales=[0.1], no_data=[-9999])
    make_cloud(extra_dimensions=[height]).write("in.las")
    run(f"fit in.las {OPTIONS} -o out.las")
    kept, cluster, kind = get_descriptors("out.las")
    assert bytes(kept) == bytes(get_descriptors("in.las")[0]) and kept.no_data == [-9999]
    assert (cluster.min, cluster.max) == (-1, laspy.read("out.las").cluster.max())
    assert (kind.min, kind.max) == (0, 2)


def test_no_data_is_not_a_coordinate_and_is_described_in_parquet(run):
    height = laspy.ExtraBytesParams("height", np.int16, "above ground", offsets=[5], scales=[0.5], no_data=[-10])
    cloud = make_cloud(extra_dimensions=[height])
    cloud.points.array["height"][200] = -10
    cloud.write("in.las")
    assert "row 201, column height" in run("fit in.las --eps 1 --columns x,y,height", status=1).err
    run(f"fit in.las {OPTIONS} -o out.parquet")
    written = pq.read_table("out.parquet")
    assert written.field("height").metadata == {b"description": b"above ground", b"no_data": b"0.0"}
    assert written["height"][200].as_py() == 0


@pytest.mark.parametrize("size", [1, 3, 8, 24])
def test_extra_bytes_without_a_descriptor_do_not_shift_ours(run, size):
    dimensions = [laspy.ExtraBytesParams(f"byte{index}", np.uint8) for index in range(size)]
    cloud = make_cloud(extra_dimensions=dimensions)
    cloud.byte0 = np.full(300, 7)
    cloud.write("in.las")
    patch_file("in.las", 375 + 2, b"other\0")  # the user id of the extra-bytes record
    run(f"fit in.las {OPTIONS} -o out.las")
    written = laspy.read("out.las")
    assert written.cluster.tolist() == compute_expected(cloud.xyz)[0]
    assert (written.points.array["ExtraBytes"].reshape(300, -1)[:, 0] == 7).all()


@pytest.mark.parametrize("output", ["out.las", "out.laz"])
def test_version_1_0_keeps_its_header_records_and_signature(run, output):
    cloud = make_cloud(version="1.1", point_format=1, vlrs=[laspy.VLR("survey", 1, record_data=b"payload")])
    cloud.header.extra_vlr_bytes = b"\xdd\xcc"
    cloud.withheld = np.ones(300, bool)  # in version 1.0, this bit is part of the classification
    cloud.write("in.las")
    patch_file("in.las", 25, b"\0")
    patch_file("in.las", 90, bytes(4))  # no creation date
    patch_file("in.las", 227, b"\xbb\xaa" + b"u" * 16)  # a user id without a terminator
    run(f"fit in.las {OPTIONS} -o {output}")
    original, written = Path("in.las").read_bytes(), Path(output).read_bytes()
    assert written[:96] == original[:96] and written[107 : 227 + 61] == original[107 : 227 + 61]
    assert laspy.read(output).header.extra_vlr_bytes == b"\xdd\xcc"
    assert laspy.read(output).cluster.tolist() == compute_expected(cloud.xyz)[0]


@pytest.mark.parametrize("output", ["out.las", "out.laz"])
@pytest.mark.parametrize("version", ["1.3", "1.4"])
def test_internal_waveforms_are_kept_or_named(run, version, output):
    cloud = make_cloud(version=version, point_format=4)
    cloud.header.global_encoding.waveform_data_packets_internal = True
    cloud.write("in.las")
    offset = Path("in.las").stat().st_size
    record = struct.pack("<H16sHQ32s", 0, b"LASF_Spec", 65535, 256, b"waveforms") + bytes(range(256))
    patch_file("in.las", offset, record)
    patch_file("in.las", 227, struct.pack("<Q", offset) + struct.pack("<QI", offset, 1) * (version == "1.4"))
    run(f"fit in.las {OPTIONS} -o {output}")
    written = laspy.read(output)
    assert Path(output).read_bytes()[written.header.start_of_waveform_data_packet_record :] == record
    assert len(written.evlrs or []) == (version == "1.4")
    assert "waveforms" in run(f"fit in.las {OPTIONS} -o out.parquet", status=1).err


def test_external_waveforms_must_exist_under_the_output_name(run, write):
    cloud = make_cloud(point_format=4)
    cloud.header.global_encoding.waveform_data_packets_external = True
    cloud.write("in.las")
    write("packets", "in.wdp")
    assert "waveforms of in.las are in in.wdp" in run(f"fit in.las {OPTIONS} -o out.las", status=1).err
    shutil.copy("in.wdp", "out.wdp")
    run(f"fit in.las {OPTIONS} -o out.las")


def test_a_copc_index_is_dropped_and_other_evlrs_are_kept(run):
    cloud = make_cloud(vlrs=[laspy.VLR("copc", 1, record_data=bytes(160))])
    records = [laspy.VLR("copc", 1000, record_data=bytes(32)), laspy.VLR("survey", 2, record_data=b"long")]
    cloud.evlrs = laspy.vlrs.vlrlist.VLRList(records)
    cloud.write("in.laz")
    run(f"fit in.laz {OPTIONS} -o out.laz")
    written = laspy.read("out.laz")
    assert [record.user_id for record in [*written.vlrs, *written.evlrs]] == ["LASF_Spec", "survey"]


def test_parquet_keeps_the_crs_and_the_records(run):
    cloud = make_cloud(vlrs=[make_wkt_vlr("EPSG:32633")])
    cloud.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("survey", 2, record_data=b"long")])
    cloud.write("in.laz")
    run(f"fit in.laz {OPTIONS} -o out.parquet")
    metadata = pq.read_schema("out.parquet").metadata
    assert pyproj.CRS(metadata[b"las:crs"].decode()).to_epsg() == 32633
    assert laspy.LasHeader.read_from(io.BytesIO(base64.b64decode(metadata[b"las:header"]))).point_count == 300
    assert base64.b64decode(metadata[b"las:evlrs"]).endswith(b"long")
    assert "lacks the VLRs" in run(f"fit in.laz {OPTIONS} -o out.csv").err


@pytest.mark.parametrize(("name", "point_format"), [("in.las", 1), ("in.laz", 1), ("in.laz", 6)])
def test_withheld_points_are_skipped_and_kept_in_the_output(run, name, point_format):
    withheld_mask = (np.arange(300) % 5 == 0) | (np.arange(300) >= 250)  # including all of the last chunk
    cloud = make_cloud(point_format=point_format)
    cloud.withheld, cloud.intensity = withheld_mask, np.ones(300)
    cloud.write(name)
    labels, kinds = np.full(300, -1), np.full(300, "skipped")
    labels[~withheld_mask], kinds[~withheld_mask] = compute_expected(cloud.xyz[~withheld_mask])

    outcome = run(f"fit {name} {OPTIONS} --weights intensity --groups user_data --json -o out.parquet")
    summary = json.loads(outcome.out)
    assert (summary["rows"], summary["skipped"], summary["noise"]) == (300, 100, np.sum(kinds == "noise"))
    assert "Skipping 100 of 300 rows" in outcome.err
    written = pq.read_table("out.parquet")
    assert (written["cluster"].to_pylist(), written["kind"].to_pylist()) == (labels.tolist(), kinds.tolist())
    run(f"fit {name} {OPTIONS} -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), labels)
    run(f"fit {name} {OPTIONS} -o out.las")
    np.testing.assert_array_equal(laspy.read("out.las").kind == 3, withheld_mask)


def test_a_file_of_only_withheld_points_is_refused(run):
    cloud = make_cloud()
    cloud.withheld = np.ones(300, bool)
    cloud.write("in.las")
    assert "no rows left to cluster" in run("fit in.las --eps 1", status=1).err


@pytest.mark.parametrize(
    "vlr",
    [make_wkt_vlr("EPSG:4326"), make_wkt_vlr("EPSG:4326+5773"), make_geotiff_vlr({1024: 2, 2048: 4326})],
    ids=["wkt", "compound", "geotiff"],
)
def test_a_geographic_crs_gives_meters_or_an_error_that_names_it(run, vlr):
    # At latitude 60, 0.001 degrees are 56 m to the east and 111 m to the north.
    make_cloud([[100, 60, 0], [100.001, 60, 0], [100, 60.001, 0.5]], vlrs=[vlr]).write("in.las")
    assert "geographic CRS 'WGS 84" in run("fit in.las --eps 60", status=1).err
    run("fit in.las --eps 60 --min-samples 2 --columns x,y -o out.npy")
    assert np.load("out.npy").tolist() == [0, 0, -1]
    run("fit in.las --eps 60 --min-samples 2 --metric euclidean -o out.npy")
    assert np.load("out.npy").tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("vlr", "message"),
    [
        (make_wkt_vlr("EPSG:4807"), "unit: grad"),
        (make_geotiff_vlr({1024: 2, 2048: 32767, 2054: 9101}), "unit: radian"),
        (laspy.vlrs.known.WktCoordinateSystemVlr("GEOGCS[unfinished"), "cannot parse the CRS"),
    ],
)
def test_coordinates_that_may_be_other_angles_are_refused(run, vlr, message):
    make_cloud(vlrs=[vlr]).write("in.las")
    assert message in run("fit in.las --eps 1 --columns x,y", status=1).err


@pytest.mark.parametrize(
    ("vlr", "note", "expected"),
    [
        (make_wkt_vlr("EPSG:2263"), "unit of eps is the US survey foot", [0, 0, 0]),
        (make_wkt_vlr("EPSG:2263+5703"), "z from metre to US survey foot", [0, 0, -1]),
        (make_geotiff_vlr({1024: 1, 3072: 2263, 4099: 9001}), "z from metre to US survey foot", [0, 0, -1]),
        (make_geotiff_vlr({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}), "unit of eps is the foot", [0, 0, 0]),
    ],
)
def test_feet_are_reported_and_z_is_converted_to_them(run, vlr, note, expected):
    make_cloud([[0, 0, 0], [0, 0, 0.25], [0, 0, 0.75]], vlrs=[vlr]).write("in.laz")
    assert note in run("fit in.laz --eps 1 --min-samples 2 -o out.parquet").err
    written = pq.read_table("out.parquet")
    assert (written["cluster"].to_pylist(), written["z"].to_pylist()) == (expected, [0, 0.25, 0.75])


@pytest.mark.parametrize(("name", "count"), [("in.las", 0), ("in.las", 200), ("in.las", 301), ("in.laz", 2**31)])
def test_a_point_count_that_contradicts_the_data_is_refused(run, name, count):
    make_cloud(version="1.2", point_format=1).write(name)
    patch_file(name, 107, struct.pack("<I", count))
    assert f"declares {count:,} points" in run(f"fit {name} --eps 1", status=1).err


def test_laz_with_chunks_of_variable_size_is_read(run):
    cloud = make_cloud()
    cloud.write("in.laz")
    laz_vlr = lazrs.LazVlr.new_for_compression(6, 0, use_variable_size_chunks=True)
    with open("in.laz", "r+b") as file:
        file.seek(375 + 54)
        file.write(laz_vlr.record_data())
        file.truncate()
        compressor = lazrs.LasZipCompressor(file, laz_vlr)
        compressor.compress_chunks([chunk.tobytes() for chunk in np.split(cloud.points.array, [10, 200])])
        compressor.done()
    run(f"fit in.laz {OPTIONS} -o out.laz")
    assert laspy.read("out.laz").cluster.tolist() == compute_expected(cloud.xyz)[0]


@pytest.mark.parametrize("vlr", [make_wkt_vlr("EPSG:2263+5703"), make_geotiff_vlr({1024: 1, 3072: 2263, 4099: 9001})])
def test_a_length_is_converted_to_the_crs_also_after_conversion_to_parquet(run, vlr):
    # x and y are in feet, and z is in meters.
    make_cloud([[1000, 1000, 0], [1003, 1000, 0], [1000, 1000, 1.25]], vlrs=[vlr]).write("in.las")
    run("fit in.las --eps 1m --min-samples 2 -o out.parquet")
    run("fit out.parquet --eps 1m --min-samples 2 -o out.npy")
    assert pq.read_table("out.parquet")["cluster"].to_pylist() == np.load("out.npy").tolist() == [0, 0, -1]
    run("fit in.las --eps 3.1 --min-samples 2 --columns z,x -o out.npy")
    assert np.load("out.npy").tolist() == [0, 0, -1]


def test_a_geographic_crs_still_applies_after_conversion_to_parquet(run):
    make_cloud([[100, 60, 0], [100.001, 60, 0], [100, 60.001, 0]], vlrs=[make_wkt_vlr("EPSG:4326")]).write("in.las")
    run("fit in.las --eps 60 -o out.parquet")
    run("fit out.parquet --eps 60 --min-samples 2 -o out.npy")
    assert np.load("out.npy").tolist() == [0, 0, -1]
