"""Vectors that have left their run still carry its split."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import halograph as hg
from halograph.runs.split_record import SplitRecord

RANDOM = np.random.default_rng(0)
EDGES = np.stack(np.nonzero(np.triu(RANDOM.random((40, 40)) < 0.3, 1)))
LABELS = RANDOM.integers(0, 2, 40)
NODE = ["--hidden", 2, "--embed-dim", 2, "--epochs", 1]
LINK = ["--task", "link", *NODE]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hg.build("graph", EDGES, y=LABELS)


def entries(run):
    return SplitRecord.read(Path(run, "split.npz")).entries.tolist()


@pytest.mark.parametrize("task", [NODE, LINK], ids=["node", "link"])
def test_a_file_passes_on_its_split_until_that_changes(halograph, task):
    halograph("train", "graph", *task, "--out", "first")
    halograph("train", "graph", *task, "--split-seed", 1, "--out", "first", "--overwrite")
    halograph("predict", "first", "--embeddings", "--out", "predicted.parquet")
    shutil.copy("first/vectors.parquet", "copied.parquet")
    warm = ["train", "graph", *task, "--split-seed", 2, "--overwrite", "--out", "warm"]
    for file in ("predicted.parquet", "copied.parquet"):
        halograph(*warm, "--warm-start", file)
        assert entries("warm") == entries("first")
    shutil.move("first", "moved")
    halograph("train", "graph", *task, "--out", "first")
    assert "gone or has changed" in halograph(*warm, "--warm-start", file, fails=True)
    shutil.copy("moved/split.npz", ".")
    halograph(*warm, "--warm-start", file)
    assert entries("warm") == entries("moved")


def test_embeddings_of_unlisted_edges_start_no_run_on_links(halograph):
    hg.build("fewer", EDGES[:, 5:], y=LABELS)
    halograph("train", "fewer", *LINK, "--out", "first")
    halograph("predict", "first", "--all-edges", "--out", "all.parquet")
    halograph("predict", "first", "graph", "--out", "other.parquet")
    halograph("train", "fewer", *NODE, "--warm-start", "other.parquet", "--out", "nodes")
    for start in ("all.parquet", "other.parquet", "nodes"):
        said = halograph("train", "graph", *LINK, "--warm-start", start, "--out", "x", fails=True)
        assert "has seen edges" in said


def test_a_start_that_leaves_nothing_to_hold_out_says_so(halograph):
    halograph("embed", "graph", "--model", "deepwalk", "--dim", 2, "--epochs", 1, "--out", "walks")
    halograph("predict", "walks", "--out", "ours.parquet")
    pq.write_table(pq.read_table("ours.parquet").replace_schema_metadata(), "theirs.parquet")
    for name, line in [("ours", "already seen these edges"), ("theirs", "is in no run folder")]:
        start = ["--warm-start", f"{name}.parquet"]
        assert line in halograph("train", "graph", *LINK, *start, "--out", name).out


def test_a_run_on_nodes_counts_the_edges_that_it_holds_out(halograph):
    split = np.arange(EDGES.shape[1]) % 3
    hg.build("split", EDGES, y=LABELS, edge_split=split)
    assert (
        f"Edges: {(split > 0).sum()} are held"
        in halograph("train", "split", *NODE, "--out", "r").out
    )
