"""Run folders of earlier releases still serve. Each has run for two epochs."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from jobs import assert_same_result, result_of

from halograph.runs.snapshot import Snapshot

FILES = ["edges.csv", "--nodes", "nodes.csv"]
TRAIN = ["train", "--hidden", 2, "--embed-dim", 2]


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("run", "graph"), [("without_checkpoints", []), ("with_checkpoints", FILES)]
)
def test_they_predict_and_report(halograph, run, graph):
    """The first is older than any release, and does not say how its files were read."""
    halograph("predict", run, *graph, "--out", "new.parquet")
    found, expected = (
        pq.read_table(path) for path in ("new.parquet", f"{run}/predictions.parquet")
    )
    assert found["id"] == expected["id"]
    np.testing.assert_allclose(found["probability"], expected["probability"], 1e-5)
    assert "computation" in halograph("report", run).out


def test_a_checkpoint_resumes_with_its_split(halograph):
    parts = pq.read_table("with_checkpoints/predictions.parquet")["split"].to_pylist()
    header, *rows = Path("nodes.csv").read_text().splitlines()
    lines = [f"{row},{part or ''}" for row, part in zip(rows, parts, strict=True)]
    Path("split.csv").write_text("\n".join([f"{header},split", *lines]))
    halograph(
        *TRAIN,
        "edges.csv",
        "--nodes",
        "split.csv",
        "--label",
        "kind",
        "--no-both-ways",  # As that release did.
        "--no-scale",
        "--epochs",
        4,
        "--out",
        "unbroken",
    )
    for epochs in (3, 4):  # The second time, from a checkpoint of this release.
        options = ["--epochs", epochs, "--out", "with_checkpoints", "--resume"]
        halograph(*TRAIN, "with_checkpoints/store", *options)
    assert_same_result(Path("with_checkpoints"), Path("unbroken"))
    assert pq.read_table("with_checkpoints/predictions.parquet")["split"].to_pylist() == parts


@pytest.mark.parametrize("was_stopped", [False, True])
def test_one_that_goes_on_keeps_its_store_and_gains_checksums(halograph, was_stopped):
    run = Path("with_checkpoints")
    before = Snapshot(run).summary
    if was_stopped:  # As that release left an extension.
        (run / "summary.json").rename(run / "unfinished")
    command = [*TRAIN, run / "store", "--epochs", 3, "--out", run, "--resume"]
    assert "Resuming after 2 epochs" in halograph(*command).out
    after = Snapshot(run).summary
    assert (after.epochs, after.store, after.graph) == (3, "store", before.graph)
    assert {"model.safetensors", "vectors.parquet"} <= after.files.keys()


def test_they_can_be_replaced(halograph):
    command = [*TRAIN, "without_checkpoints/store", "--epochs", 1, "--overwrite"]
    halograph(*command, "--out", "with_checkpoints")
    assert Snapshot("with_checkpoints").summary.epochs == 1


@pytest.mark.parametrize(
    ("run", "command"),
    [
        ("links", [*TRAIN, "links.csv", "--task", "link"]),
        ("triples", ["embed", "triples.csv", "--dim", 2]),
    ],
)
def test_runs_on_edges_predict_and_resume_from_their_files(halograph, run, command):
    before = Snapshot(run).summary
    halograph("predict", run, "--links", f"{run}.csv", "--out", "scores.parquet")
    assert np.isfinite(pq.read_table("scores.parquet")["score"]).sum() == 45
    assert "after 2 epochs" in halograph(*command, "--epochs", 4, "--out", run, "--resume").out
    after = Snapshot(run).summary
    assert [part["edges"] for part in after.splits.values()] == [
        part["edges"] for part in before.splits.values()
    ]
    if run == "triples":  # The losses of that release's unbroken run. Links now draw otherwise.
        expected = [2.70805001, 2.70800519, 2.70738173, 2.70522666]
        np.testing.assert_allclose(result_of(Path(run))["losses"], expected, 1e-6)


@pytest.mark.parametrize("option", ["--resume", "--overwrite"])
def test_a_users_own_split_file_in_one_is_never_replaced(halograph, option):
    Path("with_checkpoints/split.npz").touch()
    command = [*TRAIN, "without_checkpoints/store", "--out", "with_checkpoints", option]
    assert "split.npz, which is no part of" in halograph(*command, fails=True)
