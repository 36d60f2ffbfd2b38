"""Wrap the record that a partitioned fit returns in a `Result`."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpudbscan.algorithms.time_ranges import TimeRanges
from gpudbscan.api.result import Result
from gpudbscan.api.training_data import TrainingData, freeze_spec, make_thread_map
from gpudbscan.inputs.arrays import Array, is_on_gpu, take_rows, to_host
from gpudbscan.inputs.checksum import Checksum, compute_checksum, matches_checksum
from gpudbscan.inputs.groups import to_group_array
from gpudbscan.inputs.tables import order_coordinate_columns
from gpudbscan.inputs.time_columns import read_time_column
from gpudbscan.inputs.times import TimeRule
from gpudbscan.partitioned.dispatch import PartitionedFit, fit_on_dask, fit_within_memory
from gpudbscan.partitioned.request import FitRequest
from gpudbscan.planning.validated_input import validate_input

DASK_PREDICT_MESSAGE = (
    "predict needs all the cores in one process, so it is not available after a fit of Dask input; fit X.compute()"
)


@dataclass(eq=False)
class DeferredTrainingData(TrainingData):
    """An input that is loaded whole only when `predict` is first called, and never if it is Dask's."""

    groups: Any = None
    groups_checksum: Checksum | None = None
    times_checksum: Checksum | None = None
    is_deferred = True

    def check_unmodified(self) -> None:
        super().check_unmodified()
        self.check_groups_unmodified()
        self.check_times_unmodified()

    def check_times_unmodified(self) -> None:
        if self.times_checksum is not None and not matches_checksum(self.times.values[:, None], self.times_checksum):
            raise ValueError(
                "times was modified after the fit, and predict and summarize read it; pass a copy of it to fit"
            )

    def check_groups_unmodified(self) -> None:
        if self.groups_checksum is not None and not matches_checksum(self.groups[:, None], self.groups_checksum):
            raise ValueError(
                "groups was modified after the fit, and predict and summarize read it; pass a copy of it to fit"
            )

    def convert_input(self, X: Any) -> Any:
        """Dask's labels describe the persisted rows, whose order a second computation of `X` need not have."""
        if self.is_distributed:
            return self.X
        return order_coordinate_columns(X) if self.traits.is_spherical else X

    def find_groups(self, rows: Array) -> np.ndarray | None:
        if self.groups is None:
            return None
        if self.is_distributed:
            from gpudbscan.partitioned.dask_blocks import take_dask_rows

            return take_dask_rows(self.groups, rows)
        self.check_groups_unmodified()
        return np.asarray(to_host(take_rows(to_group_array(self.groups), rows)))

    def find_time_ranges(self, rule: TimeRule, labels: Any, cluster_count: int) -> TimeRanges:
        if self.is_distributed:
            from gpudbscan.partitioned.dask_blocks import compute_dask_time_ranges

            return compute_dask_time_ranges(self.times, rule, labels, cluster_count)
        self.check_times_unmodified()
        return super().find_time_ranges(rule, labels, cluster_count)

    def load(self) -> TrainingData:
        if self.is_distributed:
            raise ValueError(DASK_PREDICT_MESSAGE)
        data = validate_input(self.X, self.spec, self.groups, self.settings)
        return replace(TrainingData.from_input(data, with_checksum=False), times=self.times, time_rule=self.time_rule)


def fit_large_input(request: FitRequest, fit_unpartitioned: Callable[[], Result], is_distributed: bool) -> Result:
    fit = fit_on_dask(request) if is_distributed else fit_within_memory(request, fit_unpartitioned)
    return wrap_partitioned_fit(fit, request, is_distributed) if isinstance(fit, PartitionedFit) else fit


def wrap_partitioned_fit(fit: PartitionedFit, request: FitRequest, is_distributed: bool) -> Result:
    request = request.check_parameters()
    training_data = DeferredTrainingData(
        X=fit.X,
        spec=freeze_spec(fit.spec, {}),
        group_keys=None,
        group=None,
        settings=request.settings,
        is_distributed=is_distributed,
        time_rule=fit.time_rule,
    )
    if is_distributed:
        training_data.groups = fit.persisted_inputs.get("groups")
        training_data.times = fit.persisted_inputs.get("times")
    else:
        if request.times is not None:
            training_data.times = read_time_column(request.times, len(fit.labels))
            training_data.times_checksum = compute_checksum(training_data.times.values[:, None])
        training_data.checksum = compute_checksum(fit.X, make_thread_map(request.settings))
        groups = request.groups
        if is_on_gpu(groups) or (isinstance(groups, np.ndarray) and not groups.dtype.hasobject):
            training_data.groups, training_data.groups_checksum = groups, compute_checksum(groups[:, None])
        else:
            training_data.groups = copy(groups)
    if fit.time_rule and not hasattr(request.times, "dask"):
        column = read_time_column(request.times if is_distributed else training_data.times, len(fit.labels))
        training_data.time_rule = fit.time_rule._replace(has_time_zone=column.has_time_zone)  # the runner had only UTC
    result = Result(
        labels=fit.labels,
        core_mask=fit.core_mask,
        n_clusters=len(fit.cluster_sizes),
        eps=fit.eps,
        min_samples=request.min_samples,
        border=request.border,
        plan=fit.plan,
        training_data=training_data,
    )
    result.sizes = fit.cluster_sizes
    if fit.row_keys is not None:
        for name in "labels", "core_mask", "noise_mask", "border_mask":
            setattr(result, name, fit.row_keys.align_array(getattr(result, name)))
    return result
