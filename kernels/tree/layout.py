"""The tree's layout: runs of up to 32 points in key order are *tiles*, and runs of up to 32 tight boxes are *nodes*.

Tiles and nodes are *items*, numbered level by level with the tiles first and the root last. A *leaf* is a node whose
children are tiles. A sentinel, `root + 1`, has the root as its only child. A point's *slot* is `tile * 32 + lane`.

A tile's unused lanes repeat its last point, so they never widen a box. A node's unused lanes hold empty boxes, which
are infinitely far from everything.
"""

from gpudbscan.kernels.masks import make_prefix_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    Mask,
    count_arrival,
    load,
    read_invariant,
    reduce_sum,
    select,
    to_index,
)
from gpudbscan.kernels.runtime.records import Bytes, Int32s, Int64s, Reals, Record, Untyped
from gpudbscan.kernels.runtime.variant import DIM

NO_NODE = -1
PREFETCH_SLOTS = 2 * LANES  # how far ahead a gather or scatter prefetches


class Tree(Record):
    dim: int
    tile_count: int
    leaf_stop: int  # the first item above the leaves
    root: int
    first_child: Int32s  # of a node. For a tile: the index of its first sorted key
    child_counts: Int32s  # of a node. For a tile: its number of points
    point_counts: Int32s  # under each item
    positions: Int32s  # of each item among the nodes' lanes: (parent - tile_count) * 32 + lane
    rows: Int32s  # of each slot
    near_clamp: Bytes  # for each tile: whether a neighbor of its points may have clamped coordinates
    points: Reals  # tile_count x dim x 32
    boxes: Reals  # (nodes + 1) x 2 x dim x 32: the lower and then the upper bounds of each node's children
    times: Untyped = None  # if TIME: of each slot
    time_ranges: Untyped = None  # if TIME, (nodes + 1) x 2 x 32: the first and the last times of each node's children


def get_dim(tree: Tree) -> int:
    return DIM if DIM else tree.dim


def get_stride(tree: Tree) -> int:
    """Return the elements in a tile of `points`, which is also the distance from a lower bound to its upper bound."""
    return (DIM if DIM else tree.dim) * LANES


def get_valid_lane_mask(tree: Tree, item: int) -> Mask:
    """Return the lanes that an item's points or children occupy."""
    return make_prefix_mask(read_invariant(tree.child_counts, item))


def get_parent(tree: Tree, item: int) -> int:
    return to_index(tree.tile_count + (read_invariant(tree.positions, item) >> 5))


def get_lane_in_parent(tree: Tree, item: int) -> int:
    return to_index(read_invariant(tree.positions, item) & LANES - 1)


def get_box_offset(tree: Tree, item: int) -> int:
    """Return the index in `boxes` of an item's lower bound on the first axis."""
    position = read_invariant(tree.positions, item)
    return (position >> 5) * (2 * get_stride(tree)) + (position & LANES - 1)


def finish_node(tree: Tree, arrivals: Int64s, node: int) -> int:
    """Report that `node` is computed. Return its parent if all of that parent's children now are, and else NO_NODE.

    This lets one launch compute all levels bottom-up. `arrivals` has a counter for each node, which is 0 between
    launches.
    """
    parent = get_parent(tree, node)
    if node == tree.root or count_arrival(arrivals, parent - tree.tile_count) < tree.child_counts[parent]:
        return to_index(NO_NODE)
    arrivals[parent - tree.tile_count] = 0
    return parent


def sum_prefix(counts: Int32s, length: int) -> int:
    """Sum the first `length` elements of `counts`, which has 32 elements of padding. The sum must fit an int32."""
    remainder = length & LANES - 1
    sums = select(make_prefix_mask(remainder), load(counts, length - remainder), 0)
    for start in range(0, length - remainder, LANES):
        sums = sums + load(counts, start)
    return reduce_sum(sums)
