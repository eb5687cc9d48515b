"""One forward pass of a parallelized model, and the torch functions that differ within it."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from halograph.cluster import group
from halograph.cluster.gradients import backward_pass
from halograph.kernels.draws.hashing import key_of
from halograph.kernels.ops import dropout, relu
from halograph.nn import norms
from halograph.runtime import capture
from halograph.runtime.context import current_runtime
from halograph.sampling.hop import Hop
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.rows import is_marked

T = TypeVar("T")

_LEAST_POOLED = 2**18  # Smaller results cost the allocator nothing.

_OTHER_DRAWS = (
    "This model draws random numbers other than by dropout on a tensor with a row per node or "
    "edge, or under torch's checkpoint, so its results will depend on the number of workers. To "
    "avoid that, draw for all nodes alike on every worker and take shard.scatter() of the draw."
)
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


@dataclass
class DropoutState:
    """A model's source of dropout keys."""

    seed: int
    passes: int = 0  # Those that drew, so that evaluating in between changes nothing.
    copies: int = 0
    warned: set[str] = field(default_factory=set)

    def __deepcopy__(self, memo: object) -> "DropoutState":
        """A copy of a model, such as a teacher, draws other masks."""
        self.copies += 1
        return DropoutState(key_of(self.seed, "copy", self.copies))

    def count_pass(self) -> None:
        self.passes += 1


class _Keys:
    """Those of one pass. Each replay of a captured step is another pass."""

    def __init__(self, state: DropoutState) -> None:
        self._state, self._number = state, state.passes
        capture.each_step(self._begin)

    def of(self, draw: int) -> list[int]:
        return [key_of(self._state.seed, self._number, draw)]

    def _begin(self) -> None:
        self._number = self._state.passes


class ForwardPass(TorchFunctionMode):
    """Reroutes the functions that a model calls on node rows without any layer's help."""

    def __init__(
        self, state: DropoutState, adjacency: Adjacency | None, inputs: Sequence[object]
    ) -> None:
        super().__init__()
        self.adjacency = adjacency
        self.general_edges: Adjacency | None = None  # Within a layer on the general route.
        self.has_shard_rows = any(map(is_marked, inputs))
        self.failed_on: object = None  # The arguments of a torch function that raised.
        self.repeats = False  # Within a layer that the backward pass will run again.
        self.draws = 0  # The keys given out so far.
        self._state, self._keys = state, _Keys(state)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self:
                yield
        finally:
            _current.reset(token)

    def run(self, function: Callable[[], T]) -> T:
        self.accept_draws()
        watched = self.adjacency
        numbers_read = watched and watched.numbers_read
        try:
            with current_runtime().timeline.forward_pass(group.device()), self.entered():
                result = function()
        finally:
            if self.draws:
                capture.each_step(self._state.count_pass)
        if not torch.equal(self._generator, _generator_state()):
            self.warn_once(_OTHER_DRAWS)
        is_part = group.num_workers() > 1 or isinstance(watched, Hop)
        if watched and watched.numbers_read != numbers_read and is_part:
            self.warn_once(_NUMBERS_READ)
        return result

    def next_key(self) -> dropout.Key:
        """A 63-bit key for this pass's next random call, the same on all workers."""
        self.draws += 1
        read, device = partial(self._keys.of, self.draws), group.device()
        return read()[0] if device.type == "cpu" else capture.numbers(read, torch.int64, device)

    def accept_draws(self) -> None:
        """What torch's generator has drawn so far gives no cause for a warning."""
        self._generator = _generator_state()

    def note_norm(self) -> None:
        """A norm is about to take statistics over the nodes."""
        if isinstance(self.adjacency, Hop):
            self.warn_once(_SAMPLED_NORM)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (replacement := _REPLACEMENTS.get(func)) is not None:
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
        key, ids = self.next_key(), self._ids_of(input)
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
        if message not in self._state.warned:
            self._state.warned.add(message)
            warnings.warn(message, stacklevel=2)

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


def _generator_state() -> Tensor:
    """Empty on one worker, where any draw is as good as another, and in a capture, which
    repeats a step that has been watched."""
    if group.num_workers() == 1 or capture.is_capturing():
        return torch.empty(0)
    of_gpu = [] if group.device().type == "cpu" else [torch.cuda.get_rng_state(group.device())]
    return torch.cat([torch.get_rng_state(), *of_gpu])


_REPLACEMENTS: dict[object, Callable[..., Tensor]] = {
    F.dropout: ForwardPass._dropout,
    torch.dropout: lambda self, input, p, train: self._dropout(input, p, train),
    F.batch_norm: ForwardPass._batch_norm,
    F.relu: ForwardPass._relu,
    torch.relu: ForwardPass._relu,
    Tensor.relu: ForwardPass._relu,
}
