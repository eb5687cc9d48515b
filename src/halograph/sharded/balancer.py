"""Profiling the steps between calls of `rebalance`, and proposing placements from that."""

import time
from typing import Any

import numpy as np
import torch

from halograph.cluster import group, machine
from halograph.errors import HalographError
from halograph.kernels import timeline
from halograph.partition import borders
from halograph.partition.costs import Costs, Measured
from halograph.partition.placement import Placer, sizes
from halograph.partition.plan import Pattern
from halograph.partition.trend import Evidence, Trend
from halograph.store.format import Store

_USABLE = 0.8  # Of a worker's free memory: a move holds old and new rows for a moment.


class Balancer:
    """Collective in all that it does. Worker 0 holds the cost model and does the placing."""

    def __init__(self, store: Store) -> None:
        self._store, self._trend = store, Trend()
        self._costs = Costs.guess(store.block_ptr, group.num_workers())
        self._sharing = machine.sharing()
        self._totals = timeline.totals()

    def first_placement(self) -> np.ndarray:
        """[nodes]: by guessed costs, so it depends on the graph and the worker count alone."""
        if group.num_workers() == 1:
            return np.zeros(self._store.num_nodes, np.int16)
        if not _leads():
            return self._from_worker_0(None)
        # Compiled now, and not in the first move, whose time decides on later ones.
        borders.compile_for(self._store.source.dtype)
        return self._from_worker_0(self._placer().place(self._costs))

    def given_placement(self, placement: Any) -> np.ndarray:
        """[nodes] in store order, from worker 0's `placement` in the user's order."""
        if not _leads():
            return self._from_worker_0(None)
        given = np.asarray(placement.cpu() if isinstance(placement, torch.Tensor) else placement)
        nodes, workers = self._store.num_nodes, group.num_workers()
        if given.shape != (nodes,) or given.dtype.kind not in "iu":
            problem = f"has shape {list(given.shape)} and type {given.dtype}"
        elif nodes and not 0 <= given.min() <= given.max() < workers:
            problem = f"names workers {given.min()} to {given.max()}"
        else:
            return self._from_worker_0(given[self._store.n_id].astype(np.int16))
        raise HalographError(
            f"A placement gives each of the {nodes:,} nodes a worker from 0 to {workers - 1}, "
            f"but this one {problem}."
        )

    def end_step(self, steps_left: float) -> Evidence | None:
        """Take in the passes since the last call. Returns the case for a move, if there is one."""
        step = self._measure()
        if step is None:
            return None
        self._trend.add(step)
        return self._trend.evidence(steps_left)

    def propose(self, owner: np.ndarray, evidence: Evidence) -> np.ndarray | None:
        """A placement whose predicted gain repays the move, if there is one."""
        used, free = group.table(machine.memory(self._sharing.local_workers))
        better = None
        if _leads():
            placer = self._placer()
            messages = placer.messages(owner)
            costs = self._costs.fitted(evidence.measured, placer.degree, owner, messages)
            held = np.bincount(owner, sizes(placer.degree), group.num_workers())
            found = placer.place(costs, held + _USABLE * free * held.sum() / max(used.sum(), 1))
            before = costs.times(placer.degree, owner, messages).max()
            after = costs.times(placer.degree, found, placer.messages(found)).max()
            self._costs, better = costs, found if before - after > evidence.least_gain else None
        if group.anywhere(better is not None):
            return self._from_worker_0(better)
        self._trend.gave_up()
        return None

    def now(self) -> float:
        """The clock by which steps are measured."""
        return time.process_time() if self._sharing.crowded else time.perf_counter()

    def moved(self, started: float) -> None:
        self._trend.moved(float(group.table([self.now() - started]).max()))
        self._totals = timeline.totals()

    def _measure(self) -> Measured | None:
        spent = timeline.since(self._totals)
        self._totals = timeline.totals()
        # Workers that queue for cores would each measure the others, unless by CPU time. What
        # they then use while waiting is the transfer's own work.
        crowded = self._sharing.crowded

        def seconds(kind: str) -> float:
            return sum(spent[phase, kind][int(crowded)] for phase in ("forward", "backward"))

        kinds = ("pass", "sparse", "messages", "arrival", "wait")
        passes, sparse, messages, arrival, wait = group.table([seconds(kind) for kind in kinds])
        if not passes.any():
            return None
        dense = np.maximum(passes - sparse - messages - arrival - wait, 0)
        # What even the slowest worker waits for is the link, and not another worker.
        return Measured(dense, sparse, messages + (arrival if crowded else arrival.min()))

    def _placer(self) -> Placer:
        self._store.check_positions("source", self._store.source)
        return Placer(Pattern(self._store.indptr, self._store.source), group.num_workers())

    def _from_worker_0(self, owner: np.ndarray | None) -> np.ndarray:
        self._store.drop_pages()
        owner = np.empty(self._store.num_nodes, np.int16) if owner is None else owner
        return group.broadcast(torch.from_numpy(owner)).numpy()


def _leads() -> bool:
    return group.rank() == 0
