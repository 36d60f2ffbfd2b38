"""Run an implementation in a worker process of its own, under a time limit and a memory limit."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from scipy import sparse

from benchmarks.cases import Implementation, Timing

ROOT = Path(__file__).parent.parent
OPENBLAS_OVERRIDE_VARIABLES = "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"  # they can select an older processor's kernels
POLL_SECONDS = 0.1  # long enough not to disturb a timing, and a process can allocate little in that time

RunResult = tuple[Timing, np.ndarray | None]  # the output is None after a failure


@dataclass(frozen=True, kw_only=True)
class Settings:
    peer_python: str = sys.executable
    budget: float = 2.0  # seconds of repeats
    time_limit: float = 120.0  # seconds for one call
    memory_limit: float = field(default_factory=lambda: psutil.virtual_memory().available / 2)  # bytes


def run_with_memory_limit(command: list[str], log_path: Path, memory_limit: float) -> bool:
    """Run `command`. If its resident memory exceeds `memory_limit` bytes, kill it and return False."""
    environment = {name: value for name, value in os.environ.items() if name not in OPENBLAS_OVERRIDE_VARIABLES}
    environment["TMPDIR"] = str(log_path.parent)  # so that a killed worker's temporary files are removed too
    with log_path.open("w") as log:
        child = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
    try:
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired, psutil.TimeoutExpired):
                if child.memory_info().rss > memory_limit:
                    return False
                child.wait(POLL_SECONDS)
        return True
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()
        child.wait()


class Runner:
    """Runs implementations that share arrays. Each array is saved once, and each implementation runs once."""

    def __init__(self, directory: Path, settings: Settings) -> None:
        self.directory = directory
        self.settings = settings
        self.results: dict[Implementation, RunResult] = {}  # its keys keep the arrays alive, so their ids stay distinct

    def run(self, implementation: Implementation, *, repeat: bool = True) -> RunResult:
        if implementation not in self.results:
            self.results[implementation] = self.run_worker(implementation, self.settings.budget if repeat else 0)
        return self.results[implementation]

    def save_array(self, array: Any) -> str:
        suffix, write = (".npz", sparse.save_npz) if sparse.issparse(array) else (".npy", np.save)
        path = self.directory / f"{id(array)}{suffix}"
        if not path.exists():
            write(path, array)
        return str(path)

    def run_worker(self, implementation: Implementation, budget: float) -> RunResult:
        settings, name, arguments = self.settings, implementation.name, implementation.arguments
        array_paths = {key: self.save_array(value) for key, value in arguments.items() if hasattr(value, "shape")}
        job = {
            "module": implementation.prepare.__module__,
            "function": implementation.prepare.__name__,
            "array_paths": array_paths,
            "options": {key: value for key, value in arguments.items() if key not in array_paths},
            "warms_up_on_all_rows": implementation.warms_up_on_all_rows,
            "measure_memory": implementation.measure_memory,
            "budget": budget,
            "time_limit": settings.time_limit,
        }
        directory = Path(tempfile.mkdtemp(dir=self.directory))
        (directory / "job.json").write_text(json.dumps(job))
        python = settings.peer_python if implementation.peer else sys.executable
        command = [python, "-m", "benchmarks.worker", str(directory)]

        if not run_with_memory_limit(command, directory / "log", settings.memory_limit):
            return Timing(name, failure=f"over {settings.memory_limit / 1e9:.3g} GB"), None
        if (directory / "timing.json").exists():
            timing = Timing(name, **json.loads((directory / "timing.json").read_text()))
            return timing, np.load(directory / "output.npy")
        if (directory / "timeout").exists() and (directory / "timeout").stat().st_size:
            return Timing(name, failure=f"over {settings.time_limit:g} s", timeout_seconds=settings.time_limit), None
        last_line = (directory / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        return Timing(name, failure="failed", note=last_line or "the worker exited without a message"), None
