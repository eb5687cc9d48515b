"""Profiling the steps between calls of `rebalance`, and proposing placements from that."""

import math
import time

import numpy as np
import torch
from numpy.typing import ArrayLike

from halograph.base.errors import HalographError
from halograph.cluster import group, machine
from halograph.partition.costs import Costs
from halograph.partition.fitting import calibrated
from halograph.partition.placement import Placer
from halograph.partition.plan import Pattern
from halograph.partition.policy import Policy
from halograph.runtime.context import current_runtime
from halograph.store.format import Store

_USABLE = 0.8  # Of a worker's free memory: a move holds old and new rows for a moment.


class Balancer:
    """Collective in all that it does. Worker 0 holds the policy, and does the placing."""

    def __init__(self, store: Store) -> None:
        self._store, self._placer = store, Placer(Pattern(store.indptr, store.source))
        self._costs = Costs.guess(store.block_ptr, group.num_workers())
        self._policy: Policy | None = None  # From the first step on.
        self._sharing = machine.sharing()
        self._totals = current_runtime().timeline.totals()

    def first_placement(self, given: ArrayLike | torch.Tensor | None) -> np.ndarray:
        """[nodes] in store order: the one `given` to worker 0. Otherwise it is by guessed costs,
        and so depends on the graph and the worker count alone."""
        if group.all_gather([given is not None])[0, 0]:
            return self.given_placement(given)
        if group.num_workers() == 1:
            return np.zeros(self._store.num_nodes, np.int16)
        if group.rank() > 0:
            return self._from_worker_0(None)
        self._store.check_positions("source", self._store.source)
        return self._from_worker_0(self._placer.place(self._costs).owner)

    def given_placement(self, placement: ArrayLike | torch.Tensor | None) -> np.ndarray:
        """[nodes] in store order, from worker 0's `placement` in the user's order."""
        if group.rank() > 0:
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

    def calibrated_placement(
        self, owner: np.ndarray, counts: np.ndarray, seconds: np.ndarray
    ) -> np.ndarray:
        """[nodes], from what `calibration.measure` gives."""
        growth, found = self._growth(), None
        self._policy, self._totals = None, current_runtime().timeline.totals()
        if group.rank() == 0:
            self._store.check_positions("source", self._store.source)
            self._costs = calibrated(self._costs, counts, seconds)
            found = self._placer.place(self._costs, self._placer.load(owner, self._costs), growth)
        return self._from_worker_0(found and found.owner)

    def end_step(self, owner: np.ndarray, steps_left: float = math.inf) -> np.ndarray | None:
        """Take in the passes since the last call. Returns a placement, if a move would pay."""
        seconds, found = self.measure(), None
        if not seconds.any():
            return None
        growth = self._growth()
        if group.rank() == 0:
            if self._policy is None:
                self._store.check_positions("source", self._store.source)
                self._policy = Policy(self._placer, self._costs, owner)
            found = self._policy.step(seconds, steps_left, growth)
        return self._from_worker_0(found) if group.all_reduce_any(found is not None) else None

    def moved(self, owner: np.ndarray, started: float) -> None:
        seconds = float(group.all_gather([self.now() - started]).max())
        if self._policy is not None:
            self._policy.moved(owner, seconds)
        self._totals = current_runtime().timeline.totals()

    def now(self) -> float:
        """The clock by which steps are measured."""
        return time.process_time() if self._sharing.oversubscribed else time.perf_counter()

    def measure(self) -> np.ndarray:
        """[workers]: seconds in passes and losses since the last call, without waiting."""
        spent = current_runtime().timeline.since(self._totals)
        self._totals = current_runtime().timeline.totals()
        # Workers that queue for cores would each measure the others, unless by CPU time. What
        # they then use while waiting is the transfer's own work.
        oversubscribed = self._sharing.oversubscribed

        def seconds(kind: str) -> float:
            return sum(spent[phase, kind][int(oversubscribed)] for phase in ("forward", "backward"))

        work = seconds("pass") + spent["between", "loss"][int(oversubscribed)]
        passes, arrival, wait = group.all_gather([work, seconds("arrival"), seconds("wait")])
        # What even the slowest worker waits for is the link, and not another worker.
        return passes if oversubscribed else np.maximum(passes - arrival - wait, 0) + arrival.min()

    def _growth(self) -> np.ndarray:
        """[workers]: the memory that each may add, as a share of what all use."""
        used, free = group.all_gather(machine.memory(self._sharing.local_workers))
        return _USABLE * free / max(used.sum(), 1)

    def _from_worker_0(self, owner: np.ndarray | None) -> np.ndarray:
        self._store.drop_pages()
        owner = np.empty(self._store.num_nodes, np.int16) if owner is None else owner
        return group.broadcast(torch.from_numpy(owner)).numpy()
