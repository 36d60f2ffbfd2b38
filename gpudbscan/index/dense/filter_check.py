"""Run a device's product filter on chosen integer rows, to check that its hardware keeps the proven error bound."""

from typing import NamedTuple

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.dense.product_generator import DEPTH_STEP
from gpudbscan.inputs.arrays import to_host
from gpudbscan.kernels.dense.filters import Panels
from gpudbscan.kernels.dense.scheduling import BLOCK_SIZE, BLOCK_TILES, NO_REACH, PANEL_RADIUS, Batch
from gpudbscan.kernels.runtime.lanes import LANES


class FilterResult(NamedTuple):
    """Boolean matrices of queries by targets."""

    candidates: np.ndarray
    accepted: np.ndarray


def run_filter(device: Device, rows: np.ndarray, reach: np.ndarray, accept_reach: np.ndarray) -> FilterResult:
    """Filter all pairs of `rows`, which fill whole blocks. The int64 reaches are squared, and one per query."""
    xp, (row_count, depth) = device.xp, rows.shape
    tile_count, block_count = row_count // LANES, row_count // BLOCK_SIZE
    panel = device.copy_to_device(rows.astype(np.int16).reshape(tile_count, LANES, -1, 2).transpose(0, 2, 1, 3).ravel())
    squared_norms = device.copy_to_device((rows * rows).sum(axis=1).astype(np.int32))
    device.finish_panel(panel, squared_norms, depth)
    pairs = [
        (query_block, target_block, (query_block * tile_count + target_block) * BLOCK_TILES)
        for query_block in range(block_count)
        for target_block in range(block_count)
    ]
    batch = Batch(
        first_block=0,
        first_turn=0,
        turn_count=block_count,
        pair_count=xp.full(1, len(pairs), np.int64),
        pairs=device.copy_to_device(np.array(pairs, np.int32)),
        target_blocks=None,
        occupancy=xp.zeros(tile_count**2, np.uint32),
        candidates=xp.zeros(tile_count * row_count, np.uint32),
        accepted=xp.zeros(tile_count * row_count, np.uint32),
    )
    panels = Panels(
        depth=depth,
        queries=panel,
        targets=panel,
        query_squared_norms=squared_norms,
        target_squared_norms=squared_norms,
        reach=device.copy_to_device(reach),
        accepts=True,
        accept_reach=device.copy_to_device(accept_reach),
    )
    device.mark_candidates(batch, len(pairs), panels)

    def unpack_bitmap(bitmap: np.ndarray) -> np.ndarray:
        words = to_host(bitmap).reshape(tile_count, tile_count, LANES).transpose(0, 2, 1)[..., None]
        return (words >> np.arange(LANES, dtype=np.uint32) & 1).reshape(row_count, row_count).astype(bool)

    return FilterResult(candidates=unpack_bitmap(batch.candidates), accepted=unpack_bitmap(batch.accepted))


def satisfies_filter_error_bound(device: Device) -> bool:
    """Return whether the filter is right about long rows, at their distance from themselves and from their negatives.

    A row is one large value among many small ones. A tensor core that truncates the terms of a sum to the precision of
    the largest errs most on that, and the manual does not say how much.
    """
    indices, depth = np.arange(BLOCK_SIZE), 24 * DEPTH_STEP
    rows = np.repeat(1 + indices[:, None] // 4, depth, axis=1)
    large_axes = np.array([0, 9, depth // 2, depth - 1])[indices % 4]
    rows[indices, large_axes] = PANEL_RADIUS - 2 * LANES
    rows = np.concatenate([rows, -rows])
    is_negative = np.arange(len(rows)) >= BLOCK_SIZE
    distances_to_opposite = 4 * (rows * rows).sum(axis=1)
    result = run_filter(
        device,
        rows,
        reach=np.where(is_negative, distances_to_opposite, 0),
        accept_reach=np.where(is_negative, distances_to_opposite - 3, NO_REACH),
    )
    own_candidates, opposite_pairs = result.candidates[:BLOCK_SIZE, :BLOCK_SIZE], (BLOCK_SIZE + indices, indices)
    return bool(
        own_candidates.diagonal().all()
        and not own_candidates[large_axes[:, None] != large_axes].any()
        and result.candidates[opposite_pairs].all()
        and not result.accepted[opposite_pairs].any()
    )
