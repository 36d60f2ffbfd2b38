"""Process-wide state that a command changes while it runs: signal handlers and standard output. Both are restored."""

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from gpudbscan.cli.output_files import open_checked_file

TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Terminated(BaseException):
    """Raised in the main thread by one of TERMINATION_SIGNALS."""


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """On SIGTERM or SIGHUP, unwind the stack, which removes temporary files, and then terminate by that signal.

    A signal that is ignored, as under `nohup`, or that already has a handler, is left as it is.
    """
    received_signals: list[int] = []

    def raise_terminated(signal_number: int, _frame: object) -> None:
        is_unwinding = bool(received_signals) and sys.exception() is not None
        received_signals.append(signal_number)
        if not is_unwinding:  # a closing terminal sends SIGHUP twice, and the second must not abort the cleanup
            raise Terminated

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        number for number in TERMINATION_SIGNALS if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in handled_signals:
        signal.signal(number, raise_terminated)
    try:
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_DFL)
        if received_signals:  # not `except Terminated`: a library's callback may have replaced the exception
            signal.raise_signal(received_signals[0])


@contextmanager
def check_stdout_writes() -> Iterator[None]:
    """Replace `sys.stdout` with a buffered stream that raises on every failed write, at the latest on exit.

    With PYTHONUNBUFFERED=1, Python's own stream ignores a short write.
    """
    original: Any = sys.stdout
    is_redirected = original is not sys.__stdout__  # by the calling program
    if original is None or is_redirected or original.isatty():
        if isinstance(original, io.TextIOWrapper):
            original.reconfigure(errors="backslashreplace")
        yield
        return
    original.flush()
    with open_checked_file(os.dup(original.fileno()), "standard output") as file:
        stream = io.TextIOWrapper(file, original.encoding, errors="backslashreplace", line_buffering=True)
        with stream, redirect_stdout(stream):
            yield
