"""The border rule for new points: the lowest cluster with a core within eps, or the nearest core's cluster."""

import threading
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.errors import MemoryLimitError
from gpudbscan.index.base import NeighborIndex, Targets
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import (
    Array,
    get_array_module,
    get_output_converter,
    is_sparse,
    to_host,
    use_device_of,
)
from gpudbscan.inputs.groups import encode_query_groups
from gpudbscan.inputs.times import Times, convert_training_times, encode_query_times
from gpudbscan.inputs.validation import Settings, check_points
from gpudbscan.metrics.metric import Points, Spec
from gpudbscan.metrics.registry import get_traits, resolve_metric
from gpudbscan.planning.execution import activate_device, run_with_index
from gpudbscan.planning.preparation import assign_singleton_groups, prepare_points, reaches_zero_rows
from gpudbscan.planning.validated_input import ValidatedInput

MIN_BATCH_ROWS = 64


class Queries(NamedTuple):
    X: Array
    group: Array | None
    times: Times | None = None

    def slice_rows(self, rows: slice) -> "Queries":
        group, times = None if self.group is None else self.group[rows], self.times
        return Queries(X=self.X[rows], group=group, times=times and times._replace(values=times.values[rows]))


def prepare_queries(index: NeighborIndex, data: ValidatedInput, workload: Workload, queries: Queries) -> Points:
    """Return the queries as `index` reads them. One with a negative group has no neighbors."""
    points = prepare_points(index.device, data.metric, queries.X, queries.group, queries.times)
    points = assign_singleton_groups(points, reaches_zero_rows(data.traits, workload), as_queries=True)
    if points.group is None and index.points.group is not None:  # only the targets have isolated rows
        points = points._replace(group=index.device.xp.zeros(points.X.shape[0], np.int32))
    return points


class TargetIndex(NamedTuple):
    """An index of labeled points, which serves any number of batches of queries."""

    neighbor_index: NeighborIndex
    targets: Targets
    data: ValidatedInput
    workload: Workload
    eps: float

    def assign(self, queries: Queries, nearest_only: bool) -> Array:
        """The index's device must be active."""
        index, xp = self.neighbor_index, self.neighbor_index.device.xp
        index.device.progress.begin("predict")
        points = prepare_queries(index, self.data, self.workload, queries)
        labels = index.assign(self.data.make_predicate(self.eps), self.targets, points, nearest_only)
        return labels if points.group is None else xp.where(points.group < 0, -1, labels)


def assign_queries(
    data: ValidatedInput, labels: Array, queries: Queries, eps: float, nearest_only: bool
) -> tuple[Array, TargetIndex]:
    """Index `data`, which has `labels`. Return the label that the border rule gives each query, and the index."""
    workload = Workload(name="predict", reduced_eps=data.to_reduced_distance(eps), query_count=queries.X.shape[0])

    def assign(index: NeighborIndex) -> tuple[Array, TargetIndex]:
        targets = index.prepare_targets(index.device.copy_to_device(labels))
        target_index = TargetIndex(neighbor_index=index, targets=targets, data=data, workload=workload, eps=eps)
        return target_index.assign(queries, nearest_only), target_index

    return run_with_index(data, workload, assign)[0]


def assign_in_batches(
    data: ValidatedInput, labels: Array, queries: Queries, eps: float, nearest_only: bool, batch_rows: int
) -> Array:
    """`assign_queries` with at most `batch_rows` queries and twice that many targets indexed at a time.

    The target that a query chooses in one batch joins the next, so the last batch holds its choice among all targets.
    Each target is labeled with its rank in the order of `labels`, so that the lowest rank has the lowest label.
    """
    xp, to_label_device, batches = get_array_module(labels), get_output_converter(labels), []
    with use_device_of(labels):
        rows_by_rank = xp.argsort(labels)
        for start in range(0, queries.X.shape[0], batch_rows):
            batch = queries.slice_rows(slice(start, start + batch_rows))
            winning_ranks, next_rank = xp.zeros(0, np.int64), 0
            while next_rank < data.row_count:
                stop_rank = min(data.row_count, next_rank + 2 * batch_rows - len(winning_ranks))
                ranks = xp.concatenate([winning_ranks, xp.arange(next_rank, stop_rank, dtype=np.int64)])
                targets = data.take_rows(rows_by_rank[ranks])
                chosen_ranks = to_label_device(assign_queries(targets, ranks, batch, eps, nearest_only)[0])
                winning_ranks, next_rank = xp.unique(chosen_ranks[chosen_ranks >= 0]), stop_rank
            batches.append(xp.where(chosen_ranks >= 0, labels[rows_by_rank[chosen_ranks]], -1))
        return xp.concatenate(batches)


