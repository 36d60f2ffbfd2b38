"""The gpudbscan calls that are timed. Each function prepares one, inside a worker."""

from typing import Any

import gpudbscan
from benchmarks.cases import Call
from gpudbscan.devices import process_state


def disable_startup_costs() -> None:
    """Plan as a long-running process does. A new one runs small inputs in NumPy, to avoid loading kernels."""
    state = process_state.current
    state.startup_costs = {
        kind: costs._replace(loading=0.0, compiling=0.0) for kind, costs in state.startup_costs.items()
    }


def prepare_fit(X: Any, **options: Any) -> Call:
    disable_startup_costs()
    return lambda: gpudbscan.fit(X, **options).labels


def prepare_fit_on_device(X: Any, **options: Any) -> Call:
    """Input and labels stay on the GPU, and the call waits until the GPU is done."""
    import cupy

    enqueue_fit = prepare_fit(cupy.asarray(X), **options)

    def call() -> Any:
        labels = enqueue_fit()
        cupy.cuda.Device().synchronize()
        return labels

    return call


def prepare_estimator(X: Any, **options: Any) -> Call:
    disable_startup_costs()
    return lambda: gpudbscan.DBSCAN(**options).fit(X).labels_


def prepare_function(X: Any, name: str, **options: Any) -> Call:
    """The public function of that name, for those whose return value is the output to verify."""
    disable_startup_costs()
    public_function = getattr(gpudbscan, name)
    return lambda: public_function(X, **options)


def prepare_predict(X: Any, queries: Any, **options: Any) -> Call:
    disable_startup_costs()
    result = gpudbscan.fit(X, **options)
    return lambda: result.predict(queries)


def prepare_summary(X: Any, **options: Any) -> Call:
    """The centroids are the output to verify. They are rounded, since a reference adds in another order."""
    disable_startup_costs()
    result = gpudbscan.fit(X, **options)
    return lambda: result.summarize(X).centroids.astype("float32")


def prepare_sweep(X: Any, eps_values: list[float], **options: Any) -> Call:
    disable_startup_costs()
    return lambda: [result.labels for result in gpudbscan.sweep(X, eps_values, **options)]


def prepare_separate_fits(X: Any, eps_values: list[float], **options: Any) -> Call:
    disable_startup_costs()
    return lambda: [gpudbscan.fit(X, eps, **options).labels for eps in eps_values]
