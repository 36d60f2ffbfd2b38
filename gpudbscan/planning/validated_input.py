"""A call's validated input, from which every public function starts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.index.base import NeighborPredicate
from gpudbscan.inputs.arrays import Array, get_output_converter, take_rows, to_host, use_device_of
from gpudbscan.inputs.groups import encode_groups
from gpudbscan.inputs.tables import get_column_names, order_coordinate_columns
from gpudbscan.inputs.times import Times, encode_times
from gpudbscan.inputs.validation import Settings, check_points, check_settings
from gpudbscan.metrics.metric import Metric, Spec
from gpudbscan.metrics.registry import get_traits, parse_eps, resolve_metric
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.planning.geometry_input import resolve_input


class ValidatedInput(NamedTuple):
    X: Array
    spec: Spec
    metric: Metric
    group_keys: np.ndarray | None  # the distinct groups
    group: Array | None  # int32: each row's index in `group_keys`, on either kind of device
    settings: Settings
    convert_output: Callable[[Array], Any]  # converts a result to the input's array type and device
    column_names: tuple[str, ...] | None = None  # of a table, in the order given
    times: Times | None = None

    @property
    def row_count(self) -> int:
        return int(self.X.shape[0])

    @property
    def traits(self) -> MetricTraits:
        return get_traits(self.spec.metric)

    def take_rows(self, rows: Array) -> "ValidatedInput":
        """Return the input with only those rows. Precomputed distances keep the matching columns too."""
        X = take_rows(self.X, rows)
        if self.metric.family == "precomputed":
            X = to_host(X)[:, to_host(rows)]
        group = None if self.group is None else take_rows(self.group, rows)
        return self._replace(X=X, group=group, times=self.times and self.times.take_rows(rows))

    def parse_eps(self, eps: Any) -> float:
        return parse_eps(eps, self.spec, self.metric)

    def make_predicate(self, eps: float) -> NeighborPredicate:
        return NeighborPredicate(reduced_eps=self.to_reduced_distance(eps))

    def to_reduced_distance(self, eps: float) -> float:
        return float(self.metric.to_reduced_distance(eps))


def validate_input(
    X: Any, spec: Spec, groups: Any, settings: Settings, times: Any = None, time_eps: Any = None
) -> ValidatedInput:
    X, spec = resolve_input(X, spec)
    traits = get_traits(spec.metric)
    has_times = times is not None or time_eps is not None
    if has_times and traits.is_precomputed:
        raise ValueError("times and time_eps do not apply to metric='precomputed'; leave those pairs out of the matrix")
    ordered = order_coordinate_columns(X) if traits.is_spherical else X
    points = check_points(ordered, allow_nan=traits.allows_nan, allow_rounding=traits.allows_rounding)
    with use_device_of(points):
        metric = resolve_metric(spec, points)
    keys, group = (None, None) if groups is None else encode_groups(groups, points.shape[0])
    return ValidatedInput(
        X=points,
        spec=spec,
        metric=metric,
        group_keys=keys,
        group=group,
        settings=settings,
        convert_output=get_output_converter(X),
        column_names=get_column_names(X),
        times=encode_times(times, time_eps, points.shape[0]) if has_times else None,
    )


def validate_options(
    X: Any,
    *,
    metric: Any = None,
    p: float | None = None,
    metric_params: dict[str, Any] | None = None,
    boxsize: Any = None,
    groups: Any = None,
    times: Any = None,
    time_eps: Any = None,
    device: str = "auto",
    algorithm: str = "auto",
    n_jobs: int | None = None,
    max_memory: int | str | None = None,
    progress: bool | str = "auto",
    **unknown: Any,
) -> ValidatedInput:
    if unknown:
        known = ", ".join(validate_options.__kwdefaults__ or ())
        raise TypeError(f"this function has no option {', '.join(unknown)}; its further options are {known}")
    settings = check_settings(device, algorithm, n_jobs, max_memory, progress)
    spec = Spec(metric=metric, p=p, metric_params=metric_params, boxsize=boxsize)
    return validate_input(X, spec, groups, settings, times, time_eps)
