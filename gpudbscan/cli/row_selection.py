"""Decides which rows take no part in the fit: the format's own flags, then `--where`, then `--skip-invalid`.

A skipped row stays in the output, and each reason is reported with the number of rows that it added.
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING

import numpy as np

from gpudbscan.cli.formats.reader import SkipReason, TableReader
from gpudbscan.cli.messages import InputError, format_column_names
from gpudbscan.metrics.registry import get_traits
from gpudbscan.metrics.transforms import MAX_LATITUDES

if TYPE_CHECKING:
    from gpudbscan.cli.times import TimeSource


def skip_unselected_rows(
    reader: TableReader,
    args: Namespace,
    *,
    metric: str,
    columns: Sequence[int],
    weight_column: int | None,
    group_column: int | None,
    time_source: TimeSource | None,
) -> None:
    """Set the skipped rows of `reader`. `columns` are the coordinates, with the latitude first if there is one."""
    traits = get_traits(metric)
    if traits.is_precomputed and (args.where is not None or args.skip_invalid):
        raise InputError("--where and --skip-invalid select points, and a precomputed matrix has none; omit them")
    reader.skip_flagged_rows()
    if args.where is not None:
        from gpudbscan.cli.where import WhereRule

        reader.set_decimal_mark(columns)
        reader.apply_skip_rule(WhereRule(args.where, reader))
    if not args.skip_invalid:
        return
    reader.set_decimal_mark(columns)
    max_latitude = MAX_LATITUDES.get(traits.angle_unit or "", np.inf)
    problem = "empty, not a finite number or out of range" if traits.angle_unit else "empty or not a finite number"
    _skip_invalid_cells(reader, columns, problem, methodcaller("find_invalid_numbers", columns, max_latitude))
    if weight_column is not None:
        find_rows = methodcaller("find_invalid_numbers", [weight_column])
        _skip_invalid_cells(reader, [weight_column], "empty or not a finite number", find_rows)
    if group_column is not None:
        find_rows = methodcaller("find_invalid_groups", group_column)
        _skip_invalid_cells(reader, [group_column], "empty, missing or infinite", find_rows)
    if time_source is not None:
        _skip_invalid_cells(reader, [time_source.column], "empty or not a time", time_source.find_invalid_rows)


def _skip_invalid_cells(
    reader: TableReader, columns: Sequence[int], problem: str, find_rows: Callable[[TableReader], np.ndarray]
) -> None:
    """`find_rows` returns one bool for each unskipped row."""
    names = format_column_names([reader.column_names[column] for column in columns])
    subject = names if len(columns) == 1 else f"one of {names}"
    reason = SkipReason(text=f"{subject} is {problem}", is_unexpected=True)
    reader.apply_skip_rule(partial(_expand_mask, reason, find_rows))


def _expand_mask(
    reason: SkipReason, find_rows: Callable[[TableReader], np.ndarray], reader: TableReader
) -> dict[SkipReason, np.ndarray]:
    if reader.skipped_mask is None:
        return {reason: find_rows(reader)}
    mask = np.zeros_like(reader.skipped_mask)
    if reader.unskipped_row_count:  # one file of a directory may have none
        mask[~reader.skipped_mask] = find_rows(reader)
    return {reason: mask}
