"""scikit-learn's estimator and function, over `fit`.

A pickle of the estimator holds its parameters and plain host arrays, and none of this package's other classes.
"""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gpudbscan.algorithms.prediction import Predictor
from gpudbscan.api.fit import fit, is_dask
from gpudbscan.api.partitioned_result import DASK_PREDICT_MESSAGE
from gpudbscan.api.result import Result
from gpudbscan.inputs.arrays import (
    get_array_module,
    get_output_converter,
    is_sparse,
    is_sparse_on_gpu,
    take_rows,
    to_array,
    to_host,
    use_device_of,
)
from gpudbscan.inputs.geometry import is_geometry
from gpudbscan.inputs.precision import check_integer_precision
from gpudbscan.inputs.tables import align_query_columns, get_column_names, is_longitude_first
from gpudbscan.inputs.times import Times
from gpudbscan.inputs.validation import Settings, check_count, check_settings, check_sparse
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import DEFAULT_METRIC, find_traits, get_traits
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.planning.geometry_input import convert_queries, resolve_estimator_metric, resolve_input

ARRAY_ATTRIBUTES = "labels_", "core_sample_indices_", "components_"


class PointClusterer(ClusterMixin, BaseEstimator):
    """What the estimators share: input validation, metadata routing and tags."""

    metric: Any

    def _validate_points(self, X: Any, traits: MetricTraits, reset: bool) -> Any:
        """scikit-learn's own checks and messages for host input. Other libraries' arrays stay where they are."""
        X = to_array(X) if is_sparse_on_gpu(X) else X
        is_foreign_array = hasattr(X, "__dlpack__") and not isinstance(X, np.ndarray)
        if is_foreign_array or hasattr(X, "dask") or np.ma.isMaskedArray(X):
            X = X if hasattr(X, "shape") else to_array(X)
            return validate_data(self, X, reset=reset, skip_check_array=True)
        points = validate_data(self, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        if points is not X and not traits.allows_rounding:  # the conversion may have rounded
            check_integer_precision(X, points)
        return points

    def get_metadata_routing(self) -> Any:
        """Return scikit-learn's metadata requests, where one for `groups` or `times` applies to `fit` and `predict`.

        `predict` needs each exactly when `fit` had it, and `fit_predict` refuses requests that differ.
        """
        routing = super().get_metadata_routing()
        for method, other_method in (routing.fit, routing.predict), (routing.predict, routing.fit):
            for name in "groups", "times":
                if name in method.requests and method.requests[name] is None:
                    method.add_request(param=name, alias=other_method.requests.get(name))
        return routing

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if traits := find_traits(self.metric):  # `fit` reports an unknown metric
            tags.input_tags.pairwise = tags.input_tags.positive_only = traits.is_precomputed
            tags.input_tags.allow_nan = traits.allows_nan
        tags.input_tags.sparse = True
        return tags


class DBSCAN(PointClusterer):
    """A drop-in for `sklearn.cluster.DBSCAN`, with the further options of `gpudbscan.fit`.

    `leaf_size` is accepted and has no effect, and `n_jobs=None` takes every core.

    Attributes
    ----------
    labels_ : each row's cluster, or -1 for noise
    core_sample_indices_ : the rows that are cores
    components_ : a copy of those rows
    eps_ : eps as a number, which differs from `eps` where that is "auto" or has a unit
    n_features_in_, feature_names_in_ : as in scikit-learn

    Examples
    --------
    >>> model = DBSCAN(eps=1.5, min_samples=2).fit([[0, 0], [1, 1], [8, 8], [8, 9], [30, 0]])
    >>> model.labels_, model.predict([[9, 9], [5, 5]])
    (array([ 0,  0,  1,  1, -1]), array([ 1, -1]))
    """

    def __init__(
        self,
        eps: float | str = 0.5,
        *,
        min_samples: int = 5,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = None,
        n_jobs: int | None = None,
        boxsize: Any = None,
        time_eps: Any = None,
        border: str = "first",
        min_cluster_size: int = 1,
        max_cluster_size: int | None = None,
        device: str = "auto",
        max_memory: int | str | None = None,
        progress: bool | str = "auto",
    ) -> None:
        self.eps = eps
        self.min_samples = min_samples
        self.metric = metric
        self.metric_params = metric_params
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.p = p
        self.n_jobs = n_jobs
        self.boxsize = boxsize
        self.time_eps = time_eps
        self.border = border
        self.min_cluster_size = min_cluster_size
        self.max_cluster_size = max_cluster_size
        self.device = device
        self.max_memory = max_memory
        self.progress = progress

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, times: Any = None) -> Self:
        """Cluster the rows of `X`.

        Parameters
        ----------
        X : array, table or sparse matrix of shape (points, columns)
        y : ignored
        sample_weight, groups, times : array of shape (points,), optional
            As in `gpudbscan.fit`.

        Returns
        -------
        self
        """
        options = {name: value for name, value in self.get_params(deep=False).items() if name != "leaf_size"}
        check_count("leaf_size", self.leaf_size)
        table, spec = resolve_input(X, Spec(metric=resolve_estimator_metric(X, self.metric, self.eps)))
        options["metric"], traits = spec.metric, get_traits(spec.metric)
        coordinate_names = get_column_names(table) if traits.is_spherical else None
        points = self._validate_points(table, traits, reset=True)
        check_some_weight_nonzero(sample_weight)
        result = fit(
            X if coordinate_names or spec.georeference else points,
            sample_weight=sample_weight,
            groups=groups,
            times=times,
            **options,
        )
        self.labels_, self.eps_ = result.labels, result.eps
        self._rule: dict[str, Any] = {}  # what `predict` needs beside the public attributes; empty for Dask input
        self._predictors: dict[Settings, Predictor] = {}
        if is_dask(points):
            from gpudbscan.partitioned.dask_input import select_cores

            self.core_sample_indices_, cores = select_cores(result.training_data.X, result.core_mask)
            self.components_ = cores[:, ::-1] if is_longitude_first(coordinate_names) else cores
        else:
            self._store_cores(result, points, coordinate_names)
        return self

    def _store_cores(self, result: Result, points: Any, coordinate_names: tuple[str, ...] | None) -> None:
        """Copy the core rows, on the device that they are on."""
        training_data = result.training_data.load()
        core_mask = to_array(result.core_mask)
        with use_device_of(core_mask):
            core_rows = get_array_module(core_mask).flatnonzero(core_mask)
        cores = take_rows(training_data.X, core_rows)
        if is_longitude_first(coordinate_names):
            cores = cores[:, ::-1].copy()  # as in scikit-learn, `components_` has the column order of X
        convert_output = get_output_converter(result.labels)
        self.core_sample_indices_ = convert_output(core_rows)
        self.components_ = convert_sparse_cores(cores, points) if is_sparse(cores) else convert_output(cores)
        self._rule = {
            "spec": training_data.spec.to_plain_data(),
            "border": result.border,
            "group_keys": training_data.group_keys,
            "group": None if training_data.group is None else take_rows(training_data.group, core_rows),
        }
        if core_times := training_data.take_times(core_rows):
            self._rule["times"] = core_times.to_plain_data()
        if result.traits.is_spherical:
            self._rule["coordinate_names"] = coordinate_names

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, times: Any = None
    ) -> Any:
        """Cluster the rows of `X`, and return `labels_`. The parameters are those of `fit`."""
        return self.fit(X, sample_weight=sample_weight, groups=groups, times=times).labels_

    def predict(self, X: Any, groups: Any = None, times: Any = None) -> Any:
        """Apply the border rule to new points.

        Parameters
        ----------
        X : array, table or sparse matrix of shape (points, columns)
        groups, times : array of shape (points,), optional
            Each is required if, and only if, the fit had it.

        Returns
        -------
        array of shape (points,)
            The cluster that each point would border on, or -1.
        """
        check_is_fitted(self)
        if not self._rule:
            raise ValueError(DASK_PREDICT_MESSAGE)
        spec = Spec.from_plain_data(self._rule["spec"])
        X = convert_queries(X, spec)
        points = self._validate_points(X, get_traits(spec.metric), reset=False)
        if "coordinate_names" in self._rule:  # a model without this key was fitted by column position
            points = align_query_columns(X, self._rule["coordinate_names"], is_spherical=True)
        settings = check_settings(self.device, self.algorithm, self.n_jobs, self.max_memory, self.progress)
        predictor = self._predictors.get(settings)
        if predictor is None:
            self._predictors.clear()
            predictor = self._predictors[settings] = self._make_predictor(settings)
        return predictor.predict(points, groups, times)

    def _make_predictor(self, settings: Settings) -> Predictor:
        core_rows, cores = to_array(self.core_sample_indices_), to_array(self.components_)
        if is_longitude_first(self._rule.get("coordinate_names")):
            cores = cores[:, ::-1].copy()
        return Predictor(
            cores=check_sparse(cores) if is_sparse(cores) else cores,
            core_rows=core_rows,
            core_labels=take_rows(to_array(self.labels_), core_rows),
            group_keys=self._rule["group_keys"],
            core_groups=self._rule["group"],
            core_times=Times.from_plain_data(self._rule["times"]) if "times" in self._rule else None,
            spec=Spec.from_plain_data(self._rule["spec"]),
            eps=self.eps_,
            nearest_only=self._rule["border"] == "nearest",
            settings=settings,
        )

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "labels_" in state:
            state |= {name: to_host(state[name]) for name in ARRAY_ATTRIBUTES} | {"_predictors": {}}
            if state["_rule"].get("group") is not None:
                state["_rule"] = state["_rule"] | {"group": to_host(state["_rule"]["group"])}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A parameter that is newer than the pickle takes its default."""
        super().__setstate__((DBSCAN.__init__.__kwdefaults__ or {}) | state)


def check_some_weight_nonzero(sample_weight: Any) -> None:
    """scikit-learn's estimators refuse weights that are all zero."""
    if sample_weight is None:
        return
    weights = to_array((sample_weight != 0).any().compute() if is_dask(sample_weight) else sample_weight)
    with use_device_of(weights):
        if not weights.any():
            raise ValueError("sample_weight must contain at least one non-zero number")


