"""`--help`, which must not wait for what the commands need."""

import subprocess
import sys

import pytest
import typer

from halograph.cli.main import app

COMMANDS = typer.main.get_command(app).commands


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "halograph", "train", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "typer" in loaded
    assert loaded & {"numba", "numpy", "pyarrow", "rich", "scipy", "torch"} == set()


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_every_flag(halograph, name):
    words = halograph(name, "--help").out.split()
    flags = {flag for each in COMMANDS[name].params for flag in each.opts if flag.startswith("--")}
    assert flags - set(words) == set()
