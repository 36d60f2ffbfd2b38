"""What all tasks of one fit share, and their queries to a neighbor index of some points."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpudbscan.algorithms.dbscan import ClusteringParameters, Clusters
from gpudbscan.algorithms.fitting import fit_each_eps
from gpudbscan.algorithms.prediction import Queries, assign_queries
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import to_host
from gpudbscan.inputs.times import TimeRule
from gpudbscan.inputs.validation import CoreThreshold, Settings
from gpudbscan.metrics.metric import Metric, Spec
from gpudbscan.partitioned.partition import Partition
from gpudbscan.partitioned.proximity import Box, Coordinates, PartitionSpace, compute_bounding_box
from gpudbscan.planning.execution import Plan, run_with_index
from gpudbscan.planning.validated_input import ValidatedInput


class FitContext(NamedTuple):
    spec: Spec
    metric: Metric
    eps: float
    min_samples: int
    core_threshold: CoreThreshold  # without its weights
    border: str
    settings: Settings
    space: PartitionSpace
    rows_per_worker: int  # decides whether loading a kernel pays off
    time_rule: TimeRule | None = None

    def compute_coordinates(self, points: Partition) -> Coordinates:
        prepared = self.metric.prepare(points.X)._replace(group=points.group, times=points.get_times(self.time_rule))
        return self.space.compute_coordinates(prepared)

    def find_points_near_boxes(self, points: Partition, boxes: Sequence[Box]) -> np.ndarray:
        """Return the indices of the `points` that may have a neighbor in any of `boxes`."""
        near_mask = np.zeros(points.row_count, bool)
        if points.row_count:
            coordinates = self.compute_coordinates(points)
            bounds = compute_bounding_box(coordinates)
            for box in boxes:
                near_mask[self.space.find_points_near_box(coordinates, bounds, box)] = True
        return np.flatnonzero(near_mask)

    def run_query[T](self, points: Partition, query: Callable[[ValidatedInput], T]) -> T:
        """Call `query`, which builds an index, on `points`."""
        validated = ValidatedInput(
            X=points.X,
            spec=self.spec,
            metric=self.metric,
            group_keys=None,
            group=points.group,
            settings=self.settings,
            convert_output=to_host,
            times=points.get_times(self.time_rule),
        )
        try:
            return query(validated)
        except MemoryError:
            if self.settings.algorithm != "auto":
                raise
        # Partitions of wide rows are sized for the dense index, but the planner may have chosen a tree.
        return query(validated._replace(settings=self.settings._replace(algorithm="brute")))

    def cluster_points(self, points: Partition) -> tuple[Clusters, Plan]:
        return self.run_dbscan(points, self.core_threshold._replace(weights=points.weights), border="first")

    def link_cores(self, cores: Partition) -> tuple[Clusters, Plan]:
        """Return the connected components of points that are all known to be cores."""
        return self.run_dbscan(cores, CoreThreshold(1), border="noise")

    def run_dbscan(self, points: Partition, core_threshold: CoreThreshold, border: str) -> tuple[Clusters, Plan]:
        parameters = ClusteringParameters(min_samples=self.min_samples, core_threshold=core_threshold, border=border)
        fits = self.run_query(points, lambda validated: fit_each_eps(validated, [self.eps], parameters))
        (clusters,) = fits.clusterings
        return clusters._replace(labels=to_host(clusters.labels), core_mask=to_host(clusters.core_mask)), fits.plan

    def sum_neighbor_weights(self, points: Partition, weights: np.ndarray) -> np.ndarray:
        """Return the weight within eps of each point. A monotone sum may stop once it reaches the core threshold."""
        core_threshold = self.core_threshold._replace(weights=weights)

        def query(validated: ValidatedInput) -> np.ndarray:
            predicate = validated.make_predicate(self.eps)
            workload = Workload(
                name="sum weights",
                reduced_eps=predicate.reduced_eps,
                early_exit_count=self.min_samples,
                is_weighted=True,
            )
            sums, _ = run_with_index(
                validated, workload, lambda index: index.sum_neighbor_weights(predicate, core_threshold)
            )
            return to_host(sums)

        return self.run_query(points, query)

    def assign_queries(self, cores: Partition, core_labels: np.ndarray, queries: Partition) -> np.ndarray:
        """For each query, return the element of `core_labels` that the border rule selects, or -1."""
        if not cores.row_count or not queries.row_count:
            return np.full(queries.row_count, -1)
        query_points = Queries(X=queries.X, group=queries.group, times=queries.get_times(self.time_rule))
        nearest_only = self.border == "nearest"

        def query(validated: ValidatedInput) -> np.ndarray:
            return to_host(assign_queries(validated, core_labels, query_points, self.eps, nearest_only)[0])

        return self.run_query(cores, query)
