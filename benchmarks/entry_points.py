"""Prepare a fit through the command line or through Dask, and the equivalent pandas script."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import calls
from benchmarks.cases import Call

BASELINE_SCRIPT = """
import sys, pandas, {module}
input_path, output_path, eps, min_samples = sys.argv[1:]
table = pandas.read_{file_format}(input_path)
model = {module}.DBSCAN(float(eps), min_samples=int(min_samples), n_jobs=-1)
table.assign(cluster=model.fit_predict(table)).to_{file_format}(output_path, index=False)
"""


def prepare_file_fit(
    X: Any, file_format: str, eps: float, min_samples: int, device: str, module: str | None = None
) -> Call:
    """A new process labels a file, with our command or with `module.DBSCAN`. The call then reads the labels back."""
    import pandas

    directory = tempfile.mkdtemp()  # under the worker's directory, and removed with it
    input_path, output_path = (str(Path(directory, f"{name}.{file_format}")) for name in ("points", "labeled"))
    getattr(pandas.DataFrame(X, columns=["x", "y", "z"]), f"to_{file_format}")(input_path, index=False)
    options = ["--eps", str(eps), "--min-samples", str(min_samples), "--device", device]
    command = ["-m", "gpudbscan", "fit", input_path, "-o", output_path, *options]
    if module:
        script = BASELINE_SCRIPT.format(module=module, file_format=file_format)
        command = ["-c", script, input_path, output_path, str(eps), str(min_samples)]

    def call() -> Any:
        subprocess.run([sys.executable, *command], check=True)
        if file_format == "csv":
            return pandas.read_csv(output_path, usecols=["cluster"], engine="pyarrow")["cluster"].to_numpy()
        return pandas.read_parquet(output_path, columns=["cluster"])["cluster"].to_numpy()

    return call


def prepare_dask_fit(X: Any, **options: Any) -> Call:
    """On Dask's own threads, from four chunks to labels in memory."""
    import dask.array as da

    fit = calls.prepare_fit(da.from_array(X, chunks=(-(-len(X) // 4), -1)), **options)
    return lambda: np.asarray(fit())
