"""Reading a finished run: its files are whole, and all of one and the same run."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from halograph.base import atomic, checksums
from halograph.base.errors import HalographError
from halograph.cluster.job import outside_place
from halograph.runs import run_folder
from halograph.runs.summary import Summary

_ATTEMPTS = 3

T = TypeVar("T")
_Stamp = tuple[int, int, int]


class Snapshot:
    """A finished run as it is now. It needs no torch, and workers can be handed it.

    Attributes:
        summary: What summary.json holds.
        identity: Equal for equal runs, on any machine.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib may raise)
        for _ in range(_ATTEMPTS):
            before = self._stamp(run_folder.SUMMARY)
            try:
                self._open()
            except (HalographError, OSError):
                if self._stamp(run_folder.SUMMARY) == before:
                    raise
            if self._stamp(run_folder.SUMMARY) == before:
                return
        raise self._replaced()

    def has(self, name: str) -> bool:
        """Whether the run wrote this file."""
        return name in self._stamps

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """The path to read. Refuses, also after the block, if another file has taken its place."""
        if self._stamps.get(name) is None:
            raise run_folder.damaged(self.path, name, "is gone")
        try:
            self.verify(name)
            yield self._locate(name)
        except Exception:
            self._check(name)
            self.summary.verify(self._locate(name))  # The likeliest cause.
            raise
        self._check(name)

    def read(self, name: str, reader: Callable[[Path], T]) -> T:
        with self.file(name) as path:
            try:
                return reader(path)
            except (HalographError, MemoryError):
                raise
            except Exception as error:  # Damage that no checksum covers raises many kinds.
                raise run_folder.damaged(self.path, name, f"cannot be read ({error})") from None

    def ids(self, name: str) -> pa.Array:
        """Those of one of its tables."""
        return self.read(name, partial(pq.read_table, columns=["id"]))["id"].combine_chunks()

    def placement(self, fingerprint: str, workers: int) -> np.ndarray:
        """[nodes]: the one that it ended with, if that was on this graph and these workers."""
        if self.summary.graph["fingerprint"] != fingerprint:
            other = "another graph"
        elif (theirs := self.summary.settings["workers"]) != workers:
            other = f"{theirs} workers, not {workers}"
        elif not self.has(run_folder.PLACEMENT):
            other = "batches" if self.summary.model else "`halograph embed`"
        else:
            return self.read(run_folder.PLACEMENT, np.load)
        raise HalographError(f"--placement {self.path} was found for {other}. Leave it out.")

    def verify(self, name: str) -> None:
        """Refuse a damaged file. Of a machine's workers only the first reads it, and only once."""
        if self._stamps.get(name) is None:
            return
        self._check(name)
        place = outside_place()
        if name not in self._verified and (place is None or place.local_rank == 0):
            self.summary.verify(self._locate(name))
            self._verified.add(name)

    def _open(self) -> None:
        file = self._locate(run_folder.SUMMARY)
        if (summary := Summary.read(file.parent)) is None:
            if (self.path / run_folder.UNFINISHED).is_file():
                raise HalographError(f"{self.path} is unfinished. Finish it with --resume.")
            raise HalographError(f"{self.path} is not a run folder.")
        self.summary, self.identity = summary, checksums.of_json(json.loads(file.read_bytes()))
        listed: Iterable[str] | None = summary.files
        if listed is None:  # A run from before there were checksums, and splits.
            known = run_folder.FILES - {run_folder.SPLIT}
            listed = [name for name in known if self._locate(name).is_file()]
        self._stamps = {name: self._stamp(name) for name in listed if name in run_folder.FILES}
        self._verified: set[str] = set()

    def _locate(self, name: str) -> Path:
        """A finished extension moves in file by file, and its summary moves last."""
        extension = self.path / atomic.NEXT
        is_moving = (extension / run_folder.SUMMARY).is_file() and (extension / name).is_file()
        return (extension if is_moving else self.path) / name

    def _stamp(self, name: str) -> _Stamp | None:
        try:
            status = self._locate(name).stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _check(self, name: str) -> None:
        if self._stamp(name) != self._stamps[name]:
            raise self._replaced()

    def _replaced(self) -> HalographError:
        return HalographError(
            f"The run {self.path} was replaced while it was being read. Run the command again."
        )
