"""Suggest eps: cluster a sample at many values, take the most stable, and rescale it by the k-distances of all rows.

The whole input is indexed once, for the suggestion and for the fit that follows it. Only statistics of bounded size
reach the host: the sample's labels, hierarchy and k-distances, and the k-distances of the probe rows.
"""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gpudbscan.algorithms.cluster_sizes import filter_clusters_by_size
from gpudbscan.algorithms.dbscan import ClusteringParameters, Clusters
from gpudbscan.algorithms.fitting import Fits, describe_fit_workload, sweep_index
from gpudbscan.algorithms.hierarchy import building
from gpudbscan.algorithms.hierarchy.extraction import cut_dbscan_clusters
from gpudbscan.algorithms.neighborhoods import K_DISTANCES_RELATIVE_COST, convert_to_distances, find_k_distances
from gpudbscan.algorithms.stability import find_most_stable_eps
from gpudbscan.errors import MemoryLimitError
from gpudbscan.index.base import NeighborIndex
from gpudbscan.index.spanning import NearestLists
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import (
    Array,
    get_array_module,
    get_output_converter,
    sample_row_indices,
    take_rows,
    to_host,
    use_device_of,
)
from gpudbscan.inputs.groups import count_group_sizes
from gpudbscan.inputs.times import Times
from gpudbscan.inputs.validation import CoreThreshold
from gpudbscan.planning.costs import LOW_DIMENSION_MAX_COLUMNS
from gpudbscan.planning.execution import build_checked_index, run_with_index
from gpudbscan.planning.validated_input import ValidatedInput

CANDIDATE_COUNT = 40  # values of eps
LOW_DIMENSION_SAMPLE_ROWS, HIGH_DIMENSION_SAMPLE_ROWS = 20_000, 4_000
PROBE_ROWS = 8_000  # rows whose k-distances among all the points rescale a sample's eps
MAX_SAMPLE_K = 32  # a larger k thins the sample and the probe rows instead, so that their cost does not grow with it
MIN_SAMPLE_ROWS, MIN_PROBE_ROWS = 2_000, 500
MAX_DUPLICATE_COUNT = 128  # ranking more neighbors than this, to get beyond duplicates, is slow
WINDOWS_PER_PERIOD = 16  # a sample takes whole periods, whose ends then cut off few neighbors
MIN_GAP_RATIO = 1.5  # of the k-distances two percentiles apart
INVERSE_SIGNIFICANCE_LEVEL = 1000  # by chance, one closest pair in this many is that much closer than is typical


class SuggestionPlan(NamedTuple):
    k: int  # `min_samples` as a number of rows, and at least 2
    sample_k: int  # what stands for `k` in the sample
    sample_rows: Array | None  # None for all rows
    workload: Workload


class KDistances(NamedTuple):
    k_factor: int  # how many times `SuggestionPlan.sample_k` they rank
    values: np.ndarray  # only the positive and finite ones


def compute_suggested_eps(data: ValidatedInput, parameters: ClusteringParameters) -> float:
    plan = plan_suggestion(data, parameters)
    return run_with_index(data, plan.workload, lambda index: suggest_from_index(index, data, parameters, plan))[0]


def fit_with_suggested_eps(data: ValidatedInput, parameters: ClusteringParameters) -> Fits:
    suggestion_plan = plan_suggestion(data, parameters)

    def suggest_and_fit(index: NeighborIndex) -> tuple[list[float], list[Clusters]]:
        eps_values = [data.parse_eps(suggest_from_index(index, data, parameters, suggestion_plan))]
        return eps_values, sweep_index(index, data, eps_values, parameters)

    (eps_values, clusterings), plan = run_with_index(data, suggestion_plan.workload, suggest_and_fit)
    return Fits(eps_values=eps_values, clusterings=clusterings, plan=plan)


