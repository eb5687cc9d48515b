"""What a run holds out reaches neither its own training nor a later run's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.stats import rankdata
from summaries import summary_of

import halograph as hg
from halograph.runs.embed_settings import EmbedSettings
from halograph.runs.settings import Settings
from halograph.runs.split_record import SplitRecord
from halograph.sampling.address import Address
from halograph.sampling.sampler import Sampler
from halograph.sampling.service import Service
from halograph.splits import keys

RANDOM = np.random.default_rng(0)
EDGES = np.stack(np.nonzero(np.triu(RANDOM.random((40, 40)) < 0.3, 1)))
SPLIT = RANDOM.choice(3, EDGES.shape[1], p=[0.6, 0.2, 0.2])
LINK = ["--task", "link", "--hidden", 4, "--embed-dim", 2, "--epochs", 3]
EMBED = ["--dim", 2, "--epochs", 2, "--negatives", 4]
TESTS = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def sizes(run):
    return [part["edges"] for part in summary(run)["splits"].values()]


def column(run, name="embedding", file="embeddings"):
    table = pq.read_table(f"{run}/{file}.parquet").to_pydict()
    return dict(zip(table["id"], table[name], strict=True))


def parts(run, pairs):
    ends = np.stack([keys.id_keys(pa.array(end)) for end in pairs])
    return SplitRecord.read(Path(run, "split.npz")).codes_of(keys.pair_keys(ends))


def test_shards_loaders_and_walks_lack_the_edges_that_a_store_holds_out(halograph):
    graph = hg.build("store", EDGES, edge_split=SPLIT, undirected=True)
    shard, trained = hg.Shard(graph), np.flatnonzero(np.tile(SPLIT, 2) == 0).tolist()
    (batch,) = hg.NeighborLoader(graph, num_neighbors=[-1], batch_size=40)
    assert sorted(shard.e_id.tolist()) == sorted(batch.e_id.tolist()) == trained
    halograph("embed", "store", "--model", "deepwalk", *EMBED, "--out", "run")
    assert sizes("run")[0] == len(trained)


@pytest.mark.parametrize(
    ("tiers", "mode"), [(2, []), (3, ["--num-neighbors", "3,3", "--batch-size", 64])], ids=str
)
def test_an_edge_scores_above_its_reverse(halograph, tiers, mode):
    tier = np.arange(60) * tiers // 60
    edges = np.stack(
        np.nonzero((tier[:, None] + 1 == tier) & (np.random.default_rng(1).random((60, 60)) < 0.4))
    )
    hg.build("store", edges, x=np.eye(3)[tier])
    epochs = 4 if mode else 20
    halograph(
        "train",
        "store",
        "--task",
        "link",
        "--epochs",
        epochs,
        "--eval-every",
        99,
        *mode,
        "--out",
        "run",
    )
    asked = np.hstack([edges, edges[::-1]]).T
    np.savetxt("asked.csv", asked, "%d", ",", header="source,target", comments="")
    halograph("predict", "run", "--links", "asked.csv", "--out", "scores.parquet")
    forward, backward = pq.read_table("scores.parquet")["score"].to_numpy().reshape(2, -1)
    assert (forward > backward).all()


def test_every_entity_and_relation_keeps_a_training_triple(halograph):
    leaves = np.stack([np.arange(60) % 40, 40 + np.arange(60)])
    edges = np.hstack([EDGES, leaves])
    kinds = np.where(np.arange(edges.shape[1]) < 30, np.arange(edges.shape[1]), 0)
    hg.build("store", edges, edge_type=kinds)
    halograph("embed", "store", *EMBED, "--out", "run")
    trained = parts("run", edges) == 0
    assert sizes("run")[0] == trained.sum() < 0.95 * len(trained)
    assert (len(np.unique(edges[:, trained])), len(np.unique(kinds[trained]))) == (100, 30)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_popularity_of_triples_is_a_filtered_rank_by_training_counts(run, workers):
    kinds = EDGES.sum(0) % 3
    graph, ranks = hg.build("store", EDGES, edge_type=kinds, edge_split=SPLIT), []
    for edge in np.flatnonzero(SPLIT == 2):
        for given, asked in (EDGES, EDGES[::-1]):
            alike = kinds == kinds[edge]
            counts = np.bincount(asked[alike & (SPLIT == 0)], minlength=40)
            rivals = np.delete(counts, asked[alike & (given == given[edge])])
            ranks.append(rankdata(-np.append(counts[asked[edge]], rivals))[0])
    found = run(summary_of, graph, EmbedSettings(dim=14, epochs=1), None, workers=workers)
    assert found["baselines"] == {"popularity": pytest.approx(np.mean(1 / np.array(ranks)))}


def test_popularity_wins_against_random_pairs_and_not_against_those_by_degree(halograph):
    share = 1 / np.arange(20, 620)
    edges = np.random.default_rng(1).choice(600, (2, 6000), p=share / share.sum())
    hg.build("store", edges, x=(share / share.mean())[:, None], undirected=True)
    halograph("train", "store", "--task", "link", "--epochs", 5, "--out", "run")
    found = summary("run")
    assert min(found["test"], found["baselines"]["popularity"]) > 0.65
    assert found["splits"]["test"]["roc_auc_by_degree"] < 0.55


def test_a_given_split_is_inherited_also_through_samplers_and_one_at_odds_is_refused(
    halograph, run, tmp_path
):
    hg.build("given", EDGES, edge_split=SPLIT)
    halograph("train", "given", *LINK, "--out", "first")
    graph = hg.build("plain", EDGES[::-1], ids=[str(n) for n in range(40)])
    options = {"task": "link", "hidden": 7, "embed_dim": 2, "epochs": 2, "num_neighbors": "2,2"}
    options |= {"warm_start": str(tmp_path / "first/vectors.parquet")}
    local = run(summary_of, graph, Settings(**options), None, workers=1)
    with Service(Sampler(graph._store), Address.read("127.0.0.1:0"), None) as service:
        remote = run(summary_of, None, Settings(sampler=[str(service.address)], **options), None)
    assert [part["edges"] for part in remote["splits"].values()] == np.bincount(SPLIT).tolist()
    assert remote["splits"]["test"] == pytest.approx(local["splits"]["test"], abs=1e-3)
    assert remote["baselines"] == local["baselines"]

    hg.build("other", EDGES, edge_split=SPLIT[::-1])
    refusal = halograph("train", "other", *LINK, "--warm-start", "first", "--out", "x", fails=True)
    assert f"trained on {((SPLIT == 0) & (SPLIT[::-1] > 0)).sum()} of the edges" in refusal


def test_edges_that_walks_took_are_never_held_out(halograph):
    hg.build("old", EDGES[:, :100], num_nodes=40)
    hg.build("new", EDGES)
    halograph("embed", "old", "--model", "deepwalk", *EMBED, "--out", "walks")
    halograph("train", "new", *LINK, "--warm-start", "walks", "--out", "run")
    assert (parts("run", EDGES[:, :100]) == 0).all()
    assert sum(sizes("run")[1:]) == (parts("run", EDGES[:, 100:]) > 0).sum() > 0


@pytest.mark.parametrize(
    ("name", "file", "command"),
    [("links", "edges.csv", ["train", *LINK]), ("triples", "triples.tsv", ["embed", *EMBED])],
)
def test_a_released_run_on_edges_keeps_its_split_and_its_score(halograph, name, file, command):
    shutil.copytree(TESTS / "tasks/version_1", ".", dirs_exist_ok=True)
    expected, earlier = json.loads(Path("parts.json").read_text())[name], summary(name)
    rows = [line.replace(",", " ").split() for line in Path(file).read_text().splitlines()]
    pairs = [[row[end] for row in rows[-len(expected) :]] for end in (0, -1)]
    halograph(*command, file, "--warm-start", name, "--out", "warm")
    assert parts("warm", pairs).tolist() == expected
    resume = [*command, f"{name}/store", "--seed", earlier["settings"]["seed"], "--resume"]
    for epochs in (4, 5):  # The second time, from a checkpoint of this release.
        halograph(*resume, "--epochs", epochs, "--out", name)
        assert parts(name, pairs).tolist() == expected
        assert sizes(name) == sizes("warm") == np.bincount(expected).tolist()
    if name == "links":
        assert (summary(name)["directed"], summary("warm")["directed"]) == (False, True)
        halograph("predict", name, "--links", file, "--out", "scores.parquet")
        z = column(name)
        dots = [torch.tensor(z[a]) @ torch.tensor(z[b]) for a, b in zip(*pairs, strict=True)]
        np.testing.assert_allclose(pq.read_table("scores.parquet")["score"], dots, atol=1e-6)


def test_without_its_store_a_released_run_still_passes_on_its_nodes_but_not_its_edges(halograph):
    shutil.copytree(TESTS / "runs/version_1", ".", dirs_exist_ok=True)
    expected = column("with_checkpoints", "split", "predictions")
    Path("more.csv").write_text(Path("edges.csv").read_text() + "n0,n5\n")
    files = ["more.csv", "--nodes", "nodes.csv", "--label", "kind", "--embed-dim", 2]
    train = ["train", *files, "--epochs", 1, "--warm-start", "with_checkpoints"]
    for out in ("redrawn", "read"):
        halograph(*train, "--out", out)
        assert column(out, "split", "predictions") == expected
        shutil.rmtree("with_checkpoints/store", ignore_errors=True)
    assert "gone or changed" in halograph(*train, "--task", "link", "--out", "x", fails=True)
