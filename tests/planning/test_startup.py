"""When a call takes the fallback, when it waits for the compiler, and what it requests from the background."""

import numpy as np
import pytest

import gpudbscan
from gpudbscan.devices.background import background_compiler
from gpudbscan.devices.compilation import KernelNotCompiledError, KernelRequest, may_compile
from gpudbscan.devices.context import ExecutionContext
from gpudbscan.devices.cpu import CPU
from gpudbscan.devices.process_state import DEFAULT_STARTUP_COSTS, StartupCosts
from gpudbscan.kernels.runtime.variant import Variant
from gpudbscan.kernels.tree.labeling import write_labels
from gpudbscan.planning.startup import run_or_fall_back
from gpudbscan.progress import Progress
from tests.state import replace_process_state

COSTS = DEFAULT_STARTUP_COSTS["cpu"]
NEVER_WAIT = StartupCosts(per_call=0.0, loading=0.0, compiling=np.inf)
X = np.random.default_rng(0).random((500, 2))


@pytest.fixture
def requests(monkeypatch, tmp_path):
    """What is submitted to the background compiler, in a new process with an empty cache."""
    submitted = []
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(background_compiler, "submit", lambda requests, entry_name: submitted.extend(requests))
    replace_process_state(monkeypatch, startup_costs=DEFAULT_STARTUP_COSTS, cpu_kernels={}, compiles_in_background=True)
    return submitted


def launch_missing_kernel():
    if may_compile.get():
        return "compiled"
    raise KernelNotCompiledError([KernelRequest(stage=None, variant=None, architecture=None, entry_name="name")])


def test_kernels_load_once_the_fallback_has_cost_as_much(requests):
    durations = [0.4 * COSTS.loading] * 3 + [0.0]
    paths = [run_or_fall_back("cpu", lambda: "kernels", lambda: "fallback", seconds) for seconds in durations]
    assert paths == ["fallback", "fallback", "kernels", "kernels"]


@pytest.mark.parametrize("compiles_in_background", [True, False])
def test_a_call_waits_only_if_that_is_sooner_or_nothing_else_compiles(requests, monkeypatch, compiles_in_background):
    replace_process_state(monkeypatch, compiles_in_background=compiles_in_background)
    durations = [0.4 * COSTS.compiling] * 3 + [COSTS.compiling]
    paths = [run_or_fall_back("cpu", launch_missing_kernel, lambda: "fallback", seconds) for seconds in durations]
    assert paths == ["fallback", "fallback", "fallback" if compiles_in_background else "compiled", "compiled"]
    assert len(requests) == 3 * compiles_in_background


def test_a_fallback_that_outlasts_compiling_is_abandoned(requests):
    progress = Progress()

    def exceed_deadline():
        progress.deadline -= 2 * COSTS.compiling
        progress.report(0.5)

    assert run_or_fall_back("cpu", launch_missing_kernel, exceed_deadline, 1.0, progress=progress) == "compiled"
    assert progress.deadline == np.inf


@pytest.mark.parametrize(
    "call",
    [
        lambda: gpudbscan.fit(X, 0.05, times=np.arange(500), time_eps=200).labels,
        lambda: gpudbscan.fit(X, "auto").labels,
        lambda: gpudbscan.fit(X, 0.05).predict(X + 0.01),
        lambda: gpudbscan.fit(X, 0.05).summarize(X).centroids,
        lambda: gpudbscan.fit(X, 0.01, max_memory="30MB").labels,
        lambda: gpudbscan.k_distances(X, 4),
        lambda: gpudbscan.build_hierarchy(X).extract_hdbscan().labels,
    ],
    ids=["times", "auto eps", "predict", "summarize", "max_memory", "k_distances", "hierarchy"],
)
def test_a_call_with_missing_kernels_gives_the_same_result_without_compiling(requests, monkeypatch, tmp_path, call):
    expected = call()
    replace_process_state(monkeypatch, startup_costs=DEFAULT_STARTUP_COSTS | {"cpu": NEVER_WAIT})
    np.testing.assert_array_equal(call(), expected)
    assert requests and not list(tmp_path.rglob("*.o"))


@pytest.mark.parametrize(("n_jobs", "expected_stages"), [(1, []), (2, [write_labels])])
def test_prefetched_kernels_are_requested_only_with_a_second_thread(requests, n_jobs, expected_stages):
    with CPU.activate(ExecutionContext(n_jobs=n_jobs)):
        CPU.prefetch_kernels((write_labels,), Variant(dim=2))
    assert [request.stage for request in requests] == expected_stages


def test_auto_uses_the_cpu_while_a_gpu_has_no_kernels(requests, emulated_device, monkeypatch, tmp_path):
    replace_process_state(monkeypatch, startup_costs=DEFAULT_STARTUP_COSTS | {"cuda": NEVER_WAIT})
    assert gpudbscan.fit(X, 0.05).plan.device == "cpu"
    assert requests[0].entry_name.endswith(".cubin") and not list(tmp_path.rglob("*.ptx"))