def convert_sparse_cores(cores: Any, X: Any) -> Any:
    """As in scikit-learn: the input's class and dtype, but dense where there are no cores."""
    return type(X)(cores, dtype=X.dtype) if cores.shape[0] else np.empty(cores.shape)


def dbscan(
    X: Any,
    eps: float | str = 0.5,
    *,
    min_samples: int = 5,
    metric: Any = "minkowski",
    metric_params: dict[str, Any] | None = None,
    algorithm: str = "auto",
    leaf_size: int = 30,
    p: float | None = 2,
    sample_weight: Any = None,
    n_jobs: int | None = None,
    groups: Any = None,
    times: Any = None,
    **parameters: Any,
) -> tuple[Any, Any]:
    """A drop-in for `sklearn.cluster.dbscan`: the rows that are cores, and the labels.

    It takes the further parameters of `DBSCAN` too.
    """
    if is_geometry(X) and (metric, p, metric_params) == ("minkowski", 2, None):
        metric = DEFAULT_METRIC  # so that the CRS decides, as for the estimator's default
    model = DBSCAN(eps, min_samples=min_samples, metric=metric, metric_params=metric_params, p=p, **parameters)
    model.set_params(algorithm=algorithm, leaf_size=leaf_size, n_jobs=n_jobs)
    model.fit(X, sample_weight=sample_weight, groups=groups, times=times)
    return model.core_sample_indices_, model.labels_
