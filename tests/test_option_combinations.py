"""Seeded random combinations of options, against distances that are computed pair by pair.

Each `check_` function takes a case. For a longer run, widen the ranges of seeds at the end of the file.
"""

import pickle

import numpy as np
import pytest

import gpudbscan
from gpudbscan.errors import MemoryLimitError
from tests import reference
from tests.algorithms.hierarchy import reference as hierarchy_reference
from tests.algorithms.hierarchy.test_hierarchy import renumber
from tests.conftest import select_backend
from tests.option_cases import (
    ABSOLUTE_TOLERANCES,
    convert_to_unit_vectors,
    make_case,
    measure_distances,
)
from tests.partitioned.fitting import fit_on_dask, fit_partitioned


def attach_borders(case, eps, rows, labels, core_mask, border):
    """Return the labels of `rows` by the border rule. Skip the case if rounding decides one."""
    adjacency, distances = case.distances[rows] <= eps, case.reduced_distances[rows]
    if border != "nearest":
        return reference.compute_border_labels(adjacency, labels, core_mask)
    if tolerance := ABSOLUTE_TOLERANCES.get(case.metric):
        least = np.where(adjacency & core_mask, distances, np.inf).min(axis=1, keepdims=True)
        is_nearest = adjacency & core_mask & np.isclose(distances, least, rtol=1e-7, atol=tolerance)
        if any(len(set(labels[row])) > 1 for row in is_nearest):
            pytest.skip("the reference is too inexact to tell which of two clusters is nearer")
    return reference.compute_border_labels(adjacency, labels, core_mask, distances)


def run_reference(case, eps):
    """Return the labels and the core mask, under all the options of the case."""
    options, row_count = case.cluster_options, case.row_count
    labels, core_mask = reference.run_dbscan(case.distances[:row_count] <= eps, case.min_samples, case.sample_weight)
    other_rows = np.flatnonzero(~core_mask)
    labels[other_rows] = attach_borders(case, eps, other_rows, labels, core_mask, options["border"])
    if options["border"] == "noise":
        labels[other_rows] = -1
    sizes = np.bincount(labels[labels >= 0])
    is_kept = (sizes >= options["min_cluster_size"]) & (sizes <= (options["max_cluster_size"] or row_count))
    labels = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, -1), -1)[labels]
    return labels, core_mask & (labels >= 0)


def assert_predictions_match(case, model, eps, labels, core_mask, border):
    rows = slice(case.row_count, None)
    expected = attach_borders(case, eps, rows, labels, core_mask, border)
    np.testing.assert_array_equal(model.predict(case.points[rows], **case.select_columns(rows)), expected)


def unwrap_column(values, lower, upper, period):
    """Assert that `lower` to `upper` is a shortest interval that holds the values, and return them within it."""
    positions = np.sort(values)
    widest_gap = np.diff(positions, append=positions[0] + period).max()
    unwrapped = np.where(values < lower - 1e-9, values + period, values)
    np.testing.assert_allclose([unwrapped.min(), unwrapped.max() - lower], [lower, period - widest_gap], atol=1e-9)
    np.testing.assert_allclose(unwrapped.max(), upper + period * (upper < lower), atol=1e-9)
    return unwrapped


def assert_cluster_geometry_matches(case, summary, cluster, rows):
    members, metric = case.wrapped_points[rows], case.metric
    members = convert_to_unit_vectors(members, metric) if metric == "cosine" else members
    lower, upper, centroid = summary.lower_bounds[cluster], summary.upper_bounds[cluster], summary.centroids[cluster]
    periods = [0, 360] if metric == "geographic" else case.metric_options.get("boxsize", np.zeros(len(lower)))
    for column, period in enumerate(periods):
        if period:
            members[:, column] = unwrap_column(members[:, column], lower[column], upper[column], period)
        else:
            bounds = members[:, column].min(), members[:, column].max()
            np.testing.assert_allclose([lower[column], upper[column]], bounds, rtol=1e-14)

    if metric == "geographic":
        members, centroid = (convert_to_unit_vectors(X, metric) for X in (members, centroid[None]))
    mean, tolerance = members.mean(axis=0), 1e-13 * np.abs(members).max()
    if metric not in ("cosine", "geographic"):
        np.testing.assert_allclose(centroid + periods * (centroid < lower), mean, rtol=0, atol=tolerance)
    else:
        np.testing.assert_allclose(centroid.ravel() * np.linalg.norm(mean), mean, rtol=0, atol=tolerance)

    if metric in ("manhattan", "seuclidean", "euclidean"):
        distances = measure_distances(members, mean[None], **case.metric_options | {"boxsize": None})[:, 0]
    else:
        distances = measure_distances(members, mean[None], "euclidean")[:, 0]
    distances = distances if metric == "manhattan" else np.sqrt(distances)
    index = rows.tolist().index(summary.representatives[cluster])
    assert distances[index] <= distances.min() * (1 + 1e-8) + 100 * tolerance
    assert not (case.X[rows[:index]] == case.X[rows[index]]).all(axis=1).any()  # the lowest of equal rows


