"""Invert a non-decreasing float64 function exactly, to turn reduced distances into the distances that we return."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudbscan.inputs.arrays import Array, get_array_module

INFINITY_BITS = 0x7FF << 52


def find_least_preimage(targets: Array, function: Callable[[Any], Any], estimates: Array) -> Array:
    """For each finite target, the least non-negative float64 `x` with `function(x) >= target`. Others are unchanged.

    Non-negative floats have the order of their bit patterns, so it searches those as integers: first beside the
    estimate, which is mostly enough, then by doubling steps until the answer is bracketed, then by bisection.
    """
    xp = get_array_module(targets)

    def reaches(bits: Array, values: Array) -> Array:
        return (bits >= 0) & (function(xp.maximum(bits, 0).view(np.float64)) >= values)

    finite_mask = xp.isfinite(targets)
    estimate_bits = xp.where(finite_mask, estimates, targets).view(np.int64)
    result_bits = estimate_bits + (~reaches(estimate_bits, targets) & finite_mask)
    is_least = reaches(result_bits, targets) & ~reaches(result_bits - 1, targets)
    pending = xp.flatnonzero(~is_least & finite_mask)
    pending_targets, lower, upper = targets[pending], result_bits[pending] - 1, result_bits[pending]
    for exponent in range(63):
        too_high, too_low = reaches(lower, pending_targets), ~reaches(upper, pending_targets)
        if not (too_high | too_low).any():
            break
        lower = xp.maximum(lower - too_high * (1 << exponent), -1)
        upper += too_low * xp.minimum(1 << exponent, INFINITY_BITS - upper)
    while (upper - lower > 1).any():
        middle = lower + (upper - lower) // 2
        reached = reaches(middle, pending_targets)
        lower, upper = xp.where(reached, lower, middle), xp.where(reached, middle, upper)
    result_bits[pending] = upper
    return result_bits.view(np.float64)
