"""Turn a spanning tree's sorted edges into a dendrogram, and cut that at a weight.

Node i is the merge along edge i, so a parent has a higher number than its children. One more node, the last, is a root
of infinite weight. A *member* is a row, or `row_count + node`, as in SciPy's linkage matrices.
"""

from gpudbscan.kernels.runtime.lanes import prefetch
from gpudbscan.kernels.runtime.records import Bytes, Float64s, Int32s, Int64s, Record

PREFETCH_DISTANCE = 16  # edges or rows: about a cache miss's worth of work
ROWS_PER_ITEM = 4096  # rows per item of `attach_borders`
NOISE = -1


class Dendrogram(Record):
    """Connected merges of one weight act as one: the highest of them is the parent of all the others' children."""

    row_count: int
    weights: Float64s  # of each node, ascending
    sizes: Int32s  # the rows under each node
    parents: Int32s  # the node above each member

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy must not inherit the packed addresses of this one's arrays."""
        return Dendrogram, (self.row_count, self.weights, self.sizes, self.parents)


def find_set(links: Int32s, row: int) -> int:
    """Return the root row of a set, halving the path. A root's link is the complement of its set's member number."""
    while links[row] >= 0:
        parent = links[row]
        if links[parent] < 0:
            return parent
        links[row] = links[parent]
        row = links[parent]
    return row


def merge_edges(
    _: int, start: int, stop: int, tree: Dendrogram, edges: Int32s, links: Int32s, children: Int32s
) -> None:
    """Host stage: Kruskal's pass over edges `start` to `stop`. It writes each node's size and two children."""
    row_count, sizes = tree.row_count, tree.sizes
    for node in range(start, stop):
        ahead = min(node + PREFETCH_DISTANCE, stop - 1)
        prefetch(links, edges[2 * ahead])
        prefetch(links, edges[2 * ahead + 1])
        left_root, right_root = find_set(links, edges[2 * node]), find_set(links, edges[2 * node + 1])
        left, right = ~links[left_root], ~links[right_root]
        left_size = 1 if left < row_count else sizes[left - row_count]
        right_size = 1 if right < row_count else sizes[right - row_count]
        children[2 * node], children[2 * node + 1] = left, right
        sizes[node] = left_size + right_size
        if left_size < right_size:
            left_root, right_root = right_root, left_root
        links[left_root], links[right_root] = ~(row_count + node), left_root


def assign_parents(_: int, tree: Dendrogram, children: Int32s) -> None:
    """Host stage: write `tree.parents`, from the root down."""
    row_count, weights, parents = tree.row_count, tree.weights, tree.parents
    root = row_count - 1
    parents[row_count + root] = parents[row_count + root - 1] = root
    for node in range(root - 1, -1, -1):
        parent = parents[row_count + node]
        is_tied = weights[node + 1] == weights[node] and weights[parent] == weights[node]
        parents[children[2 * node]] = parents[children[2 * node + 1]] = parent if is_tied else node


def cut_dendrogram(
    _: int, tree: Dendrogram, node_count: int, included_mask: Bytes, top_nodes: Int32s, numbers: Int32s, labels: Int64s
) -> None:
    """Host stage: label the included rows by their components under the first `node_count` nodes; others are noise.

    Components are numbered by their lowest included rows. `numbers` starts as NOISE. No tie may span `node_count`.
    """
    row_count, parents, component_count = tree.row_count, tree.parents, 0
    for node in range(node_count - 1, -1, -1):
        parent = parents[row_count + node]
        top_nodes[node] = top_nodes[parent] if parent < node_count else node
    for row in range(row_count):
        if not included_mask[row]:
            labels[row] = NOISE
        elif parents[row] >= node_count:
            labels[row] = component_count
            component_count += 1
        else:
            top = top_nodes[parents[row]]
            if numbers[top] == NOISE:
                numbers[top] = component_count
                component_count += 1
            labels[row] = numbers[top]


class BorderSearch(Record):
    row_count: int
    k: int
    rows: Int32s  # the nearest lists, row_count x k
    reduced: Float64s
    reduced_eps: float


def attach_borders(item: int, search: BorderSearch, core_mask: Bytes, labels: Int64s) -> None:
    """Host stage: give each non-core row the lowest label of the cores within eps. Its list holds all of those."""
    for row in range(item * ROWS_PER_ITEM, min((item + 1) * ROWS_PER_ITEM, search.row_count)):
        if core_mask[row]:
            continue
        label = NOISE
        for entry in range(row * search.k, (row + 1) * search.k):
            if search.reduced[entry] > search.reduced_eps:
                break
            neighbor = search.rows[entry]
            if core_mask[neighbor] and (label == NOISE or labels[neighbor] < label):
                label = labels[neighbor]
        labels[row] = label
