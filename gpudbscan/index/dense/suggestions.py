"""Guess each point's nearest points from its leading coordinates. The guesses affect speed only, never a result."""

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.projection import use_one_blas_thread
from gpudbscan.inputs.arrays import Array, get_array_module

SUGGESTION_AXES = 64  # suggestions are ranked by this many principal axes,
MIN_SUGGESTION_WINDOW = 512  # within windows of this many points, which costs as much as measuring a few pairs
MIN_CELL_POINTS, MAX_CELL_COUNT = 64, 256
LLOYD_ITERATIONS = 3  # each about halves the points whose window lacks their cluster
SCORE_BYTES = 16  # a float32 for a pair of points, with its temporaries


def order_by_cell(device: Device, coordinates: Array, max_bytes: int) -> Array:
    """Return the points stably sorted by their cell of a rough k-means.

    A Morton code on many axes cuts every cluster into distant pieces, and this reunites them.
    """
    xp, point_count = device.xp, len(coordinates)
    centers = coordinates[:: max(MIN_CELL_POINTS, -(-point_count // MAX_CELL_COUNT))].copy()
    step, cell_ids = max(1, max_bytes // (SCORE_BYTES * len(centers))), xp.arange(len(centers))
    parts = [coordinates[start : start + step] for start in range(0, point_count, step)]

    def find_cells(part: Array) -> Array:
        scores = xp.matmul(part, centers.T)
        scores -= (centers * centers).sum(axis=1) / 2
        return scores.argmax(axis=1)

    def sum_cells(part: Array) -> tuple[Array, Array]:
        memberships = (cell_ids[:, None] == find_cells(part)).astype(np.float32)
        return xp.matmul(memberships, part), memberships.sum(axis=1)

    sample_parts = [part[:: max(1, point_count // (MIN_CELL_POINTS * MAX_CELL_COUNT))].copy() for part in parts]
    for _ in range(LLOYD_ITERATIONS):
        sums, counts = (sum(terms) for terms in zip(*device.map(sum_cells, sample_parts), strict=True))
        centers = sums / xp.maximum(counts, 1)[:, None]
    return xp.argsort(xp.concatenate(device.map(find_cells, parts)), kind="stable")


def rank_within_windows(coordinates: Array, groups: Array | None, count: int) -> Array:
    """For windows x points x axes, return the indices of about each point's `count` nearest in its window and group."""
    xp, window_size = get_array_module(coordinates), coordinates.shape[1]
    coordinates = coordinates - coordinates.mean(axis=1, keepdims=True)
    half_norms = (coordinates * coordinates).sum(axis=2) / 2
    half_squares = xp.matmul(coordinates, -coordinates.transpose(0, 2, 1))
    half_squares += half_norms[:, None, :]
    half_squares += half_norms[:, :, None]
    if groups is not None:
        half_squares = xp.where(groups[:, :, None] == groups[:, None, :], half_squares, np.float32(np.inf))
    # Positive floats have the order of their bits. With the index in the lowest, a partition replaces an argpartition.
    keys, index_mask = half_squares.view(np.int32), (1 << (window_size - 1).bit_length()) - 1
    keys &= ~index_mask
    keys |= xp.arange(window_size, dtype=np.int32)
    keys.partition(count, axis=2)
    return keys[:, :, :count] & index_mask


def suggest_within_windows(
    device: Device,
    coordinates: Array,
    groups: Array | None,
    *,
    keeps_order: bool,
    window_size: int,
    count: int,
    max_bytes: int,
) -> Array:
    """Return `count` distinct indices for each point. Windows are of consecutive points only if `keeps_order`."""
    xp, point_count = device.xp, len(coordinates)
    window_count, indices = -(-point_count // window_size), xp.arange(point_count)
    starts = xp.minimum(xp.arange(window_count) * window_size, point_count - window_size)
    step = max(1, max_bytes // (SCORE_BYTES * window_size**2))

    def rank_windows(first: int) -> Array:
        window_starts = starts[first : first + step, None]
        members = order[window_starts + xp.arange(window_size)]
        nearest = rank_within_windows(coordinates[members], None if groups is None else groups[members], count)
        return order[nearest + window_starts[:, :, None]].astype(np.int32)

    with use_one_blas_thread():
        order = indices if keeps_order or window_count == 1 else order_by_cell(device, coordinates, max_bytes)
        nearest = xp.concatenate(device.map(rank_windows, range(0, window_count, step))).reshape(-1, count)
    # The last window may have been moved back, to end with the points.
    windows, suggestions = indices // window_size, xp.empty((point_count, count), np.int32)
    suggestions[order] = nearest[windows * window_size + indices - starts[windows]]
    return suggestions
