"""`--summary` and `--deduplicate`, read back with pandas, GeoPandas and laspy."""

import json
import os
from pathlib import Path

import laspy
import numpy as np
import pandas as pd
import pyproj
import pytest

from tests.cli.formats.test_las import make_cloud

TABLE = "id,x,y,site\na,0,0,k\nb,1,0,k\nc,2,0,k\nd,50,50,k\ne,0,0,m\nf,0,1,m\n"
OPTIONS = "--columns x,y --groups site --eps 1 --min-samples 2"
POINTS = [[0, 0, 0], [9, 9, 9], [1, 0, 0], [2, 0, 0], [1, 1, 0], [-5, 3, 1], [-5, 3, 1.5]]


@pytest.fixture
def geopandas():
    return pytest.importorskip("geopandas")


@pytest.mark.parametrize(("name", "read"), [("s.csv", pd.read_csv), ("s.PARQUET", pd.read_parquet)])
def test_a_summary_has_the_files_names_and_groups(run, write, name, read):
    write(TABLE)
    run(f"fit in.csv {OPTIONS} --summary {name}")
    assert read(name).to_dict("list") == {
        **{"cluster": [0, 1], "size": [3, 2], "core_count": [3, 2], "group": ["k", "m"], "representative": [1, 4]},
        **{"centroid_x": [1, 0], "centroid_y": [0, 0.5], "lower_x": [0, 0], "lower_y": [0, 0]},
        **{"upper_x": [2, 0], "upper_y": [0, 1]},
    }
    run(f"fit in.csv {OPTIONS} --max-cluster-size 1 --summary {name}")
    assert read(name).shape == (0, 11)


@pytest.mark.parametrize("name", ["s.geojson", "s.geoparquet"])
def test_outlines_cross_the_date_line(run, write, geopandas, name):
    write("lon,lat\n179.9,0\n-179.9,0\n-179.9,0.1\n10,50\n")
    run(f"fit in.csv --eps 30km --min-samples 1 --summary {name}")
    read = geopandas.read_file if name.endswith("json") else geopandas.read_parquet
    frame = read(name)
    assert frame.crs.to_epsg() == 4326 and frame.is_valid.all()
    assert frame.geom_type.tolist() == ["MultiPolygon", "Point"] and frame.geometry[1].coords[0] == (10, 50)
    assert (frame.lower_lon[0], frame.upper_lon[0]) == (179.9, -179.9)
    run(f"fit in.csv --eps 1m --summary {name}")
    assert read(name).empty


def test_groups_stay_text(run, write, geopandas):
    groups = ["=1+1", "@SUM(A1)", "-2+3", "-5", '{"a": [1]}', "007", 'say "é",\nthen']
    write(pd.DataFrame({"x": 0, "y": 0, "site": groups}).to_parquet(), "in.parquet")
    for name in "s.csv", "s.geojson":
        run(f"fit in.parquet --groups site --eps 1 --min-samples 1 --summary {name}")
    assert pd.read_csv("s.csv").group.tolist() == [f"'{group}" for group in groups[:3]] + groups[3:]
    assert [
        feature["properties"]["group"] for feature in json.loads(Path("s.geojson").read_bytes())["features"]
    ] == groups


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:32633+5773", "+proj=tmerc +lon_0=11.3 +ellps=GRS80"])
def test_outlines_have_the_crs_of_a_point_cloud(run, geopandas, crs):
    cloud = make_cloud(POINTS)
    cloud.header.add_crs(pyproj.CRS(crs))
    cloud.write("in.las")
    for name in "s.geoparquet", "s.geojson":
        run(f"fit in.las --eps 1 --min-samples 2 --summary {name}")
    frame = geopandas.read_parquet("s.geoparquet")
    assert frame.crs == pyproj.CRS(crs) and frame.area.tolist() == [1, 0]
    from_json = geopandas.read_file("s.geojson").to_crs(crs)
    np.testing.assert_allclose(from_json.total_bounds, frame.total_bounds, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--summary in.csv", "would replace the input"),
        ("--summary out.csv -o ./out.csv", "-o and --summary both name"),
        ("--summary s.xlsx", ".csv, .parquet, .geoparquet, .geojson"),
        ("--summary missing/s.csv", "there is no directory"),
        ("--summary s.geojson --columns x -o out.csv", "outlines need 2 or 3 columns"),
        ("--summary s.csv --metric precomputed", "need coordinates"),
        ("--deduplicate", "pass -o too"),
    ],
)
def test_invalid_flags_are_refused_before_the_fit(run, write, monkeypatch, geopandas, flags, message):
    write(TABLE)
    monkeypatch.delattr("gpudbscan.fit")
    assert message in run(f"fit in.csv --eps 1 {flags}", status=1).err
    assert os.listdir() == ["in.csv"] and Path("in.csv").read_text() == TABLE


