"""A GPU that is absent, unusable, out of memory or faulty: `auto` falls back to the CPU, and `cuda` raises."""

import re
import sys
import warnings

import numpy as np
import pytest

import gpudbscan
from gpudbscan.devices import binaries, gpus
from gpudbscan.planning.device_report import probe_devices
from tests import reference
from tests.state import FREE_STARTUP, replace_process_state

X = np.random.default_rng(0).random((400, 2))
EXPECTED = reference.run_dbscan(reference.compute_adjacency(X, 0.05), 4)


@pytest.fixture(autouse=True)
def force_gpu_selection(monkeypatch):
    replace_process_state(monkeypatch, startup_costs=FREE_STARTUP)


def collect_warnings_of_two_fits(**options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            result = gpudbscan.fit(X, 0.05, 4, **options)
            assert result.plan.device == "cpu"
            reference.assert_same_clustering(result, EXPECTED)
    return [str(warning.message) for warning in caught]


def make_ptx_fault_injector(kernel, pattern, replacement):
    return lambda name, ptx: re.sub(pattern, replacement, ptx) if name == kernel else ptx


def make_failing_function(error):
    def raise_error(*arguments):
        raise error

    return raise_error


def test_auto_selects_a_working_gpu(emulated_device):
    assert gpudbscan.fit(X, 0.05, 4).plan.device == "cuda:0"


@pytest.mark.parametrize(
    "hardware_settings", [{"architectures": []}, {"status": gpus.NO_DEVICE}, {"status": gpus.STUB_LIBRARY}, None]
)
def test_no_gpu_is_no_warning(emulated_device, monkeypatch, hardware_settings):
    if hardware_settings is None:
        monkeypatch.setattr(gpus, "load_driver", make_failing_function(OSError("no such library")))
    vars(emulated_device).update(hardware_settings or {})
    assert collect_warnings_of_two_fits() == []
    with pytest.raises(gpus.NoGpuError, match="no CUDA GPU"):
        gpudbscan.fit(X, device="cuda")
    assert [(report.name, report.usable, report.failed) for report in probe_devices(False)][1:] == [
        ("cuda", False, False)
    ]


@pytest.mark.parametrize(
    ("hardware_settings", "message"),
    [
        ({"architectures": [70]}, "compute capability 7.0, and the kernels need 7.5"),
        ({"cuda": 11_080}, "runs only CUDA 11; update it"),
        ({"status": 803}, "driver failed to start"),
        ({"status": gpus.NOT_INITIALIZED}, "spawn"),
        ({"edit": make_ptx_fault_injector("find_cores", "popc", "clz")}, "tree engine's labels differ"),
    ],
)
def test_an_unusable_gpu_is_one_warning_or_an_error(new_hardware, hardware_settings, message):
    vars(new_hardware).update(hardware_settings)
    (warning,) = collect_warnings_of_two_fits()
    assert message in warning
    with pytest.raises(gpus.GpuError, match=message):
        gpudbscan.fit(X, device="cuda")


def test_a_gpu_without_cupy_names_the_extra_for_its_driver(emulated_device, monkeypatch):
    emulated_device.cuda = 12_040
    monkeypatch.setitem(sys.modules, "cupy", None)
    (warning,) = collect_warnings_of_two_fits()
    assert 'needs the package cupy, which is not installed; run pip install ".[cuda12]"' in warning


def test_packages_for_a_newer_cuda_than_the_drivers_are_refused(emulated_device, cupy):
    emulated_device.cuda, cupy.cuda.runtime.runtimeGetVersion = 12_040, lambda: 13_000
    with pytest.raises(gpus.GpuError, match="for CUDA 13, and NVIDIA's driver runs only CUDA 12"):
        gpudbscan.fit(X, device="cuda")


def test_an_invalid_ordinal_lists_the_valid_ones(emulated_device):
    with pytest.raises(gpus.GpuError, match="there is no cuda:2; use cuda:0 or cuda:1"):
        gpudbscan.fit(X, device="cuda:2")


def test_a_compiler_that_fails_is_one_warning(emulated_device, monkeypatch):
    monkeypatch.setattr(binaries, "get_cubin", make_failing_function(ImportError("no libnvvm")))
    (warning,) = collect_warnings_of_two_fits()
    assert "could not be built" in warning and "no libnvvm" in warning


@pytest.mark.parametrize(
    ("status", "error", "message"), [(700, gpus.GpuError, "IllegalAddress"), (2, MemoryError, "out of memory")]
)
def test_a_failure_that_cuda_reports_late_is_caught(cupy, monkeypatch, status, error, message):
    monkeypatch.setattr(cupy.ndarray, "get", make_failing_function(cupy.cuda.runtime.CUDARuntimeError(status)))
    with pytest.raises(error, match=message), cupy.cuda.Device(0):
        gpudbscan.fit(X, device="cuda:1")
    assert cupy.cuda.Device().id == 0


def test_a_gpu_that_is_out_of_memory_is_tried_again_next_time(emulated_device):
    emulated_device.memory, memory = 1000, emulated_device.memory
    assert ["cuda:0 ran out of memory" in warning for warning in collect_warnings_of_two_fits()] == [True, True]
    with pytest.raises(MemoryError, match="cuda:0 ran out of memory"):
        gpudbscan.fit(X, device="cuda")
    emulated_device.memory = memory
    assert gpudbscan.fit(X, 0.05, 4).plan.device == "cuda:0"


@pytest.mark.parametrize(
    ("algorithm", "kernel", "pattern", "replacement"),
    [
        ("tree", "link_subtrees", r"shfl\.sync\.idx\.b32", "ret; shfl.sync.idx.b32"),
        ("tree", "write_labels", r"st\.global\.u8[^;]*", "mov.u32 %r0, 0"),
        ("brute", "verify_candidates", r"setp\.gtu\.f64", "setp.geu.f64"),
        ("brute", "mark_candidates", r"bar\.sync\s+0", "bar.warp.sync -1"),
        ("brute", "mark_candidates", r"wait_group 2", "wait_group 3"),
        ("brute", "mark_candidates", r"(mma\.sync\S+ \{[^}]*\}, \{%r\d+), (%r\d+), (%r\d+)", r"\1, \3, \2"),
    ],
    ids=["no links", "core mask", "ties", "no barrier", "early read", "fragment order"],
)
def test_the_parity_check_detects_an_injected_fault(new_hardware, algorithm, kernel, pattern, replacement):
    new_hardware.edit = make_ptx_fault_injector(kernel, pattern, replacement)
    with pytest.raises(gpus.GpuError, match="failed the parity check"):
        gpudbscan.fit(X, device="cuda", algorithm=algorithm)


@pytest.mark.parametrize(
    ("algorithm", "kernel", "call"),
    [
        ("brute", "insert_targets", gpudbscan.k_distances),
        ("brute", "update_lightest", gpudbscan.build_hierarchy),
        ("tree", "find_nearest_with_lists", gpudbscan.k_distances),
    ],
)
def test_the_parity_check_detects_a_faulty_ranking(new_hardware, algorithm, kernel, call):
    new_hardware.edit = make_ptx_fault_injector(kernel, r"st\.global\.[fbu]64[^;]*", "mov.u32 %r0, 0")
    gpudbscan.fit(X[:20], device="cuda", algorithm=algorithm)
    with pytest.raises(gpus.GpuError, match="failed the parity check"):
        call(X[:20], 4, device="cuda", algorithm=algorithm)


def test_parity_is_checked_once_for_each_index_at_any_memory_limit(new_hardware, monkeypatch):
    def is_checked(**options):
        replace_process_state(monkeypatch, passed_parity_checks=set())  # as in a new process
        return "check the GPU" in gpudbscan.fit(X[:20], **{"device": "cuda"} | options).plan.seconds

    assert is_checked(max_memory=200_000) and not is_checked()
    assert is_checked(algorithm="brute") and not is_checked(algorithm="brute")
    for algorithm in "tree", "brute":
        time_options = {"times": np.arange(20), "time_eps": 3, "algorithm": algorithm}
        assert is_checked(**time_options) and not is_checked(**time_options)
    assert is_checked(device="cuda:1")


def test_probe_devices_checks_and_reports_each_device(new_hardware):
    new_hardware.architectures[1] = 61
    assert [(report.name, report.usable, report.failed) for report in probe_devices(True)] == [
        ("cpu", True, False),
        ("cuda:0", True, False),
        ("cuda:1", False, False),
    ]


def test_probe_devices_reports_a_faulty_gpu_only_with_check(new_hardware):
    new_hardware.edit = make_ptx_fault_injector("mark_candidates", "wait_group 2", "wait_group 3")
    assert all(report.usable for report in probe_devices(False))
    _, faulty, working = probe_devices(True)
    assert (
        faulty.failed
        and not faulty.usable
        and "error bound" in faulty.problem
        and "capability 9.0" in faulty.description
    )
    assert working.usable
