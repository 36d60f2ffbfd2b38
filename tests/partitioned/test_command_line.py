"""`gpudbscan fit` on directories, on files larger than memory, and with --scheduler."""

import json
import os

import numpy as np
import pandas as pd
import pytest

import gpudbscan
from gpudbscan.cli.messages import InputError
from gpudbscan.cli.scheduler import RemoteDirectoryReader, write_labeled_file
from tests.cli.conftest import run  # noqa: F401
from tests.partitioned.cases import make_blobs

# ruff: noqa: F811
ROW_RANGES = {
    "part.2.parquet": (0, 150),
    "part.9.parquet": (150, 150),
    "part.10.parquet": (150, 400),
    "z/a.pq": (400, 600),
}


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(make_blobs(), columns=["x", "y"]).assign(
        w=2 * rng.random(600), site=rng.choice(["b", "a"], 600)
    )
    (tmp_path / "in" / "z").mkdir(parents=True)
    for name, (start, stop) in ROW_RANGES.items():
        table[start:stop].to_parquet(tmp_path / "in" / name, index=False)
    (tmp_path / "in" / "_metadata.parquet").write_text("not a table")
    return table


def test_a_directory_is_one_table_in_the_order_of_its_names(run, table):
    run("fit in --eps 0.35 --columns x,y -o out.parquet")
    written = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(written[table.columns], table)
    np.testing.assert_array_equal(written.cluster, gpudbscan.fit(table[["x", "y"]], 0.35).labels)


def test_workers_read_the_times(run, table, cluster):
    table["when"] = pd.Timestamp("2024-01-01", tz="Asia/Tokyo") + pd.to_timedelta(np.arange(600) % 4 * 5, "min")
    table.loc[table.index % 4 > 1, "when"] += pd.Timedelta(1, "min")
    for name, (start, stop) in ROW_RANGES.items():
        table[start:stop].to_parquet(f"in/{name}", index=False)
    flags = "--eps 0.5 --columns x,y --time when --time-eps 5min --summary summary.parquet"
    run(f"fit in {flags} --scheduler {cluster.scheduler_address}")
    expected = gpudbscan.fit(table[["x", "y"]], 0.5, times=table["when"], time_eps="5min").summarize(table[["x", "y"]])
    columns = ["size", "start_time", "end_time"]
    pd.testing.assert_frame_equal(pd.read_parquet("summary.parquet")[columns], expected.to_pandas()[columns])


def test_workers_read_and_write_the_files(run, table, cluster):
    flags = f"--eps 0.5 --weights w --groups site --json --scheduler {cluster.scheduler_address}"
    summary = json.loads(run(f"fit in/ -o out/ {flags}").out)
    expected = gpudbscan.fit(table[["x", "y"]], 0.5, sample_weight=table.w, groups=table.site)
    written = pd.concat([pd.read_parquet(f"out/{name}") for name in ROW_RANGES if "9" not in name], ignore_index=True)
    pd.testing.assert_frame_equal(written[table.columns], table)
    np.testing.assert_array_equal(written.cluster, expected.labels)
    np.testing.assert_array_equal(written.kind == "core", expected.core_mask)
    assert (summary["rows"], summary["sizes"]) == (600, expected.sizes.tolist())


def test_a_worker_that_cannot_see_the_output_directory_does_not_create_it(table, tmp_path):
    reader = next(iter(RemoteDirectoryReader(tmp_path / "in", "in").parts.values()))
    with pytest.raises(InputError, match="cannot see the output directory"):
        write_labeled_file(reader, tmp_path / "out" / "a.parquet", np.zeros(150, int), np.ones(150, bool))
    assert not (tmp_path / "out").exists()


def test_an_invalid_cell_is_named_by_its_file_and_row(run, table, cluster):
    table.assign(y=table.y.where(table.index != 160))[150:400].to_parquet("in/part.10.parquet", index=False)
    assert "row 11 of part.10.parquet, column y" in run("fit in --eps 1 --columns x,y", status=1).err
    remote = run(f"fit in --eps 1 --columns x,y -o out --scheduler {cluster.scheduler_address}", status=1)
    assert "part.10.parquet, row 11, column y" in remote.err
    assert os.listdir() == ["in"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit in --columns x,y -o in/part.2.parquet", "inside the input directory"),
        ("fit in/z/.. -o in/new --scheduler {}", "inside the input directory"),
        ("fit in/z -o in --scheduler {}", "in exists"),
        ("fit in -o out.csv --scheduler {}", "-o must name a directory"),
        ("fit in --plot out.png --scheduler {}", "--plot needs all the points"),
        ("fit points.csv --scheduler {}", "takes a Parquet file or a directory"),
        ("fit in --columns x,y --scheduler {}", "eps='auto' needs all the rows"),
    ],
)
def test_unsupported_options_are_refused(command, message, run, table, cluster):
    assert message in run(command.format(cluster.scheduler_address), status=1).err


