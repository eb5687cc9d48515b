"""Keeping less for the backward pass, under a memory budget."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from halograph.cluster import group
from halograph.nn.passes import Pass, is_checkpointed


def saving_to_host() -> AbstractContextManager[Any]:
    """On a GPU, what the backward pass needs waits in host memory."""
    if group.membership().memory is None or group.device().type == "cpu":
        return nullcontext()
    return torch.autograd.graph.save_on_cpu(pin_memory=True)


def recomputed(conv: nn.Module, current: Pass, run: Callable[[Pass], Any]) -> Any:
    """`run(current)`, of which only the inputs are kept: the backward pass runs it again."""
    if group.membership().memory is None or not torch.is_grad_enabled() or is_checkpointed():
        return run(current)
    before, first = current.copy(), [current]

    def run_in_pass() -> Any:
        if first:
            with first.pop().repeating() as again:
                return run(again)
        state = [(buffer, buffer.clone()) for buffer in conv.buffers()]
        with before.copy().entered() as again, again.repeating():
            result = run(again)
        for buffer, value in state:  # A batch norm must not count its rows twice.
            buffer.data.copy_(value)
        return result

    with set_checkpoint_early_stop(False):  # Every worker must make all of its exchanges.
        return checkpoint(run_in_pass, use_reentrant=False)
