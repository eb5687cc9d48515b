"""`embed` on a card: the CPU's draws and results, in steps that the host does not wait for."""

import numpy as np
import pytest
import torch
from table_rows import whole

import halograph as hg
from halograph.homes import choice, tiers
from halograph.homes.choice import Home, Room
from halograph.kernels.draws.walk import pairs_of, walk
from halograph.kernels.ops.gather import Tiered
from halograph.kernels.ops.skip_gram import Edges, random_walks, walk_pairs
from halograph.runs.embed_settings import EmbedSettings
from halograph.tasks.embed import filtered
from halograph.tasks.embed.triples import TriplesTask
from halograph.tasks.embed.walks import WalksTask
from halograph.tasks.jobs import Training

pytestmark = [
    pytest.mark.device,
    pytest.mark.usefixtures("card"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]
TRIPLES = {"batch_size": 17, "negatives": 5}
WALKS = {"batch_size": 12, "negatives": 2, "walk_length": 3, "window": 2}
RUNS = {
    "complex": TRIPLES | {"regularization": 0.3},
    "distmult": TRIPLES | {"loss": "adversarial"},
    "rotate": TRIPLES,
    "transe": TRIPLES | {"loss": "adversarial", "margin": 1.0},
    "deepwalk": WALKS,
    "node2vec": WALKS | {"p": 0.7, "q": 1.3, "dim": 32},
}


def random_graph(path, nodes, edges):
    """With dead ends, and edges that weigh nothing. All but four edges train."""
    rng, split = np.random.default_rng(0), np.append([1, 1, 2, 2], np.zeros(edges - 4, int))
    arrays = {"edge_type": rng.integers(nodes // 5, size=edges), "edge_split": split}
    weight = rng.integers(4, size=edges) / 3
    ends = rng.integers(nodes, size=(2, edges))
    return hg.build(path, ends, ids=list(rng.permutation(nodes)), edge_weight=weight, **arrays)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return random_graph(tmp_path_factory.mktemp("embed") / "store", 25, 39)


def task_of(graph, model, **options):
    torch.manual_seed(0)
    settings = EmbedSettings(model=model, **{"dim": 16} | RUNS[model] | options)
    return (WalksTask if settings.walks else TriplesTask)(Training(graph, settings, None))


def trained(graph, model, room=None):
    """The loss of an epoch, the vectors, the validation's score, and the homes."""
    with pytest.MonkeyPatch.context() as patch:
        if room:
            patch.setattr(choice, "free_room", lambda: room)
            patch.setattr(tiers, "PAGE_BITS", 2)
        task = task_of(graph, model)
        loss = task.trainer()()
    score = task.validate().metric if task.metric else 0
    return float(loss), whole(task.table).cpu().numpy(), score, task.homes()


@pytest.mark.parametrize(
    ("model", "workers", "home"),
    [
        ("complex", 1, Home.CARD),
        ("complex", 2, Home.CACHED),
        ("rotate", 1, Home.CARD),
        ("transe", 1, Home.CARD),
        ("node2vec", 1, Home.CACHED),
        ("deepwalk", 2, Home.CARD),
        pytest.param("distmult", 2, Home.CARD, marks=pytest.mark.long),
        pytest.param("complex", 1, Home.CACHED, marks=pytest.mark.long),
        pytest.param("node2vec", 2, Home.CACHED, marks=pytest.mark.long),
    ],
)
def test_an_epoch_gives_the_cpus_result(run, graph, model, workers, home):
    """Its last batch has one triple or walk, which leaves one of two workers none."""
    room = Room(390 if model == "complex" else 800, 2**20) if home is Home.CACHED else None
    *ours, homes = run(trained, graph, model, room, workers=workers)
    *theirs, _ = hg.launch(trained, graph, model, device="cpu")
    assert {name: each.home for name, each in homes.items()} == {"edges": home, "vectors": home}
    assert all(each.share > 0 for each in homes.values())
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def test_the_card_draws_the_hosts_triples_and_negatives(graph):
    def drawn(steps):
        for ids, kinds in ((step.ids.tolist(), step.kinds.tolist()) for step in steps):
            half = len(kinds) // 2
            triples = zip(ids, ids[half:], kinds, kinds[half:], strict=False)
            yield sorted(triples), sorted(ids[2 * half :])

    task = task_of(graph, "complex")
    triples = Tiered(task._training_triples().to(hg.device()))
    assert list(drawn(task._steps(3, 1, triples))) == list(drawn(task._steps(3, 1)))


@pytest.mark.parametrize(("weighted", "p", "q"), [(False, 1.0, 1.0), (True, 0.6, 1.7)])
def test_walks_and_pairs_are_the_cpus_bit_for_bit(weighted, p, q):
    rng = np.random.default_rng(0)
    joined = (rng.random((30, 30)) < 0.15) & (np.arange(30) % 9 > 0)[:, None]
    indptr, source = np.append(0, joined.sum(1).cumsum()), joined.nonzero()[1].astype(np.int32)
    weight = rng.normal(1, size=len(source) * weighted).clip(0).astype(np.float32)
    walks = walk(indptr, source, weight, np.arange(30), 5, p, q, 3**39)
    _, others, weights = pairs_of(walks, source, 30, 3, 3, 5**27)

    given = (indptr, source, weight, np.arange(30), [3**39, 5**27])
    indptr, source, weight, starts, keys = (torch.tensor(a, device=hg.device()) for a in given)
    edges = Edges(indptr, Tiered(source), Tiered(weight) if weighted else None)
    ours = random_walks.kernel(hg.device())(starts, edges, 5, p, q, keys[0])
    assert ours.tolist() == walks.tolist()
    found = [each.cpu() for each in walk_pairs.kernel(hg.device())(ours, edges, 3, 3, keys[1])]
    assert found[0][found[0] >= 0].tolist() == others.tolist()
    assert found[1][found[1] != 0].tolist() == weights.tolist()


def test_walks_keep_a_hubs_edges_on_the_card(tmp_path, monkeypatch):
    """Each node has eight edges in, and one in the middle of the store has 256 more."""
    sources = np.random.default_rng(0).integers(40, size=576)
    targets = np.append(np.arange(320) // 8, [20] * 256)
    task = task_of(hg.build(tmp_path / "store", np.stack([sources, targets])), "deepwalk")
    monkeypatch.setattr(choice, "free_room", lambda: Room(2300, 2**20))
    slots = task._move_in().edges.source.slots.cpu().numpy()
    firsts, hub = np.flatnonzero(slots >= 0) << tiers.PAGE_BITS, task.store.position[20]
    assert firsts.min() > 0
    assert (np.searchsorted(task.store.indptr, firsts, "right") - 1).tolist() == [hub] * 3


def warm_steps(machine, task):
    """The counts of a step that is replayed, and before them of one that is not."""
    trainer, seen = task.trainer(), []

    def between():
        seen.append(machine.counts.copy())
        if len(seen) == 4:
            trainer.steps.uncaptured = "it is being counted"
        if len(seen) == 5:
            raise StopIteration

    with pytest.raises(StopIteration):
        trainer(between)
    return [seen[4] - seen[3], seen[3] - seen[2]]


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        ("complex", (3, 6)),
        ("deepwalk", (2, 4)),
        pytest.param("rotate", (3, 6), marks=pytest.mark.long),
        pytest.param("complex", (256, 8192), marks=[pytest.mark.long, pytest.mark.timeout(900)]),
    ],
)
def test_a_warm_step_costs_the_host_the_same_at_any_size(
    machine, graph, tmp_path, monkeypatch, model, sizes
):
    if sizes[1] > 6:
        graph = random_graph(tmp_path / "store", 5000, 6 * sizes[1])
        # The interpreter's time goes by programs, and by hubs.
        monkeypatch.setattr("halograph.kernels.gpu.triples._BLOCK", 2**12)
        monkeypatch.setattr("halograph.kernels.csr.GPU_HUB_ENTRIES", 256)
    small, large = (warm_steps(machine, task_of(graph, model, batch_size=size)) for size in sizes)
    print(f"\n{model} at {sizes}, plain and replayed:", *map(dict, small + large), sep="\n")
    assert small[1] == large[1]
    assert large[1]["replays"] == 1
    assert [counts["read_backs"] + counts["waits"] for counts in small + large] == [0] * 4


def test_ranking_uploads_a_table_once(machine, graph, monkeypatch):
    monkeypatch.setattr(filtered, "QUERIES", 1)
    task = task_of(graph, "distmult", dim=1024, storage="host")
    before = machine.counts["bytes_up"]
    task.validate()
    rows = (machine.counts["bytes_up"] - before) / (4 * 1024)
    assert int(rows) == 25 + 4 * 2  # Each of the four queries also has its entity and its answer.
