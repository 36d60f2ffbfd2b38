"""The two traversals that every search uses: top-down, and bottom-up from the query's own leaf.

A search supplies a *visitor*, `visit_node(search, context, state, node)`, which is called for each node whose box is
within reach. At a leaf it handles the tiles itself, and returns 0. At any other node it returns the mask of the
children that may be entered. `context` is the search's read-only argument. `state` comes from `make_state`, and has at
least these fields, which the visitor may change:

    query_item    the item of `search.queries` whose box is searched from
    max_distance  the reduced distance beyond which boxes are skipped; finite
    pending_mask  the traversal ends once this is 0
"""

from collections.abc import Callable
from typing import Any

from gpudbscan.kernels.masks import make_lane_mask
from gpudbscan.kernels.runtime.binding import copy_function
from gpudbscan.kernels.runtime.lanes import Mask, ballot, find_first_lane, read_invariant, to_index, to_mask
from gpudbscan.kernels.tree.layout import get_lane_in_parent, get_parent
from gpudbscan.kernels.tree.search import Search, compute_child_distances

ALL_CHILDREN = 2**32 - 1
visit_node: Any = None  # set in each copy of `traverse_top_down`


def traverse_top_down(search: Search, context: Any, state: Any, top: int, top_mask: Mask) -> None:
    """Visit the children `top_mask` of `top` and their descendants, depth first. The sentinel is the top of all.

    It keeps no stack: after a subtree it tests the parent's later children again.
    """
    tree, parent, child_mask = search.tree, top, top_mask
    while state.pending_mask:
        if child_mask:
            node = to_index(read_invariant(tree.first_child, parent) + find_first_lane(child_mask))
            child_mask &= child_mask - 1
            allowed_mask = visit_node(search, context, state, node)
            if not allowed_mask:
                continue
            if parent == top:
                top_mask = child_mask
            parent = node
        elif parent == top:
            return
        else:
            allowed_mask = to_mask(ALL_CHILDREN - 1) << get_lane_in_parent(tree, parent)
            parent = get_parent(tree, parent)
            if parent == top:
                child_mask = top_mask
                continue
        child_mask = allowed_mask & ballot(
            compute_child_distances(search, state.query_item, parent) <= state.max_distance
        )


def traverse_bottom_up(search: Search, context: Any, state: Any, start: int) -> None:
    """Visit the subtree of the node `start`, and then the rest of each ancestor's, nearest ancestor first."""
    tree, visited = search.tree, to_index(start)
    child_mask = make_lane_mask(get_lane_in_parent(tree, visited))
    top = get_parent(tree, visited)
    while True:
        traverse_top_down(search, context, state, top, child_mask)
        if not state.pending_mask or visited == tree.root:
            return
        top = get_parent(tree, visited)
        child_mask = ballot(compute_child_distances(search, state.query_item, top) <= state.max_distance)
        child_mask &= ~make_lane_mask(get_lane_in_parent(tree, visited))
        visited = top


def make_top_down_traversal(visitor: Callable[..., Mask]) -> Callable[..., None]:
    """Return `traverse_top_down` with `visitor` inlined."""
    return copy_function(traverse_top_down, f"top_down_{visitor.__name__}", {"visit_node": visitor})


def make_bottom_up_traversal(visitor: Callable[..., Mask]) -> Callable[..., None]:
    """Return `traverse_bottom_up` with `visitor` inlined."""
    replacements = {"traverse_top_down": make_top_down_traversal(visitor)}
    return copy_function(traverse_bottom_up, f"bottom_up_{visitor.__name__}", replacements)
