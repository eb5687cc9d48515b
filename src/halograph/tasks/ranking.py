"""How well scores rank positives above negatives. Ties never count in a model's favour."""

from collections.abc import Iterable

import numpy as np
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.exchange import Exchange


def from_all_workers(scores: Tensor) -> np.ndarray:
    """Collective: every worker's scores [n], joined and sorted."""
    workers = group.num_workers()
    joined = Exchange.sending([len(scores)] * workers)(scores.detach().double().repeat(workers))
    return np.sort(joined.cpu().numpy())


def negatives_above(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """[positives]: how many of the sorted `negatives` beat each, a tie counting as half."""
    below = sum(np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    return len(negatives) - np.asarray(below) / 2


def roc_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """One half, as by chance, if either kind is missing."""
    if not (len(positives) and len(negatives)):
        return 0.5
    return float(1 - negatives_above(positives, negatives).mean() / len(negatives))


def average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The mean precision at each positive's score. Both are sorted."""
    true, false = (len(kind) - np.searchsorted(kind, positives) for kind in (positives, negatives))
    return float(np.mean(true / (true + false)))


def ranks(scores: Tensor, rivals: Tensor) -> Tensor:
    """[n], from 1: of each of `scores` [n] among its `rivals` [n, k]. Ties take the middle."""
    above, level = ((compare(scores[:, None])).sum(1) for compare in (rivals.gt, rivals.eq))
    return 1 + above + level.double() / 2


def summarize(ranks: np.ndarray, hits: Iterable[int]) -> dict[str, float]:
    shares = {f"hits@{k}": float(np.mean(ranks <= k)) for k in hits}
    return {"mrr": float(np.mean(1 / ranks)), **shares}
