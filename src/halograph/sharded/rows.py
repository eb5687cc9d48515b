"""Between a whole matrix in the user's order, and each worker's rows of it."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.runtime import buffers
from halograph.sharded.exchange import Exchange

Indices = Tensor | np.ndarray | Sequence[int]


class Rows:
    """This worker holds rows `index` of `total`, and every row has one holder."""

    def __init__(
        self, index: np.ndarray | Tensor, total: int, noun: str, keys: Tensor | None = None
    ) -> None:
        """A tensor is on the device already."""
        if not isinstance(index, Tensor):
            index = group.to_device(np.require(index, np.int64, ["C", "W"]))
        self.index, self.total, self._noun = index.long(), total, noun
        self._keys = keys

    def __len__(self) -> int:
        return len(self.index)

    @property
    def keys(self) -> Tensor:
        """[rows]: what dropout knows each by. In a timed sample, later rows change no key."""
        return self.index if self._keys is None else self._keys

    def part(self, rows: slice | Tensor) -> "Rows":
        """Some of these."""
        part = copy.copy(self)
        part.index = self.index[rows]
        part._keys = None if self._keys is None else self._keys[rows]
        return part

    def scatter(self, whole: Tensor | np.ndarray) -> Tensor:
        """[total, ...], the same on all workers, to [own, ...]."""
        if not isinstance(whole, Tensor):
            whole = np.asanyarray(whole)
        if whole.ndim == 0 or len(whole) != self.total:
            raise HalographError(
                f"scatter takes one row per {self._noun}, {self.total:,} in all, but got shape "
                f"{list(whole.shape)}. Pass the whole tensor, the same on every worker."
            )
        if isinstance(whole, np.ndarray):  # Possibly a map of a file: read only our rows.
            whole = torch.from_numpy(np.asarray(whole[self.index.cpu().numpy()]))
            return buffers.empty(whole.shape, whole.dtype, self.index.device).copy_(whole)
        current_worker().gradients.mark_synchronized(whole)
        return _Scatter.apply(whole, self)

    def gather(self, rows: Tensor) -> Tensor:
        """Collective: [own, ...] to [total, ...] on every worker."""
        self.check(rows, "gather")
        exchange, order = self._to_everyone
        if group.num_workers() > 1:
            # Not `cat`, whose backward pass cuts an empty vector off from second derivatives.
            rows = exchange(rows.repeat(group.num_workers(), *[1] * (rows.dim() - 1)))
        return rows.index_select(0, order.to(rows.device))

    def check(self, rows: Tensor, taker: str) -> None:
        """Refuse what is not this worker's rows. If they are trainable, see to their gradient."""
        if not isinstance(rows, Tensor) or rows.dim() == 0 or len(rows) != len(self):
            got = f"shape {list(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
            raise HalographError(
                f"{taker} takes a tensor of this worker's {len(self):,} rows, one per "
                f"{self._noun}, but got {got}. Use scatter() to take them from a whole tensor."
            )
        current_worker().gradients.mark_sharded(rows)

    @cached_property
    @torch.inference_mode(False)
    def _to_everyone(self) -> tuple[Exchange, Tensor]:
        exchange = Exchange.sending([len(self)] * group.num_workers())
        arrived = exchange(self.index.repeat(group.num_workers()))
        order = torch.empty_like(arrived)
        order[arrived] = torch.arange(self.total, device=order.device)
        return exchange, order


def flat_indices(indices: Tensor, count: int, rule: str) -> np.ndarray:
    """[indices.numel()], checked to be among `count` rows. A refusal begins with `rule`."""
    flat = indices.flatten().cpu().numpy()
    if flat.size and (flat.dtype.kind not in "iu" or flat.min() < 0 or flat.max() >= count):
        raise HalographError(
            f"{rule} from 0 to {count - 1:,}, but got {flat.dtype} values from {flat.min()} to "
            f"{flat.max()}."
        )
    return flat.astype(np.int64)


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, rows: Rows) -> Tensor:
        ctx.rows, ctx.device = rows, whole.device
        out = buffers.empty((len(rows), *whole.shape[1:]), whole.dtype, whole.device)
        return torch.index_select(whole, 0, rows.index.to(whole.device), out=out).to(group.device())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # Every worker gets the true gradient, which averaging further up leaves as it is.
        return (ctx.rows.gather(grad) / group.num_workers()).to(ctx.device), None
