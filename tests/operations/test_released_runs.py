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


def test_a_checkpoint_resumes(halograph):
    for out in ("with_checkpoints", "unbroken"):
        halograph(*TRAIN, "with_checkpoints/store", "--epochs", 4, "--out", out, "--resume")
    assert_same_result(Path("with_checkpoints"), Path("unbroken"))
