"""Move distant clusters together, so that one int16 filter resolves the distances within each of them.

A *gap* is a slab between two parallel hyperplanes. Closing it flattens the slab, and translates everything beyond it by
its width. That moves no two points farther apart, so the filter's distances remain lower bounds, whichever gaps are
chosen. They are no longer upper bounds, so the filter must not accept pairs.
"""

from typing import NamedTuple

import numpy as np

from gpudbscan.inputs.arrays import Array, get_array_module

MAX_MAGNITUDE = 1e150  # of a coordinate, so that its square is finite


class Gap(NamedTuple):
    direction: np.ndarray  # of length 1
    start: float  # the slab's extent along `direction`, after the earlier gaps are closed
    width: float


class GapMap(NamedTuple):
    origin: np.ndarray
    gaps: tuple[Gap, ...]

    def close(self, rows: Array) -> Array:
        """Return float64 `rows` relative to `origin`, with the gaps closed. Clipping to a box also only shortens."""
        xp = get_array_module(rows)
        with np.errstate(over="ignore"):
            rows = (rows - xp.asarray(self.origin)).clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        for gap in self.gaps:
            direction = xp.asarray(gap.direction)
            shifts = ((rows * direction).sum(axis=1) - gap.start).clip(0, gap.width)
            rows -= shifts[:, None] * direction
        return rows

    def bound_relative_error(self, center: np.ndarray, radius: float) -> float:
        """Bound the rounding error of a closed row after it is clipped to a ball, as a fraction of the ball's radius.

        For a closed row at distance d from `center`, no intermediate length exceeds d + `offset`. Each gap errs by
        under `4 * (width + 4)` roundings of that, and later gaps do not amplify the error. Beyond d = 2 * radius,
        clipping shrinks an error below d / 2 by `2 * radius / d`. A larger error makes the bound exceed the diameter.
        """
        offset = float(abs(center).sum()) + sum(abs(gap.start) + gap.width for gap in self.gaps)
        error_per_length = len(self.gaps) * 4 * (len(self.origin) + 4) * 2.0**-53
        return 4 * error_per_length * (2 + offset / radius)


def find_gap_between(near_rows: np.ndarray, far_rows: np.ndarray, search_radius: float) -> Gap:
    """Return the slab between the samples of two clusters, less room for their other rows and for `search_radius`."""
    direction = far_rows.mean(axis=0) - near_rows.mean(axis=0)
    direction /= abs(direction).max()
    direction /= np.sqrt((direction * direction).sum())
    near_positions, far_positions = near_rows @ direction, far_rows @ direction
    margin = search_radius + max(np.ptp(near_positions), np.ptp(far_positions)) / 2
    start, stop = near_positions.max() + margin, far_positions.min() - margin
    return Gap(direction=direction, start=float(start), width=float(stop - start))
