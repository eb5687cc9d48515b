"""The operand and the checksum that all sparse products share."""

import numpy as np
import torch
from torch import Tensor

from benchmarks.contenders.job import Job


class Product(Job):
    """The unweighted sum over each node's neighbours."""

    nodes: int
    device: str

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def scatter(self, x: Tensor) -> Tensor:
        return x.to(self.device)

    def gather(self, y: Tensor) -> Tensor:
        return y

    def load(self, width: int) -> None:
        self.x = None  # Frees the last row's operand first.
        self.x = self.scatter(_integers(0, self.nodes, width).float())

    def step(self) -> None:
        self.multiply(self.x)

    def checksum(self) -> int:
        """Random weights make it sensitive to the order of rows and of columns."""
        y = self.gather(self.multiply(self.x)).cpu()
        by_row = y @ (2 * _integers(1, y.shape[1]).float() + 1)
        return int(by_row.long() @ (2 * _integers(2, len(y)).long() + 1))


def _integers(seed: int, *shape: int) -> Tensor:
    """Sums of small integers are exact in any order, so checksums need no tolerance."""
    return torch.from_numpy(np.random.default_rng(seed).integers(-4, 5, shape, dtype=np.int8))
