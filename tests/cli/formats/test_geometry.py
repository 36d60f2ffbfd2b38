"""Geometry columns and their CRS, in every format that the command line reads and writes."""

import datetime
import decimal
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpudbscan

geopandas = pytest.importorskip("geopandas")
pyogrio = pytest.importorskip("pyogrio")
shapely = pytest.importorskip("shapely")

# At latitude 60, 0.001 degrees are 56 m to the east and 111 m to the north.
DEGREES = [[15, 60], [15.001, 60], [15, 60.001]]
LABELS = [0, 0, -1]
OPTIONS = "--eps 60m --min-samples 2"
TEXTS = ['{"a": 1}', "2024-01-02", "007"]


def make_frame(crs=4326):
    columns = {"name": TEXTS, "population": [120, 9, 2**60]}
    return geopandas.GeoDataFrame(columns, geometry=shapely.points(DEGREES), crs=4326).to_crs(crs)


def write_frame(frame, name):
    if name.endswith(".geojson"):
        Path(name).write_text(frame.to_json(drop_id=True))
    elif name.endswith(".gpkg"):
        frame.to_file(name)
    else:
        frame.to_parquet(name, geometry_encoding="geoarrow" if "native" in name else "WKB")


def read_frame(name):
    if name.endswith(".geojson"):  # GDAL would infer types from the text
        document = json.loads(Path(name).read_text())
        return geopandas.GeoDataFrame.from_features(document, crs=pyogrio.read_info(name)["crs"])
    return geopandas.read_file(name) if name.endswith(".gpkg") else geopandas.read_parquet(name)


def write_table(columns, wkt=None):
    geometry = shapely.to_wkb(shapely.points(DEGREES) if wkt is None else shapely.from_wkt(wkt))
    metadata = {"geo": json.dumps({"primary_column": "shape", "columns": {"shape": {"encoding": "WKB"}}})}
    pq.write_table(pa.table(columns | {"shape": geometry}, metadata=metadata), "in.parquet")


def fit_labels(run, arguments):
    run(f"fit {arguments} -o labels.npy")
    return np.load("labels.npy").tolist()


@pytest.mark.parametrize("crs", [4326, 32633, 3857])
@pytest.mark.parametrize("output", ["out.parquet", "out.gpkg", "out.geojson"])
@pytest.mark.parametrize("name", ["in.parquet", "native.parquet", "in.gpkg", "in.geojson"])
def test_every_conversion_keeps_the_fields_the_geometry_and_the_crs(run, name, output, crs):
    frame = make_frame(crs)
    write_frame(frame, name)
    run(f"fit {name} {OPTIONS} -o {output}")
    written = read_frame(output)
    assert written["cluster"].tolist() == LABELS
    assert written["kind"].tolist() == ["core", "core", "noise"]
    assert (written["name"].tolist(), written["population"].tolist()) == (TEXTS, frame["population"].tolist())
    assert written.crs.equals(frame.crs, ignore_axis_order=True)
    assert written.geometry.to_wkb().tolist() == frame.geometry.to_wkb().tolist()


@pytest.mark.parametrize("name", ["in.gpkg", "in.geojson"])
def test_text_output_has_wkt_with_every_digit(run, name):
    frame = make_frame().translate(-15 + 1e-7 / 3, 0).to_frame("geometry")
    write_frame(frame, name)
    assert "lacks the CRS" in run(f"fit {name} {OPTIONS} -o out.csv").err
    written = shapely.from_wkt(pd.read_csv("out.csv").filter(like="geom").iloc[:, 0])
    assert shapely.get_coordinates(written).tolist() == frame.get_coordinates().values.tolist()


@pytest.mark.parametrize(
    "encode",
    [
        lambda point: f"SRID=4326;{point.wkt}",
        lambda point: shapely.to_wkb(shapely.set_srid(point, 4326), hex=True, include_srid=True),
    ],
)
def test_extended_wkt_and_wkb_state_their_crs(run, encode):
    pd.DataFrame({"id": [1, 2, 3], "geom": map(encode, shapely.points(DEGREES))}).to_csv("in.csv", index=False)
    assert fit_labels(run, f"in.csv {OPTIONS}") == LABELS
    assert "contradicts" in run("fit in.csv --crs EPSG:32633", status=1).err


