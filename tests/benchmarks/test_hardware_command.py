"""`python -m benchmarks hardware`, on the emulator."""

import json

import numpy as np
import pytest

from benchmarks.__main__ import main
from benchmarks.hardware import worker
from benchmarks.hardware.workloads import Workload
from tests import emulation


def run_hardware(output_directory, *arguments):
    emulation.require_emulator()
    status = main(["hardware", str(output_directory), "--emulated", "--max-rows", "300", *arguments])
    return status, [json.loads(line) for line in (output_directory / "results.jsonl").read_text().splitlines()]


def get_statuses(records):
    return {record["name"]: record["status"] for record in records if "status" in record}


def test_a_failed_step_does_not_stop_the_others(tmp_path):
    status, records = run_hardware(tmp_path, "--workloads", "min-cluster-size", "--tests", "tests/absent.py")
    assert status == 1
    passed = dict.fromkeys(["memcheck", "racecheck", "synccheck", "min-cluster-size"], "passed")
    assert get_statuses(records) == passed | {"tests": "failed"}
    fields = {key: value for record in records if record["step"] == "workloads" for key, value in record.items()}
    assert fields["mismatch"] is None
    assert min(fields["device_input_seconds"], fields["host_input_seconds"], fields["cpu_seconds"]) > 0
    assert fields["kernels"]["find_cores"]["launches"] == 1
    with pytest.raises(SystemExit, match="earlier run"):
        run_hardware(tmp_path)


def test_steps_are_killed_at_the_timeout(tmp_path):
    status, records = run_hardware(
        tmp_path, "--steps", "tests", "workloads", "--workloads", "sweep", "--timeout", "0.01"
    )
    assert (status, get_statuses(records)) == (1, {"tests": "timed out", "sweep": "timed out"})


def test_wrong_labels_are_reported():
    calls = {"device_input": lambda: np.array([0, 1, 1]), "cpu": lambda: np.array([0, 0, 1])}
    assert worker.find_mismatch(Workload(print, {}), calls) == "device_input: 1 of 3 values differ"
    assert "got (2, 0)" in worker.find_mismatch(Workload(print, {}, expected_counts=(3, 0)), calls)
