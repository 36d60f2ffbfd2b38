"""Benchmarks of the public functions and entry points other than `fit` of an array."""

from dataclasses import replace

import numpy as np

from benchmarks import calls, entry_points, peers
from benchmarks import reference_implementations as references
from benchmarks.features.config import (
    MIN_SAMPLES,
    CaseGroups,
    FeatureConfig,
    make_internal_case,
    make_peer_case,
    make_references,
)


def make_neighbor_cases(config: FeatureConfig) -> CaseGroups:
    for column_count in (2, 3, 8):
        X, options = config.generate_input(10**6 if column_count <= 3 else 10**5, column_count)
        cases = []
        for name, prepare_scipy, prepare_sklearn, ratio in [
            ("radius_graph", references.prepare_scipy_graph, references.prepare_sklearn_graph, 3),
            ("neighbor_counts", references.prepare_scipy_counts, references.prepare_sklearn_counts, 1),
        ]:
            baselines = [
                peers.make_baseline("SciPy", "scipy", prepare_scipy, X, eps=options["eps"]),
                peers.make_baseline("scikit-learn", "sklearn", prepare_sklearn, X, eps=options["eps"]),
            ]
            candidate = config.make_implementation(calls.prepare_function, X, name=name, eps=options["eps"])
            cases.append(make_peer_case(name, candidate, baselines, ratio, returns_labels=False))
        yield cases


def make_k_distances_cases(config: FeatureConfig) -> CaseGroups:
    for column_count in (2, 3):
        X, _ = config.generate_input(column_count=column_count)
        candidate = config.make_implementation(calls.prepare_function, X, name="k_distances", k=MIN_SAMPLES)
        baseline = peers.make_baseline("SciPy", "scipy", references.prepare_scipy_k_distances, X, k=MIN_SAMPLES)
        yield [make_peer_case("k_distances", candidate, [baseline], 3, returns_labels=False)]


def make_predict_cases(config: FeatureConfig) -> CaseGroups:
    X, options = config.generate_input()
    options["queries"] = X + np.random.default_rng(1).normal(0, options["eps"], X.shape)
    cases = []
    for border, prepare in [
        ("first", references.prepare_predict_first),
        ("nearest", references.prepare_predict_nearest),
    ]:
        candidate = config.make_implementation(calls.prepare_predict, X, border=border, **options)
        baseline = peers.make_baseline("SciPy", "scipy", prepare, X, **options)
        cases.append(make_peer_case(f"predict, border={border}", candidate, [baseline], 1))
    yield cases


def make_summary_cases(config: FeatureConfig) -> CaseGroups:
    for column_count in (2, 3):
        X, options = config.generate_input(column_count=column_count)
        candidate = config.make_implementation(calls.prepare_summary, X, **options)
        plain_fit = config.make_fit(X, "plain fit", **options)
        reference = peers.make_baseline("pandas", "pandas", references.prepare_pandas_centroids, X, **options)
        yield [make_internal_case("summarize", candidate, [plain_fit], 2, references=[reference], returns_labels=False)]


def make_sweep_cases(config: FeatureConfig) -> CaseGroups:
    X, center_options = config.generate_input(column_count=2)
    options = {"eps_values": (center_options["eps"] * np.geomspace(0.5, 2, 20)).tolist(), "min_samples": MIN_SAMPLES}
    candidate = config.make_implementation(calls.prepare_sweep, X, **options)
    fits = [config.make_implementation(calls.prepare_separate_fits, X, "20 fits", **options)]
    yield [make_internal_case("sweep of 20", candidate, fits, 1.3, references=fits, returns_labels=False)]


def make_suggest_eps_cases(config: FeatureConfig) -> CaseGroups:
    X, options = config.generate_input(10**7, 2)
    candidate = config.make_implementation(calls.prepare_function, X, name="suggest_eps", min_samples=MIN_SAMPLES)
    plain_fit = config.make_fit(X, "plain fit", **options)
    yield [make_internal_case("suggest_eps", candidate, [plain_fit], 1 / 3, returns_labels=False)]


def make_estimator_cases(config: FeatureConfig) -> CaseGroups:
    X, options = config.generate_input()
    candidate = config.make_implementation(calls.prepare_estimator, X, **options)
    plain_fit = config.make_fit(X, "plain fit", **options)
    yield [
        make_internal_case(
            "DBSCAN estimator", candidate, [plain_fit], 1 / 1.2, references=make_references(X, **options)
        )
    ]


def make_command_line_cases(config: FeatureConfig) -> CaseGroups:
    for file_format, row_count in [("csv", 100), ("csv", 10**4), ("csv", 10**6), ("parquet", 10**7)]:
        X, options = config.generate_input(row_count)
        X, options = X.round(6), options | {"file_format": file_format}
        candidate = replace(
            config.make_implementation(entry_points.prepare_file_fit, X, **options), measure_memory=False
        )
        modules = ["gpudbscan", "sklearn.cluster"] if row_count < 10**6 else ["gpudbscan"]
        scripts = [
            replace(candidate, name=f"pandas and {module}", arguments=candidate.arguments | {"module": module})
            for module in modules
        ]
        case = make_internal_case(f"gpudbscan fit, {file_format}", candidate, scripts, 1, references=scripts[::-1])
        yield [replace(case, table="The command line")]


def make_dask_cases(config: FeatureConfig) -> CaseGroups:
    for row_count in 100, 10**4, 10**6:
        X, options = config.generate_input(row_count)
        candidate = config.make_implementation(entry_points.prepare_dask_fit, X, **options)
        yield [make_peer_case("Dask array", candidate, make_references(X, **options), 1)]
