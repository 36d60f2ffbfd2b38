"""Count the rows of each cluster, and filter clusters by that count. Labels stay on their device."""

import numpy as np

from gpudbscan.index.base import Labeling
from gpudbscan.inputs.arrays import Array, get_array_module, is_on_gpu, use_device_of

MAX_GPU_BINCOUNT_BINS = 1024  # CuPy's `bincount` keeps hundreds of copies of its bins


def count_cluster_sizes(labels: Array, cluster_count: int) -> Array:
    """`cluster_count` may be an upper bound."""
    xp = get_array_module(labels)
    with use_device_of(labels):
        if xp is np or cluster_count < MAX_GPU_BINCOUNT_BINS:
            return xp.bincount(labels + 1, minlength=cluster_count + 1)[1:]
        sizes = xp.zeros(cluster_count + 1, np.int64)
        xp.add.at(sizes, labels + 1, 1)
        return sizes[1:]


def select_by_size(sizes: Array, min_cluster_size: int, max_cluster_size: int | None) -> Array:
    """Return the mask of the clusters that are kept."""
    kept_mask = sizes >= min_cluster_size
    return kept_mask if max_cluster_size is None else kept_mask & (sizes <= max_cluster_size)


def filter_clusters_by_size(labeling: Labeling, min_cluster_size: int, max_cluster_size: int | None) -> Labeling:
    """Smaller and larger clusters become noise, and the rest are renumbered in order."""
    labels, xp = labeling.labels, get_array_module(labeling.labels)
    # Reading the count would synchronize a GPU, so there the row count stands in for it.
    max_cluster_count = len(labels) if is_on_gpu(labels) else int(labeling.component_count)
    kept_mask = select_by_size(count_cluster_sizes(labels, max_cluster_count), min_cluster_size, max_cluster_size)
    new_numbers = xp.full(max_cluster_count + 1, -1, np.int64)  # noise indexes the last entry
    new_numbers[:-1] = xp.where(kept_mask, xp.cumsum(kept_mask) - 1, -1)
    labels = new_numbers[labels]
    selected_mask = labeling.selected_mask & (labels >= 0)
    return Labeling(labels=labels, selected_mask=selected_mask, component_count=kept_mask.sum())
