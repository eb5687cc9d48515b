"""Reading a table whole, and batches of ids for it."""

import torch
from reference import assert_equal

import halograph as hg
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.embedding import streams

ROWS = 23


class RowWise(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (weight,), lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        grad, state = weight.grad.to_dense(), self.state[weight]
        state["sum"] = state.get("sum", 0) + grad.square().mean(1, keepdim=True)
        weight -= lr * grad / (state["sum"].sqrt() + 1e-10)


OPTIMIZERS = {
    "SparseAdam": (torch.optim.SparseAdam, {"betas": (0.8, 0.9)}),
    "Adagrad": (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    "SGD": (torch.optim.SGD, {}),
    "RowWiseAdagrad": (RowWise, {}),
}


def whole(table, array=None):
    """On every worker: the weights, or an array of an optimizer's state."""
    array = table._weight if array is None else array
    rows = torch.cat([block.clone() for block in streams.read_out(table._storage, array)])
    return group.broadcast(rows.resize_(table.num_embeddings, array.width))


def plain_twin(table, sparse=True):
    twin = torch.nn.Embedding.from_pretrained(whole(table), freeze=False, sparse=sparse)
    # Every worker trains it on the joined batch.
    current_worker().gradients.mark_synchronized(twin.weight)
    return twin


def assert_same(table, optimizer, plain, plain_optimizer):
    """The weights, and all state."""
    ours, theirs = optimizer._arrays[table], plain_optimizer.state[plain.weight]
    assert_equal(whole(table), plain.weight.detach())
    assert set(ours) == set(theirs) - {"step", "momentum_buffer"}
    for key, rows in ours.items():
        assert_equal(whole(table, rows), theirs[key])


def batches(count):
    """With repeats, and never the last three rows. Some are too small for every worker."""
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randint(ROWS - 3, ((9, 1, 14)[i % 3],), generator=generator) for i in range(count)
    ]


def own_part(ids):
    return ids.tensor_split(hg.num_workers())[hg.rank()]
