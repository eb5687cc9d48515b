"""metrics.jsonl, which has a line for each epoch."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from halograph.base.atomic import explaining
from halograph.base.errors import HalographError
from halograph.runs.run_folder import METRICS

KINDS_OF_TIME = ("compute", "transfer", "waiting")
_FIRST_KEYS = ("epoch", "loss", "moved", "valid", "valid_loss")  # For whoever follows the file.


@dataclass(frozen=True)
class Timings:
    """In seconds. Each list has a figure per worker."""

    seconds: float  # The slowest worker's.
    busy: list[float]
    cpu: list[float]
    forward: dict[str, list[float]]  # By kind of time. With the loss and the update.
    backward: dict[str, list[float]]
    memory: list[int] = field(default_factory=list)  # Bytes on its device, at the end.
    sent: list[list[int]] = field(default_factory=list)  # Bytes of rows, to each other worker.


@dataclass(frozen=True, kw_only=True)
class Epoch(Timings):
    """Its timings are of training alone."""

    epoch: int  # From 1.
    loss: float
    moved: bool  # Whether nodes moved just before it.
    valid: float | None = None
    valid_loss: float | None = None


def read_epochs(run: Path) -> list[Epoch]:
    try:
        lines = (run / METRICS).read_bytes().split(b"\n")[:-1]  # The last may be half written.
        epochs = [Epoch(**json.loads(line)) for line in lines]
    except (OSError, TypeError, ValueError) as error:
        raise HalographError(f"Cannot read {run / METRICS}: {error}") from None
    if not epochs:
        raise HalographError(f"{run} has not finished an epoch yet.")
    return epochs


@contextmanager
def appending(run: Path, done: int) -> Iterator[Callable[[Epoch], None]]:
    """Lines that the disk has no room for wait until it has: ending the run would cost more."""
    path, waiting = run / METRICS, bytearray()

    def append(epoch: Epoch) -> None:
        is_behind = bool(waiting)
        waiting.extend(json.dumps(dict.fromkeys(_FIRST_KEYS) | asdict(epoch)).encode() + b"\n")
        try:
            with explaining(path):
                while waiting:
                    del waiting[: file.write(waiting)]
        except HalographError as error:
            if not is_behind:
                print(f"Warning: {error} The run goes on, and tries again.", file=sys.stderr)

    with path.open("ab", buffering=0) as file:
        file.truncate(_bytes_until(path, done))  # Epochs after the checkpoint run again.
        yield append


def _bytes_until(path: Path, epoch: int) -> int:
    """Of the log's whole lines up to that epoch. A full disk may have cost it some."""
    size = 0
    with path.open("rb") as lines, suppress(KeyError, TypeError, ValueError):
        for line in lines:
            if not line.endswith(b"\n") or json.loads(line)["epoch"] > epoch:
                break
            size += len(line)
    return size
