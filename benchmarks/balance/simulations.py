"""How near the best placement known the policy ends, over many seeded simulations."""

from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.balance.simulator import QUIET, STEPS, Outcome, simulate
from benchmarks.balance.table import table


def run(runs: int, workers: int) -> str:
    """`workers` are the processes that share the runs out."""
    with ProcessPoolExecutor(workers) as pool:
        outcomes = list(pool.map(simulate, range(runs)))
    header = ["Workers", "Runs", "Began, median", "Ended, median", "Ended, worst", "Within 1.02"]
    header += ["Worse than it began", f"Moved in the last {QUIET} steps", "Moves, median"]
    sizes = sorted({each.workers for each in outcomes})
    rows = [_row(str(n), [each for each in outcomes if each.workers == n]) for n in sizes]
    return table(header, [*rows, _row("All", outcomes)])


def _row(name: str, outcomes: list[Outcome]) -> list[str]:
    began, ended = np.array([(each.began, each.ended) for each in outcomes]).T
    late = sum(max(each.moves, default=0) >= STEPS - QUIET for each in outcomes)
    ratios = (np.median(began), np.median(ended), ended.max())
    counts = ((ended <= 1.02).sum(), (ended > began).sum(), late)
    moves = np.median([len(each.moves) for each in outcomes])
    return [
        name,
        str(len(outcomes)),
        *(f"{r:.3f}" for r in ratios),
        *map(str, counts),
        f"{moves:g}",
    ]
