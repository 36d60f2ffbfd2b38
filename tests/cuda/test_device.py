"""The host code around a GPU's kernels: array placement, launches and host synchronization."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.algorithms.cluster_sizes import count_cluster_sizes
from gpudbscan.devices import cuda
from gpudbscan.devices.gpus import open_gpu
from gpudbscan.index.base import make_rows_record, measure_rows
from gpudbscan.index.tree.tiling import SUMMARY_SIZE
from gpudbscan.index.tree.tree_index import TreeIndex
from gpudbscan.kernels.dense.row_sums import sum_rows
from gpudbscan.kernels.rows import Norm
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.metrics.metric import Metric, Points
from gpudbscan.progress import Progress
from tests import reference
from tests.partitioned.fitting import fit_partitioned

X = np.random.default_rng(0).random((400, 2))
EPS = 0.05
EXPECTED = reference.run_dbscan(reference.compute_adjacency(X, EPS), 4)
for_each_index = pytest.mark.parametrize("algorithm", ["tree", "brute"])


@for_each_index
def test_cupy_in_gives_cupy_out(gpu, algorithm):
    cupy, options = gpu.xp, {"device": "cuda", "algorithm": algorithm}
    points = cupy.asarray(X)
    result, graph = gpudbscan.fit(points, EPS, 4, **options), gpudbscan.radius_graph(points, EPS, **options)
    reference.assert_same_clustering(result, EXPECTED)
    arrays = result.labels, result.core_mask, result.border_mask, result.sizes, result.predict(points), graph.indices
    assert all(isinstance(array, cupy.ndarray) for array in (*arrays, gpudbscan.k_distances(points, 2, **options)))
    np.testing.assert_array_equal(graph.get().toarray(), reference.compute_adjacency(X, EPS))
    np.testing.assert_array_equal(points.get(), X)


@for_each_index
@pytest.mark.parametrize(
    ("input_ordinal", "device", "expected_ordinal"), [(1, "cuda", 1), (1, "cuda:0", 0), (0, "cuda:1", 1)]
)
def test_results_return_to_the_gpu_of_the_input(
    emulated_device, cupy, algorithm, input_ordinal, device, expected_ordinal
):
    with cupy.cuda.Device(input_ordinal):
        points = cupy.asarray(X.T).T
    options = {"device": device, "algorithm": algorithm}
    result, graph = gpudbscan.fit(points, EPS, 4, **options), gpudbscan.radius_graph(points, EPS, **options)
    reference.assert_same_clustering(result, EXPECTED)
    for _ in range(2):  # the second call reuses the first call's device
        predicted = result.predict(points)
        np.testing.assert_array_equal(predicted.get(), EXPECTED[0])
    assert {array.device.id for array in (result.labels, result.noise_mask, result.sizes, predicted, graph.data)} == {
        input_ordinal
    }
    assert result.plan.device == f"cuda:{expected_ordinal}" and {
        launch.ordinal for launch in emulated_device.launches
    } == {expected_ordinal}
    assert cupy.cuda.Device().id == 0


def test_the_estimator_keeps_its_arrays_on_the_gpu_of_the_input(cupy):
    with cupy.cuda.Device(1):
        points = cupy.asarray(X)
    model = gpudbscan.DBSCAN(EPS, min_samples=4, device="cuda").fit(points)
    arrays = model.labels_, model.predict(points), model.core_sample_indices_, model.components_
    assert {array.device.id for array in arrays} == {1}
    for array, expected in zip(arrays, (EXPECTED[0], EXPECTED[0], *EXPECTED[1].nonzero(), X[EXPECTED[1]]), strict=True):
        np.testing.assert_array_equal(array.get(), expected)


def test_the_estimator_accepts_a_dlpack_array_and_a_device_graph(cupy):
    class DlpackArray:
        array, shape, __dlpack__ = cupy.asarray(X), X.shape, None

        def __dlpack_device__(self):
            return 2, 0

    graph = gpudbscan.radius_graph(DlpackArray.array, EPS, "distance", device="cuda")
    for points, options in (DlpackArray(), {"device": "cuda"}), (graph, {"metric": "precomputed"}):
        model = gpudbscan.DBSCAN(EPS, min_samples=4, **options).fit(points)
        np.testing.assert_array_equal(model.labels_, EXPECTED[0])
        np.testing.assert_array_equal(model.core_sample_indices_, np.flatnonzero(EXPECTED[1]))


def test_the_sizes_of_many_clusters(gpu):
    labels = np.random.default_rng(0).integers(-1, 2000, 9000)
    sizes = count_cluster_sizes(gpu.xp.asarray(labels), 2001).get()
    np.testing.assert_array_equal(sizes, np.bincount(labels[labels >= 0], minlength=2001))


def test_partitions_run_on_the_gpu_of_the_input_from_any_thread(emulated_device, cupy):
    with cupy.cuda.Device(1):
        points = cupy.asarray(X)
    result = fit_partitioned(points, len(X) // 2, concurrency=2, eps=EPS, min_samples=4, device="cuda")
    reference.assert_same_clustering(result, EXPECTED)
    assert result.plan.device == "cuda:1" and result.labels.device.id == 1


def test_host_input_runs_on_the_current_gpu_and_gives_numpy(cupy):
    with cupy.cuda.Device(1):
        result = gpudbscan.fit(X, EPS, 4, device="cuda")
    assert result.plan.device == "cuda:1" and type(result.labels) is np.ndarray
    reference.assert_same_clustering(result, EXPECTED)


def test_the_cpu_can_take_cupy_input(cupy):
    result = gpudbscan.fit(cupy.asarray(X), EPS, 4, device="cpu")
    assert result.plan.device == "cpu" and isinstance(result.labels, cupy.ndarray)
    reference.assert_same_clustering(result, EXPECTED)


def test_a_large_array_is_uploaded_unchanged(gpu):
    large = np.random.default_rng(0).random((3, 1_000_000)).T
    copy = gpu.copy_to_device(large)
    assert copy.flags.c_contiguous and gpu.copy_to_device(copy) is copy
    np.testing.assert_array_equal(copy.get(), large)


def test_a_tree_of_many_levels_agrees_with_scikit_learn(gpu):
    from sklearn.cluster import DBSCAN

    points = np.random.default_rng(0).random((40_000, 2))
    assert TreeIndex(gpu, Metric("norm"), Points(gpu.copy_to_device(points)), 0.007, 0.0).tiling.height >= 3
    result = gpudbscan.fit(points, 0.007, 5, device="cuda")
    np.testing.assert_array_equal(result.labels, DBSCAN(0.007, algorithm="kd_tree").fit_predict(points))


@pytest.mark.parametrize(
    "make_invalid_array",
    [lambda xp: xp.zeros(8, np.int64), lambda xp: xp.zeros(16)[::2], lambda xp: np.zeros(8)],
)
def test_launch_rejects_wrong_dtype_layout_or_device(gpu, make_invalid_array):
    with pytest.raises(TypeError, match="sum_rows needs sums as a contiguous float64 array"):
        gpu.launch(
            sum_rows,
            range(1),
            make_rows_record(Points(gpu.xp.ones((8, 1), np.float32))),
            False,
            make_invalid_array(gpu.xp),
        )


def test_launch_rejects_a_record_with_an_array_of_another_gpu(cupy):
    rows = make_rows_record(Points(cupy.ones((8, 1), np.float32)))
    with open_gpu(1).activate() as device, pytest.raises(TypeError, match=r"Rows needs data .* on cuda:1"):
        device.launch(sum_rows, range(1), rows, False, None)


def test_only_a_long_launch_is_sliced_and_synchronized(emulated_device, cupy, monkeypatch):
    from tests.emulation.cupy_array import host_syncs

    n, reports = 300 * 32, []
    monkeypatch.setattr(Progress, "report", lambda self, done: reports.append(done))
    with open_gpu(0).activate() as device:
        for work, is_long in (1.0, False), (cuda.MAX_ASYNC_WORK_MICROSECONDS, True):
            host_syncs.clear(), emulated_device.launches.clear()
            rows, sums = make_rows_record(Points(cupy.arange(n, dtype=np.float32)[:, None])), device.empty(n, float)
            device.launch(sum_rows, range(300), rows, False, sums, work=work)
            assert (len(emulated_device.launches) > 1) == is_long
            assert host_syncs.total() == len(reports) == is_long * len(emulated_device.launches)
            np.testing.assert_array_equal(sums.get(), np.arange(n))
    assert reports == sorted(reports) and reports[-1] == 1


def test_tree_fit_has_few_syncs_and_copies_no_points_to_the_host(cupy, monkeypatch):
    from tests.emulation.cupy_array import host_syncs

    points, sizes, get = cupy.asarray(np.random.default_rng(0).random((5000, 2))), [], cupy.ndarray.get
    gpudbscan.fit(points[:100], device="cuda")  # runs the parity check
    host_syncs.clear()
    monkeypatch.setattr(cupy.ndarray, "get", lambda self: sizes.append(self.size) or get(self))
    gpudbscan.fit(points, 0.02, device="cuda")
    assert host_syncs.total() <= 3 and max(sizes) <= SUMMARY_SIZE


def test_offsets_have_64_bits(gpu):
    """The array is over 4 GiB, of which only the last pages are touched."""
    xp = gpu.xp
    rows, last_rows = xp.zeros((4_200_000, 1024), np.uint8), xp.array([4_199_998, 4_199_999], np.int32)
    rows[-1] = 2
    rows_record = make_rows_record(Points(rows))
    assert (
        measure_rows(
            gpu,
            Norm(2.0, None),
            Variant(dtype_code=rows_record.dtype_code),
            rows_record,
            rows_record,
            last_rows[:1],
            last_rows[1:],
        ).item()
        == 4096
    )
