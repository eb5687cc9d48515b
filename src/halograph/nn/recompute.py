"""Keeping less for the backward pass, under a memory budget."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from halograph.cluster import group
from halograph.cluster.gradients import backward_pass
from halograph.cluster.worker import current_worker
from halograph.nn.arguments import Arguments, Method
from halograph.spread.keys import current_draws
from halograph.spread.tensor import Spread


def saving_to_host() -> AbstractContextManager[object]:
    """On a GPU, what the backward pass needs waits in host memory."""
    if current_worker().memory is None or group.device().type == "cpu":
        return nullcontext()
    if torch._C._autograd._top_saved_tensors_default_hooks(True):  # As a checkpoint's.
        return nullcontext()
    return torch.autograd.graph.save_on_cpu(pin_memory=True)


def recomputed(conv: nn.Module, run: Method, call: Arguments) -> Any:
    """A call of `run`, of which only the arguments are kept: the backward pass runs it again."""
    draws = current_draws()
    if current_worker().memory is None or not torch.is_grad_enabled() or draws is None:
        return run(*call.args, **call.kwargs)
    if not draws.by_ticket and backward_pass() is not None:  # A chunk's second run.
        return run(*call.args, **call.kwargs)
    modes = {module: module.training for module in conv.modules()}
    leaves, structure = tree_flatten(call)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]
    tags = {i: (x.rows, x.axis) for i in places if isinstance(x := leaves[i], Spread)}
    tensors = [leaves[i].local if i in tags else leaves[i] for i in places]
    # Copies, since the caller may go on to change an activation in place, as in `h += conv(h)`.
    tensors = [x if x.is_leaf else x.clone() for x in tensors]
    others = [None if i in places else leaf for i, leaf in enumerate(leaves)]
    before, is_first = copy(draws), True  # It draws what the pass draws next.

    def run_in_pass(*tensors: Tensor) -> object:
        nonlocal is_first
        given = list(others)
        for i, x in zip(places, tensors, strict=True):
            given[i] = Spread(x, *tags[i]) if i in tags else x
        args, kwargs = tree_unflatten(given, structure)
        if is_first:
            is_first = False
            return run(*args, **kwargs)
        with _as_before(conv, modes), copy(before).entered():
            return run(*args, **kwargs)

    with set_checkpoint_early_stop(False):  # Every worker must make all of its exchanges.
        return checkpoint(run_in_pass, *tensors, use_reentrant=False)


@contextmanager
def _as_before(conv: nn.Module, modes: dict[nn.Module, bool]) -> Iterator[None]:
    """In the modes of the first run, and without letting a batch norm count its rows twice."""
    state = [(buffer, buffer.clone()) for buffer in conv.buffers()]
    now = {module: module.training for module in modes}
    for module, training in modes.items():
        module.training = training
    try:
        yield
    finally:
        for module, training in now.items():
            module.training = training
        for buffer, value in state:
            buffer.data.copy_(value)
