"""Every metric by name. A new metric is one item of `ENTRIES`: its name, its builder and its traits."""

import re
import warnings
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np

from gpudbscan.inputs.arrays import Array, is_sparse
from gpudbscan.inputs.validation import check_eps
from gpudbscan.kernels.runtime.variant import BRAY_CURTIS, CANBERRA
from gpudbscan.metrics import builders, transforms
from gpudbscan.metrics.metric import Metric, Points, Spec
from gpudbscan.metrics.traits import MetricTraits

EARTH_RADIUS_METERS = 6_371_008.8  # the mean radius
DEFAULT_METRIC = "euclidean"
DEGREES_METRIC = "geographic"
METERS_PER_UNIT = {"cm": 0.01, "m": 1.0, "km": 1000.0, "mi": 1609.344, "ft": 0.3048}


class MetricEntry(NamedTuple):
    traits: MetricTraits
    build: Callable[..., Metric]  # of X, and of `metric_params` as keyword arguments
    aliases: tuple[str, ...]


def define_metric(name: str, build: Callable[..., Metric], aliases: tuple[str, ...] = (), **traits: Any) -> MetricEntry:
    return MetricEntry(traits=MetricTraits(name=name, **traits), build=build, aliases=aliases)


def define_bit_metric(name: str, formula: Callable[[Any, Any, int], Any], aliases: tuple[str, ...] = ()) -> MetricEntry:
    """A metric on rows as sets of their non-zero columns. For given set sizes it must not rise with `shared`."""
    return define_metric(name, lambda X: Metric("bits", formula=formula), aliases, family="bits")


PLAIN_NORM: dict[str, Any] = {"accepts_sparse": True, "accepts_boxsize": True}
ENTRIES = (
    define_metric("euclidean", builders.build_euclidean, ("l2",), measures_length=True, **PLAIN_NORM),
    define_metric("sqeuclidean", lambda X: Metric("norm"), **PLAIN_NORM),
    define_metric(
        "manhattan", lambda X: builders.build_minkowski(X, 1.0), ("l1", "cityblock"), measures_length=True, **PLAIN_NORM
    ),
    define_metric(
        "chebyshev", lambda X: builders.build_minkowski(X, np.inf), accepts_boxsize=True, measures_length=True
    ),
    define_metric("minkowski", builders.build_minkowski, measures_length=True, **PLAIN_NORM),
    define_metric("seuclidean", builders.build_seuclidean, copies_rows=True, learned_statistic="variance"),
    define_metric("mahalanobis", builders.build_mahalanobis, copies_rows=True, learned_statistic="covariance"),
    define_metric(
        "cosine",
        lambda X: builders.build_angular(X, transforms.normalize_rows),
        normalizes_rows=True,
        has_zero_rows=True,
        accepts_sparse=True,
    ),
    define_metric(
        "correlation",
        lambda X: builders.build_angular(X, transforms.normalize_centered_rows),
        normalizes_rows=True,
        copies_rows=True,
    ),
    define_metric(
        "haversine",
        lambda X: builders.build_spherical(X, degrees=False, radius=1.0),
        angle_unit="radians",
        copies_rows=True,
    ),
    define_metric(
        "geographic",
        lambda X: builders.build_spherical(X, degrees=True, radius=EARTH_RADIUS_METERS),
        angle_unit="degrees",
        eps_unit="m",
        copies_rows=True,
    ),
    # The last term gives SciPy's 0 for two empty rows.
    define_bit_metric(
        "jaccard", lambda shared, differing, width: differing / (shared + differing + (shared + differing == 0))
    ),
    define_bit_metric("dice", lambda shared, differing, width: differing / (2 * shared + differing)),
    define_bit_metric(
        "rogerstanimoto", lambda shared, differing, width: 2 * differing / (width + differing), ("sokalmichener",)
    ),
    define_bit_metric("russellrao", lambda shared, differing, width: (width - shared) / width),
    define_bit_metric("sokalsneath", lambda shared, differing, width: 2 * differing / (shared + 2 * differing)),
    define_metric("hamming", builders.build_hamming, ("matching",), family="library", has_binary_form=True),
    define_metric("yule", builders.build_yule, family="library"),
    define_metric("braycurtis", partial(builders.build_ratio, "braycurtis", BRAY_CURTIS), family="ratio"),
    define_metric("canberra", partial(builders.build_ratio, "canberra", CANBERRA), family="ratio"),
    define_metric(
        "nan_euclidean",
        lambda X: Metric("library", formula=builders.compute_nan_euclidean),
        family="library",
        allows_nan=True,
    ),
    define_metric("precomputed", lambda X: Metric("precomputed"), family="precomputed", accepts_sparse=True),
)
METRICS = {name: entry for entry in ENTRIES for name in (entry.traits.name, *entry.aliases)}
CALLABLE_TRAITS = MetricTraits(name="callable", family="library", accepts_sparse=True, is_thread_safe=False)


def find_traits(metric: Any) -> MetricTraits | None:
    """The traits of a metric's name, alias or callable; None for anything else."""
    if isinstance(metric, str):
        return METRICS[metric].traits if metric in METRICS else None
    return CALLABLE_TRAITS if callable(metric) else None


