"""`pytest -m device`, within the time that the run has."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from benchmarks.process import background
from benchmarks.rows import BenchmarkError, Rules

REPORT_SECONDS = 10  # For an interrupted pytest to print its failures.
SHARE = 0.5  # Of the time that is left, if other rows follow.
NAMED_FAILURES = 10


def run(inputs: dict, rules: Rules, rounds: int, path: str) -> Iterator[dict]:
    log, seconds = rules.out / "tests.log", None
    if rules.deadline is not None:
        left = rules.deadline - time.monotonic()
        seconds = left - REPORT_SECONDS if rules.last_row == "tests" else SHARE * left
    # xdist replaces a process that a test has crashed, and Triton compiles on several cores.
    processes = max(1, len(os.sched_getaffinity(0)) // 4)
    options = ["-n", processes, "--max-worker-restart=100", f"--timeout={rules.timeout}"]
    options += ["--timeout-method=thread"]  # A signal cannot interrupt a call that waits in CUDA.
    options += ["--device", rules.device, "-m", "device", "-v", "--durations=10", "--color=no"]
    with background(log, [sys.executable, "-m", "pytest", path, *options]) as process:
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "unfinished"
            os.killpg(process.pid, signal.SIGINT)  # It reports only once its workers have ended.
            with suppress(subprocess.TimeoutExpired):
                process.wait(REPORT_SECONDS)
    # From pytest's line for each test, since a run that is cut short has no summary.
    found = re.findall(r"(?m)^\[gw\d+\] \[ *\d+%\] (\w+) (.*?) *$", log.read_text(errors="replace"))
    failures = [name for result, name in found if result in ("FAILED", "ERROR")]
    counts = Counter(result.lower() for result, _ in found)
    yield {"Outcome": outcome, **counts, "First failures": ", ".join(failures[:NAMED_FAILURES])}
    if outcome != "passed":
        raise BenchmarkError("Not all tests passed. See tests.log.")
