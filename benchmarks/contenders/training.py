"""What all contenders that train share, on the whole graph or on batches."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contenders.job import Job

LEARNING_RATE = 0.01
# Of batches. A turn is a whole pass over its seeds, so nothing is prefetched off the clock.
NUM_NEIGHBORS = [15, 10, 5]  # From the seeds outwards.
BATCH_SIZE, WIDTH, DROPOUT = 1024, 128, 0.5


class Epoch(Job):
    """Forward, backward and a step of Adam, on the cross-entropy of the training nodes."""

    model: nn.Module

    def loss(self) -> Tensor:
        raise NotImplementedError

    def load(self) -> None:
        parameters = list(self.model.parameters())
        fused = parameters[0].is_cuda or None  # The fastest on a GPU.
        self.optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE, fused=fused)

    def step(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


def read(folder: str, *names: str) -> list[Tensor]:
    return [torch.from_numpy(np.load(f"{folder}/{name}.npy")) for name in names]


def count_classes(inputs: dict) -> int:
    return int(read(inputs["graph"], "y")[0].max()) + 1


def layer_sizes(features: int, width: int, classes: int, layers: int) -> list[tuple[int, int]]:
    return list(pairwise([features, *[width] * (layers - 1), classes]))


def read_nodes(inputs: dict, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """The features, the training nodes and their labels."""
    x, y, split = (array.to(device) for array in read(inputs["graph"], "x", "y", "split"))
    train = (split == 0).nonzero().flatten()
    return x, train, y[train]


def seeds(inputs: dict, batches: int | None) -> Tensor:
    """The first training nodes, whose ids are shuffled. All of them without `batches`."""
    train = (read(inputs["graph"], "split")[0] == 0).nonzero().flatten()
    return train[: batches and batches * BATCH_SIZE].to(torch.int64)
