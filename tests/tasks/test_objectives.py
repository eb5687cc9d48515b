"""Metrics over unevenly spread rows, against scikit-learn on all of them."""

import numpy as np
import pytest
import torch
from sklearn import metrics

import halograph as hg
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
