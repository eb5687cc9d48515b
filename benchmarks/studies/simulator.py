"""The real policy and planner, fed with times from a cost model that they do not know."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse

from halograph.partition.costs import GUESS, Costs
from halograph.partition.fitting import calibrated
from halograph.partition.placement import Placer
from halograph.partition.plan import Pattern
from halograph.partition.policy import Policy
from halograph.partition.probes import make_probes
from halograph.partition.runs import runs
from halograph.partition.work import HALO_ROW, MESSAGE, SENT_ROW, STEP

STEPS = 400
QUIET = 100  # The last steps, in which a policy that has settled makes no move.
WORKERS = {8: 0.42, 16: 0.3, 32: 0.16, 64: 0.07, 128: 0.03, 256: 0.01, 512: 0.005, 1024: 0.005}
_BLOCK, _BLOCKS = 64, 8  # Nodes a block, and blocks a worker.


class Outcome(NamedTuple):
    workers: int
    troubles: tuple[str, ...]
    began: float  # The true time of a step, over that of the best placement known.
    ended: float
    moves: list[int]  # The steps after which it moved.


@dataclass(frozen=True)
class World:
    """The truth. A slow link makes some workers' rows dear, which the cost model cannot say."""

    graph: Pattern
    costs: Costs
    link: np.ndarray  # [workers]: how many times the usual cost a row has.

    def load(self, _: Pattern, owner: np.ndarray):
        load, rows = self.costs.load(self.graph, owner), [HALO_ROW, SENT_ROW, MESSAGE]
        extra = (self.link - 1) * (load.counts[:, rows] @ self.costs.unit[rows])
        return load._replace(times=load.times + extra * self.costs.slowness)

    def times(self, owner: np.ndarray) -> np.ndarray:
        return self.load(self.graph, owner).times

    def __getattr__(self, name: str):
        return getattr(self.costs, name)  # So that the planner can be given the truth.


def outcomes(inputs: dict, *_: object, runs: int) -> Iterator[dict]:
    """How near the best placement known the policy ends, by the number of workers and in all."""
    with ProcessPoolExecutor() as pool:
        found = list(pool.map(simulate, range(runs)))
    sizes = sorted({each.workers for each in found})
    groups = {size: [each for each in found if each.workers == size] for size in sizes}
    for name, group in (groups | {"All": found}).items():
        began, ended = np.array([(each.began, each.ended) for each in group]).T
        last_moves = np.array([max(each.moves, default=0) for each in group])
        yield {
            "Workers": name,
            "Runs": len(group),
            "Began, median": f"{np.median(began):.3f}",
            "Ended, median": f"{np.median(ended):.3f}",
            "Ended, worst": f"{ended.max():.3f}",
            "Within 1.02": int((ended <= 1.02).sum()),
            "Worse than it began": int((ended > began).sum()),
            f"Moved in the last {QUIET} steps": int((last_moves >= STEPS - QUIET).sum()),
            "Moves, median": f"{np.median([len(each.moves) for each in group]):g}",
        }


def simulate(seed: int, workers: int | None = None) -> Outcome:
    rng = np.random.default_rng(seed)
    workers = workers or int(rng.choice([*WORKERS], p=[*WORKERS.values()]))
    names = ("costly edges", "mixed cards", "slow link", "disturbance", "uncalibrated")
    troubles = tuple(name for name in names if rng.random() < 0.4)
    world, noise = _world(rng, workers, troubles), rng.uniform(0.005, 0.05)
    placer, costs = Placer(world.graph), Costs.guess(world.costs.block_ptr, workers)
    first = load = placer.place(costs)
    if "uncalibrated" not in troubles:
        costs = _calibrate(rng, world, costs, noise)
        load = placer.place(costs, placer.load(first.owner, costs))
    owner, policy = load.owner, Policy(placer, costs, load.owner)
    times, moves, drift = world.times(owner), [], 0.0
    seen = [world.times(first.owner).max(), times.max()]

    start = int(rng.integers(20, 100))
    disturbed = range(start, start + int(rng.integers(5, 80)) * ("disturbance" in troubles))
    slower = np.where(np.arange(workers) == rng.integers(workers), rng.uniform(1.3, 2.5), 1)
    for step in range(STEPS):
        drift = 0.95 * drift + rng.normal(0, 0.02)  # Of the whole machine.
        spikes = np.where(rng.random(workers) < 0.01, 1.5, 1)
        measured = times * spikes * np.exp(drift + rng.normal(0, noise, workers))
        measured *= slower if step in disturbed else 1
        measured *= 2 if step == 0 or step - 1 in moves else 1  # It builds its plans.
        if (found := policy.step(measured, STEPS - step)) is not None:
            policy.moved(owner := found, times.max() / 2)
            moves.append(step)
            seen.append((times := world.times(owner)).max())
    best = min(*seen, _best_known(world, placer, owner))
    return Outcome(workers, troubles, seen[1] / best, times.max() / best, moves)


