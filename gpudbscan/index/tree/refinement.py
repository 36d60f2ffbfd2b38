"""Order the rows of overfull Morton cells again at a finer scale, to any depth.

A key has a fixed number of bits, so a cluster far smaller than the data's extent can fall into one cell. Its rows would
stay in input order, each of its tiles would span it whole, and searches within it would be quadratic.

No key can hold a code of unbounded length. So the refined keys hold, above each row, the *strength* of the boundary
before that row: the coarser the cell that it ends, the higher. That is all that cutting the levels needs.
"""

import numpy as np

from gpudbscan.devices.base import Device
from gpudbscan.index.base import make_chunk_range, make_rows_record
from gpudbscan.index.tree.ordering import Ordering, make_keys
from gpudbscan.inputs.arrays import Array, to_host
from gpudbscan.kernels.tree.levels import OVERFULL_CELL_ROWS
from gpudbscan.kernels.tree.morton import GATHER_CHUNK_SIZE, gather_axis
from gpudbscan.metrics.metric import Points

MAX_DEPTH = 1 << 12  # above any real depth: each pass at least halves a cell's extent, or separates no rows and is last
MAX_REFINED_COLUMNS = 10  # a pass reads each column several times, and its key has only a few bits for each
SAMPLE_ROWS = 256
UNIT_CELL_RADIUS = 1 / 64  # the search radius that `make_keys` is given, for cells that are scaled to an extent of 1


def compute_boundary_strengths(device: Device, codes: Array, depth: int) -> Array:
    """Return the strength between each two consecutive sorted codes, or 0 where they are equal."""
    bit_lengths = device.xp.frexp((codes[1:] ^ codes[:-1]).astype(np.float64))[1]
    return device.xp.where(bit_lengths > 0, bit_lengths + 64 * (MAX_DEPTH - depth), 0)


def find_overfull_cells(device: Device, is_first: Array) -> tuple[Array, Array]:
    """Given which rows start a cell, return the indices of the rows of overfull cells, and their cells' numbers."""
    xp = device.xp
    sizes = xp.diff(xp.append(xp.flatnonzero(is_first), len(is_first)))
    indices = xp.flatnonzero((sizes > OVERFULL_CELL_ROWS)[is_first.cumsum() - 1])
    return indices, is_first[indices].cumsum() - 1


def choose_axes(device: Device, ordering: Ordering, row_ids: Array, cells: Array) -> list[int]:
    """Return the axes to order by. Of many columns, it takes those that vary most within the cells of a sample."""
    rows, all_axes = ordering.rows, list(range(ordering.axis_count))
    if rows.width <= MAX_REFINED_COLUMNS:
        return all_axes
    step = max(1, len(row_ids) // SAMPLE_ROWS)
    sample = rows.data[row_ids[::step]].astype(np.float64)
    if rows.scaled:
        sample *= rows.scale[row_ids[::step], None]
    sample, sample_cells = to_host(sample), to_host(cells[::step])
    with np.errstate(over="ignore"):
        gaps = abs(np.diff(sample, axis=0)[np.diff(sample_cells) == 0]).sum(axis=0)
    return sorted(np.argsort(-gaps)[:MAX_REFINED_COLUMNS].tolist()) + all_axes[rows.width :]


def scale_cells_to_unit(device: Device, ordering: Ordering, row_ids: Array, cells: Array) -> tuple[Array, Array]:
    """Return the rows' coordinates relative to their cells' boxes, and which rows' cells hold more than one point."""
    xp, cell_count, column = device.xp, int(cells[-1]) + 1, device.empty(len(row_ids), np.float64)

    def read_column(axis: int) -> Array:
        items = make_chunk_range(len(row_ids), GATHER_CHUNK_SIZE)
        device.launch(
            gather_axis, items, ordering.rows, axis, len(row_ids), row_ids, column, variant=ordering.variant, work=2
        )
        return column

    axes = choose_axes(device, ordering, row_ids, cells)
    lower_bounds, extents = xp.full((len(axes), cell_count), np.inf), xp.zeros(cell_count)
    coordinates = xp.empty((len(row_ids), len(axes)), np.float32)
    with np.errstate(over="ignore", invalid="ignore"):  # an overflow's NaN only costs order
        for index, axis in enumerate(axes):
            xp.minimum.at(lower_bounds[index], cells, read_column(axis))
            xp.maximum.at(extents, cells, column - lower_bounds[index][cells])
        row_extents = extents[cells]
        is_divisible = (row_extents > 0) & (row_extents < np.inf)
        for index, axis in enumerate(axes if is_divisible.any() else []):
            coordinates[:, index] = (read_column(axis) - lower_bounds[index][cells]) / row_extents
    return coordinates, is_divisible


def refine_ordering(device: Device, ordering: Ordering) -> None:
    """Reorder the overfull cells of `ordering.keys` in place, and replace the codes with boundary strengths."""
    xp, keys, row_mask = device.xp, ordering.keys, (1 << ordering.row_bits) - 1
    strengths = xp.full(len(keys), 64 * (MAX_DEPTH + 1), np.int32)
    strengths[1:] = compute_boundary_strengths(device, keys >> ordering.row_bits, depth=0)
    keys &= row_mask
    positions, cells = find_overfull_cells(device, strengths > 0)
    for depth in range(1, MAX_DEPTH):
        if not len(positions):
            break
        coordinates, is_divisible = scale_cells_to_unit(device, ordering, keys[positions], cells)
        positions, cells, coordinates = positions[is_divisible], cells[is_divisible], coordinates[is_divisible]
        if not len(positions):
            break
        fine = make_keys(device, make_rows_record(Points(X=coordinates)), UNIT_CELL_RADIUS)
        cell_bits, index_mask = int(cells[-1]).bit_length(), (1 << fine.row_bits) - 1
        codes = cells << 63 - cell_bits - fine.row_bits | fine.keys >> fine.row_bits + cell_bits
        fine_keys = device.sort(codes << fine.row_bits | fine.keys & index_mask)
        keys[positions] = keys[positions[fine_keys & index_mask]]
        is_first = strengths[positions] > 0
        fine_strengths = compute_boundary_strengths(device, fine_keys >> fine.row_bits, depth)
        strengths[positions[1:]] = xp.where(is_first[1:], strengths[positions[1:]], fine_strengths)
        if not (~is_first[1:] & (fine_strengths > 0)).any():
            break
        indices, cells = find_overfull_cells(device, strengths[positions] > 0)
        positions = positions[indices]
    keys |= strengths.astype(np.int64) << ordering.row_bits
