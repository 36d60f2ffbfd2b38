"""`backend` runs a test on every index and device. It returns the options that select one."""

import os

import pytest

from gpudbscan.devices.background import ENABLED_VARIABLE
from gpudbscan.devices.gpus import open_gpu
from gpudbscan.errors import NoGpuError
from tests import emulation
from tests.state import FREE_COMPILATION, FREE_STARTUP, INFINITE_STARTUP, replace_process_state

ALGORITHMS = {"numpy": "brute", "tree": "tree", "dense": "brute"}
CPU_BACKENDS = ["numpy", "cpu-tree", "cpu-dense"]
EMULATED_BACKENDS = ["emulated-tree", "emulated-dense"]
GPU_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu-tree", "gpu-dense")]

os.environ[ENABLED_VARIABLE] = "0"  # for subprocesses too; the background compiler's own tests set it to "1"


@pytest.fixture(autouse=True)
def reset_startup_accounting(monkeypatch):
    """Whether a call runs in NumPy then depends on its own test alone."""
    replace_process_state(monkeypatch, startup_costs=FREE_COMPILATION, started_device_kinds=set(), fallback_seconds={})


def select_backend(request, name):
    device, _, index_name = name.rpartition("-")
    if device in ("emulated", "gpu"):
        request.getfixturevalue(f"{device}_device")
        return {"device": "cuda", "algorithm": ALGORITHMS[index_name]}
    monkeypatch = request.getfixturevalue("monkeypatch")
    replace_process_state(monkeypatch, startup_costs=INFINITE_STARTUP if index_name == "numpy" else FREE_STARTUP)
    return {"device": "cpu", "algorithm": ALGORITHMS[index_name]}


@pytest.fixture(params=CPU_BACKENDS + EMULATED_BACKENDS + GPU_BACKENDS)
def backend(request):
    return select_backend(request, request.param)


@pytest.fixture(params=CPU_BACKENDS + GPU_BACKENDS)
def native_backend(request):
    """For inputs too large, or kernel variants too many, for the emulator."""
    return select_backend(request, request.param)


@pytest.fixture
def emulated_device(monkeypatch):
    return emulation.install(monkeypatch)


@pytest.fixture
def gpu_device():
    """A GPU that is present but unusable is an error."""
    try:
        return open_gpu(None)
    except NoGpuError as error:
        pytest.skip(str(error))