def _best_known(world: World, placer: Placer, owner: np.ndarray) -> float:
    """The planner, given the truth: afresh, from plain runs, and from where the policy ended."""
    truth = replace(world, costs=replace(world.costs, doubt=0.05))
    plain = runs(world.load(world.graph, owner).of_nodes, 1 / world.costs.slowness)
    starts = (None, placer.load(plain, truth), placer.load(owner, truth))
    return min(placer.place(truth, start).times.max() for start in starts)


def _world(rng: np.random.Generator, workers: int, troubles: tuple[str, ...]) -> World:
    graph, block_ptr = _communities(rng, workers * _BLOCKS)
    edge = rng.uniform(5, 40) if "costly edges" in troubles else rng.uniform(0.3, 2)
    row = rng.uniform(3, 30)
    by_halo = [0, 80, edge, 1.3 * edge, row, row / 2, 0, 0]
    by_cover = [0, 80, edge, 0, 0, 0, 1.3 * edge, row]
    unit = np.array(by_halo if rng.random() < 0.5 else by_cover) * rng.lognormal(0, 0.2, len(GUESS))
    unit[STEP] = rng.uniform(0, 0.1) * 80 * _BLOCK * _BLOCKS
    slowness, link = np.ones(workers), np.ones(workers)
    if "mixed cards" in troubles:
        slowness[rng.random(workers) < rng.uniform(0.1, 0.5)] = rng.uniform(1.2, 2.5)
    if "slow link" in troubles:
        link[: max(1, workers // 8)] = rng.uniform(2, 5)
    block = rng.lognormal(0, rng.uniform(0.02, 0.15), len(block_ptr) - 1)
    return World(graph, Costs(unit, slowness, block, block_ptr, 0), link)


def _communities(rng: np.random.Generator, blocks: int) -> tuple[Pattern, np.ndarray]:
    """A community a block, of uneven density and with hubs. Some edges lead near, and some far."""
    nodes = blocks * _BLOCK
    weight = np.repeat(rng.lognormal(0, rng.uniform(0.1, 0.8), blocks), _BLOCK)
    weight *= np.minimum(1 + rng.pareto(rng.uniform(1.5, 3), nodes), 30)
    target = rng.choice(nodes, 5 * nodes, p=weight / weight.sum())
    block, leaves = target // _BLOCK, rng.random(len(target)) / rng.uniform(0.02, 0.3)
    block = np.where(leaves < 1, (block + rng.integers(-4, 5, len(block))) % blocks, block)
    block = np.where(leaves < 0.4, rng.integers(blocks, size=len(block)), block)
    source = block * _BLOCK + rng.integers(_BLOCK, size=len(block))
    ends = (np.r_[target, source], np.r_[source, target])
    matrix = scipy.sparse.csr_array((np.ones(len(ends[0]), bool), ends), (nodes, nodes))
    return Pattern(matrix.indptr.astype(np.int64), matrix.indices), np.arange(blocks + 1) * _BLOCK


def probe_counts(graph: Pattern, block_ptr: np.ndarray, workers: int) -> np.ndarray:
    """[probes, workers, KINDS]"""
    return np.stack([each.counts(workers) for each in make_probes(graph, block_ptr, workers)])


def _calibrate(rng: np.random.Generator, world: World, costs: Costs, noise: float) -> Costs:
    """Probes run in the cache, so their units are off."""
    truth = world.costs
    counts = probe_counts(world.graph, truth.block_ptr, len(truth.slowness))
    seconds = counts @ (truth.unit * rng.lognormal(0, 0.25, len(GUESS))) * truth.slowness
    return calibrated(costs, counts, seconds * rng.lognormal(0, noise, seconds.shape))
