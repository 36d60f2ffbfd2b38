"""What belongs to one call rather than to a device: its progress, memory limit and thread count.

The active context is a context variable, so concurrent calls share devices and indexes without sharing these.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property

from gpudbscan.devices.threads import get_core_count
from gpudbscan.progress import Progress


@dataclass(eq=False, kw_only=True)
class ExecutionContext:
    progress: Progress = field(default_factory=Progress)
    max_memory: int | None = None  # bytes; None takes a share of the free memory
    n_jobs: int | None = None  # as in scikit-learn, but None takes every core

    @cached_property
    def thread_count(self) -> int:
        n_jobs = self.n_jobs or -1
        return n_jobs if n_jobs > 0 else max(1, get_core_count() + 1 + n_jobs)


DEFAULT_CONTEXT = ExecutionContext()
active_context = ContextVar("gpudbscan.active_context", default=DEFAULT_CONTEXT)  # set by `Device.activate`
