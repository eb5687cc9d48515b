"""A batch of links on a card has the CPU's pairs, negatives and barred edges."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from gpu.batches import with_room_for
from gpu.steps import never_waiting
from reference import assert_equal, awkward_graph

import halograph as hg
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.homes import choice, tiers
from halograph.homes.choice import Home, Room
from halograph.kernels.ops.negatives import negatives
from halograph.runs.settings import Settings
from halograph.sampling import requests
from halograph.sampling.device_links import device_links
from halograph.sampling.resident import resident_of
from halograph.sampling.sources import open_source, prepare_both_ways
from halograph.splits.negatives import BOTH_ENDS, EITHER_END, TARGET
from halograph.splits.nodes import Split
from halograph.tasks.jobs import Training
from halograph.tasks.link import LinkTask

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("card")]


def edges_of(kind):
    """Dense enough that many a first try is an edge. Some edges are there twice."""
    rng = np.random.default_rng(0)
    edges = rng.integers(20, size=(2, 70))
    return {
        "directed": edges,
        "ascending": np.sort(edges, axis=0),
        "bipartite": np.stack([edges[0] % 8, 8 + edges[1] % 12]),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "ends", "is_scored", "both_ways", "card_bytes"),
    [
        ("directed", EITHER_END, False, True, 10**6),
        ("bipartite", TARGET, False, False, 820),
        ("ascending", BOTH_ENDS, True, False, 10**6),
    ],
)
def test_links_equal_the_hosts(tmp_path, kind, ends, is_scored, both_ways, card_bytes):
    source, split = open_source(hg.build(tmp_path / "store", edges_of(kind)), None, 1), Split(2)
    if both_ways:
        prepare_both_ways(source)
    with (
        mock.patch.object(choice, "free_room", return_value=Room(card_bytes, 10**6)),
        mock.patch.object(tiers, "PAGE_BITS", 2),
    ):
        resident = resident_of(source, split, both_ways, lambda: ())
        links = device_links(source, resident, split, both_ways, 0, 3, is_scored, ends)
    assert (resident.source.slots is None) == (card_bytes == 10**6)
    numbers, own, key = np.random.default_rng(1).integers(40, size=25), slice(5, 25), 2**62 + 5
    step = links.draw(group.to_device(numbers), own, group.to_device(np.array([key])))

    pairs = source.ask(requests.Links(0, split, numbers))["pairs"]
    request = requests.Negatives(pairs[:, own], numbers[own], 3, key, split, ends, is_scored)
    nodes = np.hstack([pairs[:, own], source.ask(request)["negatives"].reshape(2, -1)])
    assert np.array_equal(step.seeds[step.places].cpu(), nodes)
    assert np.array_equal(step.seeds[: int(step.num_seeds)].cpu(), np.unique(nodes))

    n_id = source.store.n_id
    every = source.ask(requests.Neighbourhood(n_id, [-1], 0, split=split, both_ways=both_ways))
    joined = {frozenset(pair) for pair in pairs.T}
    ends_of = zip(n_id[every["source"]], np.repeat(n_id, every["counts"]), strict=True)
    barred = [edge for edge, pair in enumerate(ends_of) if frozenset(pair) in joined]
    assert torch.cat([torch.arange(*run) for run in step.barred.T.tolist()]).tolist() == barred
    assert (step.barred.diff() >= 0).all()


def test_the_host_draws_the_links_if_a_kernel_fails_its_check(tmp_path):
    graph = hg.build(tmp_path / "store", edges_of("directed"))
    with mock.patch.object(negatives, "has_kernel", return_value=False):
        loader = hg.LinkNeighborLoader(graph, num_neighbors=[2], batch_size=8)
    with mock.patch.object(negatives, "reference", side_effect=AssertionError):
        assert len(next(iter(loader)).edge_label) == 16
    assert not current_worker().residents


def test_a_split_without_links_needs_no_room(tmp_path):
    graph = hg.build(tmp_path / "store", edges_of("directed"))
    options = {"num_neighbors": [2], "batch_size": 8, "edges": np.empty((2, 0), int)}
    first = hg.LinkNeighborLoader(graph, **options)
    with mock.patch.object(choice, "free_room", return_value=Room(0, 10**6)):
        assert [*first] == [*hg.LinkNeighborLoader(graph, **options)] == []


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    ("home", "workers"), [(Home.CACHED, 1), pytest.param(Home.CARD, 2, marks=pytest.mark.long)]
)
def test_a_sampled_step_gives_the_cpus_weights_and_stays_on_the_card(run, tmp_path, home, workers):
    path = hg.build(tmp_path / "store", awkward_graph()).path
    settings = Settings(task="link", model="sage", hidden=4, num_neighbors="2,2", batch_size=500)

    def train():
        with with_room_for(home):
            task = LinkTask(Training(hg.open(path), settings, None))
            epoch = task.trainer()
        losses = [epoch()]
        with never_waiting() if hg.device().type != "cpu" else nullcontext():
            losses.append(epoch())
        losses.append(epoch())
        weights = [weight.detach().cpu() for weight in task.model.parameters()]
        return torch.stack(losses).cpu(), weights, epoch.steps.describe(), task.homes()

    *found, outcome, homes = run(train, workers=workers)
    assert_equal(found, hg.launch(train, device="cpu")[:2], 1e-7)
    assert (outcome, homes["features"].home) == ("captured", home)
