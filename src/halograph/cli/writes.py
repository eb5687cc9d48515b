"""A script's files, which all its workers would otherwise write at once.

Each usual way to write becomes collective. When all workers have come to it, one writes for those
who see the same file, and then all go on. That holds only for calls by the user's own code, since
a library may write on one worker alone, as a compiler's cache does.
"""

import builtins
import io
import logging
import os
import random
import secrets
import shutil
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Dataset

import halograph
from halograph.base import atomic
from halograph.cluster import group, scratch
from halograph.store.graph import Graph

Function = Callable[..., Any]
_LIBRARIES = {*sys.stdlib_module_names, "halograph", "torch", "torch_geometric"}


@contextmanager
def shared_writes() -> Iterator[None]:
    """Collective."""
    if group.num_workers() == 1:
        yield
        return
    writes = _Writes()
    ways: list[tuple[object, str, Function]] = [
        (torch, "save", writes.save_object),
        (np, "save savez savez_compressed savetxt", writes.save),
        (builtins, "open", writes.open),
        (Path, "open", writes.open),
        (Path, "mkdir unlink write_text write_bytes", writes.change),
        (os, "makedirs mkdir remove unlink rename replace", writes.change),
        (shutil, "rmtree", writes.change),
        (logging.FileHandler, "_open", writes.open_log),
        (Dataset, "__init__", writes.prepare_in_turn),
        (halograph, "build", writes.build),
        (halograph, "rank", writes.hand_over),
    ]
    with ExitStack() as originals:
        originals.callback(writes.end)
        originals.callback(setattr, torch, "save", torch.save)
        torch.save = _whole(torch.save)
        originals.callback(setattr, torch, "load", torch.load)
        torch.load = _onto_own_card(torch.load)
        for owner, names, way in ways:
            for name in names.split():
                original = getattr(owner, name)
                originals.callback(setattr, owner, name, original)
                setattr(owner, name, writes.rerouted(original, way))
        yield


