"""A search of the tree as the host holds it: the kernels' record, and the words that they report in."""

from typing import NamedTuple

from gpudbscan.index.base import NeighborPredicate
from gpudbscan.inputs.arrays import Array
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.kernels.tree.search import Search

RECHECK_COUNT, COMPONENT_COUNT, EDGE_COUNT, STATUS_SIZE = range(4)  # the words that the host reads after a query


class PreparedSearch(NamedTuple):
    predicate: NeighborPredicate
    record: Search
    variant: Variant  # of the coordinates that `record` refers to
    status: Array  # STATUS_SIZE words, followed by `arrivals`
    arrivals: Array  # for `layout.finish_node`
