"""`gpudbscan eps`: suggest eps for a file, and count the clusters at nearby values."""

from __future__ import annotations

import argparse
import json

import gpudbscan
from gpudbscan.cli.fit_input import read_fit_input, select_fit_coordinates
from gpudbscan.cli.input_files import open_input
from gpudbscan.cli.plot_files import check_plot, write_plot
from gpudbscan.cli.reports import format_eps, summarize_counts, summarize_settings

SWEEP_FACTORS = (0.5, 0.7, 0.85, 1, 1.2, 1.4, 2)  # of the suggested eps


def run_eps(args: argparse.Namespace) -> int:
    if args.plot:
        check_plot(args.plot, args.file)
    with open_input(args) as reader:
        fit_input = read_fit_input(reader, args, select_fit_coordinates(reader, args))
        X, weights, options = fit_input.points, fit_input.sample_weight, fit_input.options
        eps = gpudbscan.suggest_eps(X, args.min_samples, sample_weight=weights, **options)
        eps_values = [eps if factor == 1 else float(f"{eps * factor:.3g}") for factor in SWEEP_FACTORS]
        results = gpudbscan.sweep(X, eps_values, args.min_samples, sample_weight=weights, **options)
        if args.plot:
            write_plot(args.plot, lambda ax: gpudbscan.plot_k_distances(X, args.min_samples, ax=ax, eps=eps, **options))
    if args.json:
        sweep = [summarize_counts(result) for result in results]
        print(json.dumps(summarize_settings(fit_input, results[0]) | {"eps": eps, "sweep": sweep}))
    else:
        print(f"Suggested eps for --min-samples {args.min_samples}: {format_eps(eps, options['metric'])}\n")
        print(results)
    return 0