def get_traits(metric: Any) -> MetricTraits:
    """The traits of a metric's name, alias or callable. Anything else is a ValueError."""
    if (traits := find_traits(metric)) is None:
        raise ValueError(f"metric must be a callable or one of {', '.join(sorted(METRICS))}; got {metric!r}")
    return traits


def format_metric_names(trait: str) -> str:
    return ", ".join(entry.traits.name for entry in ENTRIES if getattr(entry.traits, trait))


def collect_metric_parameters(spec: Spec, name: str) -> dict[str, Any]:
    """`metric_params`, with `p` where it counts. Elsewhere scikit-learn ignores `p`, and so do we."""
    if spec.metric_params is None:
        return {"p": spec.p} if name == "minkowski" and spec.p is not None else {}
    if not isinstance(spec.metric_params, dict):
        raise TypeError(f"metric_params must be a dict or None; got {spec.metric_params!r}")
    parameters = collect_metric_parameters(spec._replace(metric_params=None), name) | spec.metric_params
    if name == "callable":
        return parameters
    if "p" in spec.metric_params and spec.p is not None:  # scikit-learn's own warning, which users' filters match
        message = "Parameter p is found in metric_params. The corresponding parameter from __init__ is ignored."
        warnings.warn(message, SyntaxWarning, stacklevel=2)
    accepted = list(signature(METRICS[name].build).parameters)[1:]
    if unknown := sorted(set(parameters) - {"p", *accepted}):
        raise ValueError(f"metric {name!r} takes {' or '.join(accepted) or 'nothing'} in metric_params; got {unknown}")
    return {key: value for key, value in parameters.items() if key in accepted}


def apply_periodic_box(metric: Metric, traits: MetricTraits, boxsize: Any, X: Array) -> None:
    if not traits.accepts_boxsize or metric.prepare is not Points or is_sparse(X):
        raise ValueError(
            f"boxsize needs dense X and one of the unweighted metrics {format_metric_names('accepts_boxsize')}"
        )
    lengths = np.full(X.shape[1], boxsize) if np.ndim(boxsize) == 0 else boxsize
    period = builders.check_parameter_array("boxsize", lengths, X.shape[1:])
    if (period < 0).any():
        raise ValueError(f"boxsize must be a length for each axis, or 0 where it is open; got {boxsize!r}")
    if period.any():
        metric.period, metric.prepare = period, partial(transforms.wrap_into_box, period)


def resolve_metric(spec: Spec, X: Array) -> Metric:
    """The metric that `spec` names, for checked points `X`."""
    traits = get_traits(spec.metric)
    parameters = collect_metric_parameters(spec, traits.name)
    if is_sparse(X) and not traits.accepts_sparse:
        raise ValueError(
            f"sparse X needs metric {format_metric_names('accepts_sparse')} or a callable; "
            f"for {traits.name!r}, pass X.toarray()"
        )
    if traits is CALLABLE_TRAITS:
        metric = builders.build_callable(spec.metric, X, parameters)
    else:
        metric = METRICS[traits.name].build(X, **parameters)
    if spec.boxsize is not None:
        apply_periodic_box(metric, traits, spec.boxsize, X)
    return metric


def get_eps_unit(spec: Spec) -> str | None:
    """The name of the unit of eps, if the metric or the CRS of the input gives one."""
    is_weighted = "w" in (spec.metric_params or {})
    unit_name = spec.georeference.unit_name if spec.georeference and not is_weighted else None
    return get_traits(spec.metric).eps_unit or ("m" if unit_name == "metre" else unit_name)


def parse_length(text: str, spec: Spec) -> float:
    """A length such as "500 m" in the unit of eps: meters on the globe, or the unit of a projected CRS."""
    if get_eps_unit(spec) is None:
        raise ValueError(
            f"eps must be a number; got {text!r}. Only metric='geographic' takes a length with a unit, or, for points "
            f"with a projected CRS, the unweighted metrics {format_metric_names('measures_length')}"
        )
    match = re.fullmatch(r"\s*((?:\d++\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([a-z]+)\s*", text.lower())
    if not match or match[2] not in METERS_PER_UNIT:
        units = ", ".join(METERS_PER_UNIT)
        raise ValueError(f"eps must be a number, or a length such as '500 m' in {units}; got {text!r}")
    count, meters_per_count = float(match[1]), METERS_PER_UNIT[match[2]]
    if spec.georeference and spec.georeference.meters_per_unit:
        return spec.georeference.convert_length(count, meters_per_count)
    return count * meters_per_count


def parse_eps(eps: Any, spec: Spec, metric: Metric) -> float:
    """eps as a checked number."""
    if isinstance(eps, str):
        eps = parse_length(eps, spec)
    eps = check_eps(eps)
    if metric.p != 2:
        with np.errstate(over="ignore"):
            if not 1e-300 <= metric.to_reduced_distance(eps) <= 1e300:
                raise ValueError(f"eps ** p is out of float64's range for eps={eps}, p={metric.p}; rescale X and eps")
    return eps
