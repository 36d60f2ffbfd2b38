"""Reads what `fit` and `eps` pass to the library: the coordinates, weights, groups and times of the unskipped rows."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpudbscan.cli.columns import find_column
from gpudbscan.cli.coordinates import CoordinateSelection, read_coordinates, select_coordinates
from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.messages import InputError
from gpudbscan.cli.row_selection import skip_unselected_rows
from gpudbscan.devices.host_memory import get_available_memory
from gpudbscan.inputs.validation import check_bytes
from gpudbscan.planning.geometry_input import GeoreferencedPoints

if TYPE_CHECKING:
    from gpudbscan.cli.times import TimeSource

MAX_INPUT_MEMORY_FRACTION = 0.25  # of available memory; larger coordinates are mapped from a scratch file
FORWARDED_OPTIONS = ("p", "metric_params", "boxsize", "device", "algorithm", "n_jobs", "max_memory", "progress")


class FitInput(NamedTuple):
    X: np.ndarray
    points: Any  # X with its CRS, if it has one, for the library's fits
    stored_values: np.ndarray  # of `columns`, as in the file
    columns: list[int]
    names: list[str]  # of the columns of X
    column_names: list[str]
    sample_weight: np.ndarray | None
    options: dict[str, Any]  # keyword arguments that `fit`, `suggest_eps` and `sweep` all accept
    skipped_row_count: int


def select_fit_coordinates(reader: TableReader, args: argparse.Namespace) -> CoordinateSelection:
    reserved_columns = [find_column(reader, name) for name in (args.sample_weight, args.groups) if name is not None]
    if time_source := _find_time_source(reader, args):
        reserved_columns.append(time_source.column)
    return select_coordinates(reader, args, reserved_columns)


def read_fit_input(reader: TableReader, args: argparse.Namespace, selection: CoordinateSelection) -> FitInput:
    weight_column = None if args.sample_weight is None else find_column(reader, args.sample_weight)
    group_column = None if args.groups is None else find_column(reader, args.groups)
    time_source = _find_time_source(reader, args)
    max_bytes = np.inf if args.max_memory is None else check_bytes(args.max_memory)
    reader.max_in_memory_bytes = min(max_bytes, MAX_INPUT_MEMORY_FRACTION * get_available_memory())
    skip_unselected_rows(
        reader,
        args,
        weight_column=weight_column,
        group_column=group_column,
        time_source=time_source,
        **selection.get_validation_arguments(),
    )
    coordinates = read_coordinates(reader, selection, args)
    X, metric, georeference = coordinates.X, selection.metric, coordinates.georeference
    options = {name: getattr(args, name) for name in FORWARDED_OPTIONS}
    options |= {"metric": metric, "groups": None if group_column is None else reader.read_group_ids(group_column)}
    if time_source is not None:
        options |= time_source.read_options(reader)
    return FitInput(
        X=X,
        points=GeoreferencedPoints(X=X, georeference=georeference) if georeference else X,
        stored_values=coordinates.stored_values,
        columns=selection.columns,
        names=coordinates.names,
        column_names=[reader.column_names[column] for column in selection.columns],
        sample_weight=None if weight_column is None else reader.read_numeric_columns([weight_column]).ravel(),
        options=options,
        skipped_row_count=reader.skipped_row_count,
    )


def _find_time_source(reader: TableReader, args: argparse.Namespace) -> TimeSource | None:
    if args.time is None:
        if args.time_eps is not None or args.date_order is not None:
            raise InputError("--time-eps and --date-order apply to a column of times; name it with --time COLUMN")
        return None
    if args.time_eps is None:
        raise InputError("--time needs --time-eps, the greatest time between two neighbors, such as 5min")
    from gpudbscan.cli.times import TimeSource

    column = find_column(reader, args.time)
    name = reader.column_names[column]
    return TimeSource(column=column, name=name, time_eps=args.time_eps, date_order=args.date_order)
