"""The timer of one call: seconds per stage, and a progress bar once the call has taken a second."""

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

DISPLAY_DELAY_SECONDS = 1.0
REDRAW_INTERVAL_SECONDS = 0.2  # while compiling
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"


def is_stderr_interactive() -> bool:
    """Whether standard error is a terminal or a notebook."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())


class DeadlineExceededError(Exception):
    """Raised by `Progress.report` once `Progress.deadline` has passed."""


class Progress:
    """Only the calling thread uses it. `show` is True, False or "auto"."""

    def __init__(self, show: bool | str = False) -> None:
        self.show = show
        self.seconds: dict[str, float] = {}
        self.stage = "prepare"
        self.window = 0.0, 1.0  # the fractions of the stage to which `report` maps 0 and 1
        self.prefix = ""  # of the bar's label, such as "eps 2 of 5: "
        self.start_time = self.stage_start_time = perf_counter()
        self.deadline = math.inf  # a value of `perf_counter`
        self.bar: Any = None
        self.bar_label = ""

    def switch_stage(self, stage: str) -> None:
        now = perf_counter()
        self.seconds[self.stage] = self.seconds.get(self.stage, 0.0) + now - self.stage_start_time
        self.stage, self.stage_start_time = stage, now

    def begin(self, stage: str) -> None:
        """End the current stage and start another."""
        self.switch_stage(stage)
        self.window = 0.0, 1.0
        if self.stage_start_time - self.start_time > DISPLAY_DELAY_SECONDS:
            self.report(0.0)

    def report(self, fraction_done: float) -> None:
        """Report the completed fraction of the current window."""
        if perf_counter() > self.deadline:
            raise DeadlineExceededError
        start, stop = self.window
        self.draw_bar(self.prefix + self.stage, BAR_FORMAT, start + fraction_done * (stop - start))

    def narrow(self, start: float, stop: float) -> None:
        """Until the next stage, `report` covers only the fractions `start` to `stop` of this one."""
        self.window = start, stop
        self.report(0.0)

    def draw_bar(self, label: str, bar_format: str, fraction_done: float) -> None:
        if not self.show or perf_counter() - self.start_time < DISPLAY_DELAY_SECONDS:
            return
        if self.bar is None:
            if self.show == "auto" and not is_stderr_interactive():
                self.show = False
                return
            from tqdm import tqdm

            self.bar = tqdm(total=1.0, desc=label, bar_format=bar_format, leave=False, miniters=0, dynamic_ncols=True)
        if label != self.bar_label or fraction_done < self.bar.n:
            self.bar_label, self.bar.desc, self.bar.bar_format = label, label, bar_format
            self.bar.reset()
        self.bar.update(min(fraction_done, 1.0) - self.bar.n)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Count the time inside as the stage "compile", and display the elapsed seconds."""
        interrupted_stage, finished = self.stage, threading.Event()

        def redraw_until_finished() -> None:
            while not finished.wait(REDRAW_INTERVAL_SECONDS):
                elapsed = self.seconds.get("compile", 0.0) + perf_counter() - self.stage_start_time
                self.draw_bar(f"compiling kernels, once on this machine: {elapsed:.0f} s so far", "{desc}", 0.0)

        self.switch_stage("compile")
        redraw_thread = threading.Thread(target=redraw_until_finished, daemon=True)
        redraw_thread.start()
        try:
            yield
        finally:
            finished.set()
            redraw_thread.join()
            self.switch_stage(interrupted_stage)

    def close(self) -> None:
        self.switch_stage("")
        if self.bar is not None:
            self.bar.close()
