"""A look-up, a backward pass and a step of Adam, on a table of embeddings."""

import tempfile
import time
from collections.abc import Callable

import torch

import halograph as hg
from benchmarks.contenders.job import Job
from benchmarks.contenders.training import read

WIDTH, IDS = 128, 65_536


def descend(ids: torch.Tensor, grad: torch.Tensor, table, optimizer) -> None:
    optimizer.zero_grad()
    table(ids).backward(grad)
    optimizer.step()


class Step(Job):
    """The table has a row for each node."""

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
        descend(self.ids, self.grad, self.table, self.optimizer)


class Sharded(Step):
    def load(self) -> None:
        self.table = hg.ShardedEmbedding(self.rows, WIDTH)
        self.optimizer = hg.optim.SparseAdam(self.table)


class Torch(Step):
    def load(self) -> None:
        self.table = torch.nn.Embedding(self.rows, WIDTH, sparse=True)
        self.optimizer = torch.optim.SparseAdam(self.table.parameters())


class OnCard(Job):
    """Twenty steps on a table that is kept where the worker's memory allows. Row i is asked for in
    proportion to 1 / i^`skew`, after a shuffle."""

    def __init__(self, inputs: dict, device: str, rows: int, skew: float) -> None:
        torch.manual_seed(0)
        self.table = hg.ShardedEmbedding(rows, WIDTH)
        self.optimizer = hg.optim.SparseAdam(self.table)
        self.grad = torch.randn(IDS, WIDTH, device=hg.device())
        self._chances = torch.arange(1.0, rows + 1, dtype=torch.float64)[torch.randperm(rows)]
        self._chances = self._chances.pow(-skew).to(hg.device())
        self.rest()

    def step(self) -> None:
        for ids, coming in zip(self.ids, self.ids.roll(-1, 0), strict=True):
            self.optimizer.zero_grad()
            rows = self.table(ids)
            self.table.prefetch(coming)
            rows.backward(self.grad)
            self.optimizer.step()

    def rest(self) -> dict[str, float]:
        self.ids = self._chances.multinomial(20 * IDS, replacement=True).view(20, IDS)
        return {"Share on the card": self.table._choice.share}


class InFiles(Job):
    """Train, save and resume a table under --work, whose disk needs room for it twice."""

    def __init__(self, inputs: dict, device: str, rows: int) -> None:
        self.work, self.rows = inputs["work"], rows
        self.figures = {"With Adam's state, GB": 3 * 4 * WIDTH * rows / 1e9}

    def step(self) -> None:
        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            objects = self._timed("Making", self._make, folder)
            self._train(objects, "Step 1", "Step 2", "Step 3")
            self._timed("Saving", hg.save, f"{folder}/checkpoint", **objects)
            unbroken = self._train(objects, "Step 4")
            objects.clear()
            objects |= self._make(folder)
            self._timed("Loading", hg.load, f"{folder}/checkpoint", **objects)
            if not torch.equal(self._train(objects, "Step 4, resumed"), unbroken):
                raise RuntimeError("The resumed table differs from the unbroken one.")

    def rest(self) -> dict[str, float]:
        return self.figures

    def _make(self, folder: str) -> dict:
        table = hg.ShardedEmbedding(self.rows, WIDTH, storage=folder)
        return {"table": table, "optimizer": hg.optim.SparseAdam(table)}

    def _train(self, objects: dict, *steps: str) -> torch.Tensor:
        """Each step is on distinct rows from all over the table. Gives a sample of the result."""
        torch.manual_seed(0)
        grad, stride = torch.randn(IDS, WIDTH), self.rows // IDS
        for name in steps:
            ids = torch.randperm(IDS) * stride + torch.randint(stride, (IDS,))
            self._timed(name, descend, ids, grad, **objects)
        return objects["table"](torch.arange(0, self.rows, 101)).detach()

    def _timed(self, what: str, function: Callable, *args, **options) -> object:
        start = time.perf_counter()
        result = function(*args, **options)
        self.figures[f"{what}, s"] = time.perf_counter() - start
        return result
