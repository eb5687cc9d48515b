"""What all mini-batch contenders share. A turn is a whole pass over its seeds, so nothing that a
loader prefetches is made off the clock."""

import torch
from torch import Tensor

from benchmarks.contenders.job import read

NUM_NEIGHBORS = [15, 10, 5]  # From the seeds outwards.
BATCH_SIZE = 1024
WIDTH, DROPOUT = 128, 0.5


def seeds(inputs: dict, batches: int | None) -> Tensor:
    """The first training nodes, whose ids are shuffled. All of them without `batches`."""
    train = (read(inputs["graph"], "split")[0] == 0).nonzero().flatten()
    return train[: batches and batches * BATCH_SIZE].to(torch.int64)
