"""An exchange that other differentiable work can hide, in both passes."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from halograph.cluster.communicator import Transfer
from halograph.kernels.first_order import first_order
from halograph.runtime.context import current_runtime
from halograph.sharded.exchange import Exchange


class AsyncExchange:
    """Collective: `exchange(rows)`, under way until `wait`.

    Autograd takes the latest step first. So what was computed between the start and `wait` is
    differentiated while the gradients travel back.
    """

    def __init__(self, exchange: Exchange, rows: Tensor) -> None:
        self._flight = _Flight(exchange)
        self._ticket = _Start.apply(rows, self._flight)

    def wait(self) -> Tensor:
        return _Wait.apply(self._ticket, self._flight)


class _Flight:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self._transfers: list[Transfer] = []

    def start(self, exchange: Exchange, rows: Tensor) -> Tensor:
        """Returns an empty ticket, which orders autograd's two steps."""
        with current_runtime().timeline.span("messages", rows.device):
            self._transfers.append(exchange.start(rows).watch())
        return rows.new_empty(0)

    def wait(self) -> Tensor:
        return self._transfers.pop().wait()


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        return flight.start(flight.exchange, rows)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.flight.wait(), None


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, flight: _Flight) -> Tensor:
        ctx.flight = flight
        return flight.wait()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.flight.start(ctx.flight.exchange.transposed, grad), None
