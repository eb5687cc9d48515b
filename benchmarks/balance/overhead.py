"""What profiling costs on a balanced graph, and how often noise makes nodes move.

The parts are timed one by one: the difference between two whole runs would drown in noise.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from timeit import timeit

import numpy as np
from torch import Tensor

import halograph as hg
from benchmarks.balance.table import table
from benchmarks.balance.workload import Workload
from halograph.cluster import group
from halograph.runtime import timeline
from halograph.runtime.context import current_runtime
from halograph.tasks.profile import timed

REPEATS = 2_000


def run(store: Path, epochs: int) -> str:
    epoch, parts, moves = hg.launch(_measure, store, epochs, workers=2, device="cpu", threads=1)
    parts["All"] = sum(parts.values())
    rows = [[name, f"{1e3 * part:.3f}", f"{part / epoch:.3%}"] for name, part in parts.items()]
    moved = "".join(f" After epoch {number}, in {seconds:.2f} s." for number, seconds in moves)
    return (
        f"{store.stem}, 2 workers: the median epoch takes {epoch:.3f} s. Moves in {epochs} epochs: "
        f"{len(moves)}.{moved}\n\n{table(['Part', 'Mean per epoch, ms', 'Of an epoch'], rows)}"
    )


def _measure(store: Path, epochs: int) -> tuple[float, dict[str, float], list[tuple[int, float]]]:
    load = Workload(store)
    steps, around, deciding, moves = [], [], [], []

    def step() -> Tensor:
        start = perf_counter()
        loss = load.step()
        steps.append(perf_counter() - start)
        return loss

    for epoch in range(1, epochs + 1):
        start = perf_counter()
        timed(step)
        middle = perf_counter()
        moved = load.shard.rebalance()
        spent = perf_counter() - middle
        around.append(middle - start - steps[-1])
        deciding.append(0.0 if moved else spent)  # A search that finds nothing does count.
        if moved:
            moves.append((epoch, spent))

    load.step()  # The last epoch may have ended in a move.
    with current_runtime().timeline.recording() as spans:
        load.step()
    transfers = sum(span.kind == "transfer" for span in spans)
    per_span, per_watch = group.all_gather([_span_seconds(), _watch_seconds()]).max(1)
    parts = {
        "`rebalance()`, without moves": group.all_gather(deciding).max(1).mean(),
        # The worker that ends its step first also waits there for the other.
        "`timed`, around the step": group.all_gather(around).min(1).mean(),
        f"{len(spans)} spans of {1e6 * per_span:.1f} µs": len(spans) * per_span,
        f"{transfers} transfers watched, {1e6 * per_watch:.1f} µs each": transfers * per_watch,
    }
    return float(np.median(group.all_gather(steps).max(1))), parts, moves


def _span_seconds() -> float:
    def empty_span() -> None:
        with current_runtime().timeline.span("sparse", hg.device()):
            pass

    return timeit(empty_span, number=REPEATS) / REPEATS


def _watch_seconds() -> float:
    """A round trip to a thread, like the one that notes when a transfer ends."""
    with ThreadPoolExecutor(1) as pool:
        seconds = timeit(lambda: pool.submit(timeline.mark, hg.device()).result(), number=REPEATS)
    return seconds / REPEATS