def assert_summary_matches(case, summary, labels, core_mask):
    assert len(summary) == len(summary.to_pandas()) == labels.max() + 1
    for cluster in range(min(len(summary), 12)):
        rows = np.flatnonzero(labels == cluster)
        assert (summary.sizes[cluster], summary.core_counts[cluster]) == (len(rows), core_mask[rows].sum())
        if case.groups is not None:
            assert {summary.groups[cluster]} == set(case.groups[rows])
        if case.times is not None:
            times = case.times[rows]
            assert (summary.start_times[cluster], summary.end_times[cluster]) == (times.min(), times.max())
        assert_cluster_geometry_matches(case, summary, cluster, rows)


def assert_result_matches(case, result, eps):
    expected = run_reference(case, eps)
    reference.assert_same_clustering(result, expected)
    assert_summary_matches(case, result.summarize(case.X), *expected)
    assert_predictions_match(case, result, eps, *expected, case.cluster_options["border"])


def check_fit(case):
    assert_result_matches(case, gpudbscan.fit(case.X, case.eps, case.min_samples, **case.fit_options), case.eps)


def check_partitioned_fit(case):
    partition_rows = max(2, case.row_count // 4)
    result = fit_partitioned(case.X, partition_rows, eps=case.eps, min_samples=case.min_samples, **case.fit_options)
    assert_result_matches(case, result, case.eps)


def check_fit_at_least_memory(case):
    arguments = case.X, case.eps, case.min_samples
    with pytest.raises(MemoryLimitError) as raised:
        gpudbscan.fit(*arguments, max_memory=1, **case.fit_options)
    result = gpudbscan.fit(*arguments, max_memory=raised.value.required_bytes, **case.fit_options)
    expected = run_reference(case, case.eps)
    reference.assert_same_clustering(result, expected)
    assert_summary_matches(case, result.summarize(case.X), *expected)  # `predict` has its own least limit


def check_dask_fit(case):
    import dask.array as dask_array

    X, options = dask_array.from_array(case.X, chunks=(case.row_count // 3 + 1, -1)), case.fit_options
    for name in ("groups", "times", "sample_weight")[case.seed % 4 :]:
        if options.get(name) is not None:
            options[name] = dask_array.from_array(options[name], chunks=case.row_count // 2 + 1)
    result = fit_on_dask(X, max(2, case.row_count // 3), eps=case.eps, min_samples=case.min_samples, **options)
    expected = run_reference(case, case.eps)
    reference.assert_same_clustering(result, expected)
    assert_summary_matches(case, result.summarize(X), *expected)


def check_sweep(case):
    eps_values = [case.choose_eps(rank) for rank in (3, 40, 0)]
    results = gpudbscan.sweep(case.X, eps_values, case.min_samples, **case.fit_options)
    for eps, result in zip(eps_values, results, strict=True):
        reference.assert_same_clustering(result, run_reference(case, eps))
    assert_result_matches(case, pickle.loads(pickle.dumps(results[-1])), eps_values[-1])


def check_pickled_estimator(case):
    options = case.fit_options
    columns = {name: options.pop(name, None) for name in ("sample_weight", "groups", "times")}
    if case.sample_weight is not None and not case.sample_weight.any():
        return  # scikit-learn's estimators refuse that
    model = gpudbscan.DBSCAN(case.eps, min_samples=case.min_samples, **options).fit(case.X, **columns)
    model, (labels, core_mask) = pickle.loads(pickle.dumps(model)), run_reference(case, case.eps)
    np.testing.assert_array_equal(model.labels_, labels)
    np.testing.assert_array_equal(model.components_, case.X[core_mask])
    assert_predictions_match(case, model, case.eps, labels, core_mask, case.cluster_options["border"])


def check_neighborhoods(case):
    distances, options = case.distances[: case.row_count], case.neighbor_options
    adjacency, k = distances <= case.eps, min(case.min_samples, case.row_count)
    np.testing.assert_array_equal(gpudbscan.neighbor_counts(case.X, case.eps, **options), adjacency.sum(axis=1))
    graph = gpudbscan.radius_graph(case.X, case.eps, "distance", **options)
    np.testing.assert_array_equal(np.diff(graph.indptr), adjacency.sum(axis=1))
    np.testing.assert_array_equal(graph.indices, np.nonzero(adjacency)[1])
    case.assert_distances_equal(graph.data, distances[adjacency])
    case.assert_distances_equal(gpudbscan.k_distances(case.X, k, **options), np.sort(distances, axis=1)[:, k - 1])


def check_hierarchy(case):
    if case.times is not None:
        with pytest.raises(ValueError, match="does not support times"):
            gpudbscan.build_hierarchy(case.X, 1, **case.neighbor_options)
        return
    rng, row_count = np.random.default_rng(case.seed), case.row_count
    distances, min_samples = case.distances[:row_count], min(case.min_samples, row_count)
    hierarchy = gpudbscan.build_hierarchy(case.X, min_samples, **case.neighbor_options)
    weights, core_distances = hierarchy_reference.compute_reachability(distances, min_samples)
    minimax = hierarchy_reference.compute_minimax(weights)
    case.assert_distances_equal(hierarchy.core_distances, core_distances)
    case.assert_distances_equal(hierarchy.edge_weights, weights[*hierarchy.edges.T])
    case.assert_distances_equal(hierarchy.edge_weights, minimax[*hierarchy.edges.T])

    result, expected = hierarchy.extract_dbscan(case.eps), reference.run_dbscan(distances <= case.eps, min_samples)
    reference.assert_same_clustering(result, expected)
    assert_summary_matches(case, result.summarize(case.X), *expected)
    assert_predictions_match(case, result, case.eps, *expected, "first")
    for eps in rng.permutation([weight for weight in hierarchy.edge_weights if 0 < weight < np.inf])[:2]:
        fitted = gpudbscan.fit(case.X, eps, min_samples, **case.neighbor_options)
        reference.assert_same_clustering(hierarchy.extract_dbscan(eps), (fitted.labels, fitted.core_mask))

    selection = {
        "min_cluster_size": int(rng.choice([2, 3, 8])),
        "method": str(rng.choice(["eom", "leaf"])),
        "epsilon": float(rng.choice([0, 0, case.eps])),
        "allow_single_cluster": bool(rng.integers(2)),
        "max_cluster_size": case.cluster_options["max_cluster_size"],
    }
    result, query_rows = hierarchy.extract_hdbscan(**selection), slice(row_count, None)
    predictions = result.predict(case.points[query_rows], **case.select_columns(query_rows))
    if case.metric not in ABSOLUTE_TOLERANCES and row_count > 1:
        expected = hierarchy_reference.run_hdbscan(minimax, **selection)
        np.testing.assert_array_equal(result.labels, expected.labels)
        np.testing.assert_allclose(result.probabilities, expected.probabilities, atol=1e-12)
        np.testing.assert_allclose(result.outlier_scores, expected.outlier_scores, atol=1e-12)
        arguments = case.distances[query_rows], core_distances, min_samples, expected
        np.testing.assert_array_equal(predictions, hierarchy_reference.predict_labels(*arguments))
    assert_summary_matches(case, result.summarize(case.X), result.labels, result.labels >= 0)
    if row_count > 1:
        assert_shuffled_estimator_matches(case, rng.permutation(row_count), selection, result, predictions)


def assert_shuffled_estimator_matches(case, order, selection, result, predictions):
    options = case.metric_options | case.backend | selection | {"min_samples": min(case.min_samples, case.row_count)}
    options["cluster_selection_method"] = options.pop("method")
    options["cluster_selection_epsilon"] = options.pop("epsilon")
    model = gpudbscan.HDBSCAN(**options).fit(case.X[order], **case.select_columns(order))
    model = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(model.labels_, renumber(result.labels[order]))
    np.testing.assert_array_equal(model.probabilities_, result.probabilities[order])
    np.testing.assert_array_equal(model.outlier_scores_, result.outlier_scores[order])
    rows = slice(case.row_count, None)
    shuffled_predictions = model.predict(case.points[rows], **case.select_columns(rows))
    np.testing.assert_array_equal(shuffled_predictions >= 0, predictions >= 0)


IN_MEMORY_CHECKS = check_fit, check_sweep, check_pickled_estimator, check_neighborhoods, check_hierarchy
PARTITIONED_CHECKS = check_partitioned_fit, check_fit_at_least_memory


@pytest.mark.parametrize("seed", range(60))
def test_random_options_in_numpy(request, seed):
    case = make_case(seed, select_backend(request, "numpy"))
    for check in IN_MEMORY_CHECKS + PARTITIONED_CHECKS:
        check(case)


@pytest.mark.parametrize("seed", range(100, 115))
def test_random_options_on_dask(request, seed):
    with pytest.importorskip("dask").config.set(scheduler="synchronous"):
        check_dask_fit(make_case(seed, select_backend(request, "numpy")))


@pytest.mark.parametrize(("backend_name", "width"), [("cpu-tree", 3), ("cpu-dense", 20)])
@pytest.mark.parametrize("seed", range(200, 210))
def test_random_options_in_kernels(request, seed, backend_name, width):
    variant = {"metric": ["euclidean"], "dtype": ["float64"], "has_boxsize": [False], "time_kind": [None]}
    case = make_case(seed, select_backend(request, backend_name), width=[width], has_weights=[False], **variant)
    for check in IN_MEMORY_CHECKS + PARTITIONED_CHECKS:
        check(case)
