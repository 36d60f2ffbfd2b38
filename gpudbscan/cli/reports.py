"""The parts of their reports that `fit` and `eps` share. The keys of the JSON summary are documented for users."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gpudbscan.api.hdbscan_result import HdbscanResult
from gpudbscan.cli.fit_input import FitInput
from gpudbscan.metrics.registry import get_traits

if TYPE_CHECKING:
    from gpudbscan.api.result import Result


def format_eps(eps: float, metric: str) -> str:
    """Every digit of `eps`, so that passing it to --eps gives the same labels, and its unit."""
    unit = get_traits(metric).eps_unit
    return f"{float(eps)!r} {unit}" if unit else repr(float(eps))


def summarize_settings(fit_input: FitInput, result: Result | HdbscanResult) -> dict[str, Any]:
    return {
        "rows": len(fit_input.X) + fit_input.skipped_row_count,
        "skipped": fit_input.skipped_row_count,
        "columns": fit_input.column_names,
        "metric": result.metric,
        "min_samples": result.min_samples,
    } | ({} if isinstance(result, HdbscanResult) or result.time_eps is None else {"time_eps": result.time_eps})


def summarize_counts(result: Result | HdbscanResult) -> dict[str, Any]:
    if isinstance(result, HdbscanResult):
        eps, core_count, border_count = None, int(result.sizes.sum()), 0
    else:
        eps, core_count, border_count = result.eps, int(result.core_mask.sum()), int(result.border_mask.sum())
    return {
        "eps": eps,
        "clusters": int(result.n_clusters),
        "core": core_count,
        "border": border_count,
        "noise": int(result.noise_mask.sum()),
        "largest": int(result.sizes.max(initial=0)),
    }
