"""Working memory is linear at any eps, and stays within `max_memory`."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.devices.buffer_pool import BufferPool
from gpudbscan.devices.cpu import Cpu
from tests import reference
from tests.allocations import measure_peak_bytes
from tests.conftest import select_backend
from tests.samples import make_gaussian_clusters
from tests.state import replace_process_state


@pytest.fixture(autouse=True)
def disable_buffer_reuse(monkeypatch):
    """tracemalloc would not see a buffer that an earlier call allocated."""
    replace_process_state(monkeypatch, buffer_pool=BufferPool(capacity_bytes=0))


@pytest.mark.parametrize("eps", [1e-9, 0.02, 100])
@pytest.mark.parametrize("width", [2, 3])
def test_the_tree_takes_64_bytes_a_point_at_any_eps(width, eps, request):
    X, options = np.random.default_rng(0).random((200_000, width)), select_backend(request, "cpu-tree")
    result, peak = measure_peak_bytes(lambda: gpudbscan.fit(X, eps, **options))
    assert peak - result.labels.nbytes - result.core_mask.nbytes < 64 * len(X)


def find_required_bytes(call):
    with pytest.raises(MemoryError, match="needs at least") as refusal:
        call(1000)
    assert f"at least {refusal.value.required_bytes:,} bytes" in str(refusal.value)
    return refusal.value.required_bytes


@pytest.mark.parametrize("engine", ["numpy", "cpu-dense", "emulated-dense"])
def test_the_least_memory_that_the_error_names_gives_the_same_labels(engine, request):
    """Each point has so many neighbors without being a core that their edges do not fit."""
    X, options = make_gaussian_clusters(0, 900, 12), select_backend(request, engine)
    expected = reference.run_dbscan(reference.compute_adjacency(X, 5.5), 110)
    assert 100 < expected[1].sum() < 800

    def fit(max_memory):
        return gpudbscan.fit(X, 5.5, 110, max_memory=max_memory, **options)

    result = fit(find_required_bytes(fit))
    reference.assert_same_clustering(result, expected)
    assert not hasattr(result.plan, "parts")


@pytest.mark.parametrize("options", [{"border": "nearest"}, {"sample_weight": 2}, {"algorithm": "auto"}], ids=str)
@pytest.mark.parametrize("axes", [2, 130])
def test_the_limit_that_the_error_names_covers_the_later_stages(axes, options, request):
    rng, options = np.random.default_rng(0), select_backend(request, "cpu-tree") | options
    X = rng.normal(size=(1500, axes)) @ np.linalg.qr(rng.normal(size=(130, axes)))[0].T

    def fit(max_memory):
        return gpudbscan.fit(X, {2: 0.1, 130: 13.5}[axes], max_memory=max_memory, **options).labels

    np.testing.assert_array_equal(fit(find_required_bytes(fit)), fit(None))


@pytest.mark.parametrize("min_samples", [5, 6000])
def test_an_eps_that_covers_everything_stays_within_max_memory(min_samples, request):
    X, options = np.random.default_rng(0).normal(size=(6000, 128)), select_backend(request, "cpu-dense")
    result, peak = measure_peak_bytes(lambda: gpudbscan.fit(X, 1000, min_samples, max_memory="30MB", **options))
    assert result.core_mask.all() and result.n_clusters == 1 and peak < 30e6


def test_too_little_free_memory_raises_before_allocating(monkeypatch, request):
    monkeypatch.setattr(Cpu, "get_free_memory", lambda _: 10**6)
    X = np.random.default_rng(0).random((2_000_000, 2), np.float32)
    with pytest.raises(MemoryError, match="the memory budget is 800,000 bytes"):
        gpudbscan.neighbor_counts(X, 0.001, **select_backend(request, "cpu-tree"))
