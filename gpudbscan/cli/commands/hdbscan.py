"""`gpudbscan fit --method hdbscan`: its flags, and its call of the library."""

import argparse
from typing import Any

from gpudbscan.api.hdbscan_result import HdbscanResult
from gpudbscan.api.hierarchy import build_hierarchy, check_selection_options
from gpudbscan.cli.messages import InputError

DEFAULT_MIN_SAMPLES = 5
DEFAULT_MIN_CLUSTER_SIZES = {"dbscan": 1, "hdbscan": 5}
# The flags that only one method takes, by destination, with their defaults.
METHOD_FLAGS: dict[str, dict[str, Any]] = {
    "dbscan": {"eps": "auto", "border": "first", "sample_weight": None, "time": None, "scheduler": None},
    "hdbscan": {"selection": "eom", "selection_epsilon": 0.0, "allow_single_cluster": False},
}


def resolve_method_flags(args: argparse.Namespace) -> None:
    """Refuse a flag that `--method` would ignore, and set the defaults that depend on it."""
    for method, defaults in METHOD_FLAGS.items():
        for name, default in defaults.items():
            if method != args.method and getattr(args, name) != default:
                raise InputError(f"--{name.replace('_', '-')} applies only to --method {method}")
    if args.min_cluster_size is None:
        args.min_cluster_size = DEFAULT_MIN_CLUSTER_SIZES[args.method]
    if args.min_samples is None:
        args.min_samples = args.min_cluster_size if args.method == "hdbscan" else DEFAULT_MIN_SAMPLES
    if args.method == "hdbscan":  # before the file is read; the unit of epsilon is not known yet
        check_selection_options(args.min_cluster_size, args.selection, 0.0, False, args.max_cluster_size)


def fit_hdbscan(X: Any, args: argparse.Namespace, options: dict[str, Any]) -> HdbscanResult:
    return build_hierarchy(X, args.min_samples, **options).extract_hdbscan(
        min_cluster_size=args.min_cluster_size,
        method=args.selection,
        epsilon=args.selection_epsilon,
        allow_single_cluster=args.allow_single_cluster,
        max_cluster_size=args.max_cluster_size,
    )
