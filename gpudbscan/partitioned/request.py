"""The arguments of a fit that may be partitioned."""

from typing import Any, NamedTuple, Self

from gpudbscan.inputs.arrays import is_sparse, is_sparse_on_gpu
from gpudbscan.inputs.times import check_times_given_together
from gpudbscan.inputs.validation import BORDERS, Settings, check_choice, check_count, check_max_cluster_size
from gpudbscan.metrics.metric import Spec
from gpudbscan.metrics.registry import get_traits


class FitRequest(NamedTuple):
    """The arguments of `gpudbscan.fit`, of which only `settings` has been validated."""

    X: Any
    eps: Any
    min_samples: Any
    spec: Spec
    sample_weight: Any
    groups: Any
    border: Any
    min_cluster_size: Any
    settings: Settings
    max_cluster_size: Any = None
    times: Any = None
    time_eps: Any = None

    def check_parameters(self) -> Self:
        """Return the request with the parameters validated that do not depend on the data."""
        check_times_given_together(self.times, self.time_eps)
        return self._replace(
            min_samples=check_count("min_samples", self.min_samples),
            min_cluster_size=check_count("min_cluster_size", self.min_cluster_size),
            max_cluster_size=check_max_cluster_size(self.max_cluster_size, self.min_cluster_size),
            border=check_choice("border", self.border, BORDERS),
        )

    def get_unsupported_reason(self) -> str | None:
        """Return why this fit cannot be partitioned, or None if it can."""
        if is_sparse(self.X) or is_sparse_on_gpu(self.X) or get_traits(self.spec.metric).is_precomputed:
            return "sparse X and precomputed distances cannot be partitioned"
        if isinstance(self.eps, str) and self.eps == "auto":
            return "eps='auto' needs all the rows in memory: pass the eps that suggest_eps gives for one region of X"
        return None
