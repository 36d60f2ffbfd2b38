"""DBSCAN at one or more values of eps, all from one index of the whole input."""

from typing import NamedTuple

from gpudbscan.algorithms.dbscan import ClusteringParameters, Clusters, run_dbscan
from gpudbscan.index.base import NeighborIndex
from gpudbscan.index.workload import Workload
from gpudbscan.planning.execution import Plan, run_with_index
from gpudbscan.planning.validated_input import ValidatedInput


class Fits(NamedTuple):
    eps_values: list[float]
    clusterings: list[Clusters]  # one for each eps, on the device that computed it
    plan: Plan


def fit_each_eps(data: ValidatedInput, eps_values: list[float], parameters: ClusteringParameters) -> Fits:
    workload = describe_fit_workload(data, parameters, data.to_reduced_distance(max(eps_values)), len(eps_values))
    clusterings, plan = run_with_index(data, workload, lambda index: sweep_index(index, data, eps_values, parameters))
    return Fits(eps_values=eps_values, clusterings=clusterings, plan=plan)


def describe_fit_workload(
    data: ValidatedInput, parameters: ClusteringParameters, reduced_eps: float | None, relative_cost: float
) -> Workload:
    is_weighted, is_nearest = parameters.core_threshold.weights is not None, parameters.border == "nearest"
    return Workload(
        name="weighted-" * is_weighted + "nearest-" * is_nearest + "fit",
        reduced_eps=reduced_eps,
        relative_cost=relative_cost,
        early_exit_count=min(parameters.min_samples, data.row_count + 1),
        selects_points=True,
        is_weighted=is_weighted,
        assigns_own_points=is_nearest,
    )


def sweep_index(
    index: NeighborIndex, data: ValidatedInput, eps_values: list[float], parameters: ClusteringParameters
) -> list[Clusters]:
    progress, clusterings = index.device.progress, []
    for position, eps in enumerate(eps_values, start=1):
        progress.prefix = f"eps {position} of {len(eps_values)}: " if len(eps_values) > 1 else ""
        predicate = data.make_predicate(eps)
        if predicate.reduced_eps > index.saturating_reduced_eps:
            predicate = predicate._replace(reduced_eps=index.saturating_reduced_eps)
        clusterings.append(run_dbscan(index, predicate, parameters))
    progress.prefix = ""
    return clusterings
