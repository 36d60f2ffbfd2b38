"""Find the values that scikit-learn's HDBSCAN accepts and an index does not: NaN and infinity."""

from typing import Any

import numpy as np

from gpudbscan.inputs.arrays import get_array_module, is_sparse, iterate_row_blocks, to_array, to_host, use_device_of

INFINITE_LABEL, MISSING_LABEL = -2, -3


def label_non_finite_rows(X: Any) -> np.ndarray | None:
    """Return 0 for each finite row, and a label for each other; None if all are finite.

    As in scikit-learn, a row is missing if its values add up to NaN, as infinities of both signs do.
    """
    points = to_array(X)
    if points.ndim != 2 or points.dtype.kind != "f":
        return None
    with use_device_of(points), np.errstate(invalid="ignore"):
        if is_sparse(points):
            entries = points.tocoo()
            sums = np.bincount(entries.row, np.where(np.isfinite(entries.data), 0, entries.data), points.shape[0])
        else:
            xp, blocks = get_array_module(points), [points[rows] for rows in iterate_row_blocks(points)]
            if all(xp.isfinite(block).all() for block in blocks):
                return None
            sums = to_host(xp.concatenate([xp.where(xp.isfinite(block), 0, block).sum(axis=1) for block in blocks]))
    if not sums.any():
        return None
    return np.where(np.isnan(sums), MISSING_LABEL, np.where(sums == 0, 0, INFINITE_LABEL))


def drop_infinite_entries(distances: Any) -> Any:
    """Return a dense matrix that holds positive infinity as a sparse one of its other entries, with zeros stored."""
    if is_sparse(distances) or (matrix := to_host(distances)).ndim != 2 or not np.isposinf(matrix).any():
        return distances
    from scipy.sparse import csr_array

    stored_mask = ~np.isposinf(matrix)
    return csr_array((matrix[stored_mask], np.nonzero(stored_mask)), matrix.shape)
