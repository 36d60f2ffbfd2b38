"""An emulated GPU: `ptx` interprets the kernels' PTX, and `cupy_module` emulates CuPy for the host code."""

import os
import shutil
import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import pytest


def require_tool(is_present, tool):
    if not is_present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this layer of the GPU tests needs {tool}")


def require_compilers():
    try:
        version("numba-cuda")
    except PackageNotFoundError:
        require_tool(False, "numba-cuda, from the dev extra")


def require_emulator():
    require_compilers()
    require_tool("cupy" in sys.modules or find_spec("cupy"), "CuPy, from the dev extra")
    require_tool(shutil.which("g++"), "g++")


def install(monkeypatch):
    """Until the test ends, the package sees two emulated GPUs. Return their `cupy_module.Hardware`."""
    require_emulator()
    from gpudbscan.devices import binaries, gpus, process_state
    from tests.emulation import cupy_module

    hardware = cupy_module.Hardware()
    monkeypatch.setitem(sys.modules, "cupy", cupy_module.make_cupy_module(hardware))
    monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse", cupy_module.make_sparse_module())
    monkeypatch.setattr(gpus, "load_driver", lambda: hardware)
    monkeypatch.setattr(binaries, "get_cubin", binaries.get_ptx)
    # What the process learns about these GPUs is discarded afterwards.
    state = process_state.current
    new_state = process_state.ProcessState(
        cpu_kernels=state.cpu_kernels,
        startup_costs=state.startup_costs,
        started_device_kinds=state.started_device_kinds.copy(),
    )
    monkeypatch.setattr(process_state, "current", new_state)
    return hardware
