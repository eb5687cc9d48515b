"""Keeping less for the backward pass, under a memory budget."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.nn.forward_pass import Arguments, Method, current_pass, is_checkpointed
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency


def _is_short_of_memory(adjacency: Adjacency | None) -> bool:
    """A batch is padded only if its whole step fits the budget."""
    is_padded = isinstance(adjacency, Hop) and adjacency.sample.is_padded
    return current_worker().memory is not None and not is_padded


def saving_to_host(adjacency: Adjacency | None) -> AbstractContextManager[object]:
    """On a GPU, what the backward pass needs waits in host memory."""
    if not _is_short_of_memory(adjacency) or group.device().type == "cpu":
        return nullcontext()
    return torch.autograd.graph.save_on_cpu(pin_memory=True)


def recomputed(
    conv: nn.Module, adjacency: Adjacency | None, run: Method, call: Arguments
) -> object:
    """A call of `run`, of which only the arguments are kept: the backward pass runs it again."""
    is_short = _is_short_of_memory(adjacency)
    if not is_short or not torch.is_grad_enabled() or is_checkpointed():
        return run(*call.args, **call.kwargs)
    modes = {module: module.training for module in conv.modules()}
    leaves, layout = tree_flatten(call)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()]
    # Copies, since the caller may go on to change an activation in place, as in `h += conv(h)`.
    tensors = [leaves[i] if leaves[i].is_leaf else leaves[i].clone() for i in places]
    others = [None if i in places else leaf for i, leaf in enumerate(leaves)]
    is_first = True

    def run_in_pass(*tensors: Tensor) -> object:
        nonlocal is_first
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(others)], layout)
        if is_first:
            is_first = False
            return run(*args, **kwargs)
        with _as_before(conv, modes), copy(before).entered():
            return run(*args, **kwargs)

    current = current_pass()
    assert current is not None
    current.repeats = True
    before = copy(current)
    before.draws = copy(current.draws)
    try:
        with set_checkpoint_early_stop(False):  # Every worker must make all of its exchanges.
            return checkpoint(run_in_pass, *tensors, use_reentrant=False)
    finally:
        current.repeats = False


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
