"""For code within a step, which may be captured once and then replayed without its Python.

A number that a launch is given would be the same in each replay. So what changes from step to step
goes through `numbers`, and what the host counts goes through `each_step`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from halograph.runtime.context import current_runtime
from halograph.runtime.graphs import Action, ReadNumbers, StepGraph, Uncapturable

T = TypeVar("T")


def numbers(read: ReadNumbers, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[n]: what `read()` gives in this step, without a wait. `read` must change nothing."""
    if (graph := current_runtime().capturing) is not None:
        return graph.add_numbers(read, dtype)
    if len(values := read()) == 1:  # A copy might queue behind a large one.
        return torch.full((1,), values[0], dtype=dtype, device=device)
    staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type != "cpu")
    return staged.to(device, non_blocking=True)


def each_step(action: Action) -> None:
    """Run it now, or else before each replay, in turn with the reading of `numbers`."""
    if (graph := current_runtime().capturing) is None:
        action()
    else:
        graph.add_before(action)


def between_kernels(action: Action) -> None:
    """Run it now, or else at this point of each replay, outside any graph."""
    if (graph := current_runtime().capturing) is None:
        action()
    else:
        graph.add_between(action)


def keep(value: T) -> T:
    """For a cache, which may drop tensors that a graph still reads."""
    if (graph := current_runtime().capturing) is not None:
        graph.kept.append(value)
    return value


def refuse(reason: str) -> None:
    """What follows cannot be replayed. The reason completes "not captured, since ..."."""
    if is_capturing():
        raise Uncapturable(reason)


def forget_graphs() -> None:
    """A tensor that steps use has been replaced by another, so they must be captured anew."""
    current_runtime().replacements += 1


def is_capturing() -> bool:
    return current_runtime().capturing is not None


@contextmanager
def into(graph: StepGraph) -> Iterator[None]:
    runtime = current_runtime()
    runtime.capturing = graph
    try:
        with runtime.timeline.paused():
            yield
    finally:
        runtime.capturing = None
