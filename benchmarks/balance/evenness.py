"""The busiest worker over the mean, for both METIS baselines and both of our placements."""

from pathlib import Path

import numpy as np

import halograph as hg
from benchmarks.balance.metis import baselines
from benchmarks.balance.table import table
from benchmarks.balance.workload import Workload
from halograph.cluster import cores
from halograph.partition.costs import GUESS
from halograph.partition.plan import Pattern
from halograph.partition.work import HALO_ROW, count_work
from halograph.store.format import Store
from halograph.tasks.profile import Timings

_JUDGED = 10  # The last epochs of the profiled run.


def run(store: Path, work: Path, workers: int, epochs: int, rounds: int, models: list[str]) -> str:
    placements = baselines(Store(store), workers, work) | {"Halograph, static": None}
    clock = "cpu" if workers > cores.usable_cores() else "busy"
    arguments = (store, placements, models, epochs, rounds, clock)
    rows = hg.launch(_measure, *arguments, workers=workers, device="cpu", threads=1)
    header = ["Model", "Placement", "Busiest over mean", "Busiest, s", "Halo rows", "Sent, MB"]
    return (
        f"{store.stem}, {workers} workers, by each one's median {clock} time: over the last "
        f"{_JUDGED} of {epochs} profiled epochs, and over {rounds} under the other placements."
        f"\n\n{table([*header, 'Moves, after epochs'], rows)}"
    )


def _measure(
    store: Path, placements: dict, models: list[str], epochs: int, rounds: int, clock: str
) -> list[list[str]]:
    rows = []

    def report(model: str, name: str, load: Workload, turns: list[Timings], moves: str) -> None:
        times = np.array([getattr(each, clock) for each in turns])
        # The machine's own speed changes from one epoch to the next, for all workers alike.
        own = np.median(times / times.mean(1, keepdims=True), axis=0)
        busiest, sent = own.max() / own.mean(), np.sum(turns[-1].sent) / 1e6
        figures = [f"{busiest:.3f}", f"{busiest * np.median(times.mean(1)):.3f}"]
        if hg.rank() == 0:
            rows.append([model, name, *figures, f"{_halo_rows(load):,}", f"{sent:.1f}", moves])
            print(*rows[-1], sep="; ", flush=True)

    for model in models:
        for name, owner in placements.items():
            load = Workload(store, owner, model)
            placements[name] = load.shard.placement
            load.step()  # The first step on a placement builds its plans.
            report(model, name, load, [load.epoch() for _ in range(rounds)], "")
        load.calibrate()  # The static one is the last.
        turns, moves = [], []
        for epoch in range(1, epochs + 1):
            turns.append(load.epoch())
            if epoch < epochs and load.shard.rebalance():
                moves.append(epoch)
        report(model, "Halograph, profiled", load, turns[-_JUDGED:], ", ".join(map(str, moves)))
    return rows


def _halo_rows(load: Workload) -> int:
    store, owner = load.shard._store, load.shard._adjacency.owner
    counts = count_work(Pattern(store.indptr, store.source), owner, hg.num_workers(), GUESS).counts
    return int(counts[:, HALO_ROW].sum())
