"""Metrics over many classes or labels at once, as scikit-learn defines them."""

import numpy as np


def f1(hits: np.ndarray, chosen: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Elementwise, from counts. It is 0 for a class that is neither chosen nor true."""
    total = chosen + true
    return 2 * hits / np.where(total > 0, total, 1)


def macro_average_precision(scores: np.ndarray, is_true: np.ndarray) -> float | None:
    """The mean over those columns of [n, classes] that have a true row; None if none has."""
    occurs = is_true.any(0)
    if not occurs.any():
        return None
    order = np.argsort(-scores[:, occurs], axis=0)
    scores, is_true = (np.take_along_axis(a[:, occurs], order, 0) for a in (scores, is_true))
    # Equal scores share the precision at the last of them.
    places = np.arange(len(scores))[:, None]
    ends = np.where(np.diff(scores, axis=0, append=np.nan) != 0, places, len(scores))
    ends = np.minimum.accumulate(ends[::-1])[::-1]
    precision = np.take_along_axis(is_true.cumsum(0), ends, 0) / (ends + 1)
    return float(np.mean((precision * is_true).sum(0) / is_true.sum(0)))


def effective_size(counts: np.ndarray) -> float:
    """The rows in equal classes that give a mean over classes the noise that `counts` give it."""
    counts = counts[counts > 0]
    return float(len(counts) ** 2 / (1 / counts).sum()) if len(counts) else 1.0
