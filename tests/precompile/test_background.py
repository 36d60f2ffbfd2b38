"""The background compiler's process: it delivers kernels, and it never outlives or disturbs its parent."""

import os
import signal
import textwrap
import time
from contextlib import suppress

import psutil
import pytest

from tests import processes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals, fork and record locks")

# `count` needs one small kernel, and returns "fallback" until that is compiled.
PRELUDE = """
    import os, signal, sys, time, warnings
    import numpy as np, psutil
    from gpudbscan.devices import process_state
    from gpudbscan.devices.background import background_compiler
    from gpudbscan.devices.cpu import CPU
    from gpudbscan.kernels.tree.labeling import Numbering, count_roots
    from gpudbscan.planning.startup import run_or_fall_back

    def launch():
        counts, flags = np.zeros(1, np.int32), np.arange(96) % 9 == 0
        CPU.launch(count_roots, range(1), Numbering(64, 64, flags, counts, None, None))
        return counts[0]

    def count():
        return run_or_fall_back("cpu", launch, lambda: "fallback", 1.0)

    def wait_until(condition):
        while not condition():
            time.sleep(0.05)
"""
WAIT_FOR_KERNEL = """
    print(count())
    wait_until(lambda: not psutil.Process().children())
    print(count(), "numba" in sys.modules)
"""
STOP_WORKER = """
    count()
    worker = psutil.Process(background_compiler.process.pid)
"""


def start(script, cache_directory, **environment):
    environment |= {"NUMBA_CACHE_DIR": cache_directory, "GPUDBSCAN_BACKGROUND_COMPILE": "1"}
    return processes.start_script(PRELUDE + script, **environment)


def run(script, cache_directory, **environment):
    return processes.wait_for_output(start(script, cache_directory, **environment))


def wait_for_exit(pid):
    """An orphan stays a zombie in a container without an init process."""
    deadline = time.monotonic() + processes.TIMEOUT_SECONDS
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_a_loop_of_fits_reaches_the_kernels_without_compiling(tmp_path):
    script = """
    import gpudbscan
    X = np.random.default_rng(0).random((2000, 3))
    first = gpudbscan.fit(X, 0.08, device="cpu")
    while (result := gpudbscan.fit(X, 0.08, device="cpu")).plan.engine != "tree":
        time.sleep(0.05)
    print(first.plan.engine, np.array_equal(result.labels, first.labels), "numba" in sys.modules)
    """
    assert run(script, tmp_path) == "dense True False"


def test_an_idle_worker_exits_and_is_reaped(tmp_path):
    assert run(WAIT_FOR_KERNEL, tmp_path).split() == ["fallback", "8", "False"]


def test_an_unwritable_cache_is_replaced_by_a_temporary_one(tmp_path):
    (tmp_path / "file").touch()
    assert run(WAIT_FOR_KERNEL, tmp_path / "file", TMPDIR=tmp_path).split() == ["fallback", "8", "False"]
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_script_is_not_imported_by_the_worker(tmp_path):
    """The script has no `__main__` guard, and the name of a module that the worker imports."""
    script = f"\n    open({str(tmp_path / 'runs')!r}, 'a').write('x')" + WAIT_FOR_KERNEL
    (tmp_path / "numba.py").write_text(
        "import warnings; warnings.simplefilter('ignore')" + textwrap.dedent(PRELUDE + script)
    )
    launcher = f"import os, sys; os.execv(sys.executable, [sys.executable, {str(tmp_path / 'numba.py')!r}])"
    environment = {"NUMBA_CACHE_DIR": tmp_path, "GPUDBSCAN_BACKGROUND_COMPILE": "1", "PYTHONPATH": processes.ROOT}
    assert processes.run_script(launcher, **environment).split() == ["fallback", "8", "False"]
    assert (tmp_path / "runs").read_text() == "x"


def test_exit_ends_a_worker_that_is_not_finished(tmp_path):
    pid = int(run(STOP_WORKER + "    worker.suspend(); print(worker.pid)", tmp_path))
    assert not psutil.pid_exists(pid)


def test_the_worker_ends_with_a_killed_parent_although_a_forked_child_lives(tmp_path):
    script = """
    from gpudbscan.devices.compilation import WarmUpRequest
    background_compiler.submit([WarmUpRequest("fit", 2, "float64", "euclidean")], "")
    warnings.simplefilter("ignore")
    if child := os.fork():
        print(worker.pid, child, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(300)
    """
    with start(STOP_WORKER + script, tmp_path) as parent:
        worker_pid, child_pid = map(int, parent.stdout.readline().split())
        try:
            wait_for_exit(worker_pid)
        finally:
            os.kill(child_pid, signal.SIGKILL)
    assert not list(tmp_path.rglob("write_labels*.o"))  # the last kernel of the request


def test_neither_ctrl_c_nor_a_forked_child_ends_the_worker(tmp_path):
    script = """
    warnings.filterwarnings("ignore", ".*fork")
    if not (child := os.fork()):
        sys.exit(background_compiler.process is not None)
    print(os.waitpid(child, 0)[1])
    try:
        os.killpg(os.getpid(), signal.SIGINT)
        time.sleep(300)
    except KeyboardInterrupt:
        wait_until(lambda: not psutil.Process().children())
    print(count())
    """
    setup = "    os.setpgid(0, 0); signal.signal(signal.SIGINT, signal.default_int_handler)"
    assert run(setup + STOP_WORKER + script, tmp_path).split() == ["0", "8"]


def test_calls_compile_for_themselves_after_the_worker_fails(tmp_path):
    script = """
    worker.kill()
    wait_until(lambda: not process_state.current.compiles_in_background)
    print(*(count() for _ in range(8)), psutil.Process().children())
    """
    assert run(STOP_WORKER + script, tmp_path).split() == ["fallback"] * 6 + ["8", "8", "[]"]


def test_no_worker_starts_while_another_has_the_cache(tmp_path):
    from gpudbscan.devices.background import LOCK_NAME
    from gpudbscan.devices.cache import hold_lock

    with hold_lock(tmp_path / "gpudbscan" / LOCK_NAME, timeout=0):
        assert run("    print(count(), psutil.Process().children())", tmp_path) == "fallback []"


def test_one_small_fit_starts_no_worker_and_loads_no_compiler(tmp_path):
    script = """
    import gpudbscan
    gpudbscan.fit(np.random.default_rng(0).random((2000, 2)), 0.1)
    print(psutil.Process().children(), "llvmlite" in sys.modules)
    """
    assert run(script, tmp_path) == "[] False"
