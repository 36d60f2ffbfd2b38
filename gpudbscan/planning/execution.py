"""Select a device, build an index on it, and run a task on that index.

With `device="auto"`, fall back to the CPU on `GpuError` or `MemoryError`, which repeats the task. The task may keep
the index; `activate_device` lets a later call query it again.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpudbscan.devices import process_state
from gpudbscan.devices.base import Device
from gpudbscan.devices.compilation import WarmUpRequest
from gpudbscan.devices.context import ExecutionContext
from gpudbscan.devices.cpu import CPU, NUMPY_CPU
from gpudbscan.devices.gpus import open_gpu, parse_gpu_ordinal
from gpudbscan.devices.process_state import DEFAULT_STARTUP_COSTS
from gpudbscan.devices.threads import get_core_count
from gpudbscan.errors import GpuError, NoGpuError
from gpudbscan.index.base import NeighborIndex
from gpudbscan.index.workload import Workload
from gpudbscan.inputs.arrays import is_on_gpu, is_sparse
from gpudbscan.inputs.validation import Settings
from gpudbscan.planning import costs
from gpudbscan.planning.index_choice import build_index
from gpudbscan.planning.startup import run_or_fall_back
from gpudbscan.planning.validated_input import ValidatedInput
from gpudbscan.progress import Progress

PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"  # a warning names the first frame outside this
NUMPY_ALGORITHMS = "auto", "brute"  # NumPy has no tree
MAX_SERIAL_SECONDS = 0.002  # such a call gains little from threads, and counting the cores takes a slow import
MAX_EFFECTIVE_CORES = 16  # the speedup that the choice of a device assumes at most for the CPU


@dataclass(frozen=True)
class Plan:
    """How a result was computed.

    Attributes
    ----------
    device : str
        "cpu", or a GPU such as "cuda:0".
    engine : str
        The kind of index: "tree" or "dense".
    reason : str
        Why that device and that index were chosen.
    seconds : dict
        The duration of each stage.
    """

    device: str
    engine: str
    reason: str
    seconds: dict[str, float]


def run_with_index[T](data: ValidatedInput, workload: Workload, task: Callable[[NeighborIndex], T]) -> tuple[T, Plan]:
    """Return `task` of a new index of `data`, and the plan."""
    context = make_context(data.settings)
    try:
        return DeviceSelector(data, workload, task, context).run()
    finally:
        context.progress.close()


@contextmanager
def activate_device(device: Device, settings: Settings) -> Iterator[None]:
    """Use the device of an existing index for one more call."""
    context = make_context(settings)
    with closing(context.progress), device.activate(context):
        yield


def make_context(settings: Settings) -> ExecutionContext:
    progress = Progress(settings.progress)
    return ExecutionContext(progress=progress, max_memory=settings.max_memory, n_jobs=settings.n_jobs)


def build_checked_index(data: ValidatedInput, workload: Workload, device: Device) -> NeighborIndex:
    """`build_index`, and on a GPU the parity check for that kind of index."""
    index = build_index(data, workload, device)
    if device not in (CPU, NUMPY_CPU):
        from gpudbscan.planning.parity import ensure_parity_checked

        ensure_parity_checked(index, workload)
    return index


def check_kernel_support(data: ValidatedInput) -> bool:
    """Return whether kernels can process `data`. Raise ValueError for a setting that would be ignored."""
    family, settings = data.metric.family, data.settings
    if family == "norm" and not is_sparse(data.X):
        return True
    subject = "sparse X" if is_sparse(data.X) else f"metric={data.spec.metric!r}"
    if settings.algorithm == "tree":
        raise ValueError(f"the tree engine cannot take {subject}; use algorithm='auto'")
    has_kernels = family in ("bits", "ratio") and not is_sparse(data.X)
    if not has_kernels and settings.device.startswith("cuda"):
        raise ValueError(f"{subject} runs only on the CPU here; use device='auto' or 'cpu'")
    return has_kernels


def warn_of_fallback(problem: str) -> None:
    warnings.warn(
        f"gpudbscan is using the CPU, because {problem}", RuntimeWarning, skip_file_prefixes=(PACKAGE_PREFIX,)
    )


@dataclass(eq=False)
class DeviceSelector[T]:
    """One call's choice among NumPy, the CPU's kernels and a GPU."""

    data: ValidatedInput
    workload: Workload
    task: Callable[[NeighborIndex], T]
    context: ExecutionContext
    numpy_seconds: float = 0.0  # predicted by `run`

    def run(self) -> tuple[T, Plan]:
        data, workload, settings = self.data, self.workload, self.data.settings
        if not check_kernel_support(data):
            return self.run_on_device(NUMPY_CPU, "this input runs on the CPU, in NumPy and SciPy")
        input_gpu = data.X.device.id if is_on_gpu(data.X) else None
        if settings.device.startswith("cuda"):
            ordinal = parse_gpu_ordinal(settings.device, default=input_gpu)
            gpu = open_gpu(ordinal)
            process_state.current.started_device_kinds.update(("cuda", "cuda-resident"))
            return self.run_on_device(gpu, f"device={settings.device!r}")

        pairs_per_row, (row_count, column_count) = self.estimate_pairs_per_row(), data.X.shape
        numpy_pairs = min(pairs_per_row, workload.relative_cost * costs.estimate_min_numpy_pairs_per_row(column_count))
        self.numpy_seconds = costs.estimate_numpy_seconds(row_count, numpy_pairs, column_count, data.metric.p == 2)
        if settings.device == "cpu":
            return self.run_on_cpu("device='cpu'")
        if input_gpu in process_state.current.failed_gpus:
            return self.run_on_cpu("no usable GPU")

        core_seconds = costs.estimate_kernel_seconds(row_count + workload.query_count, pairs_per_row, column_count)
        cpu_seconds = workload.relative_cost * core_seconds
        if cpu_seconds > MAX_SERIAL_SECONDS:
            cpu_seconds /= min(get_core_count(), MAX_EFFECTIVE_CORES)
        if input_gpu is not None:  # then the CPU's kernels have probably never been compiled
            cpu_seconds += DEFAULT_STARTUP_COSTS["cpu"].compiling
            if settings.algorithm in NUMPY_ALGORITHMS:
                cpu_seconds = min(cpu_seconds, self.numpy_seconds)
        outcome = run_or_fall_back(
            "cuda" if input_gpu is None else "cuda-resident",
            lambda: self.try_gpu(input_gpu),
            lambda: self.run_on_cpu("the CPU finishes before a GPU would"),
            cpu_seconds,
        )
        if isinstance(outcome, tuple):
            return outcome
        memory_problem, outcome = outcome, self.run_on_cpu("no usable GPU")
        if memory_problem:  # only now, since the CPU may exceed `max_memory` too
            warn_of_fallback(memory_problem)
        return outcome

    def try_gpu(self, input_gpu: int | None) -> tuple[T, Plan] | str | None:
        """If the GPU fails, return the message of its MemoryError, or None after any other failure."""
        reason = "the input is large enough to start a GPU" if input_gpu is None else "X is on this GPU"
        try:
            return self.run_on_device(open_gpu(input_gpu), reason)
        except MemoryError as error:
            return str(error)
        except GpuError as error:
            process_state.current.failed_gpus.add(input_gpu)
            if not isinstance(error, NoGpuError):
                warn_of_fallback(str(error))
            return None

    def run_on_cpu(self, reason: str) -> tuple[T, Plan]:
        if self.data.settings.algorithm not in NUMPY_ALGORITHMS:
            process_state.current.started_device_kinds.add("cpu")
            return self.run_on_device(CPU, reason)
        return run_or_fall_back(
            "cpu",
            lambda: self.run_on_device(CPU, reason),
            lambda: self.run_on_device(NUMPY_CPU, "NumPy finishes before kernels would be ready"),
            self.numpy_seconds,
            describe_warm_up=self.describe_warm_up,
            progress=self.context.progress,
        )

    def describe_warm_up(self) -> WarmUpRequest | None:
        """Return None where generated points would launch other kernels than this call."""
        data, spec = self.data, self.data.spec
        has_plain_metric = spec.p in (None, 2) and spec.metric_params is None and spec.boxsize is None
        if not has_plain_metric or data.times is not None or data.settings.algorithm != "auto":
            return None
        return WarmUpRequest(
            operation=self.workload.name,
            column_count=data.X.shape[1],
            dtype=data.X.dtype.name,
            metric=data.traits.name,
            has_groups=data.group is not None,
        )

    def estimate_pairs_per_row(self) -> float:
        """For a search that prunes nothing but groups. Groups on a GPU are ignored: counting them takes a sync."""
        data, workload = self.data, self.workload
        if workload.query_count:
            return workload.relative_cost * workload.query_count
        group = None if is_on_gpu(data.group) else data.group
        return workload.relative_cost * costs.compute_mean_group_size(data.X.shape[0], group) / 2

    def run_on_device(self, device: Device, reason: str) -> tuple[T, Plan]:
        with device.activate(self.context):
            index = build_checked_index(self.data, self.workload, device)
            value = self.task(index)
        seconds = self.context.progress.seconds
        return value, Plan(device=device.name, engine=index.name, reason=f"{reason}; {index.reason}", seconds=seconds)
