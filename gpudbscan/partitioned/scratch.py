"""Values stored in scratch files. The files are unlinked, so the system deletes them however the process ends."""

import pickle
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

Extents = list[tuple[int, int]]  # (offset, size) pairs, in bytes


@contextmanager
def translate_scratch_errors() -> Iterator[None]:
    """Make an `OSError` name the temporary directory."""
    try:
        yield
    except OSError as error:
        advice = "free some space there, or set TMPDIR to a directory on a larger disk"
        message = f"cannot write scratch data to {tempfile.gettempdir()} ({error.strerror}); {advice}"
        raise OSError(error.errno, message) from None


class ScratchFile:
    """Freed extents are reused, so the file grows only to the peak of the bytes that are stored at once."""

    def __init__(self) -> None:
        with translate_scratch_errors():
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.lock = threading.Lock()
        self.size = 0
        self.free_extents: Extents = []

    def write(self, data: memoryview) -> Extents:
        extents = []
        with self.lock, translate_scratch_errors():
            while len(data):
                offset, size = self.free_extents.pop() if self.free_extents else (self.size, len(data))
                self.file.seek(offset)
                written_bytes = self.file.write(data[:size])
                if written_bytes < size:
                    self.free_extents.append((offset + written_bytes, size - written_bytes))
                extents.append((offset, written_bytes))
                data = data[written_bytes:]
                self.size = max(self.size, offset + size)
        return extents

    def read(self, extents: Extents) -> np.ndarray:
        data = np.empty(sum(size for _, size in extents), np.uint8)
        position = 0
        with self.lock:
            for offset, size in extents:
                self.file.seek(offset)
                end = position + size
                while position < end:  # one system call reads at most 2 GiB
                    read_bytes = self.file.readinto(data[position:end].data)
                    if not read_bytes:
                        raise OSError(f"the scratch file in {tempfile.gettempdir()} was truncated")
                    position += read_bytes
        return data


class StoredValue:
    """A value in a scratch file. Calling it reads the value, and deleting it frees the value's extents."""

    __slots__ = "buffer_extents", "scratch_file"

    def __init__(self, scratch_file: ScratchFile, value: Any) -> None:
        self.scratch_file = scratch_file
        self.buffer_extents: list[Extents] = []
        array_buffers: list[pickle.PickleBuffer] = []
        header = pickle.dumps(value, protocol=5, buffer_callback=array_buffers.append)
        buffers = [memoryview(header), *(buffer.raw() for buffer in array_buffers)]
        self.buffer_extents += [scratch_file.write(buffer) for buffer in buffers]

    def __call__(self) -> Any:
        header, *array_buffers = (self.scratch_file.read(extents).data for extents in self.buffer_extents)
        return pickle.loads(header, buffers=array_buffers)

    def __del__(self) -> None:
        for extents in self.buffer_extents:
            self.scratch_file.free_extents.extend(extents)
