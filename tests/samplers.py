"""Real `halograph sampler` processes."""

import select
import subprocess
import sys
from contextlib import contextmanager

START_SECONDS = 60


@contextmanager
def serving(store, *options, within=(), listen="127.0.0.1:0"):
    """The process, with its `address`. `within` is a command to run it under."""
    command = [*within, sys.executable, "-m", "halograph", "sampler", store, "--listen", listen]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            line = b"Note"
            while line.startswith(b"Note"):
                assert select.select([process.stdout], [], [], START_SECONDS)[0]
                line = process.stdout.readline()
            assert line.startswith(b"Serving"), line
            process.address = line.decode().split()[-1]
            yield process
        finally:
            process.kill()
