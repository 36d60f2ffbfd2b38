"""scikit-learn's HDBSCAN estimator, over `build_hierarchy`. Users' pickles hold this module's path.

A pickle of the estimator holds its parameters and plain host arrays, and none of this package's other classes.
"""

import math
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.metrics import pairwise_distances_chunked
from sklearn.utils.validation import check_is_fitted

from gpudbscan.algorithms.cluster_sizes import count_cluster_sizes
from gpudbscan.algorithms.hierarchy.extraction import cut_at_weight
from gpudbscan.algorithms.hierarchy.host_passes import HostRunner
from gpudbscan.algorithms.hierarchy.prediction import HierarchyPredictor, make_predictor
from gpudbscan.api.hierarchy import check_not_dask, check_selection_options, create_hierarchy
from gpudbscan.estimator import PointClusterer
from gpudbscan.inputs.arrays import get_output_converter, is_on_gpu, is_sparse, take_rows, to_array, to_host
from gpudbscan.inputs.non_finite import MISSING_LABEL, drop_infinite_entries, label_non_finite_rows
from gpudbscan.inputs.tables import align_query_columns, get_column_names, order_coordinate_columns
from gpudbscan.inputs.validation import Settings, check_choice, check_column_shape, check_count, check_settings
from gpudbscan.kernels.hierarchy.dendrogram import Dendrogram
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import get_traits
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.planning.geometry_input import convert_queries, resolve_estimator_metric, resolve_input
from gpudbscan.planning.validated_input import validate_input

ARRAY_ATTRIBUTES = "labels_", "probabilities_", "outlier_scores_"
TREE_METRIC_ALIASES = {"p": "minkowski", "infinity": "chebyshev"}  # names that only scikit-learn's trees have
MEDOID_BLOCK_MEBIBYTES = 64


