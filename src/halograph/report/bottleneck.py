"""What a run's epochs say of where the time went."""

import numpy as np

from halograph.runs.history import KINDS_OF_TIME, Epoch

_UNEVEN = 1.15  # The busiest worker over the mean.
_WAITING = 0.15  # Of an epoch, for the worker that waits least.


def phases(epochs: list[Epoch]) -> dict[str, list[Epoch]]:
    """The epochs before the first move and after the last, on the workers that ended the run."""
    epochs = [epoch for epoch in epochs if len(epoch.busy) == len(epochs[-1].busy)]
    moves = [number for number, epoch in enumerate(epochs) if number and epoch.moved]
    if not moves:
        return {"No nodes moved": epochs}
    return {"Before rebalancing": epochs[: moves[0]], "After rebalancing": epochs[moves[-1] :]}


def seconds(epochs: list[Epoch]) -> dict[str, np.ndarray]:
    """[workers] for each kind: medians, without the first epoch, which prepares."""
    return {
        kind: np.median(
            [np.add(e.forward[kind], e.backward[kind]) for e in epochs[1:] or epochs], 0
        )
        for kind in KINDS_OF_TIME
    }


def bottleneck(epochs: list[Epoch]) -> str:
    spent = seconds([*phases(epochs).values()][-1])
    compute, waiting = spent["compute"], spent["waiting"]
    epoch = max((compute + waiting).max(), 1e-9)
    uneven, least_wait = compute.max() / max(compute.mean(), 1e-9), waiting.min() / epoch
    if least_wait > max(_WAITING, (compute.max() - compute.mean()) / epoch):
        return (
            f"The bottleneck is communication: all workers wait for at least {least_wait:.0%} "
            "of an epoch. Fewer workers, larger batches or a faster link would help."
        )
    if uneven > _UNEVEN:
        return (
            f"The bottleneck is worker {compute.argmax()}: it computes {uneven:.2f} times as long "
            "as the mean, and the others wait. Look for other work on its machine."
        )
    return (
        f"The bottleneck is computation, which takes {compute.mean() / epoch:.0%} of an epoch. "
        "More workers, faster devices or a smaller model would help."
    )
