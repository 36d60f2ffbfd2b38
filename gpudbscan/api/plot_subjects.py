"""What a plot needs of a clustering, read from a result or from a fitted estimator."""

from typing import Any, NamedTuple

import numpy as np

from gpudbscan.api.base_result import format_count
from gpudbscan.inputs.arrays import to_host
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import find_traits, get_eps_unit


class PlotSubject(NamedTuple):
    labels: np.ndarray  # -1 for noise
    core_mask: np.ndarray | None  # None if the method has no borders
    spec: Spec
    title: str


def read_subject(clustering: Any) -> PlotSubject:
    eps = core_mask = None
    if hasattr(clustering, "training_data"):
        labels, spec = to_host(clustering.labels), clustering.training_data.spec
        if hasattr(clustering, "core_mask"):
            core_mask, eps = to_host(clustering.core_mask), clustering.eps
    elif hasattr(clustering, "fit_predict") and not isinstance(clustering, type):
        from sklearn.utils.validation import check_is_fitted

        check_is_fitted(clustering, "labels_")
        labels = np.maximum(to_host(clustering.labels_), -1)  # scikit-learn's HDBSCAN has several codes for noise
        spec = get_estimator_spec(clustering)
        if hasattr(clustering, "core_sample_indices_"):
            core_mask, eps = np.zeros(len(labels), bool), getattr(clustering, "eps_", clustering.eps)
            core_mask[to_host(clustering.core_sample_indices_)] = True
    else:
        raise TypeError(
            f"result must be what gpudbscan.fit returns, or a fitted estimator; got a {type(clustering).__name__}"
        )
    title = format_count(int(labels.max()) + 1, "cluster")
    if eps is not None:
        title += f" at eps {format_eps(eps, get_eps_unit(spec))}, min_samples {clustering.min_samples}"
    return PlotSubject(labels=labels.astype(np.int64, copy=False), core_mask=core_mask, spec=spec, title=title)


def get_estimator_spec(estimator: Any) -> Spec:
    """This package's estimators store the metric that a CRS selected. An unknown metric is drawn as Euclidean."""
    if "spec" in getattr(estimator, "_rule", {}):
        return Spec.from_plain_data(estimator._rule["spec"])
    metric = getattr(estimator, "metric", None)
    return Spec(metric=metric) if find_traits(metric) else Spec()


def format_eps(eps: float, unit: str | None) -> str:
    rounded = float(f"{eps:.4g}")  # then formatted in full, so that 30000 is not 3e+04
    return f"{rounded:,.10g} {unit or ''}".rstrip()
