"""One forward pass of a parallelized model, and the torch functions that differ within it."""

import hashlib
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halograph.cluster import group
from halograph.kernels import dropout, relu
from halograph.nn import norms
from halograph.sharded.adjacency import Adjacency

_LEAST_POOLED = 2**18  # Smaller results cost the allocator nothing.

_current: ContextVar["Pass | None"] = ContextVar("pass", default=None)


def current_pass() -> "Pass | None":
    return _current.get()


@dataclass
class Draws:
    """A model's source of dropout keys."""

    seed: int
    passes: int = 0  # Those that drew, so that evaluating in between changes nothing.
    warned: bool = False


class Pass(TorchFunctionMode):
    """Reroutes the functions that a model calls on node rows without any layer's help."""

    def __init__(self, draws: Draws, adjacency: Adjacency | None) -> None:
        super().__init__()
        self.adjacency = adjacency
        self._draws, self._calls = draws, 0

    def run(self, function: Callable[[], Any]) -> Any:
        self.accept_draws()
        token = _current.set(self)
        try:
            with self:
                result = function()
        finally:
            _current.reset(token)
            self._draws.passes += self._calls > 0
        self._warn_of_other_draws()
        return result

    def next_key(self) -> int:
        """A 63-bit key for this pass's next random call, the same on all workers."""
        self._calls += 1
        name = f"{self._draws.seed} {self._draws.passes} {self._calls}"
        return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 1

    def accept_draws(self) -> None:
        """What torch's generator has drawn so far gives no cause for a warning."""
        self._generator = _generator_state()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (replacement := _REPLACEMENTS.get(func)) is not None:
            return replacement(self, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or not 0 < p <= 1:
            return F.dropout(input, p, training, inplace)
        key, ids = self.next_key(), self._ids_of(input)
        if ids is None:
            return F.dropout(input, p, training, inplace)
        rows = input[:, None] if input.dim() == 1 else input.flatten(1)
        out = dropout.dropout(rows, ids, key, p)
        out = out if input.dim() == 2 else out.view(input.shape)
        return input.copy_(out) if inplace else out

    def _ids_of(self, x: Tensor) -> Tensor | None:
        """The user's index of each row of x, if its rows are the nodes or the edges."""
        adjacency = self.adjacency
        if adjacency is None or x.dim() == 0 or x.layout != torch.strided:
            return None
        if x.device != adjacency.nodes.index.device or not x.is_floating_point():
            return None
        if len(x) == len(adjacency.nodes):
            return adjacency.nodes.index
        return adjacency.edges.index if len(x) == adjacency.num_edges else None

    def _relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        plain = input.is_cpu and input.layout == torch.strided and input.is_floating_point()
        if inplace or not plain or input.numel() < _LEAST_POOLED:
            return F.relu(input, inplace)
        return relu.relu(input)

    def _warn_of_other_draws(self) -> None:
        if self._draws.warned or torch.equal(self._generator, _generator_state()):
            return
        self._draws.warned = True
        warnings.warn(
            "This model draws random numbers other than by dropout on a tensor with a row per "
            "node or edge, so its results will depend on the number of workers. To avoid that, "
            "draw for all nodes alike on every worker and take shard.scatter() of the draw.",
            stacklevel=2,
        )


def _generator_state() -> Tensor:
    """Empty on one worker, where any draw is as good as another."""
    if group.num_workers() == 1:
        return torch.empty(0)
    on_card = group.device().type == "cuda"
    return torch.cuda.get_rng_state(group.device()) if on_card else torch.get_rng_state()


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.dropout: Pass._dropout,
    torch.dropout: lambda self, input, p, train: self._dropout(input, p, train),
    F.batch_norm: lambda _, *args, **kwargs: norms.batch_norm(*args, **kwargs),
    F.relu: Pass._relu,
    torch.relu: Pass._relu,
    Tensor.relu: Pass._relu,
}