@pytest.mark.parametrize(("name", "read"), [("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)])
def test_deduplicate_keeps_noise_and_representatives(run, write, name, read):
    write(TABLE)
    assert "Keeping 3 of 6 rows" in run(f"fit in.csv {OPTIONS} --deduplicate -o {name}").err
    assert read(name)[["id", "cluster"]].to_dict("list") == {"id": ["b", "d", "e"], "cluster": [0, -1, 1]}


def test_deduplicate_writes_rows_to_an_array(run, write):
    write(TABLE)
    run(f"fit in.csv {OPTIONS} --deduplicate -o out.npy")
    assert np.load("out.npy").tolist() == [[1, 0], [50, 50], [0, 0]]
    array = np.asfortranarray(POINTS, np.float32)
    np.save("in.npy", array)
    run("fit in.npy --columns 1,2 --eps 1 --min-samples 2 --deduplicate -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), array[[1, 2, 5]], strict=True)


@pytest.mark.parametrize(("output", "version", "point_format"), [("out.laz", "1.4", 6), ("out.las", "1.2", 3)])
def test_deduplicate_updates_a_las_header_and_keeps_skipped_points(run, monkeypatch, output, version, point_format):
    monkeypatch.setattr("gpudbscan.cli.formats.las.CHUNK_POINTS", 1)
    cloud = make_cloud(POINTS, version, point_format)
    cloud.withheld, cloud.return_number = np.arange(7) == 1, [1, 1, 2, 1, 1, 2, 3]
    cloud.write("in.las")
    run(f"fit in.las --eps 1 --min-samples 2 --deduplicate -o {output} --summary s.csv")
    written = laspy.read(output)
    assert written.xyz.tolist() == [POINTS[1], POINTS[2], POINTS[5]] and written.kind.tolist() == [3, 2, 2]
    assert (written.header.mins.tolist(), written.header.maxs.tolist()) == ([-5, 0, 0], [9, 9, 9])
    assert written.header.number_of_points_by_return[:3].tolist() == [1, 2, 0]
    assert pd.read_csv("s.csv").representative.tolist() == [2, 5]
    run("fit in.las --eps 1 --min-samples 2 --deduplicate -o out.csv")
    assert pd.read_csv("out.csv").kind.tolist() == ["skipped", "core", "core"]


@pytest.mark.parametrize("method_flags", ["--eps 1 --min-samples 2", "--method hdbscan --min-cluster-size 2"])
@pytest.mark.parametrize("source", ["csv", "geojson", "gpkg", "geoparquet"])
@pytest.mark.parametrize("target", ["geojson", "gpkg", "geoparquet"])
def test_deduplicate_writes_geometry_with_its_attributes(run, geopandas, source, target, method_flags):
    x = [0, 1, 2, 7, 500, 50, 50.5]
    points = geopandas.points_from_xy(np.add(x, 500_000), [6_000_000] * 7, crs=32633)
    frame = geopandas.GeoDataFrame({"name": list("abcdefg")}, geometry=points)
    {"csv": frame.to_csv, "geoparquet": frame.to_parquet}.get(source, frame.to_file)(f"in.{source}", index=False)
    run(f"""fit in.{source} --crs EPSG:32633 {method_flags} --where "name != 'd'" --deduplicate -o out.{target}""")
    written = (geopandas.read_parquet if target == "geoparquet" else geopandas.read_file)(f"out.{target}")
    assert written["name"].tolist() == list("bdef")
    assert written["kind"].tolist() == ["core", "skipped", "noise", "core"]
    assert (written.geometry.x - 500_000).tolist() == [1, 7, 500, 50]
    assert written.crs.to_epsg() == 32633


@pytest.mark.parametrize("suffix", ["ply", "pcd"])
def test_deduplicate_converts_a_table_to_a_point_cloud(run, suffix):
    pd.DataFrame(POINTS, columns=list("xyz"), dtype=float).to_csv("in.csv", index=False)
    run(f"fit in.csv --eps 1 --min-samples 2 --where 'x < 9' --deduplicate -o out.{suffix}")
    header, _, data = Path(f"out.{suffix}").read_bytes().partition(b"end_header\n" if suffix == "ply" else b"binary\n")
    records = np.frombuffer(data, [("xyz", "<f8", 3), ("cluster", "<i4"), ("kind", "u1")])
    assert (b"element vertex 3\n" if suffix == "ply" else b"POINTS 3\n") in header
    assert records["xyz"].tolist() == [[9, 9, 9], [1, 0, 0], [-5, 3, 1]]
    assert (records["cluster"].tolist(), records["kind"].tolist()) == ([-1, 0, 1], [3, 2, 2])
