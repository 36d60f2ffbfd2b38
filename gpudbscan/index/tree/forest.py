"""Run the rounds of Borůvka's algorithm on the tree, with three launches and one synchronization each."""

import math

import numpy as np

from gpudbscan.index.spanning import Edges, NearestLists
from gpudbscan.index.tree.search import EDGE_COUNT, RECHECK_COUNT, STATUS_SIZE, PreparedSearch
from gpudbscan.index.tree.tiling import Tiling
from gpudbscan.inputs.arrays import to_host
from gpudbscan.kernels.tree import forest as stages
from gpudbscan.kernels.tree.forest import Forest, ListedNeighbors, RowIdentity
from gpudbscan.kernels.tree.forest_search import find_lightest_edges
from gpudbscan.metrics.metric import Points


def start_forest(tiling: Tiling, search: PreparedSearch, points: Points, lists: NearestLists) -> Forest:
    """Return the forest after the first round, which `lists` decide."""
    device, tree, variant = tiling.device, search.record.tree, search.variant
    forest = Forest(
        floors=tiling.allocate_per_slot(np.float64),
        lane_floors=tiling.allocate_per_slot(np.dtype(variant.real).type),
        lower_bounds=tiling.allocate_per_slot(np.float64),
        targets=tiling.allocate_per_slot(np.int32),
        candidate_masks=device.empty(len(tiling.tiles), np.uint32),
        components=tiling.allocate_per_slot(np.int32),
        parents=tiling.allocate_per_slot(np.int32),
        best_weights=tiling.allocate_per_slot(np.float64),
        item_components=tiling.allocate_per_item(np.int32),
        item_floors=tiling.allocate_per_item(np.dtype(variant.real).type),
        edge_count=search.status[EDGE_COUNT:],
        edge_left=device.empty(tiling.row_count, np.int32),
        edge_right=device.empty(tiling.row_count, np.int32),
        edge_weights=device.empty(tiling.row_count, np.float64),
    )
    listed = ListedNeighbors(
        k=lists.rows.shape[1],
        rows=device.xp.ascontiguousarray(lists.rows, np.int32),
        reduced=device.xp.ascontiguousarray(lists.reduced),
        slots=device.empty(tiling.row_count, np.int32),
    )
    raw_rows = points.X if points.raw_rows is None else points.raw_rows
    identity = RowIdentity(
        data=raw_rows,
        row_bytes=raw_rows.shape[1] * raw_rows.itemsize,
        has_groups=points.group is not None,
        groups=points.group,
    )
    device.launch(stages.gather_floors, tiling.tiles, tree, forest, listed, identity, variant=variant, work=0.3)
    device.launch(stages.link_listed_neighbors, tiling.tiles, tree, forest, listed, variant=variant, work=1)
    return forest


def build_forest(
    tiling: Tiling, search: PreparedSearch, points: Points, lists: NearestLists, tile_work: float
) -> Edges:
    """Return a minimum spanning forest. It is incomplete if the search's rechecks exceed their budget."""
    device, tree, variant, row_count = tiling.device, search.record.tree, search.variant, tiling.row_count
    forest, previous_count = start_forest(tiling, search, points, lists), -1
    while True:
        status = to_host(search.status[:STATUS_SIZE]).tolist()
        recheck_count, edge_count = status[RECHECK_COUNT], status[EDGE_COUNT]
        if edge_count in (previous_count, row_count - 1) or recheck_count > search.record.recheck_budget:
            break
        # A round divides the number of components by about 4.
        previous_count, component_count = edge_count, row_count - edge_count
        device.progress.narrow(*(1 - math.log(max(1, component_count / divisor), row_count) for divisor in (1, 4)))
        device.launch(stages.update_components, tiling.leaves, tree, forest, search.arrivals, variant=variant, work=2)
        device.launch(find_lightest_edges, tiling.tiles, search.record, forest, variant=variant, work=2 * tile_work)
        device.launch(stages.merge_components, tiling.tiles, tree, forest, variant=variant, work=0.03)
    return Edges(
        left=forest.edge_left[:edge_count],
        right=forest.edge_right[:edge_count],
        reduced=forest.edge_weights[:edge_count],
    )
