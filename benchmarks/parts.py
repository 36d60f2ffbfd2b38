"""Time partitioned fits: `python -m benchmarks.parts file` and `python -m benchmarks.parts workers`.

The points are uniform in a cube, with six neighbors each, so that one cluster crosses every partition boundary and a
seventh of the points are borders. Every fit's labels are checked against those of an in-memory fit.
"""

import argparse
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import gpudbscan
from benchmarks.timing import time_call

MEAN_NEIGHBOR_COUNT, MIN_SAMPLES = 6, 5
CHUNK_ROWS = 1_000_000


def generate_chunk(chunk_index: int) -> np.ndarray:
    return np.random.default_rng(chunk_index).random((CHUNK_ROWS, 3))


def fit_uniform(X: Any, **options: Any) -> Any:
    eps = (MEAN_NEIGHBOR_COUNT / X.shape[0] / (4 / 3 * np.pi)) ** (1 / 3)
    return gpudbscan.fit(X, eps, MIN_SAMPLES, progress=False, **options)


def read_private_bytes() -> int:
    """Resident memory that is not a mapped file's. Linux only."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure_peak_private_bytes(call: Callable[[], Any]) -> tuple[Any, int]:
    """Return the call's output, and the largest rise in private memory during it."""
    readings, done = [read_private_bytes()], threading.Event()

    def poll_memory() -> None:
        while not done.wait(0.01):
            readings.append(read_private_bytes())

    threading.Thread(target=poll_memory, daemon=True).start()
    try:
        return call(), max(readings) - readings[0]
    finally:
        done.set()


def describe_plan(plan: Any, row_count: int) -> str:
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in plan.seconds.items())
    if not hasattr(plan, "parts"):
        return f"not partitioned, since it fits in max_memory; {stages}"
    return f"{plan.parts} parts, halos {plan.halo_rows / row_count:.1%}, {plan.merge_records:,} merge records; {stages}"


def check_labels(labels: np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(labels, expected):
        raise SystemExit("the labels differ from those of the in-memory fit")


def benchmark_file(millions: int, max_memory: str, device: str) -> None:
    row_count = millions * CHUNK_ROWS
    for limit in "50MB", None:  # load the kernels
        fit_uniform(generate_chunk(0), max_memory=limit, device=device)
    with tempfile.TemporaryDirectory() as directory:
        X = np.lib.format.open_memmap(path := Path(directory, "points.npy"), "w+", np.float64, (row_count, 3))
        for chunk_index in range(millions):
            X[chunk_index * CHUNK_ROWS : (chunk_index + 1) * CHUNK_ROWS] = generate_chunk(chunk_index)
        X.flush()
        partitioned_fit = partial(fit_uniform, np.load(path, mmap_mode="r"), max_memory=max_memory, device=device)
        (seconds, result), peak_bytes = measure_peak_private_bytes(lambda: time_call(partitioned_fit))
        in_memory_seconds, expected = time_call(partial(fit_uniform, np.array(X), device=device))
    check_labels(result.labels, expected.labels)
    print(f"{row_count:,} points in memory: {in_memory_seconds:.1f} s")
    print(f"from a file, max_memory={max_memory}: {seconds:.1f} s, {in_memory_seconds / seconds:.2f} of that rate")
    print(f"  peak {peak_bytes / 1e6:,.0f} MB, of which the result is {9 * row_count / 1e6:,.0f} MB")
    print(f"  {describe_plan(result.plan, row_count)}")


def get_bytes_sent(dask_worker: Any) -> int:
    return dask_worker.transfer_outgoing_bytes_total


def benchmark_workers(million_counts: list[int], worker_counts: list[int], device: str) -> None:
    import dask
    import dask.array as da
    from distributed import Client, LocalCluster, wait

    def generate_dask_array(millions: int) -> da.Array:
        chunks = (dask.delayed(generate_chunk)(chunk_index) for chunk_index in range(millions))
        return da.concatenate([da.from_delayed(chunk, (CHUNK_ROWS, 3), np.float64) for chunk in chunks])

    def fit_and_wait(X: da.Array) -> Any:
        result = fit_uniform(X, device=device)
        wait(result.labels.persist())
        return result

    expected = {
        millions: fit_uniform(generate_dask_array(millions).compute(), device=device).labels
        for millions in million_counts
    }
    for workers in worker_counts:
        cluster = LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        with cluster, Client(cluster) as client:
            fit_and_wait(generate_dask_array(2))  # load the kernels
            for millions in million_counts:
                wait(X := generate_dask_array(millions).persist())
                initial_bytes = sum(client.run(get_bytes_sent).values())
                seconds, result = time_call(partial(fit_and_wait, X))
                row_count = millions * CHUNK_ROWS
                bytes_per_row = (sum(client.run(get_bytes_sent).values()) - initial_bytes) / row_count
                check_labels(result.labels.compute(), expected[millions])
                print(f"{row_count:,} points, {workers} one-thread workers: {seconds:.1f} s")
                print(f"  {bytes_per_row:.1f} bytes transferred a point")
                print(f"  {describe_plan(result.plan, row_count)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["file", "workers"])
    parser.add_argument("--millions", type=int, nargs="+", help="of points (default: 100 for file, 30 for workers)")
    parser.add_argument("--max-memory", default="1GB")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if args.mode == "workers":
        benchmark_workers(args.millions or [30], args.workers, args.device)
    else:
        for millions in args.millions or [100]:
            benchmark_file(millions, args.max_memory, args.device)


if __name__ == "__main__":
    main()
