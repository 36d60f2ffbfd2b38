"""A cluster's bounds on a periodic axis: the shortest interval that contains its rows.

That interval is the complement of the widest gap between the rows. If it crosses the axis's edge, its lower bound
exceeds its upper bound, as in GeoJSON's bounding boxes.
"""

from functools import partial

import numpy as np

from gpudbscan.algorithms.block_reductions import Bounds, KernelLaunch, find_bounds, merge_bounds
from gpudbscan.algorithms.row_blocks import Block, RowBlocks
from gpudbscan.inputs.arrays import Array, get_array_module, get_value_range, to_host
from gpudbscan.kernels.summaries.reductions import Bins, assign_bins
from gpudbscan.metrics.metric import Points

# A gap that is wider than a bin lies between the bounds of two bins. With more bins than rows, the widest gap does.
# A cluster whose widest gap is under 1 / MAX_BINS of the period encircles the axis, and any of its gaps will do.
MAX_BINS = 4096


def wrap_coordinates(X: Array, origin: np.ndarray, period: np.ndarray) -> Points:
    """Move the values outside [origin, origin + period] into it, on each periodic axis. The others keep their bits."""
    xp, wrapped, axes = get_array_module(X), X, np.flatnonzero(period)
    least, greatest = get_value_range(X)  # much faster than one column's
    if least >= origin[axes].max() and greatest <= (origin + period)[axes].min():
        return Points(X)
    for axis in axes.tolist():
        start, length, column = float(origin[axis]), float(period[axis]), X[:, axis]
        if float(column.min()) < start or float(column.max()) > start + length:
            wrapped = X.astype(np.float64) if wrapped is X else wrapped
            column = wrapped[:, axis]
            is_outside = (column < start) | (column > start + length)
            wrapped[:, axis] = xp.where(is_outside, column - xp.floor((column - start) / length) * length, column)
    return Points(wrapped)


def find_periodic_bounds(blocks: RowBlocks, cluster_count: int, period: np.ndarray | None) -> Bounds:
    bounds = blocks.reduce(partial(find_bounds, cluster_count=cluster_count), merge_bounds)
    if period is not None:
        for axis in np.flatnonzero(period).tolist():
            shorten_bounds(blocks, bounds, axis, float(period[axis]))
    return bounds


def shorten_bounds(blocks: RowBlocks, bounds: Bounds, axis: int, period: float) -> None:
    """Change `bounds` in place for the clusters whose widest gap on `axis` is not the one around the edge."""
    xp, lower, upper = get_array_module(bounds.lower), bounds.lower[:, axis], bounds.upper[:, axis]
    is_wide = upper - lower > period / 2
    if not len(clusters := xp.flatnonzero(is_wide)):
        return
    bin_counts = xp.where(is_wide, xp.minimum(bounds.sizes + 1, MAX_BINS), 0)
    bin_stops = xp.cumsum(bin_counts)
    layout = {
        "lower": lower.copy(),
        "bins_per_unit": bin_counts / period,
        "counts": bin_counts,
        "starts": bin_stops - bin_counts,
    }
    bins = blocks.reduce(partial(find_bin_bounds, axis=axis, layout=layout, bin_count=int(bin_stops[-1])), merge_bounds)

    used_bins = np.flatnonzero(to_host(bins.sizes))
    bin_lower, bin_upper = to_host(bins.lower)[used_bins, axis], to_host(bins.upper)[used_bins, axis]
    owners = np.searchsorted(to_host(bin_stops), used_bins, side="right")
    first_bins = np.flatnonzero(np.diff(owners, prepend=-1))
    preceding_upper = np.roll(bin_upper, 1)
    preceding_upper[first_bins] = np.maximum.reduceat(bin_upper, first_bins)
    gaps = bin_lower - preceding_upper
    gaps[first_bins] += period
    widest = np.lexsort((-gaps, owners))[first_bins]  # it is stable, so a tie selects the gap around the edge
    lower[clusters], upper[clusters] = xp.asarray(bin_lower[widest]), xp.asarray(preceding_upper[widest])


def find_bin_bounds(block: Block, axis: int, layout: dict[str, Array], bin_count: int) -> Bounds:
    """The bounds of each bin's rows. `layout` has the arrays of `Bins`, a record that is valid in one process only."""
    bins = Bins(axis=axis, **layout)
    if block.device.compiled:
        bin_labels = block.device.empty(len(block.labels), np.int64)
        KernelLaunch(block, bin_count).run(assign_bins, None, bins, bin_labels)
    else:
        bin_labels = np.full(len(block.labels), -1)
        rows = np.flatnonzero(np.append(bins.counts, 0)[block.labels])  # noise indexes the last entry
        labels, values = block.labels[rows], block.points.X[rows, axis].astype(np.float64)
        indices = ((values - bins.lower[labels]) * bins.bins_per_unit[labels]).astype(np.int64)
        bin_labels[rows] = bins.starts[labels] + np.minimum(indices, bins.counts[labels] - 1)
    return find_bounds(block._replace(labels=bin_labels), bin_count)
