"""Link the cores of different tiles, in rounds by the height of their lowest common ancestor.

After each round every item gets its representative, so the next round skips whole subtrees that are in one set already.
An item of these stages is a *leaf part*: a leaf's tiles are split into `2 ** part_bits` equal ranges.
"""

from typing import Any, NamedTuple

from numpy import int32

from gpudbscan.kernels.masks import make_lane_mask, make_prefix_mask
from gpudbscan.kernels.runtime.lanes import (
    LANES,
    LANES_ARE_THREADS,
    Lanes,
    Mask,
    atomic_load,
    ballot,
    broadcast_lane,
    count_arrival,
    find_first_lane,
    find_last_lane,
    get_lane_value,
    get_own_lanes,
    lane_atomic_load,
    lane_atomic_store,
    load,
    make_state,
    make_uniform,
    popcount,
    prevent_hoisting,
    read_invariant,
    reduce_partial_masks,
    replace_lane,
    splat,
    sync_lanes,
    to_index,
    to_mask,
)
from gpudbscan.kernels.runtime.records import Bytes, Int64s
from gpudbscan.kernels.runtime.variant import REAL
from gpudbscan.kernels.tree.cores import EMPTY, MIXED, ClusterState
from gpudbscan.kernels.tree.layout import (
    NO_NODE,
    Tree,
    finish_node,
    get_lane_in_parent,
    get_parent,
    get_valid_lane_mask,
)
from gpudbscan.kernels.tree.search import (
    Search,
    find_near_children,
    find_neighbors,
    find_queries_near_child,
    get_accept_threshold,
    is_aborted,
)
from gpudbscan.kernels.tree.traversal import make_top_down_traversal
from gpudbscan.kernels.union_find import advance_union, find_root, union


class LinkState(NamedTuple):
    query_item: int  # the leaf, or its one tile if the part has no other
    max_distance: float
    pending_mask: Mask  # the part's tiles that have cores
    leaf: int
    # On a GPU a union is a chain of dependent memory accesses, so edges are buffered and then joined one per lane.
    edge_count: int
    edge_sources: Lanes
    edge_targets: Lanes


def get_leaf_part(tree: Tree, item: int, part_bits: int) -> tuple[int, Mask]:
    """Return an item's leaf, and the mask of its tiles in that leaf."""
    leaf, part = to_index(tree.tile_count + (item >> part_bits)), item & (1 << part_bits) - 1
    tile_count = read_invariant(tree.child_counts, leaf)
    start, stop = tile_count * part >> part_bits, tile_count * (part + 1) >> part_bits
    return leaf, make_prefix_mask(stop) ^ make_prefix_mask(start)


def find_item_root(clusters: ClusterState, item: int) -> int:
    """Return, for each lane, the root of the one set that holds all of an item's cores, or MIXED, or EMPTY."""
    representative = lane_atomic_load(clusters.representatives, item)
    if representative < 0:
        return representative
    root = find_root(clusters.parents, representative)
    if root != representative:
        lane_atomic_store(clusters.representatives, item, root)
    return root


def find_connected_lanes(clusters: ClusterState, tile: int, representative: int, lane_mask: Mask) -> tuple[Mask, int]:
    """Return the first core of `lane_mask` with those that are known to be in its set, and a member of that set.

    In a MIXED tile, those are the cores that share its parent. A stale read only finds fewer. The member is that
    parent, because halving a core's own path would separate it from the others.
    """
    if representative >= 0:
        return lane_mask, representative
    parent = atomic_load(clusters.parents, tile * LANES + find_first_lane(lane_mask))
    connected_mask = ballot(load(clusters.parents, tile * LANES) == parent) | -lane_mask
    if parent >> 5 == tile:
        connected_mask |= make_lane_mask(parent & LANES - 1)
    return lane_mask & connected_mask, parent


def join_buffered_edges(tree: Tree, clusters: ClusterState, state: Any) -> None:
    """The lanes step together: after a per-lane loop over atomics, the assembler treats the warp as divergent."""
    if not LANES_ARE_THREADS:
        return
    while state.edge_count:
        edge_mask = make_prefix_mask(state.edge_count) & ballot(state.edge_sources != state.edge_targets)
        for lane in get_own_lanes(edge_mask):
            source, target = get_lane_value(state.edge_sources, lane), get_lane_value(state.edge_targets, lane)
            state.edge_sources, state.edge_targets, _ = advance_union(clusters.parents, tree.rows, source, target)
        if not edge_mask & ballot(state.edge_sources != state.edge_targets):
            state.edge_count = 0


