"""The process's worker threads, shared by all calls.

The calling thread works too, and never waits for a task that has not started. So concurrent calls cannot deadlock,
and a busy pool only costs speed.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any


@cache
def get_core_count() -> int:
    """Return the number of cores that this process may use, by its affinity and its container's quota."""
    from joblib import cpu_count

    return int(cpu_count())


class ThreadPool:
    """Daemon threads on a bare queue: a task costs a tenth of `ThreadPoolExecutor`'s, and a fit submits dozens."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.tasks: SimpleQueue[Callable[[], Any]] = SimpleQueue()
        self.lock = threading.Lock()
        self.worker_count = 0

    def run_worker(self) -> None:
        while True:
            self.tasks.get()()

    def submit(self, task: Callable[[], Any], worker_count: int) -> None:
        """Have `worker_count` workers call `task`, which must not raise."""
        with self.lock:
            while self.worker_count < worker_count:
                threading.Thread(target=self.run_worker, name="gpudbscan", daemon=True).start()
                self.worker_count += 1
        for _ in range(worker_count):
            self.tasks.put(task)

    def map(self, function: Callable[[Any], Any], items: Iterable[Any], thread_count: int) -> list[Any]:
        """Return `function` of each item, in order. Workers run it with the caller's context variables."""
        calls: list[tuple[Any, Future[Any]]] = [(item, Future()) for item in items]
        unclaimed_calls, caller_context = deque(calls), copy_context()

        def run_calls(caught_type: type[BaseException]) -> None:
            while True:
                try:
                    item, future = unclaimed_calls.popleft()
                except IndexError:
                    return
                try:
                    future.set_result(function(item))
                except caught_type as error:
                    future.set_exception(error)

        try:
            self.submit(lambda: caller_context.copy().run(run_calls, BaseException), min(thread_count, len(calls)) - 1)
            run_calls(Exception)  # a KeyboardInterrupt propagates at once
            return [future.result() for _, future in calls]
        finally:
            unclaimed_calls.clear()


thread_pool = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=thread_pool.reset)  # a forked child has none of its parent's threads
