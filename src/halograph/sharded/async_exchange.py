"""Exchanges that travel as one, and that other differentiable work can hide, in both passes."""

import math
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from halograph.cluster import group
from halograph.kernels.first_order import first_order
from halograph.runtime.context import current_runtime
from halograph.sharded.exchange import Exchange


class Parcel(NamedTuple):
    exchange: Exchange
    rows: Tensor  # Of any width.


Parcels = Mapping[Hashable, Parcel]


class AsyncExchange:
    """Collective: `exchange(rows)` for each parcel, under way until `wait`, as one exchange.

    Autograd takes the latest step first. So what was computed between the start and `wait` is
    differentiated while the gradients travel back. Each parcel has steps of its own, so that one
    which the loss does not read sends nothing back, and gives its sources no gradient.
    """

    def __init__(self, parcels: Parcels) -> None:
        self._exchanges = {name: parcel.exchange for name, parcel in parcels.items()}
        self._under_way: dict[Hashable, _Bundle] = {}
        self._arrivals: dict[Hashable, weakref.ref[Any]] = {}  # Autograd's nodes.
        self._gradients: dict[Hashable, Tensor] = {}  # Those that wait for the others.
        self._send(parcels)
        self._tickets = {
            name: _Start.apply(rows, self, name) for name, (_, rows) in parcels.items()
        }

    def wait(self) -> dict[Hashable, Tensor]:
        tickets, self._tickets = self._tickets, {}  # A ticket that stayed would be a cycle.
        return {name: _Wait.apply(ticket, self, name) for name, ticket in tickets.items()}

    def _send(self, parcels: Parcels) -> None:
        if parcels:
            self._under_way |= dict.fromkeys(parcels, _Bundle(parcels))

    def _send_gradients(self) -> None:
        found, self._gradients = self._gradients, {}
        ready = (name for name in self._exchanges if name in found)
        self._send({name: Parcel(self._exchanges[name].transposed, found[name]) for name in ready})

    def _awaits_gradients(self) -> bool:
        nodes = (node() for name, node in self._arrivals.items() if name not in self._gradients)
        return any(node is not None and torch._C._will_engine_execute_node(node) for node in nodes)


class _Bundle:
    """Parcels under way. Each worker gets one message, with its rows of each parcel in turn."""

    def __init__(self, parcels: Parcels) -> None:
        self._kinds = {name: (rows.shape[1:], rows.dtype) for name, (_, rows) in parcels.items()}
        self._arrived: dict[Hashable, Tensor] = {}
        (exchange, rows), *others = parcels.values()
        with current_runtime().timeline.span("messages", rows.device):
            if others:
                exchange, rows = self._packed(parcels)
            self._transfer = exchange.start(rows.detach()).watch()

    def take(self, name: Hashable) -> Tensor:
        if not self._arrived:
            rows = self._transfer.wait()
            self._arrived = {name: rows} if len(self._kinds) == 1 else self._unpacked(rows)
        return self._arrived.pop(name)

    def _packed(self, parcels: Parcels) -> Parcel:
        workers = range(group.num_workers())
        runs = [rows.detach().split(list(each.send_counts)) for each, rows in parcels.values()]
        messages = [[own[worker].flatten() for own in runs] for worker in workers]
        self._sizes = [
            [each.receive_counts[worker] * math.prod(x.shape[1:]) for each, x in parcels.values()]
            for worker in workers
        ]
        sent = [sum(map(len, message)) for message in messages]
        numbers = torch.cat([run for message in messages for run in message])  # The widest type.
        return Parcel(Exchange(sent, [*map(sum, self._sizes)]), numbers)

    def _unpacked(self, numbers: Tensor) -> dict[Hashable, Tensor]:
        runs = numbers.split([size for sizes in self._sizes for size in sizes])
        return {
            name: torch.cat(runs[place :: len(self._kinds)]).to(dtype).unflatten(0, (-1, *shape))
            for place, (name, (shape, dtype)) in enumerate(self._kinds.items())
        }


class _Start(Function):
    """Gives an empty ticket, which orders autograd's two steps."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, owner: AsyncExchange, name: Hashable) -> Tensor:
        ctx.parcel = owner, name
        return rows.new_empty(0)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        owner, name = ctx.parcel
        owner._send_gradients()  # There are none left, unless another device's thread is behind.
        return owner._under_way.pop(name).take(name), None, None


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, owner: AsyncExchange, name: Hashable) -> Tensor:
        ctx.parcel = owner, name
        if ctx.needs_input_grad[0]:
            owner._arrivals[name] = weakref.ref(ctx)
        return owner._under_way.pop(name).take(name)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        owner, name = ctx.parcel
        owner._gradients[name] = grad
        if not owner._awaits_gradients():
            owner._send_gradients()
        return grad.new_empty(0), None, None
