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
        self._exchange, self._transfers = exchange, list[Transfer]()
        self._tickets = [_Start.apply(rows, self)]

    def wait(self) -> Tensor:
        return _Wait.apply(self._tickets.pop(), self)  # A ticket that stayed would be a cycle.

    def _start(self, exchange: Exchange, rows: Tensor) -> Tensor:
        """Returns an empty ticket, which orders autograd's two steps."""
        with current_runtime().timeline.span("messages", rows.device):
            self._transfers.append(exchange.start(rows).watch())
        return rows.new_empty(0)


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, owner: AsyncExchange) -> Tensor:
        ctx.owner = owner
        return owner._start(owner._exchange, rows)

    @staticmethod
    @first_order
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.owner._transfers.pop().wait(), None


class _Wait(Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, owner: AsyncExchange) -> Tensor:
        ctx.owner = owner
        return owner._transfers.pop().wait()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.owner._start(ctx.owner._exchange.transposed, grad), None
