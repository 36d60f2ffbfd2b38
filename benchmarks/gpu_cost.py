"""Count what a fit asks of a GPU, in the PTX interpreter of tests/emulation. These are counts, not times.

Each row is a warm `fit` whose input and labels are on the device, and its labels must equal the CPU's.

launches                kernels of ours
array_operations        CuPy calls that compute; views and allocations are free
array_copies            CuPy calls that only move data: uploads, copies, fills, gathers and assignments
host_syncs              times that the host waits for the device
instructions_per_point  one instruction is one PTX instruction of one warp
critical_path           the longest block's instructions over two warps, summed over the launches

Lanes that diverge at a branch reconverge only at the next shuffle, vote or barrier.
Until then each group's instructions are counted separately.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

import gpudbscan
from benchmarks import inputs

H100_PARALLELISM = 8448  # resident warps: 132 multiprocessors of 64
H100_MEMORY_BYTES = 80 * 10**9
WARPS_PER_MULTIPROCESSOR = 64
ARCHITECTURE = 90
CRITICAL_PATH_WARPS = 2  # the same for every kernel, so that a larger block cannot shorten the count
WARM_UP_ROWS = 200


@dataclass(frozen=True)
class CountedInput:
    options: dict[str, Any]
    generate: Callable[[float], np.ndarray] | None = None  # from the scale; None: NAME.npz has the points
    select: Callable[[Any], np.ndarray] = lambda archive: archive["X"]
    parallelism: int = H100_PARALLELISM  # smaller where the input is a smaller copy of a target


@dataclass(frozen=True)
class KernelCost:
    name: str
    launches: int
    share: float  # of the fit's instructions
    critical_path: int
    registers: int
    spills: int  # bytes stored and loaded


@dataclass(frozen=True)
class FitCost:
    name: str
    points: int
    launches: int
    array_operations: int
    array_copies: int
    host_syncs: int
    instructions_per_point: float
    critical_path: int
    kernels: list[KernelCost]
    array_operations_by_name: dict[str, int]
    array_copies_by_kind: dict[str, int]
    host_syncs_by_cause: dict[str, int]


class LabelMismatchError(Exception):
    """The emulated GPU's labels differ from the CPU's."""


# A scale below 1 shrinks the region along with the point count, so that the density stays the same.
def generate_blobs(scale: float) -> np.ndarray:
    row_count, center_count = max(1, round(10**6 * scale)), max(1, round(100 * scale))
    return inputs.generate_blobs(row_count, 2, center_count, half_width=95 * scale**0.5).astype(np.float32)


def generate_uniform(scale: float) -> np.ndarray:
    return np.random.default_rng(0).random((max(1, round(10**6 * scale)), 3), np.float32) * scale ** (1 / 3)


def generate_embeddings(scale: float) -> np.ndarray:
    return inputs.generate_embeddings(max(1, round(8192 * scale)), max(1, round(163 * scale)))


INPUTS = {
    "blobs-2d": CountedInput({"eps": 0.3, "min_samples": 5}, generate_blobs, parallelism=845),
    "uniform-3d": CountedInput({"eps": 0.0116, "min_samples": 5}, generate_uniform, parallelism=84),
    "lonestar": CountedInput({"eps": 0.1, "min_samples": 10}),
    "kitti": CountedInput({"eps": 0.5, "min_samples": 10}, select=lambda archive: archive["X"][archive["frame"] == 0]),
    "embeddings": CountedInput(
        {"eps": 0.1, "min_samples": 5, "metric": "cosine", "algorithm": "brute"}, generate_embeddings
    ),
}


@contextmanager
def emulate_h100(parallelism: int) -> Iterator[Any]:
    """Yield the `Hardware` of an emulated GPU whose `Device.parallelism` is `parallelism`."""
    from pytest import MonkeyPatch

    from gpudbscan.devices import cuda
    from tests import emulation

    with MonkeyPatch.context() as patches:
        hardware = emulation.install(patches)
        hardware.architectures, hardware.memory, hardware.detects_races = [ARCHITECTURE], H100_MEMORY_BYTES, False
        hardware.multiprocessor_count = max(1, round(parallelism / WARPS_PER_MULTIPROCESSOR))
        patches.setattr(cuda.Cuda, "parallelism", property(lambda _: parallelism, lambda _, value: None), raising=False)
        patches.setattr(cuda, "SLICE_SECONDS", 1e9)  # the interpreter's speed must not set the number of slices
        yield hardware


def get_register_usage(name: str, ptx: str) -> tuple[int, int]:
    """The registers and the spilled bytes of the kernel `name`, from the assembler's log."""
    from gpudbscan.devices.binaries import assemble

    _, log = assemble(ptx.encode(), ARCHITECTURE, "-Xptxas=-v", "-verbose", "-no-cache")
    pattern = rf"properties for {name}\b.*?(\d+) bytes spill stores, (\d+) bytes spill loads.*?Used (\d+) registers"
    stored_bytes, loaded_bytes, registers = map(int, re.findall(pattern, log, re.DOTALL)[0])
    return registers, stored_bytes + loaded_bytes