class _Writes:
    """Each way takes the original function, whether the user's code calls it, and the arguments."""

    def __init__(self) -> None:
        self._script: tuple[int, int] | None = os.getpid(), threading.get_ident()
        self._is_collective = True
        self._opened: set[str] = set()  # For writing.

    def rerouted(self, original: Function, way: Function) -> Function:
        @wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._is_in_step():
                return original(*args, **kwargs)
            is_users = _is_users(sys._getframe(1).f_globals)
            with self._as_collective(False):  # What the original calls in its turn.
                return way(original, is_users, *args, **kwargs)

        return call

    def end(self) -> None:
        self._script = None

    def _is_in_step(self) -> bool:
        """Whether all workers do what this thread is doing."""
        return self._is_collective and self._script == (os.getpid(), threading.get_ident())

    @contextmanager
    def _as_collective(self, is_collective: bool) -> Iterator[None]:
        before, self._is_collective = self._is_collective, is_collective
        try:
            yield
        finally:
            self._is_collective = before

    def hand_over(self, rank: Function, is_users: bool) -> Any:
        """A script that tells the workers apart may write on any of them, so it is left to."""
        if is_users:
            self.end()
        return rank()

    def save_object(
        self, save: Function, is_users: bool, obj: Any, f: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self.save(lambda file: save(obj, file, *args, **kwargs), is_users, f)

    def build(self, build: Function, _: bool, path: str, *args: Any, **kwargs: Any) -> Graph:
        return _once(path, lambda: build(path, *args, **kwargs)) or Graph(path)

    def save(self, save: Function, is_users: bool, *args: Any, **kwargs: Any) -> Any:
        if not (is_users and args and _is_path(args[0])):
            return save(*args, **kwargs)
        # The others go through it too, since a spread tensor is gathered as it is saved.
        save(args[0] if _writer_of(args[0]) == group.rank() else _Sink(), *args[1:], **kwargs)
        return group.barrier()

    def change(self, change: Function, is_users: bool, *args: Any, **kwargs: Any) -> Any:
        if not (is_users and args and _is_path(args[0])):
            return change(*args, **kwargs)
        return _once(args[0], lambda: change(*args, **kwargs))

    def open(
        self, open_: Function, is_users: bool, file: Any, mode: str = "r", *a: Any, **k: Any
    ) -> Any:
        if not (is_users and _is_path(file) and set(mode) & set("wax") and "+" not in mode):
            with self._as_collective(True):
                return open_(file, mode, *a, **k)
        if not self._opened:  # Only now, since a hook slows Python a little for good.
            sys.addaudithook(self._wait_for_writer)
        self._opened.add(os.path.realpath(file))
        opened = _once(file, lambda: open_(file, mode, *a, **k))
        if isinstance(opened, io.TextIOWrapper):  # A worker may be killed at any time.
            opened.reconfigure(line_buffering=True)
        return opened or open_(Path(os.devnull), mode.replace("x", "w"), *a, **k)

    def _wait_for_writer(self, event: str, args: tuple[Any, ...]) -> None:
        """Before anything reads a file that the script has opened to write."""
        is_file = event == "open" and self._is_in_step() and _is_path(args[0])
        if is_file and os.path.realpath(args[0]) in self._opened:
            group.barrier()

    def open_log(self, open_: Function, _: bool, handler: logging.FileHandler) -> Any:
        """Not collective, since a record may be what opens it."""
        return open_(handler) if group.rank() == 0 else Path(os.devnull).open("w", errors="replace")

    def prepare_in_turn(self, prepare: Function, _: bool, *args: Any, **kwargs: Any) -> None:
        """Worker 0 downloads and processes a data set, and those on its disk then find it there."""
        for turn in range(group.num_workers()):
            if turn == group.rank():
                prepare(*args, **kwargs)
            group.barrier()
        _take_random_states_of_worker_0()


class _Sink(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)


def _whole(save: Function) -> Any:
    """`torch.save`, whose file appears only when it is complete, however many write it."""

    @wraps(save)
    def save_whole(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        path = Path(os.path.realpath(f)) if _is_path(f) else None
        if path is None or not path.parent.is_dir() or (path.exists() and not path.is_file()):
            save(obj, f, *args, **kwargs)
            return
        with (
            tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as folder,
            scratch.removed_if_killed(Path(folder)),
        ):
            save(obj, Path(folder, path.name), *args, **kwargs)
            atomic.put_in_place(Path(folder, path.name), path)

    return save_whole


def _onto_own_card(load: Function) -> Any:
    """`torch.load`, which would put every worker's tensors on the card of the one that saved."""
    own, workers = group.device(), range(group.num_workers())
    cards = {f"{own.type}:{card}": str(own) for card in workers} if own.type != "cpu" else None

    @wraps(load)
    def load_here(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load(f, cards if map_location is None else map_location, *args, **kwargs)

    return load_here


def _is_path(file: object) -> bool:
    return isinstance(file, str | os.PathLike)


def _is_users(module: dict[str, Any]) -> bool:
    name, folders = module.get("__name__", ""), Path(module.get("__file__") or "").parts
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return name == "__main__" or not (is_installed or name.partition(".")[0] in _LIBRARIES)


def _once(path: str, change: Callable[[], Any]) -> Any:
    """Collective: `change()` on the writer of `path`, and None elsewhere. All raise its error."""
    writer, result, failure = _writer_of(path), None, None
    try:
        result = change() if writer == group.rank() else None
    except OSError as error:
        failure = error
    told = group.all_gather_json(failure and [failure.errno, failure.strerror])[writer]
    if told:
        raise failure or OSError(*told, os.fspath(path))
    return result


def _writer_of(path: str) -> int:
    """Collective: one of the workers for whom `path` is the same file as for this one."""
    own = [socket.gethostname(), os.path.realpath(path)]
    everyone = group.all_gather_json(own)
    if len({host for host, _ in everyone}) == 1:
        return everyone.index(own)
    # Whether machines share a folder shows only in a file that one makes and another finds.
    folder = next(folder for folder in Path(own[1]).parents if folder.is_dir())
    same_path = [theirs for _, theirs in everyone].index(own[1])
    claim = folder / f".halograph-{group.all_gather_json(secrets.token_hex(8))[same_path]}"
    writer, is_claimed = everyone.index(own), False
    try:
        for claimant in (group.rank() == 0, group.rank() > 0):
            if claimant and writer == group.rank():
                writer, is_claimed = _claim(claim)
            group.barrier()
    finally:
        if is_claimed:
            claim.unlink()
    return group.all_gather_json(writer)[everyone.index(own)]


def _claim(claim: Path) -> tuple[int, bool]:
    """The worker who made the link first, and whether it is this one."""
    try:
        claim.symlink_to(str(group.rank()))
    except FileExistsError:
        return int(claim.readlink().name), False
    except OSError:  # Nothing can be made here, which the write itself will say.
        return group.rank(), False
    return group.rank(), True


def _take_random_states_of_worker_0() -> None:
    torch.set_rng_state(group.broadcast(torch.get_rng_state()))
    name, keys, *rest = np.random.get_state()
    own = [random.getstate(), [name, np.asarray(keys).tolist(), *rest]]
    (version, words, spare), numpys = group.broadcast_json(own)
    random.setstate((version, tuple(words), spare))
    np.random.set_state(tuple(numpys))
