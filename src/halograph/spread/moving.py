"""Moving nodes beneath a running script.

A layer tells the graph that it is being trained on, and the next optimizer's step then ends a step
for the balancer. That is the only point at which a tensor changes its rows, so no rule sees it.

A move gives the old layouts a `successor`. The tensors of the script's `Data` follow at once, and
others at a step after they have been used. One that shares its memory or needs a gradient stays,
since its aliases, hooks and autograd graphs could not follow. It is realigned at each use instead.
"""

import math
import sys
import time
import weakref
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.runtime import buffers
from halograph.sharded.shard import LocalShard
from halograph.sharded.shard_adjacency import ShardAdjacency
from halograph.spread.edges import SpreadEdges
from halograph.spread.gathers import Gathers
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.placed import PlacedEdges, PlacedUnion
from halograph.spread.stored import Stored
from halograph.spread.tensor import Spread
from halograph.store.format import Store

ASKING_SECONDS = 0.1  # The balancer takes about a millisecond, so quicker steps are taken together.
_TIMED_STEP = 3  # Those before it compile kernels and build plans.
_Edges = SpreadEdges | PlacedEdges


class MovingGraph:
    """The placement of one distributed graph, and the tensors on it. Collective to make."""

    union: PlacedUnion

    def __init__(self, store: Store, gathers: Gathers) -> None:
        self.shard, self.gathers = LocalShard(store, loads_nodes=False), gathers
        # Workers may collect dead tensors at different times, so they know one by its number.
        self._numbers, self._count, self._agreed = WeakIdKeyDictionary(), 0, 0
        self._steps, self._steps_per_ask, self._step_ended = 0, 1, 0.0
        self._moved_at: int | None = None
        self._is_trained = False  # Since the last step.
        self._first_inputs: dict[int, weakref.ref[Spread]] = {}  # By node set.
        self._have_input: set[Layout] = set()  # In this step.
        self._lay_out()

    @property
    def adjacency(self) -> ShardAdjacency:
        return self.shard.adjacency

    @property
    def nodes(self) -> list[Layout]:
        return self.union.nodes

    @property
    def edges(self) -> list[Layout]:
        return self.union.edges

    def note(self, tensor: Tensor) -> None:
        """This one should follow the nodes."""
        if tensor not in self._numbers:
            self._numbers[tensor], self._count = self._count, self._count + 1

    def note_training(self, x: Spread) -> None:
        """A layer has been given `x`. The constant that two steps start from is the features."""
        if not self._is_trained:
            self._is_trained, self._have_input = True, set()
            current_worker().after_next_step(self._end_step)
        if x.rows not in self._have_input and x.rows in self.nodes and x.dtype.is_floating_point:
            number = self.nodes.index(x.rows)
            earlier = self._first_inputs.get(number)
            if earlier is not None and earlier() is x and not x.local.requires_grad:
                self.union.set_features(number, x.local)
            self._first_inputs[number] = weakref.ref(x)
            self._have_input.add(x.rows)

    @torch.inference_mode(False)
    def move_to(self, owner: np.ndarray, started: float) -> bool:
        """Collective: `owner` [nodes] is in store order. Says whether any nodes moved."""
        edge_indices = [x for x in self._numbers if isinstance(x, _Edges) and x.rows in self.edges]
        if group.all_reduce_any(any(map(_has_aliases, edge_indices))):
            return False  # Layers would go on using the old placement.
        old = self.union
        features = [x for x in self._numbers if vars(x).get("local", ()) is x.rows.features]
        if not self.shard.move_to(owner, started):
            return False
        self._lay_out()
        old.retire(self.union)
        self._moved_at = self._steps
        self.follow()
        for x in features:
            if x.rows in self.nodes and "local" in vars(x):
                self.union.set_features(self.nodes.index(x.rows), x.local)
        return True

    @torch.inference_mode(False)
    @torch.no_grad()
    def follow(self) -> None:
        """Collective: bring the noted tensors to the present layouts, where that is sound."""
        counts = group.all_gather([self._count])
        if (counts != self._count).any():  # Not all have used the same, so the numbers differ.
            for tensor in [x for x, number in self._numbers.items() if number >= self._agreed]:
                del self._numbers[tensor]
            self._count = self._agreed
        self._agreed = self._count
        behind = {number: x for x, number in self._numbers.items() if x.rows.successor is not None}
        staying = {id(state) for x in behind.values() for state in _optimizer_states(x)}
        own = [
            [number, _is_unchanged(x)]
            for number, x in sorted(behind.items())
            if id(x) not in staying and _can_follow(x)
        ]
        everyone = [dict(theirs) for theirs in group.all_gather_json(own)]
        for number in everyone[0]:
            if all(number in theirs for theirs in everyone):
                self._bring(behind[number], all(theirs[number] for theirs in everyone))
        buffers.release()

    def _bring(self, x: Spread, is_unchanged: bool) -> None:
        """One that `is_unchanged` is read from the store again."""
        rows = x.rows.current
        if is_unchanged:
            vars(x).pop("local", None)
            x.rows = rows
        elif isinstance(x, _Edges):
            return
        else:
            local = local_rows(x, rows, x.axis).contiguous().detach()
            # Caches tell by it whether the tensor has changed.
            torch._C._autograd._unsafe_set_version_counter((local,), (x.local._version,))
            x.local, x.rows = local, rows
        if isinstance(x, SpreadEdges):
            x.adjacency = self.adjacency
        elif isinstance(x, PlacedEdges | Stored):
            x.union = self.union

    def _lay_out(self) -> None:
        self.union = PlacedUnion(self.adjacency, self.gathers)
        for rows in (*self.nodes, *self.edges):
            rows.graph = self

    def _end_step(self) -> None:
        self._is_trained, self._steps, now = False, self._steps + 1, time.perf_counter()
        if group.num_workers() == 1:
            return
        balancer = self.shard.balancer
        if self._steps == _TIMED_STEP:
            seconds = group.all_gather([now - self._step_ended]).max()
            self._steps_per_ask = max(1, math.ceil(ASKING_SECONDS / seconds))
            balancer.measure()
        self._step_ended = now
        # Ever more rarely, since those that stay are noted for good.
        if self._moved_at is not None and (self._steps - self._moved_at).bit_count() == 1:
            self.follow()
        if self._steps > _TIMED_STEP and (self._steps - _TIMED_STEP) % self._steps_per_ask == 0:
            started = balancer.now()
            if (owner := balancer.end_step(self.adjacency.owner)) is not None:
                self.move_to(owner, started)


