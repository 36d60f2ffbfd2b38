"""The four subcommands: their options, what they print, and that a failure changes no file."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_moons

import gpudbscan
from gpudbscan.cli.arguments import build_parser

ROOT = Path(__file__).parents[2]
X, _ = make_moons(300, noise=0.09, random_state=0)


@pytest.fixture(autouse=True)
def write_moons_csv(tmp_path):
    np.savetxt(tmp_path / "in.csv", X, delimiter=",", header="x,y", comments="")


def start_command_process(arguments, missing_packages=(), **options):
    """Run `python -m gpudbscan` as if these packages were not installed."""
    code = f"""
import runpy, sys
class MissingPackageFinder:
    def find_spec(name, path, target):
        if name in {missing_packages!r}:
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, MissingPackageFinder)
runpy.run_module("gpudbscan", run_name="__main__")
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen([sys.executable, "-c", code, *arguments.split()], env=environment, text=True, **options)


def test_summary_is_printed_as_text_or_json(run):
    model = DBSCAN(0.12, min_samples=5).fit(X)
    sizes = np.bincount(model.labels_ + 1).tolist()
    assert f"{len(sizes) - 1} clusters" in run("fit in.csv --eps 0.12").out
    summary = json.loads(run("fit in.csv --eps 0.12 --json --device cpu").out)
    expected = {"rows": 300, "eps": 0.12, "eps_suggested": False, "min_samples": 5, "device": "cpu"}
    expected |= {"core": len(model.core_sample_indices_), "noise": sizes[0], "sizes": sizes[1:]}
    assert {key: summary[key] for key in expected} == expected
    assert summary["core"] + summary["border"] + summary["noise"] == 300


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--min-samples 8", {"min_samples": 8}),
        ("--metric minkowski --p 1", {"metric": "manhattan"}),
        (
            """--metric seuclidean --metric-params '{"V": [1, 4]}'""",
            {"metric": "seuclidean", "metric_params": {"V": [1, 4]}},
        ),
        ("--boxsize 2,1", {"boxsize": [2, 1]}),
        ("--border noise", {"border": "noise"}),
        ("--min-cluster-size 30", {"min_cluster_size": 30}),
    ],
)
def test_flag_matches_library_option(run, flags, options):
    run(f"fit in.csv --eps 0.12 {flags} --algorithm brute --n-jobs 1 --max-memory 1GB --no-progress -o out.npy")
    assert np.load("out.npy").tolist() == gpudbscan.fit(X, 0.12, **options).labels.tolist()
    assert np.load("out.npy").tolist() != DBSCAN(0.12).fit_predict(X).tolist()


def test_a_precomputed_matrix_is_read_from_npy(run):
    np.save("distances.npy", cdist(X, X))
    run("fit distances.npy --metric precomputed --eps 0.12 -o out.npy")
    assert np.load("out.npy").tolist() == DBSCAN(0.12).fit_predict(X).tolist()


def test_without_eps_the_suggestion_is_used_and_can_be_passed_back(run):
    printed_eps = re.search(r"Using the suggested eps, (\S+);", run("fit in.csv -o out.npy --plot out.png").err)[1]
    assert float(printed_eps) == gpudbscan.suggest_eps(X, 5)
    run(f"fit in.csv --eps {printed_eps} -o again.npy")
    assert np.load("out.npy").tolist() == np.load("again.npy").tolist()
    assert imread("out.png").std() > 0.05


def test_eps_prints_the_suggestion_and_a_sweep_around_it(run):
    suggested = gpudbscan.suggest_eps(X, 7)
    printed = run("eps in.csv --min-samples 7 --plot curve.png").out
    assert repr(suggested) in printed.splitlines()[0] and len(printed.splitlines()) >= 9
    assert imread("curve.png").std() > 0.05
    summary = json.loads(run("eps in.csv --min-samples 7 --json").out)
    assert summary["sweep"][0]["eps"] < summary["eps"] == suggested < summary["sweep"][-1]["eps"]
    for row in summary["sweep"]:
        labels = DBSCAN(row["eps"], min_samples=7).fit_predict(X)
        assert (row["clusters"], row["noise"]) == (labels.max() + 1, (labels < 0).sum())


def test_existing_cluster_and_kind_columns_are_kept(run, write):
    write("x,y,Cluster,kind_2\n0,0,old,older\n")
    outcome = run("fit in.csv --eps 1 -o -")
    assert outcome.out == "x,y,Cluster,kind_2,cluster_3,kind_3\n0,0,old,older,-1,noise\n"
    assert "cluster_3 and kind_3" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.csv -o ./in.csv", "would replace the input"),
        ("in.csv -o link.csv", "would replace the input"),
        ("in.csv --plot link.png", "would replace the input"),
        ("- -o in.csv", "would replace the input"),
        ("in.csv -o out.xlsx", "end its name in .csv"),
        ("in.csv -o out.las", "LAS would round"),
        ("in.csv -o nowhere/out.csv", "there is no directory"),
        ("in.csv -o out.csv --plot out.bmp3", ".png, .svg or .pdf"),
        ("in.csv -o - --json", "both use standard output"),
        ("in.csv -o out.csv --eps 0", "eps"),
        ("in.csv -o out.csv --eps 1 --metric nonsense", "nonsense"),
        ("absent.csv", "absent.csv: No such file"),
    ],
)
def test_invalid_arguments_change_no_file(run, monkeypatch, arguments, message):
    os.link("in.csv", "link.csv"), os.link("in.csv", "link.png")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with open("in.csv") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert message in run(f"fit {arguments}", status=1).err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("failure", "status"), [(OSError("disk full"), 1), (KeyboardInterrupt(), 130)])
