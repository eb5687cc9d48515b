"""A built-in model's full-graph step, and what it may cost the host."""

from contextlib import contextmanager
from unittest import mock

import torch

import halograph as hg
from halograph.cluster.worker import current_worker
from halograph.models.catalog import MODELS
from halograph.runs.settings import Settings
from halograph.sharded.shard import LocalShard
from halograph.tasks.node import training_step
from halograph.tasks.objectives import Classes


def warm_step(graph, kind, objective=None):
    """On a worker: the step, which has run once, and will not be captured."""
    sizes = {"in_channels": 5, "hidden_channels": 8, "out_channels": 3, "num_layers": 2}
    weighted = graph._store.edges("edge_weight") is not None and MODELS[kind].takes_weights
    model = hg.parallelize(hg.NodeModel(kind, **sizes, dropout=0.5, weighted=weighted).double())
    step = training_step(model, LocalShard(graph._store), objective or Classes(None), Settings())
    step.steps.uncaptured = "its launches are counted"
    step()
    return step


@contextmanager
def never_waiting():
    """The host may not wait for its card, as it must to read anything back."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def counting_votes():
    """Gives a list that gains an item whenever a host waits for the other hosts."""
    votes, waiting = [], current_worker().group.waiting

    def counted(kind, carried):
        votes.extend([kind] if carried.is_cpu else [])
        return waiting(kind, carried)

    with mock.patch.object(current_worker().group, "waiting", counted):
        yield votes
