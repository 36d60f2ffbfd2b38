"""Result arrays that `DataFrame.assign` aligns with the rows of a Dask DataFrame whose layout is not reproducible.

`frame.assign(cluster=labels)` computes `frame` again. After a shuffle its rows may then be in another order than in
the fit, and Dask may fuse its Parquet partitions. `assign` calls a value that is callable, so these arrays are
callable, and look each row up by its values. That is valid because rows with equal coordinates, groups and times have
equal neighbors, and therefore equal labels.
"""

from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from gpudbscan.partitioned.dask_input import PersistedInput, has_shuffle, is_dask_frame
from gpudbscan.partitioned.tasks import LookupTable

PERSIST_ADVICE = "call .persist() on the DataFrame before the fit"
VALUE_COLUMN = "__gpudbscan_value"


def hash_rows(*blocks: Any) -> np.ndarray:
    """Return a 64-bit hash of each row of equally long pandas objects."""
    import pandas as pd

    columns = pd.concat([pd.DataFrame(block).reset_index(drop=True) for block in blocks], axis=1, ignore_index=True)
    return pd.util.hash_pandas_object(columns, index=False).to_numpy().view(np.int64)


def build_row_table(hash_blocks: list[np.ndarray], value_blocks: list[np.ndarray]) -> LookupTable:
    values = np.concatenate(value_blocks)
    keys, first_rows, key_indices = np.unique(np.concatenate(hash_blocks), return_index=True, return_inverse=True)
    table = LookupTable(keys=keys, values=values[first_rows])
    if (table.values[key_indices] != values).any():  # a hash collision, or equal rows at an undefined distance
        raise ValueError(f"rows with different labels cannot be distinguished after a shuffle; {PERSIST_ADVICE}")
    return table


def look_up_rows(X: Any, table: LookupTable, *columns: Any) -> Any:
    """Return one partition of X with each row's value as `VALUE_COLUMN`."""
    hashes = hash_rows(X, *columns)
    indices = np.searchsorted(table.keys, hashes).clip(max=len(table.keys) - 1)
    if (table.keys[indices] != hashes).any():
        raise ValueError(f"the Dask DataFrame gives different rows each time it is computed; {PERSIST_ADVICE}")
    return X.assign(**{VALUE_COLUMN: table.values[indices]})


class RowKeys(NamedTuple):
    """The columns that identify a row."""

    frames: list[Any]  # X, then groups and times if they are of the same frame; lazy, as the user passed them
    hash_blocks: list[Any]  # lazy hashes of the rows that were fitted, in the order of the labels

    def align_array(self, array: da.Array) -> "AlignedArray":
        aligned = AlignedArray(array.dask, array.name, array.chunks, dtype=array.dtype)
        aligned.row_keys = self
        return aligned


class AlignedArray(da.Array):
    """A Dask array with one value per fitted row."""

    row_keys: RowKeys

    def __call__(self, frame: Any) -> Any:
        """Return the values as a Series that is aligned with `frame`."""
        import dask.dataframe as dd
        from dask.dataframe.dask_expr._expr import are_co_aligned

        X, *columns = self.row_keys.frames
        if not are_co_aligned(frame.expr, X.expr):
            if has_shuffle(X):
                raise ValueError(f"X was shuffled, so its labels fit only X's own DataFrame; {PERSIST_ADVICE}")
            return dd.from_dask_array(self, index=frame.index)
        table = dask.delayed(build_row_table)(self.row_keys.hash_blocks, list(self.to_delayed(optimize_graph=False)))
        # Dask infers the columns that a task reads from those that it returns. If X's were not returned, it could
        # prune them from `frame`, and run a second shuffle for X.
        meta = X._meta.assign(**{VALUE_COLUMN: np.zeros(0, self.dtype)})
        return dd.map_partitions(look_up_rows, X, table, *columns, meta=meta, align_dataframes=False)[VALUE_COLUMN]


def find_row_keys(inputs: dict[str, Any], persisted: dict[str, PersistedInput]) -> RowKeys | None:
    """Return the keys of X's rows, or None if X has the same partitions and row order in every computation."""
    X = inputs["X"]
    if not is_dask_frame(X):
        return None
    if not has_shuffle(X) and X.optimize(fuse=False).npartitions == X.npartitions:
        return None
    from dask.dataframe.dask_expr._expr import are_co_aligned

    frame_names = [name for name in ("groups", "times") if is_dask_frame(inputs.get(name))]
    names = ["X", *(name for name in frame_names if are_co_aligned(X.expr, inputs[name].expr))]
    block_columns = zip(*(persisted[name].blocks for name in names), strict=True)
    hash_blocks = [dask.delayed(hash_rows)(*blocks) for blocks in block_columns]
    return RowKeys(frames=[inputs[name] for name in names], hash_blocks=hash_blocks)
