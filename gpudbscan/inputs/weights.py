"""Check `sample_weight` and convert it to fixed point, on the device that it is on.

Each weight is rounded up to a multiple of `2**-fraction_bits`, so a sum is an exact int64 that has no order. Weights
that this rounding would coarsen are refused.
"""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.errors import InvalidValueError
from gpudbscan.inputs.arrays import Array, get_array_module, get_value_range, to_array, use_device_of
from gpudbscan.inputs.precision import check_integer_precision
from gpudbscan.inputs.validation import CoreThreshold, check_column_shape, check_count, check_numeric

SUM_BITS = 62  # of an int64's 63: the spare bit lets any two sums be added
MAX_FRACTION_BITS = 48  # below float64's 53, so that three weights of 1/3, rounded up, reach 1
# A weight may be rounded only by less than 2**-16, and by less than 2**-30 of `min_samples`. With no negative weight,
# the second holds for up to 2**32 rows.
MIN_FRACTION_BITS, MIN_THRESHOLD_BITS = 16, 30
# Rounding may add 2**-16 of a weight to it. What it adds to smaller weights may total 2**-16 of `min_samples`.
RELATIVE_ERROR_BITS = 16


class WeightRounding(NamedTuple):
    """What rounding up added to some of the weights, in units of `2**-fraction_bits`."""

    total_error: float = 0.0
    max_error: float = 0.0
    row: int = 0  # of the first weight with `max_error`
    weight: float = 0.0


def check_core_threshold(min_samples: Any, sample_weight: Any, row_count: int) -> CoreThreshold:
    min_samples = check_count("min_samples", min_samples)
    if sample_weight is None:
        return CoreThreshold(min(min_samples, row_count + 1))
    weights, minimum, maximum = read_weights(sample_weight, row_count)
    fraction_bits = choose_fraction_bits(row_count, minimum, maximum, min_samples)
    core_threshold, rounding = quantize_weights(
        weights, row_count, min_samples, fraction_bits, is_monotone=minimum >= 0
    )
    check_rounding([rounding], min_samples, fraction_bits)
    return core_threshold


def read_weights(sample_weight: Any, row_count: int) -> tuple[Array, float, float]:
    """The weights as finite float64, int64 or uint64, and their minimum and maximum. On a GPU it takes one sync."""
    if isinstance(sample_weight, Real):
        sample_weight = np.full(row_count, sample_weight)
    weights = check_numeric("sample_weight", to_array(sample_weight))
    check_column_shape("sample_weight", weights, row_count)
    with use_device_of(weights):
        is_wide_integer = weights.dtype.kind in "iu" and weights.dtype.itemsize == 8
        if not is_wide_integer:
            check_integer_precision(sample_weight, weights, name="sample_weight")
            weights = weights.astype(np.float64, copy=False)
        minimum, maximum = get_value_range(weights)
        if not -math.inf < minimum <= maximum < math.inf:
            row = int(get_array_module(weights).isfinite(weights).argmin())
            problem = f"sample_weight is {float(weights[row])}"
            raise InvalidValueError(problem, row=row, advice="every weight must be finite")
    return weights, minimum, maximum


def get_weight_cap(min_samples: int) -> float:
    """The least float64 that reaches `min_samples`. If no weight is negative, a larger one decides nothing more."""
    cap = float(min_samples)
    return cap if cap >= min_samples else math.nextafter(cap, math.inf)


def choose_fraction_bits(row_count: int, minimum: float, maximum: float, min_samples: int) -> int:
    """The most fractional bits with which `min_samples`, and any sum of weights in that range, fit in `SUM_BITS`."""
    largest = max(-minimum, maximum) if minimum < 0 else min(maximum, min_samples)
    largest_sum = max(row_count * math.ceil(largest), min_samples)
    if largest_sum.bit_length() > SUM_BITS:
        raise ValueError(
            f"sample_weight, from {minimum:g} to {maximum:g} in {row_count:,} rows, and min_samples are too large to "
            "add exactly; divide both by the same factor"
        )
    return min(MAX_FRACTION_BITS, SUM_BITS - largest_sum.bit_length())


def quantize_weights(
    weights: Array, row_count: int, min_samples: int, fraction_bits: int, is_monotone: bool
) -> tuple[CoreThreshold, WeightRounding]:
    """The threshold for weights from `read_weights`, each rounded up, and the argument of `check_rounding`.

    `weights` may be one chunk of an input of `row_count` rows. `is_monotone` means that none of that input is negative.
    """
    xp, rounding = get_array_module(weights), WeightRounding()
    with use_device_of(weights):
        if weights.dtype.kind == "f":
            scaled = xp.minimum(weights, get_weight_cap(min_samples) if is_monotone else math.inf)
            scaled *= 2.0**fraction_bits
            if row_count > (allowed_error := get_allowed_error(min_samples, fraction_bits)):  # each error is below 1
                rounding = measure_rounding(scaled, fraction_bits, ignore_large_weights=allowed_error > 0)
            quantized = xp.ceil(scaled, out=scaled).astype(np.int64)
        else:
            capped = xp.minimum(weights, min_samples) if is_monotone else weights
            quantized = capped.astype(np.int64, copy=False) << fraction_bits
    return CoreThreshold(min_samples << fraction_bits, quantized, is_monotone), rounding


def get_allowed_error(min_samples: int, fraction_bits: int) -> int:
    """The limit on the total rounding error, in units of `2**-fraction_bits`."""
    threshold = min_samples << fraction_bits
    has_enough_bits = fraction_bits >= MIN_FRACTION_BITS and threshold.bit_length() > MIN_THRESHOLD_BITS
    return threshold >> RELATIVE_ERROR_BITS if has_enough_bits else 0


def measure_rounding(scaled: Array, fraction_bits: int, ignore_large_weights: bool) -> WeightRounding:
    """`scaled` is the weights times `2**fraction_bits`."""
    xp = get_array_module(scaled)
    errors = xp.ceil(scaled) - scaled
    if ignore_large_weights:
        errors *= xp.absolute(scaled) < 2.0**RELATIVE_ERROR_BITS
    if not (total_error := float(errors.sum())):
        return WeightRounding()
    row = int(errors.argmax())
    weight = float(scaled[row]) / 2.0**fraction_bits
    return WeightRounding(total_error=total_error, max_error=float(errors[row]), row=row, weight=weight)


def check_rounding(roundings: list[WeightRounding], min_samples: int, fraction_bits: int) -> None:
    """Raise InvalidValueError if the weights were coarsened. `roundings` has one element per chunk of the input."""
    if sum(rounding.total_error for rounding in roundings) > get_allowed_error(min_samples, fraction_bits):
        worst = max(roundings, key=lambda rounding: rounding.max_error)
        raise InvalidValueError(
            f"sample_weight is {worst.weight!r}",
            row=worst.row,
            advice=f"the range of the weights, the row count and min_samples leave {fraction_bits} fractional bits for "
            "exact sums, too few to decide a core. Narrow the range of sample_weight, or use whole weights",
        )
