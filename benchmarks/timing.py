"""The timer that every benchmark uses."""

import time
from typing import Any

from benchmarks.cases import Call


def time_call(call: Call) -> tuple[float, Any]:
    """Return the wall-clock seconds of one call, and its output."""
    start = time.perf_counter()
    output = call()
    return time.perf_counter() - start, output
