"""The mean of the workers' gradients, and the user's hooks that have to wait for it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.cluster.communicator import Communicator, host_tensor
from halograph.runtime import capture


def _average_dense(group: Communicator, grads: list[Tensor]) -> None:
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


@dataclass
class Reached:
    """What a backward pass has reached on this worker, by the numbers of the replicated leaves."""

    touched: set[int] = field(default_factory=set)  # They have a new `.grad`.
    asked: dict[int, Tensor] = field(default_factory=dict)  # Results of `torch.autograd.grad`.
    held: list[HeldHook] = field(default_factory=list)

    def average(
        self,
        group: Communicator,
        leaves: list[Any],
        check: Callable[[list[Tensor]], None] | None,
    ) -> None:
        """Collective. A dead leaf is None. `check` sees the leaves of each message."""
        buckets: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for leaf, grad in self._shares(group, leaves):
            if grad.is_sparse:
                grad.copy_(sparse_mean(group, grad))
            else:
                buckets[leaf.dtype, leaf.device].append((leaf, grad))
        for pairs in buckets.values():
            if check is not None:
                check([leaf for leaf, _ in pairs])
            _average_dense(group, [grad for _, grad in pairs])
        for hook in self.held:
            hook.run(leaves[hook.number], self.asked.get(hook.number))

    def _shares(self, group: Communicator, leaves: list[Any]) -> list[tuple[Tensor, Tensor]]:
        """Collective: each leaf that any worker has reached, and this one's share of its gradient.

        A leaf that none has reached keeps its gradient of None, as it would in one process.
        """
        own = np.zeros((3, len(leaves)), np.int32)  # Touched, asked, and dense.
        touched = {n: leaves[n].grad for n in self.touched if leaves[n] is not None}
        for row, grads in enumerate((touched, self.asked)):
            for number, grad in grads.items():
                if grad is not None:
                    own[row, number], own[2, number] = 1, not grad.is_sparse
        votes = own.copy()

        def add_others() -> None:
            votes[:] = group.all_reduce(torch.from_numpy(own.copy())).numpy()

        # A graph takes it that no other worker used more. Those that run uncaptured still vote.
        capture.between_kernels(add_others)
        shares = []
        for number, (is_touched, is_asked, is_dense) in enumerate((votes.T > 0).tolist()):
            if (leaf := leaves[number]) is not None and is_touched:
                leaf.grad = _filled(leaf, leaf.grad, is_dense)
                shares.append((leaf, leaf.grad))
            if leaf is not None and is_asked:
                shares.append((leaf, _filled(leaf, self.asked.get(number), is_dense)))
        return shares


def _filled(leaf: Tensor, grad: Tensor | None, is_dense: bool) -> Tensor:
    """This worker's share, in the layout of the others'."""
    if grad is not None:
        return grad.to_dense() if is_dense and grad.is_sparse else grad
    if is_dense:
        return torch.zeros_like(leaf)
    no_rows = leaf.new_empty((1, 0), dtype=torch.int64), leaf.new_empty((0, *leaf.shape[1:]))
    return torch.sparse_coo_tensor(*no_rows, leaf.shape, check_invariants=False)
