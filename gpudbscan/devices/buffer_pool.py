"""Reuse of large host arrays between calls: page faults on fresh memory take up to a third of a repeated fit.

The pool owns byte buffers, and lends each as a *lease*: an array over a memoryview of the buffer. NumPy makes the lease
the `base` of every view of it. So when a weak reference to the lease is dead, no result, index or kernel argument
refers to the buffer, and only then is it lent again.
"""

import threading
import weakref
from dataclasses import dataclass

import numpy as np

DEFAULT_CAPACITY_BYTES = 64 << 20
MAX_OVERSIZE = 1.25  # a buffer serves requests down to 1 / this of its size
STALE_REQUEST_COUNT = 64  # a few fits' worth: a buffer that was not lent for this many requests may be evicted


@dataclass(eq=False, slots=True)
class PooledBuffer:
    memory: memoryview
    lease: weakref.ref[np.ndarray]
    last_request: int


class BufferPool:
    """It refers to at most `capacity_bytes`, lent or not. Any thread may call it."""

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY_BYTES) -> None:
        self.capacity_bytes = capacity_bytes
        self.buffers: list[PooledBuffer] = []
        self.request_count = 0
        self.lock = threading.Lock()

    def allocate(self, byte_count: int) -> np.ndarray:
        """Return an uninitialized uint8 array of at least `byte_count` bytes."""
        # Never wait for the lock: in a forked child, the thread that holds it no longer exists.
        if byte_count > self.capacity_bytes // 2 or self.lock.locked():
            return np.empty(byte_count, np.uint8)
        with self.lock:
            self.request_count += 1
            return self.lend_buffer(byte_count)

    def lend_buffer(self, byte_count: int) -> np.ndarray:
        for buffer in self.buffers:
            if byte_count <= len(buffer.memory) <= MAX_OVERSIZE * byte_count and buffer.lease() is None:
                lease = np.frombuffer(buffer.memory, np.uint8)
                buffer.lease, buffer.last_request = weakref.ref(lease), self.request_count
                return lease
        array = np.empty(byte_count, np.uint8)
        if not self.reserve_capacity(byte_count):
            return array
        memory = array.data
        lease = np.frombuffer(memory, np.uint8)
        self.buffers.append(PooledBuffer(memory=memory, lease=weakref.ref(lease), last_request=self.request_count))
        return lease

    def reserve_capacity(self, byte_count: int) -> bool:
        """Evict stale buffers if `byte_count` more bytes would not fit, and return whether they fit then.

        Evicting recent ones would leave a loop that needs more than the capacity with no reuse at all. An evicted
        buffer that is still lent lives on as long as its lease.
        """
        if self.get_retained_bytes() + byte_count > self.capacity_bytes:
            oldest_request = self.request_count - STALE_REQUEST_COUNT
            self.buffers = [buffer for buffer in self.buffers if buffer.last_request >= oldest_request]
        return self.get_retained_bytes() + byte_count <= self.capacity_bytes

    def get_retained_bytes(self) -> int:
        return sum(len(buffer.memory) for buffer in self.buffers)
