"""Arrays that are copied to their home a piece at a time, so that no worker holds them twice."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_PIECE_BYTES = 2**24


@dataclass(frozen=True)
class Pieces:
    """An array whose rows `read()` gives in order."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Iterator[np.ndarray]]
    mapped: np.ndarray | None = None  # All of it, if it is a read-only map of a file.

    @classmethod
    def of(cls, array: np.ndarray) -> "Pieces":
        def read() -> Iterator[np.ndarray]:
            return (array[rows] for rows in slices(len(array), array[:1].nbytes))

        is_mapped = isinstance(array.base, np.memmap)
        return cls(array.shape, array.dtype, read, array if is_mapped else None)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.from_numpy(np.empty(0, self.dtype)).dtype

    def to(self, device: torch.device) -> Tensor:
        out, first = torch.empty(self.shape, dtype=self.torch_dtype, device=device), 0
        for piece in self.read():
            # torch takes no read-only array.
            out[first : first + len(piece)] = torch.from_numpy(
                np.require(piece, self.dtype, ["C", "W"])
            )
            first += len(piece)
        return out


def slices(rows: int, row_bytes: int) -> Iterator[slice]:
    step = max(1, _PIECE_BYTES // max(1, row_bytes))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))