def compute_critical_path(launches: list[Any]) -> int:
    return sum(launch.max_block_instructions for launch in launches) // CRITICAL_PATH_WARPS


def summarize_kernels(launches: list[Any]) -> list[KernelCost]:
    """One entry for each kernel name, largest share first. Registers and spills are the most of its variants."""
    instruction_count = sum(launch.instruction_count for launch in launches)
    costs = []
    for name in dict.fromkeys(launch.name for launch in launches):
        own_launches = [launch for launch in launches if launch.name == name]
        usages = [get_register_usage(name, ptx) for ptx in {launch.ptx for launch in own_launches}]
        cost = KernelCost(
            name=name,
            launches=len(own_launches),
            share=round(sum(launch.instruction_count for launch in own_launches) / instruction_count, 4),
            critical_path=compute_critical_path(own_launches),
            registers=max(registers for registers, _ in usages),
            spills=max(spills for _, spills in usages),
        )
        costs.append(cost)
    return sorted(costs, key=lambda cost: -cost.share)


def count_fit(name: str, X: np.ndarray, options: dict[str, Any], parallelism: int = H100_PARALLELISM) -> FitCost:
    """Count one warm fit of X, or raise `LabelMismatchError`."""
    expected = gpudbscan.fit(X, device="cpu", **options).labels
    with emulate_h100(parallelism) as hardware:
        from tests.emulation.cupy_array import copies, host_syncs, operations

        device_points = sys.modules["cupy"].asarray(X)
        # An index's first fit on a GPU includes the parity check.
        warm_up_options: dict[str, Any] = {"algorithm": "tree", **options}
        gpudbscan.fit(device_points[:WARM_UP_ROWS], device="cuda", **warm_up_options)
        for log in hardware.launches, operations, copies, host_syncs:
            log.clear()
        result = gpudbscan.fit(device_points, device="cuda", **options)
        launches = list(hardware.launches)
        operation_counts, copy_counts, sync_counts = +operations, +copies, +host_syncs  # before the labels are fetched
        mismatch_count = np.count_nonzero(result.labels.get() != expected)
    if mismatch_count:
        raise LabelMismatchError(f"{name}: {mismatch_count:,} of {len(X):,} labels differ from the CPU's")
    return FitCost(
        name=name,
        points=len(X),
        launches=len(launches),
        array_operations=operation_counts.total(),
        array_copies=copy_counts.total(),
        host_syncs=sync_counts.total(),
        instructions_per_point=round(sum(launch.instruction_count for launch in launches) / len(X), 1),
        critical_path=compute_critical_path(launches),
        kernels=summarize_kernels(launches),
        array_operations_by_name=dict(operation_counts.most_common()),
        array_copies_by_kind=dict(copy_counts.most_common()),
        host_syncs_by_cause=dict(sync_counts.most_common()),
    )


def load_points(name: str, data_directory: Path | None, scale: float) -> np.ndarray | None:
    """The points of the row `name`, or None if they are in a file that `data_directory` lacks."""
    if generate := INPUTS[name].generate:
        return generate(scale)
    if data_directory is None or not (path := data_directory / f"{name}.npz").exists():
        return None
    with np.load(path) as archive:
        X = INPUTS[name].select(archive)
    return np.ascontiguousarray(X, np.float64 if X.dtype.kind in "iu" else None)


def format_cost(cost: FitCost) -> str:
    lines = [
        f"{cost.name}: {cost.points:,} points, {cost.launches} launches, {cost.array_operations} array operations, "
        f"{cost.array_copies} array copies, {cost.host_syncs} host syncs, "
        f"{cost.instructions_per_point:,} instructions a point, critical path {cost.critical_path:,}",
        f"  {'kernel':28}{'launches':>9}{'share':>8}{'critical path':>15}{'registers':>11}{'spills':>8}",
    ]
    lines += [
        f"  {kernel.name:28}{kernel.launches:9}{kernel.share:8.1%}{kernel.critical_path:15,}"
        f"{kernel.registers:11}{kernel.spills:8}"
        for kernel in cost.kernels
    ]
    return "\n".join(lines)


def print_costs(args: argparse.Namespace) -> int:
    """Run the `gpu-cost` command. Its exit status is 1 if labels were wrong, or if a named row could not be counted."""
    status = 0
    for name in args.names or INPUTS:
        X = load_points(name, args.data, args.scale)
        if X is None:
            print(f"{name}: skipped; it needs --data with a directory that contains {name}.npz", file=sys.stderr)
            status |= bool(args.names)
            continue
        row = INPUTS[name]
        parallelism = max(1, round(row.parallelism * args.scale)) if row.generate else row.parallelism
        try:
            cost = count_fit(name, X, row.options, parallelism)
        except LabelMismatchError as error:
            print(error, file=sys.stderr)
            status = 1
        else:
            print(json.dumps(asdict(cost)) if args.json else format_cost(cost), flush=True)
    return status
