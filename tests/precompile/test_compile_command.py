"""`gpudbscan compile` fills a cache that later processes use without a compiler."""

import shutil

import pytest

from gpudbscan.cli import main
from gpudbscan.devices.compilation import WarmUpRequest
from gpudbscan.precompile.warm_up import OPERATIONS, run_warm_up
from tests import processes


def test_a_copied_cache_serves_other_points_without_a_compiler(tmp_path):
    command = "from gpudbscan.cli import main; main('compile --dimensions 2 --dtypes float32 --device cpu'.split())"
    output = processes.run_script(command, NUMBA_CACHE_DIR=tmp_path / "built")
    kernel_count = len(list(tmp_path.rglob("*.o")))
    assert f"Compiled {kernel_count} kernels" in output and str(tmp_path / "built" / "gpudbscan") in output

    shutil.copytree(tmp_path / "built", tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "built")
    script = """
        import sys, numpy, gpudbscan
        X = numpy.random.default_rng(1).random((100_000, 2), numpy.float32)
        calls = (X, 0.004), (X, 1e-9), (X[:20], 0.2)
        print(*(gpudbscan.fit(*call, device="cpu").plan.engine for call in calls))
        print("gpudbscan.kernels.runtime.cpu_entry" in sys.modules)
    """
    assert processes.run_script(script, NUMBA_CACHE_DIR=tmp_path / "copy") == "tree tree tree\nFalse"


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation_runs_and_has_the_name_of_its_workload(operation, monkeypatch):
    from gpudbscan.planning import execution

    names, build_index = [], execution.build_index

    def record_workload(data, workload, device):
        if device.compiled:
            names.append(workload.name)
        return build_index(data, workload, device)

    monkeypatch.setattr(execution, "build_index", record_workload)
    run_warm_up(WarmUpRequest(operation, column_count=2, dtype="float64", metric="euclidean"), is_exhaustive=False)
    assert ("fit" if operation == "summarize" else operation) in names  # a summary builds no index


def test_an_unwritable_cache_is_an_error(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert main(["compile", "--device", "cpu"]) == 1
    assert str(tmp_path / "file") in capsys.readouterr().err


@pytest.mark.parametrize("metric", ["braycurtis", "canberra", "jaccard"])
def test_a_metric_with_only_dense_kernels_is_accepted(metric, monkeypatch):
    requests = []
    monkeypatch.setattr("gpudbscan.cli.commands.compile.run_warm_up", lambda request, **_: requests.append(request))
    assert main(["compile", "--device", "cpu", "--metrics", metric]) == 0
    assert {request.metric for request in requests} == {metric}


def test_a_metric_without_kernels_is_an_error(capsys):
    assert main(["compile", "--device", "cpu", "--metrics", "precomputed"]) == 1
    assert "precomputed has no kernels" in capsys.readouterr().err
