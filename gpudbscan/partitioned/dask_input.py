"""Compute Dask inputs together and once, so that row i of each per-row argument is the same row.

Dask optimizes each collection separately, and the row order after its disk-based shuffle differs between runs. So
columns of one frame that are computed separately, or twice, may be in different orders.
"""

from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from gpudbscan.inputs.arrays import is_sparse, to_host

DISK_SHUFFLE_KEY_PREFIX = "zpartd-"  # of the task that opens a disk-based shuffle's store


class PersistedInput(NamedTuple):
    """A per-row argument as computed blocks of consecutive rows. A frame's blocks stay pandas objects."""

    blocks: list[Delayed]
    row_counts: list[int]
    row_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.row_counts), *self.row_shape

    def slice_rows(self, offsets: list[int]) -> list[Delayed]:
        """Return one lazy block for each interval between consecutive `offsets`."""
        block_offsets = np.array([0, *accumulate(self.row_counts)])
        slices = []
        for start, stop in pairwise(offsets):
            bounds = block_offsets.clip(start, stop)
            indices = np.flatnonzero(np.diff(bounds))
            row_ranges = np.c_[bounds[indices], bounds[indices + 1]] - block_offsets[indices, None]
            slices.append(dask.delayed(concatenate_blocks)(row_ranges, *(self.blocks[index] for index in indices)))
        return slices


def concatenate_blocks(row_ranges: np.ndarray, *blocks: Any) -> Any:
    """Concatenate one (start, stop) range of each block, with the type promotion of Dask's own `compute`."""
    if any(map(is_sparse, blocks)):
        raise ValueError("the chunks of X must be dense; convert them with map_blocks")
    slices = [
        getattr(block, "iloc", block)[start:stop] for block, (start, stop) in zip(blocks, row_ranges, strict=True)
    ]
    if len(slices) == 1:
        return slices[0]
    if hasattr(slices[0], "iloc"):
        from dask.dataframe.dispatch import concat

        return concat(slices)
    return (np.ma if any(map(np.ma.isMA, slices)) else np).concatenate(slices)


def is_dask_frame(values: Any) -> bool:
    """Return whether `values` is a Dask DataFrame, Series or Index."""
    return dask.is_dask_collection(values) and hasattr(values, "to_dask_array")


def has_shuffle(frame: Any) -> bool:
    """Return whether the row order or the partitioning of `frame` may differ between two computations."""
    from dask.dataframe.dask_expr._merge import Merge
    from dask.dataframe.dask_expr._shuffle import ShuffleBase

    return any(isinstance(node, ShuffleBase | Merge) for node in frame.expr.lower_completely().walk())


def simplify_frames(frames: list[Any]) -> list[Any]:
    """Push column selections down to the source for all `frames` jointly, if that keeps their rows aligned.

    Pushing a selection through a shuffle may duplicate the shuffle. Dask's full optimizer is never used, because it
    also fuses small Parquet partitions, and the labels must have one chunk per partition of X.
    """
    if not frames or any(map(has_shuffle, frames)):
        return frames
    from dask.dataframe.dask_expr import new_collection

    simplified = list(map(new_collection, dask.base.collections_to_expr(frames).simplify().operands))
    is_same_partitioning = all(old.npartitions == new.npartitions for old, new in zip(frames, simplified, strict=True))
    return simplified if is_same_partitioning else frames


def check_shuffles_are_shared(collections: dict[str, Any]) -> None:
    """Refuse an array whose graph has its own copy of a disk-based shuffle: its row order cannot be recovered."""
    if len(collections) < 2 or all(map(is_dask_frame, collections.values())):
        return
    shuffle_keys = {
        name: frozenset(key for key in values.__dask_graph__() if DISK_SHUFFLE_KEY_PREFIX in str(key))
        for name, values in collections.items()
    }
    shuffled = {name: keys for name, keys in shuffle_keys.items() if keys}
    if len(set(shuffled.values())) > 1:
        raise ValueError(
            f"{' and '.join(shuffled)} come from separate runs of a Dask shuffle, so their row orders differ; pass the "
            "DataFrame's columns without .values or .to_dask_array(), or call .persist() on the DataFrame first"
        )


def split_into_row_blocks(values: Any) -> list[Delayed]:
    """Return unoptimized blocks, so that tasks that several inputs share keep one key and run once."""
    if is_dask_frame(values):
        return list(values.to_delayed(optimize_graph=False))
    if any(block_count > 1 for block_count in values.numblocks[1:]):
        if np.isnan(values.shape[1:]).any():
            values = values.copy().compute_chunk_sizes()
        values = values.rechunk(dict.fromkeys(range(1, values.ndim), -1))
    return list(np.ravel(values.to_delayed(optimize_graph=False)))


def get_block(block: Any) -> Any:
    return block


def get_block_shape(block: Any) -> tuple[int, ...]:
    return tuple(map(int, block.shape))


def persist_inputs(inputs: dict[str, Any]) -> dict[str, PersistedInput]:
    """Compute Dask collections in one graph."""
    check_shuffles_are_shared(inputs)
    frame_names = [name for name, values in inputs.items() if is_dask_frame(values)]
    inputs = inputs | dict(zip(frame_names, simplify_frames([inputs[name] for name in frame_names]), strict=True))
    lazy_blocks = {name: split_into_row_blocks(values) for name, values in inputs.items()}
    # Each block gets a new key: under its own, a later computation of the same frame could replace it.
    rename_block = dask.delayed(get_block, pure=False)
    all_blocks = dask.persist(*(rename_block(block) for blocks in lazy_blocks.values() for block in blocks))
    remaining = zip(all_blocks, dask.compute(*map(dask.delayed(get_block_shape), all_blocks)), strict=True)
    persisted = {}
    for name in inputs:
        blocks, shapes = zip(*islice(remaining, len(lazy_blocks[name])), strict=True)
        row_counts = [shape[0] for shape in shapes]
        persisted[name] = PersistedInput(blocks=list(blocks), row_counts=row_counts, row_shape=shapes[0][1:])
    return persisted


def wrap_array(values: np.ndarray, row_counts: list[int]) -> PersistedInput:
    """Split an in-memory column into blocks of `row_counts` rows."""
    blocks = [dask.delayed(block, traverse=False) for block in np.split(values, np.cumsum(row_counts[:-1], dtype=int))]
    return PersistedInput(blocks=blocks, row_counts=row_counts, row_shape=())


def select_cores(X: PersistedInput, core_mask: da.Array) -> tuple[da.Array, da.Array]:
    """Return the lazy row indices of the cores, and those rows of X."""
    dtype = dask.delayed(to_host)(X.blocks[np.argmax(X.row_counts)]).dtype.compute()
    chunks = [
        da.from_delayed(dask.delayed(to_host)(block), (row_count, *X.row_shape), dtype)
        for block, row_count in zip(X.blocks, X.row_counts, strict=True)
    ]
    row_indices = da.arange(len(core_mask), chunks=core_mask.chunks, dtype=np.int64)
    return row_indices[core_mask], da.concatenate(chunks)[core_mask]
