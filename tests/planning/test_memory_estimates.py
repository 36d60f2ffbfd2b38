"""An unpartitioned call states its whole memory requirement before it starts."""

import numpy as np
import pytest

from gpudbscan.algorithms.eps_suggestion import fit_with_suggested_eps
from gpudbscan.algorithms.fitting import fit_each_eps
from gpudbscan.algorithms.neighborhoods import compute_k_distances
from gpudbscan.api.fit import check_parameters
from gpudbscan.errors import MemoryLimitError
from gpudbscan.planning.validated_input import validate_options
from tests.conftest import select_backend


def fit_labels(data, eps, sample_weight=None, border="first"):
    parameters = check_parameters(data, 5, sample_weight, border, 1)
    fits = fit_with_suggested_eps(data, parameters) if eps == "auto" else fit_each_eps(data, [eps], parameters)
    return fits.clusterings[0].labels


CALLS = {
    "weighted": lambda data: fit_labels(data, 0.1, sample_weight=2),
    "nearest": lambda data: fit_labels(data, 0.1, border="nearest"),
    "auto": lambda data: fit_labels(data, "auto"),
    "k_distances": lambda data: compute_k_distances(data, 40),
}


@pytest.mark.parametrize("call_name", CALLS)
@pytest.mark.parametrize(("column_count", "algorithm"), [(2, "tree"), (40, "tree"), (40, "auto"), (40, "brute")])
def test_required_bytes_is_the_least_limit_that_works(call_name, column_count, algorithm, request):
    rng, options = np.random.default_rng(0), select_backend(request, "cpu-tree") | {"algorithm": algorithm}
    X = rng.normal(size=(700, 2)) @ np.linalg.qr(rng.normal(size=(column_count, 2)))[0].T

    def call(max_memory):
        return CALLS[call_name](validate_options(X, max_memory=max_memory, **options))

    with pytest.raises(MemoryLimitError) as refusal:
        call(1000)
    np.testing.assert_array_equal(call(refusal.value.required_bytes), call(None))
    with pytest.raises(MemoryLimitError):
        call(refusal.value.required_bytes - 1)
