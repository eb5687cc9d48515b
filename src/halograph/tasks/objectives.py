"""The loss, the metric and the predictions for each kind of label.

`out` is a model's output [n, width] and `y` the labels of the same nodes. Scores are computed from
counts summed over the workers, so they do not depend on who holds which node.
"""

from abc import ABC, abstractmethod

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.kernels.cross_entropy import cross_entropy
from halograph.store.format import Labels
from halograph.tasks import ranking
from halograph.tasks.loop import Scores


class Objective(ABC):
    metric: str

    @abstractmethod
    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        """[n]."""

    @abstractmethod
    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        """`prediction` and what goes with it, for an `out` on the CPU."""

    @abstractmethod
    def _measure(self, out: Tensor, y: Tensor) -> tuple[float, dict[str, float]]:
        """The metric over all workers' rows, and further figures. Collective."""

    def scores(self, out: Tensor, y: Tensor) -> Scores:
        """Collective. Some worker must have a row."""
        metric, details = self._measure(out, y)
        return Scores(metric, _mean(self.losses(out, y)).item(), details)

    def output_scale(self) -> tuple[Tensor, Tensor] | None:
        """The factor and offset [width] that bring `out` to the user's units, if it needs any."""
        return None


class Classes(Objective):
    """One label a node: `y` is int64 [n]."""

    def __init__(self, values: pa.Array | None, metric: str = "accuracy") -> None:
        self._values, self.metric = values, metric

    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(out, y)

    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        classes = pa.array(out.argmax(1).numpy())
        probabilities = out.softmax(1).numpy()
        return {
            "prediction": classes if self._values is None else self._values.take(classes),
            "probability": pa.array(probabilities.max(1)),
            "probabilities": _lists(probabilities),
        }

    def _measure(self, out: Tensor, y: Tensor) -> tuple[float, dict[str, float]]:
        accuracy = _mean(out.argmax(1) == y).item()
        if self.metric == "accuracy":
            return accuracy, {}
        odds = out[:, 1] - out[:, 0]
        kinds = [ranking.from_all_workers(odds[y == label]) for label in (1, 0)]
        return ranking.roc_auc(*kinds), {"accuracy": accuracy}


class MultipleLabels(Objective):
    """Any number of labels a node: `y` is 0 and 1 [n, width]."""

    metric = "micro_f1"

    def __init__(self, values: pa.Array | None) -> None:
        self._values = values

    def losses(self, out: Tensor, y: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(out, y.to(out.dtype), reduction="none").mean(1)

    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        chosen = (out > 0).numpy()
        if self._values is None:
            prediction = _lists(chosen.astype(np.int8))
        else:
            offsets = np.concatenate([[0], chosen.sum(1).cumsum()])
            prediction = pa.ListArray.from_arrays(offsets, self._values.take(chosen.nonzero()[1]))
        return {"prediction": prediction, "probabilities": _lists(out.sigmoid().numpy())}

    def _measure(self, out: Tensor, y: Tensor) -> tuple[float, dict[str, float]]:
        chosen, true = out > 0, y > 0
        counts = torch.stack([(chosen & true).sum(), chosen.sum() + true.sum()])
        hits, total = group.all_reduce(counts).tolist()
        return 2 * hits / max(total, 1), {}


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

    def _measure(self, out: Tensor, y: Tensor) -> tuple[float, dict[str, float]]:
        y = _as_matrix(y)
        _, variance = _moments(y)
        errors = self._in_user_units(out) - y
        squared, absolute = _mean(errors.square()), _mean(errors.abs())
        # As in scikit-learn: targets count alike, and a constant one scores 1 only if hit exactly.
        each = torch.where(variance > 0, 1 - squared / variance, (squared == 0).double())
        r2, rmse, mae = each.mean().item(), squared.mean().sqrt().item(), absolute.mean().item()
        return max(r2, 0.0), {"r2": r2, "rmse": rmse, "mae": mae}

    def _in_user_units(self, out: Tensor) -> Tensor:
        return out.double() * self._deviation.to(out.device) + self._offset.to(out.device)


def choose_objective(
    labels: Labels, values: pa.Array | None, train_y: Tensor | None, metric: str | None
) -> Objective:
    """Collective. `values` are the labels as the user wrote them."""
    classes = labels.width if labels.kind == "class" else 0
    if metric and (classes != 2 if metric == "roc_auc" else not classes):
        needs = "two classes" if metric == "roc_auc" else "classes"
        raise HalographError(f"--metric {metric} needs labels of {needs}. Leave it out.")
    if classes:
        return Classes(values, metric or "accuracy")
    return MultipleLabels(values) if labels.kind == "multilabel" else Regression(train_y)


def _mean(rows: Tensor) -> Tensor:
    """The float64 mean [...] of all workers' rows [n, ...]."""
    total = rows.sum(0, dtype=torch.float64)
    total, count = group.all_reduce(torch.stack([total, torch.full_like(total, len(rows))]))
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
