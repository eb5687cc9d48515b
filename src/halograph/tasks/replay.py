"""Which of a GPU's steps are captured as CUDA graphs, and replayed."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from halograph.cluster import collector, group
from halograph.cluster.worker import current_worker
from halograph.runtime import capture
from halograph.runtime.context import current_runtime
from halograph.runtime.graphs import StepGraph, Uncapturable

_MOST_SHAPES = 8
_TRIALS = (2, 8)  # Among a shape's steps. The first checks kernels, and a few may fill caches.
_SMALL = 0.25  # Of the free memory. A graph's own serves nothing else, not even validation.
_WAITING = "called a synchronizing CUDA operation"  # torch's warning.


class _Captured(NamedTuple):
    graph: StepGraph
    batch: list[Tensor]  # Where it reads a batch's tensors,
    loss: Tensor  # and leaves the loss.


class Steps:
    """A call is `step(batch)`, which gives a loss that lasts until the next call.

    Batches have the same shape if they differ only in the numbers of their device tensors. A
    shape's step is captured once it has run without waiting for the card. Each worker decides
    alone, since a replay makes the same collective calls as the step itself.
    """

    def __init__(
        self, step: Callable[[Any], Tensor], optimizers: Sequence[Optimizer], uncaptured: str | None
    ) -> None:
        self._step, self._optimizers = step, optimizers
        self.uncaptured = uncaptured  # Why no step is to be captured, if so.
        self._has_replayed = False
        self._obstacles: dict[Hashable, str] = {}  # By shape.
        self._captured: dict[Hashable, _Captured] = {}
        self._seen = Counter[Hashable]()
        self._held: object = None

    def __call__(self, batch: object) -> Tensor:
        if self.uncaptured or group.device().type == "cpu":
            return self._step(batch)
        if (shape := _shape_of(batch)) is None:
            self._obstacles[None] = "the host prepares its batches"
            return self._step(batch)
        self._drop_outdated()
        if current_runtime().timeline.is_recording:  # A replay has no spans.
            return self._step(batch)
        if (captured := self._captured.get(shape)) is not None:
            for place, tensor in zip(captured.batch, _tensors_of(batch), strict=True):
                place.copy_(tensor)
            captured.graph.replay()
            self._has_replayed = True
            return captured.loss
        if shape in self._seen or len(self._seen) < _MOST_SHAPES:
            self._seen[shape] += 1
        return self._try(batch, shape) if self._seen[shape] in _TRIALS else self._step(batch)

    def describe(self) -> str:
        """Any shape's obstacle counts: an epoch's short last batch may be captured alone."""
        if reason := self.uncaptured or next(iter(self._obstacles.values()), None):
            return f"not captured, since {reason}"
        return "captured" if self._has_replayed else "not captured, since too few steps were alike"

    def close(self) -> None:
        """Give the graphs' memory back."""
        self._captured.clear()

    def _try(self, batch: object, shape: Hashable) -> Tensor:
        """Take the step, and if it can be captured, do that for the next ones."""
        torch.cuda.empty_cache()
        before, room = torch.cuda.memory_reserved(), _free_bytes()
        with _noting_waits() as waits:
            loss = self._step(batch)
        self._drop_outdated()
        self._held = self._what_graphs_hold()
        try:
            if waits:
                raise Uncapturable("a step waits for the card")
            if torch.cuda.memory_reserved() - before > _SMALL * room:
                raise Uncapturable("a step takes too much of the card's memory")
            self._captured[shape] = self._capture(batch)
            self._obstacles.pop(shape, None)
        except Uncapturable as reason:
            self._obstacles[shape] = str(reason)
        except torch.OutOfMemoryError:
            self.uncaptured = "the card ran out of memory for it"
        except Exception as error:  # The same step has just run, so only the capture is at fault.
            first_line = str(error).strip().partition("\n")[0]
            self.uncaptured = f"capturing failed ({type(error).__name__}: {first_line})"
        if self.uncaptured:
            self.close()
        return loss

    def _capture(self, batch: object) -> _Captured:
        own = tree_map_only(Tensor, Tensor.clone, batch)
        beside = next((each.graph for each in self._captured.values()), None)
        graph = StepGraph(group.device(), beside)
        torch.cuda.empty_cache()  # A capture can neither use cached memory nor give it back.
        idle = _idle_bytes()
        # The collector might destroy another graph, which CUDA forbids during a capture.
        with collector.paused(), _capturable(self._optimizers), capture.into(graph):
            loss = graph.capture(lambda: self._step(own))
            parameters = [p for options in _groups(self._optimizers) for p in options["params"]]
            # Another worker might give it one, and a graph cannot follow their vote.
            if group.num_workers() > 1 and any(p.grad is None for p in parameters):
                raise Uncapturable("a parameter gets no gradient on this worker")
        current_runtime().step_graphs[graph] = _idle_bytes() - idle
        return _Captured(graph, _tensors_of(own), loss)

    def _drop_outdated(self) -> None:
        if self._captured and self._held != self._what_graphs_hold():
            self._captured.clear()
            self._seen.clear()

    def _what_graphs_hold(self) -> list[object]:
        """The optimizers' options and the addresses of their tensors, beside what was announced."""
        held: list[object] = [current_runtime().replacements]
        for optimizer in self._optimizers:
            for options in optimizer.param_groups:
                held += [value for name, value in options.items() if name != "params"]
                for parameter in options["params"]:
                    values = [parameter, *optimizer.state.get(parameter, {}).values()]
                    held += [value.data_ptr() for value in values if isinstance(value, Tensor)]
        return held


def _shape_of(batch: object) -> Hashable | None:
    """None unless it holds only device tensors and plain values."""
    leaves, layout = tree_flatten(batch)
    parts: list[Hashable] = [layout]
    for leaf in leaves:
        if isinstance(leaf, Tensor) and not leaf.is_cpu:
            parts.append((leaf.shape, leaf.dtype))
        elif isinstance(leaf, int | float | str | None):
            parts.append(leaf)
        else:
            return None
    return tuple(parts)


def _tensors_of(batch: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor)]


def _groups(optimizers: Sequence[Optimizer]) -> list[dict[str, Any]]:
    return [options for optimizer in optimizers for options in optimizer.param_groups]


def _idle_bytes() -> int:
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def _free_bytes() -> float:
    free, budget = torch.cuda.mem_get_info()[0], current_worker().memory
    return free if budget is None else min(free, budget - torch.cuda.memory_reserved())


@contextmanager
def _capturable(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """A fused optimizer needs only the word. Left on, it would warn, and go into checkpoints."""
    groups = [options for options in _groups(optimizers) if options.get("capturable") is False]
    for options in groups:
        options["capturable"] = True
    try:
        yield
    finally:
        for options in groups:
            options["capturable"] = False
        for optimizer in optimizers:  # These gradients were never computed.
            optimizer.zero_grad()


@contextmanager
def _noting_waits() -> Iterator[list[warnings.WarningMessage]]:
    """Gives a list that, after the block, holds the host's waits for its card."""
    waits: list[warnings.WarningMessage] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _WAITING)
        torch.cuda.set_sync_debug_mode(mode or "warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for each in caught:
        if str(each.message).startswith(_WAITING):
            waits.append(each)
        else:
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
