"""Everything besides a plain fit, each beside what a user would otherwise run.

Each function in `FEATURES` yields groups of cases for one feature. `FeatureConfig.scale` multiplies its row counts.
"""

from benchmarks.features import fits, functions
from benchmarks.features.config import CaseGroups, FeatureConfig

FEATURES = {
    "neighbors": functions.make_neighbor_cases,
    "k-distances": functions.make_k_distances_cases,
    "groups": fits.make_group_cases,
    "times": fits.make_time_cases,
    "sparse-cosine": fits.make_sparse_cosine_cases,
    "predict": functions.make_predict_cases,
    "summarize": functions.make_summary_cases,
    "nearest-border": fits.make_nearest_border_cases,
    "gaussian": fits.make_gaussian_cases,
    "estimator": functions.make_estimator_cases,
    "weights": fits.make_weight_cases,
    "periodic": fits.make_periodic_cases,
    "sweep": functions.make_sweep_cases,
    "suggest-eps": functions.make_suggest_eps_cases,
    "max-memory": fits.make_max_memory_cases,
    "awkward": fits.make_degenerate_input_cases,
    "auto": fits.make_index_choice_cases,
    "command-line": functions.make_command_line_cases,
    "dask": functions.make_dask_cases,
    "metrics": fits.make_metric_cases,
}


def make_cases(names: list[str], scale: float, device: str) -> CaseGroups:
    for name in names or FEATURES:
        yield from FEATURES[name](FeatureConfig(scale, device))