def have_same_encoding(first: ValidatedInput, second: ValidatedInput) -> bool:
    """Whether two descriptions of the same cores share an index. Queries can change the family, or the unit of time."""
    first_dtype, second_dtype = (data.times and data.times.rule.dtype for data in (first, second))
    return first.metric.family == second.metric.family and first_dtype == second_dtype


class Predictor:
    """Assigns points to the clusters of some cores. The index of the cores is built once, if it fits in memory.

    `cores` holds the rows `core_rows` of X; with precomputed distances, `core_rows` selects the columns of a query.
    `core_groups` holds their indices in `group_keys`. Each array may be on either kind of device.
    """

    def __init__(
        self,
        *,
        cores: Array,
        core_rows: Array,
        core_labels: Array,
        core_groups: Array | None,
        group_keys: np.ndarray | None,
        spec: Spec,
        eps: float,
        nearest_only: bool,
        settings: Settings,
        core_times: Times | None = None,
    ) -> None:
        self.cores, self.core_rows, self.core_labels, self.core_groups = cores, core_rows, core_labels, core_groups
        self.group_keys, self.spec, self.settings = group_keys, spec, settings
        self.eps, self.nearest_only, self.core_times = eps, nearest_only, core_times
        self.target_index: TargetIndex | None = None
        self.lock = threading.Lock()

    def predict(self, X: Any, groups: Any, times: Any = None) -> Any:
        points = self.check_queries(X)
        group = encode_query_groups(self.group_keys, groups, points.shape[0])
        query_times = encode_query_times(self.core_times, times, points.shape[0])
        return get_output_converter(X)(self.assign(Queries(X=points, group=group, times=query_times)))

    def check_queries(self, X: Any) -> Array:
        traits, column_count = get_traits(self.spec.metric), self.cores.shape[1]
        points = check_points(X, allow_nan=traits.allows_nan, allow_rounding=traits.allows_rounding)
        if traits.is_precomputed:
            from gpudbscan.index.precomputed import check_distances

            check_distances(points := to_host(points), column_count)
            return points[:, to_host(self.core_rows)]
        if points.shape[1] != column_count:
            raise ValueError(f"X has {points.shape[1]} columns, and the fit had {column_count}")
        if is_sparse(points) != is_sparse(self.cores):
            from scipy.sparse import csr_array

            return points.toarray() if is_sparse(points) else csr_array(to_host(points), dtype=np.float64)
        return points

    def assign(self, queries: Queries) -> Array:
        query_count = queries.X.shape[0]
        if self.cores.shape[0] == 0:
            with use_device_of(queries.X):
                return get_array_module(queries.X).full(query_count, -1, np.int64)
        data = self.describe_cores(queries)
        batch_rows = max(data.row_count // 2, query_count)
        with self.lock, suppress(MemoryLimitError):
            return self.assign_with_kept_index(data, queries)
        while True:
            batch_rows = max(MIN_BATCH_ROWS, batch_rows // 2)
            try:
                return assign_in_batches(data, self.core_labels, queries, self.eps, self.nearest_only, batch_rows)
            except MemoryLimitError:
                if batch_rows == MIN_BATCH_ROWS:
                    raise

    def describe_cores(self, queries: Queries) -> ValidatedInput:
        with use_device_of(self.cores):
            metric = resolve_metric(self.spec, self.cores)
        if metric.family == "bits":  # a metric with a binary form has that form only if both sides are binary
            with use_device_of(queries.X):
                metric = resolve_metric(self.spec, queries.X)
        return ValidatedInput(
            X=self.cores,
            spec=self.spec,
            metric=metric,
            group_keys=self.group_keys,
            group=self.core_groups,
            settings=self.settings,
            convert_output=to_host,
            times=self.core_times and queries.times and convert_training_times(self.core_times, queries.times.rule),
        )

    def assign_with_kept_index(self, data: ValidatedInput, queries: Queries) -> Array:
        kept, self.target_index = self.target_index, None  # after an error, its memory is free for batches
        if kept is not None and have_same_encoding(kept.data, data):
            with activate_device(kept.neighbor_index.device, self.settings):
                labels = kept.assign(queries, self.nearest_only)
        else:
            labels, kept = assign_queries(data, self.core_labels, queries, self.eps, self.nearest_only)
        if kept.neighbor_index.device.compiled:  # NumPy's index is free to build, and a later call may repay kernels
            self.target_index = kept
        return labels
