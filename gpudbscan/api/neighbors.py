"""The public neighborhood queries: counts, the radius graph, and k-distances."""

from typing import Any

from gpudbscan.algorithms.neighborhoods import CsrArrays, compute_k_distances, compute_radius_graph, count_neighbors
from gpudbscan.inputs.arrays import is_on_gpu, to_cupy, to_host, use_device_of
from gpudbscan.inputs.validation import check_choice, check_count
from gpudbscan.planning.validated_input import ValidatedInput, validate_options


def neighbor_counts(X: Any, eps: float | str, **options: Any) -> Any:
    """Count the points within `eps` of each row, itself included.

    Parameters
    ----------
    X : array, table or sparse matrix of shape (points, columns)
    eps : float, or a length such as "500 m" for metric="geographic" or points with a CRS
    **options
        As in `fit`: metric, p, metric_params, boxsize, groups, times, time_eps, device, algorithm, n_jobs,
        max_memory and progress.

    Returns
    -------
    int64 array of shape (points,)
        On the device of `X`.

    Examples
    --------
    >>> neighbor_counts([[0], [1], [2], [9]], eps=1)
    array([2, 3, 2, 1])
    """
    data = validate_options(X, **options)
    return data.convert_output(count_neighbors(data, data.parse_eps(eps)))


def radius_graph(X: Any, eps: float | str, mode: str = "connectivity", **options: Any) -> Any:
    """Build the matrix of all pairs within `eps`, with its diagonal and with sorted indices.

    Parameters
    ----------
    X, eps, **options
        As in `neighbor_counts`.
    mode : "connectivity" or "distance"
        The values are ones, or the least eps at which each pair would be neighbors. Zeros are stored.

    Returns
    -------
    CSR matrix of shape (points, points)
        SciPy's, or CuPy's where `X` is on a GPU.

    Examples
    --------
    >>> radius_graph([[0], [1], [9]], eps=1, mode="distance").data
    array([0., 1., 1., 0., 0.])
    """
    check_choice("mode", mode, ("connectivity", "distance"))
    data = validate_options(X, **options)
    return make_csr_matrix(data, compute_radius_graph(data, data.parse_eps(eps), with_distances=mode == "distance"))


def make_csr_matrix(data: ValidatedInput, arrays: CsrArrays) -> Any:
    shape = data.row_count, data.row_count
    if is_on_gpu(data.X):
        from cupyx.scipy.sparse import csr_matrix

        with use_device_of(data.X):
            return csr_matrix(tuple(to_cupy(data.X.device.id, array) for array in arrays), shape=shape)
    from scipy.sparse import csr_matrix

    graph = csr_matrix(tuple(map(to_host, arrays)), shape=shape)
    graph.has_canonical_format = True
    return graph


def k_distances(X: Any, k: int, **options: Any) -> Any:
    """For each row, find the least eps that makes it a core when `min_samples` is `k`.

    Parameters
    ----------
    X, **options
        As in `neighbor_counts`.
    k : int
        It counts the point itself.

    Returns
    -------
    float64 array of shape (points,)
        The distance to the k-th nearest point; infinity where there is none, as in a group of fewer than `k` rows.
        With `times`, only the points within `time_eps` count.

    Examples
    --------
    >>> k_distances([[0], [1], [3], [7]], k=2)
    array([1., 1., 2., 4.])
    """
    data, k = validate_options(X, **options), check_count("k", k)
    if k > data.row_count:
        raise ValueError(f"k counts the point itself, so it must be at most the {data.row_count} rows of X; got {k}")
    return data.convert_output(compute_k_distances(data, k))
