"""A busy process shares one of two workers' cores for a while, in mid-run."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import NamedTuple

import halograph as hg
from benchmarks.balance.table import listed, table
from benchmarks.balance.workload import Workload
from halograph.cluster import group
from halograph.partition.costs import NODE_COST
from halograph.runtime.context import current_runtime

DEADLINE = 10  # Epochs after the busy process starts.
# It also stops by itself if its worker is killed.
BUSY_LOOP = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"


class Epoch(NamedTuple):
    number: int
    phase: str
    shares: tuple[float, ...]  # Of the work, by its guessed cost.
    seconds: float
    static_seconds: float | None
    moved: bool  # After this epoch.
    rebalance_seconds: float


def run(store: Path, before: int, during: int, after: int) -> str:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2 or during < DEADLINE + 3:
        sys.exit(f"This needs two cores, and --during of at least {DEADLINE + 3}.")
    phases = {"before": before, "busy": during, "after": after}
    epochs = hg.launch(_measure, store, cores, phases, workers=2, device="cpu", threads=1)

    rows = []
    for (phase, shares), stretch in groupby(epochs, lambda e: (e.phase, e.shares)):
        alike = list(stretch)
        static = f"{median(e.static_seconds for e in alike):.3f}" if phase == "busy" else ""
        own = f"{median(e.seconds for e in alike):.3f}"
        rows.append([_span(alike), phase, listed(shares, ".1%"), own, static])
    busy = [e for e in epochs if e.phase == "busy"]
    total = sum(e.static_seconds for e in busy) / sum(e.seconds + e.rebalance_seconds for e in busy)
    first, shifted, last = (e.shares[1] for e in (busy[0], busy[-1], epochs[-1]))
    back = abs(last - first) < abs(shifted - first) / 3
    lines = [
        f"{store.stem}: the busy process runs on worker 1's core in epochs {_span(busy)}.\n",
        table(["Epochs", "Phase", "Shares of work", "Median epoch, s", "Never moving, s"], rows),
        f"\n- Nodes moved after epochs {[e.number for e in epochs if e.moved]}.",
        f"- Speed-up in its epochs {DEADLINE - 2} to {DEADLINE}: "
        f"{_speedup(busy[DEADLINE - 3 : DEADLINE]):.2f}. In the rest: "
        f"{_speedup(busy[DEADLINE:]):.2f}. Over all of them, moves included: {total:.2f}.",
        f"- Moved back at least two thirds of the way: {'yes' if back else 'no'} "
        f"(worker 1 had {first:.1%}, then {shifted:.1%}, then {last:.1%}).",
    ]
    return "\n".join(lines)


def _span(epochs: list[Epoch]) -> str:
    return f"{epochs[0].number} to {epochs[-1].number}"


def _speedup(epochs: list[Epoch]) -> float:
    return median(e.static_seconds for e in epochs) / median(e.seconds for e in epochs)


def _measure(store: Path, cores: list[int], phases: dict[str, int]) -> list[Epoch]:
    # Later threads and children inherit the core.
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {cores[hg.rank()]})
    live = Workload(store)
    static, shard = Workload(store, live.shard.placement), live.shard

    def unseen_static_epoch() -> float:
        seconds = static.epoch().seconds
        # The balancer would take every pass of this process for one of its own.
        shard._balancer._totals = current_runtime().timeline.totals()
        return seconds

    unseen_static_epoch()  # Builds its plans.
    epochs: list[Epoch] = []
    for phase, count in phases.items():
        with _busy_process() if phase == "busy" and hg.rank() == 1 else nullcontext():
            for _ in range(count):
                (work,) = group.all_gather([shard.num_edges + NODE_COST * shard.num_nodes])
                seconds = live.epoch().seconds
                start = time.perf_counter()
                moved = shard.rebalance()
                spent = group.all_gather([time.perf_counter() - start]).max()
                other = unseen_static_epoch() if phase == "busy" else None
                shares = tuple(work / work.sum())
                epochs.append(Epoch(len(epochs) + 1, phase, shares, seconds, other, moved, spent))
    return epochs


@contextmanager
def _busy_process() -> Iterator[None]:
    process = subprocess.Popen([sys.executable, "-S", "-c", BUSY_LOOP, str(os.getpid())])
    try:
        yield
    finally:
        process.kill()
        process.wait()