def test_files_must_agree_on_their_columns(run, table):
    table.astype({"x": str}).to_parquet("in/other.parquet", index=False)
    assert "column x has type" in run("fit in --eps 1", status=1).err


@pytest.mark.parametrize("name", ["big.parquet", "big.npy"])
def test_a_file_larger_than_max_memory_is_never_loaded(name, run, monkeypatch):
    X, fitted_arrays, fit = np.random.default_rng(0).random((600_000, 3)), [], gpudbscan.fit
    np.save("big.npy", X)
    pd.DataFrame(X, columns=["a", "b", "c"]).to_parquet("big.parquet")
    monkeypatch.setattr(
        gpudbscan, "fit", lambda X, *rest, **options: fitted_arrays.append(X) or fit(X, *rest, **options)
    )
    run(f"fit {name} --columns 3,1,2 --eps 0.012 --max-memory 14MB -o labels.npy")
    assert isinstance(fitted_arrays[0], np.memmap)
    np.testing.assert_array_equal(np.load("labels.npy"), fit(X[:, [2, 0, 1]], 0.012).labels)


def test_workers_group_by_a_partition_column_and_keep_its_directories(run, table, cluster):
    table.to_parquet("by_site", partition_cols=["site"], index=False)
    run(f"fit by_site --eps 0.5 --columns x,y --groups site -o out --scheduler {cluster.scheduler_address}")
    original, written = pd.read_parquet("by_site"), pd.read_parquet("out")
    pd.testing.assert_frame_equal(written[original.columns], original)
    expected = gpudbscan.fit(original[["x", "y"]], 0.5, groups=original.site.astype(str).to_numpy())
    np.testing.assert_array_equal(written.cluster, expected.labels)


def test_workers_summarize_and_deduplicate(run, table, cluster):
    options = "--eps 0.35 --columns x,y --groups site --deduplicate"
    run(f"fit in {options} -o expected.parquet --summary expected.csv")
    run(f"fit in {options} -o out --summary out.csv --scheduler {cluster.scheduler_address}")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), pd.read_csv("expected.csv"))
    written = pd.concat([pd.read_parquet(f"out/{name}") for name in ROW_RANGES if os.path.exists(f"out/{name}")])
    assert written.x.tolist() == pd.read_parquet("expected.parquet").x.tolist()
    assert 0 < len(written) < len(table)


@pytest.mark.parametrize("extra_flags", ["", "--deduplicate"])
def test_workers_skip_rows(run, table, cluster, extra_flags):
    table.loc[:149, "x"] = np.nan  # every row of the first file
    table.loc[[200, 450], "w"] = np.inf
    table.loc[[201, 599], "site"] = None
    for name, (start, stop) in ROW_RANGES.items():
        table[start:stop].to_parquet(f"in/{name}", index=False)
    flags = f"--eps 0.5 --columns x,y --weights w --groups site --where 'w > 0.3' --skip-invalid --json {extra_flags}"
    local = run(f"fit in -o local.parquet {flags}")
    remote = run(f"fit in -o out {flags} --scheduler {cluster.scheduler_address}")
    is_selected = (table.w > 0.3) & np.isfinite(table.x + table.w) & table.site.notna()
    assert json.loads(remote.out)["skipped"] == 600 - is_selected.sum()
    assert remote.err == local.err
    written = pd.concat([pd.read_parquet(f"out/{name}") for name in ROW_RANGES if "9" not in name], ignore_index=True)
    pd.testing.assert_frame_equal(written.astype({"kind": str}), pd.read_parquet("local.parquet").astype({"kind": str}))
    if not extra_flags:
        rows = table[is_selected]
        expected = gpudbscan.fit(rows[["x", "y"]], 0.5, sample_weight=rows.w, groups=rows.site)
        np.testing.assert_array_equal(written.cluster[is_selected], expected.labels)
        np.testing.assert_array_equal(written.kind == "skipped", ~is_selected)
    error = run(f"fit in --eps 1 --columns x,y --where 'w < 0' --scheduler {cluster.scheduler_address}", status=1).err
    assert "no rows left" in error


@pytest.mark.parametrize("crs", [32633, 3857])
def test_workers_read_geometry_in_its_crs(run, cluster, crs):
    geopandas = pytest.importorskip("geopandas")
    degrees = np.random.default_rng(0).normal([15, 60], 0.01, (300, 2))
    points = geopandas.GeoSeries.from_xy(*degrees.T, [0] * 300, crs=4326).to_crs(crs)
    frame = geopandas.GeoDataFrame(geometry=[None, *points], crs=crs)
    os.mkdir("in")
    frame[:100].to_parquet("in/a.parquet"), frame[100:].to_parquet("in/b.parquet")
    run(f"fit in --eps 200m --skip-invalid --scheduler {cluster.scheduler_address} -o out")
    written = geopandas.read_parquet("out")
    assert written.crs == frame.crs
    assert written["cluster"].tolist() == [-1, *gpudbscan.fit(points, "200 m").labels]
