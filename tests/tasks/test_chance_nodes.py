"""With shuffled labels there is nothing to learn, and every metric must say so."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

import halograph as hg

N, SHUFFLES = 1000, 20
KINDS = {
    "classes": lambda x: x[:, :3].argmax(1),
    "two classes": lambda x: (x[:, 0] > 0).astype(int),
    "a rare class": lambda x: (x[:, 0] > 1.3).astype(int),
    "rare classes": lambda x: np.digitize(x[:, 0], [0.9, 1.4]),
    "several labels": lambda x: (x[:, :3] > [-0.3, 0.3, 1]).astype(np.int8),
    "numbers": lambda x: 100 + 5 * x[:, 0],
}
CASES = [
    ("classes", "accuracy"),
    ("two classes", "roc_auc"),
    ("a rare class", "average_precision"),
    ("rare classes", "macro_f1"),
    ("rare classes", "average_precision"),
    ("several labels", "micro_f1"),
    ("several labels", "macro_f1"),
    ("several labels", "average_precision"),
    ("numbers", "r2"),
]
MODES = {"full": [], "sampled": ["--num-neighbors", 3, "--batch-size", 300]}


def by_scikit_learn(metric, y, guess, chances):
    if metric in ("accuracy", "r2"):
        return getattr(metrics, f"{metric}_score")(y, guess)
    if metric.endswith("f1"):
        return metrics.f1_score(y, guess, average=metric[:5])
    return getattr(metrics, f"{metric}_score")(
        y, chances[:, 1] if chances.shape[1] == 2 else chances
    )


def trial(halograph, folder, kind, metric, mode, seed, epochs):
    """The summary, and by how many deviations its score exceeds those of unrelated labels."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(N, 16)).astype(np.float32)
    y, store, run = rng.permutation(KINDS[kind](x)), folder / f"store{seed}", folder / f"run{seed}"
    hg.build(store, rng.integers(N, size=(2, 4 * N)), x=x, y=y)
    # Learnt vectors let the model know each training node by heart.
    options = ["--model", "sage", "--embed-dim", 8, "--hidden", 16, "--lr", 0.05, "--seed", seed]
    options += [] if metric in ("micro_f1", "r2") else ["--metric", metric]
    options += ["--epochs", epochs, "--no-checkpoints", "--threads", 1, *MODES[mode]]
    halograph("train", store, *options, "--out", run)
    halograph("predict", run, "--threads", 1, "--out", out := folder / f"{seed}.parquet")
    summary = json.loads((run / "summary.json").read_text())
    is_test = np.equal(pq.read_table(run / "predictions.parquet")["split"].to_pylist(), "test")
    table = pq.read_table(out).filter(is_test).to_pydict()
    found = np.array(table["prediction"]), np.array(table.get("probabilities"))
    assert by_scikit_learn(metric, y[is_test], *found) == pytest.approx(summary["test"], abs=1e-4)
    null = [by_scikit_learn(metric, rng.permutation(y[is_test]), *found) for _ in range(SHUFFLES)]
    return summary, (summary["test"] - np.mean(null)) / max(np.std(null), 1e-9)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "metric"), CASES)
def test_shuffled_labels_score_chance(halograph, tmp_path, kind, metric, mode):
    summary, deviations = trial(halograph, tmp_path, kind, metric, mode, 0, epochs=8)
    assert deviations < 3.5
    assert summary["beats_baselines"] is False


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "metric"), CASES)
def test_they_do_over_five_seeds(halograph, record_property, tmp_path, kind, metric, mode):
    trials = [trial(halograph, tmp_path, kind, metric, mode, seed, 40) for seed in range(5)]
    summaries, deviations = zip(*trials, strict=True)
    record_property("test", np.mean([summary["test"] for summary in summaries]))
    record_property("baseline", np.mean([max(each["baselines"].values()) for each in summaries]))
    record_property("deviations", np.mean(deviations))
    record_property("beaten", beaten := sum(each["beats_baselines"] for each in summaries))
    assert abs(np.mean(deviations)) < 3.5 / 5**0.5
    assert beaten <= 1
