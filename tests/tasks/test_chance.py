"""On data with nothing to learn, every score is that of chance, also after a warm start."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from halograph.runs.split_record import SplitRecord
from halograph.splits import keys

SEEDS = pytest.mark.parametrize(
    "seeds", [[0], pytest.param(range(5), marks=pytest.mark.long)], ids=["one", "five"]
)
MODES = {"full": [], "sampled": ["--num-neighbors", "5,5", "--batch-size", 512]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def summary_of(halograph):
    def summary_of(*command, out):
        halograph(*command, "--threads", 1, "--no-checkpoints", "--out", out, "--overwrite")
        return json.loads(Path(out, "summary.json").read_text())

    return summary_of


def write(name, header, rows):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def changed(rng, rows):
    """In another order, and with a twentieth of them gone."""
    return rows[rng.permutation(len(rows))[len(rows) // 20 :]]


def possible_pairs(kind):
    if kind == "picks":
        return np.array([(f"u{a}", f"i{b}") for a in range(400) for b in range(60)])
    a, b = np.triu_indices(150, 1) if kind == "flips" else np.nonzero(~np.eye(120, dtype=bool))
    return np.stack([a, b], 1).astype(str)


@SEEDS
@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("flips", "full"),
        ("picks", "sampled"),
        pytest.param("flips", "sampled", marks=pytest.mark.long),
        pytest.param("picks", "full", marks=pytest.mark.long),
        pytest.param("directed flips", "full", marks=pytest.mark.long),
        pytest.param("directed flips", "sampled", marks=pytest.mark.long),
    ],
)
def test_links(halograph, summary_of, record_property, kind, mode, seeds):
    is_directed = kind == "directed flips"
    epochs = {"full": 40, "sampled": 2}[mode] * (1 if len(seeds) == 1 else 3)
    # The last weights stay, since those are the ones that would have learnt a leak.
    train = ["--task", "link", "--model", "sage", "--hidden", 32, "--dropout", 0, *MODES[mode]]
    train += ["--epochs", epochs, "--eval-every", epochs, *["--undirected"] * (not is_directed)]
    found = []
    for seed in seeds:
        rng, pairs = np.random.default_rng(seed), possible_pairs(kind)
        is_edge = rng.random(len(pairs)) < (0.2 if kind == "picks" else 0.4)
        edges = pairs[is_edge]
        write("edges.csv", "source,target", edges)
        write("newer.csv", "source,target", changed(rng, edges))
        first = summary_of("train", "edges.csv", *train, "--split-seed", seed, out="first")
        warm = ["--warm-start", "first", "--seed", 7, "--split-seed", 9]
        second = summary_of("train", "newer.csv", *train, *warm, out="second")
        assert (first["bipartite"], first["directed"]) == (kind == "picks", is_directed)

        write("asked.csv", "source,target", pairs)
        halograph("predict", "first", "--links", "asked.csv", "--out", "p.parquet", "--overwrite")
        scores, asked = pq.read_table("p.parquet")["score"].to_numpy(), ~trained("first", pairs)
        through_predict = roc_auc_score(is_edge[asked], scores[asked])
        for summary in (first, second):
            test = summary["splits"]["test"]
            areas = [summary["test"], test["roc_auc_by_degree"], test["average_precision"]]
            found.append([*areas, through_predict, *summary["baselines"].values(), test["mrr"]])
    means = np.reshape(found, (len(seeds), 2, -1)).mean(0)
    record_property("means", means.round(3).tolist())
    assert (means[:, :-1] <= 0.55).all(), means
    assert (means[:, :-1] > 0.4).all(), means
    assert (means[:, -1] < 0.09).all(), means  # A random rank among 101 gives 0.051.


def trained(run, pairs):
    """Whether an edge that the run trained on joins each pair."""
    ends = np.stack([keys.id_keys(pa.array(end)) for end in pairs.T])
    return SplitRecord.read(Path(run, "split.npz")).codes_of(keys.pair_keys(ends)) == 0


@SEEDS
def test_triples(halograph, summary_of, record_property, seeds):
    embed, found = ["--dim", 64, "--epochs", 20, "--negatives", 64, "--eval-every", 20], []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        triples = np.unique(rng.integers([200, 4, 200], size=(1600, 3)), axis=0)
        write("0.csv", "head,relation,tail", triples)
        row = [summary_of("embed", "0.csv", *embed, "--split-seed", seed, out="0")]
        write("1.csv", "head,relation,tail", [*changed(rng, triples), ("a word", 0, 1)])
        write("2.csv", "head,relation,tail", triples)  # Those that had gone are back.
        for day in (1, 2):
            warm = ["--warm-start", day - 1, "--seed", day, "--split-seed", 10 + day]
            row.append(summary_of("embed", f"{day}.csv", *embed, *warm, out=str(day)))
        halograph("predict", "2", "--links", "2.csv", "--out", "p.parquet", "--overwrite")
        others = rng.integers([200, 4, 200], size=(1600, 3))
        write("others.csv", "head,relation,tail", others)
        halograph("predict", "2", "--links", "others.csv", "--out", "q.parquet", "--overwrite")
        true, false = (pq.read_table(f"{name}.parquet")["score"].to_numpy() for name in "pq")
        true, seen = (true[trained("2", triples[:, ::2]) == way] for way in (False, True))
        assert np.mean(seen[:, None] > false) > 0.9  # So a leak would show.
        mrr = [*(summary["test"] for summary in row), row[0]["baselines"]["popularity"]]
        found.append([*mrr, np.mean(true[:, None] > false)])
    *mrr, through_predict = means = np.mean(found, 0)
    record_property("means", means.round(3).tolist())
    assert max(mrr) < 0.05, means  # A random rank among 200 gives 0.029.
    assert through_predict <= 0.55


@SEEDS
@pytest.mark.parametrize("mode", ["full", pytest.param("sampled", marks=pytest.mark.long)])
def test_shuffled_labels_after_a_warm_start(summary_of, record_property, mode, seeds):
    train = ["edges.csv", "--nodes", "nodes.csv", "--label", "label", "--model", "sage"]
    train += ["--epochs", 25, "--eval-every", 25, "--embed-dim", 16, *MODES[mode]]
    found = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        nodes = np.stack([np.arange(3000), rng.permutation(3000) % 2], 1)
        write("edges.csv", "source,target", rng.integers(2900, size=(3000, 2)))
        write("nodes.csv", "id,label", nodes[:2900])
        first = summary_of("train", *train, "--split-seed", seed, out="first")
        assert first["train"] > 0.95
        write("nodes.csv", "id,label", rng.permutation(nodes))
        warm = ["--warm-start", "first", "--seed", 7, "--split-seed", 9]
        found.append([first["test"], summary_of("train", *train, *warm, out="second")["test"]])
    record_property("means", np.mean(found, 0).round(3).tolist())
    assert np.mean(found, 0) == pytest.approx([0.5, 0.5], abs=0.05)
