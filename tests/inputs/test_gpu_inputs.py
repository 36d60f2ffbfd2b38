"""Input that is on a GPU is checked there, and host arrays reach it intact."""

import pickle
import sys

import numpy as np
import pytest

import gpudbscan
from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs import upload
from gpudbscan.inputs.arrays import to_cupy
from gpudbscan.inputs.groups import encode_groups
from gpudbscan.inputs.validation import check_points
from gpudbscan.inputs.weights import check_core_threshold
from tests.emulation import cupy_array

RNG = np.random.default_rng(0)
X, WEIGHTS, GROUPS = RNG.random((200, 2)), RNG.random(200), 7 * RNG.integers(3, size=200)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def cupy(request):
    request.getfixturevalue(f"{request.param}_device")
    return sys.modules["cupy"]


def count_host_syncs(function, *arguments):
    before = cupy_array.host_syncs.total()
    function(*arguments)
    return cupy_array.host_syncs.total() - before


def test_checks_take_few_host_syncs(emulated_device):
    cupy = sys.modules["cupy"]
    assert count_host_syncs(check_points, cupy.asarray(X)) == 1
    assert count_host_syncs(check_core_threshold, 5, cupy.asarray(WEIGHTS), 200) == 1
    assert count_host_syncs(encode_groups, cupy.asarray(GROUPS), 200) == 2


@pytest.mark.parametrize("weights", [WEIGHTS, WEIGHTS.astype(np.float32) - 0.5, GROUPS, GROUPS.astype(np.uint64)])
def test_weights_are_quantized_on_the_gpu(cupy, weights):
    expected, actual = (check_core_threshold(5, array, 200) for array in (weights, cupy.asarray(weights)))
    assert actual._replace(weights=None) == expected._replace(weights=None)
    np.testing.assert_array_equal(actual.weights.get(), expected.weights, strict=True)


def test_bad_values_on_the_gpu_are_located(cupy):
    with_nan = np.where(np.arange(200) == 17, np.nan, WEIGHTS)
    for check in (
        lambda: check_points(cupy.asarray(with_nan[:, None])),
        lambda: check_points(cupy.asarray((np.arange(200) == 17)[:, None] + np.int64(2**53))),
        lambda: check_core_threshold(5, cupy.asarray(with_nan), 200),
        lambda: encode_groups(cupy.asarray(with_nan), 200),
    ):
        with pytest.raises(InvalidValueError, match="at row 17"):
            check()


def test_finite_values_whose_sum_overflows_are_accepted(cupy):
    points = cupy.asarray(np.full((9, 2), 3e38, np.float32))
    assert check_points(points) is points


def test_the_estimator_keeps_weights_and_groups_on_the_gpu(cupy):
    expected = gpudbscan.fit(X, 0.15, 2, sample_weight=WEIGHTS, groups=GROUPS).labels
    points, weights, groups = map(cupy.asarray, (X, WEIGHTS, GROUPS))
    model = gpudbscan.DBSCAN(0.15, min_samples=2, device="cuda").fit(points, sample_weight=weights, groups=groups)
    np.testing.assert_array_equal(model.labels_.get(), expected)
    np.testing.assert_array_equal(model.predict(points, groups).get(), expected)
    stored = pickle.dumps(model)
    assert b"cupy" not in stored
    np.testing.assert_array_equal(pickle.loads(stored).set_params(device="cpu").predict(X, GROUPS), expected)


def test_the_cpu_takes_weights_and_groups_from_a_gpu(cupy):
    expected = gpudbscan.fit(X, "auto", 2, sample_weight=WEIGHTS, groups=GROUPS, device="cpu")
    weights, groups = cupy.asarray(WEIGHTS), cupy.asarray(GROUPS)
    result = gpudbscan.fit(X, "auto", 2, sample_weight=weights, groups=groups, device="cpu")
    np.testing.assert_array_equal(result.labels, expected.labels)
    np.testing.assert_array_equal(result.predict(X, groups), expected.labels)


@pytest.mark.parametrize("array", [X, X.T, X[::-1], WEIGHTS[::2], X.astype(np.float16), X.reshape(2, -1).T.copy().T])
def test_a_large_array_is_uploaded_in_chunks(cupy, monkeypatch, array):
    monkeypatch.setattr(upload, "STAGING_BYTES", 72)
    copy = to_cupy(0, array)
    assert copy.flags.c_contiguous
    np.testing.assert_array_equal(copy.get(), array, strict=True)
