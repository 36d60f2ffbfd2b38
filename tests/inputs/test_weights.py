"""Weights decide a core as exact arithmetic does, or are refused."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.weights import check_rounding, choose_fraction_bits, quantize_weights

ISOLATED_POINTS = 10.0 * np.arange(1000)[:, None]


def fit_isolated_points(weights, min_samples):
    return gpudbscan.fit(ISOLATED_POINTS, 1, min_samples, sample_weight=weights)


@pytest.mark.parametrize(
    ("weight", "first_weight", "min_samples"),
    [(0.99, -1e14, 1), (1 - 1e-8, -1e9, 1), (1e14 - 0.02, 1e14, 10**14)],
)
def test_weights_that_would_be_coarsened_are_refused(weight, first_weight, min_samples):
    weights = np.r_[first_weight, np.full(999, weight)]
    with pytest.raises(InvalidValueError, match="too few to decide a core") as caught:
        fit_isolated_points(weights, min_samples)
    assert caught.value.row == 1


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_whole_weights_are_exact_in_a_wide_range(dtype):
    weights = np.r_[-(10**14), np.arange(999) % 3].astype(dtype)
    np.testing.assert_array_equal(fit_isolated_points(weights, 2).core_mask, weights >= 2)


def test_small_weights_keep_their_precision_under_a_large_min_samples():
    weights = np.r_[np.full(999, 0.01), 1e6 - 9.99 - 1e-4]
    assert gpudbscan.fit(np.zeros((1000, 1)), 1, 10**6, sample_weight=weights).n_clusters == 0
    assert gpudbscan.fit(np.zeros((1000, 1)), 1, 10**6, sample_weight=weights + 1e-6).n_clusters == 1


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_integer_weights_above_float64_precision_are_exact(dtype):
    weights = np.array([2**55 + 2, 2**55 + 3, np.iinfo(dtype).max], dtype)
    assert gpudbscan.fit([[0], [5], [9]], 1, 2**55 + 3, sample_weight=weights).core_mask.tolist() == [False, True, True]


def test_a_capped_weight_reaches_a_min_samples_that_float64_rounds_down():
    assert gpudbscan.fit([[0]], 1, 2**55 + 1, sample_weight=[1e300]).n_clusters == 1


@pytest.mark.parametrize("weights", [[2**55 + 3, 0.0], np.array([2**55 + 3, 0], object)])
def test_an_integer_weight_is_never_rounded_up_to_min_samples(weights):
    with pytest.raises(InvalidValueError, match="float64 cannot hold"):
        gpudbscan.fit([[0], [5]], 1, 2**55 + 8, sample_weight=weights)


def quantize_chunk(weights, row_count):
    fraction_bits = choose_fraction_bits(row_count, 0, 1, 5)
    threshold, rounding = quantize_weights(weights, row_count, 5, fraction_bits, is_monotone=True)
    check_rounding([rounding], 5, fraction_bits)
    return threshold


def test_the_row_count_limits_the_precision():
    weights = np.random.default_rng(0).random(100_000)
    threshold = quantize_chunk(weights, row_count=10**9)
    np.testing.assert_allclose(threshold.weights / 2**32, weights, rtol=0, atol=2**-32)
    with pytest.raises(InvalidValueError, match="22 fractional bits"):
        quantize_chunk(weights, row_count=10**12)


def test_many_tiny_weights_are_not_rounded_up_into_a_core():
    weights = np.r_[-3000, 0.9999, np.full(200_000, 1e-15)]
    X = np.r_[9.0, np.zeros(200_001)][:, None]
    with pytest.raises(InvalidValueError, match="too few to decide a core"):
        gpudbscan.fit(X, 1, 1, sample_weight=weights)
