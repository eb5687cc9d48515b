"""The keys of dropout, which are the same on any number of workers and devices.

Within a parallelized model, a key is a hash of the model's seed, the number of the pass and that
of the draw. Outside one, it comes from torch's generator.

torch's checkpoint runs code again in the backward pass, perhaps outside its model, and restores
only torch's generator for that. So each draw takes a *ticket* from that generator, and the second
run looks up which key this ticket got.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.gradients import backward_pass
from halograph.cluster.worker import current_worker
from halograph.kernels.draws.hashing import key_of
from halograph.kernels.ops.dropout import Key
from halograph.runtime import capture

_MOST_TICKETS, _MOST_USES = 2**14, 64


@dataclass(eq=False)
class DropoutState:
    """A model's source of keys."""

    seed: int
    passes: int = 0  # Those that drew, so that evaluating in between changes nothing.
    copies: int = 0

    def __deepcopy__(self, memo: object) -> "DropoutState":
        """A copy of a model, such as a teacher, draws other masks."""
        self.copies += 1
        return DropoutState(key_of(self.seed, "copy", self.copies))

    def count_pass(self) -> None:
        self.passes += 1


def new_dropout_state() -> DropoutState:
    """Collective. Its seed is the next number of worker 0's generator, which is left as it was: a
    script's later draws must be those of plain PyG. So models in a row are told apart here."""
    ahead = torch.default_generator.clone_state()
    seed = int(group.broadcast(torch.randint(2**62, (1,), generator=ahead, device="cpu")))
    while seed in current_worker().fresh_seeds:
        seed = key_of(seed, "next")
    current_worker().fresh_seeds.add(seed)
    return DropoutState(seed)


class Draws:
    """Those of one forward pass. Each replay of a captured step is another pass."""

    def __init__(self, state: DropoutState, *, by_ticket: bool) -> None:
        """Code that needs no tickets repeats its draws by setting `count` back."""
        self.state, self.by_ticket, self.count = state, by_ticket, 0
        self.first_node = torch.autograd._get_sequence_nr()
        self._number = [state.passes]  # A list, which a copy of these draws shares.
        capture.each_step(self._begin)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def end(self) -> None:
        if self.count:
            capture.each_step(self.state.count_pass)

    def key(self, draw: int) -> int:
        return key_of(self.state.seed, self._number[0], draw)

    def _begin(self) -> None:
        self._number[0] = self.state.passes


_current: ContextVar[Draws | None] = ContextVar("draws", default=None)


def current_draws() -> Draws | None:
    """None outside a parallelized model."""
    return _current.get()


def next_key() -> Key:
    """63 bits for the next draw. Every worker must ask, also one with no rows."""
    current_worker().fresh_seeds.clear()  # A seed that comes again now was asked for again.
    draws = _current.get()
    if draws is None or draws.by_ticket:
        return _key_by_ticket(draws)
    draws.count += 1
    key, device = partial(draws.key, draws.count), group.device()
    return key() if device.type == "cpu" else capture.numbers(lambda: [key()], torch.int64, device)


class _Use(NamedTuple):
    """Of a ticket. It has several if torch's generator was seeded again."""

    state: DropoutState | None
    first_node: int  # autograd's number for the first node that its pass made.
    key: int


def _key_by_ticket(draws: Draws | None) -> int:
    ticket, tickets = int(torch.randint(2**62, (), device="cpu")), current_worker().tickets
    if backward_pass() is not None:
        return _key_again(tickets.get(ticket, []), draws)
    if draws is None:
        use = _Use(None, torch.autograd._get_sequence_nr(), ticket)
    else:
        draws.count += 1
        use = _Use(draws.state, draws.first_node, draws.key(draws.count))
    uses: list[_Use] = tickets.pop(ticket, [])
    # As in plain torch, a model that is run from the same seed again draws the same mask.
    key = next((earlier.key for earlier in uses if earlier.state is use.state), use.key)
    tickets[ticket] = [*uses[-_MOST_USES:], use._replace(key=key)]
    if len(tickets) > _MOST_TICKETS:
        tickets.popitem(last=False)
    return key


def _key_again(uses: list[_Use], draws: Draws | None) -> int:
    if draws is not None:
        uses = [use for use in uses if use.state is draws.state] or uses
    if not uses:
        raise HalographError(
            "Dropout in a backward pass cannot find the mask that the forward pass drew. Leave "
            "torch's checkpoint its preserve_rng_state=True."
        )
    node = torch._C._current_autograd_node()
    begun = [use for use in uses if node is not None and use.first_node <= node._sequence_nr()]
    return (begun or uses)[-1].key
