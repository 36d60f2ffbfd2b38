"""One process of the hardware run. It checks GPU results against the CPU's, and then times and profiles them.

Workers generate inputs and compile at the same time, but are timed one by one: each prints READY and waits for a line
on standard input. Every result is printed as a line of JSON as soon as it is known.
"""

import json
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks import harness, peers
from benchmarks.calls import disable_startup_costs
from benchmarks.hardware.workloads import Call, Workload, load_workload
from benchmarks.timing import time_call
from benchmarks.worker import WARM_UP_ROWS, to_comparable_array
from gpudbscan.devices.cuda import Cuda

READY = "ready"
REPEAT_SECONDS = 0.3  # calls are repeated until they have taken this long in total


def print_record(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def prepare_call(workload: Workload, device: str, *, on_gpu: bool) -> Call:
    """The workload's call on `device`. With `on_gpu`, its array arguments are CuPy arrays."""
    arguments = workload.arguments
    if on_gpu:
        cupy = import_module("cupy")
        arguments = {key: cupy.asarray(value) if hasattr(value, "shape") else value for key, value in arguments.items()}
    return workload.prepare(**arguments, device=device)


def to_host_array(result: Any) -> np.ndarray:
    """A result as one NumPy array. A CSR graph is its three arrays, concatenated."""
    if hasattr(result, "indptr"):
        return np.concatenate([to_host_array(array) for array in (result.indptr, result.indices, result.data)])
    return np.atleast_1d(result.get() if hasattr(result, "get") else to_comparable_array(result))


def find_mismatch(workload: Workload, calls: dict[str, Call]) -> str | None:
    """Run each call once, and describe the first result that differs from the CPU's or from the expected counts."""
    results = {name: to_host_array(call()) for name, call in calls.items()}
    expected = results.get("cpu", results["device_input"])
    if workload.expected_counts and (counts := harness.count_clusters_and_noise(expected)) != workload.expected_counts:
        return f"expected (clusters, noise points) {workload.expected_counts}; got {counts}"
    for name, result in results.items():
        if not np.array_equal(result, expected):
            return f"{name}: {harness.describe_difference(result, expected) or 'values differ by a rounding'}"
    return None


def measure_seconds(call: Call) -> float:
    times = [time_call(call)[0]]
    while sum(times) < REPEAT_SECONDS:
        times.append(time_call(call)[0])
    return statistics.median(times)


def profile_kernels(call: Call) -> dict[str, dict[str, float]]:
    """The launches and milliseconds of each kernel and of the sort, by CUDA events, slowest first."""
    cuda = import_module("cupy").cuda
    intervals = []

    def record_events(method: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(device: Cuda, *arguments: Any, **options: Any) -> Any:
            start, stop = cuda.Event(), cuda.Event()
            start.record()
            result = method(device, *arguments, **options)
            stop.record()
            intervals.append((getattr(arguments[0], "__name__", method.__name__), start, stop))
            return result

        return recorded

    with ExitStack() as patches:
        for name in "launch", "sort":
            patches.enter_context(patch.object(Cuda, name, record_events(getattr(Cuda, name))))
        call()
    launches, milliseconds = Counter(name for name, _, _ in intervals), Counter[str]()
    for name, start, stop in intervals:
        milliseconds[name] += cuda.get_elapsed_time(start, stop)
    return {name: {"launches": launches[name], "ms": round(ms, 4)} for name, ms in milliseconds.most_common()}


def time_peers(workload: Workload, labels: np.ndarray) -> None:
    X = workload.arguments["X"]
    for peer in peers.make_gpu_baselines(X, True, **workload.peer_options) if workload.peer_options else ():
        if peer.peer and not find_spec(peers.MODULES[peer.peer]):
            print_record(peer=peer.name, installed=False)
            continue
        peer.prepare(**peer.arguments | {"X": X[:WARM_UP_ROWS]})()
        call = peer.prepare(**peer.arguments)
        seconds, result = time_call(call)
        difference = harness.describe_partition_difference(to_comparable_array(result), labels) if len(result) else None
        seconds = measure_seconds(call) if seconds < REPEAT_SECONDS else seconds
        print_record(peer=peer.name, seconds=seconds, difference=difference)


def run_workload(name: str, workload: Workload, *, check_only: bool, with_peers: bool) -> bool:
    """Check one workload and, unless `check_only`, time and profile it. Return whether its results were right."""
    calls = {"device_input": prepare_call(workload, "cuda", on_gpu=True)}
    calls["host_input"] = prepare_call(workload, "cuda", on_gpu=False)
    if not workload.expected_counts:
        calls["cpu"] = prepare_call(workload, "cpu", on_gpu=False)
    mismatch = find_mismatch(workload, calls)
    print_record(name=name, shape=workload.arguments["X"].shape, mismatch=mismatch)
    if mismatch or check_only:
        return not mismatch
    print(READY, flush=True)
    sys.stdin.readline()
    print_record(**{f"{key}_seconds": measure_seconds(call) for key, call in calls.items()})
    print_record(kernels=profile_kernels(calls["device_input"]))
    if with_peers:
        time_peers(workload, to_host_array(calls["device_input"]()))
    return True


def main(
    names: list[str], data_directory: str | None, max_rows: int | None, check_only: bool, peers: bool, emulated: bool
) -> int:
    if emulated:
        import_module("tests.emulation").install(import_module("pytest").MonkeyPatch())
    elif check_only:  # under the sanitizer: CuPy's pool would hide an overrun that stays inside one of its blocks
        import_module("cupy").cuda.set_allocator(None)
    if not max_rows:  # a small input's CPU reference comes from NumPy, which needs no compilation
        disable_startup_costs()
    passed = True
    for name in names:
        if workload := load_workload(name, Path(data_directory) if data_directory else None, max_rows):
            passed &= run_workload(name, workload, check_only=check_only, with_peers=peers)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
