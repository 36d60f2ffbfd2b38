"""Label new rows by their nearest training row in mutual reachability, exactly.

Ties go to the row at the least distance, then to the lowest label, with noise last. A query lists its nearest training
rows, and lists more until no row beyond the list could win.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.algorithms.hierarchy.extraction import cut_at_weight
from gpudbscan.algorithms.hierarchy.host_passes import HostRunner
from gpudbscan.algorithms.neighborhoods import convert_to_distances
from gpudbscan.algorithms.prediction import Predictor, Queries, prepare_queries
from gpudbscan.index.base import NeighborIndex
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import Array, take_rows
from gpudbscan.inputs.validation import Settings
from gpudbscan.kernels.hierarchy.dendrogram import Dendrogram
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.traits import MetricTraits
from gpudbscan.planning.execution import activate_device, run_with_index
from gpudbscan.planning.validated_input import ValidatedInput

LIST_GROWTH = 4
ENTRY_BYTES = 64  # of a list, with its temporaries
MAX_BATCH_BYTES = 128 << 20
NOISE_RANK = np.iinfo(np.int64).max  # above every label


class Reachability(NamedTuple):
    """What decides a new row's label, beside the training rows and their labels."""

    core_distances: Array  # of the training rows
    max_weights: Array  # by label: the greatest mutual reachability at which a row joins the cluster
    min_samples: int
    alpha: float


def select_training_rows(runner: HostRunner, tree: Dendrogram, traits: MetricTraits, min_samples: int) -> np.ndarray:
    """Return the rows that `predict` needs. Under a norm, `min_samples` of any identical rows stand for them all."""
    rows = np.arange(tree.row_count)
    if traits.family != "norm" or tree.weights[0] > 0:
        return rows
    components = cut_at_weight(runner, tree, 0.0)
    order, sizes = np.argsort(components, kind="stable"), np.bincount(components)
    ranks = rows - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.sort(order[ranks < min_samples])


class HierarchyPredictor(Predictor):
    """`cores` holds training rows, whether or not they are in a cluster."""

    def __init__(self, reachability: Reachability, **arguments: Any) -> None:
        super().__init__(eps=np.inf, nearest_only=True, **arguments)
        self.reachability = reachability
        self.kept_index: NeighborIndex | None = None

    def assign(self, queries: Queries) -> Array:
        data = self.describe_cores(queries)
        k = min(2 * self.reachability.min_samples, data.row_count)
        workload = Workload(
            name="predict from a hierarchy",
            reduced_eps=None,
            query_count=min(queries.X.shape[0], self.get_batch_size(k)),
            early_exit_count=k,
            k=k,
            keeps_lists=True,
            reaches_zero_rows=True,
        )
        label_queries = partial(self.label_queries, data, workload, queries)
        with self.lock:
            if (index := self.kept_index) is None or index.metric.family != data.metric.family:
                return run_with_index(data, workload, label_queries)[0]
            with activate_device(index.device, self.settings):
                return label_queries(index)

    def get_batch_size(self, k: int) -> int:
        return max(1, min(MAX_BATCH_BYTES, (self.settings.max_memory or MAX_BATCH_BYTES) // 2) // (ENTRY_BYTES * k))

    def label_queries(self, data: ValidatedInput, workload: Workload, queries: Queries, index: NeighborIndex) -> Array:
        device, query_count = index.device, queries.X.shape[0]
        device.progress.begin("predict")
        training_labels = device.copy_to_device(self.core_labels)
        reachability = self.reachability._replace(
            core_distances=device.copy_to_device(self.reachability.core_distances),
            max_weights=device.copy_to_device(np.append(self.reachability.max_weights, -np.inf)),
        )
        labels, pending, k = device.xp.full(query_count, -1, np.int64), device.xp.arange(query_count), workload.k
        while len(pending):
            undecided, batch_size = [], self.get_batch_size(k)
            for start in range(0, len(pending), batch_size):
                rows = pending[start : start + batch_size]
                group = None if queries.group is None else take_rows(queries.group, rows)
                points = prepare_queries(index, data, workload, Queries(X=take_rows(queries.X, rows), group=group))
                lists = index.find_nearest(k, points)
                distances = convert_to_distances(index, lists.reduced.ravel()).reshape(-1, k)
                if points.group is not None:
                    distances = device.xp.where(points.group[:, None] < 0, np.inf, distances)
                labels[rows], is_final = choose_labels(device.xp, reachability, training_labels, lists.rows, distances)
                undecided.append(rows[~is_final])
            pending = device.xp.concatenate(undecided) if k < index.row_count else pending[:0]
            k = min(LIST_GROWTH * k, index.row_count)
        if device.compiled:  # NumPy's index is free to build, and a later call may repay kernels
            self.kept_index = index
        return labels


def make_predictor(rule: dict[str, Any], settings: Settings) -> HierarchyPredictor:
    """`rule` is from `HdbscanResult.collect_prediction_rule`."""
    return HierarchyPredictor(
        Reachability(**{name: rule[name] for name in Reachability._fields}),
        cores=rule["points"],
        core_rows=rule["rows"],
        core_labels=rule["labels"],
        core_groups=rule["group"],
        group_keys=rule["group_keys"],
        spec=Spec.from_plain_data(rule["spec"]),
        settings=settings,
    )


def choose_labels(
    xp: Any, reachability: Reachability, training_labels: Array, rows: Array, distances: Array
) -> tuple[Array, Array]:
    """Return each query's label among its listed rows, and whether no row beyond its list could change that."""
    min_samples, scaled_distances = reachability.min_samples, distances / reachability.alpha
    weights = xp.maximum(scaled_distances, reachability.core_distances[rows])
    own_core_distances = distances[:, min_samples - 2] if min_samples > 1 else xp.zeros(len(rows))
    weights = xp.maximum(weights, own_core_distances[:, None])
    best_weights = weights.min(axis=1)
    tied_distances = xp.where(weights == best_weights[:, None], distances, np.inf)
    best_distances, candidates = tied_distances.min(axis=1), training_labels[rows]
    is_winner = (tied_distances == best_distances[:, None]) & (candidates >= 0)
    labels = xp.where(is_winner, candidates, NOISE_RANK).min(axis=1)
    labels = xp.where(labels == NOISE_RANK, -1, labels)
    is_member = (best_weights <= reachability.max_weights[labels]) & (best_weights < np.inf)

    least_unlisted_weights = xp.maximum(scaled_distances[:, -1], own_core_distances)
    is_final = (least_unlisted_weights >= best_weights) & (distances[:, -1] > best_distances)
    least_weights = xp.minimum(least_unlisted_weights, best_weights)
    is_final |= (least_unlisted_weights == np.inf) | (least_weights > reachability.max_weights.max())
    return xp.where(is_member, labels, -1), is_final
