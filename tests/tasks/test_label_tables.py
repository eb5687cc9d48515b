"""`halograph train` on labels without times: those of a typed store, and those of a table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from typed import SIZES, random_hetero

import halograph as hg

SMALL = ["--hidden", 8, "--epochs", 3]
MODES = [[], pytest.param(["--num-neighbors", 3, "--batch-size", 8], marks=pytest.mark.in_ci)]


def summary(run="run"):
    return json.loads(Path(run, "summary.json").read_text())


def predictions(run="run"):
    return pd.read_parquet(Path(run, "predictions.parquet"))


@pytest.mark.parametrize("options", MODES, ids=["whole graph", "batches"])
def test_a_typed_store_gives_one_result_on_any_workers(train, options):
    data = random_hetero(featureless=["item"])
    hg.build("store", data)
    assert "Labels: of user" in train("store", *SMALL, *options)
    rows, users = predictions(), data["user"]
    assert rows["id"].tolist() == [*range(SIZES["user"])]
    test = (rows["split"] == "test").to_numpy()
    assert test.tolist() == users.test_mask.tolist()
    accuracy = metrics.accuracy_score(users.y.numpy()[test], rows["prediction"][test])
    assert summary()["test"] == pytest.approx(accuracy)
    assert summary()["settings"]["model"] == "sage"
    train("store", *SMALL, *options, "--workers", 3, out="on-three")
    assert np.allclose(predictions("on-three")["probability"], rows["probability"], atol=1e-9)


def test_labels_without_times_see_everything_and_say_so(train):
    hg.build("store", random_hetero(timed=True))
    tags = [["a"], ["a", "b"], ["c"]] * 7
    split = ["train"] * 15 + ["test"] * 6
    pd.DataFrame({"id": range(21), "tags": tags, "split": split}).to_parquet("labels.parquet")
    options = ["store", "--labels", "labels.parquet", *SMALL]
    assert "Say which with --on" in train(*options, fails=True)
    options += ["--on", "item"]
    assert "need labels with times" in train(*options, "--valid-from", 3, fails=True)
    assert "each prediction sees every row" in train(*options)
    assert summary()["metric"] == "micro_f1"
    found = predictions()["split"].fillna("none").tolist()
    assert sorted(found[:15]) == ["train"] * 12 + ["valid"] * 3
    assert found[15:] == ["test"] * 6 + ["none"] * (SIZES["item"] - 21)


@pytest.mark.parametrize("options", MODES, ids=["whole graph", "batches"])
def test_a_table_gives_what_the_same_labels_in_a_plain_store_give(train, options):
    random = np.random.default_rng(0)
    edges, x = random.integers(30, size=(2, 90)), random.normal(size=(30, 4))
    y = np.where(np.arange(30) < 25, random.integers(3, size=30), -1)
    hg.build("labelled", edges, x=x, y=y)
    hg.build("other", edges, x=x, y=random.random(30))
    table = pd.DataFrame({"id": range(30), "kind": y})[:25]
    table.sample(frac=1, random_state=0).to_csv("labels.csv", index=False)
    train("labelled", *SMALL, *options, "--workers", 2, out="own")
    train("other", "--labels", "labels.csv", *SMALL, *options, "--workers", 2)
    ours, theirs = predictions(), predictions("own")
    assert ours["split"].equals(theirs["split"])
    assert np.allclose(ours["probability"], theirs["probability"], atol=1e-9)
    assert summary()["test"] == summary("own")["test"]
