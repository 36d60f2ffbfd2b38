"""The tree index's memory estimates, which are checked before the tree is built."""

from gpudbscan.devices.base import Device
from gpudbscan.index.tree.nearest import estimate_item_bytes, get_item_count
from gpudbscan.index.workload import Workload
from gpudbscan.kernels.runtime.lanes import LANES

TARGET_BYTES_PER_ROW = 16  # the labels before `assign`, and an int32 per slot in tiles that are half full
FOREST_BYTES_PER_ROW = 92  # 20, and for each slot of half-full tiles 44, less the 8 of a fit's components


def estimate_fit_bytes(row_count: int, axis_count: int, weighted: bool = False) -> float:
    """Return the worst-case working memory of a tree and its components: float64 lanes, and tiles half full."""
    return 2 * row_count * (8.6 * axis_count + 14 + 8 * weighted) + row_count + axis_count * 65_536


def estimate_tree_bytes(device: Device, row_count: int, axis_count: int, workload: Workload) -> float:
    """Return an upper bound on the working memory of every query in `workload`."""
    size = estimate_fit_bytes(row_count + workload.query_count, axis_count, workload.is_weighted)
    if workload.assigns_own_points:
        size += TARGET_BYTES_PER_ROW * row_count
    if workload.k:
        item_count = get_item_count(device, 2 * (workload.query_count or row_count) // LANES + 1, workload.k)
        size += item_count * estimate_item_bytes(workload.k)
    if workload.keeps_lists and not workload.query_count:
        size += FOREST_BYTES_PER_ROW * row_count
    return size
