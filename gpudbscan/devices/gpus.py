"""Open a GPU, or raise a GpuError that names the cause. Importing this loads no CUDA library."""

import ctypes
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from gpudbscan.devices import process_state
from gpudbscan.devices.cuda import Cuda, GpuProperties
from gpudbscan.errors import GpuError, NoGpuError
from gpudbscan.kernels.runtime.cuda_launch import MIN_ARCHITECTURE

NOT_INITIALIZED, STUB_LIBRARY, NO_DEVICE = 3, 34, 100  # values of the driver API's CUresult
MAX_CUDA_PYTHON_VERSION = 3, 14
MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # for each major version of CUDA


def load_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def query_driver() -> tuple[int, int]:
    """Return the GPU count and the driver's highest CUDA version, such as 12080. This does not need CuPy."""
    try:
        driver = load_driver()
    except OSError:
        raise NoGpuError("no CUDA GPU was found, since NVIDIA's driver is not installed") from None
    gpu_count, cuda_version = ctypes.c_int(), ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(gpu_count))
    if status in (STUB_LIBRARY, NO_DEVICE) or (status == 0 and gpu_count.value == 0):
        raise NoGpuError("no CUDA GPU was found; if there is one, see nvidia-smi and CUDA_VISIBLE_DEVICES")
    if status == NOT_INITIALIZED:
        raise GpuError("CUDA cannot start in a fork of a process that used it; start workers with 'spawn'")
    if status:
        raise GpuError(f"NVIDIA's driver failed to start, with CUDA error {status}; see nvidia-smi, or restart")
    driver.cuDriverGetVersion(ctypes.pointer(cuda_version))
    return gpu_count.value, cuda_version.value


def find_cupy() -> tuple[ModuleType, int, int]:
    """Check that CuPy and Numba CUDA are compatible with the driver. Return CuPy and the results of `query_driver`."""
    if process_state.current.cuda_installation:
        return process_state.current.cuda_installation
    gpu_count, cuda_version = query_driver()
    from importlib.metadata import version

    if sys.version_info[:2] > MAX_CUDA_PYTHON_VERSION:
        raise GpuError(
            "CUDA needs Python {}.{}, the newest that numba-cuda supports, and this is Python {}.{}; "
            "install gpudbscan there to use the GPU".format(*MAX_CUDA_PYTHON_VERSION, *sys.version_info[:2])
        )
    cuda_major = min(cuda_version // 1000, max(MIN_DRIVER_VERSIONS))
    if cuda_major not in MIN_DRIVER_VERSIONS:
        min_version = min(MIN_DRIVER_VERSIONS.values())
        raise GpuError(f"NVIDIA's driver runs only CUDA {cuda_major}; update it to version {min_version} or later")
    install_advice = f'run pip install ".[cuda{cuda_major}]" in a clone of gpudbscan'
    try:
        cupy = import_module("cupy")
        version("numba-cuda")  # it is imported only to compile
        cupy_cuda_major = cupy.cuda.runtime.runtimeGetVersion() // 1000
        package_cuda_major = max(cupy_cuda_major, int(version("cuda-bindings").split(".")[0]))
    except ModuleNotFoundError as error:
        raise GpuError(f"the GPU needs the package {error.name}, which is not installed; {install_advice}") from error
    except (ImportError, RuntimeError) as error:
        raise GpuError(f"CuPy does not load ({str(error).strip()}); uninstall it, and {install_advice}") from error
    if package_cuda_major > cuda_version // 1000:
        raise GpuError(
            f"the installed packages are for CUDA {package_cuda_major}, "
            f"and NVIDIA's driver runs only CUDA {cuda_major}; "
            f"update the driver, or uninstall CuPy and {install_advice}"
        )
    process_state.current.cuda_installation = cupy, gpu_count, cuda_version
    return cupy, gpu_count, cuda_version


def get_gpu_properties(ordinal: int) -> GpuProperties:
    cupy, gpu_count, cuda_version = find_cupy()
    if ordinal >= gpu_count:
        raise GpuError(f"there is no cuda:{ordinal}; use {' or '.join(f'cuda:{other}' for other in range(gpu_count))}")
    raw_properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
    model, architecture = raw_properties["name"].decode(), 10 * raw_properties["major"] + raw_properties["minor"]
    if architecture < MIN_ARCHITECTURE:
        raise GpuError(
            f"cuda:{ordinal} ({model}) has compute capability {architecture / 10}, "
            f"and the kernels need {MIN_ARCHITECTURE / 10}; use a newer GPU, or device='cpu'"
        )
    identity = model, raw_properties["uuid"], cuda_version, cupy.__version__
    return GpuProperties(
        ordinal=ordinal,
        model=model,
        architecture=architecture,
        multiprocessor_count=raw_properties["multiProcessorCount"],
        memory=raw_properties["totalGlobalMem"],
        identity=identity,
    )


def parse_gpu_ordinal(device: str, default: int | None = None) -> int | None:
    """Return the ordinal in a validated `device` option such as "cuda:1", or `default` if it has none."""
    return int(device.removeprefix("cuda:")) if ":" in device else default


def open_gpu(ordinal: int | None) -> Cuda:
    """Return the GPU `ordinal`, or the current one. Inside its `activate`, failures are GpuError or MemoryError."""
    cupy, gpus = find_cupy()[0], process_state.current.gpus
    try:
        ordinal = cupy.cuda.runtime.getDevice() if ordinal is None else ordinal
        if ordinal not in gpus:
            gpus[ordinal] = Cuda(cupy, get_gpu_properties(ordinal))
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise GpuError(f"CUDA failed to start ({error}); see nvidia-smi, or use device='cpu'") from error
    return gpus[ordinal]
