"""What all sparse products share, and PyTorch's own, on the graph in the user's order."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contenders.job import Job
from benchmarks.contenders.training import read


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

    def facts(self) -> dict:
        """Random weights make the checksum sensitive to the order of rows and of columns."""
        y = self.gather(self.multiply(self.x)).cpu()
        by_row = y @ (2 * _integers(1, y.shape[1]).float() + 1)
        return {"checksum": int(by_row.long() @ (2 * _integers(2, len(y)).long() + 1))}


def _integers(seed: int, *shape: int) -> Tensor:
    """Sums of small integers are exact in any order, so checksums need no tolerance."""
    return torch.from_numpy(np.random.default_rng(seed).integers(-4, 5, shape, dtype=np.int8))


class TorchProduct(Product):
    def __init__(self, inputs: dict, device: str, index_dtype: str = "int32") -> None:
        arrays = read(inputs["csr"], "indptr", "indices")
        self.indptr, self.indices = (a.to(device, getattr(torch, index_dtype)) for a in arrays)
        self.nodes, self.device = len(self.indptr) - 1, device


class EmbeddingBag(TorchProduct):
    def multiply(self, x: Tensor) -> Tensor:
        return F.embedding_bag(self.indices, x, self.indptr, mode="sum", include_last_offset=True)


class Csr(TorchProduct):
    def __init__(self, inputs: dict, device: str, index_dtype: str = "int32") -> None:
        super().__init__(inputs, device, index_dtype)
        arrays = (self.indptr, self.indices, torch.ones(len(self.indices), device=device))
        self.a = torch.sparse_csr_tensor(*arrays, (self.nodes,) * 2, device=device)

    def multiply(self, x: Tensor) -> Tensor:
        return self.a @ x


class CsrInPlace(Csr):
    """The library's product alone: `a @ x` also fills a result with zeros, and copies it."""

    def load(self, width: int) -> None:
        super().load(width)
        self.out = torch.zeros_like(self.x)

    def multiply(self, x: Tensor) -> Tensor:
        return torch.addmm(self.out, self.a, x, beta=0, out=self.out)
