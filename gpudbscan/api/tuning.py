"""The public functions for choosing eps: a sweep over many values, and a suggestion."""

from collections.abc import Iterable
from typing import Any

from gpudbscan.algorithms.eps_suggestion import compute_suggested_eps
from gpudbscan.algorithms.fitting import fit_each_eps
from gpudbscan.api.fit import check_parameters
from gpudbscan.api.result import Result, make_results
from gpudbscan.api.training_data import TrainingData
from gpudbscan.inputs.arrays import to_host
from gpudbscan.planning.validated_input import validate_options


class Sweep(list[Result]):
    """A result for each eps, in the order given. It prints as a table."""

    def __repr__(self) -> str:
        lines = [f"{'eps':>12} {'clusters':>10} {'noise':>7} {'largest':>12}"]
        for result in self:
            sizes = to_host(result.sizes)
            noise = 1 - sizes.sum() / len(result.labels)
            lines.append(f"{result.eps:>12.6g} {result.n_clusters:>10,} {noise:>7.1%} {sizes.max(initial=0):>12,}")
        return "\n".join(lines)


def sweep(
    X: Any,
    eps_values: Iterable[float | str],
    min_samples: int = 5,
    *,
    sample_weight: Any = None,
    border: str = "first",
    min_cluster_size: int = 1,
    max_cluster_size: int | None = None,
    **options: Any,
) -> Sweep:
    """Cluster `X` at each of `eps_values`, from one index.

    Parameters
    ----------
    eps_values : iterable of floats, or of lengths such as "500 m" for metric="geographic" or points with a CRS
    X, min_samples, sample_weight, border, min_cluster_size, max_cluster_size, **options
        As in `fit`.

    Returns
    -------
    list of Result
        What `fit` returns for each eps, in the order given. It prints as a table.

    Examples
    --------
    >>> sweep([[0], [1], [3], [4], [9]], [0.5, 1, 2], min_samples=2)
             eps   clusters   noise      largest
             0.5          0  100.0%            0
               1          2   20.0%            2
               2          1   20.0%            4
    """
    data = validate_options(X, **options)
    parameters = check_parameters(data, min_samples, sample_weight, border, min_cluster_size, max_cluster_size)
    if isinstance(eps_values, str) or not isinstance(eps_values, Iterable):
        raise TypeError(f"eps_values must be a list of eps values; got {eps_values!r}")
    values = [data.parse_eps(eps) for eps in (to_host(eps_values) if hasattr(eps_values, "shape") else eps_values)]
    if not values:
        raise ValueError("eps_values is empty; pass at least one eps")
    training_data = TrainingData.from_input(data)
    return Sweep(make_results(fit_each_eps(data, values, parameters), data, parameters, training_data))


def suggest_eps(X: Any, min_samples: int = 5, *, sample_weight: Any = None, **options: Any) -> float:
    """Suggest an eps at which the most persistent clusters of `X` are complete, separate and stable.

    Parameters
    ----------
    X, min_samples, sample_weight
        As in `fit`.
    **options
        As in `neighbor_counts`.

    Returns
    -------
    float
        It is the same on every run and device, and scales with the data. Check it with a `sweep` around it.

    Examples
    --------
    >>> points = [[x + 100 * side] for side in (0, 1) for x in range(50)]
    >>> 2 <= suggest_eps(points, min_samples=5) < 50
    True
    """
    data = validate_options(X, **options)
    return compute_suggested_eps(data, check_parameters(data, min_samples, sample_weight, "first", 1))
