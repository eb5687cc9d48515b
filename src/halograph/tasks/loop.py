"""The training loop: timing, validation, early stopping and the best weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.kernels import clock
from halograph.tasks.settings import Settings


@dataclass(frozen=True)
class Scores:
    """A model's quality on one set. `metric` lies between 0 and 1, and more is better."""

    metric: float
    loss: float
    details: dict[str, float]

    def beats(self, other: "Scores") -> bool:
        # A metric such as accuracy moves in steps, so the loss settles its many ties.
        return (self.metric, -self.loss) > (other.metric, -other.loss)


@dataclass(frozen=True)
class Epoch:
    """A line of metrics.jsonl."""

    epoch: int  # From 1.
    loss: float
    seconds: float  # The slowest worker's, for training alone.
    busy: list[float]  # Each worker's seconds without waiting.
    valid: float | None = None
    valid_loss: float | None = None


@dataclass(frozen=True)
class Fit:
    epochs: int
    best_epoch: int
    seconds: float


def fit(
    model: nn.Module,
    train_epoch: Callable[[], Tensor],
    validate: Callable[[], Scores] | None,
    settings: Settings,
    report: Callable[[Epoch], None],
) -> Fit:
    """Train, and leave `model` in evaluation mode with the weights that validated best.

    `train_epoch` returns its loss. It and `validate` must give all workers the same values, since
    each decides by itself when to stop. Without `validate`, the last weights stay.
    """
    best, best_epoch, best_weights = None, 0, None
    total_seconds = 0.0
    for epoch in range(1, settings.epochs + 1):
        model.train()
        loss, seconds, busy = _timed(train_epoch)
        require_finite(loss, f"training loss of epoch {epoch}")
        total_seconds += seconds
        if validate is None or (epoch % settings.eval_every and epoch < settings.epochs):
            report(Epoch(epoch, loss, seconds, busy))
            continue
        model.eval()
        with torch.no_grad():
            scores = validate()
        require_finite(scores.loss, f"validation loss of epoch {epoch}")
        report(Epoch(epoch, loss, seconds, busy, scores.metric, scores.loss))
        if best is None or scores.beats(best):
            best, best_epoch = scores, epoch
            best_weights = {name: value.clone() for name, value in model.state_dict().items()}
        elif 0 < settings.patience <= epoch - best_epoch:
            break
    if best_weights is not None:
        model.load_state_dict(best_weights)
    model.eval()
    return Fit(epoch, best_epoch or epoch, total_seconds)


def require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise HalographError(
            f"Training diverged: the {what} is {value}. Lower --lr, and scale very large "
            "features or edge weights down."
        )


def _timed(train_epoch: Callable[[], Tensor]) -> tuple[float, float, list[float]]:
    """The epoch's loss, its seconds, and each worker's busy seconds."""
    waited, start = group.waited(), clock.now(group.device())
    loss = train_epoch()
    seconds = clock.seconds(start, clock.now(group.device()))
    times = torch.zeros(2, group.num_workers(), dtype=torch.float64)
    times[0, group.rank()] = seconds
    times[1, group.rank()] = seconds - (group.waited() - waited)
    all_seconds, busy = group.all_reduce(times).tolist()
    return float(loss), max(all_seconds), busy
