"""The busiest worker over the mean, for both METIS baselines and both of our placements."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import halograph as hg
from benchmarks.rows import BenchmarkError, Rules
from benchmarks.studies.metis import PLACEMENTS, baseline
from benchmarks.studies.workload import Workload
from halograph.cluster import cores
from halograph.partition.costs import GUESS
from halograph.partition.plan import Pattern
from halograph.partition.work import HALO_ROW, count_work
from halograph.store.format import Store

_JUDGED = 10  # The last epochs of the profiled run.


def busiest_over_mean(
    inputs: dict, _: Rules, rounds: int, model: str, workers: int, epochs: int, placements: str
) -> Iterator[dict]:
    """The profiled placement trains for `epochs`, and each other one is timed over `rounds`."""
    store, names = inputs["store"], placements.split(",")
    if unknown := set(names) - set(PLACEMENTS):
        raise BenchmarkError(f"The placements are {', '.join(PLACEMENTS)}, not {unknown.pop()}.")
    owners = dict.fromkeys(names)
    for equal in {"nodes", "edges"} & set(names):
        owners[equal] = baseline(Store(store), workers, Path(inputs["work"]), equal)
    clock = "cpu" if workers > cores.usable_cores() else "busy"
    arguments = (store, owners, model, epochs, rounds, clock)
    yield from hg.launch(_measure, *arguments, workers=workers, device="cpu", threads=1)


def _measure(store: str, owners: dict, model: str, epochs: int, rounds: int, clock: str) -> list:
    lines = []
    for name, owner in owners.items():
        load, turns, moves = Workload(store, owner, model), [], []
        load.step()  # The first step on a placement builds its plans.
        if name == "profiled":
            load.calibrate()
            for epoch in range(1, epochs + 1):
                turns.append(load.epoch())
                if epoch < epochs and load.shard.rebalance():
                    moves.append(epoch)
        turns = turns[-_JUDGED:] or [load.epoch() for _ in range(rounds)]
        times = np.array([getattr(each, clock) for each in turns])
        # The machine's own speed changes from one epoch to the next, for all workers alike.
        own = np.median(times / times.mean(1, keepdims=True), axis=0)
        busiest = own.max() / own.mean()
        line = {
            "Placement": PLACEMENTS[name],
            "Busiest over mean": f"{busiest:.3f}",
            f"Busiest, {clock} s": f"{busiest * np.median(times.mean(1)):.3f}",
            "Halo rows of one exchange": f"{_halo_rows(load):,}" if hg.rank() == 0 else "",
            "Sent in an epoch, MB": f"{np.sum(turns[-1].sent) / 1e6:.1f}",
            "Moves, after epochs": ", ".join(map(str, moves)),
        }
        lines.append(line)
    return lines


def _halo_rows(load: Workload) -> int:
    shard = load.shard._local if isinstance(load.shard, hg.Shard) else load.shard
    store, owner = shard.store, shard.adjacency.owner
    counts = count_work(Pattern(store.indptr, store.source), owner, hg.num_workers(), GUESS).counts
    return int(counts[:, HALO_ROW].sum())