@pytest.mark.parametrize("output", ["out.parquet", "out.gpkg", "out.geojson"])
@pytest.mark.parametrize("encode", [shapely.to_wkt, shapely.to_geojson])
def test_text_geometry_needs_a_crs_if_it_may_be_degrees(run, encode, output):
    pd.DataFrame({"id": [1, 2, 3], "geom": encode(shapely.points(DEGREES))}).to_csv("in.csv", index=False)
    assert "--crs EPSG:4326" in run("fit in.csv --eps 60", status=1).err
    assert fit_labels(run, "in.csv --eps 1 --min-samples 2 --metric euclidean") == [0, 0, 0]
    run(f"fit in.csv {OPTIONS} --crs EPSG:4326 -o {output}")
    written = read_frame(output)
    assert (written["cluster"].tolist(), written.crs.to_epsg()) == (LABELS, 4326)
    assert written.get_coordinates().values.tolist() == DEGREES


def test_rows_with_different_srids_are_refused(run, write):
    write("id,geom\n1,SRID=4326;POINT(1 2)\n2,SRID=3857;POINT(1 2)\n")
    assert "row 2 (line 3), column geom: its SRID differs" in run("fit in.csv --eps 1", status=1).err


@pytest.mark.parametrize("output", ["out.gpkg", "out.geojson"])
@pytest.mark.parametrize(
    ("names", "crs", "flags"),
    [
        (["lon", "lat"], 4326, ""),
        (["lon", "lat"], 4326, "--crs EPSG:4326"),
        (["x", "y"], 32633, "--crs EPSG:32633"),
        (["x", "y"], 3857, "--crs EPSG:3857 --columns y,x"),
        (["east", "north"], 32633, "--crs EPSG:32633 --columns east,north --metric geographic"),
    ],
)
def test_coordinate_columns_become_points(run, names, crs, flags, output):
    coordinates = make_frame(crs).get_coordinates().set_axis(names, axis=1)
    coordinates.to_csv("in.csv", index=False)
    run(f"fit in.csv {OPTIONS} {flags} -o {output}")
    written = read_frame(output)
    assert (written["cluster"].tolist(), written.crs.to_epsg()) == (LABELS, crs)
    assert written.get_coordinates().values.tolist() == written[names].values.tolist() == coordinates.values.tolist()


@pytest.mark.parametrize(
    ("parameters", "crs"),
    [
        ({"crs": "OGC:CRS84", "edges": "spherical"}, 4326),
        ({"crs": "EPSG:32633"}, 32633),
        ({"crs": "srid:32633"}, 32633),
        ({"crs": "projjson:definition"}, 32633),
        ({"crs": make_frame(32633).crs.to_json_dict()}, 32633),
    ],
)
def test_parquet_logical_types_give_the_crs(run, parameters, crs):
    class WkbType(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.binary(), "geoarrow.wkb")

        def __arrow_ext_serialize__(self):
            return json.dumps(parameters).encode()

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            return cls()

    frame = make_frame(crs)
    table = pa.table({"shape": WkbType().wrap_array(pa.array(frame.geometry.to_wkb().tolist()))})
    with pq.ParquetWriter("in.parquet", table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"definition": frame.crs.to_json()})
    assert str(pq.ParquetFile("in.parquet").schema.column(0).logical_type).startswith("Geo")
    assert fit_labels(run, f"in.parquet {OPTIONS}") == LABELS


def test_a_directory_needs_one_crs(run):
    os.mkdir("in")
    make_frame(32633)[:1].to_parquet("in/a.parquet"), make_frame(32633)[1:].to_parquet("in/b.parquet")
    assert fit_labels(run, f"in {OPTIONS}") == LABELS
    make_frame(32634)[1:].to_parquet("in/b.parquet")
    assert "of column geometry differs" in run(f"fit in {OPTIONS}", status=1).err


@pytest.mark.parametrize("name", ["in.parquet", "native.parquet", "in.gpkg", "in.geojson"])
def test_other_geometry_types_suggest_centroids(run, name):
    frame = make_frame(32633)
    write_frame(frame.set_geometry(frame.buffer(1)), name)
    assert "centroids" in run(f"fit {name} {OPTIONS} --skip-invalid", status=1).err
    run(f"fit {name} --eps 200 --min-samples 2 --columns population -o out.parquet")
    assert read_frame("out.parquet").geom_type.tolist() == ["Polygon"] * 3


@pytest.mark.parametrize("output", ["out.parquet", "out.gpkg", "out.geojson"])
@pytest.mark.parametrize("name", ["in.parquet", "native.parquet", "in.gpkg", "in.geojson"])
def test_missing_geometry_is_an_error_or_is_skipped(run, name, output):
    write_frame(geopandas.GeoDataFrame(geometry=[None, shapely.Point(), *shapely.points(DEGREES)], crs=4326), name)
    message = run(f"fit {name} {OPTIONS}", status=1).err
    assert " 1, column geom" in message and "missing or empty" in message and "--skip-invalid" in message
    run(f"fit {name} {OPTIONS} --skip-invalid -o {output}")
    written = read_frame(output)
    assert written["kind"].tolist() == ["skipped", "skipped", "core", "core", "noise"]
    assert written.geometry[0] is None


