"""The progress bar, and Ctrl-C."""

import sys
import time

import numpy as np
import pytest

import gpudbscan
from gpudbscan import progress
from gpudbscan.devices import cpu
from tests import reference
from tests.conftest import select_backend
from tests.samples import make_gaussian_clusters

STAGES = "index", "find cores", "link cores", "number clusters", "attach borders"


@pytest.mark.parametrize(
    ("setting", "terminal", "delay_seconds", "shown"),
    [
        ("auto", True, 0, True),
        ("auto", False, 0, False),
        ("auto", True, 1000, False),
        (True, False, 0, True),
        (False, True, 0, False),
    ],
)
def test_the_bar_shows_on_a_terminal_after_the_delay(setting, terminal, delay_seconds, shown, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", delay_seconds)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    gpudbscan.fit(make_gaussian_clusters(0), 1.5, progress=setting)
    printed, bar = capsys.readouterr()
    assert printed == ""
    assert all(words in bar for words in (*STAGES, " left")) if shown else bar == ""


def test_the_bar_shows_the_stages_of_a_hierarchy(native_backend, monkeypatch, capsys):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    gpudbscan.build_hierarchy(make_gaussian_clusters(0, width=3), progress=True, **native_backend)
    bar = capsys.readouterr().err
    assert all(stage in bar for stage in ("find core distances", "find spanning tree", "merge components"))


def test_compiling_shows_the_time_so_far(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "REDRAW_INTERVAL_SECONDS", 0.001)
    timer = progress.Progress(True)
    with timer.compiling():
        while timer.bar is None:
            time.sleep(0.001)
    timer.close()
    assert "s so far" in capsys.readouterr().err
    assert timer.seconds["compile"] > 0


@pytest.mark.parametrize("backend_name", ["cpu-tree", "cpu-dense"])
def test_ctrl_c_during_any_launch_leaves_the_next_fit_correct(backend_name, request, monkeypatch):
    """Each launch in turn is interrupted while its other threads are at work."""
    options, X = select_backend(request, backend_name) | {"n_jobs": 4}, make_gaussian_clusters(1, 1500, 2)
    expected, submit, countdown = (
        reference.run_dbscan(reference.compute_adjacency(X, 0.2), 5),
        cpu.thread_pool.submit,
        [0],
    )

    def submit_then_interrupt(task, worker_count):
        submit(task, worker_count)
        countdown[0] -= 1
        if countdown[0] == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(cpu, "MIN_THREAD_WORK_MICROSECONDS", 1e-6)
    monkeypatch.setattr(cpu.thread_pool, "submit", submit_then_interrupt)
    reference.assert_same_clustering(gpudbscan.fit(X, 0.2, **options), expected)
    launches = -countdown[0]
    assert launches > 10
    for launch_number in np.arange(launches) + 1:
        countdown[0] = launch_number
        with pytest.raises(KeyboardInterrupt):
            gpudbscan.fit(X, 0.2, **options)
        reference.assert_same_clustering(gpudbscan.fit(X, 0.2, **options), expected)
