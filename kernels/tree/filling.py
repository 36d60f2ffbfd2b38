"""Fill the tree with coordinates and boxes."""

from numpy import inf, int32

from gpudbscan.kernels.rows import Rows, read_coordinate
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    distribute_range,
    load,
    maximum,
    minimum,
    prefetch,
    read_invariant,
    reduce_max,
    reduce_min,
    reduce_sum,
    select,
    store,
)
from gpudbscan.kernels.runtime.records import Float64s, Int64s, Record
from gpudbscan.kernels.runtime.variant import DTYPE_CODE, REAL
from gpudbscan.kernels.tree.layout import (
    NO_NODE,
    PREFETCH_SLOTS,
    Tree,
    finish_node,
    get_box_offset,
    get_dim,
    get_stride,
    get_valid_lane_mask,
)

NEAR_CLAMP_FRACTION = 0.75  # of `clamp_limit`. The host keeps every search radius below the remaining quarter


class TileSource(Record):
    rows: Rows
    has_keys: int  # if not, `Tree.rows` is filled already
    keys: Int64s  # sorted
    row_mask: int  # the bits of a key that hold its row
    is_centered: int
    center: Float64s  # if `is_centered`, it is subtracted from each point
    clamp_limit: float  # then each coordinate is clamped to this magnitude, which never increases a distance


def find_row(tree: Tree, source: TileSource, tile: int, lane: int) -> int:
    """Return the row that is `lane` points after a tile's first, or a valid row if there is none."""
    if source.has_keys:
        key_index = min(read_invariant(tree.first_child, tile) + lane, source.rows.row_count - 1)
        return read_invariant(source.keys, key_index) & source.row_mask
    return tree.rows[min(tile * LANES + lane, tree.tile_count * LANES - 1)]


def gather_tile(tree: Tree, source: TileSource, tile: int, point_count: int) -> None:
    rows, offset = source.rows, tile * get_stride(tree)
    for lane in distribute_range(0, point_count):
        later_row = find_row(tree, source, tile, lane + PREFETCH_SLOTS)
        prefetch(rows.data, later_row * rows.width * rows.itemsize)
        if get_dim(tree) > 3:
            prefetch(rows.data, (later_row + 1) * rows.width * rows.itemsize - 1)
    for lane in distribute_range(0, LANES):
        row = find_row(tree, source, tile, min(lane, point_count - 1) if source.has_keys else lane)
        tree.rows[tile * LANES + lane] = row
        for axis in range(get_dim(tree)):
            center = read_invariant(source.center, axis) if source.is_centered else 0.0
            tree.points[offset + axis * LANES + lane] = read_coordinate(rows, DTYPE_CODE, row, axis) - center


def fill_tile(tile: int, tree: Tree, source: TileSource) -> None:
    """Stage: gather a tile's rows and coordinates, and write its box."""
    rows, offset, box = source.rows, tile * get_stride(tree), get_box_offset(tree, tile)
    key_stop = tree.first_child[tile + 1] if tile + 1 < tree.tile_count else rows.row_count
    point_count = key_stop - tree.first_child[tile]
    # The branches are equal on purpose: in the first, the compiler removes these three tests from the inlined loops.
    if source.has_keys and not rows.scaled and rows.width == get_dim(tree):
        gather_tile(tree, source, tile, point_count)
    else:
        gather_tile(tree, source, tile, point_count)
    near_clamp, limit = False, REAL(source.clamp_limit)
    for axis in range(get_dim(tree)):
        values = load(tree.points, offset + axis * LANES)
        lower, upper = reduce_min(values), reduce_max(values)
        if maximum(-lower, upper) > REAL(NEAR_CLAMP_FRACTION) * limit:
            near_clamp = True
            store(tree.points, offset + axis * LANES, minimum(maximum(values, -limit), limit))
            lower, upper = minimum(maximum(lower, -limit), limit), minimum(maximum(upper, -limit), limit)
        tree.boxes[box + axis * LANES] = lower
        tree.boxes[box + get_stride(tree) + axis * LANES] = upper
    tree.child_counts[tile] = point_count
    tree.point_counts[tile] = point_count
    tree.near_clamp[tile] = near_clamp


def fill_nodes(leaf: int, tree: Tree, arrivals: Int64s) -> None:
    """Stage: write the box and point count of a leaf, and of each ancestor whose last child it completes."""
    node, stride = leaf, get_stride(tree)
    while node != NO_NODE:
        valid_mask, box = get_valid_lane_mask(tree, node), get_box_offset(tree, node)
        for axis in range(get_dim(tree)):
            offset = (node - tree.tile_count) * 2 * stride + axis * LANES
            lower = select(valid_mask, load(tree.boxes, offset), REAL(inf))
            upper = select(valid_mask, load(tree.boxes, offset + stride), REAL(-inf))
            store(tree.boxes, offset, lower)
            store(tree.boxes, offset + stride, upper)
            tree.boxes[box + axis * LANES] = reduce_min(lower)
            tree.boxes[box + stride + axis * LANES] = reduce_max(upper)
        child_point_counts = load(tree.point_counts, tree.first_child[node])
        tree.point_counts[node] = reduce_sum(select(valid_mask, child_point_counts, int32(0)))
        node = finish_node(tree, arrivals, node)
