"""The parity check: before its first use, each kind of index on a GPU must reproduce NumPy's result on a small input.

A pass is recorded for the GPU, the kind of index, the query and the version of the kernels. Only the queries of the
caller's workload are checked, with its dtype and column count, so the check mostly runs kernels that it needs anyway.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.devices import cache, process_state
from gpudbscan.devices.base import Device
from gpudbscan.devices.context import ExecutionContext
from gpudbscan.devices.cpu import NUMPY_CPU
from gpudbscan.devices.cuda import Cuda
from gpudbscan.errors import GpuError
from gpudbscan.index.base import NeighborIndex, NeighborPredicate
from gpudbscan.index.dense.dense_index import DenseIndex
from gpudbscan.index.dense.filter_check import satisfies_filter_error_bound
from gpudbscan.index.dense.numpy_generators import NumpyNormGenerator
from gpudbscan.index.dense.product_generator import ProductGenerator
from gpudbscan.index.projection import find_pca_basis
from gpudbscan.index.tree.tree_index import TreeIndex
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import to_host
from gpudbscan.inputs.times import encode_times
from gpudbscan.inputs.validation import CoreThreshold
from gpudbscan.metrics.metric import Metric, Points

INDEX_NAMES = TreeIndex.name, DenseIndex.name
TREE_ROW_COUNT, DENSE_ROW_COUNT = 1500, 600  # enough for three levels, and for three blocks
MAX_TREE_COLUMN_COUNT = 4  # all wider inputs use the same kernels
DENSE_COLUMN_COUNT = 36  # more than two steps of the filter, and no multiple of one
ROWS_PER_CLUSTER, MIN_SAMPLES = 50, 6
TIME_VALUE_COUNT, TIME_EPS = 7, 2  # so that about half the pairs are within the threshold, and many exactly at it


class ParityCheck(NamedTuple):
    subject: str  # a key of `QUERIES`
    time_dtype: str | None = None  # of `Times.values`, if the points have times


def make_test_points(row_count: int, column_count: int, dtype: Any) -> tuple[np.ndarray, float]:
    """Return integers that fit any dtype, and a reduced eps at which they have ties, borders and noise."""
    rng, cluster_count = np.random.default_rng(0), row_count // ROWS_PER_CLUSTER
    centers = rng.uniform(20, 107, (cluster_count, 3))
    deviations = np.linspace(1, 6, cluster_count)[:, None]
    labels = rng.integers(cluster_count, size=row_count)
    coordinates = (centers[labels] + deviations[labels] * rng.standard_normal((row_count, 3))).round().clip(0, 127)
    X = coordinates[:, np.arange(column_count) % 3].astype(np.uint8 if dtype == np.bool_ else dtype, order="C")
    return X, 9.0 * max(1, column_count // 3)


def compute_labeling(index: NeighborIndex, reduced_eps: float) -> np.ndarray:
    """Return the component count, the labels and the selected mask as one host array."""
    selection = index.select_by_weight(NeighborPredicate(reduced_eps=reduced_eps), CoreThreshold(MIN_SAMPLES))
    labeling = index.label_points(index.number_components(index.connect_selected(selection)), label_adjacent=True)
    return np.concatenate([[int(labeling.component_count)], to_host(labeling.labels), to_host(labeling.selected_mask)])


def compute_k_distances(index: NeighborIndex, reduced_eps: float) -> np.ndarray:
    return np.asarray(to_host(index.find_kth_nearest(MIN_SAMPLES, stride=1)))


def compute_hierarchy(index: NeighborIndex, reduced_eps: float) -> np.ndarray:
    """Return the listed distances, those of the listed rows, and the forest's sorted weights. No tie changes these."""
    lists, xp = index.find_nearest(MIN_SAMPLES), index.device.xp
    rows, X = to_host(lists.rows), to_host(index.points.X).astype(np.float64)
    row_distances = np.where(rows < 0, np.inf, ((X[:, None] - X.take(rows, axis=0, mode="clip")) ** 2).sum(axis=2))
    weights = xp.sort(index.find_spanning_forest(lists).reduced)
    return np.concatenate([to_host(lists.reduced).ravel(), row_distances.ravel(), to_host(weights)])


