"""Runs the command line in this process, in an empty directory."""

import shlex
from typing import NamedTuple

import pytest

from gpudbscan.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        try:
            actual = main(shlex.split(command))
        except SystemExit as stop:
            actual = stop.code
        outcome = Outcome(actual, *capsys.readouterr())
        assert status in (None, outcome.status), outcome.err
        return outcome

    return run


@pytest.fixture
def write(tmp_path):
    def write(content, name="in.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)

    return write
