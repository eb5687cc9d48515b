"""The loss, the metric and the predictions for each kind of label.

`out` is a model's output [n, width] and `y` the labels of the same nodes. Scores are computed from
counts summed over the workers, so they do not depend on who holds which node.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.kernels.ops.cross_entropy import cross_entropy
from halograph.store.labels import Labels
from halograph.tasks import ranking
from halograph.tasks.class_metrics import effective_size, f1, macro_average_precision
from halograph.tasks.loop import Scores

# Classes are rare if the largest holds this share of the training nodes, and so many times those
# of the smallest. Naming the largest for every node then earns much of a good model's accuracy.
_MAJORITY, _RARE = 0.4, 4


class _Measured(NamedTuple):
    figures: dict[str, float | None]  # The metric is among them. None: undefined on these rows.
    size: float  # As in `Scores`.


class Objective(ABC):
    metric: str

    @abstractmethod
    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        """[n]."""

    @abstractmethod
    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        """`prediction` and what goes with it, for an `out` on the CPU."""

    @abstractmethod
    def baselines(self, y: Tensor) -> dict[str, float]:
        """Collective: the metric of guesses that know the training labels, and nothing else."""

    @abstractmethod
    def _measure(self, out: Tensor, y: Tensor) -> _Measured:
        """Over all workers' rows. Collective."""

    def scores(self, out: Tensor, y: Tensor) -> Scores:
        """Collective. Some worker must have a row."""
        figures, size = self._measure(out, y)
        details = {name: value for name, value in figures.items() if value is not None}
        if self.metric != "r2":  # Which summaries have always held in both places.
            details.pop(self.metric, None)
        return Scores(figures[self.metric], _mean(self.losses(out, y)).item(), details, size)

    def output_scale(self) -> tuple[Tensor, Tensor] | None:
        """The factor and offset [width] that bring `out` to the user's units, if it needs any."""
        return None

    def describe(self) -> dict[str, Any]:
        """What it adds to the summary's `labels`."""
        return {}


class Classes(Objective):
    """One label a node: `y` is int64 [n]. `counts` [width] are those of the training nodes.

    With `weights` [width], the loss and the prediction treat a class as so many times as frequent
    as it is. The probabilities have that taken out again.
    """

    def __init__(
        self,
        values: pa.Array | None,
        metric: str = "accuracy",
        counts: np.ndarray | None = None,
        weights: Tensor | None = None,
    ) -> None:
        self._values, self.metric, self._counts, self._weights = values, metric, counts, weights
        # Of two classes, the one whose average precision counts: the second, or else a rare first.
        self._positive = int(counts is None or not _has_rare(counts) or counts.argmin() != 0)

    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        losses = cross_entropy(out, y)
        return losses if self._weights is None else losses * self._weights.to(losses)[y]

    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        chosen = out.argmax(1).numpy()
        classes, probabilities = (
            pa.array(chosen),
            _unweighted(out, self._weights).softmax(1).numpy(),
        )
        return {
            "prediction": classes if self._values is None else self._values.take(classes),
            "probability": pa.array(probabilities[np.arange(len(chosen)), chosen]),
            "probabilities": _lists(probabilities),
        }

    def baselines(self, y: Tensor) -> dict[str, float]:
        assert self._counts is not None
        true, majority = _counted(y, len(self._counts)), self._counts.argmax()
        shares, occurs = true / true.sum(), true > 0
        match self.metric:
            case "accuracy":
                return {"majority": float(shares[majority])}
            case "roc_auc":
                return {"majority": 0.5}
            case "average_precision":
                share = shares[self._positive] if len(true) == 2 else shares[occurs].mean()
                return {"majority": float(share)}
        # In macro-F1, to guess each class as often as it occurs does better than the majority.
        guessed, classes = self._counts / self._counts.sum(), occurs.sum() + ~occurs[majority]
        return {
            "majority": float(f1(shares, np.ones_like(shares), shares)[majority] / classes),
            "random": float(f1(guessed * shares, guessed, shares)[occurs].mean()),
        }

    def describe(self) -> dict[str, Any]:
        is_binary = self._counts is not None and len(self._counts) == 2
        return {
            "class_weights": None if self._weights is None else self._weights.tolist(),
            "positive": self._positive if is_binary else None,
        }

    def _measure(self, out: Tensor, y: Tensor) -> _Measured:
        guess, width = out.argmax(1), out.size(1)
        if self.metric == "accuracy":
            right, rows = group.all_reduce(_with_count((guess == y).sum(), len(y))).tolist()
            return _Measured({"accuracy": right / rows}, rows)
        hits, chosen, true = (_counted(classes, width) for classes in (y[guess == y], guess, y))
        figures: dict[str, float | None] = {
            "accuracy": float(hits.sum() / true.sum()),
            "macro_f1": float(f1(hits, chosen, true)[chosen + true > 0].mean()),
        }
        size = effective_size(true)
        if self.metric == "macro_f1":
            return _Measured(figures, size)
        if np.count_nonzero(true) < 2:  # Any order of one class's nodes is as good as any other.
            return _Measured(figures | {self.metric: None}, size)
        # The very numbers that are written, so that their ties count as they will for the user.
        chances = _unweighted(out, self._weights).softmax(1)
        if width > 2:
            is_true = ranking.joined(y)[:, None] == np.arange(width)
            figures[self.metric] = macro_average_precision(ranking.joined(chances), is_true)
            return _Measured(figures, size)
        one, other = self._positive, 1 - self._positive

        def by_class(scores: Tensor) -> list[np.ndarray]:
            return [ranking.from_all_workers(scores[y == label]) for label in (one, other)]

        figures["roc_auc"] = ranking.roc_auc(*by_class(out[:, one] - out[:, other]))
        figures["average_precision"] = ranking.average_precision(*by_class(chances[:, one]))
        return _Measured(figures, size if self.metric == "roc_auc" else float(true[one]))


