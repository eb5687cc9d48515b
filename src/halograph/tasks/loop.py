"""The training loop: timing, validation, early stopping and the best weights."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from halograph.embedding.table import ShardedEmbedding, tables_in
from halograph.errors import HalographError
from halograph.optim import SparseAdam
from halograph.sharded import reductions
from halograph.sharded.trace import Trace
from halograph.tasks.profile import Timings, timed
from halograph.tasks.settings import RunSettings, Settings

Batch = TypeVar("Batch")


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
    timings: Timings  # Of training alone.
    moved: bool  # Whether nodes moved just before it.
    valid: float | None = None
    valid_loss: float | None = None


@dataclass(frozen=True)
class Fit:
    epochs: int
    best_epoch: int
    seconds: float
    balancing_seconds: float  # Deciding on moves, and making them.


def fit(
    model: nn.Module,
    train_epoch: Callable[[], Tensor],
    validate: Callable[[], Scores] | None,
    settings: RunSettings,
    report: Callable[[Epoch], None],
    *,
    rebalance: Callable[[int], bool] | None = None,
    trace: Trace | None = None,
) -> Fit:
    """Train, and leave `model` in evaluation mode with the weights that validated best.

    `train_epoch` returns its loss. It and `validate` must give all workers the same values, since
    each decides by itself when to stop. Without `validate`, the last weights stay. `rebalance` is
    called between epochs, with the number left. `trace` records the epochs that `settings` names.
    """
    best, best_epoch, best_weights = None, 0, _Best(model)
    total_seconds = balancing_seconds = 0.0
    for epoch in range(1, settings.epochs + 1):
        model.train()
        start = time.perf_counter()
        moved = epoch > 1 and rebalance is not None and rebalance(settings.epochs - epoch + 1)
        balancing_seconds += time.perf_counter() - start
        with trace.section(f"epoch {epoch}") if trace and settings.traces(epoch) else nullcontext():
            loss, timings = timed(train_epoch)
        require_finite(loss, f"training loss of epoch {epoch}")
        total_seconds += timings.seconds
        if validate is None or (epoch % settings.eval_every and epoch < settings.epochs):
            report(Epoch(epoch, loss, timings, moved))
            continue
        model.eval()
        with torch.no_grad():
            scores = validate()
        require_finite(scores.loss, f"validation loss of epoch {epoch}")
        report(Epoch(epoch, loss, timings, moved, scores.metric, scores.loss))
        if best is None or scores.beats(best):
            best, best_epoch = scores, epoch
            if epoch < settings.epochs:
                best_weights.keep()
        elif 0 < settings.patience <= epoch - best_epoch:
            break
    if 0 < best_epoch < epoch:
        best_weights.restore()
    model.eval()
    return Fit(epoch, best_epoch or epoch, total_seconds, balancing_seconds)


def adam(model: nn.Module, settings: Settings) -> list[Optimizer]:
    """For the parameters, and for any tables."""
    options = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
    tables = tables_in(model).values()
    sparse = [SparseAdam(tables, lr=settings.lr)] if tables else []
    return [torch.optim.Adam(model.parameters(), **options), *sparse]  # type: ignore[arg-type]


def descent(
    optimizers: Sequence[Optimizer],
    batches: Callable[[], Iterable[Batch]],
    losses: Callable[[Batch], Tensor],
) -> Callable[[], Tensor]:
    """A function that takes a step for each of an epoch's batches, and returns their mean loss
    without waiting for a GPU. `losses` gives this worker's, one for each of its examples."""

    def step(batch: Batch) -> Tensor:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = reductions.mean(losses(batch))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss.detach()

    return lambda: torch.stack([*map(step, batches())]).mean()


class _Best:
    """A copy of a model's weights, and of its tables in their own storage."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._weights: dict[str, Tensor] = {}
        self._tables: dict[ShardedEmbedding, ShardedEmbedding] = {}

    def keep(self) -> None:
        self._weights = {name: value.clone() for name, value in self._model.state_dict().items()}
        for table in tables_in(self._model).values():
            if table in self._tables:
                self._tables[table]._copy_rows(table)
            else:
                self._tables[table] = copy.deepcopy(table)

    def restore(self) -> None:
        self._model.load_state_dict(self._weights)
        for table, kept in self._tables.items():
            table._copy_rows(kept)


def require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise HalographError(
            f"Training diverged: the {what} is {value}. Lower --lr, and scale very large "
            "features or edge weights down."
        )
