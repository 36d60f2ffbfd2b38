"""Failed writes and termination signals, in real processes: each is reported, and leaves no partial file."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpudbscan
from tests.cli.formats.points import OPTIONS, X
from tests.cli.formats.test_las import make_cloud

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_FSIZE, /dev/full and POSIX signals")

REPOSITORY_ROOT = Path(gpudbscan.__file__).parent.parent
FILE_SIZE_LIMIT = 1024


def start_command(arguments, setup="", **options):
    """Run `setup`, then the command line, in a process with unbuffered streams and TMPDIR as its working directory."""
    script = f"import sys\nfrom gpudbscan.cli import main\n{setup}\nsys.exit(main(sys.argv[1:]))"
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "PYTHONUNBUFFERED": "1", "TMPDIR": os.getcwd()}
    command = [sys.executable, "-c", script, *arguments.split()]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture
def run_with_file_size_limit(run, monkeypatch):
    """Apply `ulimit -f` from the end of the fit, so that it does not affect the kernel cache."""
    import resource

    original_limits, fit = resource.getrlimit(resource.RLIMIT_FSIZE), gpudbscan.fit

    def fit_then_limit(*args, **options):
        result = fit(*args, **options)
        resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_SIZE_LIMIT, original_limits[1]))
        return result

    def run_with_limit(command):
        try:
            return run(command, status=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    monkeypatch.setattr(gpudbscan, "fit", fit_then_limit)
    return run_with_limit


@pytest.mark.parametrize("suffix", ["npy", "csv", "csv.gz", "parquet", "las", "laz", "png", "jpg"])
def test_a_failed_write_names_its_cause_and_keeps_the_old_output(run_with_file_size_limit, write, suffix):
    make_cloud().write("in.las")
    output = f"out.{suffix}"
    write("old", output)
    error = run_with_file_size_limit(
        f"fit in.las {OPTIONS} {'--plot' if suffix in ('png', 'jpg') else '-o'} {output}"
    ).err
    assert error.endswith(f"error: cannot write {output}: File too large\n")
    assert sorted(os.listdir()) == ["in.las", output] and Path(output).read_text() == "old"


@pytest.mark.parametrize("flags", ["-o -", "--json"])
def test_a_short_write_to_standard_output_is_an_error(run, flags):
    np.save("in.npy", X)
    setup = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2**30,) * 2)"
    with open("stdout", "wb") as stdout:
        stdout.seek(2**30 - 100)  # a sparse file, so that the limit affects no other
        with start_command(f"fit in.npy {OPTIONS} --columns 1,2 {flags}", setup, stdout=stdout) as process:
            error = process.stderr.read()
    assert (process.returncode, error) == (1, "gpudbscan: error: cannot write standard output: File too large\n")


def test_a_full_disk_under_standard_output_is_an_error(run):
    with open("/dev/full", "wb") as stdout, start_command("--help", stdout=stdout) as process:
        error = process.stderr.read()
    assert process.returncode == 1 and error.endswith("cannot write standard output: No space left on device\n")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_while_copying_standard_input_leaves_no_file(run, name):
    setup = f"import signal; signal.signal(signal.{name}, signal.SIG_DFL)"  # nohup would have it ignored
    with start_command("fit - --eps 1", setup, stdin=subprocess.PIPE) as process:
        process.stdin.write("1,2\n" * 2**20)  # more than a pipe holds, so the copy has started when this returns
        process.stdin.flush()
        assert os.listdir()
        process.send_signal(getattr(signal, name))
        assert process.wait(timeout=60) == -getattr(signal, name)
    assert not os.listdir()


@pytest.mark.parametrize(("disposition", "status"), [("SIG_DFL", -1), ("SIG_IGN", 0)])
def test_sighup_while_writing_leaves_no_temporary_file_unless_ignored(run, write, disposition, status):
    np.save("in.npy", X)
    write("old", "out.npy")
    setup = (
        f"import os, signal; signal.signal(signal.SIGHUP, signal.{disposition})\n"
        "os.fsync = lambda descriptor: signal.raise_signal(signal.SIGHUP)"
    )
    with start_command(f"fit in.npy {OPTIONS} -o out.npy", setup, stdout=subprocess.DEVNULL) as process:
        process.communicate()
    assert process.returncode == status and sorted(os.listdir()) == ["in.npy", "out.npy"]
    assert (Path("out.npy").read_bytes() == b"old") == (status != 0)


@pytest.mark.parametrize("output", ["out.npy", "out.parquet"])
def test_an_input_that_is_rewritten_during_the_fit_gives_no_output(run, monkeypatch, output):
    np.save("in.npy", X)
    os.utime("in.npy", (0, 0))
    fit = gpudbscan.fit

    def fit_then_rewrite(*args, **options):
        result = fit(*args, **options)
        np.save("in.npy", X[::-1])
        return result

    monkeypatch.setattr(gpudbscan, "fit", fit_then_rewrite)
    assert "changed while" in run(f"fit in.npy {OPTIONS} -o {output}", status=1).err
    assert os.listdir() == ["in.npy"]
