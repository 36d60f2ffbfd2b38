"""Run a case: verify the candidate's output, and only if it is correct keep its time and run the baselines."""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics.cluster import contingency_matrix

from benchmarks.cases import BenchmarkCase, Implementation, Record, Timing
from benchmarks.process import Runner, Settings

DISTANCE_TOLERANCE = 1e-14  # a reference's square root may be a few roundings from the least eps that passes


def count_clusters_and_noise(labels: np.ndarray) -> tuple[int, int]:
    return len(np.unique(labels[labels >= 0])), int(np.count_nonzero(labels < 0))


def describe_difference(output: np.ndarray, expected: np.ndarray) -> str | None:
    """Compare element for element. Return None if they are equal."""
    if output.shape != expected.shape:
        return f"{output.size:,} values, not {expected.size:,}"
    is_float = expected.dtype.kind == "f"
    is_equal = np.isclose(output, expected, rtol=DISTANCE_TOLERANCE, atol=0) if is_float else output == expected
    return None if is_equal.all() else f"{np.count_nonzero(~is_equal):,} of {is_equal.size:,} values differ"


def describe_partition_difference(labels: np.ndarray, expected: np.ndarray) -> str | None:
    """Compare two clusterings, ignoring how their clusters are numbered. Return None if they are equal."""
    differences = []
    if noise_mismatch_count := np.count_nonzero((labels < 0) != (expected < 0)):
        differences.append(f"{noise_mismatch_count:,} differ in being noise")
    if (is_clustered := (labels >= 0) & (expected >= 0)).any():
        overlaps = contingency_matrix(labels[is_clustered], expected[is_clustered], sparse=True)
        # Each cluster is matched with its largest overlap. A split shows along one axis, and a merge along the other.
        matched_count = min(overlaps.max(axis=axis).sum() for axis in (0, 1))
        if moved_count := overlaps.sum() - matched_count:
            differences.append(f"{moved_count:,} in another cluster")
    return ", ".join(differences) or None


def verify_output(case: BenchmarkCase, output: np.ndarray, runner: Runner) -> tuple[str, str | None]:
    """Return the names of the checks that ran, and the mismatch that one of them found."""
    checks = []
    if case.expected_counts:
        checks.append("expected counts")
        if count_clusters_and_noise(output) != case.expected_counts:
            return checks[0], "expected {:,} clusters and {:,} noise points".format(*case.expected_counts)
    if case.verified and case.references:
        timing, verified_output = runner.run(case.verified, repeat=False)
        if verified_output is None:
            return case.verified.name, timing.note or timing.failure
        output = verified_output
    first_failure = ""
    for reference in case.references:
        timing, expected = runner.run(reference, repeat=reference in case.baselines)
        if expected is not None:
            algorithm = reference.arguments.get("algorithm")
            checks.append(f"{reference.name} {algorithm}" if algorithm else reference.name)
            return ", ".join(checks), describe_difference(output, expected)
        first_failure = first_failure or f" ({reference.name}: {timing.note or timing.failure})"
    return (", ".join(checks) or "none") + first_failure, None


def time_baseline(case: BenchmarkCase, baseline: Implementation, expected: np.ndarray, runner: Runner) -> Timing:
    timing, output = runner.run(baseline)
    if output is None or not output.size or not case.compares_baselines:
        return timing
    describe = describe_partition_difference if case.returns_labels else describe_difference
    return replace(timing, note=describe(output, expected))


def run_case(case: BenchmarkCase, runner: Runner) -> Record:
    timing, output = runner.run(case.candidate)
    record = Record(
        table=case.table,
        name=case.name,
        shape=case.candidate.arguments["X"].shape,
        checks="none",
        candidate=timing,
        target=case.target,
        in_mean=case.in_mean,
    )
    if output is None:
        return record
    record.counts = count_clusters_and_noise(output) if case.returns_labels else None
    record.checks, mismatch = verify_output(case, output, runner)
    if mismatch:
        record.candidate = Timing(timing.name, failure="WRONG", note=mismatch)
        return record
    record.baselines = [time_baseline(case, baseline, output, runner) for baseline in case.baselines]
    record.tenth_scale = runner.run(case.tenth_scale)[0] if case.tenth_scale else None
    return record


def run_cases(
    groups: Iterable[list[BenchmarkCase]], settings: Settings, peers: Collection[str], *, use_references: bool = True
) -> Iterator[Record]:
    """Run every case, against those of its baselines that need no peer or whose peer is in `peers`.

    The cases of a group share their saved arrays and their runs.
    """
    for cases in groups:
        with tempfile.TemporaryDirectory() as directory:
            runner = Runner(Path(directory), settings)
            for case in cases:
                baselines = [baseline for baseline in case.baselines if baseline.peer is None or baseline.peer in peers]
                references = case.references if use_references else []
                yield run_case(replace(case, baselines=baselines, references=references), runner)
