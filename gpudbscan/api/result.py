"""What a fit returns."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gpudbscan.algorithms.dbscan import ClusteringParameters
from gpudbscan.algorithms.fitting import Fits
from gpudbscan.algorithms.prediction import Predictor
from gpudbscan.api.base_result import BaseResult, format_count, format_sizes_and_plan
from gpudbscan.api.training_data import TrainingData
from gpudbscan.inputs.arrays import (
    to_host,
    use_device_of,
)
from gpudbscan.inputs.tables import align_query_columns
from gpudbscan.metrics.registry import get_eps_unit
from gpudbscan.planning.execution import Plan
from gpudbscan.planning.geometry_input import convert_queries
from gpudbscan.planning.validated_input import ValidatedInput

if TYPE_CHECKING:
    from gpudbscan.api.summary import Summary

ADVICE_FRACTION = 0.99  # of the rows: if this many are noise, or in one cluster, `repr` advises on eps


@dataclass(eq=False, repr=False)
class Result(BaseResult):
    """The clusters of one fit. Its arrays are NumPy's, or the input's own type for CuPy, PyTorch and Dask.

    Attributes
    ----------
    labels : int64 array of shape (points,)
        Each row's cluster, numbered from 0 in the order of their lowest cores; -1 for noise.
    core_mask, border_mask, noise_mask : bool arrays of shape (points,)
        Each row is true in exactly one of them.
    n_clusters : int
    sizes : int64 array of shape (n_clusters,)
    eps : float
        The value that was used, as a number.
    min_samples, border, metric, time_eps
        As passed to `fit`.
    crs : pyproj.CRS or None
        That of the input, if it was geometry.
    plan : Plan
        The device, the index and the time of each stage.
    """

    labels: Any
    core_mask: Any
    n_clusters: int
    eps: float
    min_samples: int
    border: str
    plan: Plan
    training_data: TrainingData = field(repr=False)

    @property
    def time_eps(self) -> Any:
        return self.training_data.time_rule and self.training_data.time_rule.time_eps

    @cached_property
    def border_mask(self) -> Any:
        with use_device_of(self.labels):
            return ~(self.core_mask | self.noise_mask)

    @cached_property
    def predictor(self) -> Predictor:
        return self.training_data.make_predictor(self.labels, self.core_mask, self.eps, self.border == "nearest")

    def predict(self, X: Any, groups: Any = None, times: Any = None) -> Any:
        """Apply the fit's border rule to new points. The clusters do not change.

        Parameters
        ----------
        X : array, table or sparse matrix of shape (new points, columns)
            Or geometry, which is transformed to the CRS of the fit.
        groups : array of shape (new points,)
            Required if the fit had groups.
        times : array of shape (new points,)
            Required if the fit had times, and of the same kind.

        Returns
        -------
        int64 array of shape (new points,)
            Each point's cluster, or -1 if no core is within eps.

        Raises
        ------
        ValueError
            If the fitted array was modified before the first call, which copies the cores from it.
        """
        X = convert_queries(X, self.training_data.spec)
        X = align_query_columns(X, self.training_data.column_names, self.traits.is_spherical)
        return self.predictor.predict(X, groups, times)

    def summarize(self, X: Any) -> "Summary":
        """Describe each cluster: its size, centroid, bounds and representative row.

        Parameters
        ----------
        X : array, table or sparse matrix of shape (points, columns)
            The input of the fit.

        Returns
        -------
        Summary
            Arrays with one entry for each cluster, on X's device, with `to_pandas` and `to_geopandas`.

        Raises
        ------
        ValueError
            If X is not what was fitted, or if the metric is "precomputed".

        Examples
        --------
        >>> import gpudbscan
        >>> X = [[0, 0], [1, 0], [2, 0], [9, 9], [9, 8], [50, 0]]
        >>> summary = gpudbscan.fit(X, eps=1, min_samples=2).summarize(X)
        >>> summary.centroids.tolist(), summary.representatives.tolist()
        ([[1.0, 0.0], [9.0, 8.5]], [1, 3])
        """
        from gpudbscan.api.summary import summarize_fit

        return summarize_fit(X, self.training_data, self.labels, self.core_mask, self.n_clusters, self.plan)

    def __repr__(self) -> str:
        row_count, sizes = len(self.labels), np.sort(to_host(self.sizes))[::-1]
        with use_device_of(self.core_mask):
            clustered_count, core_count = int(sizes.sum()), int(self.core_mask.sum())
        unit = f" {eps_unit}" if (eps_unit := get_eps_unit(self.training_data.spec)) else ""
        time_eps = "" if self.time_eps is None else f", time_eps={self.time_eps}"
        lines = [
            f"{format_count(self.n_clusters, 'cluster')} in {format_count(row_count, 'point')} "
            f"(eps={self.eps:.6g}{unit}{time_eps}, min_samples={self.min_samples}, {self.metric})",
            f"  {core_count:,} core, {clustered_count - core_count:,} border, "
            f"{row_count - clustered_count:,} noise ({1 - clustered_count / row_count:.1%})",
        ]
        lines += format_sizes_and_plan(sizes, self.plan)
        if clustered_count <= (1 - ADVICE_FRACTION) * row_count:
            thresholds = "eps" if self.time_eps is None else "eps or time_eps"
            lines.append(
                f"  {'Nearly all' if clustered_count else 'All'} is noise: raise {thresholds}, or lower min_samples."
            )
        elif self.n_clusters == 1 or sizes[0] >= ADVICE_FRACTION * row_count:
            lines.append("  One cluster holds all the dense regions: to split it, lower eps.")
        return "\n".join(lines)


def make_results(
    fits: Fits, data: ValidatedInput, parameters: ClusteringParameters, training_data: TrainingData
) -> list[Result]:
    return [
        Result(
            labels=data.convert_output(clusters.labels),
            core_mask=data.convert_output(clusters.core_mask),
            n_clusters=clusters.cluster_count,
            eps=eps,
            min_samples=parameters.min_samples,
            border=parameters.border,
            plan=fits.plan,
            training_data=training_data,
        )
        for eps, clusters in zip(fits.eps_values, fits.clusterings, strict=True)
    ]