def test_z_counts_in_a_projection_and_is_refused_on_the_globe(run):
    for crs in 4326, 32633:
        write_frame(make_frame(crs).force_3d([0, 500, 0]).to_frame("geometry"), f"{crs}.parquet")
        assert fit_labels(run, f"{crs}.parquet {OPTIONS} --force-2d") == LABELS
    assert fit_labels(run, f"32633.parquet {OPTIONS}") == [-1, -1, -1]
    assert "--force-2d" in run(f"fit 4326.parquet {OPTIONS}", status=1).err
    write_table({}, ["POINT (0 0)", "POINT Z (0 0 1)"])
    assert "row 2, column shape: the points mix" in run("fit in.parquet --eps 1", status=1).err


def test_a_length_is_refused_in_degrees_and_in_a_distorting_projection(run):
    write_frame(make_frame(4326), "4326.parquet"), write_frame(make_frame(3857), "3857.parquet")
    assert "eps must be a number" in run(f"fit 4326.parquet {OPTIONS} --metric euclidean", status=1).err
    assert "on the ground" in run(f"fit 3857.parquet {OPTIONS} --metric euclidean", status=1).err
    assert fit_labels(run, "3857.parquet --eps 60 --min-samples 2") == LABELS


@pytest.mark.parametrize("crs", [4326, 32633, 3857])
def test_the_summary_has_the_crs_of_the_input(run, crs):
    frame = make_frame(crs)
    write_frame(frame, "in.gpkg")
    run(f"fit in.gpkg {OPTIONS} --summary summary.geoparquet")
    outlines = geopandas.read_parquet("summary.geoparquet")
    assert outlines.crs == frame.crs
    assert outlines.geometry[0].hausdorff_distance(shapely.LineString(frame.geometry[:2].tolist())) < 1e-6


def test_a_geopackage_keeps_its_other_layers_keys_and_spatial_index(run):
    frame = make_frame().assign(fid=[30, 10, 20])
    frame.to_file("in.gpkg", layer='the "towns"'), frame.to_file("in.gpkg", layer="other")
    assert "--layer" in run(f"fit in.gpkg {OPTIONS}", status=1).err
    command = f"""fit in.gpkg {OPTIONS} --layer 'the "towns"'"""
    assert "lacks other" in run(f"{command} -o out.parquet").err
    assert read_frame("out.parquet")["fid"].tolist() == [10, 20, 30]
    run(f"{command} -o out.gpkg")
    assert geopandas.read_file("out.gpkg", layer="other").equals(geopandas.read_file("in.gpkg", layer="other"))
    written = geopandas.read_file("out.gpkg", layer='the "towns"', fid_as_index=True)
    assert written["cluster"].to_dict() == {30: 0, 10: 0, 20: -1}
    with closing(sqlite3.connect("in.gpkg")) as original, closing(sqlite3.connect("out.gpkg")) as copy:
        query = "SELECT sql FROM sqlite_master WHERE type = 'trigger' ORDER BY name"
        assert original.execute(query).fetchall() == copy.execute(query).fetchall()
    run(f"{command} --deduplicate -o out.gpkg")
    assert pyogrio.read_info("out.gpkg", layer='the "towns"')["features"] == 2
    assert len(geopandas.read_file("out.gpkg", layer='the "towns"', bbox=(14, 59, 16, 61))) == 2


def test_an_existing_geopackage_with_other_layers_is_not_replaced(run):
    write_frame(make_frame(), "in.parquet")
    run(f"fit in.parquet {OPTIONS} -o out.gpkg"), run(f"fit in.parquet {OPTIONS} -o out.gpkg")
    make_frame().to_file("out.gpkg", layer="roads")
    assert "would lose its layers roads" in run(f"fit in.parquet {OPTIONS} -o out.gpkg", status=1).err
    assert len(pyogrio.list_layers("out.gpkg")) == 2


def test_typed_values_survive_a_geopackage(run):
    instants = [1_700_000_000_123, None, -1000]
    columns = {
        "fid": pa.array([7, 7, None]),
        "geom": pa.array([True, None, False]),
        "single": pa.array([0.1, None, np.inf], pa.float32()),
        "bytes": pa.array([b"\0\1", b"", None]),
        "date": pa.array([datetime.date(1, 1, 1), datetime.date(9999, 12, 31), None]),
        "local": pa.array(instants, pa.timestamp("ms")),
        "zoned": pa.array(instants, pa.timestamp("ms", "Asia/Tokyo")),
    }
    write_table(columns)
    run(f"fit in.parquet {OPTIONS} -o out.gpkg"), run(f"fit out.gpkg {OPTIONS} -o out.parquet")
    written = pq.read_table("out.parquet")
    for name, values in (columns | {"zoned": pa.array(instants, pa.timestamp("ms", "UTC"))}).items():
        assert written[name].combine_chunks() == values, name