def add_edge(tree: Tree, clusters: ClusterState, state: Any, source: int, target: int) -> None:
    if LANES_ARE_THREADS:
        state.edge_sources = replace_lane(state.edge_sources, state.edge_count, source)
        state.edge_targets = replace_lane(state.edge_targets, state.edge_count, target)
        state.edge_count += 1
        if state.edge_count == LANES:
            join_buffered_edges(tree, clusters, state)
    else:
        union(clusters.parents, tree.rows, source, target)


def remove_connected_children(clusters: ClusterState, item: int, first_child: int, child_mask: Mask) -> Mask:
    """Return those of the items `first_child + child_mask` that are not in one set with `item`."""
    root = make_uniform(find_item_root(clusters, item))
    if root < 0:
        return child_mask
    representatives = load(clusters.representatives, first_child)
    child_mask &= ballot(representatives != root)
    stale_mask = child_mask & ballot(representatives >= 0)
    while stale_mask:  # move the representatives one step towards their roots, in all lanes together
        connected_mask = moved_mask = to_mask(0)
        for lane in get_own_lanes(stale_mask):
            representative = lane_atomic_load(clusters.representatives, first_child + lane)
            parent = lane_atomic_load(clusters.parents, representative)
            if parent != representative:
                lane_atomic_store(clusters.representatives, first_child + lane, parent)
                moved_mask |= make_lane_mask(lane)
            if parent == root:
                connected_mask |= make_lane_mask(lane)
        child_mask ^= reduce_partial_masks(connected_mask)
        stale_mask = child_mask & reduce_partial_masks(moved_mask)
    return child_mask


def link_tile_to_leaf(
    search: Search, clusters: ClusterState, state: Any, tile: int, leaf: int, tile_mask: Mask
) -> None:
    """Link a tile's cores with those of the tiles `tile_mask` of `leaf`. One edge between two sets is enough."""
    tree, first_tile = search.tree, read_invariant(search.tree.first_child, leaf)
    core_mask, representative = (
        to_mask(read_invariant(clusters.core_masks, tile)),
        atomic_load(clusters.representatives, tile),
    )
    accept_threshold, may_be_connected = get_accept_threshold(search, tile), leaf != state.leaf
    single_set_mask = ballot(load(clusters.representatives, first_tile) >= 0) if representative >= 0 else to_mask(0)
    while tile_mask:
        if may_be_connected and tile_mask & single_set_mask:
            join_buffered_edges(tree, clusters, state)
            tile_mask, may_be_connected = remove_connected_children(clusters, tile, first_tile, tile_mask), False
            continue
        target_lane = find_last_lane(tile_mask)  # the nearest in key order
        tile_mask ^= make_lane_mask(target_lane)
        target_tile = to_index(first_tile + target_lane)
        near_mask = core_mask & find_queries_near_child(search, prevent_hoisting(tile), leaf, target_lane)
        if not near_mask:
            continue
        target_representative = atomic_load(clusters.representatives, target_tile)
        while near_mask:
            query_mask, member = find_connected_lanes(clusters, tile, representative, near_mask)
            near_mask ^= query_mask
            target_mask = to_mask(read_invariant(clusters.core_masks, target_tile))
            if representative < 0 <= target_representative and popcount(query_mask) > 2:
                is_connected = find_root(clusters.parents, member) == find_item_root(clusters, target_tile)
                if ballot(splat(int32(is_connected)) != 0):
                    continue
            while query_mask and target_mask:
                lane = find_first_lane(query_mask)
                query_mask &= query_mask - 1
                neighbor_mask = find_neighbors(search, tile, accept_threshold, lane, target_tile, target_mask)
                while neighbor_mask:
                    later_mask = target_mask & -(neighbor_mask & -neighbor_mask)
                    linked_mask, target = find_connected_lanes(clusters, target_tile, target_representative, later_mask)
                    add_edge(tree, clusters, state, member, target)
                    target_mask &= ~linked_mask
                    neighbor_mask &= ~linked_mask
                    may_be_connected = True


def link_to_node(search: Search, clusters: ClusterState, state: Any, node: int) -> Mask:
    """The visitor. Within the part's own leaf, a tile is linked with the earlier tiles."""
    tree, first_child = search.tree, read_invariant(search.tree.first_child, node)
    representatives = load(clusters.representatives, first_child)
    child_mask, query_mask = ballot(representatives != EMPTY), state.pending_mask
    first_tile = read_invariant(tree.first_child, state.leaf)
    if node != state.leaf:
        root = make_uniform(find_item_root(clusters, state.query_item))
        if root >= 0:
            if root == make_uniform(find_item_root(clusters, node)):
                return to_mask(0)
            child_mask &= ballot(representatives != root)
        if node >= to_index(tree.leaf_stop):
            return child_mask
        if state.query_item == state.leaf:
            query_mask &= find_near_children(search, node, state.leaf)
    while query_mask:
        lane = find_first_lane(query_mask)
        query_mask &= query_mask - 1
        tile = to_index(first_tile + lane)
        tile_mask = child_mask & find_near_children(search, tile, node)
        if node == state.leaf:
            tile_mask &= make_lane_mask(lane) - 1
        if tile_mask:
            link_tile_to_leaf(search, clusters, state, tile, node, tile_mask)
            if node != state.leaf and query_mask:
                query_mask = remove_connected_children(clusters, node, first_tile, query_mask)
    return to_mask(0)


