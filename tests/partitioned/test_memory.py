"""Partitioned fits on one machine stay within the memory budget."""

import errno
import os
import tempfile
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpudbscan
from gpudbscan.devices.cpu import Cpu
from gpudbscan.errors import MemoryLimitError
from gpudbscan.partitioned import scratch, sizing
from tests.allocations import measure_peak_bytes
from tests.partitioned.cases import make_blobs
from tests.partitioned.fitting import RecordingRunner, fit_partitioned


def make_uniform_points(row_count, column_count=3):
    return np.random.default_rng(0).random((row_count, column_count))


@pytest.mark.parametrize(
    ("row_count", "limit", "options"),
    [
        (300_000, 16e6, {"eps": 0.016}),
        (200_000, 12e6, {"eps": 5.0}),
        (150_000, 12e6, {"eps": 0.07, "min_samples": 225, "border": "nearest"}),
        (200_000, 20e6, {"eps": 0.018, "sample_weight": np.resize([0.5, 2.0, -0.1], 200_000)}),
        (400_000, 14e6, {"eps": 1e-5, "min_samples": 1}),
        pytest.param(10_000_000, 200e6, {"eps": 0.005}, marks=pytest.mark.large),
    ],
    ids=["small halos", "large eps", "large halos", "weights", "singleton clusters", "ten million"],
)
def test_a_mapped_file_is_clustered_within_max_memory(row_count, limit, options, tmp_path):
    np.save(tmp_path / "points.npy", np.asfortranarray(make_uniform_points(row_count)))
    X = np.load(tmp_path / "points.npy", mmap_mode="r")
    result, peak = measure_peak_bytes(lambda: gpudbscan.fit(X, device="cpu", max_memory=limit, **options))
    assert result.plan.parts > 1
    assert peak - result.labels.nbytes - result.core_mask.nbytes - result.sizes.nbytes < limit
    np.testing.assert_array_equal(result.labels, gpudbscan.fit(X, device="cpu", **options).labels)


def test_wide_rows_are_processed_in_pairs_of_partitions_within_max_memory():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 200))[rng.integers(3000, size=16_000)] + rng.normal(0, 0.01, (16_000, 200))
    options = {"eps": 1.5, "device": "cpu"}
    result, peak = measure_peak_bytes(
        lambda: gpudbscan.fit(X[:, ::-1], max_memory=60e6, metric="seuclidean", **options)
    )
    assert result.plan.parts > 1 and result.plan.halo_rows > len(X) and peak < 60e6
    np.testing.assert_array_equal(result.labels, gpudbscan.fit(X[:, ::-1], metric="seuclidean", **options).labels)


def test_input_that_fits_is_not_partitioned():
    assert not hasattr(
        gpudbscan.fit(make_uniform_points(50_000), 0.03, algorithm="tree", max_memory="20MB").plan, "parts"
    )


@pytest.mark.parametrize("options", [{}, {"border": "nearest"}, {"sample_weight": 1.5}], ids=str)
@pytest.mark.parametrize("row_count", [500, 5000, 100_000])
def test_the_error_states_the_least_max_memory_that_works(row_count, options):
    X = make_uniform_points(row_count)
    options = options | {"eps": row_count ** (-1 / 3), "algorithm": "tree", "device": "cpu"}
    with pytest.raises(MemoryLimitError) as error:
        gpudbscan.fit(X, max_memory=1000, **options)
    required_bytes = error.value.required_bytes
    assert f"{required_bytes:,} bytes" in str(error.value)
    result = gpudbscan.fit(X, max_memory=required_bytes, **options)
    np.testing.assert_array_equal(result.labels, gpudbscan.fit(X, **options).labels)
    with pytest.raises(MemoryLimitError):
        gpudbscan.fit(X, max_memory=required_bytes - 2, **options)


def test_predict_works_when_the_index_of_the_cores_exceeds_max_memory():
    X = make_uniform_points(400_000)
    queries = np.r_[X[:3], X[:200] + 0.005, [[5, 5, 5]]]
    result = gpudbscan.fit(X, 0.015, max_memory="20MB")
    assert result.plan.parts > 1
    np.testing.assert_array_equal(result.predict(queries), gpudbscan.fit(X, 0.015).predict(queries))


def test_low_free_memory_triggers_partitioning(monkeypatch):
    X = make_uniform_points(400_000)
    expected = gpudbscan.fit(X, 0.015, device="cpu")
    monkeypatch.setattr(Cpu, "get_free_memory", lambda self: 30_000_000)
    result = gpudbscan.fit(X, 0.015, device="cpu")
    assert result.plan.parts > 1
    np.testing.assert_array_equal(result.labels, expected.labels)


def test_a_small_gpu_sets_the_partition_size(monkeypatch):
    X = make_uniform_points(400_000)
    monkeypatch.setattr(sizing, "UNCHECKED_GPU_BYTES", 0)
    small_gpu = Cpu(compiled=True)
    small_gpu.get_memory_budget = lambda: 30_000_000
    monkeypatch.setattr(sizing, "open_gpu", lambda ordinal: small_gpu)
    assert gpudbscan.fit(X, 0.015).plan.parts > 1
    assert not hasattr(gpudbscan.fit(X, 0.015, device="cpu").plan, "parts")


def test_the_estimator_takes_a_table_that_does_not_fit():
    X = pd.DataFrame(make_uniform_points(150_000), index=np.arange(150_000)[::-1] / 2, columns=list("xyz"))
    model, expected = gpudbscan.DBSCAN(0.02, max_memory="10MB").fit(X), gpudbscan.DBSCAN(0.02).fit(X)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    np.testing.assert_array_equal(model.components_, expected.components_)
    np.testing.assert_array_equal(gpudbscan.fit(X, 0.02, max_memory="10MB").labels, expected.labels_)


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (sparse.csr_array(make_blobs()), {}, "cannot be partitioned"),
        (make_blobs(), {"eps": "auto"}, "needs all the rows"),
    ],
)
def test_the_memory_error_states_why_the_input_cannot_be_partitioned(X, options, message):
    with pytest.raises(MemoryError, match=message):
        gpudbscan.fit(X, max_memory=100, **options)


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt])
def test_scratch_files_are_unlinked_and_closed(failure, monkeypatch, tmp_path):
    directory_listings = []

    class InspectingRunner(RecordingRunner):
        def collect_column(self, handles, dtype):
            directory_listings.append(os.listdir(tmp_path))
            if failure:
                raise failure
            return super().collect_column(handles, dtype)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    runner = InspectingRunner(make_blobs())
    with pytest.raises(failure) if failure else nullcontext():
        runner.fit(make_blobs(), 200, eps=0.3)
    assert directory_listings and not any(directory_listings)
    assert runner.scratch_files[0].size and runner.scratch_files[0].file.closed


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: open("/dev/full", "r+b", **options))  # noqa: SIM115
    with pytest.raises(OSError, match=r"cannot write scratch data to .*No space.*TMPDIR") as error:
        fit_partitioned(make_blobs(), 200, eps=0.3)
    assert error.value.errno == errno.ENOSPC


def test_the_scratch_file_reuses_the_space_of_dropped_values():
    rng, scratch_file, live_values = np.random.default_rng(0), scratch.ScratchFile(), {}
    with scratch_file.file:
        for _ in range(300):
            value = rng.random(rng.integers(2000))
            live_values[rng.integers(5)] = value, scratch.StoredValue(scratch_file, value)
            for value, stored in live_values.values():
                np.testing.assert_array_equal(stored(), value)
    assert scratch_file.size < 7 * 2000 * 8
