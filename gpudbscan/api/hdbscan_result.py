"""What `Hierarchy.extract_hdbscan` returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudbscan.algorithms.hierarchy.extraction import CondensedTree
from gpudbscan.algorithms.hierarchy.host_passes import HostRunner
from gpudbscan.algorithms.hierarchy.prediction import HierarchyPredictor, make_predictor, select_training_rows
from gpudbscan.api.base_result import BaseResult, format_count, format_sizes_and_plan
from gpudbscan.api.training_data import TrainingData
from gpudbscan.inputs.arrays import take_rows, to_array, to_host, use_device_of
from gpudbscan.inputs.tables import align_query_columns
from gpudbscan.kernels.hierarchy.dendrogram import Dendrogram
from gpudbscan.metrics.metric import Metric
from gpudbscan.metrics.registry import resolve_metric
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.planning.execution import Plan
from gpudbscan.planning.geometry_input import convert_queries

if TYPE_CHECKING:
    from gpudbscan.api.summary import Summary


@dataclass(eq=False, kw_only=True)
class TrainingHierarchy:
    """The part of a hierarchy that its results keep: all but the nearest lists and the edges."""

    data: TrainingData
    dendrogram: Dendrogram
    runner: HostRunner
    reduced_core_distances: np.ndarray
    min_samples: int
    alpha: float

    @property
    def traits(self) -> MetricTraits:
        return self.data.traits

    @property
    def metric(self) -> Metric:
        """Only for converting distances, which no row affects. A `Metric` cannot be pickled, so none is kept."""
        with use_device_of(self.data.X):
            return resolve_metric(self.data.spec, self.data.X[:1])

    def compute_core_distances(self) -> np.ndarray:
        distances = self.reduced_core_distances.copy()
        self.metric.convert_to_distances(distances)
        return distances

    def copy_training_rows(self) -> tuple[np.ndarray, Any]:
        """Return the rows that `predict` needs, and a copy of them. Precomputed distances keep only their shape."""
        if self.traits.is_precomputed:
            from scipy.sparse import csr_array

            return np.arange(self.dendrogram.row_count), csr_array(self.data.X.shape)
        rows = select_training_rows(self.runner, self.dendrogram, self.traits, self.min_samples)
        return rows, take_rows(self.data.X, rows)


@dataclass(eq=False, repr=False, kw_only=True)
class HdbscanResult(BaseResult):
    """HDBSCAN's clusters. Its arrays are NumPy's, or the input's own type for CuPy and PyTorch.

    Attributes
    ----------
    labels : int64 array of shape (points,)
        Each row's cluster, numbered from 0 in the order of their lowest rows; -1 for noise.
    probabilities : float64 array of shape (points,)
        The strength of each row's membership: 1 in its cluster's densest part, and 0 for noise.
    outlier_scores : float64 array of shape (points,)
        GLOSH: 0 at a peak of density, and near 1 where the density is far below that of the nearest peak.
    noise_mask : bool array of shape (points,)
    n_clusters : int
    sizes : int64 array of shape (n_clusters,)
    min_cluster_size, min_samples, metric
        As passed.
    crs : pyproj.CRS or None
        That of the input, if it was geometry.
    plan : Plan
        The device, the index and the time of each stage.
    """

    labels: Any
    probabilities: Any
    outlier_scores: Any
    n_clusters: int
    min_cluster_size: int
    plan: Plan
    max_weights: np.ndarray
    condensed_tree: CondensedTree
    training_data: TrainingData
    training: TrainingHierarchy

    @property
    def min_samples(self) -> int:
        return self.training.min_samples

    def collect_prediction_rule(self) -> dict[str, Any]:
        """Return what `make_predictor` needs, as plain values and copied arrays. Pickled estimators store it."""
        training, data = self.training, self.training.data
        rows, points = training.copy_training_rows()
        return {
            "points": points,
            "rows": rows,
            "labels": take_rows(to_array(self.labels), rows),
            "core_distances": training.compute_core_distances()[rows],
            "group": None if data.group is None else take_rows(data.group, rows),
            "group_keys": data.group_keys,
            "max_weights": self.max_weights,
            "min_samples": training.min_samples,
            "alpha": training.alpha,
            "spec": data.spec.to_plain_data(),
        }

    @cached_property
    def predictor(self) -> HierarchyPredictor:
        self.training_data.check_unmodified()
        return make_predictor(self.collect_prediction_rule(), self.training_data.settings)

    def predict(self, X: Any, groups: Any = None) -> Any:
        """Give each new point the label of its nearest training row by mutual reachability. No cluster changes.

        Parameters
        ----------
        X : array, table or sparse matrix of shape (new points, columns)
        groups : array of shape (new points,)
            Required if the hierarchy had groups.

        Returns
        -------
        int64 array of shape (new points,)
            -1 where that row is noise, or the mutual reachability exceeds the weight at which its cluster was born.

        Raises
        ------
        ValueError
            If the fitted array was modified before the first call, which copies it.
        """
        X = convert_queries(X, self.training_data.spec)
        X = align_query_columns(X, self.training_data.column_names, self.traits.is_spherical)
        return self.predictor.predict(X, groups)

    def summarize(self, X: Any) -> "Summary":
        """Describe each cluster, as `Result.summarize` does. HDBSCAN has no border points, so every row is a core."""
        from gpudbscan.api.summary import summarize_fit

        with use_device_of(self.labels):
            core_mask = self.labels >= 0
        return summarize_fit(X, self.training_data, self.labels, core_mask, self.n_clusters, self.plan)

    def __repr__(self) -> str:
        row_count, sizes = len(self.labels), np.sort(to_host(self.sizes))[::-1]
        noise_count = row_count - int(sizes.sum())
        lines = [
            f"{format_count(self.n_clusters, 'cluster')} in {format_count(row_count, 'point')} "
            f"(HDBSCAN, min_cluster_size={self.min_cluster_size}, min_samples={self.min_samples}, {self.metric})",
            f"  {row_count - noise_count:,} clustered, {noise_count:,} noise ({noise_count / row_count:.1%})",
        ]
        lines += format_sizes_and_plan(sizes, self.plan)
        if not self.n_clusters:
            lines.append("  All is noise: lower min_cluster_size, or set allow_single_cluster.")
        return "\n".join(lines)
