"""A look-up, a backward pass and a step of Adam, on a table with a row for each node."""

import torch

import halograph as hg
from benchmarks.contenders.job import Job, read

WIDTH, IDS = 128, 65_536


class Step(Job):
    table: torch.nn.Module
    optimizer: torch.optim.Optimizer

    def __init__(self, inputs: dict, device: str) -> None:
        self.rows = len(read(inputs["graph"], "y")[0])
        self.grad = torch.randn(min(IDS, self.rows), WIDTH)
        self.generator = torch.Generator().manual_seed(0)
        self.rest()

    def rest(self) -> None:
        self.ids = torch.randperm(self.rows, generator=self.generator)[:IDS]

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.table(self.ids).backward(self.grad)
        self.optimizer.step()


class Sharded(Step):
    def load(self) -> None:
        self.table = hg.ShardedEmbedding(self.rows, WIDTH)
        self.optimizer = hg.optim.SparseAdam(self.table)


class Torch(Step):
    def load(self) -> None:
        self.table = torch.nn.Embedding(self.rows, WIDTH, sparse=True)
        self.optimizer = torch.optim.SparseAdam(self.table.parameters())
