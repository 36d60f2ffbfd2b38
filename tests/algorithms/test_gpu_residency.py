"""Arrays that arrive on a GPU stay there, and the results equal the CPU's."""

import sys

import numpy as np
import pytest

import gpudbscan
from gpudbscan.inputs import checksum
from tests.samples import make_gaussian_clusters

ROW_COUNT = 1100
MAX_DOWNLOAD_ELEMENTS = 300  # a few scalars, the group keys, or a sample of 128 rows


@pytest.fixture
def cupy(emulated_device):
    return sys.modules["cupy"]


def fit_and_predict(X, groups, weights, **options):
    result = gpudbscan.fit(
        X, 0.5, groups=groups, sample_weight=weights, border="nearest", min_cluster_size=9, **options
    )
    return result.labels, result.core_mask, result.sizes, result.predict(X[::-1] + 0.1, groups)


def fit_and_summarize(X, groups, weights, **options):
    summary = gpudbscan.fit(X, 0.5, groups=groups, **options).summarize(X)
    return summary.core_counts, summary.centroids, summary.lower_bounds, summary.upper_bounds, summary.representatives


def query_neighborhoods(X, groups, weights, **options):
    graph = gpudbscan.radius_graph(X, 0.2, "distance", groups=groups, **options)
    return gpudbscan.k_distances(X, 4, groups=groups, **options), graph.indices, graph.data


@pytest.mark.parametrize("call", [fit_and_predict, fit_and_summarize, query_neighborhoods])
def test_no_array_per_row_reaches_the_host_when_emulated(cupy, monkeypatch, call):
    rng = np.random.default_rng(0)
    arrays = make_gaussian_clusters(0, ROW_COUNT, 2), rng.integers(2, size=ROW_COUNT), rng.integers(3, size=ROW_COUNT)
    gpudbscan.fit(cupy.asarray(arrays[0][:50]), device="cuda")  # past the parity checks
    gpudbscan.k_distances(cupy.asarray(arrays[0][:50]), 4, device="cuda")
    download_sizes, download = [], cupy.ndarray.get
    monkeypatch.setattr(cupy.ndarray, "get", lambda array: download_sizes.append(array.size) or download(array))
    outputs = call(*map(cupy.asarray, arrays), device="cuda")
    assert max(download_sizes) <= MAX_DOWNLOAD_ELEMENTS
    for output, expected in zip(outputs, call(*arrays, device="cpu"), strict=True):
        np.testing.assert_array_equal(output.get(), expected)


@pytest.mark.parametrize("row_count", [100, 3_000_000])
def test_a_checksum_takes_no_sync_and_detects_a_swap_when_emulated(cupy, row_count):
    from tests.emulation.cupy_array import host_syncs

    X = cupy.asarray(np.random.default_rng(0).random((row_count, 2), np.float32))
    host_syncs.clear()
    sums = checksum.compute_checksum(X)
    assert not host_syncs
    assert checksum.matches_checksum(X, sums)
    X[:2] = X[:2][::-1].copy()
    assert not checksum.matches_checksum(X, sums)
