"""`gpu` runs a test on the emulator, and on real hardware where available."""

import sys
import uuid

import pytest

from gpudbscan.devices.gpus import open_gpu


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """The current GPU, activated."""
    request.getfixturevalue(f"{request.param}_device")
    with open_gpu(None).activate() as device:
        yield device


@pytest.fixture
def cupy(emulated_device):
    return sys.modules["cupy"]


@pytest.fixture
def new_hardware(emulated_device):
    """Emulated GPUs that have passed no check yet."""
    emulated_device.model = f"Emulated GPU {uuid.uuid4().hex}"
    return emulated_device
