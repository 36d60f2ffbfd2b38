"""DBSCAN over a neighbor index: find the cores, link them, number the clusters, attach the borders."""

from typing import NamedTuple

from gpudbscan.algorithms.cluster_sizes import filter_clusters_by_size
from gpudbscan.index.base import Components, Labeling, NeighborIndex, NeighborPredicate, Selection
from gpudbscan.inputs.arrays import Array
from gpudbscan.inputs.validation import CoreThreshold


class ClusteringParameters(NamedTuple):
    min_samples: int
    core_threshold: CoreThreshold
    border: str = "first"
    min_cluster_size: int = 1
    max_cluster_size: int | None = None


class Clusters(NamedTuple):
    labels: Array
    core_mask: Array
    cluster_count: int


def run_dbscan(index: NeighborIndex, predicate: NeighborPredicate, parameters: ClusteringParameters) -> Clusters:
    core_state = find_cores(index, predicate, parameters.core_threshold)
    components = link_cores(index, core_state)
    labeling = label_clusters(index, components, attach_borders=parameters.border == "first")
    del core_state, components  # the next steps reuse their memory
    if parameters.border == "nearest":
        labeling = attach_to_nearest_cores(index, predicate, labeling)
    if parameters.min_cluster_size > 1 or parameters.max_cluster_size is not None:
        labeling = filter_clusters_by_size(labeling, parameters.min_cluster_size, parameters.max_cluster_size)
    labels, core_mask, cluster_count = labeling
    return Clusters(labels=labels, core_mask=core_mask, cluster_count=int(cluster_count))


def find_cores(index: NeighborIndex, predicate: NeighborPredicate, core_threshold: CoreThreshold) -> Selection:
    index.device.progress.begin("find cores")
    return index.select_by_weight(predicate, core_threshold)


def link_cores(index: NeighborIndex, core_state: Selection) -> Components:
    index.device.progress.begin("link cores")
    return index.connect_selected(core_state)


def label_clusters(index: NeighborIndex, components: Components, attach_borders: bool) -> Labeling:
    index.device.progress.begin("number clusters")
    numbering = index.number_components(components)
    index.device.progress.begin("attach borders")
    return index.label_points(numbering, label_adjacent=attach_borders)


def attach_to_nearest_cores(index: NeighborIndex, predicate: NeighborPredicate, labeling: Labeling) -> Labeling:
    """In `labeling`, only the cores have labels."""
    cores = index.prepare_targets(labeling.labels)
    return labeling._replace(labels=index.assign(predicate, cores, queries=None, nearest_only=True))
