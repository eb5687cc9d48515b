"""Reading and adding to any rows, of which each that another worker holds travels once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from halograph.runtime import buffers
from halograph.sharded.exchange import Exchange
from halograph.sharded.tensor_cache import TensorCache


@dataclass(frozen=True)
class Addresses:
    """Where the rows that some ids name are: among this worker's own, or after them in a halo."""

    places: Tensor  # [ids]
    num_own: int
    served: Tensor  # The own rows that are in the halo of each worker, in turn.
    exchange: Exchange | None = None  # Of those rows. None if no worker has a halo.

    @property
    def num_halo(self) -> int:
        return 0 if self.exchange is None else sum(self.exchange.receive_counts)

    def to(self, device: torch.device) -> "Addresses":
        if device == self.places.device:
            return self
        places, served = self.places.to(device), self.served.to(device)
        return Addresses(places, self.num_own, served, self.exchange)

    def read(self, x: Tensor, dim: int, *, keep: bool = False) -> Tensor:
        """Collective and differentiable: from own rows along `dim`, a row for each id. To `keep`
        the halo of a constant spares its later transfers."""
        if self.exchange is None:
            return x.index_select(dim, self.places)
        if keep and not x.requires_grad:
            extended = self._kept.get(dim, [x], lambda: self.extend(x, dim))
            return extended.index_select(dim, self.places)
        rows = _Read.apply(x.movedim(dim, 0) if dim else x, self)
        return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format) if dim else rows

    def sums(self, terms: Tensor) -> Tensor:
        """Collective and differentiable: [ids, ...] to [own, ...], the transpose of `read`."""
        if self.exchange is None:
            return _sums(self.num_own, self.places, terms)
        return _Add.apply(terms, self)

    def extend(self, x: Tensor, dim: int) -> Tensor:
        """Collective and differentiable: own rows along `dim`, and then the halo's."""
        if self.exchange is None:
            return x
        halo = self.exchange(x.movedim(dim, 0).index_select(0, self.served))
        return torch.cat([x, halo.movedim(0, dim)], dim)

    def fold(self, partial: Tensor, reduce: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Tensor:
        """Collective and differentiable: [own + halo, ...] to [own, ...], by
        `reduce(own rows, places among them, the others' partial results for those)`."""
        if self.exchange is None:
            return partial
        own, halo = partial.split([self.num_own, self.num_halo])
        return reduce(own, self.served, self.exchange.transposed(halo))

    @cached_property
    def _kept(self) -> TensorCache:
        return TensorCache()

    @cached_property
    @torch.inference_mode(False)
    def apart(self) -> tuple[Tensor, Tensor, Tensor]:
        """`places` with a stand-in for the halo's, the ids that name the halo, and where in it."""
        cut = (self.places >= self.num_own).nonzero().flatten()
        return self.places.index_fill(0, cut, 0), cut, self.places[cut] - self.num_own


def _sums(count: int, places: Tensor, terms: Tensor) -> Tensor:
    out = buffers.empty((count, *terms.shape[1:]), terms.dtype, terms.device)
    return out.zero_().index_add_(0, places, terms)


class _Read(torch.autograd.Function):
    """[own, ...] to [ids, ...]. The halo travels while the own rows are read."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, addresses: Addresses) -> Tensor:
        assert addresses.exchange is not None
        ctx.addresses, (own, cut, in_halo) = addresses, addresses.apart
        transfer = addresses.exchange.start(x.index_select(0, addresses.served)).watch()
        out = buffers.empty((len(own), *x.shape[1:]), x.dtype, x.device)
        if len(x):
            torch.index_select(x, 0, own, out=out)
        return out.index_copy_(0, cut, transfer.wait().index_select(0, in_halo))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Add.apply(grad, ctx.addresses), None


class _Add(torch.autograd.Function):
    """The transpose of `_Read`. The halo's sums travel while the own rows' are made."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, addresses: Addresses) -> Tensor:
        assert addresses.exchange is not None
        ctx.addresses, (_, cut, in_halo) = addresses, addresses.apart
        num_own, num_halo = addresses.num_own, addresses.num_halo
        halo = _sums(num_halo, in_halo, terms.index_select(0, cut))
        transfer = addresses.exchange.transposed.start(halo).watch()
        out = _sums(num_own + num_halo, addresses.places, terms)
        out.resize_(num_own, *terms.shape[1:])  # A view could not be changed in place later.
        return out.index_add_(0, addresses.served, transfer.wait())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Read.apply(grad, ctx.addresses), None