class MultipleLabels(Objective):
    """Any number of labels a node: `y` is 0 and 1 [n, width].

    `shares` [width] are those of the training nodes that have each label. `weights` [width] are
    those of having a label against lacking it, and act as those of `Classes` do.
    """

    def __init__(
        self,
        values: pa.Array | None,
        metric: str = "micro_f1",
        shares: np.ndarray | None = None,
        weights: Tensor | None = None,
        at_least_one: bool = False,
    ) -> None:
        """With `at_least_one`, a node gets its likeliest label even if that is under a half."""
        self._values, self.metric, self._shares, self._weights = values, metric, shares, weights
        self._at_least_one = at_least_one

    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        weights = None if self._weights is None else self._weights.to(out)
        return F.binary_cross_entropy_with_logits(
            out, y.to(out.dtype), reduction="none", pos_weight=weights
        ).mean(1)

    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        chosen = self._chosen(out).numpy()
        if self._values is None:
            prediction = _lists(chosen.astype(np.int8))
        else:
            offsets = np.concatenate([[0], chosen.sum(1).cumsum()])
            prediction = pa.ListArray.from_arrays(offsets, self._values.take(chosen.nonzero()[1]))
        probabilities = _unweighted(out, self._weights).sigmoid()
        return {"prediction": prediction, "probabilities": _lists(probabilities.numpy())}

    def baselines(self, y: Tensor) -> dict[str, float]:
        """Every node is given the same labels: those that score best on the training nodes."""
        assert self._shares is not None
        true = _mean(y > 0).cpu().numpy()
        if self.metric == "average_precision":
            score = true.sum() / max(np.count_nonzero(true), 1)
        elif self.metric == "macro_f1":
            score = (f1(true, np.ones_like(true), true) * (self._shares > 0)).mean()
        else:
            order, counts = np.argsort(-self._shares, kind="stable"), np.arange(len(true)) + 1
            best = f1(self._shares[order].cumsum(), counts, self._shares.sum()).argmax()
            score = f1(true[order].cumsum(), counts, true.sum())[best]
        return {"most_frequent": float(score)}

    def describe(self) -> dict[str, Any]:
        weights = None if self._weights is None else self._weights.tolist()
        return {"class_weights": weights, "at_least_one": self._at_least_one}

    def _chosen(self, out: Tensor) -> Tensor:
        chosen = out > 0
        return chosen.scatter(1, out.argmax(1, True), True) if self._at_least_one else chosen

    def _measure(self, out: Tensor, y: Tensor) -> _Measured:
        is_chosen, is_true = self._chosen(out), y > 0
        own = [(is_chosen & is_true).sum(0), is_chosen.sum(0), is_true.sum(0)]
        counts = torch.stack([*own, torch.full_like(own[0], len(y))])
        hits, chosen, true, (rows, *_) = group.all_reduce(counts).cpu().numpy()
        figures: dict[str, float | None] = {
            "micro_f1": float(f1(hits.sum(), chosen.sum(), true.sum())),
            "macro_f1": float(f1(hits, chosen, true).mean()),
        }
        if self.metric == "average_precision":
            chances = ranking.joined(_unweighted(out, self._weights).sigmoid())
            figures[self.metric] = macro_average_precision(chances, ranking.joined(y) > 0)
        size = rows if self.metric == "micro_f1" else min(rows, effective_size(true))
        return _Measured(figures, float(size))


