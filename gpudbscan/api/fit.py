"""`fit`, the main entry point."""

import math
from typing import Any

from gpudbscan.algorithms.dbscan import ClusteringParameters
from gpudbscan.algorithms.fitting import fit_each_eps
from gpudbscan.api.result import Result, make_results
from gpudbscan.api.training_data import TrainingData
from gpudbscan.inputs.tables import get_column_names, order_coordinate_columns
from gpudbscan.inputs.validation import BORDERS, check_choice, check_count, check_max_cluster_size, check_settings
from gpudbscan.inputs.weights import check_core_threshold
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import get_traits
from gpudbscan.planning.geometry_input import resolve_input
from gpudbscan.planning.validated_input import ValidatedInput, validate_input

MEMORY_CHECK_MIN_ELEMENTS = 1 << 20  # of X: with fewer, free memory is not queried


def fit(
    X: Any,
    eps: float | str = 0.5,
    min_samples: int = 5,
    *,
    metric: Any = None,
    p: float | None = None,
    metric_params: dict[str, Any] | None = None,
    sample_weight: Any = None,
    boxsize: Any = None,
    groups: Any = None,
    times: Any = None,
    time_eps: Any = None,
    border: str = "first",
    min_cluster_size: int = 1,
    max_cluster_size: int | None = None,
    device: str = "auto",
    algorithm: str = "auto",
    n_jobs: int | None = None,
    max_memory: int | str | None = None,
    progress: bool | str = "auto",
) -> Result:
    """Cluster the rows of `X` with DBSCAN. The labels are scikit-learn's, on every device and engine.

    Parameters
    ----------
    X : array, table or sparse matrix of shape (points, columns), or a GeoDataFrame or GeoSeries of points
        Never changed. CuPy, PyTorch and Dask input gives results of its own kind.
    eps : float, "auto", or a length such as "500 m" for metric="geographic" or points with a CRS
        Points at most this far apart are neighbors. "auto" takes `suggest_eps`'s value.
    min_samples : int
        The neighbors, itself included, that make a point a core.
    metric : str or callable
        Any of scikit-learn's, "precomputed", or "geographic": (latitude, longitude) in degrees, with eps in meters.
        None is "euclidean", or "geographic" for geometry in degrees or in a Mercator projection.
    p, metric_params
        Minkowski's power; and `w`, `V`, `VI` or a callable's keyword arguments.
    sample_weight : number or array of shape (points,)
        What each point counts for toward `min_samples`. It may be fractional, zero or negative.
    boxsize : number or one for each column
        The lengths of a periodic box; 0 leaves an axis open.
    groups : array of shape (points,)
        Rows of different groups are never neighbors. Labels are unique across groups.
    times : dates, durations or numbers of shape (points,)
    time_eps : number, timedelta, or text such as "5 min"
        Neighbors' `times` also differ by at most `time_eps` (ST-DBSCAN). Dates, durations and integers compare exactly.
    border : "first", "nearest" or "noise"
        A non-core point within eps of cores joins the lowest of their clusters, the nearest core's cluster, or none.
    min_cluster_size, max_cluster_size : int
        Clusters of fewer rows, or of more, become noise. None sets no maximum.
    device : "auto", "cpu", "cuda" or such as "cuda:1"
    algorithm : "auto", "tree" (also "kd_tree" and "ball_tree") or "brute"
    n_jobs : int
        CPU threads. None or -1 takes every core that this process may use.
    max_memory : bytes, or text such as "4GB"
        The most working memory to use on a device. None takes 80% of the free memory.
        Input that needs more is clustered in partitions, with the same labels.
    progress : "auto", True or False
        A bar after a second of work. "auto" shows it only on a terminal or in a notebook.

    Returns
    -------
    Result
        The labels, the core mask, and `predict` for new points.

    Raises
    ------
    MemoryError
        If no partitioning fits in `max_memory`. Its `required_bytes` is a limit that does.

    Examples
    --------
    >>> fit([[0.0], [0.4], [0.8], [5.0], [5.3], [9.0]], eps=0.5, min_samples=2).labels
    array([ 0,  0,  0,  1,  1, -1])
    """
    settings = check_settings(device, algorithm, n_jobs, max_memory, progress)
    X, spec = resolve_input(X, Spec(metric=metric, p=p, metric_params=metric_params, boxsize=boxsize))

    def fit_unpartitioned() -> Result:
        data = validate_input(X, spec, groups, settings, times, time_eps)
        parameters = check_parameters(data, min_samples, sample_weight, border, min_cluster_size, max_cluster_size)
        training_data = TrainingData.from_input(data)
        if isinstance(eps, str) and eps == "auto":
            from gpudbscan.algorithms.eps_suggestion import fit_with_suggested_eps

            fits = fit_with_suggested_eps(data, parameters)
        else:
            fits = fit_each_eps(data, [data.parse_eps(eps)], parameters)
        return make_results(fits, data, parameters, training_data)[0]

    if not is_dask(X) and max_memory is None and math.prod(getattr(X, "shape", ())) < MEMORY_CHECK_MIN_ELEMENTS:
        return fit_unpartitioned()
    from gpudbscan.api.partitioned_result import fit_large_input
    from gpudbscan.partitioned.request import FitRequest

    request = FitRequest(
        X=order_coordinate_columns(X) if get_traits(spec.metric).is_spherical else X,
        eps=eps,
        min_samples=min_samples,
        spec=spec,
        sample_weight=sample_weight,
        groups=groups,
        times=times,
        time_eps=time_eps,
        border=border,
        min_cluster_size=min_cluster_size,
        max_cluster_size=max_cluster_size,
        settings=settings,
    )
    result = fit_large_input(request, fit_unpartitioned, is_distributed=is_dask(X))
    result.training_data.column_names = get_column_names(X)
    return result


def is_dask(X: Any) -> bool:
    """Whether `X` is Dask's array, DataFrame or Series."""
    return hasattr(type(X), "__dask_graph__") and hasattr(type(X), "npartitions")


def check_parameters(
    data: ValidatedInput,
    min_samples: Any,
    sample_weight: Any,
    border: Any,
    min_cluster_size: Any,
    max_cluster_size: Any = None,
) -> ClusteringParameters:
    return ClusteringParameters(
        min_samples=check_count("min_samples", min_samples),
        core_threshold=check_core_threshold(min_samples, sample_weight, data.row_count),
        border=check_choice("border", border, BORDERS),
        min_cluster_size=check_count("min_cluster_size", min_cluster_size),
        max_cluster_size=check_max_cluster_size(max_cluster_size, min_cluster_size),
    )
