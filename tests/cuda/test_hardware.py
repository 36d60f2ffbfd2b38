"""What only a real GPU can show: thousands of warps at once, its caches, its tensor cores and its streams."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudbscan
from gpudbscan.planning.device_report import probe_devices
from tests import reference

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_device")]


def fit_on_cpu(X, eps, **options):
    result = gpudbscan.fit(X, eps, device="cpu", **options)
    return result.labels, result.core_mask


def make_embeddings(center_count):
    random = np.random.default_rng(0)
    X = np.repeat(random.standard_normal((center_count, 384), np.float32), 100, axis=0)
    return random.permutation(X + 0.2 * random.standard_normal(X.shape, np.float32))


def test_every_device_passes_the_check():
    assert [report.problem for report in probe_devices(check=True) if report.failed] == []


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("row_count", "width", "eps"), [(10**6, 2, 0.0013), (10**6, 3, 0.01), (200_000, 8, 0.2), (10**6, 2, 2.0)]
)
def test_tree_labels_equal_the_cpus_near_percolation(row_count, width, eps, dtype):
    X = np.random.default_rng(width).random((row_count, width)).astype(dtype)
    expected = fit_on_cpu(X, eps)
    for _ in range(20):  # a race would be intermittent
        reference.assert_same_clustering(gpudbscan.fit(X, eps, device="cuda"), expected)


@pytest.mark.parametrize("max_memory", [None, "200MB"])
@pytest.mark.parametrize("eps", [0.033, 0.1])  # the first lies among the distances within a cluster
def test_dense_labels_equal_the_cpus(eps, max_memory):
    X, options = make_embeddings(500), {"metric": "cosine", "algorithm": "brute"}
    result = gpudbscan.fit(X, eps, device="cuda", max_memory=max_memory, **options)
    reference.assert_same_clustering(result, fit_on_cpu(X, eps, **options))


def test_threads_on_streams_of_their_own_agree(gpu_device):
    cupy, X = gpu_device.xp, np.random.default_rng(0).random((10**6, 2))

    def fit(_):
        with cupy.cuda.Stream(non_blocking=True):
            return gpudbscan.fit(cupy.asarray(X) + 0.0, 0.0013, device="cuda")

    expected = fit_on_cpu(X, 0.0013)
    with ThreadPoolExecutor(4) as threads:
        for result in threads.map(fit, range(16)):
            reference.assert_same_clustering(result, expected)


def test_a_cuda_tensor_input_gives_a_cuda_tensor():
    torch, X = pytest.importorskip("torch"), np.random.default_rng(0).random((10**5, 2))
    result = gpudbscan.fit(torch.from_numpy(X).cuda(), 0.004, device="cuda")
    assert result.labels.is_cuda
    reference.assert_same_clustering(result, fit_on_cpu(X, 0.004))


@pytest.mark.large
def test_a_hundred_million_points():
    X = np.random.default_rng(0).random((10**8, 3), np.float32)
    reference.assert_same_clustering(gpudbscan.fit(X, 0.0025, device="cuda"), fit_on_cpu(X, 0.0025))


@pytest.mark.large
def test_a_million_embeddings():
    result = gpudbscan.fit(make_embeddings(10_000), 0.1, metric="cosine", device="cuda")
    assert result.sizes.tolist() == [100] * 10_000
