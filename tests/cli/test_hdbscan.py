"""`gpudbscan fit --method hdbscan`."""

import json

import numpy as np
import pandas as pd
import pytest

import gpudbscan
from tests.algorithms.hierarchy.test_hierarchy import make_blobs

X = make_blobs(200, 3).round(3)


@pytest.fixture(autouse=True)
def write_input(tmp_path):
    pd.DataFrame(X, columns=[*"xyz"]).to_csv(tmp_path / "in.csv", index=False)


@pytest.mark.parametrize(("output", "read"), [("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)])
def test_tables_get_the_estimators_labels_and_probabilities(run, output, read):
    outcome = run(f"fit in.csv --method hdbscan --min-cluster-size 10 -o {output} --json")
    table, expected = read(output), gpudbscan.HDBSCAN(10).fit(X)
    assert list(table) == [*"xyz", "cluster", "kind", "probability"]
    np.testing.assert_array_equal(table["cluster"], expected.labels_)
    np.testing.assert_allclose(table["probability"], expected.probabilities_, rtol=1e-14)
    assert table["kind"].tolist() == np.where(expected.labels_ < 0, "noise", "core").tolist()
    summary = json.loads(outcome.out)
    assert (summary["eps"], summary["noise"], summary["min_samples"]) == (None, (expected.labels_ < 0).sum(), 10)


@pytest.mark.parametrize("output", ["out.las", "out.laz"])
def test_a_scan_gets_a_probability_dimension(run, output):
    laspy = pytest.importorskip("laspy")
    scan = laspy.create(point_format=3)
    scan.x, scan.y, scan.z = X.T
    scan.withheld = np.arange(len(X)) == 0
    scan.write("in.las")
    run(f"fit in.las --method hdbscan -o {output}")
    labeled, expected = laspy.read(output), gpudbscan.HDBSCAN().fit(laspy.read("in.las").xyz[1:])
    np.testing.assert_array_equal(labeled["cluster"], [-1, *expected.labels_])
    np.testing.assert_allclose(labeled["probability"], [0, *expected.probabilities_])


@pytest.mark.parametrize("suffix", ["ply", "pcd", "geojson", "gpkg"])
def test_converted_and_copied_files_get_a_probability_column(run, suffix):
    is_geographic = suffix in ("geojson", "gpkg")
    if is_geographic:
        pytest.importorskip("geopandas")
        pd.DataFrame(X[:, :2], columns=["lat", "lon"]).to_csv("in.csv", index=False)
    expected = gpudbscan.HDBSCAN(metric="geographic").fit(X[:, :2]) if is_geographic else gpudbscan.HDBSCAN().fit(X)
    columns = "" if is_geographic else "--columns x,y,z"
    run(f"fit in.csv --method hdbscan -o converted.{suffix}")
    run(f"fit converted.{suffix} {columns} --method hdbscan -o copied.{suffix}")
    run(f"fit copied.{suffix} {columns} --eps 1 -o out.parquet")
    for name in "probability", "probability_2":
        np.testing.assert_allclose(pd.read_parquet("out.parquet")[name], expected.probabilities_)


def test_selection_flags_reach_the_library(run):
    flags = "--min-samples 3 --selection leaf --selection-epsilon 0.7 --allow-single-cluster"
    run(f"fit in.csv --method hdbscan {flags} -o out.npy --summary summary.csv --plot out.png")
    expected = gpudbscan.build_hierarchy(X, 3).extract_hdbscan(5, "leaf", 0.7, True)
    np.testing.assert_array_equal(np.load("out.npy"), expected.labels)
    assert len(pd.read_csv("summary.csv")) == expected.n_clusters


def test_an_existing_probability_column_is_kept(run):
    pd.DataFrame({"x": X[:, 0], "Probability": 7}).to_csv("in.csv", index=False)
    outcome = run("fit in.csv --columns x --method hdbscan -o out.csv")
    assert list(pd.read_csv("out.csv")) == ["x", "Probability", "cluster_2", "kind_2", "probability_2"]
    assert "cluster_2, kind_2 and probability_2" in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method hdbscan --eps 1", "--eps applies only to --method dbscan"),
        ("--method hdbscan --weights z", "--sample-weight applies only to --method dbscan"),
        ("--selection leaf", "--selection applies only to --method hdbscan"),
        ("--method hdbscan --min-cluster-size 1", "must be at least 2"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(run, flags, message):
    assert message in run(f"fit in.csv {flags}", status=1).err
