"""Run the hierarchy's sequential stages on the host: compiled, or as plain Python where the compiler takes longer."""

from typing import Any, NamedTuple

import numpy as np

from gpudbscan.devices.cpu import CPU
from gpudbscan.kernels.runtime.records import Stage
from gpudbscan.planning.startup import run_or_fall_back

RELATIVE_COMPILE_COST = 0.25  # of all the passes, compared with a fit's kernels
PYTHON_SECONDS_PER_ROW = 5e-6  # of the passes of one extraction


class HostRunner(NamedTuple):
    row_count: int
    always_compiles: bool = False  # once a build has waited for kernels, these few add little

    def launch(self, stage: Stage, *arguments: Any, item_count: int = 1, work: float = 1.0) -> None:
        """Call `stage` for each item. `work` is as in `Device.launch`."""

        def run_kernel() -> None:
            CPU.launch(stage, range(item_count), *arguments, work=work)

        def run_in_python() -> None:
            with np.errstate(over="ignore"):
                for item in range(item_count):
                    stage(item, *arguments)

        seconds = self.row_count * PYTHON_SECONDS_PER_ROW
        if self.always_compiles:
            run_kernel()
        else:
            run_or_fall_back("cpu", run_kernel, run_in_python, seconds, relative_compile_cost=RELATIVE_COMPILE_COST)
