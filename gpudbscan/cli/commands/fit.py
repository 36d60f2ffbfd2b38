"""`gpudbscan fit`: check the outputs, cluster a file's points, write the outputs, and report."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

import gpudbscan
from gpudbscan.api.hdbscan_result import HdbscanResult
from gpudbscan.cli.columns import find_column
from gpudbscan.cli.commands.hdbscan import fit_hdbscan, resolve_method_flags
from gpudbscan.cli.fit_input import FitInput, read_fit_input, select_fit_coordinates
from gpudbscan.cli.formats.labeling import Labeling
from gpudbscan.cli.formats.reader import TableReader
from gpudbscan.cli.formats.registry import STANDARD_STREAM
from gpudbscan.cli.input_files import open_input
from gpudbscan.cli.messages import InputError, print_to_stderr
from gpudbscan.cli.output_files import (
    check_destination,
    check_distinct_outputs,
    check_output_directory,
    prepare_output,
    write_directory,
    write_rows,
)
from gpudbscan.cli.plot_files import check_plot, write_plot
from gpudbscan.cli.reports import format_eps, summarize_counts, summarize_settings
from gpudbscan.cli.summary_files import check_summary, check_summary_columns, write_summary
from gpudbscan.metrics.registry import get_traits

if TYPE_CHECKING:
    from gpudbscan.api.result import Result
    from gpudbscan.api.summary import Summary


def run_fit(args: argparse.Namespace) -> int:
    resolve_method_flags(args)
    writes_rows_to_stdout = args.output == STANDARD_STREAM
    if writes_rows_to_stdout and args.json:
        raise InputError("--json and -o - both use standard output; write the rows to a file")
    if args.scheduler and args.plot:
        raise InputError("--plot needs all the points in one process; omit --plot or --scheduler")
    if args.scheduler and args.output is not None:
        check_output_directory(args.output, args.file)
    elif args.output is not None:
        check_destination(args.output, args.file)
    _check_summary_flags(args)
    if args.plot:
        if args.metric is not None and get_traits(args.metric).is_precomputed:
            raise InputError("--plot needs coordinates, and a precomputed matrix has none")
        check_plot(args.plot, args.file)
    with open_input(args) as reader:
        selection = select_fit_coordinates(reader, args)
        if args.output is not None and not args.scheduler:
            writer = prepare_output(args.output, reader)
        fit_input = read_fit_input(reader, args, selection)
        if args.summary:
            check_summary_columns(args.summary, get_traits(fit_input.options["metric"]), fit_input.X.shape[1])
        result = (
            fit_hdbscan(fit_input.points, args, fit_input.options)
            if args.method == "hdbscan"
            else _fit_dbscan(fit_input, args)
        )
        cluster_summary = result.summarize(fit_input.X) if args.summary or args.deduplicate else None
        representatives = cluster_summary.representatives if cluster_summary is not None and args.deduplicate else None
        if representatives is not None:
            row_count = len(fit_input.X) + fit_input.skipped_row_count
            kept_count = row_count - int(result.sizes.sum()) + len(representatives)
            print_to_stderr(f"Keeping {kept_count:,} of {row_count:,} rows.")
        if args.output is not None and args.scheduler:
            assert not isinstance(result, HdbscanResult)
            write_directory(args.output, reader, result, representatives)
        elif args.output is not None:
            write_rows(args.output, writer, _label_rows(reader, fit_input, result, representatives))
        if cluster_summary is not None and args.summary:
            write_summary(args.summary, _name_summary(cluster_summary, reader, fit_input, args), reader)
        if args.plot:
            write_plot(args.plot, lambda ax: gpudbscan.plot(fit_input.X, result, ax=ax, names=fit_input.names))
        if args.json:  # labels on a Dask cluster can be counted only while the reader is open
            summary = summarize_settings(fit_input, result) | summarize_counts(result)
            print(json.dumps(summary | _summarize_execution(result, args)))
        elif writes_rows_to_stdout:
            print_to_stderr(str(result))
        else:
            print(result)
    return 0


def _fit_dbscan(fit_input: FitInput, args: argparse.Namespace) -> Result:
    result = gpudbscan.fit(
        fit_input.points,
        args.eps,
        args.min_samples,
        sample_weight=fit_input.sample_weight,
        border=args.border,
        min_cluster_size=args.min_cluster_size,
        max_cluster_size=args.max_cluster_size,
        **fit_input.options,
    )
    if args.eps == "auto":
        print_to_stderr(f"Using the suggested eps, {format_eps(result.eps, result.metric)}; --eps sets another.")
    return result


def _label_rows(
    reader: TableReader, fit_input: FitInput, result: Result | HdbscanResult, representatives: np.ndarray | None
) -> Labeling:
    # Text has no types, and a guess could change a value. Only the coordinates are known to be numbers.
    is_parsed = reader.delimiter and reader.geometry is None
    parsed_columns = dict(zip(fit_input.columns, fit_input.stored_values.T, strict=True)) if is_parsed else None
    labeling = Labeling(reader, result, parsed_columns)
    if representatives is not None:
        labeling.deduplicate(representatives, fit_input.stored_values)
    return labeling


def _check_summary_flags(args: argparse.Namespace) -> None:
    if args.deduplicate and args.output is None:
        raise InputError("--deduplicate selects the rows that -o writes; pass -o too")
    if (args.summary or args.deduplicate) and args.metric is not None and get_traits(args.metric).is_precomputed:
        raise InputError("--summary and --deduplicate need coordinates, and a precomputed matrix has none")
    if args.summary is not None:
        check_summary(args.summary, args.file)
    check_distinct_outputs({"-o": args.output, "--summary": args.summary, "--plot": args.plot})


def _name_summary(summary: Summary, reader: TableReader, fit_input: FitInput, args: argparse.Namespace) -> Summary:
    """The library saw an array and group ids. Give the summary the file's column names and group values."""
    if len(fit_input.names) == fit_input.X.shape[1]:  # a column of lists has one name for many coordinates
        summary = replace(summary, column_names=tuple(fit_input.names))
    if args.groups is not None and not args.scheduler:  # workers pass the values themselves
        summary = replace(
            summary, groups=reader.read_groups_at(find_column(reader, args.groups), summary.representatives)
        )
    return summary


def _summarize_execution(result: Result | HdbscanResult, args: argparse.Namespace) -> dict[str, Any]:
    return {
        "eps_suggested": args.method == "dbscan" and args.eps == "auto",
        "sizes": result.sizes.tolist(),
        "device": result.plan.device,
        "engine": result.plan.engine,
        "seconds": dict(result.plan.seconds),
    }