class HDBSCAN(PointClusterer):
    """A drop-in for `sklearn.cluster.HDBSCAN`, with `predict` and `outlier_scores_`. Row order never changes a cluster.

    `min_samples` counts the point itself, as in scikit-learn; the `hdbscan` package and cuML leave it out.
    `leaf_size` and `copy` are accepted and have no effect, X is never changed, and `n_jobs=None` takes every core.
    `boxsize`, `device`, `max_memory` and `progress` are as in `gpudbscan.fit`.

    Attributes
    ----------
    labels_ : each row's cluster; -1 for noise, -2 for a row with infinity, and -3 for a row with NaN
    probabilities_ : the strength of each row's membership; 0 for noise and infinity, and NaN for NaN
    outlier_scores_ : GLOSH, from 0 to 1; 1 for infinity, and NaN for NaN
    centroids_, medoids_ : one row for each cluster, if `store_centers` asks for them
    n_features_in_, feature_names_in_ : as in scikit-learn

    Examples
    --------
    >>> model = HDBSCAN(min_cluster_size=3, min_samples=2).fit([[0], [1], [2], [20], [24], [28], [90]])
    >>> model.labels_, model.predict([[22], [60]])
    (array([ 0,  0,  0,  1,  1,  1, -1]), array([ 1, -1]))
    """

    def __init__(
        self,
        min_cluster_size: int = 5,
        min_samples: int | None = None,
        cluster_selection_epsilon: float = 0.0,
        max_cluster_size: int | None = None,
        metric: Any = "euclidean",
        metric_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 40,
        n_jobs: int | None = None,
        cluster_selection_method: str = "eom",
        allow_single_cluster: bool = False,
        store_centers: str | None = None,
        copy: bool = True,
        *,
        boxsize: Any = None,
        device: str = "auto",
        max_memory: int | str | None = None,
        progress: bool | str = "auto",
    ) -> None:
        self.min_cluster_size = min_cluster_size
        self.min_samples = min_samples
        self.cluster_selection_epsilon = cluster_selection_epsilon
        self.max_cluster_size = max_cluster_size
        self.metric = metric
        self.metric_params = metric_params
        self.alpha = alpha
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.cluster_selection_method = cluster_selection_method
        self.allow_single_cluster = allow_single_cluster
        self.store_centers = store_centers
        self.copy = copy
        self.boxsize = boxsize
        self.device = device
        self.max_memory = max_memory
        self.progress = progress

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Cluster the rows of `X`.

        Parameters
        ----------
        X : array, table or sparse matrix of shape (points, columns)
            Among precomputed distances, infinity stands for a pair that has none.
        y : ignored
        groups : array of shape (points,), optional
            Rows of different groups are never in one cluster.

        Returns
        -------
        self
        """
        check_not_dask(X)
        options = check_selection_options(
            self.min_cluster_size,
            self.cluster_selection_method,
            self.cluster_selection_epsilon,
            self.allow_single_cluster,
            self.max_cluster_size,
        )
        spec = self._get_spec()
        metric = resolve_estimator_metric(X, spec.metric, self.cluster_selection_epsilon or None)
        X, spec = resolve_input(X, spec._replace(metric=metric))
        traits = get_traits(spec.metric)
        self._check_other_parameters(traits)
        points = self._validate_points(X, traits, reset=True)
        coordinate_names = get_column_names(X) if traits.is_spherical else None
        ordered = order_coordinate_columns(X) if coordinate_names else points
        finite_points, groups, row_labels = split_finite_rows(ordered, groups, traits)
        if finite_points.shape[0] < 2:
            raise ValueError(f"HDBSCAN needs at least two finite rows; got n_samples={finite_points.shape[0]}")
        min_samples = options.min_cluster_size if self.min_samples is None else self.min_samples
        data = validate_input(finite_points, spec, groups, self._get_settings(traits))
        result = create_hierarchy(data, min_samples, float(self.alpha)).extract_hdbscan(**options._asdict())

        convert_output = get_output_converter(points)
        self.labels_, self.probabilities_, self.outlier_scores_ = (
            convert_output(to_array(values) if row_labels is None else insert_rows(values, row_labels, fill_values))
            for values, fill_values in (
                (result.labels, row_labels),
                (result.probabilities, get_fill_values(row_labels, 0.0)),
                (result.outlier_scores, get_fill_values(row_labels, 1.0)),
            )
        )
        tree = result.training.dendrogram
        self._dendrogram = {"weights": tree.weights, "sizes": tree.sizes, "parents": tree.parents}
        self._rule: dict[str, Any] = result.collect_prediction_rule() | {"coordinate_names": coordinate_names}
        self._predictors: dict[Settings, HierarchyPredictor] = {}
        self._store_centers(points, result.n_clusters, spec)
        return self

    def _get_spec(self) -> Spec:
        metric, parameters = self.metric, self.metric_params
        metric = TREE_METRIC_ALIASES.get(metric, metric) if isinstance(metric, str) else metric
        if get_traits(metric).is_precomputed and isinstance(parameters, dict):
            # scikit-learn's `max_distance` only stands in for core distances that are missing, which it also refuses.
            parameters = {name: value for name, value in parameters.items() if name != "max_distance"}
        return Spec(metric=metric, metric_params=parameters, boxsize=self.boxsize)

    def _get_settings(self, traits: MetricTraits) -> Settings:
        """scikit-learn's ball tree takes metrics that the tree index does not, and the index never changes a result."""
        has_no_tree = traits.family in ("bits", "ratio", "library")
        algorithm = "auto" if self.algorithm == "ball_tree" and has_no_tree else self.algorithm
        return check_settings(self.device, algorithm, self.n_jobs, self.max_memory, self.progress)

    def _check_other_parameters(self, traits: MetricTraits) -> None:
        check_count("leaf_size", self.leaf_size)
        if isinstance(self.alpha, bool) or not isinstance(self.alpha, Real) or not 0 < float(self.alpha) < math.inf:
            raise ValueError(f"alpha must be positive and finite; got {self.alpha!r}")
        if self.store_centers is None:
            return
        check_choice("store_centers", self.store_centers, ("centroid", "medoid", "both"))
        if traits.is_precomputed:
            raise ValueError("Cannot store centers when using a precomputed distance matrix.")  # scikit-learn's message
        if traits.eps_unit or self.boxsize is not None:
            raise ValueError(
                "store_centers averages coordinates, which wrap around under boxsize and metric='geographic'; "
                "use build_hierarchy(X).extract_hdbscan().summarize(X)"
            )

    def _store_centers(self, points: Any, cluster_count: int, spec: Spec) -> None:
        """As in scikit-learn, each row is weighted by its probability."""
        for name in ("centroids_", "medoids_"):
            if hasattr(self, name):  # from an earlier fit
                delattr(self, name)
        if self.store_centers is None:
            return
        labels, probabilities, host_points = to_host(self.labels_), to_host(self.probabilities_), to_host(points)
        starts = np.searchsorted(labels[order := np.argsort(labels, kind="stable")], np.arange(cluster_count + 1))
        centroids, medoids = np.empty((2, cluster_count, points.shape[1]))
        for cluster in range(cluster_count):
            rows = order[starts[cluster] : starts[cluster + 1]]
            members, weights = host_points[rows].astype(np.float64), probabilities[rows]
            centroids[cluster] = weights @ members / weights.sum()
            if self.store_centers != "centroid":
                medoid = members[[find_medoid(members, weights, spec)]]
                medoids[cluster] = medoid.toarray() if is_sparse(medoid) else medoid
        if self.store_centers != "medoid":
            self.centroids_ = get_output_converter(points)(centroids)
        if self.store_centers != "centroid":
            self.medoids_ = get_output_converter(points)(medoids)

    def fit_predict(self, X: Any, y: Any = None, groups: Any = None) -> Any:
        """Cluster the rows of `X`, and return `labels_`. The parameters are those of `fit`."""
        return self.fit(X, groups=groups).labels_

    def predict(self, X: Any, groups: Any = None) -> Any:
        """Give each new point the label of its nearest training row by mutual reachability.

        Parameters
        ----------
        X : array, table or sparse matrix of shape (points, columns)
        groups : array of shape (points,), optional
            Required if, and only if, the fit had groups.

        Returns
        -------
        array of shape (points,)
            As in `labels_`. A point is noise if its mutual reachability exceeds the weight of the cluster's birth.
        """
        check_is_fitted(self)
        spec = Spec.from_plain_data(self._rule["spec"])
        X, traits = convert_queries(X, spec), get_traits(spec.metric)
        points = self._validate_points(X, traits, reset=False)
        if traits.is_spherical:
            points = align_query_columns(X, self._rule["coordinate_names"], is_spherical=True)
        finite_points, groups, row_labels = split_finite_rows(points, groups, traits)
        if finite_points.shape[0] == 0:
            return get_output_converter(X)(row_labels)
        settings = self._get_settings(traits)
        if (predictor := self._predictors.get(settings)) is None:
            self._predictors.clear()
            predictor = self._predictors[settings] = make_predictor(self._rule, settings)
        labels = predictor.predict(finite_points, groups)
        return get_output_converter(X)(
            to_array(labels) if row_labels is None else insert_rows(labels, row_labels, row_labels)
        )

    def dbscan_clustering(self, cut_distance: float, min_cluster_size: int = 5) -> Any:
        """Cut the hierarchy below one distance, which gives DBSCAN's clusters without their border points.

        Parameters
        ----------
        cut_distance : float
            As in scikit-learn, only edges of a strictly lower weight join rows.
        min_cluster_size : int
            Components of fewer rows are noise.

        Returns
        -------
        array of shape (points,)
            As in `labels_`.
        """
        check_is_fitted(self)
        if not isinstance(cut_distance, Real) or math.isnan(cut_distance):
            raise ValueError(f"cut_distance must be a number; got {cut_distance!r}")
        tree = Dendrogram(row_count=len(self._dendrogram["weights"]), **self._dendrogram)
        components = cut_at_weight(HostRunner(tree.row_count), tree, math.nextafter(cut_distance, -math.inf))
        is_kept = count_cluster_sizes(components, 0) >= min_cluster_size
        labels, row_labels = np.where(is_kept, np.cumsum(is_kept) - 1, -1)[components], to_host(self.labels_)
        return get_output_converter(self.labels_)(
            insert_rows(labels, np.where(row_labels < -1, row_labels, 0), row_labels)
        )

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "labels_" in state:
            names = [name for name in (*ARRAY_ATTRIBUTES, "centroids_", "medoids_") if name in state]
            rule = {name: to_host(value) if is_on_gpu(value) else value for name, value in self._rule.items()}
            state |= {name: to_host(state[name]) for name in names} | {"_rule": rule, "_predictors": {}}
        return state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = not tags.input_tags.pairwise
        return tags