QUERIES: dict[str, Callable[[NeighborIndex, float], np.ndarray]] = {
    "labels": compute_labeling,
    "k-distances": compute_k_distances,
    "nearest lists or forest weights": compute_hierarchy,
}
LABELS_CHECK, K_DISTANCES_CHECK, HIERARCHY_CHECK = (ParityCheck(subject=subject) for subject in QUERIES)


def list_checks(index: NeighborIndex, workload: Workload) -> list[ParityCheck]:
    checks = [LABELS_CHECK]
    if workload.k and not workload.keeps_lists:
        checks.append(K_DISTANCES_CHECK)
    # On the dense index, a suggestion of eps builds a hierarchy.
    if workload.keeps_lists or (workload.k and workload.selects_points and index.name == DenseIndex.name):
        checks.append(HIERARCHY_CHECK)
    if (times := index.points.times) is None:
        return checks
    return [check._replace(time_dtype=times.values.dtype.name) for check in checks]


def agrees_with_numpy(device: Device, index_name: str, check: ParityCheck, column_count: int, dtype: Any) -> bool:
    is_tree = index_name == TreeIndex.name
    shape = (TREE_ROW_COUNT, max(2, column_count)) if is_tree else (DENSE_ROW_COUNT, DENSE_COLUMN_COUNT)
    X, reduced_eps = make_test_points(*shape, dtype)
    metric, radius = Metric("norm"), reduced_eps**0.5
    host_points, points = Points(X), Points(device.copy_to_device(X))
    if check.time_dtype is not None:
        times = encode_times(np.arange(len(X), dtype=check.time_dtype) % TIME_VALUE_COUNT, TIME_EPS, len(X))
        host_points = host_points._replace(times=times)
        points = points._replace(times=times._replace(values=device.copy_to_device(times.values)))
    reference_index = DenseIndex(NUMPY_CPU, metric, host_points, NumpyNormGenerator(NUMPY_CPU, metric, host_points))
    if is_tree:
        index: NeighborIndex = TreeIndex(device, metric, points, radius, 0.0)
    else:
        generator = ProductGenerator(device, metric, points, find_pca_basis(device, points, radius), reduced_eps)
        index = DenseIndex(device, metric, points, generator)
    run_query = QUERIES[check.subject]
    return np.array_equal(run_query(index, reduced_eps), run_query(reference_index, reduced_eps))


def find_parity_error(
    device: Device, index_name: str, check: ParityCheck, column_count: int = 2, dtype: Any = np.float64
) -> str | None:
    """Return the error message for a failed check of one kind of index on `device`, or None."""
    checks_filter = index_name == DenseIndex.name and check.subject == LABELS_CHECK.subject
    with device.activate(ExecutionContext(progress=device.progress)):  # the caller's `max_memory` does not apply
        if checks_filter and not satisfies_filter_error_bound(device):
            problem = "its products exceed the dense engine's error bound"
        elif not agrees_with_numpy(device, index_name, check, column_count, dtype):
            condition = "" if check.time_dtype is None else " with times"
            problem = f"its {index_name} engine's {check.subject}{condition} differ from NumPy's"
        else:
            return None
    remedy = "update its driver, or use device='cpu'" if isinstance(device, Cuda) else "reinstall Numba"
    report_advice = "please report it, with `gpudbscan info --check`"
    return f"{device.name} failed the parity check: {problem}; {remedy}; and {report_advice}"


def ensure_parity_checked(index: NeighborIndex, workload: Workload) -> None:
    """If `index` is on a GPU, raise GpuError unless its kind of index answers the queries of `workload` correctly."""
    device = index.device
    if not isinstance(device, Cuda):
        return
    for check in list_checks(index, workload):
        key = "parity", device.properties.identity, index.name, *check
        if key in process_state.current.passed_parity_checks:
            continue
        if not cache.has_marker(key):
            interrupted_stage, X = device.progress.stage, index.points.X
            device.progress.begin("check the GPU")
            if message := find_parity_error(device, index.name, check, min(X.shape[1], MAX_TREE_COLUMN_COUNT), X.dtype):
                raise GpuError(message)
            device.progress.begin(interrupted_stage)
            cache.write_marker(key)
        process_state.current.passed_parity_checks.add(key)
