"""Bit masks with one bit for each lane."""

from gpudbscan.kernels.runtime.lanes import Mask, to_mask


def make_prefix_mask(count: int) -> Mask:
    """Return the mask of the first `count` lanes, for a `count` from 0 to 32."""
    return to_mask((1 << count) - 1)


def make_lane_mask(lane: int) -> Mask:
    return to_mask(1) << lane
