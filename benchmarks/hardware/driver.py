"""Run the hardware steps as child processes under one deadline, and write each outcome as it arrives.

The tests, the sanitizer and the workloads' preparation run concurrently. Timing starts once all of those are over.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from benchmarks.hardware.worker import READY
from benchmarks.hardware.workloads import FEATURES, NAMES
from benchmarks.process import ROOT

STEPS = "tests", "sanitizer", "workloads"
SANITIZER_TOOLS = "memcheck", "racecheck", "synccheck"
SANITIZER_ROW_COUNT = 3000  # enough for a tree of three levels
CONCURRENT_FRACTION = 0.6  # of the timeout: the tests and the sanitizer must leave the rest for timing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("output_directory", type=Path, metavar="OUTPUT_DIRECTORY")
    add("--steps", nargs="+", choices=STEPS, default=STEPS)
    add("--workloads", nargs="+", choices=NAMES, default=NAMES, metavar="NAME", help=f"any of {', '.join(NAMES)}")
    add("--tests", nargs="+", default=["tests"], metavar="PATH", help="pytest's selection; default: all gpu tests")
    add("--data", type=Path, metavar="DIRECTORY", help="holds the real data as .npz files")
    add("--max-rows", type=int, metavar="N", help="truncate each workload's input")
    add("--no-peers", action="store_true")
    add("--timeout", type=float, default=520, metavar="S", help="for the whole run; default: %(default)s")
    add("--emulated", action="store_true", help="use the tests' GPU emulator, without compute-sanitizer")


class ChildProcess:
    """A child process, which is killed with its descendants at `deadline`, a value of `time.monotonic`."""

    def __init__(self, command: list[str], deadline: float, stdout: Any, stderr: IO[str]) -> None:
        self.started, self.timed_out = time.monotonic(), False
        self.process = subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=stdout, stderr=stderr, text=True)
        self.timer = threading.Timer(deadline - self.started, self.kill)
        self.timer.daemon = True
        self.timer.start()

    def kill(self) -> None:
        self.timed_out = True
        with suppress(psutil.NoSuchProcess):
            for process in *psutil.Process(self.process.pid).children(recursive=True), self.process:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def wait_for_status(self) -> str:
        self.process.communicate()
        self.timer.cancel()
        return "passed" if self.process.returncode == 0 else "timed out" if self.timed_out else "failed"


class HardwareRun:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.started = args, time.monotonic()
        self.statuses: list[str] = []
        self.lock = threading.Lock()

    def open_output(self, name: str) -> IO[str]:
        return (self.args.output_directory / name).open("a", encoding="utf-8")

    def write_record(self, step: str, name: str, **fields: Any) -> None:
        elapsed = round(time.monotonic() - self.started, 1)
        line = json.dumps({"step": step, "name": name, "elapsed_seconds": elapsed} | fields)
        with self.lock, self.open_output("results.jsonl") as results:
            print(line, file=results)
            if "kernels" not in fields:
                print(line, flush=True)
            if "status" in fields:
                self.statuses.append(fields["status"])

    def make_worker_command(self, names: list[str], max_rows: int | None, check_only: bool) -> list[str]:
        args = self.args
        options = {"names": names, "data_directory": args.data and str(args.data.absolute()), "max_rows": max_rows}
        options |= {"check_only": check_only, "peers": not args.no_peers, "emulated": args.emulated}
        return [sys.executable, "-m", "benchmarks.hardware.worker", json.dumps(options)]

    def run_logged(self, step: str, name: str, command: list[str]) -> None:
        with self.open_output(f"{name}.log") as log:
            try:
                status = ChildProcess(
                    command, self.started + CONCURRENT_FRACTION * self.args.timeout, log, log
                ).wait_for_status()
            except FileNotFoundError:
                print(f"{command[0]} is not on PATH", file=log)
                status = "failed"
        self.write_record(step, name, status=status)

    def run_tests(self) -> None:
        selection = ["-k", "emulated"] if self.args.emulated else ["-m", "gpu and not large"]
        # These modules have no gpu tests, and import packages that a GPU machine need not have.
        selection += ["--ignore=tests/cli", "--ignore-glob=*dask*", "--ignore-glob=*command_line*"]
        options = ["-q", "-rfE", "--tb=short", "-n", str(os.cpu_count()), "--dist=worksteal", "-p", "no:cacheprovider"]
        self.run_logged("tests", "tests", [sys.executable, "-m", "pytest", *options, *selection, *self.args.tests])

    def run_sanitizer(self, tool: str) -> None:
        names = [name for name in self.args.workloads if name in FEATURES] or list(FEATURES)
        row_count = min(SANITIZER_ROW_COUNT, self.args.max_rows or SANITIZER_ROW_COUNT)
        sanitizer = [] if self.args.emulated else ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        self.run_logged("sanitizer", tool, sanitizer + self.make_worker_command(names, row_count, check_only=True))

    def copy_records(self, name: str, child: ChildProcess) -> None:
        """Copy a worker's records to the results, until it waits to be timed or exits."""
        assert child.process.stdout
        while (line := child.process.stdout.readline().strip()) not in ("", READY):
            self.write_record("workloads", **{"name": name} | json.loads(line))

    def start_workload(self, name: str, log: IO[str]) -> ChildProcess:
        command = self.make_worker_command([name], self.args.max_rows, check_only=False)
        child = ChildProcess(command, self.started + self.args.timeout, subprocess.PIPE, log)
        self.copy_records(name, child)
        return child

    def time_workload(self, name: str, child: ChildProcess) -> None:
        assert child.process.stdin
        with suppress(BrokenPipeError):  # it has failed, or had no data
            print(file=child.process.stdin, flush=True)
        self.copy_records(name, child)
        self.write_record("workloads", name, status=child.wait_for_status())

    def run_steps(self) -> None:
        steps = self.args.steps
        names = self.args.workloads if "workloads" in steps else []
        with self.open_output("workloads.log") as log:
            with ThreadPoolExecutor(len(NAMES) + len(SANITIZER_TOOLS) + 1) as threads:
                futures = [threads.submit(self.run_tests)] if "tests" in steps else []
                if "sanitizer" in steps:
                    futures += [threads.submit(self.run_sanitizer, tool) for tool in SANITIZER_TOOLS]
                children = list(threads.map(lambda name: self.start_workload(name, log), names))
                for future in futures:
                    future.result()
            for name, child in zip(names, children, strict=True):
                self.time_workload(name, child)


def run_hardware(args: argparse.Namespace) -> int:
    """Run the selected steps, and return the exit status: 1 if any failed or timed out."""
    args.output_directory.mkdir(parents=True, exist_ok=True)
    if (args.output_directory / "results.jsonl").exists():
        sys.exit(f"{args.output_directory} holds the results of an earlier run; pass another output directory")
    run = HardwareRun(args)
    run.run_steps()
    print(f"{run.statuses.count('passed')} of {len(run.statuses)} steps passed; see {args.output_directory}")
    return int(set(run.statuses) != {"passed"})
