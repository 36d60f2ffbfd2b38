"""Manage the worker process that compiles kernels into the cache.

Compiling holds the GIL, so a thread would stall the caller. The worker is a new interpreter that runs
`precompile.worker`, and never imports `__main__`. It has no standard streams and its own process group, so it neither
prints nor receives Ctrl-C. It exits when it is idle, and when its request pipe closes, however this process ends.
"""

from __future__ import annotations

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing.util import Finalize
from pathlib import Path

from gpudbscan.devices import cache, process_state
from gpudbscan.devices.compilation import KernelRequest, WarmUpRequest

ENABLED_VARIABLE = "GPUDBSCAN_BACKGROUND_COMPILE"  # "0" disables the worker
LOCK_NAME = "worker.lock"  # in the cache directory: one worker at a time compiles into it
BOOTSTRAP = "import sys; sys.path[:] = sys.argv[2:]; from gpudbscan.precompile.worker import main; main(sys.argv[1])"
PACKAGE_PARENT = str(Path(__file__).absolute().parents[2])

Request = KernelRequest | WarmUpRequest


def is_worker_allowed() -> bool:
    """In a frozen or embedding application, `sys.executable` would start that application again."""
    is_interpreter = Path(sys.executable or "").name.lower().startswith("python") and not hasattr(sys, "frozen")
    return is_interpreter and os.environ.get(ENABLED_VARIABLE) != "0"


def get_worker_import_path() -> list[str]:
    """Return `sys.path` without the script's directory, where the script could shadow a module of the compiler."""
    script_directory = os.path.dirname(os.path.realpath(getattr(sys.modules.get("__main__"), "__file__", None) or "-"))
    paths = [path for path in sys.path if isinstance(path, str) and path and os.path.realpath(path) != script_directory]
    return paths if PACKAGE_PARENT in paths else [*paths, PACKAGE_PARENT]


def call_at_exit(function: Callable[[], object], priority: int) -> None:
    """Unlike `atexit`, this also works in a `multiprocessing` child, and a forked child does not inherit it."""
    Finalize(None, function, exitpriority=priority)


def ensure_writable_cache(entry_name: str) -> None:
    """If the entry cannot be written, add a temporary cache directory that lasts until this process exits."""
    try:
        cache.check_writable(cache.get_writable_path(entry_name).parent)
    except OSError:
        process_state.current.temporary_cache = temporary_cache = Path(tempfile.mkdtemp(prefix="gpudbscan-"))
        call_at_exit(lambda: shutil.rmtree(temporary_cache, ignore_errors=True), priority=0)


class BackgroundCompiler:
    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.pipe: tuple[int, int] | tuple[()] = ()  # the read end stays open too, so a write never raises SIGPIPE
        self.submitted: set[Request] = set()  # to the current worker
        self.lock = threading.Lock()
        self.has_exit_handler = False

    def submit(self, requests: Sequence[Request], entry_name: str) -> None:
        """Queue `requests`, of which one builds `entry_name`, unless another process's worker is compiling.

        A request that is dropped, or that arrives as the worker exits, is repeated by the next call that needs it.
        """
        with self.lock:
            try:
                if self.process is None:
                    self.start_worker(entry_name)
                for request in requests:
                    if self.pipe and request not in self.submitted:
                        self.submitted.add(request)
                        os.write(self.pipe[1], pickle.dumps(request))
            except (OSError, RuntimeError):  # no temporary directory, or no further process or thread
                process_state.current.compiles_in_background = False
                self.stop_worker()

    def start_worker(self, entry_name: str) -> None:
        if not is_worker_allowed():
            process_state.current.compiles_in_background = False
            return
        ensure_writable_cache(entry_name)
        with cache.hold_lock(cache.get_writable_path(LOCK_NAME), timeout=0) as is_free:
            if not is_free:
                return
        temporary_cache = str(process_state.current.temporary_cache or "")
        self.pipe = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", BOOTSTRAP, temporary_cache, *get_worker_import_path()],
            stdin=self.pipe[0],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        if not self.has_exit_handler:
            self.has_exit_handler = True
            call_at_exit(self.stop_worker, priority=1)  # before the temporary cache is removed
        threading.Thread(target=self.reap_worker, args=(self.process,), name="gpudbscan", daemon=True).start()

    def reap_worker(self, process: subprocess.Popen[bytes]) -> None:
        """A worker that failed is not replaced: calls then compile for themselves, and report any error."""
        exit_status = process.wait()
        with self.lock:
            if exit_status:
                process_state.current.compiles_in_background = False
            self.release_worker()

    def stop_worker(self) -> None:
        if (process := self.process) is not None:
            process.kill()
            process.wait()

    def release_worker(self) -> None:
        pipe, self.process, self.pipe, self.submitted = self.pipe, None, (), set()
        for descriptor in pipe:
            os.close(descriptor)

    def reset_after_fork(self) -> None:
        """The worker belongs to the parent, and would outlive it if the child kept the pipe open."""
        if self.process is not None:
            self.process.returncode = 0  # or `Popen` would warn that it is still running
        self.release_worker()
        self.lock, self.has_exit_handler = threading.Lock(), False


background_compiler = BackgroundCompiler()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=background_compiler.reset_after_fork)
