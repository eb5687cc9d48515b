"""Telling the user how training goes: metrics.jsonl, and a bar or plain lines."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich import progress
from rich.console import Console

from halograph.base.atomic import explaining
from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.runs.run_folder import METRICS, TENSORBOARD
from halograph.runs.settings import RunSettings
from halograph.tasks.loop import Epoch

LINES = 10
QUIET_SECONDS = 30.0

Report = Callable[[Epoch], None]


@contextmanager
def reporting(
    folder: Path | None, settings: RunSettings, metric: str, done: int
) -> Iterator[Report]:
    """Yield the function to call after each epoch past `done`. Without a folder it does nothing."""
    if folder is None:
        yield lambda epoch: None
        return
    display = _bar if sys.stdout.isatty() and Console().is_interactive else _lines
    with (
        _log(folder / METRICS, done) as log,
        display(settings.epochs) as show,
        _board(folder / TENSORBOARD, done) if settings.tensorboard else nullcontext() as board,
    ):
        valid = ""

        def report(epoch: Epoch) -> None:
            nonlocal valid
            line = asdict(epoch)
            timings = line.pop("timings")
            log(line | timings)
            for name in ("loss", "valid", "valid_loss", "seconds"):
                if board and (value := (line | timings)[name]) is not None:
                    board.add_scalar(name, value, epoch.epoch)
            if epoch.valid is not None:
                valid = f"  valid {metric} {epoch.valid:.4f}"
            show(epoch.epoch, f"loss {epoch.loss:.4f}{valid}  {epoch.timings.seconds:.3f} s")

        yield report


@contextmanager
def _log(path: Path, done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Lines that the disk has no room for wait until it has: ending the run would cost more."""
    waiting = bytearray()

    def append(line: dict[str, Any]) -> None:
        is_behind = bool(waiting)
        waiting.extend(json.dumps(line).encode() + b"\n")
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


def _board(folder: Path, done: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(folder), purge_step=done + 1, flush_secs=10)


@contextmanager
def _bar(epochs: int) -> Iterator[Callable[[int, str], None]]:
    with progress.Progress(
        progress.BarColumn(bar_width=None),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeRemainingColumn(),
        refresh_per_second=4,
    ) as bar:
        task = bar.add_task("", total=epochs)
        yield lambda epoch, text: bar.update(task, completed=epoch, description=text)


@contextmanager
def _lines(epochs: int) -> Iterator[Callable[[int, str], None]]:
    """About `LINES` lines for a quick run, and a sign of life now and then for a slow one."""
    due = 0.0

    def show(epoch: int, text: str) -> None:
        nonlocal due
        if epoch % max(1, epochs // LINES) == 0 or epoch == epochs or time.monotonic() >= due:
            print(f"epoch {epoch:>{len(str(epochs))}}/{epochs}  {text}", flush=True)
            due = time.monotonic() + QUIET_SECONDS

    yield show


def describe_resources() -> str:
    return ", ".join(f"{name} {value}" for name, value in resources().items())


def resources() -> dict[str, Any]:
    return {
        "workers": group.num_workers(),
        "threads": torch.get_num_threads(),
        "device": group.device().type,
    }
