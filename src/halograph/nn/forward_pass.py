"""One forward pass of a parallelized model, and the torch functions that differ within it."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halograph.cluster import group
from halograph.cluster.gradients import backward_pass
from halograph.kernels.ops import dropout, relu
from halograph.nn import norms
from halograph.runtime.context import current_runtime
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.rows import is_marked
from halograph.spread.keys import Draws, next_key
from halograph.spread.tensor import Spread

T = TypeVar("T")

_LEAST_POOLED = 2**18  # Smaller results cost the allocator nothing.

_NUMBERS_READ = (
    "This model reads edge_index outside `propagate`. On a shard or a batch that holds only some "
    "of the graph's edges, so a degree or a norm computed from it may be wrong. Check the model "
    "with hg.verify."
)
_SAMPLED_NORM = (
    "This model normalises over a batch's nodes. Those depend on which seeds share a worker, so "
    "its results will depend on the number of workers. A layer norm over each node's row does not."
)

Method = Callable[..., object]  # A module's own.


class Arguments(NamedTuple):
    """Those of a call of a `Method`."""

    args: tuple[object, ...]
    kwargs: dict[str, object]

    @property
    def values(self) -> list[object]:
        return [*self.args, *self.kwargs.values()]


_current: ContextVar["ForwardPass | None"] = ContextVar("pass", default=None)


def current_pass() -> "ForwardPass | None":
    return _current.get()


class ForwardPass(TorchFunctionMode):
    """Reroutes the functions that a model calls on node rows without any layer's help."""

    def __init__(self, draws: Draws, adjacency: Adjacency | None, inputs: Sequence[object]) -> None:
        super().__init__()
        self.adjacency = adjacency
        self.general_edges: Adjacency | None = None  # Within a layer on the general route.
        self.is_spread = any(isinstance(getattr(x, "edge_index", x), Spread) for x in inputs)
        self.has_shard_rows = any(map(is_marked, inputs))
        self.failed_on: object = None  # The arguments of a torch function that raised.
        self.repeats = False  # Within a layer that the backward pass will run again.
        self.draws = draws

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self.draws.entered(), nullcontext() if self.is_spread else self:
                yield
        finally:
            _current.reset(token)

    def run(self, function: Callable[[], T]) -> T:
        watched = self.adjacency
        numbers_read = watched and watched.numbers_read
        try:
            with current_runtime().timeline.forward_pass(group.device()), self.entered():
                result = function()
        finally:
            self.draws.end()
        is_part = group.num_workers() > 1 or isinstance(watched, Hop)
        if watched and watched.numbers_read != numbers_read and is_part:
            self.warn_once(_NUMBERS_READ)
        return result

    def note_norm(self) -> None:
        """A norm is about to take statistics over the nodes."""
        if isinstance(self.adjacency, Hop):
            self.warn_once(_SAMPLED_NORM)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Spread not in types and (replacement := _REPLACEMENTS.get(func)) is not None:
            return replacement(self, *args, **(kwargs or {}))
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            self.failed_on = (args, kwargs)
            raise

    def _dropout(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or not 0 < p <= 1 or self._checkpointed():
            return F.dropout(input, p, training, inplace)
        key, ids = next_key(), self._ids_of(input)
        if ids is None:
            return F.dropout(input, p, training, inplace)
        rows = input[:, None] if input.dim() == 1 else input.flatten(1)
        out = dropout.dropout(rows, ids, key, p)
        out = out if input.dim() == 2 else out.view(input.shape)
        return input.copy_(out) if inplace else out

    def _batch_norm(self, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs["training"]:  # torch hands it over by name.
            self.note_norm()
        return norms.batch_norm(*args, **kwargs)

    def _ids_of(self, x: Tensor) -> Tensor | None:
        """The user's index of each row of x, if its rows are the nodes or the edges."""
        adjacency = self.adjacency
        if adjacency is None or x.dim() == 0 or x.layout != torch.strided:
            return None
        if x.device != adjacency.nodes.index.device or not x.is_floating_point():
            return None
        if (
            isinstance(self.general_edges, Hop)
            and len(adjacency.inputs) != len(x) == adjacency.num_edges
        ):
            return adjacency.edges.index  # A hop often has as many edges as targets.
        rows = adjacency.rows_like(x)
        return None if rows is None else rows.index

    def _relu(self, input: Tensor, inplace: bool = False) -> Tensor:
        plain = input.is_cpu and input.layout == torch.strided and input.is_floating_point()
        if inplace or not plain or input.numel() < _LEAST_POOLED or self._checkpointed():
            return F.relu(input, inplace)
        return relu.relu(input)

    def warn_once(self, message: str) -> None:
        warnings.warn(message, stacklevel=1)

    def _checkpointed(self) -> bool:
        """Whether the user has torch's checkpoint running this code.

        It will run it again, perhaps outside any pass, and only torch's own functions repeat there.
        """
        return not self.repeats and is_checkpointed()


def is_checkpointed() -> bool:
    """Only the stack tells: torch shows just the innermost of its hooks on saved tensors."""
    # In a variable, the walk would hold its own frame, and so all callers' tensors for a while.
    return backward_pass() is not None or any(
        frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


_REPLACEMENTS: dict[object, Callable[..., Tensor]] = {
    F.dropout: ForwardPass._dropout,
    torch.dropout: lambda self, input, p, train: self._dropout(input, p, train),
    F.batch_norm: ForwardPass._batch_norm,
    F.relu: ForwardPass._relu,
    torch.relu: ForwardPass._relu,
    Tensor.relu: ForwardPass._relu,
}
