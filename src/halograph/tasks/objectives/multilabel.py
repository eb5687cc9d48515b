"""Any number of labels a node."""

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.runs.summary import LabelSummary
from halograph.tasks import ranking
from halograph.tasks.objectives.objective import (
    Measured,
    Objective,
    as_lists,
    effective_size,
    f1,
    global_mean,
    unweighted,
)


class MultipleLabels(Objective):
    """`y` is 0 and 1 [n, width].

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
        weights = None if self._weights is None else self._beside(self._weights, out).to(out)
        return F.binary_cross_entropy_with_logits(
            out, y.to(out.dtype), reduction="none", pos_weight=weights
        ).mean(1)

    def columns(self, out: Tensor) -> dict[str, pa.Array]:
        chosen = self._chosen(out).numpy()
        if self._values is None:
            prediction = as_lists(chosen.astype(np.int8))
        else:
            offsets = np.concatenate([[0], chosen.sum(1).cumsum()])
            prediction = pa.ListArray.from_arrays(offsets, self._values.take(chosen.nonzero()[1]))
        probabilities = unweighted(out, self._weights).sigmoid()
        return {"prediction": prediction, "probabilities": as_lists(probabilities.numpy())}

    def baselines(self, y: Tensor) -> dict[str, float]:
        """Every node is given the same labels: those that score best on the training nodes."""
        assert self._shares is not None
        true = global_mean(y > 0).cpu().numpy()
        if self.metric == "average_precision":
            score = true.sum() / max(np.count_nonzero(true), 1)
        elif self.metric == "macro_f1":
            score = (f1(true, np.ones_like(true), true) * (self._shares > 0)).mean()
        else:
            order, counts = np.argsort(-self._shares, kind="stable"), np.arange(len(true)) + 1
            best = f1(self._shares[order].cumsum(), counts, self._shares.sum()).argmax()
            score = f1(true[order].cumsum(), counts, true.sum())[best]
        return {"most_frequent": float(score)}

    def repeating(self, earlier: Tensor, is_known: Tensor) -> Tensor:
        same = earlier.double()
        return same.where(is_known[:, None], same.new_tensor(self._shares)) - 0.5

    def describe(self) -> LabelSummary:
        weights = None if self._weights is None else self._weights.tolist()
        return {"class_weights": weights, "at_least_one": self._at_least_one}

    def _chosen(self, out: Tensor) -> Tensor:
        chosen = out > 0
        return chosen.scatter(1, out.argmax(1, True), True) if self._at_least_one else chosen

    def _measure(self, out: Tensor, y: Tensor) -> Measured:
        is_chosen, is_true = self._chosen(out), y > 0
        own = [(is_chosen & is_true).sum(0), is_chosen.sum(0), is_true.sum(0)]
        counts = torch.stack([*own, torch.full_like(own[0], len(y))])
        hits, chosen, true, (rows, *_) = group.all_reduce(counts).cpu().numpy()
        figures: dict[str, float | None] = {
            "micro_f1": float(f1(hits.sum(), chosen.sum(), true.sum())),
            "macro_f1": float(f1(hits, chosen, true).mean()),
        }
        if self.metric == "average_precision":
            chances = ranking.joined(unweighted(out, self._weights).sigmoid())
            figures[self.metric] = ranking.macro_average_precision(chances, ranking.joined(y) > 0)
        size = rows if self.metric == "micro_f1" else min(rows, effective_size(true))
        return Measured(figures, float(size))
