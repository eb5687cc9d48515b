"""One label a node."""

import numpy as np
import pyarrow as pa
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.kernels.ops.cross_entropy import cross_entropy
from halograph.runs.summary import LabelSummary
from halograph.tasks import ranking
from halograph.tasks.objectives.objective import (
    Measured,
    Objective,
    as_lists,
    effective_size,
    f1,
    global_counts,
    unweighted,
    with_count,
)

# Classes are rare if the largest holds this share of the training nodes, and so many times those
# of the smallest. Naming the largest for every node then earns much of a good model's accuracy.
_MAJORITY, _RARE = 0.4, 4


class Classes(Objective):
    """`y` is int64 [n]. `counts` [width] are those of the training nodes.

    A held-out row may have the class `width`, which no earlier row had. It is never guessed.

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
        self._positive = int(counts is None or not has_rare(counts) or counts.argmin() != 0)

    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        losses = cross_entropy(out, y)
        if self._weights is None:
            return losses
        return losses * self._beside(self._weights, out).to(losses)[y]

    def scored_losses(self, out: Tensor, y: Tensor) -> Tensor:
        return self.losses(out, y.where(y < out.size(1), out.argmin(1)))

    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        chosen = out.argmax(1).numpy()
        probabilities = unweighted(out, self._weights).softmax(1).numpy()
        return {
            "prediction": pa.array(chosen) if self._values is None else self._values.take(chosen),
            "probability": pa.array(probabilities[np.arange(len(chosen)), chosen]),
            "probabilities": as_lists(probabilities),
        }

    def baselines(self, y: Tensor) -> dict[str, float]:
        assert self._counts is not None
        counts = np.append(self._counts, 0)
        true, majority = global_counts(y, len(counts)), counts.argmax()
        shares, occurs = true / true.sum(), true > 0
        match self.metric:
            case "accuracy":
                return {"majority": float(shares[majority])}
            case "roc_auc":
                return {"majority": 0.5}
            case "average_precision":
                known = shares[:-1][occurs[:-1]]
                share = shares[self._positive] if len(self._counts) == 2 else known.mean()
                return {"majority": float(share)}
        # In macro-F1, to guess each class as often as it occurs does better than the majority.
        guessed, classes = counts / counts.sum(), occurs.sum() + ~occurs[majority]
        return {
            "majority": float(f1(shares, np.ones_like(shares), shares)[majority] / classes),
            "random": float(f1(guessed * shares, guessed, shares)[occurs].mean()),
        }

    def repeating(self, earlier: Tensor, is_known: Tensor) -> Tensor:
        assert self._counts is not None
        same = F.one_hot(earlier, len(self._counts)).double()
        return same.where(is_known[:, None], same.new_tensor(self._counts / self._counts.sum()))

    def describe(self) -> LabelSummary:
        is_binary = self._counts is not None and len(self._counts) == 2
        return {
            "class_weights": None if self._weights is None else self._weights.tolist(),
            "positive": self._positive if is_binary else None,
        }

    def _measure(self, out: Tensor, y: Tensor) -> Measured:
        guess, width = out.argmax(1), out.size(1)
        if self.metric == "accuracy":
            right, rows = group.all_reduce(with_count((guess == y).sum(), len(y))).tolist()
            return Measured({"accuracy": right / rows}, rows)
        hits, chosen, true = (
            global_counts(classes, width + 1) for classes in (y[guess == y], guess, y)
        )
        figures: dict[str, float | None] = {
            "accuracy": float(hits.sum() / true.sum()),
            "macro_f1": float(f1(hits, chosen, true)[chosen + true > 0].mean()),
        }
        size = effective_size(true)
        if self.metric == "macro_f1":
            return Measured(figures, size)
        # Any order of one class's nodes is as good as any other.
        if np.count_nonzero(true) < 2 or (width == 2 and not true[self._positive]):
            return Measured(figures | {self.metric: None}, size)
        # The very numbers that are written, so that their ties count as they will for the user.
        chances = unweighted(out, self._weights).softmax(1)
        if width > 2:
            is_true = ranking.joined(y)[:, None] == np.arange(width)
            figures[self.metric] = ranking.macro_average_precision(ranking.joined(chances), is_true)
            return Measured(figures, size)
        one, other = self._positive, 1 - self._positive

        def by_class(scores: Tensor) -> list[np.ndarray]:
            return [ranking.from_all_workers(scores[rows]) for rows in (y == one, y != one)]

        figures["roc_auc"] = ranking.roc_auc(*by_class(out[:, one] - out[:, other]))
        figures["average_precision"] = ranking.average_precision(*by_class(chances[:, one]))
        return Measured(figures, size if self.metric == "roc_auc" else float(true[one]))


def has_rare(counts: np.ndarray) -> bool:
    most, least = counts.max(), counts[counts > 0].min() + 1  # A handful shows no rarity.
    return bool(most >= _MAJORITY * counts.sum() and most >= _RARE * least)
