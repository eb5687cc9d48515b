"""Reading a table whole, and batches of ids for it."""

import torch

import halograph as hg
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.embedding import streams

ROWS = 23


def whole(table, array=None):
    """On every worker: the weights, or an array of an optimizer's state."""
    array = table._weight if array is None else array
    rows = torch.cat([block.clone() for block in streams.read_out(table._storage, array)])
    return group.broadcast(rows.resize_(table.num_embeddings, array.size(1)))


def plain_twin(table, sparse=True):
    twin = torch.nn.Embedding.from_pretrained(whole(table), freeze=False, sparse=sparse)
    # Every worker trains it on the joined batch.
    current_worker().gradients.mark_synchronized(twin.weight)
    return twin


def batches(count):
    """With repeats, and never the last three rows. Some are too small for every worker."""
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randint(ROWS - 3, ((9, 1, 14)[i % 3],), generator=generator) for i in range(count)
    ]


def own_part(ids):
    return ids.tensor_split(hg.num_workers())[hg.rank()]
