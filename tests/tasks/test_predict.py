"""`halograph predict`, against the run's weights in plain PyG."""

import csv
import json
import pkgutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import halograph as hg
from halograph.runs.snapshot import Snapshot
from halograph.tasks.jobs import Prediction
from halograph.tasks.runner import run_task

RANDOM = np.random.default_rng(0)
IDS = ["=SUM(A1)", *(f"{i:02}" for i in range(1, 30))]
X, EDGES = (
    torch.tensor(RANDOM.normal(size=(30, 3))),
    torch.tensor(RANDOM.integers(30, size=(2, 150))),
)
OLD = EDGES[:, (EDGES < 25).all(0)]


@pytest.fixture(autouse=True)
def stores(tmp_path, monkeypatch):
    """`new` has five more nodes, and lacks the first edge type."""
    monkeypatch.chdir(tmp_path)
    y = np.where(X[:25, 0] > 0, "up", "down")
    hg.build("old", OLD, ids=IDS[:25], x=X[:25], y=y, edge_type=OLD.sum(0) % 2)
    hg.build("new", EDGES, ids=IDS, x=X, edge_type=0 * EDGES[0])


@pytest.fixture
def predict(halograph):
    def predict(*options):
        halograph("predict", "run", *options, "--out", "out.parquet", "--overwrite")
        return pq.read_table("out.parquet").to_pydict()

    return predict


def plain_model(folder):
    recipe = json.loads((folder / "run/summary.json").read_text())["model"]
    model = pkgutil.resolve_name(recipe["class"])(**recipe["arguments"]).double()
    model.load_state_dict(load_file("run/model.safetensors"))
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("options", ["", "--model gat --num-neighbors 2,2", "--model rgcn"])
def test_labels_for_unseen_nodes(halograph, predict, tmp_path, options):
    halograph("train", "old", *options.split(), "--epochs", 3, "--out", "run")
    types = {"edge_type": 0 * EDGES[0]} if "rgcn" in options else {}
    expected, found = plain_model(tmp_path)(X, EDGES, **types).softmax(1), predict("new")
    assert found["id"] == IDS
    assert found["prediction"] == [["down", "up"][each] for each in expected.argmax(1)]
    np.testing.assert_allclose(found["probabilities"], expected, atol=1e-9)


def test_hidden_vectors_on_three_workers_and_as_csv(halograph, run, tmp_path):
    halograph("train", "old", "--hidden", 4, "--epochs", 3, "--out", "run")
    out = tmp_path / "out.csv"
    run(run_task, Prediction(hg.open("new"), Snapshot(tmp_path / "run"), out, embeddings=True))
    header, *rows = csv.reader(out.read_text().splitlines())
    assert (header[:2], [row[0] for row in rows]) == (
        ["id", "embedding_0"],
        ["'=SUM(A1)", *IDS[1:]],
    )
    expected = plain_model(tmp_path).convs[0](X, EDGES).relu()
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), expected, atol=1e-9)


def test_learnt_vectors_and_regression_give_the_runs_own_predictions(halograph, predict):
    hg.build("bare", OLD, ids=IDS[:25], y=100 + 9 * X[:25, 0])
    halograph("train", "bare", "--epochs", 3, "--out", "run")
    expected = pq.read_table("run/predictions.parquet")["prediction"]
    np.testing.assert_allclose(predict()["prediction"], expected, 1e-5)


def test_scores_for_links_and_triples(halograph, predict, tmp_path):
    (tmp_path / "links.csv").write_text("source,target\n29,01\n02,02\n")
    halograph("train", "old", "--task", "link", "--epochs", 3, "--out", "run")
    z = torch.tensor(predict("new")["embedding"], dtype=torch.float64)
    found = predict("new", "--links", "links.csv")
    assert (found["source"], found["target"]) == (["29", "02"], ["01", "02"])
    expected = [z[a, :16] @ z[b, 16:32] + z[a, 32:] @ z[b, 32:] for a, b in ((29, 1), (2, 2))]
    np.testing.assert_allclose(found["score"], expected)
    refusal = halograph("predict", "run", "--links", "links.csv", "--out", "o.csv", fails=True)
    assert "line 2: there is no node '29'" in refusal

    (tmp_path / "triples.txt").write_text("03\t1\t04\n")
    halograph("embed", "old", "--model", "transe", "--epochs", 2, "--out", "run", "--overwrite")
    e, r = (
        np.array(pq.read_table(f"run/{n}.parquet")["embedding"].to_pylist())
        for n in ("embeddings", "relations")
    )
    expected = -np.linalg.norm(e[3] + r[1] - e[4])
    assert predict("--links", "triples.txt")["score"] == [pytest.approx(expected)]


