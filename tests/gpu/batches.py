"""Giving a graph one of its three homes, and the CPU's batches to compare with."""

from contextlib import contextmanager
from unittest import mock

from halograph.cluster.worker import CPU, current_worker
from halograph.homes import choice
from halograph.homes.choice import Home, Room

# For `awkward_graph`. The second holds a part of its edges, and a part of its features.
ROOMS = {Home.CARD: Room(2**28, 0), Home.CACHED: Room(7400, 2**28), Home.FILES: Room(0, 0)}


def with_room_for(home):
    return mock.patch.object(choice, "free_room", return_value=ROOMS[home])


@contextmanager
def on_cpu():
    """This worker, with the same rank, but no card."""
    with mock.patch.object(current_worker(), "device", CPU):
        yield


def contents(batch):
    """All that a model can learn from a batch, on the host."""
    sample = batch.edge_index.sample
    found = batch.to_dict() | {"edge_index": batch.edge_index + 0, "degrees": sample["degrees"]}
    found["batch_size"] = int(batch.batch_size)  # torch compares no subclass of int.
    return {name: value.cpu() if hasattr(value, "cpu") else value for name, value in found.items()}
