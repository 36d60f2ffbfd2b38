"""The attributes and the lines of `repr` that DBSCAN's and HDBSCAN's results share."""

from functools import cached_property
from typing import Any

import numpy as np

from gpudbscan.algorithms.cluster_sizes import count_cluster_sizes
from gpudbscan.api.training_data import TrainingData
from gpudbscan.inputs.arrays import get_output_converter, to_array, use_device_of
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.planning.execution import Plan

LISTED_SIZE_COUNT = 5  # in a result's `repr`


class BaseResult:
    """A subclass has these four fields, and a cached `predictor`, which a pickle omits."""

    labels: Any
    n_clusters: int
    plan: Plan
    training_data: TrainingData

    @property
    def traits(self) -> MetricTraits:
        return self.training_data.traits

    @property
    def metric(self) -> str:
        return self.traits.name

    @property
    def crs(self) -> Any:
        return self.training_data.crs

    @cached_property
    def noise_mask(self) -> Any:
        with use_device_of(self.labels):
            return self.labels < 0

    @cached_property
    def sizes(self) -> Any:
        """The rows in each cluster, borders included. For Dask input it is a NumPy array."""
        return get_output_converter(self.labels)(count_cluster_sizes(to_array(self.labels), self.n_clusters))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "predictor"}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_sizes_and_plan(descending_sizes: np.ndarray, plan: Plan) -> list[str]:
    """Return the lines that list the largest of several clusters, and the fit's time, device and index."""
    lines = []
    if len(descending_sizes) > 1:
        largest = ", ".join(f"{size:,}" for size in descending_sizes[:LISTED_SIZE_COUNT])
        ellipsis = ", ..." if len(descending_sizes) > LISTED_SIZE_COUNT else ""
        lines.append(f"  largest: {largest}{ellipsis}")
    lines.append(f"  {sum(plan.seconds.values()):.3g} s on {plan.device}, {plan.engine} engine")
    return lines