def plan_suggestion(data: ValidatedInput, parameters: ClusteringParameters) -> SuggestionPlan:
    k, threshold = parameters.min_samples, parameters.core_threshold
    if threshold.weights is not None:  # as many rows as have that weight on average
        with use_device_of(threshold.weights):
            total_weight = max(int(threshold.weights.sum()), threshold.min_weight)
        k = -(-threshold.min_weight * data.row_count // total_weight)
    group_sizes = None if data.group is None else count_group_sizes(data.group)
    max_k, subject = (data.row_count, "X") if group_sizes is None else (group_sizes.max(), "the largest group")
    if k > max_k:
        raise ValueError(f"no eps makes a core, because min_samples={k} is more than the {max_k} rows of {subject}")
    sample_rows = choose_sample_rows(data, k, group_sizes)
    sample_fraction = 1.0 if sample_rows is None else len(sample_rows) / data.row_count
    relative_cost = 1 + K_DISTANCES_RELATIVE_COST + building.RELATIVE_COST * sample_fraction
    workload = describe_fit_workload(data, parameters, None, relative_cost)
    workload = workload._replace(
        name=f"auto-eps-{workload.name}", k=min(max(k, 2), data.row_count), reaches_zero_rows=True
    )
    k = max(k, 2)
    sample_k = min(k, max(MAX_SAMPLE_K, round(k * sample_fraction)))
    return SuggestionPlan(k=k, sample_k=sample_k, sample_rows=sample_rows, workload=workload)


def choose_sample_rows(data: ValidatedInput, k: int, group_sizes: np.ndarray | None) -> Array | None:
    """Return enough rows to show the structure.

    Whole groups and periods of time are drawn first, since thinning would erase small ones.
    """
    is_low_dimensional = data.X.shape[1] <= LOW_DIMENSION_MAX_COLUMNS
    sample_size = LOW_DIMENSION_SAMPLE_ROWS if is_low_dimensional else HIGH_DIMENSION_SAMPLE_ROWS
    sample_size = min(sample_size, max(data.row_count * MAX_SAMPLE_K // k, MIN_SAMPLE_ROWS))
    if data.row_count <= sample_size or data.metric.family == "precomputed":
        return None
    group = data.group
    if data.times is not None:
        group = split_groups_by_period(data.times, group)
        group_sizes = count_group_sizes(group)
    if group_sizes is None:
        return sample_row_indices(data.row_count, sample_size)
    shuffled_groups = np.random.default_rng(0).permutation(len(group_sizes))
    drawn_count = np.searchsorted(np.cumsum(group_sizes[shuffled_groups]), sample_size) + 1
    is_drawn = np.zeros(len(group_sizes), bool)
    is_drawn[shuffled_groups[:drawn_count]] = True
    xp = get_array_module(group)
    with use_device_of(group):
        rows = xp.flatnonzero(xp.asarray(is_drawn).take(group))
    return take_rows(rows, sample_row_indices(len(rows), sample_size))


def split_groups_by_period(times: Times, group: Array | None) -> Array:
    """Return a code for each row, which the rows of one group and one period of time share."""
    with use_device_of(times.values):
        keys = times.compute_window_numbers() // WINDOWS_PER_PERIOD
        if group is not None:
            keys |= get_output_converter(keys)(group).astype(np.int64) << 32
        return get_array_module(keys).unique(keys, return_inverse=True)[1].astype(np.int32)


def suggest_from_index(
    index: NeighborIndex, data: ValidatedInput, parameters: ClusteringParameters, plan: SuggestionPlan
) -> float:
    sample, sample_index, threshold = data, index, parameters.core_threshold
    if plan.sample_rows is not None:
        sample = data.take_rows(plan.sample_rows)
        sample_index = build_checked_index(sample, plan.workload._replace(k=plan.sample_k), index.device)
        threshold = threshold._replace(
            min_weight=-(-threshold.min_weight * plan.sample_k // plan.k),
            weights=None if threshold.weights is None else take_rows(threshold.weights, plan.sample_rows),
        )
    hierarchy = build_sample_hierarchy(sample_index, sample, threshold)
    k_factor, sample_distances = find_distinct_k_distances(sample_index, sample, plan, hierarchy)
    k = min(k_factor * plan.k, data.row_count)
    if not len(sample_distances):
        if data.times is not None and find_k_distances(index, min(plan.k, data.row_count)).min() == np.inf:
            raise ValueError(
                f"no eps makes a cluster, because no row has {plan.k} rows, itself included, within "
                f"time_eps={data.times.rule.time_eps!r}; raise time_eps, or lower min_samples"
            )
        return 1.0  # no two points that could be neighbors differ

    lowest, highest = np.quantile(sample_distances, 0.05), 2 * np.quantile(sample_distances, 0.995)
    candidates = np.geomspace(lowest, highest, CANDIDATE_COUNT)
    sample_parameters = ClusteringParameters(
        min_samples=parameters.min_samples,
        core_threshold=threshold,
        min_cluster_size=max(2 * k_factor * plan.sample_k, math.isqrt(sample.row_count)),  # smaller ones are chance
    )
    levels = label_levels(sample_index, sample, candidates.tolist(), sample_parameters, hierarchy)
    index.device.progress.begin("select eps")
    eps = find_most_stable_eps(levels, candidates)
    del sample_index, hierarchy, levels

    distances = sample_distances
    if plan.sample_rows is not None:
        probe_count = min(PROBE_ROWS, max(PROBE_ROWS * MAX_SAMPLE_K // k, MIN_PROBE_ROWS))
        distances = select_positive(find_k_distances(index, k, stride=data.row_count // probe_count | 1))
    if eps is None or not len(distances):
        return estimate_eps_from_k_distances(distances if len(distances) else sample_distances, k)
    # Compare quantiles well below the fraction of cores: at that fraction, one side may fall among the clusters and the
    # other among the noise.
    core_fraction = np.count_nonzero(sample_distances <= eps) / len(sample_distances)
    quantiles = core_fraction * np.linspace(0.7, 0.95, 5)
    return float(eps * np.median(np.quantile(distances, quantiles) / np.quantile(sample_distances, quantiles)))


def build_sample_hierarchy(
    index: NeighborIndex, sample: ValidatedInput, threshold: CoreThreshold
) -> building.SpanningTree | None:
    """Return None where one fit for each eps has to give the labels, or is as fast, as it is on the tree."""
    if index.name == "tree" or threshold.weights is not None or sample.traits.is_precomputed:
        return None
    with suppress(MemoryLimitError):
        return building.build_from_index(index, threshold.min_weight)
    return None


def label_levels(
    index: NeighborIndex,
    sample: ValidatedInput,
    eps_values: list[float],
    parameters: ClusteringParameters,
    hierarchy: building.SpanningTree | None,
) -> list[np.ndarray]:
    """Return the labels at each eps, on the host. They are the same with and without `hierarchy`."""
    if hierarchy is None:
        return [to_host(clusters.labels) for clusters in sweep_index(index, sample, eps_values, parameters)]
    lists = NearestLists(rows=to_host(hierarchy.lists.rows), reduced=to_host(hierarchy.lists.reduced))
    levels = []
    for eps in eps_values:
        labeling = cut_dbscan_clusters(
            hierarchy.runner, hierarchy.dendrogram, lists, eps, sample.to_reduced_distance(eps)
        )
        levels.append(filter_clusters_by_size(labeling, parameters.min_cluster_size, None).labels)
    return levels


def select_positive(distances: Array) -> np.ndarray:
    host_distances = np.asarray(to_host(distances))
    return host_distances[(host_distances > 0) & (host_distances < np.inf)]


def find_distinct_k_distances(
    index: NeighborIndex, data: ValidatedInput, plan: SuggestionPlan, hierarchy: building.SpanningTree | None
) -> KDistances:
    """Return k-distances that give a scale. Where every point has k duplicates, k grows beyond their count."""
    k, k_factor = plan.sample_k, 1
    if hierarchy is not None and hierarchy.lists.rows.shape[1] == k:
        distances = convert_to_distances(index, hierarchy.reduced_core_distances.copy())
    else:
        distances = find_k_distances(index, min(k, data.row_count))
    while not len(values := select_positive(distances)) and k_factor * k < data.row_count:
        if k_factor * k >= MAX_DUPLICATE_COUNT:  # take a fraction of the distance to a small sample's farthest point
            small_sample = data.take_rows(sample_row_indices(data.row_count, MAX_DUPLICATE_COUNT))
            small_index = build_checked_index(small_sample, plan.workload, index.device)
            values = select_positive(find_k_distances(small_index, MAX_DUPLICATE_COUNT)) / 8
            break
        k_factor *= 4
        distances = find_k_distances(index, min(k_factor * k, data.row_count))
    return KDistances(k_factor=k_factor, values=values)


def estimate_eps_from_k_distances(distances: np.ndarray, k: int) -> float:
    """For data without large clusters: inside a clear gap in the k-distances, or else above nearly all of them."""
    fractions = np.linspace(0, 1, 101)[1:-1]
    percentiles = np.quantile(distances, fractions, method="nearest")
    low_fractions, high_fractions = fractions[:-2], fractions[2:]
    # On a line, the k-distances of random points grow as this power of their quantile. The lowest few vary more.
    exponent = 1 / max(1, k - 1)
    tail_weights = k / np.maximum(k, low_fractions * len(distances))
    tail_ratios = INVERSE_SIGNIFICANCE_LEVEL ** (tail_weights * exponent)
    chance_ratios = (high_fractions / low_fractions) ** exponent * tail_ratios
    gap_ratios = percentiles[2:] / percentiles[:-2] / chance_ratios
    widest = int(gap_ratios.argmax())
    if gap_ratios[widest] > MIN_GAP_RATIO:
        return float(percentiles[widest] * np.sqrt(percentiles[widest + 2] / percentiles[widest]))
    return float(1.25 * percentiles[94])
