"""`python -m benchmarks gpu-cost`, and the bounds on what a fit asks of a GPU."""

import json

import numpy as np
import pytest

from benchmarks import gpu_cost
from benchmarks.__main__ import main
from tests import emulation


@pytest.fixture(autouse=True)
def emulator():
    emulation.require_emulator()


@pytest.mark.parametrize(
    ("name", "scale", "max_launches", "max_host_syncs", "max_array_operations"),
    [("blobs-2d", 0.05, 24, 3, 7), ("embeddings", 0.0625, 18, 8, 60)],
)
def test_emulated_fit_has_bounded_launches_and_syncs(
    capsys, name, scale, max_launches, max_host_syncs, max_array_operations
):
    assert main(["gpu-cost", name, "--json", "--scale", str(scale)]) == 0
    row = json.loads(capsys.readouterr().out)
    assert row["name"] == name
    assert 0 < row["launches"] <= max_launches
    assert 0 < row["host_syncs"] <= max_host_syncs
    assert row["array_operations"] + row["array_copies"] <= max_array_operations
    assert 0 < row["critical_path"] < row["instructions_per_point"] * row["points"]
    assert sum(kernel["launches"] for kernel in row["kernels"]) == row["launches"]
    assert sum(kernel["share"] for kernel in row["kernels"]) == pytest.approx(1, abs=0.01)
    assert all(kernel["registers"] > 0 and kernel["spills"] == 0 for kernel in row["kernels"])


def test_emulated_labels_that_differ_from_the_cpu_fail_the_row(capsys, monkeypatch):
    fit = gpu_cost.gpudbscan.fit
    monkeypatch.setattr(
        gpu_cost.gpudbscan,
        "fit",
        lambda X, device, eps, **options: fit(X, eps * (1 if device == "cuda" else 2), device=device, **options),
    )
    assert main(["gpu-cost", "blobs-2d", "--scale", "0.001"]) == 1
    output = capsys.readouterr()
    assert not output.out and "labels differ from the CPU's" in output.err


def test_emulated_real_data_row_needs_its_file(capsys, tmp_path):
    arguments = ["gpu-cost", "kitti", "--data", str(tmp_path)]
    assert main(arguments) == 1
    assert "kitti.npz" in capsys.readouterr().err
    np.savez(tmp_path / "kitti.npz", X=np.random.default_rng(0).random((600, 2), np.float32), frame=np.arange(600) % 2)
    assert main(arguments) == 0
    assert capsys.readouterr().out.startswith("kitti: 300 points")
