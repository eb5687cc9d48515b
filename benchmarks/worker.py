"""A contender's own process: it answers the harness's requests, and is blocked in between.

Requests and replies are lines of JSON. Each worker has a private Unix socket to the harness,
because the workers that `hg.launch` starts inherit no pipe from it.
"""

import json
import re
import socket
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

PACKAGES = ("halograph", "dgl", "torch", "torch_geometric", "numba", "numpy", "scipy")


class Worker:
    """Each public method is a request."""

    def __init__(self, job: str) -> None:
        module, name = job.split(".")
        self._job_type = getattr(import_module(f"benchmarks.contenders.{module}"), name)

    def greet(self) -> None:
        """Once this is answered, the imports are over."""

    def prepare(self, **arguments) -> dict:
        self._job, seconds = self._timed(lambda: self._job_type(**arguments))
        return {"seconds": seconds, "peak_bytes": _peak_bytes()}

    def load(self, **case) -> None:
        self._job.load(**case)

    def step(self) -> dict:
        loss, seconds = self._timed(self._job.step)
        return {"seconds": seconds, "loss": loss}

    def finish(self) -> dict:
        peak = _peak_bytes()  # Before the checksum adds to it.
        versions = {name: sys.modules[name].__version__ for name in PACKAGES if name in sys.modules}
        return {
            "peak_bytes": peak,
            "checksum": self._job.checksum(),
            "threads": torch.get_num_threads(),
            "versions": {"python": sys.version.split()[0], **versions},
        }

    def _timed(self, function: Callable) -> tuple:
        self._job_type.barrier()
        start = time.perf_counter()
        return function(), time.perf_counter() - start


def serve(address: str, job: str) -> None:
    worker = Worker(job)
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        for line in link.makefile():
            request, arguments = json.loads(line)
            reply = getattr(worker, request)(**arguments)
            _fall_idle()
            link.sendall(json.dumps(reply).encode() + b"\n")


def _fall_idle() -> None:
    """OpenMP threads can spin for 200 ms after their work, which would slow the next contender."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return


def _peak_bytes() -> int:
    # Unlike getrusage, this does not inherit the parent's peak.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main(address: str, job: str, launch: dict | None, device: str) -> None:
    if launch is None:
        serve(address, job)
    else:
        import halograph as hg

        hg.launch(serve, address, job, device=device, **launch)
