"""Working buffers are reused, never while anything refers to them, and the process's allocator is left as it is."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudbscan
from gpudbscan.devices import process_state
from gpudbscan.devices.buffer_pool import STALE_REQUEST_COUNT, BufferPool
from tests import processes
from tests.conftest import select_backend
from tests.state import replace_process_state

MEGABYTE = 1 << 20


@pytest.mark.parametrize(
    "make_view",
    [lambda array: array[8:].view(np.int64).reshape(-1, 1)[::2], memoryview, lambda array: np.from_dlpack(array[1:])],
)
def test_a_buffer_is_reused_only_after_its_last_view_is_gone(make_view):
    pool = BufferPool()
    lease = pool.allocate(MEGABYTE)
    address, view = lease.ctypes.data, make_view(lease)
    del lease
    assert pool.allocate(MEGABYTE).ctypes.data != address
    del view
    assert pool.allocate(MEGABYTE).ctypes.data == address


def test_retained_memory_is_bounded_and_stale_buffers_are_evicted():
    pool = BufferPool(capacity_bytes=8 * MEGABYTE)
    results = [pool.allocate(2 * MEGABYTE) for _ in range(10)]
    assert pool.get_retained_bytes() == 8 * MEGABYTE
    for _ in range(STALE_REQUEST_COUNT):
        pool.allocate(MEGABYTE)
    assert pool.get_retained_bytes() == 7 * MEGABYTE  # the oldest result was evicted for one reused buffer
    assert len({result.ctypes.data for result in results}) == 10


def test_concurrent_callers_never_share_a_buffer():
    pool = BufferPool()

    def fill_and_check(value):
        lease = pool.allocate(MEGABYTE)
        lease[:] = value
        return bool((lease == value).all())

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(fill_and_check, range(250)))


def test_later_fits_reuse_buffers_and_leave_earlier_results_intact(request, monkeypatch):
    options = select_backend(request, "cpu-tree") | {"n_jobs": 1}  # a late worker thread would keep a buffer lent
    replace_process_state(monkeypatch, buffer_pool=BufferPool())
    X = np.random.default_rng(0).random((40_000, 2))
    first = gpudbscan.fit(X, 0.006, **options)
    expected = first.labels.copy()
    first.predict(X)
    retained_bytes = []
    for _ in range(3):
        gpudbscan.fit(X[::-1], 0.004, **options)
        retained_bytes.append(process_state.current.buffer_pool.get_retained_bytes())
    assert retained_bytes[0] == retained_bytes[2] > X.nbytes
    np.testing.assert_array_equal(first.labels, expected)
    np.testing.assert_array_equal(first.predict(X), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="tests glibc's allocator")
def test_a_fit_does_not_make_the_allocator_keep_freed_arrays():
    script = """
        import numpy as np, psutil, gpudbscan
        gpudbscan.fit(np.random.default_rng(0).random((2000, 2)), 0.02, algorithm="tree", device="cpu")
        before = psutil.Process().memory_info().rss
        arrays = [np.ones(20 << 20, np.uint8) for _ in range(10)]
        last = np.ones(20 << 20, np.uint8)  # in the heap, it would keep the others from being returned
        del arrays
        print((psutil.Process().memory_info().rss - before) >> 20)
    """
    assert int(processes.run_script(script)) < 60
