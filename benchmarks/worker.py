"""A process that warms one implementation up, measures its memory and its time, and saves its output.

It may run under the peers' interpreter, so it needs only NumPy and SciPy.
"""

import ctypes
import faulthandler
import gc
import json
import platform
import re
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from benchmarks.timing import time_call

WARM_UP_ROWS = 1000
COMPILE_SECONDS = 120  # added to the time limit for the call that may compile
MAX_REPEATS = 1000
CAN_MEASURE_MEMORY = platform.libc_ver()[0] == "glibc"  # it needs Linux's /proc and glibc's malloc_trim


@contextmanager
def exit_on_timeout(seconds: float, traceback_path: Path) -> Iterator[None]:
    """If the block exceeds `seconds`, write a traceback and exit, even from native code that holds the GIL."""
    with traceback_path.open("w") as file:
        faulthandler.dump_traceback_later(seconds, exit=True, file=file)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def read_peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak_bytes() -> int:
    """Return freed memory to the kernel, so that reusing it counts, and reset the high-water mark to what remains."""
    if process_state := sys.modules.get("gpudbscan.devices.process_state"):  # a peer's environment lacks gpudbscan
        process_state.current.buffer_pool.buffers.clear()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return read_peak_bytes()


def to_comparable_array(output: Any) -> np.ndarray:
    """An output as a host array. A graph becomes the sorted flat indices of its edges in the full matrix."""
    if sparse.issparse(output):
        edges = output.tocoo()
        return np.sort(np.ravel_multi_index((edges.row, edges.col), edges.shape))
    if type(output).__module__ == "torch":
        return output.cpu().numpy()
    return output.get() if type(output).__module__ == "cupy" else np.asarray(output)


def measure_job(job: dict[str, Any], traceback_path: Path) -> tuple[dict[str, Any], Any]:
    """Return the fields of a `Timing`, and the call's output."""
    prepare = getattr(import_module(job["module"]), job["function"])
    paths = job["array_paths"]
    arrays = {name: sparse.load_npz(path) if path.endswith(".npz") else np.load(path) for name, path in paths.items()}
    with exit_on_timeout(job["time_limit"] + COMPILE_SECONDS, traceback_path):
        call = prepare(**arrays, **job["options"])
        if job["warms_up_on_all_rows"]:
            call()
        else:
            prepare(**{name: array[:WARM_UP_ROWS] for name, array in arrays.items()}, **job["options"])()

    initial_bytes = reset_peak_bytes() if job["measure_memory"] and CAN_MEASURE_MEMORY else None
    with exit_on_timeout(job["time_limit"], traceback_path):
        first_seconds, output = time_call(call)
    peak_bytes = None if initial_bytes is None else max(read_peak_bytes() - initial_bytes, 0)

    # The first call had to fault its pages in again, so its time is used only if no other call fits in the budget.
    times: list[float] = []
    while sum(times) + first_seconds <= job["budget"] and len(times) < MAX_REPEATS:
        times.append(time_call(call)[0])
    times = times or [first_seconds]
    return {"seconds": statistics.median(times), "repeats": len(times), "peak_bytes": peak_bytes}, output


def main(directory: Path) -> None:
    timing, output = measure_job(json.loads((directory / "job.json").read_text()), directory / "timeout")
    np.save(directory / "output.npy", to_comparable_array(output))
    (directory / "timing.json").write_text(json.dumps(timing))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
