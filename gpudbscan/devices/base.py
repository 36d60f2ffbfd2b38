"""What an index asks of a device. A device outlives a call; a call's settings come from its `ExecutionContext`."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, Self

from gpudbscan.devices.context import DEFAULT_CONTEXT, ExecutionContext, active_context
from gpudbscan.errors import MemoryLimitError
from gpudbscan.inputs.arrays import Array
from gpudbscan.kernels.dense.filters import Panels
from gpudbscan.kernels.dense.scheduling import Batch
from gpudbscan.kernels.runtime.records import Stage, get_element_type, get_parameters, get_word_types, is_record
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.progress import Progress

DEFAULT_VARIANT = Variant()
SLICE_SECONDS = 0.1  # long launches run in slices of about this duration, between which Ctrl-C and progress are served
FREE_MEMORY_FRACTION = 0.8  # the memory budget where `max_memory` is None
UNCHECKED_ALLOCATION_BYTES = 64 << 20  # where `max_memory` is None, this much is allocated without querying free memory


@cache
def make_packer(owner: Any, get_address: Callable[[Array], int]) -> Callable[..., bytes]:
    """Return the function that packs a record, or a stage's arguments, into 8-byte words. A record keeps its words."""
    parameters = get_parameters(owner)
    to_bytes = struct.Struct("=" + "".join(map(get_struct_format, parameters.values()))).pack
    namespace: dict[str, Any] = {"to_bytes": to_bytes, "get_address": get_address}
    expressions = []
    for name, annotation in parameters.items():
        value = f"record.{name}" if is_record(owner) else name
        if get_element_type(annotation):
            expressions.append(f"0 if {value} is None else get_address({value})")
        elif is_record(annotation):
            namespace[f"pack_{name}"] = make_packer(annotation, get_address)
            expressions.append(f"{value}.words or pack_{name}({value})")
        else:
            expressions.append(value)
    # Generated, as dataclasses' methods are: loops over the fields would take a fifth of a small fit's time.
    signature, target = ("record", "record.words = words") if is_record(owner) else (", ".join(parameters), "words")
    exec(f"def pack({signature}):\n    {target} = to_bytes({', '.join(expressions)})\n    return words", namespace)
    return namespace["pack"]  # type: ignore[no-any-return]


def get_struct_format(annotation: Any) -> str:
    if is_record(annotation):
        return f"{8 * len(get_word_types(annotation))}s"
    return "d" if annotation is float else "q"


class Device(ABC):
    name: str  # as the option `device` spells it
    xp: ModuleType  # NumPy or CuPy
    compiled = True  # False where kernels must not be launched, because that would wait for the compiler
    filter_speed = 1.0  # of the dense filter against the tree's searches, relative to a CPU
    filter_axes_per_cycle = 64  # of the dense filter for one pair, before `filter_speed`
    has_symmetric_filter = False  # whether `mark_candidates` supports `Panels.is_symmetric`
    is_synchronous = False  # whether a launch has finished when it returns, so that reading its result is free
    matmul_dtype = "float64"  # the narrowest dtype whose `xp.matmul` always rounds as that dtype does
    host_cost_ratio = 1.0  # how much more a second of serial work on the host delays it than it delays a CPU
    parallelism = 1 << 14  # items that a launch needs to keep it busy
    batch_bytes = 8 << 20  # of bitmap, or of edges: enough to keep it busy

    @contextmanager
    def activate(self, context: ExecutionContext = DEFAULT_CONTEXT) -> Iterator[Self]:
        """Use the device under `context` in this thread. On exit, its queued work has finished."""
        token = active_context.set(context)
        try:
            yield self
        finally:
            active_context.reset(token)

    @property
    def progress(self) -> Progress:
        return active_context.get().progress

    @property
    def max_memory(self) -> int | None:
        return active_context.get().max_memory

    @property
    def threads(self) -> int:
        """The number of calls that `map` runs at once."""
        return 1

    @abstractmethod
    def launch(
        self, stage: Stage, items: range, *arguments: Any, variant: Variant = DEFAULT_VARIANT, work: float = 1.0
    ) -> None:
        """Call `stage(item, *arguments)` for all items, in any order and at once.

        `work` is the estimated microseconds per item on one CPU core.
        """

    def prefetch_kernels(self, stages: tuple[Stage, ...], variant: Variant) -> None:  # noqa: B027
        """Hint that `stages` follow the next launch, so that another core can compile them in the meantime."""

    def finish_panel(self, panel: Array, squared_norms: Array, depth: int) -> None:  # noqa: B027
        """Change a packed panel and its squared norms, in place, to the form that `mark_candidates` reads."""

    @abstractmethod
    def mark_candidates(self, batch: Batch, max_pair_count: int, panels: Panels) -> None:
        """Run the dense index's product filter. If `is_synchronous`, `max_pair_count` is the batch's pair count."""

    @abstractmethod
    def sort(self, keys: Array) -> Array:
        """Sort int64 keys, in place if that is cheaper."""

    def sort_morton_keys(self, keys: Array, row_bits: int) -> Array:
        """Sort non-negative keys by their bits above `row_bits`, or only until each prefix has at most 32 keys."""
        return self.sort(keys)

    def sort_segments(self, values: Array, segment_count: int, length: int) -> Array:
        """Sort each of the first `segment_count` runs of `length` float64 values, in place if that is cheaper."""
        values[: segment_count * length].reshape(segment_count, length).sort(axis=1)
        return values

    def choose_chunk_size(self, count: int, min_size: int, max_size: int) -> int:
        """Return how many of `count` elements one item of a linear pass takes: a power of two in the given range."""
        return max_size

    @abstractmethod
    def copy_to_device(self, array: Array) -> Array:
        """Return an array from any device on this one. It is not copied if it is here already."""

    @abstractmethod
    def get_free_memory(self) -> int:
        """Return the bytes that can still be allocated."""

    def empty(self, size: int, dtype: Any) -> Array:
        return self.xp.empty(size, dtype)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Return `function` of each item, computed on `threads` threads."""
        return [function(item) for item in items]

    def get_memory_budget(self) -> int:
        """Return the bytes of working memory that the active call may use."""
        return self.max_memory or int(FREE_MEMORY_FRACTION * self.get_free_memory())

    def fits_memory_budget(self, size: float) -> bool:
        return (not self.max_memory and size <= UNCHECKED_ALLOCATION_BYTES) or size <= self.get_memory_budget()

    def check_memory_budget(self, size: float, consumer: str) -> None:
        """Raise MemoryLimitError if `consumer`'s `size` in bytes exceeds the memory budget."""
        if not self.fits_memory_budget(size):
            required_bytes = math.ceil(size)
            origin = "max_memory" if self.max_memory else f"max_memory=None: {FREE_MEMORY_FRACTION:.0%} of free memory"
            raise MemoryLimitError(
                f"{consumer} needs at least {required_bytes:,} bytes on device={self.name!r}, "
                f"but the memory budget is {self.get_memory_budget():,} bytes ({origin})",
                required_bytes=required_bytes,
                consumer=consumer,
            )