def test_what_does_not_fit_is_refused(halograph, tmp_path):
    halograph("train", "old", "--epochs", 1, "--out", "run")
    hg.build("narrow", EDGES, x=X[:, :2])
    hg.build("weighted", EDGES, x=X, edge_weight=EDGES[0])
    for arguments, message in [
        ("run narrow --out o.csv", "takes 3 features, but this graph has 2"),
        ("run weighted --out o.csv", "This graph has an edge_weight"),
        ("run --out o.txt", ".parquet or .csv"),
        ("run --out run/predictions.parquet --overwrite", "belongs to a run"),
        ("run --links x --out o.csv", "--links needs"),
        ("old --out o.csv", "not a run folder"),
    ]:
        assert message in halograph("predict", *arguments.split(), fails=True)
    assert not [*tmp_path.glob("*o.*")]


@pytest.mark.parametrize(
    ("name", "top", "line", "option"),
    [
        ("triples.tsv", "", "{}\t1\t{}\n", "--triples"),
        (
            "g.mtx",
            "%%MatrixMarket matrix coordinate real general\n30 30 150\n",
            "{} {} 2\n",
            "--weight=",
        ),
    ],
    ids=["triples", "unweighted"],
)
def test_files_without_column_names_are_read_as_the_run_did(
    halograph, predict, tmp_path, name, top, line, option
):
    (tmp_path / name).write_text(top + "".join(map(line.format, *(EDGES + 1).tolist())))
    rows = (f"{i + 1},{x},{int(x > 0)}\n" for i, x in enumerate(X[:, 0].tolist()))
    (tmp_path / "nodes.csv").write_text("id,x,y\n" + "".join(rows))
    files = [name, "--nodes", "nodes.csv"]
    halograph("train", *files, option, "--label", "y", "--epochs", 1, "--out", "run")
    expected = pq.read_table("run/predictions.parquet")["probabilities"].to_pylist()
    np.testing.assert_allclose(predict(*files)["probabilities"], expected, 1e-5)


def test_a_store_that_was_imported_by_itself_takes_the_runs_encodings(halograph, predict, tmp_path):
    (tmp_path / "edges.csv").write_text("source,target\n" + "".join(map("{},{}\n".format, *OLD)))

    def save(count, shift, colours):
        rows = [
            f"{i},{'' if i == shift else 1990 + shift + i * i},{colours[i % len(colours)]},"
            f"20{10 + shift + i}-03-{1 + i % 28:02},{'ab'[i % 5 < 2]}\n"
            for i in range(count)
        ]
        (tmp_path / "nodes.csv").write_text("id,year,colour,joined,y\n" + "".join(rows))

    save(25, 1, ["red", "blue", "green"])
    halograph(
        "train", "edges.csv", "--nodes", "nodes.csv", "--label", "y", "--epochs", 3, "--out", "run"
    )
    save(30, 7, ["red", "amber", "green", "blue"])
    hg.build("later", "edges.csv", nodes="nodes.csv")
    expected = predict("edges.csv", "--nodes", "nodes.csv")["probabilities"]
    np.testing.assert_allclose(predict("later")["probabilities"], expected, atol=1e-4)
    # Its gap was filled with its own mean, and cannot be told from a value.
    hg.build("filled", "edges.csv", nodes="nodes.csv", scale=False)
    assert "not encoded as" in halograph("predict", "run", "filled", "--out", "o.csv", fails=True)
