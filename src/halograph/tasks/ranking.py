"""How well scores rank positives above negatives. Ties never count in a model's favour."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.sharded.exchange import Exchange


def joined(rows: Tensor) -> np.ndarray:
    """Collective: every worker's rows [n, ...], as float64."""
    workers = group.num_workers()
    copies = torch.cat([rows.detach().double()] * workers)
    return Exchange.sending([len(rows)] * workers)(copies).cpu().numpy()


def from_all_workers(scores: Tensor) -> np.ndarray:
    """Collective: every worker's scores [n], joined and sorted."""
    return np.sort(joined(scores))


def roc_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Both kinds must be there, and the negatives sorted. A tie counts as half."""
    below = sum(np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    above = len(negatives) - np.asarray(below) / 2
    return float(1 - above.mean() / len(negatives))


def average_precision(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The mean precision at each positive's score. Both are sorted."""
    true, false = (len(kind) - np.searchsorted(kind, positives) for kind in (positives, negatives))
    return float(np.mean(true / (true + false)))


def macro_average_precision(scores: np.ndarray, is_true: np.ndarray) -> float | None:
    """The mean over those columns of [n, classes] that have a true row; None if none has."""
    columns = ((own, true) for own, true in zip(scores.T, is_true.T, strict=True) if true.any())
    each = [average_precision(np.sort(own[true]), np.sort(own[~true])) for own, true in columns]
    return float(np.mean(each)) if each else None


def ranks(scores: Tensor, negatives: Tensor) -> Tensor:
    """[n], from 1: of each of `scores` [n] among its `negatives` [n, k]. Ties take the middle."""
    above, level = ((compare(scores[:, None])).sum(1) for compare in (negatives.gt, negatives.eq))
    return 1 + above + level.double() / 2


def summarize(ranks: np.ndarray, hits: Iterable[int]) -> dict[str, float]:
    shares = {f"hits@{k}": float(np.mean(ranks <= k)) for k in hits}
    return {"mrr": float(np.mean(1 / ranks)), **shares}
