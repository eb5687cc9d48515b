"""The stages that are ordinary commands: `halograph train`, and pytest."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.background import background
from benchmarks.process import cause

REPORT_SECONDS = 10  # For an interrupted pytest to print its failures.


def train(log: Path, timeout: float, *options: object) -> dict:
    """What `halograph train` reached, or why it `failed`."""
    start = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as work,
        background(log, "-m", "halograph", "train", *options, "--out", f"{work}/run") as process,
    ):
        try:
            code = process.wait(timeout)
        except subprocess.TimeoutExpired:
            return {"failed": f"did not end in {timeout} s (see --timeout)"}
        output = log.read_text(errors="replace")
        if code:
            return {"failed": f"exit code {code}. {cause(output)}"}
        summary = json.loads(Path(work, "run/summary.json").read_text())
    return {
        "accuracy": 100 * summary["test"],
        "seconds": time.monotonic() - start,
        "kernels": summary["kernels"],
        # A run whose kernels all failed still ends well, on torch's routes.
        "warnings": list(dict.fromkeys(re.findall("Halograph's GPU kernel.*", output))),
    }


def test(log: Path, tests: Path, device: str, timeout: float, seconds: float) -> str:
    """Run the `device` tests for at most `seconds`, and give the outcome. One has `timeout`."""
    # xdist replaces a process that a test has crashed, and Triton compiles on several cores.
    processes = max(1, len(os.sched_getaffinity(0)) // 4)
    options = ["-n", processes, "--max-worker-restart=100", f"--timeout={timeout}", "--color=no"]
    options += ["--timeout-method=thread"]  # A signal cannot interrupt a call that waits in CUDA.
    options += ["--device", device, "-m", "device", "-v", "--durations=10"]
    with background(log, "-m", "pytest", tests, *options) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # It reports only once its workers have ended.
            with suppress(subprocess.TimeoutExpired):
                process.wait(REPORT_SECONDS)
            return "unfinished"


def tally(log: Path) -> dict:
    """From pytest's line for each test, since a run that is cut short has no summary."""
    pattern = r"^\[gw\d+\] \[ *\d+%\] (\w+) (.*?) *$"
    found = re.findall(pattern, log.read_text(errors="replace"), re.MULTILINE)
    return {
        "counts": Counter(outcome.lower() for outcome, _ in found),
        "failures": [name for outcome, name in found if outcome in ("FAILED", "ERROR")],
    }
