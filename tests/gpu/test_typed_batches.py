"""A card's typed and timed samples are the CPU's, wherever the graph lives."""

from unittest import mock

import numpy as np
import pytest
import torch
from gpu.batches import on_cpu
from sampling import shop
from torch_geometric.data import HeteroData

import halograph as hg
from halograph.homes import choice
from halograph.homes.choice import Home, Room
from halograph.sampling import batch, typed_on_device
from halograph.sampling.sampler import Sampler
from halograph.sampling.seed_loader import SeedLoader
from halograph.store.format import Store
from halograph.store.sets import ALWAYS, FOREVER

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("card")]

TABLES = shop.tables(0)
ROOMS = {Home.CARD: Room(2**28, 0), Home.CACHED: Room(5600, 2**28), Home.FILES: Room(0, 0)}
# Orders at their own times, an item at several, and customers, one of them twice.
SEEDS = np.array([8, 9, 10, 11, 2, 2, 2, 58, 59, 59, 60])
TIMES = np.array([*TABLES["order"]["time"][:4], 3, 9, FOREVER, ALWAYS, 8, 8, 11])
OPTIONS = {
    "untimed": {"num_neighbors": [2, 1]},
    "strict": {"num_neighbors": [[2, 0, 1, -1, 3, 1, 1, 0, 2], 1], "times": TIMES, "strict": True},
    "latest": {"num_neighbors": [2], "times": TIMES, "latest": True, "shuffle": True},
}
NAMES = ["n_id", "e_id", "node_type", "edge_type", "degrees", "set_degrees", "visible"]
NAMES += ["seed_time", "time", "age", "key", "edge_age", "edge_key"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return shop.build(tmp_path_factory.mktemp("typed") / "store", TABLES, "date").path


def contents(sample, given):
    found = {name: array for name in NAMES if (array := sample.array(name)) is not None}
    found |= batch.arrays_of(sample, features=True) | given
    for number, hop in enumerate(sample.hops):
        found |= {f"indptr {number}": hop.indptr, f"source {number}": hop.source}
    sizes = [sample.num_nodes, *sample.set_sizes, [hop.fanout or 0 for hop in sample.hops]]
    return {name: array.cpu() for name, array in found.items()}, sizes


def loader_in(home, path, seeds=SEEDS, **options):
    with mock.patch.object(choice, "free_room", return_value=ROOMS[home]):
        return SeedLoader(Sampler(Store(path)), seeds, **{"batch_size": 10} | options)


def assert_as_on_the_cpu(home, path, **options):
    with on_cpu():
        expected = [contents(*each) for each in loader_in(home, path, **options)._batches(1, 0)]
    loader = loader_in(home, path, **options)
    found = [contents(*each) for each in loader._batches(1, 0)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    homes = loader._sampler and loader._sampler.resident.homes
    assert ({each.home for each in homes.values()} if homes else {Home.FILES}) == {home}


@pytest.mark.parametrize(
    ("home", "workers"),
    [(Home.CARD, 1), (Home.CACHED, 2), (Home.FILES, 1)],
    ids=["card", "cached", "files"],
)
def test_samples_equal_the_cpus_bit_for_bit(run, path, home, workers):
    def check():  # Of two workers, one has no seed of the last batch.
        for options in OPTIONS.values():
            assert_as_on_the_cpu(home, path, **options)

    run(check, workers=workers)


def test_a_sample_reads_back_once_and_once_more_for_a_hop_without_a_useful_bound(
    path, machine, monkeypatch
):
    def read_backs():
        loader = loader_in(Home.CARD, path, **OPTIONS["strict"])
        batches = loader._batches(0, 0)
        next(batches)  # It checks the kernels.
        before = machine.counts["read_backs"]
        next(batches)
        return machine.counts["read_backs"] - before

    assert read_backs() == 1
    monkeypatch.setattr(typed_on_device, "_MOST_PADDED", 0)
    assert read_backs() == 3
    assert_as_on_the_cpu(Home.CARD, path, **OPTIONS["strict"])


@pytest.mark.parametrize("edge_sets", [0, 1])
def test_a_graph_without_edges_gives_its_seeds(tmp_path, edge_sets):
    data = HeteroData(
        user={"x": torch.eye(3), "time": torch.arange(3)}, none={"x": torch.eye(0, 2)}
    )
    if edge_sets:
        data["none", "to", "user"].edge_index = torch.empty(2, 0, dtype=torch.int64)
    path, seeds = hg.build(tmp_path / "store", data).path, np.arange(3)
    assert_as_on_the_cpu(Home.CARD, path, seeds=seeds, times=seeds, num_neighbors=[2])
