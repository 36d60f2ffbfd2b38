"""The benchmark harness rejects wrong outputs, enforces resource limits, and reports what it measured."""

import inspect
from importlib import import_module

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import DBSCAN

from benchmarks import features, harness, inputs, reference_implementations, report, survey, worker, workloads
from benchmarks.__main__ import main
from benchmarks.cases import BenchmarkCase, Implementation, Record, Target, Timing
from benchmarks.process import Runner, Settings

PROGRAMS_SOURCE = """
import os, time
import numpy as np

def allocate(X, megabytes, seconds=0):
    def call():
        array = np.ones(megabytes * 10**6 * (len(X) > 1000), np.uint8)
        time.sleep(seconds * (len(X) > 1000))
        return [array.size, "OPENBLAS_CORETYPE" in os.environ]
    return call

def raise_error(X):
    raise ValueError("no such metric")
"""
LABELS = np.array([0, 0, 0, 1, 1, -1])


@pytest.fixture
def programs(tmp_path, monkeypatch):
    (tmp_path / "benchmark_programs.py").write_text(PROGRAMS_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return import_module("benchmark_programs")


class FakeRunner:
    """Replaces the worker processes: an implementation's output is its X, and None is a timeout."""

    def __init__(self):
        self.names_run = []

    def run(self, implementation, repeat=True):
        self.names_run.append(implementation.name)
        output = implementation.arguments["X"]
        return Timing(implementation.name, failure="over 1 s") if output is None else Timing(
            implementation.name, 1.0
        ), output


def make_fake_implementation(name, labels):
    return Implementation(name, None, {"X": None if labels is None else np.array(labels)})


def make_case(candidate, baselines, references, expected_counts=None):
    return BenchmarkCase(
        table="T",
        name="row",
        candidate=candidate,
        baselines=baselines,
        references=references,
        expected_counts=expected_counts,
    )


def make_record(name, seconds, *baselines, table="T", **fields):
    """Each baseline is a `Timing`, or its seconds."""
    timings = [
        each if isinstance(each, Timing) else Timing(f"peer{index}", each) for index, each in enumerate(baselines)
    ]
    return Record(
        table=table,
        name=name,
        shape=(1000, 2),
        checks="none",
        candidate=Timing("gpudbscan", seconds),
        baselines=timings,
        **fields,
    )


@pytest.mark.parametrize(
    ("labels", "expected_counts"),
    [([0, 0, 1, 1, 1, -1], None), ([1, 1, 1, 0, 0, -1], None), ([0, 0, 0, 1, 1], None), (LABELS, (2, 0))],
    ids=["one moved", "renumbered", "one missing", "unexpected counts"],
)
def test_wrong_labels_get_no_time_and_no_baseline_runs(labels, expected_counts):
    baseline, reference, runner = (
        make_fake_implementation("baseline", LABELS),
        make_fake_implementation("reference", LABELS),
        FakeRunner(),
    )
    result = harness.run_case(
        make_case(make_fake_implementation("candidate", labels), [baseline], [reference], expected_counts), runner
    )
    assert (result.candidate.failure, result.candidate.seconds, result.compute_speedup()) == ("WRONG", None, None)
    assert "baseline" not in runner.names_run


@pytest.mark.parametrize(
    ("second", "checks"), [(LABELS, "expected counts, second"), (None, "expected counts (first: over 1 s)")]
)
def test_the_record_names_only_checks_that_were_made(second, checks):
    references = [make_fake_implementation("first", None), make_fake_implementation("second", second)]
    result = harness.run_case(
        make_case(make_fake_implementation("candidate", LABELS), [], references, (2, 1)), FakeRunner()
    )
    assert (result.checks, result.counts, result.candidate.seconds) == (checks, (2, 1), 1.0)


@pytest.mark.parametrize(
    ("baseline_outputs", "note"),
    [
        ([7, 7, 7, 3, 3, -1], None),
        ([0, 0, 0, 0, 0, -1], "2 in another cluster"),
        ([0, 0, 2, 1, 1, -1], "1 in another cluster"),
        ([-1] * 6, "5 differ in being noise"),
    ],
)
def test_baseline_note_reports_different_clusters_and_ignores_numbering(baseline_outputs, note):
    result = harness.run_case(
        make_case(
            make_fake_implementation("candidate", LABELS), [make_fake_implementation("baseline", baseline_outputs)], []
        ),
        FakeRunner(),
    )
    assert result.baselines[0].note == note


def test_worker_measures_only_the_call_and_unsets_openblas_overrides(programs, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    implementation = Implementation("peer", programs.allocate, {"X": np.ones(5 * 10**6), "megabytes": 50})
    timing, output = Runner(tmp_path, Settings(budget=0)).run(implementation)
    assert output.tolist() == [50 * 10**6, False]
    assert timing.peak_bytes == (pytest.approx(50e6, rel=0.2) if worker.CAN_MEASURE_MEMORY else None)


@pytest.mark.parametrize(
    ("limit", "failure"), [({"time_limit": 0.05}, "over 0.05 s"), ({"memory_limit": 1.5e8}, "over 0.15 GB")]
)
def test_baseline_over_resource_limit_is_killed_and_reported(programs, tmp_path, limit, failure):
    implementation = Implementation(
        "peer", programs.allocate, {"X": np.ones(2000), "megabytes": 200, "seconds": 600}, warms_up_on_all_rows=False
    )
    timing, output = Runner(tmp_path, Settings(**limit)).run(implementation)
    assert (timing.failure, timing.seconds, output) == (failure, None, None)


def test_a_failing_peer_is_reported_with_its_error(programs, tmp_path):
    timing, _ = Runner(tmp_path, Settings()).run(Implementation("peer", programs.raise_error, {"X": LABELS}))
    assert (timing.failure, timing.note) == ("failed", "ValueError: no such metric")


def test_the_mean_is_over_the_fastest_peers_and_excludes_lower_bounds():
    timed_out = Timing("slow", failure="over 9 s", timeout_seconds=9)
    rows = [
        make_record("a", 1, 5, 2, timed_out),
        make_record("b", 1, 8),
        make_record("c", 1, timed_out),
        make_record("d", 1, 99, in_mean=False),
    ]
    assert [report.format_speedup(row) for row in rows] == ["2×", "8×", "> 9×", "99×"]
    assert "Geometric mean of 2 rows: 4×" in report.format_report(rows, "a machine")


@pytest.mark.parametrize(
    ("target", "text"),
    [
        (Target(3), "3×: MISSED"),
        (Target(3, "peer0"), "3× peer0: met (5×)"),
        (Target(1, "absent"), "1× absent: not tested"),
        (Target(seconds=0.5), "500 ms: MISSED"),
    ],
)
def test_a_target_is_evaluated_against_the_peer_that_it_names(target, text):
    assert report.format_target(make_record("row", 1, 5, 2, target=target)) == text


def test_saved_records_give_the_same_tables_and_a_chart_with_names_as_text(tmp_path, capsys):
    rows = [
        make_record(r"$\a|b$", 1, 3, table=survey.TABLE, counts=(2, 1)),
        make_record("worse", 2, 1, table=survey.TABLE),
    ]
    report.save_records(tmp_path / "run.json", rows, "a machine")
    assert main(["report", str(tmp_path / "run.json"), "--chart", str(tmp_path / "run.png")]) == 0
    text = capsys.readouterr().out
    assert text == report.format_report(rows, "a machine") + "\n"
    assert text.index("| worse |") < text.index(r"| $\\a\|b$ |")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_row_without_its_file_is_skipped_with_a_message(tmp_path, capsys):
    np.savez(tmp_path / "shuttle.npz", X=np.ones((5, 9), np.int16))
    [[case]] = workloads.make_standard_cases(["kitti", "shuttle"], tmp_path, "cpu")
    assert (case.name, case.candidate.arguments["X"].dtype) == ("shuttle", np.float64)
    assert "kitti: skipped" in capsys.readouterr().err


def test_a_gpu_is_timed_from_a_device_array_and_from_a_host_array():
    cases = workloads.make_fit_cases("T", "row", np.ones((5, 2), np.float32), "cuda", {"eps": 1, "min_samples": 2})
    assert [case.candidate.prepare.__name__ for case in cases] == ["prepare_fit_on_device", "prepare_fit"]
    assert [{baseline.arguments["is_on_device"] for baseline in case.baselines} for case in cases] == [{True}, {False}]


@pytest.mark.parametrize(("device", "expected"), [("cpu", Target(10, "Wang")), ("cuda", Target(seconds=0.001))])
def test_a_row_has_a_target_for_each_device(tmp_path, device, expected):
    np.savez(tmp_path / "kitti.npz", X=np.ones((5, 3)), frame=np.zeros(5))
    [cases] = workloads.make_standard_cases(["kitti"], tmp_path, device)
    assert cases[0].target == expected


@pytest.mark.parametrize("name", features.FEATURES)
def test_each_feature_has_arguments_that_its_functions_accept(name):
    cases = next(features.make_cases([name], 1e-6, "cpu"))
    for case in cases:
        for implementation in case.candidate, *case.baselines, *case.references:
            inspect.signature(implementation.prepare).bind(**implementation.arguments)
    assert cases


def test_the_survey_repeats_for_a_seed_and_spans_noise_to_one_cluster():
    axes = survey.AXES | {"n": [100], "min_samples": [5], "metric": ["euclidean"], "eps": ["noise", "whole"]}
    cells = survey.sample_cells(axes, 12, seed=1)
    assert cells == survey.sample_cells(axes, 12, seed=1) != survey.sample_cells(axes, 12, seed=2)
    for cell in cells:
        X, options = survey.make_input(cell, seed=1)
        labels = DBSCAN(**options).fit(X).labels_
        assert (labels == 0).all() if cell.eps == "whole" else np.mean(labels < 0) > 0.8


def test_the_periodic_reference_equals_a_fit_on_wrapped_distances():
    X = inputs.generate_uniform(400, 2) * 3 - 1
    gaps = np.abs(X[:, None] - X) % 1
    expected = DBSCAN(0.055, min_samples=5, metric="precomputed").fit(np.hypot(*np.minimum(gaps, 1 - gaps).T)).labels_
    assert expected.max() > 5
    assert np.array_equal(reference_implementations.prepare_periodic_dbscan(X, 0.055, 5, [1.0, 1.0])(), expected)


def test_the_reference_on_distinct_rows_equals_a_plain_fit():
    X = inputs.generate_integer_grid(400, 2, seed=0)
    expected = DBSCAN(1.1, min_samples=7).fit(X).labels_
    assert expected.max() > 5
    assert np.array_equal(reference_implementations.prepare_deduplicated_fit(X, eps=1.1, min_samples=7)(), expected)


def test_graphs_compare_by_their_edges_for_any_library():
    X = inputs.generate_uniform(100, 2)
    for prepare in (reference_implementations.prepare_scipy_graph, reference_implementations.prepare_sklearn_graph):
        assert np.array_equal(worker.to_comparable_array(prepare(X, 0.2)()), np.flatnonzero(cdist(X, X) <= 0.2))


def test_the_command_checks_a_file_and_times_it_beside_scikit_learn(tmp_path):
    np.savez(tmp_path / "pairs.npz", X=[[0.0, 0], [0, 1], [5, 5], [5, 6], [9, 9]])
    options = ["--eps", "1", "--min-samples", "2", "--peers", "sklearn", "--budget", "0.01"]
    assert main(["files", str(tmp_path), *options, "--json", str(tmp_path / "run.json")]) == 0
    [result], _ = report.load_records([tmp_path / "run.json"])
    assert (result.name, result.counts, result.checks) == ("pairs", (2, 1), "scikit-learn kd_tree")
    assert [(baseline.name, baseline.failure, baseline.note) for baseline in result.baselines] == [
        ("scikit-learn", None, None)
    ]
