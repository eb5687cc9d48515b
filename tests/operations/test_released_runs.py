"""Run folders of earlier releases still serve. Both are of `TRAIN` for two epochs."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from jobs import assert_same_result

FILES = ["edges.csv", "--nodes", "nodes.csv"]
TRAIN = ["train", "--hidden", 2, "--embed-dim", 2]


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("version_1"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("run", ["without_checkpoints", "with_checkpoints"])
def test_they_predict_and_report(halograph, run):
    halograph("predict", run, *FILES, "--out", "new.parquet")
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
