"""The devices of this machine, and why any of them cannot be used."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

from gpudbscan.devices.base import Device
from gpudbscan.devices.context import ExecutionContext
from gpudbscan.devices.cpu import CPU
from gpudbscan.devices.cuda import Cuda
from gpudbscan.devices.gpus import open_gpu, query_driver
from gpudbscan.errors import GpuError
from gpudbscan.planning.parity import INDEX_NAMES, LABELS_CHECK, find_parity_error
from gpudbscan.progress import Progress


class DeviceReport(NamedTuple):
    name: str
    description: str
    usable: bool
    problem: str | None  # its cause and its remedy
    failed: bool  # the parity check ran, and it crashed or gave a wrong result


def describe_device(device: Device) -> str:
    if not isinstance(device, Cuda):
        return f"{device.threads} core{'s' * (device.threads > 1)}"
    properties = device.properties
    return f"{properties.model}, compute capability {properties.architecture / 10}, {properties.memory / 2**30:.0f} GiB"


def report_unusable(name: str, error: GpuError) -> DeviceReport:
    return DeviceReport(name=name, description="", usable=False, problem=str(error), failed=False)


def run_parity_checks(device: Device) -> str | None:
    """Return the problem with either index on `device`, if there is one."""
    try:
        with closing(Progress("auto")) as progress, device.activate(ExecutionContext(progress=progress)):
            return next(filter(None, (find_parity_error(device, name, LABELS_CHECK) for name in INDEX_NAMES)), None)
    except (GpuError, MemoryError) as error:
        return str(error)


def probe_device(name: str, open_device: Callable[[], Device], check: bool) -> DeviceReport:
    try:
        device = open_device()
    except GpuError as error:
        return report_unusable(name, error)
    problem = run_parity_checks(device) if check else None
    return DeviceReport(
        name=name, description=describe_device(device), usable=not problem, problem=problem, failed=bool(problem)
    )


def probe_devices(check: bool) -> list[DeviceReport]:
    """Report the CPU, and then each GPU. With `check`, each runs the parity checks, even if it has passed before."""
    cpu_report = probe_device("cpu", lambda: CPU, check)
    try:
        ordinals = range(query_driver()[0])
    except GpuError as error:
        return [cpu_report, report_unusable("cuda", error)]
    return [cpu_report, *(probe_device(f"cuda:{ordinal}", partial(open_gpu, ordinal), check) for ordinal in ordinals)]
