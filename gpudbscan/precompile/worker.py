"""The background compiler's process. `devices.background` starts it, and writes pickled requests to its stdin.

Exit status 0 means that it was idle, or that another worker has the cache. Any other means that it cannot deliver.
"""

import os
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from gpudbscan.devices import binaries, cache, process_state
from gpudbscan.devices.background import LOCK_NAME, Request
from gpudbscan.devices.compilation import KernelRequest, WarmUpRequest
from gpudbscan.devices.cpu import get_object_code
from gpudbscan.precompile.warm_up import OPERATIONS, run_warm_up

IDLE_TIMEOUT_SECONDS = 3.0  # longer than a loop takes to reach its next missing kernel
LOCK_TIMEOUT_SECONDS = 0.2  # other processes hold the lock for an instant, to test it


def read_requests(requests: SimpleQueue[Request]) -> None:
    """Exit at once when the parent's end of the pipe closes, even during a compilation."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    except EOFError:
        os._exit(0)
    finally:
        os._exit(1)


def build_kernel(request: KernelRequest) -> None:
    if request.architecture is None:
        get_object_code(request.stage, request.variant)
    else:
        binaries.get_cubin(request.stage, request.variant, request.architecture)
    if not cache.has_entry(request.entry_name):
        raise OSError(f"{request.entry_name} was not written: the disk is full, or the kernels' sources have changed")


def serve_request(request: Request) -> None:
    """A speculative request may fail. If its kernels are needed after all, a launch requests them again."""
    if isinstance(request, WarmUpRequest):
        if request.operation in OPERATIONS:
            with suppress(Exception):
                run_warm_up(request, is_exhaustive=False)
    elif request.is_speculative:
        with suppress(Exception):
            build_kernel(request)
    else:
        build_kernel(request)


def main(temporary_cache: str) -> None:
    process_state.current.temporary_cache = Path(temporary_cache) if temporary_cache else None
    requests: SimpleQueue[Request] = SimpleQueue()
    threading.Thread(target=read_requests, args=(requests,), daemon=True).start()
    try:
        with cache.hold_lock(cache.get_writable_path(LOCK_NAME), LOCK_TIMEOUT_SECONDS) as is_free:
            while is_free:
                serve_request(requests.get(timeout=IDLE_TIMEOUT_SECONDS))
    except Empty:
        pass
    except BaseException:
        os._exit(1)
    os._exit(0)  # a normal exit would abort, since the reader thread holds the lock of stdin
