"""Everything that a process remembers between calls. None of it affects a result.

Read it as `process_state.current` at each use: tests and benchmarks replace that one attribute.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpudbscan.devices.buffer_pool import BufferPool


class StartupCosts(NamedTuple):
    """What it costs to use a kind of device, in seconds."""

    per_call: float  # once its kernels are loaded
    loading: float  # from the disk cache
    compiling: float  # the kernels of a fit


DEFAULT_STARTUP_COSTS = {
    "cpu": StartupCosts(per_call=0.0, loading=0.2, compiling=8.0),
    "cuda": StartupCosts(per_call=0.003, loading=1.5, compiling=20.0),
    "cuda-resident": StartupCosts(per_call=0.0, loading=0.2, compiling=20.0),  # X is on the GPU, so CUDA has started
}
FREE_STARTUP_COSTS = dict.fromkeys(DEFAULT_STARTUP_COSTS, StartupCosts(per_call=0.0, loading=0.0, compiling=0.0))


@dataclass(eq=False, kw_only=True)
class ProcessState:
    cpu_kernels: dict[Any, Any] = field(default_factory=dict)  # by stage and variant
    buffer_pool: BufferPool = field(default_factory=BufferPool)

    cuda_installation: Any = None  # `gpus.find_cupy`'s result
    gpus: dict[int, Any] = field(default_factory=dict)  # the opened devices, by ordinal
    gpu_kernels: dict[Any, Any] = field(default_factory=dict)  # by ordinal, stage and variant
    failed_gpus: set[int | None] = field(default_factory=set)  # `device="auto"` tries each, and warns of it, once
    passed_parity_checks: set[object] = field(default_factory=set)

    # The accounting of `planning.startup`.
    startup_costs: dict[str, StartupCosts] = field(default_factory=DEFAULT_STARTUP_COSTS.copy)
    started_device_kinds: set[str] = field(default_factory=set)
    fallback_seconds: dict[str, float] = field(default_factory=dict)  # predicted, by the kind of device not used

    compiles_in_background: bool = True  # until the worker process fails, or cannot be started
    temporary_cache: Path | None = None  # where the worker writes if the cache directory is not writable


current = ProcessState()
