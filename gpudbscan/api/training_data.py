"""What a result keeps of a fit's input, for `predict` and `summarize`. Both first check that it is unmodified."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from gpudbscan.algorithms.prediction import Predictor
from gpudbscan.algorithms.time_ranges import TimeRanges, compute_time_ranges
from gpudbscan.devices.context import ExecutionContext
from gpudbscan.devices.threads import thread_pool
from gpudbscan.inputs.arrays import (
    Array,
    get_array_module,
    get_output_converter,
    is_sparse,
    take_rows,
    to_array,
    to_host,
    use_device_of,
)
from gpudbscan.inputs.checksum import Checksum, MapFunction, compute_checksum, matches_checksum
from gpudbscan.inputs.crs import load_crs
from gpudbscan.inputs.tables import get_column_names, is_longitude_first, order_coordinate_columns
from gpudbscan.inputs.times import TimeRule, Times, encode_column
from gpudbscan.inputs.validation import Settings, check_points
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import get_traits
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.planning.geometry_input import convert_queries
from gpudbscan.planning.validated_input import ValidatedInput

FITTED_X_ADVICE = "pass the X that was fitted"


@dataclass(eq=False)
class TrainingData:
    """What `predict` needs of a fit's input. It refers to X without copying it, so it holds X's checksum."""

    X: Array
    spec: Spec
    group_keys: np.ndarray | None
    group: Array | None
    settings: Settings
    column_names: tuple[str, ...] | None = field(default=None, kw_only=True)
    times: Any = field(default=None, kw_only=True)  # a `TimeColumn`, except after a fit of Dask input
    time_rule: TimeRule | None = field(default=None, kw_only=True)
    checksum: Checksum | None = field(default=None, kw_only=True)

    is_deferred: ClassVar[bool] = False  # whether `X` is as the user passed it, and not yet validated
    is_distributed: bool = field(default=False, kw_only=True)  # whether `X` is Dask's

    @classmethod
    def from_input(cls, data: ValidatedInput, with_checksum: bool = True) -> Self:
        return cls(
            X=data.X,
            spec=freeze_spec(data.spec, data.metric.learned_parameters),
            group_keys=data.group_keys,
            group=data.group,
            settings=data.settings,
            column_names=data.column_names,
            times=data.times and data.times.to_column(),
            time_rule=data.times and data.times.rule,
            checksum=compute_checksum(data.X, make_thread_map(data.settings)) if with_checksum else None,
        )

    def load(self) -> "TrainingData":
        """Return it with `X` as a validated array, which it is not yet after a partitioned fit."""
        return self

    def check_unmodified(self) -> None:
        if self.checksum is not None and not matches_checksum(self.X, self.checksum, make_thread_map(self.settings)):
            raise ValueError(
                "X was modified after the fit, and predict reads the cores from it; "
                "fit a copy of X, or use gpudbscan.DBSCAN, which copies the cores"
            )

    @property
    def traits(self) -> MetricTraits:
        return get_traits(self.spec.metric)

    @property
    def crs(self) -> Any:
        return load_crs(self.spec.georeference.crs if self.spec.georeference else None)

    def match_input(self, X: Any) -> Any:
        """Return the user's `X` in the form of `self.X`. Raise ValueError if it is not what was fitted."""
        if X is not self.X:
            X = convert_queries(X, self.spec)
            names = get_column_names(X)
            if None not in (names, self.column_names) and names != self.column_names:
                raise ValueError(f"X has the columns {names}, but the fit had {self.column_names}; {FITTED_X_ADVICE}")
            X = X if hasattr(X, "shape") else to_array(X)
            shape = tuple(X.shape)
            # Counting the rows of a Dask collection would compute it again.
            if (
                len(shape) != 2
                or shape[1] != self.X.shape[1]
                or (isinstance(shape[0], int) and shape[0] != self.X.shape[0])
            ):
                raise ValueError(f"X has shape {shape}, but the fit had {tuple(self.X.shape)}; {FITTED_X_ADVICE}")
            X = self.convert_input(X)
        self.check_values(X)
        return X

    def check_values(self, X: Any) -> None:
        if self.checksum is not None and not matches_checksum(X, self.checksum, make_thread_map(self.settings)):
            raise ValueError(
                f"X has other values, or another row order, than the fit had, or was modified since; {FITTED_X_ADVICE}"
            )

    def convert_input(self, X: Any) -> Any:
        """Give an `X` of the fit's shape the fit's column order, dtype and device."""
        if self.traits.is_spherical and is_longitude_first(self.column_names):
            X = order_coordinate_columns(X) if get_column_names(X) else to_array(X)[:, ::-1]
        points = check_points(X, allow_nan=True, allow_rounding=True)
        if is_sparse(points) != is_sparse(self.X):
            raise ValueError(f"X is {'sparse' if is_sparse(points) else 'dense'}, unlike the fit's; {FITTED_X_ADVICE}")
        points = get_output_converter(self.X)(points)
        with use_device_of(points):
            return points.astype(self.X.dtype, copy=False)

    def take_times(self, rows: Array) -> Times | None:
        if self.time_rule is None:
            return None
        return encode_column(self.times._replace(values=take_rows(self.times.values, rows)), self.time_rule)

    def find_time_ranges(self, rule: TimeRule, labels: Any, cluster_count: int) -> TimeRanges:
        return compute_time_ranges(self.times, rule, to_array(labels), cluster_count)

    def find_groups(self, rows: Array) -> np.ndarray | None:
        """Return the groups of those rows, as the user gave them; None if the fit had none."""
        return None if self.group_keys is None else self.group_keys[to_host(take_rows(self.group, rows))]

    def make_predictor(self, labels: Any, core_mask: Any, eps: float, nearest_only: bool) -> Predictor:
        self.check_unmodified()
        loaded, core_mask = self.load(), to_array(core_mask)
        with use_device_of(core_mask):
            core_rows = get_array_module(core_mask).flatnonzero(core_mask)
        return Predictor(
            cores=take_rows(loaded.X, core_rows),
            core_rows=core_rows,
            core_labels=take_rows(to_array(labels), core_rows),
            core_groups=None if loaded.group is None else take_rows(loaded.group, core_rows),
            core_times=loaded.take_times(core_rows),
            group_keys=loaded.group_keys,
            spec=loaded.spec,
            eps=eps,
            nearest_only=nearest_only,
            settings=loaded.settings,
        )


def make_thread_map(settings: Settings) -> MapFunction:
    def map_on_threads(function: Any, items: Any) -> Any:
        if len(items) < 2:
            return map(function, items)
        return thread_pool.map(function, items, ExecutionContext(n_jobs=settings.n_jobs).thread_count)

    return map_on_threads


def freeze_spec(spec: Spec, learned_parameters: dict[str, Any]) -> Spec:
    """Add the parameters that the metric learned from X, and copy the arrays that the caller could modify."""
    if spec.boxsize is not None:
        spec = spec._replace(boxsize=copy(spec.boxsize))
    if not (learned_parameters or spec.metric_params):
        return spec
    given = spec.metric_params or {}
    parameters = {
        name: copy(value) if isinstance(value, np.ndarray | list) else value
        for name, value in (given | learned_parameters).items()
    }
    return spec._replace(p=None if "p" in given else spec.p, metric_params=parameters)