@pytest.mark.parametrize(
    ("output", "values"),
    [
        *((output, [np.nan, 1, 2]) for output in ("out.gpkg", "out.geojson")),
        *((output, [decimal.Decimal("1.10")] * 3) for output in ("out.gpkg", "out.geojson")),
        *((output, [datetime.timedelta(1)] * 3) for output in ("out.gpkg", "out.geojson")),
        ("out.gpkg", pa.array([2**63] * 3, pa.uint64())),
        ("out.gpkg", pa.array([1, 2, 3], pa.timestamp("us"))),
        ("out.gpkg", pa.array([-1, 2, 3], pa.timestamp("ms"))),
        ("out.gpkg", ["a\0b"] * 3),
        ("out.gpkg", [{"a": 1}] * 3),
        ("out.geojson", [b"a"] * 3),
        ("out.geojson", [[np.inf]] * 3),
    ],
)
def test_a_value_that_the_output_would_change_is_refused(run, output, values):
    write_table({"value": values})
    assert "column value of in.parquet holds" in run(f"fit in.parquet {OPTIONS} -o {output}", status=1).err
    assert os.listdir() == ["in.parquet"]


def test_geojson_output_has_json_for_typed_values(run):
    write_table({"time": pa.array([0] * 3, pa.timestamp("ms", "Asia/Tokyo")), "tags": [{"a": [1, None]}] * 3})
    run(f"fit in.parquet {OPTIONS} -o out.geojson")
    properties = json.loads(Path("out.geojson").read_text())["features"][0]["properties"]
    assert properties == {
        "time": "1970-01-01T09:00:00.000+09:00",
        "tags": {"a": [1, None]},
        "cluster": 0,
        "kind": "core",
    }


def test_geojson_output_refuses_an_unknown_crs_and_measures(run, write):
    write("x,y\n1000,0\n1001,0\n")
    assert "pass --crs" in run("fit in.csv --eps 1 -o out.geojson", status=1).err
    run("fit in.csv --eps 1 -o out.gpkg")
    assert read_frame("out.gpkg").crs is None
    write_table({}, ["POINT M (0 0 5)"])
    assert "M values" in run("fit in.parquet --eps 1 -o out.geojson", status=1).err


def test_geojson_keeps_ids_foreign_members_and_mixed_types(run, write):
    properties = [{"v": 1, "geometry": "é"}, {"v": "1", "big": 2**70}, None]
    features = [
        {"type": "Feature", "id": f"n{row}", "properties": values, "geometry": {"type": "Point", "coordinates": point}}
        for row, (values, point) in enumerate(zip(properties, DEGREES, strict=True))
    ]
    document = {"type": "FeatureCollection", "license": "ODbL", "features": features}
    write("\N{BYTE ORDER MARK}" + json.dumps(document), "in.json")
    run(f"fit in.json {OPTIONS} -o out.geojson"), run(f"fit in.json {OPTIONS} -o out.parquet")
    for feature, label in zip(features, LABELS, strict=True):
        feature["properties"] = (feature["properties"] or {}) | {"cluster": label, "kind": "noise" if label else "core"}
    assert json.loads(Path("out.geojson").read_bytes()) == document
    written = pq.read_table("out.parquet").to_pydict()
    assert (written["id"], written["v"], written["big"][1]) == (["n0", "n1", "n2"], ["1", '"1"', None], str(2**70))


@pytest.mark.parametrize(("name", "content"), [("in.gpkg", "x,y\n1,2\n"), ("in.geojson", '{"type": "Point"}')])
def test_a_file_of_another_format_is_refused(run, write, name, content):
    write(content, name)
    assert f"cannot read {name} as Geo" in run(f"fit {name}", status=1).err


def test_where_selects_rows_of_a_geopackage(run):
    write_frame(make_frame(), "in.gpkg")
    run(f"fit in.gpkg {OPTIONS} --where 'population > 100' -o out.gpkg")
    assert read_frame("out.gpkg")["kind"].tolist() == ["noise", "skipped", "noise"]


@pytest.mark.parametrize("crs", [32633, 3857])
def test_the_eps_command_uses_the_crs(run, crs):
    degrees = np.random.default_rng(0).normal([15, 60], 0.01, (200, 2))
    points = geopandas.GeoDataFrame(geometry=shapely.points(degrees), crs=4326).to_crs(crs)
    points.to_parquet("in.parquet")
    assert json.loads(run("eps in.parquet --json").out)["eps"] == gpudbscan.suggest_eps(points)
