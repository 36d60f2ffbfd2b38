import pytest

from gpudbscan.devices.cpu import CPU
from gpudbscan.devices.gpus import open_gpu
from tests.conftest import select_backend


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """An active device that runs kernels."""
    if request.param != "cpu":
        request.getfixturevalue(f"{request.param}_device")
    with (CPU if request.param == "cpu" else open_gpu(None)).activate() as device:
        yield device


@pytest.fixture(params=["numpy", "cpu-dense", "emulated-dense", pytest.param("gpu-dense", marks=pytest.mark.gpu)])
def dense_backend(request):
    """The options that select the dense index on each device."""
    return select_backend(request, request.param)