def test_write_failure_keeps_existing_output(run, write, monkeypatch, failure, status):
    def write_half(batches, file, delimiter):
        file.write(b"half")
        raise failure

    monkeypatch.setattr("gpudbscan.cli.formats.text_writer.write_text", write_half)
    write("old", "out.csv")
    run("fit in.csv --eps 0.2 -o out.csv", status=status)
    assert sorted(os.listdir()) == ["in.csv", "out.csv"] and Path("out.csv").read_text() == "old"


def test_input_modified_during_fit_gives_no_output(run, monkeypatch):
    fit = gpudbscan.fit

    def fit_and_append(*args, **options):
        with open("in.csv", "a") as file:
            file.write("1,1\n")
        return fit(*args, **options)

    monkeypatch.setattr(gpudbscan, "fit", fit_and_append)
    assert "changed while" in run("fit in.csv --eps 0.2 -o out.csv", status=1).err
    assert os.listdir() == ["in.csv"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("fit in.npy --eps 0.2 -o out.npy", 0, "2 clusters"),
        ("demo --points 1000", 0, "clusters  2"),
        ("fit in.csv --eps 0.2", 1, 'pip install ".[files]"'),
        ("fit in.npy --eps 0.2 -o out.parquet", 1, 'pip install ".[files]"'),
        ("demo --plot out.png", 1, 'pip install ".[plot]"'),
    ],
)
def test_missing_extra_is_named_and_npy_and_demo_need_none(tmp_path, arguments, status, message):
    np.save(tmp_path / "in.npy", make_moons(300, noise=0.07, random_state=0)[0])
    missing_packages = ("pyarrow", "laspy", "matplotlib", "pandas")
    process = start_command_process(
        arguments, missing_packages, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    printed, _ = process.communicate()
    assert (process.returncode, message in printed, "Traceback" in printed) == (status, True, False), printed


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe as an invalid argument")
def test_closed_pipe_exits_without_message(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with start_command_process("fit in.csv --eps 0.2 --columns x,y -o -", cwd=tmp_path, **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


def test_demo_reports_startup_and_fit_times_and_plots(run):
    printed = run("demo --points 1000 --device cpu --plot demo.png").out
    assert re.search(r"clusters +2\n +noise +\d+ points.*\n +device +cpu.*\n +fit +[\d.]+ s\n +start-up ", printed)
    assert imread("demo.png").std() > 0.05


def test_info_lists_versions_and_devices(run):
    printed = run("info").out
    assert f"numpy {np.__version__}" in printed
    assert re.search(r"^  cpu .*: usable$", printed, re.MULTILINE) and "\n  cuda" in printed


@pytest.mark.parametrize(
    ("failed", "status", "expected_text"), [(False, 0, "not usable"), (True, 1, "FAILED the check")]
)
def test_info_check_fails_for_incorrect_device_but_not_for_absent_one(run, monkeypatch, failed, status, expected_text):
    from gpudbscan.planning.device_report import DeviceReport

    reports = [
        DeviceReport("cpu", "2 cores", True, None, False),
        DeviceReport("cuda", "a GPU", False, "cause and remedy", failed),
    ]
    monkeypatch.setattr("gpudbscan.planning.device_report.probe_devices", lambda check: reports if check else [])
    printed = run("info --check", status=status).out
    assert (
        "2 cores: passed the check" in printed
        and f"a GPU: {expected_text}" in printed
        and "cause and remedy" in printed
    )


def test_every_example_in_the_help_and_the_manual_parses(run):
    pages = [run(f"{command} --help").out for command in ("", "fit", "eps", "demo", "info")]
    for page in [*pages, (ROOT / "docs" / "command-line.md").read_text(encoding="utf-8")]:
        examples = re.findall(r"(?:^ *|\| )gpudbscan ([a-z][^|#\n]*)", page, re.MULTILINE)
        assert examples
        for example in examples:
            assert callable(build_parser().parse_args(shlex.split(example)).run)


@pytest.mark.parametrize(
    "flag", ["--delimiter ab", "--skip-rows -1", "--encoding hex", "--boxsize wide", "--metric-params [1]"]
)
def test_a_malformed_flag_is_named(run, flag):
    assert f"argument {flag.split()[0]}:" in run(f"fit in.csv {flag}", status=2).err
