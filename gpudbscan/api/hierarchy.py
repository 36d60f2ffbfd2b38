"""`build_hierarchy`, and the object that yields DBSCAN at any eps and HDBSCAN with any options, with no new search."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np

from gpudbscan.algorithms.hierarchy.building import FIT_ADVICE, SpanningTree, build_spanning_tree
from gpudbscan.algorithms.hierarchy.extraction import (
    SELECTION_METHODS,
    SelectionOptions,
    cut_dbscan_clusters,
    select_hdbscan_clusters,
)
from gpudbscan.api.base_result import format_count
from gpudbscan.api.fit import is_dask
from gpudbscan.api.hdbscan_result import HdbscanResult, TrainingHierarchy
from gpudbscan.api.result import Result
from gpudbscan.api.training_data import TrainingData
from gpudbscan.index.spanning import NearestLists
from gpudbscan.inputs.arrays import get_output_converter, to_host
from gpudbscan.inputs.validation import check_choice, check_count, unwrap_scalar
from gpudbscan.metrics.registry import get_eps_unit, parse_eps
from gpudbscan.planning.execution import Plan
from gpudbscan.planning.validated_input import ValidatedInput, validate_options


def build_hierarchy(X: Any, min_samples: int = 5, **options: Any) -> "Hierarchy":
    """Build HDBSCAN's exact hierarchy of the rows of `X`. It is the same on every device and in any row order.

    Parameters
    ----------
    X : array, table or sparse matrix of shape (points, columns)
        Never changed. CuPy and PyTorch input gives results of its own kind. Precomputed distances must be symmetric.
    min_samples : int
        A point's core distance is that to its `min_samples`-th nearest point, itself included.
    **options
        As in `fit`: metric, p, metric_params, boxsize, groups, device, algorithm, n_jobs, max_memory and progress.

    Returns
    -------
    Hierarchy

    Raises
    ------
    MemoryError
        If the hierarchy exceeds `max_memory`. It takes about `12 * min_samples + 80` bytes per row, and an index.

    Examples
    --------
    >>> hierarchy = build_hierarchy([[0], [1], [2], [20], [24], [28], [90]], min_samples=2)
    >>> hierarchy.extract_hdbscan(min_cluster_size=3).labels
    array([ 0,  0,  0,  1,  1,  1, -1])
    >>> hierarchy.extract_dbscan(eps=1).labels
    array([ 0,  0,  0, -1, -1, -1, -1])
    """
    check_not_dask(X)
    if options.get("times") is not None or options.get("time_eps") is not None:
        raise ValueError("build_hierarchy does not support times and time_eps; use fit or sweep")
    return create_hierarchy(validate_options(X, **options), min_samples)


def check_not_dask(X: Any) -> None:
    if is_dask(X):
        raise TypeError(f"a hierarchy needs all of X in memory, and X is Dask's; pass X.compute(), or: {FIT_ADVICE}")


def create_hierarchy(data: ValidatedInput, min_samples: int, alpha: float = 1.0) -> "Hierarchy":
    if (min_samples := check_count("min_samples", min_samples)) > data.row_count:
        raise ValueError(
            f"min_samples counts the point itself, so it must be at most the {data.row_count} rows of X; "
            f"got {min_samples}"
        )
    training_data = TrainingData.from_input(data)
    tree, plan = build_spanning_tree(data, min_samples, alpha)
    training = TrainingHierarchy(
        data=training_data,
        dendrogram=tree.dendrogram,
        runner=tree.runner,
        reduced_core_distances=to_host(tree.reduced_core_distances),
        min_samples=min_samples,
        alpha=alpha,
    )
    return Hierarchy(plan=plan, tree=tree, training=training, output_template=data.convert_output(np.empty(0)))


def check_selection_options(
    min_cluster_size: Any, method: Any, epsilon: Any, allow_single_cluster: Any, max_cluster_size: Any
) -> SelectionOptions:
    if check_count("min_cluster_size", min_cluster_size) < 2:
        raise ValueError(f"min_cluster_size must be at least 2; got {min_cluster_size}")
    epsilon = unwrap_scalar(epsilon)
    if isinstance(epsilon, bool) or not isinstance(epsilon, Real) or not 0 <= float(epsilon) < math.inf:
        raise ValueError(f"the cluster selection epsilon must be a finite number of at least 0; got {epsilon!r}")
    if not isinstance(allow_single_cluster, bool | np.bool_):
        raise TypeError(f"allow_single_cluster must be True or False; got {allow_single_cluster!r}")
    return SelectionOptions(
        min_cluster_size=int(min_cluster_size),
        method=check_choice("the cluster selection method", method, SELECTION_METHODS),
        epsilon=float(epsilon),
        allow_single_cluster=bool(allow_single_cluster),
        max_cluster_size=None if max_cluster_size is None else check_count("max_cluster_size", max_cluster_size),
    )


@dataclass(eq=False, repr=False, kw_only=True)
class Hierarchy:
    """A minimum spanning tree of mutual reachability. Its arrays are NumPy's, or the input's type for CuPy and PyTorch.

    Attributes
    ----------
    core_distances : float64 array of shape (points,)
        Equal to `k_distances(X, min_samples)`.
    edges : int64 array of shape (points - 1, 2)
        Pairs of rows, by rising weight. Which of several tied edges are in the tree may vary between runs.
    edge_weights : float64 array of shape (points - 1,)
        The largest of an edge's distance and its two core distances; infinity between rows that no path joins.
    min_samples : int
    plan : Plan
        The device, the index and the time of each stage.
    """

    plan: Plan
    tree: SpanningTree
    training: TrainingHierarchy
    output_template: Any  # an empty array of the input's type, on its device

    def _convert(self, array: np.ndarray) -> Any:
        return get_output_converter(self.output_template)(array)

    def _get_plan(self, start_time: float) -> Plan:
        return replace(self.plan, seconds=self.plan.seconds | {"extract": perf_counter() - start_time})

    @property
    def min_samples(self) -> int:
        return self.training.min_samples

    @cached_property
    def core_distances(self) -> Any:
        return self._convert(self.training.compute_core_distances())

    @cached_property
    def edges(self) -> Any:
        return self._convert(self.tree.edges.astype(np.int64))

    @cached_property
    def edge_weights(self) -> Any:
        return self._convert(self.tree.dendrogram.weights[:-1].copy())

    @cached_property
    def _host_lists(self) -> NearestLists:
        lists = self.tree.lists
        return NearestLists(rows=to_host(lists.rows), reduced=to_host(lists.reduced))

    def to_linkage(self) -> np.ndarray:
        """Return the hierarchy in the format of `scipy.cluster.hierarchy.linkage`, as a NumPy array.

        Returns
        -------
        float64 array of shape (points - 1, 4)
            For each edge, the two clusters that it merges, its weight, and the merged cluster's size.
        """
        dendrogram = self.tree.dendrogram
        return np.column_stack([np.sort(self.tree.children, axis=1), dendrogram.weights[:-1], dendrogram.sizes[:-1]])

    def extract_dbscan(self, eps: float | str) -> Result:
        """Return what `fit(X, eps, min_samples)` does, element for element.

        Parameters
        ----------
        eps : float, or a length such as "500 m" for metric="geographic"

        Returns
        -------
        Result
        """
        start_time, training = perf_counter(), self.training
        eps = parse_eps(eps, training.data.spec, training.metric)
        reduced_eps = float(training.metric.to_reduced_distance(eps))
        labels, core_mask, cluster_count = cut_dbscan_clusters(
            training.runner, training.dendrogram, self._host_lists, eps, reduced_eps
        )
        return Result(
            labels=self._convert(labels),
            core_mask=self._convert(core_mask),
            n_clusters=cluster_count,
            eps=eps,
            min_samples=self.min_samples,
            border="first",
            plan=self._get_plan(start_time),
            training_data=training.data,
        )

    def extract_hdbscan(
        self,
        min_cluster_size: int = 5,
        method: str = "eom",
        epsilon: float | str = 0.0,
        allow_single_cluster: bool = False,
        max_cluster_size: int | None = None,
    ) -> HdbscanResult:
        """Select HDBSCAN's clusters. The options mean what scikit-learn's do.

        Parameters
        ----------
        min_cluster_size : int, at least 2
            A component of fewer rows is not a cluster.
        method : "eom" or "leaf"
            Select the most stable clusters (excess of mass), or those that split no further.
        epsilon : float, or a length such as "500 m" for metric="geographic"
            Clusters that separate only below this distance stay merged.
        allow_single_cluster : bool
            Whether the root may be selected.
        max_cluster_size : int, optional
            "eom" selects among the descendants of a larger cluster. `epsilon` can override it.

        Returns
        -------
        HdbscanResult
        """
        start_time, training = perf_counter(), self.training
        if isinstance(epsilon, str) and get_eps_unit(training.data.spec):
            epsilon = parse_eps(epsilon, training.data.spec, training.metric)
        options = check_selection_options(min_cluster_size, method, epsilon, allow_single_cluster, max_cluster_size)
        clusters = select_hdbscan_clusters(training.runner, training.dendrogram, options)
        return HdbscanResult(
            labels=self._convert(clusters.labels),
            probabilities=self._convert(clusters.probabilities),
            outlier_scores=self._convert(clusters.outlier_scores),
            n_clusters=len(clusters.max_weights),
            min_cluster_size=options.min_cluster_size,
            plan=self._get_plan(start_time),
            max_weights=clusters.max_weights,
            condensed_tree=clusters.condensed_tree,
            training_data=training.data,
            training=training,
        )

    def __repr__(self) -> str:
        points, metric = format_count(self.tree.dendrogram.row_count, "point"), self.training.traits.name
        return f"Hierarchy of {points} (min_samples={self.min_samples}, {metric})"
