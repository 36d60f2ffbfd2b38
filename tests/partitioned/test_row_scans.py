"""The scans over every row give the same result on every device, and the interior box excludes no halo point."""

from itertools import count

import numpy as np
import pytest

from gpudbscan.inputs.validation import CoreThreshold, Settings
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import resolve_metric
from gpudbscan.partitioned.context import FitContext
from gpudbscan.partitioned.kd_tree import Split, build_kd_tree
from gpudbscan.partitioned.partition import Partition
from gpudbscan.partitioned.proximity import PartitionSpace, choose_partition_space
from gpudbscan.partitioned.row_scans import find_rows_outside_box, sort_rows_by_cell
from tests.conftest import select_backend


def find_cell(node, point):
    while isinstance(node, Split):
        node = node.lower if point[node.axis] < node.threshold else node.upper
    return node


@pytest.mark.parametrize(("metric_name", "dtype"), [("euclidean", "f8"), ("cosine", "f4"), ("correlation", "u1")])
@pytest.mark.parametrize(
    "backend_name", ["numpy", "cpu-tree", "emulated-tree", pytest.param("gpu-tree", marks=pytest.mark.gpu)]
)
def test_scans_match_a_row_by_row_reference(backend_name, metric_name, dtype, request):
    rng = np.random.default_rng(0)
    row_count = 2500 if backend_name.startswith("emulated") else 40_000  # several runs; and several items
    X = rng.integers(1, 30, (row_count, 3)).astype(dtype)  # many coordinates equal a threshold
    points = Partition(X=X, ids=np.arange(row_count), group=rng.integers(2, size=row_count, dtype=np.int32))
    metric = resolve_metric(Spec(metric_name), X)
    context = FitContext(
        spec=Spec(metric_name),
        metric=metric,
        eps=0.1,
        min_samples=1,
        core_threshold=CoreThreshold(1),
        border="first",
        settings=Settings(device=select_backend(request, backend_name)["device"]),
        space=choose_partition_space(metric, 0.01, metric.prepare(X)._replace(group=points.group)),
        rows_per_worker=row_count,
    )
    coordinates = context.compute_coordinates(points).T
    tree = build_kd_tree(context.space, coordinates.T, row_count / 11, count())
    expected_cells = np.array([find_cell(tree, point) for point in coordinates])

    sorted_cells = sort_rows_by_cell(context, points, tree)
    assert len(sorted_cells.cells) >= 11
    np.testing.assert_array_equal(sorted_cells.order, np.argsort(expected_cells, kind="stable"))
    np.testing.assert_array_equal(sorted_cells.X, X[sorted_cells.order])
    np.testing.assert_array_equal(sorted_cells.row_counts, np.bincount(expected_cells))
    for cell, box in zip(sorted_cells.cells, sorted_cells.boxes, strict=True):
        members = coordinates[expected_cells == cell]
        np.testing.assert_array_equal(box, [members.min(axis=0), members.max(axis=0)])

    box = np.quantile(coordinates, [0.1, 0.9], axis=0, method="nearest")
    box[1, -1] = np.inf
    is_inside = [(box[0] < point).all() and (point < box[1]).all() for point in coordinates]
    assert any(is_inside)
    np.testing.assert_array_equal(
        find_rows_outside_box(context, points, box), np.flatnonzero(np.logical_not(is_inside))
    )


def test_the_interior_box_has_no_point_that_is_near_another_box():
    rng, interior_point_count = np.random.default_rng(0), 0
    coordinates = np.indices((13, 13)).reshape(2, -1).astype(np.float64)
    for _ in range(1000):
        space = PartitionSpace(columns=[0, 1], radii=np.ones(2), periods=rng.choice([0.0, 12.0], 2), p=2)
        bounds, *boxes = np.sort(rng.integers(13, size=(3, 2, 2)), axis=1).astype(np.float64)
        if (interior := space.compute_interior_box(bounds, boxes)) is not None:
            own = coordinates[:, ((bounds[0] <= coordinates.T) & (bounds[1] >= coordinates.T)).all(axis=1)]
            is_inside = ((interior[0] < own.T) & (interior[1] > own.T)).all(axis=1)
            interior_point_count += is_inside.sum()
            assert not any(is_inside[space.find_points_near_box(own, bounds, box)].any() for box in boxes)
    assert interior_point_count > 1000
