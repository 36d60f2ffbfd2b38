"""A k-d tree whose leaves are cells with about equal row counts. Its splits only balance the work."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpudbscan.partitioned.proximity import Coordinates, PartitionSpace, compute_spreads


class Split(NamedTuple):
    """An internal node. Each child is a `Split` or a cell index."""

    axis: int
    threshold: float
    lower: "Split | int"  # for coordinates below `threshold`
    upper: "Split | int"


def build_kd_tree(
    space: PartitionSpace, sample: Coordinates, rows_per_cell: float, cell_indices: Iterator[int]
) -> Split | int:
    """Split until each cell has about `rows_per_cell` points of `sample`. Duplicate points stay in one cell."""
    cell_count = math.ceil(sample.shape[1] / rows_per_cell - 0.1)
    if cell_count <= 1 or not (spreads := compute_spreads(sample)).any():
        return next(cell_indices)
    with np.errstate(over="ignore", invalid="ignore"):
        axis = int(np.where(spreads > 0, np.nan_to_num(spreads / space.radii), -1).argmax())
    values = np.sort(sample[axis])
    quantile = values[len(values) * (cell_count // 2) // cell_count]
    second_distinct_value = values[np.searchsorted(values, values[0], "right")]  # keeps the lower child non-empty
    threshold = max(quantile, second_distinct_value)
    is_lower = sample[axis] < threshold
    return Split(
        axis=axis,
        threshold=threshold,
        lower=build_kd_tree(space, sample[:, is_lower], rows_per_cell, cell_indices),
        upper=build_kd_tree(space, sample[:, ~is_lower], rows_per_cell, cell_indices),
    )


def group_rows_by_cell(
    node: Split | int, coordinates: Coordinates, rows: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each cell that contains any of `rows`, with those rows in their original order."""
    if not len(rows):
        return
    if isinstance(node, Split):
        is_lower = coordinates[node.axis].take(rows) < node.threshold
        yield from group_rows_by_cell(node.lower, coordinates, rows.compress(is_lower))
        yield from group_rows_by_cell(node.upper, coordinates, rows.compress(~is_lower))
    else:
        yield node, rows


class FlatKdTree(NamedTuple):
    """The tree as arrays indexed by node, in the layout of `kernels.partitioned.routing.KdTree`."""

    root: int
    depth: int
    cell_count: int
    axes: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray


def count_cells(node: Split | int) -> int:
    return count_cells(node.lower) + count_cells(node.upper) if isinstance(node, Split) else 1


def flatten_kd_tree(tree: Split | int) -> FlatKdTree:
    cell_count = count_cells(tree)
    axes, thresholds = [0] * cell_count, [0.0] * cell_count
    children = [(cell, cell) for cell in range(cell_count)]

    def append_subtree(node: Split | int) -> tuple[int, int]:
        """Return the index and the depth of `node`."""
        if not isinstance(node, Split):
            return node, 0
        lower, lower_depth = append_subtree(node.lower)
        upper, upper_depth = append_subtree(node.upper)
        axes.append(node.axis)
        thresholds.append(node.threshold)
        children.append((lower, upper))
        return len(children) - 1, 1 + max(lower_depth, upper_depth)

    root, depth = append_subtree(tree)
    return FlatKdTree(
        root=root,
        depth=depth,
        cell_count=cell_count,
        axes=np.array(axes),
        thresholds=np.array(thresholds),
        children=np.array(children, np.int32),
    )
