"""A lock-free union-find that many lanes modify at once. Each lane works on its own members.

A set's root is its member with the lowest `priority`, whatever the order of the unions. Only a root's parent is ever
swapped, and only to a member with a lower `priority`, so there are no cycles and a stale parent is still an ancestor.
"""

from gpudbscan.kernels.runtime.lanes import lane_atomic_load, lane_atomic_store, lane_compare_and_swap
from gpudbscan.kernels.runtime.records import Int32s


def find_root(parents: Int32s, member: int) -> int:
    """Return the root of a member's set, with path halving. Lanes that start at one member may find different roots."""
    parent = lane_atomic_load(parents, member)
    while parent != member:
        grandparent = lane_atomic_load(parents, parent)
        if grandparent == parent:
            break
        lane_atomic_store(parents, member, grandparent)
        member, parent = grandparent, lane_atomic_load(parents, grandparent)
    return parent


def advance_union(parents: Int32s, priority: Int32s, a: int, b: int) -> tuple[int, int, bool]:
    """In a per-lane loop: take one step of a union.

    Return members of the two sets, equal once they are merged, and whether this step merged them.
    """
    a_parent, b_parent = lane_atomic_load(parents, a), lane_atomic_load(parents, b)
    a_next, b_next = lane_atomic_load(parents, a_parent), lane_atomic_load(parents, b_parent)
    if a_next != a_parent:
        lane_atomic_store(parents, a, a_next)
    if b_next != b_parent:
        lane_atomic_store(parents, b, b_next)
    if a_next != a_parent or b_next != b_parent or a_next == b_next:
        return a_next, b_next, False
    child, root = (b_next, a_next) if priority[a_next] < priority[b_next] else (a_next, b_next)
    has_merged = lane_compare_and_swap(parents, child, child, root)
    return (root if has_merged else child), root, has_merged


def union(parents: Int32s, priority: Int32s, a: int, b: int) -> bool:
    """In a per-lane loop: merge the sets of `a` and `b`, and return False if they were one set already."""
    has_merged = False
    while a != b:
        a, b, has_merged = advance_union(parents, priority, a, b)
    return has_merged
