"""Other DBSCAN libraries, and the inputs that each supports. Each function prepares one call, inside a worker."""

import subprocess
from typing import Any

import numpy as np

from benchmarks import reference_implementations
from benchmarks.cases import Call, Implementation

# The name that --peers takes, and the module that must be installed.
MODULES = {
    "sklearn": "sklearn",
    "scipy": "scipy",
    "dbscan-torch": "dbscan_torch",
    "wang": "dbscan",
    "intel": "sklearnex",
    "cuml": "cuml",
    "quitefastmst": "quitefastmst",
}
SKLEARN_TREE_MAX_COLUMNS = 15  # above it, scikit-learn's "auto" goes to brute force
SKLEARN_TREES = dict.fromkeys(["euclidean", "manhattan", "chebyshev", "minkowski"], "kd_tree") | {
    "haversine": "ball_tree"
}
SKLEARN_THREADS_MIN_ROWS = 10_000  # below it, starting joblib's threads costs scikit-learn more than they gain
INTEL_MAX_ROWS = 100_000  # above it, Intel's brute force is far slower than every tree in few dimensions
WANG_COLUMN_COUNTS = range(2, 21)


def find_installed_peers(python: str) -> list[str]:
    script = "import sys, importlib.util as u; print(*filter(u.find_spec, sys.argv[1:]))"
    found = subprocess.check_output([python, "-c", script, *MODULES.values()], text=True).split()
    return [name for name, module in MODULES.items() if module in found]


def prepare_sklearn(X: Any, sample_weight: Any = None, **options: Any) -> Call:
    from sklearn.cluster import DBSCAN

    n_jobs = -1 if X.shape[0] >= SKLEARN_THREADS_MIN_ROWS else None
    if parameters := options.get("metric_params"):  # JSON holds them as lists
        options["metric_params"] = {name: np.array(value) for name, value in parameters.items()}
    return lambda: DBSCAN(n_jobs=n_jobs, **options).fit(X, sample_weight=sample_weight).labels_


def prepare_sklearn_float64(X: Any, **options: Any) -> Call:
    return prepare_sklearn(X.astype(np.float64), **options)


def prepare_wang(X: Any, eps: float, min_samples: int) -> Call:
    from dbscan import DBSCAN

    return lambda: DBSCAN(X, eps, min_samples)[0]


def prepare_intel(X: Any, eps: float, min_samples: int, metric: str) -> Call:
    from sklearn.preprocessing import normalize
    from sklearnex.cluster import DBSCAN

    if metric == "cosine":  # it accelerates Euclidean distance only, whose square on unit vectors is twice cosine's
        return lambda: DBSCAN((2 * eps) ** 0.5, min_samples=min_samples).fit(normalize(X)).labels_
    return lambda: DBSCAN(eps, min_samples=min_samples).fit(X).labels_


def prepare_dbscan_torch(X: Any, eps: float, min_samples: int, device: str, is_on_device: bool) -> Call:
    import torch
    from dbscan_torch import dbscan2d

    if not is_on_device:
        return lambda: dbscan2d(torch.from_numpy(X).to(device), eps, min_samples).cpu().numpy()
    points = torch.from_numpy(X).to(device)

    def call() -> Any:
        labels = dbscan2d(points, eps, min_samples)
        torch.cuda.synchronize()
        return labels

    return call


def prepare_cuml(X: Any, is_on_device: bool, **options: Any) -> Call:
    import cupy
    from cuml.cluster import DBSCAN

    points = cupy.asarray(X) if is_on_device else X

    def call() -> Any:
        model = DBSCAN(calc_core_sample_indices=False, output_type="cupy" if is_on_device else "numpy", **options)
        labels = model.fit(points).labels_
        cupy.cuda.Device().synchronize()
        return labels

    return call


def make_baseline(name: str, peer: str, prepare: Any, X: Any, **arguments: Any) -> Implementation:
    return Implementation(name, prepare, {"X": X, **arguments}, peer, warms_up_on_all_rows=False)


def make_cpu_baselines(X: Any, **options: Any) -> tuple[list[Implementation], Implementation]:
    """The peers that can do `fit(X, **options)` on the CPU, and the reference for its labels."""
    if "boxsize" in options:
        periodic = make_baseline("SciPy", "scipy", reference_implementations.prepare_periodic_dbscan, X, **options)
        return [periodic], periodic

    (row_count, column_count), metric = X.shape, options.get("metric", "euclidean")
    algorithm = SKLEARN_TREES.get(metric, "brute") if column_count <= SKLEARN_TREE_MAX_COLUMNS else "brute"
    reference = make_baseline("scikit-learn", "sklearn", prepare_sklearn, X, algorithm=algorithm, **options)
    baselines = [reference]
    if algorithm == "brute" and X.dtype in (np.float16, np.float32):  # only its trees always use float64
        reference = make_baseline("scikit-learn", "sklearn", prepare_sklearn_float64, X, algorithm=algorithm, **options)
    if not isinstance(X, np.ndarray) or "sample_weight" in options:
        return baselines, reference

    common_options = {"eps": options["eps"], "min_samples": options["min_samples"]}
    if metric == "euclidean" and column_count == 2 and X.dtype == np.float32:
        baselines.append(
            make_baseline(
                "dbscan-torch",
                "dbscan-torch",
                prepare_dbscan_torch,
                X,
                device="cpu",
                is_on_device=False,
                **common_options,
            )
        )
    if metric == "euclidean" and column_count in WANG_COLUMN_COUNTS:
        baselines.append(make_baseline("Wang", "wang", prepare_wang, X, **common_options))
    if metric in ("euclidean", "cosine") and (algorithm == "brute" or row_count <= INTEL_MAX_ROWS):
        baselines.append(make_baseline("Intel", "intel", prepare_intel, X, metric=metric, **common_options))
    return baselines, reference


def make_gpu_baselines(
    X: Any, is_on_device: bool, eps: float, min_samples: int, metric: str = "euclidean", **other_options: Any
) -> list[Implementation]:
    """The peers that can do the same fit on a GPU, from a device array or from a host array."""
    if other_options or metric not in ("euclidean", "cosine"):
        return []
    common_options = {"eps": eps, "min_samples": min_samples, "is_on_device": is_on_device}
    baselines = [make_baseline("cuML", "cuml", prepare_cuml, X, metric=metric, **common_options)]
    if metric == "euclidean":  # its index, a random ball cover, is off by default
        baselines.append(make_baseline("cuML rbc", "cuml", prepare_cuml, X, algorithm="rbc", **common_options))
    if metric == "euclidean" and X.shape[1] == 2 and X.dtype == np.float32:
        baselines.append(
            make_baseline("dbscan-torch", "dbscan-torch", prepare_dbscan_torch, X, device="cuda", **common_options)
        )
    if metric == "cosine":
        baselines.append(
            Implementation(
                "cupy.matmul",
                reference_implementations.prepare_matmul_passes,
                {"X": X, "eps": eps, "is_on_device": is_on_device},
                warms_up_on_all_rows=False,
            )
        )
    return baselines
