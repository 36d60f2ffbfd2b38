"""The seam through which tests change what the process remembers: `process_state.current`."""

import math
from dataclasses import replace

from gpudbscan.devices import process_state
from gpudbscan.devices.process_state import DEFAULT_STARTUP_COSTS, FREE_STARTUP_COSTS, StartupCosts

FREE_STARTUP = FREE_STARTUP_COSTS
INFINITE_STARTUP = dict.fromkeys(FREE_STARTUP, StartupCosts(per_call=math.inf, loading=0.0, compiling=0.0))
# A call that tries kernels also waits for them, so that its path does not depend on the cache.
FREE_COMPILATION = {kind: costs._replace(compiling=0.0) for kind, costs in DEFAULT_STARTUP_COSTS.items()}


def replace_process_state(monkeypatch, **fields):
    """Replace those fields until the test ends."""
    monkeypatch.setattr(process_state, "current", replace(process_state.current, **fields))
