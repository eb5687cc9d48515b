"""Halograph's sparse product."""

import numpy as np
import scipy.sparse
from torch import Tensor

from benchmarks.contenders.product import Product
from benchmarks.contenders.training import read
from halograph import ShardedMatrix
from halograph.partition import blocks


class Sharded(Product):
    def __init__(self, inputs: dict, device: str) -> None:
        indptr, indices = (array.numpy() for array in read(inputs["csr"], "indptr", "indices"))
        self.nodes = len(indptr) - 1
        ones = np.ones(len(indices), np.float32)
        self.a = ShardedMatrix(scipy.sparse.csr_array((ones, indices, indptr), (self.nodes,) * 2))

    def facts(self) -> dict:
        return super().facts() | {"partitioner": blocks.partitioner()}

    def multiply(self, x: Tensor) -> Tensor:
        return self.a @ x

    def scatter(self, x: Tensor) -> Tensor:
        return self.a.scatter(x)

    def gather(self, y: Tensor) -> Tensor:
        return self.a.gather(y)
