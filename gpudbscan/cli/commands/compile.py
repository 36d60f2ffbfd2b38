"""`gpudbscan compile`: fill the kernel cache ahead of time, and report what was compiled and where it is."""

import argparse
import time
from itertools import product

from gpudbscan.devices import cache
from gpudbscan.devices.compilation import WarmUpRequest
from gpudbscan.devices.gpus import open_gpu
from gpudbscan.errors import NoGpuError
from gpudbscan.metrics.registry import get_traits
from gpudbscan.precompile.warm_up import run_warm_up

KERNEL_SUFFIXES = ".o", ".cubin"


def run_compile(args: argparse.Namespace) -> int:
    requests = _list_requests(args)
    directory = cache.get_cache_directory()
    cache.check_writable(directory)
    start_time = time.perf_counter()
    initial_count = kernel_count = _count_kernels()
    for request in requests:
        run_warm_up(request, is_exhaustive=True)
        previous_count, kernel_count = kernel_count, _count_kernels()
        call = f"{request.operation}, {request.column_count} columns, {request.dtype}, {request.metric}"
        print(f"{request.device}: {call}: {kernel_count - previous_count} new", flush=True)
    print(f"Compiled {kernel_count - initial_count} kernels in {time.perf_counter() - start_time:.0f} s.")
    print(f"The cache has {kernel_count} kernels, in {directory}")
    print("Another user or an image finds it if NUMBA_CACHE_DIR names its parent directory.")
    return 0


def _list_requests(args: argparse.Namespace) -> list[WarmUpRequest]:
    requests = []
    for device, metric in product(_list_devices(args.device), args.metrics):
        traits = get_traits(metric)
        if traits.family not in ("norm", "bits", "ratio") and not traits.has_binary_form:
            raise ValueError(f"--metrics: {metric} has no kernels, so there is nothing to compile")
        column_counts = [2] if traits.is_spherical else args.dimensions
        requests += [
            WarmUpRequest(
                operation=operation,
                column_count=column_count,
                dtype=dtype,
                metric=metric,
                has_groups=args.groups,
                device=device,
            )
            for column_count, dtype, operation in product(column_counts, args.dtypes, args.operations)
        ]
    return requests


def _list_devices(device: str) -> list[str]:
    if device != "auto":
        return [device]
    try:
        return ["cpu", open_gpu(None).name]
    except NoGpuError:
        return ["cpu"]


def _count_kernels() -> int:
    return sum(path.suffix in KERNEL_SUFFIXES for path in cache.get_cache_directory().glob("*/*"))
