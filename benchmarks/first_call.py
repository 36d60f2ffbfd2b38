"""First-call latency: a new process that imports a library and fits once."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import BenchmarkCase, Call, Implementation, Target

SCRIPT = """
import sys
import numpy as np
X, eps, min_samples = np.load(sys.argv[1]), float(sys.argv[3]), int(sys.argv[4])
{}
np.save(sys.argv[2], labels)
"""
GPUDBSCAN_STATEMENT = "import gpudbscan; labels = gpudbscan.fit(X, eps, min_samples).labels"
SKLEARN_STATEMENT = "from sklearn.cluster import DBSCAN; labels = DBSCAN(eps, min_samples=min_samples).fit(X).labels_"


def prepare_new_process(X: Any, statement: str, eps: float, min_samples: int, keep_cache: bool = False) -> Call:
    """Prepare, inside a worker, a call that runs the script with an empty kernel cache or with the last call's."""
    directory = Path(tempfile.mkdtemp())  # under the worker's directory, and removed with it
    points_path, labels_path = directory / "points.npy", directory / "labels.npy"
    np.save(points_path, X)
    command = [
        sys.executable,
        "-c",
        SCRIPT.format(statement),
        str(points_path),
        str(labels_path),
        str(eps),
        str(min_samples),
    ]

    def call() -> Any:
        cache_directory = str(directory) if keep_cache else tempfile.mkdtemp(dir=directory)
        if subprocess.call(
            command, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory, "CUPY_CACHE_DIR": cache_directory}
        ):
            sys.exit(1)  # with no message, so that the script's own error is the last line of the log
        return np.load(labels_path)

    return call


def make_cases(small: np.ndarray, large: np.ndarray) -> Iterator[list[BenchmarkCase]]:
    small_rows = [("small input, empty cache", False, Target(1))]
    large_rows = [
        ("large input, empty cache", False, Target(seconds=10)),
        ("large input, second process", True, Target(seconds=1)),
    ]
    for X, eps, min_samples, rows in [(small, 0.1, 5, small_rows), (large, 0.005, 10, large_rows)]:
        arguments = {"X": X, "eps": eps, "min_samples": min_samples}
        baseline = Implementation(
            name="scikit-learn",
            prepare=prepare_new_process,
            arguments=arguments | {"statement": SKLEARN_STATEMENT},
            peer="sklearn",
            warms_up_on_all_rows=False,
            measure_memory=False,
        )
        yield [
            BenchmarkCase(
                table="A whole new process",
                name=name,
                candidate=Implementation(
                    name="gpudbscan",
                    prepare=prepare_new_process,
                    arguments=arguments | {"statement": GPUDBSCAN_STATEMENT, "keep_cache": keep_cache},
                    warms_up_on_all_rows=keep_cache,
                    measure_memory=False,
                ),
                baselines=[baseline],
                references=[baseline],
                target=target,
                in_mean=False,
            )
            for name, keep_cache, target in rows
        ]
