"""Benchmarks of `fit` with each option and metric, and on degenerate inputs."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks import inputs, peers
from benchmarks import reference_implementations as references
from benchmarks.cases import BenchmarkCase, Implementation
from benchmarks.features.config import (
    CORE_FRACTION,
    MIN_SAMPLES,
    CaseGroups,
    FeatureConfig,
    choose_options,
    make_internal_case,
    make_peer_case,
    make_references,
)
from benchmarks.workloads import EARTH_RADIUS_KM


def make_option_cases(
    config: FeatureConfig, name: str, X: np.ndarray, options: dict[str, Any], **extra: Any
) -> list[BenchmarkCase]:
    """A fit with one more option, which may take 1.5 times as long."""
    candidate = config.make_fit(X, **options, **extra)
    plain_fit = config.make_fit(X, "plain fit", **options)
    return [
        make_internal_case(name, candidate, [plain_fit], 1 / 1.5, references=make_references(X, **options, **extra))
    ]


def make_weight_cases(config: FeatureConfig) -> CaseGroups:
    X, options = config.generate_input()
    eighths = np.random.default_rng(0).integers(1, 16, len(X)) / 8  # the reference sums these exactly
    yield make_option_cases(config, "sample_weight", X, options, sample_weight=eighths)


def make_periodic_cases(config: FeatureConfig) -> CaseGroups:
    X = inputs.generate_uniform(config.scale_row_count(10**6), 3)
    yield make_option_cases(config, "boxsize", X, choose_options(X), boxsize=[1.0] * 3)


def make_group_cases(config: FeatureConfig) -> CaseGroups:
    X = inputs.generate_moons(config.scale_row_count(10_000 * 200), 0.07)
    options = {"eps": 0.15, "min_samples": 5, "groups": np.arange(len(X)) // 200}
    loop = peers.make_baseline("scikit-learn", "sklearn", references.prepare_per_group_fit, X, **options)
    yield [make_peer_case("groups of 200", config.make_fit(X, **options), [loop], 50)]


def make_time_cases(config: FeatureConfig) -> CaseGroups:
    meters, seconds, row_count = 30, 240, config.scale_row_count(10**6)
    options = {"eps": meters, "time_eps": f"{seconds} s", "min_samples": MIN_SAMPLES, "metric": "geographic"}
    peer_options = {"radians": meters / (1000 * EARTH_RADIUS_KM), "seconds": seconds, "min_samples": MIN_SAMPLES}

    def make_reference(prepare: Any, X: np.ndarray, times: np.ndarray) -> Implementation:
        return peers.make_baseline("scikit-learn", "sklearn", prepare, X, times=times, **peer_options)

    X, times = inputs.generate_gps_tracks(row_count)
    baseline = make_reference(references.prepare_time_filtered_fit, X, times)
    yield [make_peer_case("times, GPS tracks", config.make_fit(X, times=times, **options), [baseline], 10)]

    X, times = inputs.generate_visits_to_one_place(row_count)
    blobs, blob_options = config.generate_input()
    candidate, plain_fit = config.make_fit(X, times=times, **options), config.make_fit(blobs, "3-D fit", **blob_options)
    reference = make_reference(references.prepare_time_sorted_fit, X, times)
    yield [make_internal_case("times, a year at one place", candidate, [plain_fit], 1 / 2, references=[reference])]


def make_sparse_cosine_cases(config: FeatureConfig) -> CaseGroups:
    X = inputs.generate_tf_idf(config.scale_row_count(30_000))
    options = {"eps": 0.3, "min_samples": 5, "metric": "cosine"}
    baselines, _ = peers.make_cpu_baselines(X, **options)
    yield [make_peer_case("sparse cosine", config.make_fit(X, **options), baselines, 3)]


def make_nearest_border_cases(config: FeatureConfig) -> CaseGroups:
    X, options = config.generate_input()
    candidate = config.make_fit(X, border="nearest", **options)
    plain_fit = config.make_fit(X, "plain fit", **options)
    baseline = peers.make_baseline("scikit-learn", "sklearn", references.prepare_nearest_border_fit, X, **options)
    yield [
        make_peer_case("border=nearest", candidate, [baseline], 1),
        make_internal_case("border=nearest", candidate, [plain_fit], None, references=[baseline]),
    ]


def make_gaussian_cases(config: FeatureConfig) -> CaseGroups:
    for column_count in (64, 384):
        X = inputs.generate_gaussian(config.scale_row_count(30_000), column_count)
        options = choose_options(X, 0.5)
        baselines, reference = peers.make_cpu_baselines(X, **options)
        yield [make_peer_case("Gaussian", config.make_fit(X, **options), baselines, 2, references=[reference])]


def make_max_memory_cases(config: FeatureConfig) -> CaseGroups:
    X = inputs.generate_gaussian(config.scale_row_count(200_000), 128)
    candidate = config.make_fit(X, eps=1000.0, min_samples=MIN_SAMPLES, max_memory="1GB")
    yield [make_internal_case("huge eps, max_memory=1GB", candidate, [], None, expected_counts=(1, 0))]


def make_index_choice_cases(config: FeatureConfig) -> CaseGroups:
    shapes: dict[str, Callable[..., np.ndarray]] = {
        "blobs": inputs.generate_blobs,
        "Gaussian": lambda row_count, column_count, seed: inputs.generate_gaussian(row_count, column_count),
        "sheet": inputs.generate_thin_manifold,
    }
    for (shape, generate), row_count, column_count in product(shapes.items(), (5000, 50_000), (8, 32, 200)):
        X = generate(config.scale_row_count(row_count), column_count, seed=0)
        cases = []
        for core_fraction in (0.1, 0.9):
            options = choose_options(X, core_fraction)
            explicit_indexes = [config.make_fit(X, name, algorithm=name, **options) for name in ("tree", "brute")]
            name = f"{shape}, {core_fraction:.0%} cores"
            candidate = config.make_fit(X, **options)
            case = make_internal_case(
                name,
                candidate,
                explicit_indexes,
                1 / 1.3,
                references=make_references(X, **options),
                compares_baselines=True,
            )
            cases.append(replace(case, table="The choice of index"))
        yield cases


def make_degenerate_input_cases(config: FeatureConfig) -> CaseGroups:
    X, options = config.generate_input()
    ordinary_fit = [config.make_fit(X, "ordinary data", **options)]
    huge_eps_fit = config.make_fit(X, **options | {"eps": 1000.0})
    cases = [make_internal_case("huge eps", huge_eps_fit, ordinary_fit, 1, expected_counts=(1, 0))]
    for name, modified in [
        ("1,000 copies of each point", X[np.arange(len(X)) % max(len(X) // 1000, 1)]),
        ("rounded to a grid", np.round(X / (0.9 * options["eps"])) * (0.9 * options["eps"])),
        ("a far outlier", np.vstack([X[1:], np.full(3, 1e12)])),
    ]:
        reference = peers.make_baseline(
            "scikit-learn", "sklearn", references.prepare_deduplicated_fit, modified, **options
        )
        cases.append(
            make_internal_case(name, config.make_fit(modified, **options), ordinary_fit, 1, references=[reference])
        )
    yield cases


def make_metric_cases(config: FeatureConfig) -> CaseGroups:
    """The metrics that the standard rows and the survey leave out."""
    X = inputs.generate_blobs(config.scale_row_count(10_000), 8) + 20
    bits = inputs.generate_blobs(len(X), 64) > 8
    metric_parameters = {
        "seuclidean": {"V": X.var(axis=0).tolist()},
        "mahalanobis": {"VI": np.linalg.inv(np.cov(X.T)).tolist()},
    }
    for points, names in [
        (X, ["sqeuclidean", "seuclidean", "mahalanobis", "correlation", "braycurtis", "canberra", "nan_euclidean"]),
        (bits, ["hamming", "dice", "rogerstanimoto", "russellrao", "sokalsneath", "yule"]),
        (cdist(X, X), ["precomputed"]),
    ]:
        for name in names:
            scipy_metric = "euclidean" if name in ("nan_euclidean", "precomputed") else name
            sampled, parameters = X if name == "precomputed" else points, metric_parameters.get(name, {})
            eps = inputs.choose_eps(sampled, MIN_SAMPLES, CORE_FRACTION, scipy_metric, **parameters)
            options = {"eps": eps, "min_samples": MIN_SAMPLES, "metric": name, "metric_params": parameters or None}
            baselines = [peers.make_baseline("scikit-learn", "sklearn", peers.prepare_sklearn, points, **options)]
            reference = peers.make_baseline(
                "scikit-learn", "sklearn", peers.prepare_sklearn, points, algorithm="brute", **options
            )
            if name == "precomputed":  # its first rows are not a square matrix
                baselines = [reference := replace(baselines[0], warms_up_on_all_rows=True)]
            speedup = 2 if name in ("braycurtis", "canberra") else 1
            case = make_peer_case(name, config.make_fit(points, **options), baselines, speedup, references=[reference])
            yield [replace(case, table="More metrics")]
