"""Measure the memory that NumPy and Python allocate during a call."""

import tracemalloc


def measure_peak_bytes(call):
    """Return the result and the peak allocation of a second call, when all code is loaded."""
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
