"""How well scores rank positives above negatives. Ties never count in a model's favour."""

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
