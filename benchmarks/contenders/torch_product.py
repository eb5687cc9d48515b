"""PyTorch's ready-made sparse products, on the graph in the user's order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.contenders.job import read
from benchmarks.contenders.product import Product


class EmbeddingBag(Product):
    def __init__(self, inputs: dict, device: str, index_dtype: str = "int32") -> None:
        self.indptr, self.indices = _read_csr(inputs, device, index_dtype)
        self.nodes, self.device = len(self.indptr) - 1, device

    def multiply(self, x: Tensor) -> Tensor:
        return F.embedding_bag(self.indices, x, self.indptr, mode="sum", include_last_offset=True)


class Csr(Product):
    def __init__(self, inputs: dict, device: str, index_dtype: str = "int32") -> None:
        indptr, indices = _read_csr(inputs, device, index_dtype)
        self.nodes, self.device = len(indptr) - 1, device
        ones = torch.ones(len(indices), device=device)
        self.a = torch.sparse_csr_tensor(indptr, indices, ones, (self.nodes,) * 2, device=device)

    def multiply(self, x: Tensor) -> Tensor:
        return self.a @ x


class CsrInPlace(Csr):
    """The library's product alone: `a @ x` also fills a result with zeros, and copies it."""

    def load(self, width: int) -> None:
        super().load(width)
        self.out = torch.zeros_like(self.x)

    def multiply(self, x: Tensor) -> Tensor:
        return torch.addmm(self.out, self.a, x, beta=0, out=self.out)


def _read_csr(inputs: dict, device: str, index_dtype: str) -> list[Tensor]:
    arrays = read(inputs["csr"], "indptr", "indices")
    return [array.to(device, getattr(torch, index_dtype)) for array in arrays]