traverse_linking = make_top_down_traversal(link_to_node)


def link_subtrees(item: int, search: Search, clusters: ClusterState, part_bits: int, height: int, stop: int) -> None:
    """Stage: link a leaf part with the earlier items whose lowest common ancestor with it is at a height in a range.

    Height 0 is the leaf itself, and the range is from `height` to `stop`.
    """
    tree = search.tree
    leaf, tile_mask = get_leaf_part(tree, item, part_bits)
    first_tile = read_invariant(tree.first_child, leaf)
    tile_mask &= ballot(load(clusters.representatives, first_tile) != EMPTY)
    if not tile_mask or is_aborted(search):
        return
    state = make_state(
        LinkState(
            query_item=leaf if tile_mask & tile_mask - 1 else to_index(first_tile + find_first_lane(tile_mask)),
            max_distance=REAL(search.reject_threshold),
            pending_mask=tile_mask,
            leaf=leaf,
            edge_count=to_index(0),
            edge_sources=splat(int32(0)),
            edge_targets=splat(int32(0)),
        )
    )
    for current_height in range(to_index(height), to_index(stop)):
        ancestor = leaf
        for _ in range(to_index(current_height - 1)):
            ancestor = get_parent(tree, ancestor)
        top, child_mask = get_parent(tree, ancestor), make_lane_mask(get_lane_in_parent(tree, ancestor))
        if current_height:
            first_child = read_invariant(tree.first_child, top)
            child_mask = (child_mask - 1) & find_near_children(search, state.query_item, top)
            if child_mask:
                child_mask &= ballot(load(clusters.representatives, first_child) != EMPTY)
        traverse_linking(search, clusters, state, top, child_mask)
    join_buffered_edges(tree, clusters, state)


def flatten_tile(tree: Tree, clusters: ClusterState, tile: int, marks_roots: int, root_flags: Bytes) -> None:
    """Point each core of a MIXED tile at its root, and give the tile a representative if there is only one."""
    core_mask = to_mask(read_invariant(clusters.core_masks, tile))
    for lane in get_own_lanes(core_mask):
        slot = tile * LANES + lane
        root = find_root(clusters.parents, lane_atomic_load(clusters.parents, slot))
        lane_atomic_store(clusters.parents, slot, root)  # no root changes in this launch
        if marks_roots and root == slot:
            root_flags[tree.rows[slot]] = 1
    roots = load(clusters.parents, tile * LANES)
    first_root = broadcast_lane(roots, find_first_lane(core_mask))
    if not core_mask & ballot(roots != first_root):
        clusters.representatives[tile] = first_root


def update_representatives(
    item: int, search: Search, clusters: ClusterState, part_bits: int, arrivals: Int64s, marks_roots: int, flags: Bytes
) -> None:
    """Stage, after each round: recompute the representatives, bottom-up. If `marks_roots`, flag each root's row."""
    if is_aborted(search):
        return
    tree = search.tree
    node, tile_mask = get_leaf_part(tree, item, part_bits)
    first_tile = read_invariant(tree.first_child, node)
    representatives = load(clusters.representatives, first_tile)
    mixed_mask = tile_mask & ballot(representatives == MIXED)
    for lane in get_own_lanes(tile_mask & ballot(representatives >= 0)):
        root = find_item_root(clusters, first_tile + lane)
        if marks_roots and root >> 5 == first_tile + lane:
            flags[tree.rows[root]] = 1
    sync_lanes()
    while mixed_mask:
        flatten_tile(tree, clusters, to_index(first_tile + find_first_lane(mixed_mask)), marks_roots, flags)
        mixed_mask &= mixed_mask - 1
    sync_lanes()
    if part_bits:
        if count_arrival(arrivals, node - tree.tile_count) < 1 << part_bits:
            return
        arrivals[node - tree.tile_count] = 0
    while node != NO_NODE:
        representatives = load(clusters.representatives, tree.first_child[node])
        child_mask, representative = get_valid_lane_mask(tree, node) & ballot(representatives != EMPTY), int32(EMPTY)
        if child_mask:
            representative = broadcast_lane(representatives, find_first_lane(child_mask))
        clusters.representatives[node] = (
            MIXED if child_mask & ballot(representatives != representative) else representative
        )
        node = finish_node(tree, arrivals, node)
