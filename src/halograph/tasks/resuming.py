"""A run's checkpoints: when to write one, and which to go on from."""

import shutil
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from halograph.checkpoint.saving import Checkpoint, save
from halograph.cluster import group, stopping
from halograph.drafts import sync
from halograph.errors import HalographError
from halograph.options import flag
from halograph.tasks import run_folder
from halograph.tasks.settings import CHECKPOINT_SECONDS, RunSettings

_LEAST_GAP = 20  # By default, in the times that the last one took.
_KEPT = 2
# These may change when a run resumes.
_FREE = {"workers", "threads", "device", "storage", "memory", "balance", "placement", "timeout"}
_FREE |= {"epochs", "patience", "eval_every", "warm_start", "sampler", "sampler_timeout"}
_FREE |= {"resume", "checkpoints", "checkpoint_seconds", "trace", "tensorboard", "npy"}


class Checkpoints:
    """Collective, as are its methods. Only worker 0 is given the run's `folder`."""

    def __init__(self, folder: Path | None, settings: RunSettings, graph: dict[str, Any]) -> None:
        self._folder, self._settings = folder, settings
        self.enabled = settings.checkpoints and group.anywhere(folder is not None)
        fixed = {name: value for name, value in asdict(settings).items() if name not in _FREE}
        self._identity = {"graph": graph, "settings": fixed}
        self._damaged: set[int] = set()
        self.latest = self._open_latest() if settings.resume else None
        self._schedule(0)

    def is_due(self) -> tuple[bool, bool]:
        """Whether to write one now, and whether to stop then."""
        own = [time.monotonic() >= self._due, stopping.requested()]
        is_due, stops = group.table(own).sum(1) if group.num_workers() > 1 else own
        return self.enabled and bool(is_due or stops), bool(stops)

    def write(self, **objects: Any) -> None:
        start, numbers = time.monotonic(), self._numbers()
        if self._folder is not None:  # The run is unfinished again, and its log must last as well.
            (self._folder / run_folder.SUMMARY).unlink(missing_ok=True)
            sync(self._folder / run_folder.METRICS)
        save(self._path(max(numbers, default=0) + 1), identity=self._identity, **objects)
        whole = [number for number in numbers if number not in self._damaged]
        for number in set(numbers) - set(whole[: _KEPT - 1]) if self._folder else ():
            shutil.rmtree(self._path(number), ignore_errors=True)
        self._schedule(time.monotonic() - start)

    def _schedule(self, last_seconds: float) -> None:
        given = self._settings.checkpoint_seconds
        gap = max(CHECKPOINT_SECONDS, _LEAST_GAP * last_seconds) if given is None else given
        self._due = time.monotonic() + gap

    def _path(self, number: int) -> Path:
        return (self._folder or Path()) / run_folder.CHECKPOINTS / f"{number:06}"

    def _numbers(self) -> list[int]:
        """The newest first."""
        own = [] if self._folder is None else run_folder.checkpoint_numbers(self._folder)
        return group.from_first_worker(own)

    def _open_latest(self) -> Checkpoint | None:
        for number in self._numbers():
            try:
                checkpoint = Checkpoint(self._path(number))
            except HalographError as error:
                self._say(f"Note: {error}")
                self._damaged.add(number)
                continue
            self._check_same(checkpoint.values["identity"])
            position = checkpoint.values["position"]
            steps = f" and {position['step']:,} steps" * bool(position["step"])
            self._say(f"Resuming after {position['epoch']:,} epochs{steps}.")
            return checkpoint
        if self._damaged:
            raise HalographError("No checkpoint is whole. Start again with --overwrite alone.")
        self._say("There is no checkpoint to resume from, so the run starts afresh.")
        return None

    def _check_same(self, theirs: dict[str, Any]) -> None:
        ours = self._identity
        run_folder.check_same_graph(ours["graph"], theirs["graph"])
        # An option that is newer than the checkpoint has nothing to differ from.
        differences = [
            f"{flag(name)} is {ours['settings'].get(name)}, but was {value}"
            for name, value in theirs["settings"].items()
            if ours["settings"].get(name) != value
        ]
        if differences:
            raise HalographError(
                f"Cannot resume: {'; '.join(differences)}. Give the run's own options, or another "
                "--out."
            )

    def _say(self, text: str) -> None:
        if self._folder is not None:
            print(text, flush=True)
