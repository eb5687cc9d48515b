"""The busiest worker over the mean, for both METIS baselines and both of our placements."""

from pathlib import Path

import numpy as np

import halograph as hg
from benchmarks.balance.metis import baselines
from benchmarks.balance.table import table
from benchmarks.balance.workload import Workload
from halograph.cluster import cores
from halograph.store.format import Store
from halograph.tasks.profile import Timings

STATIC, PROFILED = "Halograph, static", "Halograph, profiled"


def run(store: Path, work: Path, workers: int, epochs: int, rounds: int) -> str:
    placements = baselines(Store(store), workers, work)
    moves, timings = hg.launch(
        _measure, store, placements, epochs, rounds, workers=workers, device="cpu", threads=1
    )
    crowded = workers > cores.usable_cores()
    epoch = {name: np.median([t.seconds for t in turns]) for name, turns in timings.items()}
    header = ["Placement", "Busiest over mean", f"Busiest, {'CPU' if crowded else 'busy'} s"]
    if not crowded:  # Workers that queue for cores take the sum of their times, however even.
        header += ["Epoch, s", "Over the profiled epoch"]
    rows = []
    for name, turns in timings.items():
        load = np.median([t.cpu if crowded else t.busy for t in turns], axis=0)
        figures = (load.max() / load.mean(), load.max(), epoch[name], epoch[name] / epoch[PROFILED])
        rows.append([name, *(f"{figure:.3f}" for figure in figures)][: len(header)])
    return (
        f"{store.stem}, {workers} workers: medians of {rounds} interleaved epochs. Moves in "
        f"{epochs} profiled epochs: {len(moves)}, after epochs {moves}.\n\n{table(header, rows)}"
    )


def _measure(
    store: Path, placements: dict[str, np.ndarray], epochs: int, rounds: int
) -> tuple[list[int], dict[str, list[Timings]]]:
    profiled = Workload(store)
    start, moves = profiled.shard.placement, []
    for epoch in range(1, epochs + 1):
        profiled.step()
        if profiled.shard.rebalance():
            moves.append(epoch)

    loads = {name: Workload(store, owner) for name, owner in (placements | {STATIC: start}).items()}
    loads[PROFILED] = profiled
    for load in loads.values():
        load.step()  # The first step on a placement builds its plans.
    timings: dict[str, list[Timings]] = {name: [] for name in loads}
    for _ in range(rounds):
        for name, load in loads.items():
            timings[name].append(load.epoch())
    return moves, timings
