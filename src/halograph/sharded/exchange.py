"""The row exchange: the one way in which rows cross workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.cluster.communicator import Transfer, host_tensor
from halograph.cluster.worker import current_worker
from halograph.runtime import buffers


@dataclass(frozen=True)
class Exchange:
    """Sends runs of rows to each worker in turn. Its backward pass is its transpose."""

    send_counts: Sequence[int]
    receive_counts: Sequence[int]

    @classmethod
    def sending(cls, counts: Sequence[int]) -> "Exchange":
        """Collective: tell each worker how many rows to expect."""
        one_each = [1] * group.num_workers()
        return cls(counts, cls(one_each, one_each)(host_tensor(counts)).tolist())

    @property
    def transposed(self) -> "Exchange":
        return Exchange(self.receive_counts, self.send_counts)

    def start(self, rows: Tensor, out: Tensor | None = None) -> Transfer:
        """Send in the background, outside autograd."""
        assert len(rows) == sum(self.send_counts)
        shape = (sum(self.receive_counts), *rows.shape[1:])
        out = buffers.empty(shape, rows.dtype, rows.device) if out is None else out
        return group.all_to_all(rows, self.send_counts, out, self.receive_counts)

    def __call__(self, rows: Tensor) -> Tensor:
        return _Exchange.apply(rows, self)

    def of_array(self, rows: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(rows)).numpy()


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return exchange.start(rows).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        current_worker().gradients.note_joint_loss()
        return ctx.exchange.transposed(grad), None
