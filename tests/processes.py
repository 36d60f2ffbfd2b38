"""Run a script in a new Python process, with warnings as errors."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 300


def start_script(script, cwd=ROOT, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(script)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for_output(process):
    """Return the standard output. The process must exit with status 0 and an empty standard error."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, stderr) == (0, "")
    return stdout.strip()


def run_script(script, **settings):
    return wait_for_output(start_script(script, **settings))
