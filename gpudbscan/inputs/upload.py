"""Copy a host array to the current GPU.

A GPU reads page-locked (pinned) memory at the bus's full speed. `cupy.asarray` pins a copy of the whole array and keeps
it in a pool, so a large array goes through two small pinned buffers instead: the host fills one while the GPU reads the
other.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from types import ModuleType
from typing import Any

import numpy as np

STAGING_BYTES = 8 << 20  # of each pinned buffer: about a millisecond of transfer, which hides a chunk's overhead
COPY_THREAD_COUNT = 4  # one core copies at a fraction of the bus's speed


def upload_array(cupy: ModuleType, array: np.ndarray) -> Any:
    """A C-ordered copy of `array` on the current GPU. On return the caller may change or free `array`."""
    if array.nbytes <= STAGING_BYTES:
        return cupy.asarray(array, order="C")
    result = cupy.empty(array.shape, array.dtype)
    source, target = (array.reshape(-1), result.reshape(-1)) if array.flags.c_contiguous else (array, result)
    chunk_length = max(1, STAGING_BYTES // (source.nbytes // len(source)))
    buffers = [allocate_pinned(cupy, (chunk_length, *source.shape[1:]), array.dtype) for _ in range(2)]
    transfer_events: list[Any] = [None] * len(buffers)
    stream = cupy.cuda.get_current_stream()
    try:
        with ThreadPoolExecutor(COPY_THREAD_COUNT) as executor:
            for start, buffer_index in zip(range(0, len(source), chunk_length), cycle(range(len(buffers)))):
                chunk = source[start : start + chunk_length]
                staged = buffers[buffer_index][: len(chunk)]
                if transfer_events[buffer_index] is not None:
                    transfer_events[buffer_index].synchronize()
                slices = (np.array_split(rows, COPY_THREAD_COUNT) for rows in (staged, chunk))
                list(executor.map(np.copyto, *slices))
                target[start : start + chunk_length].set(staged, stream)
                transfer_events[buffer_index] = stream.record()
    finally:
        stream.synchronize()  # before the buffers return to the pool
    return result


def allocate_pinned(cupy: ModuleType, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    memory = cupy.cuda.alloc_pinned_memory(int(np.prod(shape)) * dtype.itemsize)
    return np.ndarray(shape, dtype, buffer=memory)
