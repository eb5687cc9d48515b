"""The mean of the workers' gradients, and the user's hooks that have to wait for it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halograph.cluster.communicator import Communicator, host_tensor


def average_(group: Communicator, grads: list[Tensor]) -> None:
    """Collective, in place and in one message, for dense gradients of one dtype and device."""
    with torch.set_grad_enabled(any(grad.requires_grad for grad in grads)):
        flat = _Mean.apply(torch.cat([grad.flatten() for grad in grads]), group)
        for grad, mean in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(mean.view(grad.shape))


class _Mean(torch.autograd.Function):
    """In place. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, group: Communicator) -> Tensor:
        ctx.group = group
        ctx.mark_dirty(flat)
        return group.all_reduce(flat).div_(group.num_workers)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Mean.apply(grad.clone(memory_format=torch.contiguous_format), ctx.group), None


@torch.no_grad()
def sparse_mean(group: Communicator, grad: Tensor) -> Tensor:
    """Collective. It has an entry wherever any worker's has, since `SparseAdam` goes by those."""
    grad = grad.coalesce()
    own = [grad._nnz() * (rank == group.rank) for rank in range(group.num_workers)]
    counts = group.all_reduce(host_tensor(own)).tolist()

    def joined(entries: Tensor) -> Tensor:
        whole = entries.new_zeros((sum(counts), *entries.shape[1:]))
        whole.split(counts)[group.rank].copy_(entries)
        return group.all_reduce(whole)

    indices, values = joined(grad.indices().t()).t(), joined(grad.values()) / group.num_workers
    return torch.sparse_coo_tensor(indices, values, grad.shape, check_invariants=False).coalesce()


class OwnHook(partial[Any]):
    """One of ours, which runs within the backward pass."""


class HeldHook(NamedTuple):
    """A user's hook, which would have seen only this worker's share of a gradient."""

    hook: Callable[[Tensor], Tensor | None]
    number: int  # Of its leaf.
    takes_leaf: bool  # It was registered to run after accumulation.
    before: Tensor | None  # What earlier passes had left in `.grad`.

    @torch.no_grad()
    def run(self, leaf: Tensor, asked: Tensor | None) -> None:
        """`asked` is what `torch.autograd.grad` is about to return, if that runs the pass."""
        grad, before = (leaf.grad, self.before) if asked is None else (asked, None)
        if self.takes_leaf:
            self.hook(leaf)
        elif grad is not None:
            added = grad.clone() if before is None else grad - before
            if (changed := self.hook(added)) is not None:
                grad.copy_(changed if before is None else before + changed)
