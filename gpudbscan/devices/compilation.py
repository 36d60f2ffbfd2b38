"""What happens when a launch needs a kernel that is not in the cache: it compiles the kernel, or it raises."""

from contextvars import ContextVar
from typing import NamedTuple

from gpudbscan.devices.cache import has_entry
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.kernels.runtime.variant import Variant

may_compile = ContextVar("gpudbscan.may_compile", default=True)  # `planning.startup` clears it if it has a fallback


class KernelRequest(NamedTuple):
    stage: Stage
    variant: Variant  # narrowed
    architecture: int | None  # of a GPU; None for the CPU
    entry_name: str  # in the cache
    is_speculative: bool = False  # no launch has needed it yet


class WarmUpRequest(NamedTuple):
    """A call on generated points, which compiles the kernels that similar calls launch."""

    operation: str  # a `Workload.name`
    column_count: int
    dtype: str
    metric: str
    has_groups: bool = False
    device: str = "cpu"


class KernelNotCompiledError(Exception):
    """Raised before the launch. The first of `requests` is its kernel, and later launches probably need the rest."""

    def __init__(self, requests: list[KernelRequest]) -> None:
        super().__init__(requests)
        self.requests = requests


def is_unavailable(entry_name: str) -> bool:
    """Return whether the kernel is neither in the cache nor allowed to compile."""
    return not may_compile.get() and not has_entry(entry_name)
