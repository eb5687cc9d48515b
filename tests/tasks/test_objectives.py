"""Metrics over unevenly spread rows, against scikit-learn on all of them."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.utils.class_weight import compute_sample_weight

import halograph as hg
from halograph.store.labels import Labels
from halograph.tasks import objectives

RANDOM = np.random.default_rng(0)
OUT = RANDOM.normal(size=(7, 3))


def mine(array):
    """Three workers hold 6, 1 and 0 of the rows."""
    return torch.tensor(array).split([6, 1, 0])[hg.rank()]


def test_accuracy(run):
    y = np.array([0, 1, 2, 2, 1, 0, 2])
    scores = run(lambda: objectives.Classes(None).scores(mine(OUT), mine(y)))
    assert scores.metric == pytest.approx(metrics.accuracy_score(y, OUT.argmax(1)))
    probabilities = np.exp(OUT) / np.exp(OUT).sum(1, keepdims=True)
    assert scores.loss == pytest.approx(metrics.log_loss(y, probabilities))


def test_micro_f1(run):
    y = (np.arange(21).reshape(7, 3) % 4 < 2).astype(np.int8)
    scores = run(lambda: objectives.MultipleLabels(None).scores(mine(OUT), mine(y)))
    assert scores.metric == pytest.approx(metrics.f1_score(y, OUT > 0, average="micro"))
    assert scores.loss == pytest.approx(metrics.log_loss(y.ravel(), 1 / (1 + np.exp(-OUT.ravel()))))


def test_regression_with_a_large_offset(run):
    y = 1e9 + (OUT + 0.3 * np.cos(np.arange(21)).reshape(7, 3)) * [1, 10, 100]
    scores = run(lambda: objectives.Regression(mine(y)).scores(mine(OUT), mine(y)))
    predicted = OUT * y.std(0) + y.mean(0)
    assert 0 < scores.metric == pytest.approx(metrics.r2_score(y, predicted))
    assert scores.details == pytest.approx(
        {
            "r2": scores.metric,
            "rmse": metrics.mean_squared_error(y, predicted) ** 0.5,
            "mae": metrics.mean_absolute_error(y, predicted),
        }
    )


@pytest.mark.parametrize(("y", "r2"), [([1.0, 2.0, 3.0], -4.0), ([0.1, 0.1, 0.1], 0.0)])
def test_a_useless_regression_scores_what_it_is_worth(y, r2):
    y = torch.tensor(y, dtype=torch.float64)
    scores = objectives.Regression(y).scores(torch.full((3, 1), 2.0), y)
    assert (scores.metric, scores.details["r2"]) == pytest.approx((r2, r2))


ROWS = 60
TIED = np.round(np.random.default_rng(1).normal(size=(ROWS, 4)), 1)
RARE = np.array([0] * 50 + [1] * 6 + [2] * 4)[np.random.default_rng(2).permutation(ROWS)]
TAGS = (np.random.default_rng(3).random((ROWS, 4)) < [0.7, 0.5, 0.1, 0.1]).astype(np.int8)


def scored(kind, out, y, metric, class_weight="none"):
    """On three workers: the scores, and the baselines, with the same rows for training."""
    out, y = (torch.tensor(rows).split([45, 15, 0])[hg.rank()] for rows in (out, y))
    objective = objectives.choose_objective(
        Labels(kind, out.size(1)), None, y, metric, class_weight
    )
    return objective.scores(out, y), objective.baselines(y)


@pytest.mark.parametrize("width", [2, 3, 4], ids=["two classes", "three", "one never true"])
def test_metrics_for_rare_classes(run, width):
    out, y = TIED[:, :width], np.minimum(RARE, width - 1)
    scores, baselines = run(scored, "class", out, y, "macro_f1")
    assert scores.metric == pytest.approx(metrics.f1_score(y, out.argmax(1), average="macro"))
    assert baselines["majority"] == pytest.approx(metrics.f1_score(y, 0 * y, average="macro"))
    assert baselines["random"] == pytest.approx(1 / len(set(y)))

    scores, baselines = run(scored, "class", out, y, "average_precision")
    true, ranked = y, torch.tensor(out).softmax(1)[:, 1].numpy()
    if width > 2:
        true, ranked = np.eye(3)[y], torch.tensor(out).softmax(1)[:, :3].numpy()
    assert scores.metric == pytest.approx(metrics.average_precision_score(true, ranked))
    assert baselines["majority"] == pytest.approx(metrics.average_precision_score(true, 0 * ranked))


def test_metrics_for_several_labels(run):
    constants = [np.tile(np.arange(4) < count, (ROWS, 1)) for count in range(1, 5)]
    for average in ("micro", "macro"):
        scores, baselines = run(scored, "multilabel", TIED, TAGS, f"{average}_f1")
        assert scores.metric == pytest.approx(metrics.f1_score(TAGS, TIED > 0, average=average))
        best = max(metrics.f1_score(TAGS, each, average=average) for each in constants)
        assert baselines == {"most_frequent": pytest.approx(best)}
    scores, baselines = run(scored, "multilabel", TIED, TAGS, "average_precision")
    assert scores.metric == pytest.approx(metrics.average_precision_score(TAGS, TIED))
    assert baselines["most_frequent"] == pytest.approx(TAGS.mean())


@pytest.mark.parametrize(("last", "expected"), [([0, 1], [0, 1]), ([0, 0], [0, 0])])
def test_a_node_gets_its_likeliest_label_if_every_training_node_has_one(run, last, expected):
    y, out = np.array([[1, 0]] * 6 + [last]), np.tile([-2.0, -1.0], (7, 1))

    def described():
        objective = objectives.choose_objective(Labels("multilabel", 2), None, mine(y))
        return objective.describe(), objective.scores(mine(out), mine(y)).metric

    recorded, micro_f1 = run(described)
    assert micro_f1 == pytest.approx(sum(expected) / 7)
    for labels, chosen in ((recorded, expected), ({}, [0, 0])):  # Earlier runs record nothing.
        objective = objectives.of_run({"kind": "multilabel", "values": None} | labels)
        assert objective.columns(torch.tensor(out))["prediction"][0].as_py() == chosen


def test_balanced_weights_are_scikit_learns(run):
    scores, _ = run(scored, "class", TIED[:, :3], RARE, None, "balanced")
    chances, weights = torch.tensor(TIED[:, :3]).softmax(1), compute_sample_weight("balanced", RARE)
    assert scores.loss == pytest.approx(metrics.log_loss(RARE, chances, sample_weight=weights))


def test_weighted_labels_learn_their_true_frequency():
    y = torch.tensor(TAGS)
    objective = objectives.choose_objective(Labels("multilabel", 4), None, y, None, "balanced")
    out = torch.zeros(1, 4, dtype=torch.float64, requires_grad=True)
    objective.losses(out.expand(ROWS, 4), y).mean().backward()
    assert out.grad.abs().max() < 1e-12  # So even odds are the best constant.
    assert objective.columns(out.detach())["probabilities"][0].as_py() == pytest.approx(
        TAGS.mean(0)
    )


@pytest.mark.parametrize(
    ("counts", "options", "metric", "is_weighted"),
    [
        ([351, 217, 418, 818, 426, 298, 180], {}, "accuracy", False),  # Cora's
        ([4103, 7739, 7875], {}, "accuracy", False),  # Pubmed's
        ([70, 30], {}, "accuracy", False),
        ([90, 10], {}, "average_precision", True),
        ([49, 49, 2], {}, "macro_f1", True),
        ([90, 10], {"metric": "roc_auc"}, "roc_auc", True),
        ([90, 10], {"metric": "accuracy"}, "accuracy", False),
        ([90, 10], {"class_weight": "none"}, "accuracy", False),
        ([70, 30], {"class_weight": "balanced"}, "accuracy", True),
    ],
)
def test_only_rare_classes_change_the_defaults(counts, options, metric, is_weighted):
    y = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    objective = objectives.choose_objective(Labels("class", len(counts)), None, y, **options)
    assert (objective.metric, bool(objective.describe()["class_weights"])) == (metric, is_weighted)