def note_layer_inputs(inputs: Iterable[object]) -> None:
    """Layers unwrap theirs, so `__torch_function__` would not see them."""
    for x in inputs:
        if isinstance(x, Spread) and isinstance(graph := x.rows.graph, MovingGraph):
            if x.rows.successor is not None:
                graph.note(x)
            if torch.is_grad_enabled():
                graph.note_training(x)


def _is_unchanged(x: Spread) -> bool:
    return isinstance(x, _Edges | Stored) and x.is_unchanged


def _can_follow(x: Spread) -> bool:
    if type(x) not in (Spread, SpreadEdges, PlacedEdges, Stored):
        return False
    is_trained = "local" in vars(x) and (x.local.requires_grad or x.local.grad is not None)
    return not (is_trained or _has_aliases(x))


def _has_aliases(x: Spread) -> bool:
    """Whether a change of its numbers would show in another tensor, or may."""
    if "local" not in vars(x):
        return False
    vars(x).pop("selected", None)  # What it keeps of its use as a mask.
    sole = SimpleNamespace(local=torch.empty(1, device="cpu"))
    return any(ours > least for ours, least in zip(_holders(x), _holders(sole), strict=True))


def _holders(x: Spread | SimpleNamespace) -> tuple[int, int]:
    """How many refer to its local tensor, and to that one's memory."""
    memory = x.local.untyped_storage()
    return sys.getrefcount(x.local), torch._C._storage_Use_Count(memory._cdata)


def _optimizer_states(x: Spread) -> list[object]:
    """They stay with their parameter."""
    states = current_worker().gradients.optimizer_states(x)
    return [value for state in states for value in state.values()]
