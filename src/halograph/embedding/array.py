"""One worker's rows of a table, or of an array of its optimizer's state."""

import mmap

import torch
from torch import Tensor

from halograph.kernels.ops.gather import Tiered


class Array:
    """[own rows, width]. It stays the same object when its rows move to another home.

    Steps use its `tiers`. Indexing is for all else, and may wait for the card.
    """

    def __init__(self, tiers: Tiered, mapping: mmap.mmap | None = None) -> None:
        self.tiers, self.mapping = tiers, mapping  # That of its file, if it has one.
        self.width, self.dtype = tiers.width, tiers.dtype
        self.row_bytes = self.width * self.dtype.itemsize

    def __len__(self) -> int:
        return self.tiers.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        """A view, or a copy on the host if the rows have two homes."""
        card, host, slots, _ = self.tiers
        if host is None or slots is None:
            return card[rows]
        slot = _once_settled(slots, rows)
        values, is_hot = host[rows].clone(), slot >= 0
        values[is_hot] = card[slot[is_hot]].cpu()
        return values

    def __setitem__(self, rows: slice | Tensor, values: Tensor) -> None:
        """`rows` that are a tensor are distinct, and on the host."""
        card, host, slots, _ = self.tiers
        if host is None or slots is None:
            card[rows] = values if isinstance(rows, slice) else values.to(card.device)
            return
        slot = _once_settled(slots, rows)
        host[rows], is_hot = values.cpu(), slot >= 0
        card[slot[is_hot]] = host[rows][is_hot].to(card.device)


def _once_settled(slots: Tensor, rows: slice | Tensor) -> Tensor:
    """slots[rows] on the host, once no stream is moving or changing any row."""
    torch.cuda.synchronize(slots.device)
    return slots[rows].cpu()
