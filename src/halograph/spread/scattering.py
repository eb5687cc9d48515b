"""torch's `scatter_reduce` and `scatter`, where entries and their targets have different holders.

Each worker reduces its entries into its own rows and a halo, and the halo's partial results go to
their owners. Only sums and products carry gradients so. A maximum or an assignment takes its value
one way, and its gradient from a sum of the entries that torch would give one.
"""

from typing import Any

import torch
from torch import Tensor

from halograph.sharded.addresses import Addresses
from halograph.spread.ids import expanded


class Scattering:
    """Entries [count, ...] go to the `places` [count, ...] among the rows of `addresses`.

    Every method is collective, and a `target` is [own rows, ...].
    """

    def __init__(self, addresses: Addresses, places: Tensor) -> None:
        self._addresses, self._places = addresses, places

    def reduce(self, target: Tensor, entries: Tensor, how: str, include_self: bool) -> Tensor:
        if how == "sum" and include_self:
            return target + self._combined(entries)
        counts = self._combined(self._places.new_ones(()).expand(entries.shape))
        if how in ("amax", "amin"):
            result = self._extreme(target, entries, how, include_self)
        elif how == "prod":
            result = self._combined(entries, "prod", 1)
            result = result * target if include_self else result
        else:
            result = self._combined(entries)
            result = result + target if include_self else result
        if how == "mean":
            rounding = None if target.is_floating_point() or target.is_complex() else "floor"
            result = result.div((counts + include_self).clamp(min=1), rounding_mode=rounding)
        return result.to(target.dtype).where(counts > 0, target)

    def assign(self, target: Tensor, entries: Tensor, order: Tensor) -> Tensor:
        """Of the entries for one place, the last in `order` [count, ...] stays, as on a CPU."""
        last = self._combined(order, "amax", -1)
        stays = order == self._read(last)
        result = self._combined(entries.detach().masked_fill(~stays, 0))
        if entries.requires_grad:  # torch gives the overwritten ones a gradient too.
            result = _WithGradientOf.apply(result, self._combined(entries))
        return result.where(last >= 0, target)

    def _extreme(self, target: Tensor, entries: Tensor, how: str, include_self: bool) -> Tensor:
        result = self._combined(entries.detach(), how, _neutral(entries.dtype, how))
        if include_self:
            result = (torch.maximum if how == "amax" else torch.minimum)(result, target.detach())
        if not torch.is_grad_enabled() or not (entries.requires_grad or target.requires_grad):
            return result
        # Ties share the gradient. torch counts the target among them even if it is not included.
        ties, target_ties = entries == self._read(result), target == result
        counts = self._combined(ties.long()) + target_ties
        sums = self._combined(entries.where(ties, 0)) + target.where(target_ties & include_self, 0)
        return _WithGradientOf.apply(result, sums / counts.clamp(min=1))

    def _combined(self, entries: Tensor, how: str = "sum", neutral: float = 0) -> Tensor:
        def reduce(rows: Tensor, places: Tensor, entries: Tensor) -> Tensor:
            places = expanded(places, 0, entries.shape) if places.dim() == 1 else places
            if how == "sum":  # It keeps no operand for the backward pass.
                return rows.scatter_add(0, places, entries)
            return rows.scatter_reduce(0, places, entries, how)

        count = self._addresses.num_own + self._addresses.num_halo
        start = entries.new_full((count, *entries.shape[1:]), neutral)
        return self._addresses.fold(reduce(start, self._places, entries), reduce)

    def _read(self, rows: Tensor) -> Tensor:
        return self._addresses.extend(rows, 0).gather(0, self._places)


def _neutral(dtype: torch.dtype, how: str) -> float:
    if dtype == torch.bool:
        return how == "amin"
    if dtype.is_floating_point:
        return torch.inf if how == "amin" else -torch.inf
    return torch.iinfo(dtype).max if how == "amin" else torch.iinfo(dtype).min


class _WithGradientOf(torch.autograd.Function):
    """The usual `value + other - other.detach()` would turn infinities into NaN."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, other: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