class Regression(Objective):
    """Numbers: `y` is floats [n] or [n, width].

    The model learns standardised targets, so that one learning rate suits any unit.
    """

    metric = "r2"

    def __init__(self, train_y: Tensor | None) -> None:
        """Collective. Without `train_y`, outputs are in the user's units."""
        if train_y is None:
            self._offset, self._deviation = torch.zeros(1), torch.ones(1)
            return
        self._offset, variance = _moments(_as_matrix(train_y))
        self._deviation = torch.where(variance > 0, variance.sqrt(), 1)

    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        offset, deviation = self._offset.to(y.device), self._deviation.to(y.device)
        target = ((_as_matrix(y) - offset) / deviation).to(out.dtype)
        return (out - target).square().mean(1)

    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        values = self._in_user_units(out).numpy()
        return {"prediction": pa.array(values[:, 0]) if out.shape[1] == 1 else _lists(values)}

    def output_scale(self) -> tuple[Tensor, Tensor]:
        return self._deviation, self._offset

    def baselines(self, y: Tensor) -> dict[str, float]:
        r2 = self._measure(torch.zeros_like(_as_matrix(y)), y).figures["r2"]
        return {} if r2 is None else {"mean": r2}

    def _measure(self, out: Tensor, y: Tensor) -> _Measured:
        y = _as_matrix(y)
        _, variance = _moments(y)
        errors = self._in_user_units(out) - y
        squared, absolute = _mean(errors.square()), _mean(errors.abs())
        # As in scikit-learn: targets count alike, and a constant one scores 1 only if hit exactly.
        each = torch.where(variance > 0, 1 - squared / variance, (squared == 0).double())
        r2, rmse, mae = each.mean().item(), squared.mean().sqrt().item(), absolute.mean().item()
        rows = float(group.all_gather([len(y)]).sum())
        return _Measured({"r2": r2 if rows > 1 else None, "rmse": rmse, "mae": mae}, rows)

    def _in_user_units(self, out: Tensor) -> Tensor:
        return out.double() * self._deviation.to(out.device) + self._offset.to(out.device)


def choose_objective(
    labels: Labels,
    values: pa.Array | None,
    train_y: Tensor,
    metric: str | None = None,
    class_weight: str | None = None,
) -> Objective:
    """Collective. `values` are the labels as the user wrote them."""
    _check_options(labels, metric, class_weight)
    if labels.kind == "regression":
        return Regression(train_y)
    if labels.kind == "multilabel":
        shares, weights = _mean(train_y > 0), None
        if class_weight == "balanced":
            weights = torch.where((shares > 0) & (shares < 1), (1 - shares) / shares, 1)
        all_have_one = not group.all_reduce_any(not (train_y > 0).any(1).all())
        return MultipleLabels(
            values, metric or "micro_f1", shares.cpu().numpy(), weights, all_have_one
        )
    counts, weights = _counted(train_y, labels.width), None
    # Who asks for accuracy, or for no weights, wants every node to count alike.
    minds_rare = _has_rare(counts) and metric != "accuracy" and class_weight != "none"
    if minds_rare or class_weight == "balanced":
        even = counts.sum() / np.count_nonzero(counts)
        weights = torch.from_numpy(even / np.where(counts, counts, even)).to(train_y.device)
    for_rare = "average_precision" if labels.width == 2 else "macro_f1"
    return Classes(values, metric or (for_rare if minds_rare else "accuracy"), counts, weights)


def of_run(labels: dict[str, Any]) -> Objective:
    """What gives the `columns` of a finished run's model, from its summary's `labels`."""
    if labels["kind"] == "regression":
        return Regression(None)
    values = None if labels["values"] is None else pa.array(labels["values"])
    given = labels.get("class_weights")
    weights = None if given is None else torch.from_numpy(np.array(given))
    if labels["kind"] == "class":
        return Classes(values, weights=weights)
    return MultipleLabels(values, weights=weights, at_least_one=labels.get("at_least_one", False))


def _check_options(labels: Labels, metric: str | None, class_weight: str | None) -> None:
    classes, is_regression = labels.width * (labels.kind == "class"), labels.kind == "regression"
    for option, is_unfit, needs in (
        (f"--metric {metric}", metric == "roc_auc" and classes != 2, "two classes"),
        (f"--metric {metric}", metric == "accuracy" and not classes, "classes"),
        (f"--metric {metric}", metric and is_regression, "classes"),
        ("--class-weight balanced", class_weight == "balanced" and is_regression, "classes"),
    ):
        if is_unfit:
            raise HalographError(f"{option} needs labels of {needs}. Leave it out.")


def _has_rare(counts: np.ndarray) -> bool:
    most, least = counts.max(), counts[counts > 0].min() + 1  # A handful shows no rarity.
    return bool(most >= _MAJORITY * counts.sum() and most >= _RARE * least)


def _unweighted(out: Tensor, weights: Tensor | None) -> Tensor:
    """A weight in the loss multiplies a class's learnt odds, and this divides them again."""
    return out if weights is None else out - weights.cpu().log().to(out)


def _counted(classes: Tensor, width: int) -> np.ndarray:
    """[width]: how often each class is among all workers' `classes` [n]."""
    return group.all_reduce(torch.bincount(classes, minlength=width)).cpu().numpy()


def _with_count(total: Tensor, count: int) -> Tensor:
    return torch.stack([total, torch.full_like(total, count)])


def _mean(rows: Tensor) -> Tensor:
    """The float64 mean [...] of all workers' rows [n, ...]."""
    total, count = group.all_reduce(_with_count(rows.sum(0, dtype=torch.float64), len(rows)))
    return total / count


def _moments(y: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance over all workers."""
    mean = _mean(y)
    variance = _mean((y - mean).square())
    # Rounding in the mean leaves a constant column a trace of variance.
    return mean, torch.where(variance.sqrt() > 1e-14 * mean.abs(), variance, 0)


def _as_matrix(y: Tensor) -> Tensor:
    return (y[:, None] if y.ndim == 1 else y).double()


def _lists(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
