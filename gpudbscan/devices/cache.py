"""The cache directory, which outlives a process: compiled kernels, and markers of what has been checked.

No result depends on it. Where it is not writable, the work is repeated.
"""

import contextlib
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gpudbscan.devices import process_state
from gpudbscan.kernels.runtime import binding

DIGEST_BYTES = hashlib.sha256().digest_size
BUILD_LOCK_TIMEOUT_SECONDS = 60  # the holder may be suspended; after this, a process builds the entry itself
LOCK_POLL_SECONDS = 0.02


def get_cache_directory() -> Path:
    if numba_cache_directory := os.environ.get("NUMBA_CACHE_DIR"):
        return Path(numba_cache_directory, "gpudbscan")
    from platformdirs import user_cache_path

    return user_cache_path("gpudbscan")


def get_writable_path(name: str) -> Path:
    return (process_state.current.temporary_cache or get_cache_directory()) / name


def get_entry_paths(name: str) -> list[Path]:
    return [*{get_cache_directory() / name: None, get_writable_path(name): None}]


def has_entry(name: str) -> bool:
    return any(map(os.path.exists, get_entry_paths(name)))


def check_writable(directory: Path) -> None:
    """Create `directory`, and raise OSError unless a file can be created in it."""
    import tempfile

    directory.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from None


@contextlib.contextmanager
def hold_lock(path: Path, timeout: float) -> Iterator[bool]:
    """Lock `path` against other processes, and yield False if another still holds it after `timeout` seconds.

    The lock only saves duplicate work, so where it cannot be taken, as on Windows, this yields True without it.
    A POSIX record lock ends with its process, and a forked child does not inherit it.
    """
    with contextlib.ExitStack() as stack:
        is_free, deadline = True, time.monotonic() + timeout
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            path.parent.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context(path.open("ab"))
            while is_free:
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if is_free := time.monotonic() < deadline:
                    time.sleep(LOCK_POLL_SECONDS)
        yield is_free


def read_entry(name: str) -> bytes | None:
    """Return an entry's content, or None if it is missing or fails its checksum."""
    for path in get_entry_paths(name):
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
                return stored[DIGEST_BYTES:]
    return None


def write_entry(path: Path, content: bytes) -> None:
    """Write an entry atomically, if its directory is writable."""
    temporary_path = path.with_name(f"{os.urandom(16).hex()}.tmp")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def load_or_build(name: str, build: Callable[[], bytes]) -> bytes:
    """Return the entry `name`, from `build` if it is not stored. Of concurrent processes, one builds it.

    `name` covers all that the content depends on, and no file's path or time, so a copied directory stays valid.
    """
    path = get_writable_path(name)
    if (content := read_entry(name)) is None:
        with hold_lock(path.with_name(f"{path.name}.lock"), BUILD_LOCK_TIMEOUT_SECONDS):
            if (content := read_entry(name)) is None:
                write_entry(path, content := build())
    return content


def get_marker_path(key: object) -> Path:
    """A marker belongs to one environment and one version of the kernels."""
    installation = sys.prefix, sys.version, binding.get_source_version()
    return get_cache_directory() / "markers" / hashlib.sha256(repr((key, installation)).encode()).hexdigest()[:32]


def has_marker(key: object) -> bool:
    return os.path.exists(get_marker_path(key))


def write_marker(key: object) -> None:
    with contextlib.suppress(OSError):
        path = get_marker_path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