def split_finite_rows(X: Any, groups: Any, traits: MetricTraits) -> tuple[Any, Any, np.ndarray | None]:
    """Return the finite rows, their groups, and `label_non_finite_rows`. Precomputed distances keep all their rows."""
    if traits.is_precomputed:
        return drop_infinite_entries(X), groups, None
    if (row_labels := label_non_finite_rows(X)) is None:
        return X, groups, None
    rows = np.flatnonzero(row_labels == 0)
    if groups is not None:
        groups = np.array(groups, object) if isinstance(groups, list | tuple) else to_host(groups)
        check_column_shape("groups", groups, len(row_labels))
        groups = groups[rows]
    return take_rows(to_array(X), rows), groups, row_labels


def get_fill_values(row_labels: np.ndarray | None, value_for_infinity: float) -> np.ndarray | None:
    return None if row_labels is None else np.where(row_labels == MISSING_LABEL, np.nan, value_for_infinity)


def insert_rows(values: Any, row_labels: np.ndarray, fill_values: Any) -> np.ndarray:
    """Return `values` at the finite rows, and `fill_values` at the others."""
    expanded = np.array(fill_values)
    expanded[row_labels == 0] = to_host(values)
    return expanded


def find_medoid(members: Any, weights: np.ndarray, spec: Spec) -> int:
    """Return the member with the least weighted sum of distances, in quadratic time and linear memory."""
    sums = pairwise_distances_chunked(
        members,
        reduce_func=lambda distances, _: distances @ weights,
        metric=spec.metric,
        working_memory=MEDOID_BLOCK_MEBIBYTES,
        **(spec.metric_params or {}),
    )
    return int(np.concatenate(list(sums)).argmin())
