"""Where a run works until it is finished, and what a failure leaves of it."""

import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from halograph.drafts import swap, sync
from halograph.errors import HalographError
from halograph.store.folder import check_destination
from halograph.tasks.run_folder import (
    CHECKPOINTS,
    FILES,
    STORE,
    SUMMARY,
    UNFINISHED,
    checkpoint_numbers,
    read_summary,
)


@contextmanager
def staged(
    path: Path, *, overwrite: bool, resume: bool = False, inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yield the folder to work in, which is a finished run at `path` if the block succeeds.

    That is `path` itself, or a hidden one beside a run that is to be replaced. If the block
    fails, the folder stays only if it has something to resume from.
    """
    path = path.expanduser().resolve()
    beside = path.with_name(f".{path.name}.partial-next")
    if Path.cwd().is_relative_to(path):
        raise HalographError(f"--out {path} holds the current folder. Give the run its own.")
    is_taken, is_unfinished = _is_run(path), (path / UNFINISHED).is_file()
    in_place = not is_taken or (resume and (is_unfinished or not overwrite))
    folder = path if in_place and not (resume and checkpoint_numbers(beside)) else beside
    if folder == beside:
        _check_replaceable(path, overwrite or resume, inputs)
    elif read_summary(path) is not None and not checkpoint_numbers(path):
        raise HalographError(
            f"The run at {path} is finished, and has no checkpoint to go on from. "
            "Replace it with --overwrite, or choose another --out."
        )
    existed, replaces = folder.exists(), is_taken and folder == beside
    with _locked(path, path) if replaces else nullcontext(), _locked(folder, path):
        if folder == beside and not resume:
            _remove(*folder.iterdir())
        elif folder == path and (beside / UNFINISHED).is_file():  # A replacement, given up.
            with _locked(beside, path):
                _remove(beside)
        _remove(*folder.glob(".*.partial*"), *folder.glob(f"{CHECKPOINTS}/.*"))
        try:
            (folder / UNFINISHED).write_text("Go on with --resume.\n")
            yield folder
            for file in filter(Path.is_file, folder.iterdir()):
                sync(file)
        except BaseException:
            _remove(*folder.glob(".*.partial*"), *folder.glob(f"{CHECKPOINTS}/.*"))
            if (folder / SUMMARY).exists():
                _remove(folder / UNFINISHED)
            elif not checkpoint_numbers(folder) and not (is_taken and folder == path):
                _remove(*(folder / name for name in {*FILES, STORE}))
                if folder == beside or not existed:
                    with suppress(OSError):  # The user has put something there.
                        folder.rmdir()
            raise
        (folder / UNFINISHED).unlink()
        try:
            if folder == beside:
                _check_replaceable(path, True, inputs)  # Hours may have passed.
                _remove(path.with_name(f".{path.name}.replaced-next"))  # Of a swap that was killed.
                swap(beside, path)
        except (HalographError, OSError) as error:
            raise HalographError(f"{error}\nThe finished run is in {beside} instead.") from None


@contextmanager
def _locked(folder: Path, path: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise HalographError(
            f"Cannot create the run folder {path}: {error.strerror}. Choose another --out."
        ) from None
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HalographError(f"Another process is writing the run {path}.") from None
        yield
    finally:
        os.close(descriptor)


def _is_run(path: Path) -> bool:
    """False if nothing is there. Anything else is refused."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return False
    if read_summary(path) is None and not (path / UNFINISHED).is_file():
        raise HalographError(
            f"{path} exists and is not a run folder, so it is never replaced. Choose another --out."
        )
    return True


def _check_replaceable(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    for source in (source.expanduser().resolve() for source in inputs):
        if source.is_relative_to(path):
            raise HalographError(f"--out {path} holds the input {source}. Choose another --out.")
    if not _is_run(path):
        return
    if not overwrite:
        raise HalographError(
            f"There is a run at {path} already. "
            "Go on with --resume, replace it with --overwrite, or choose another --out."
        )
    summary = read_summary(path) or {"store": STORE}
    for entry in [*path.iterdir(), *path.glob(f"{CHECKPOINTS}/*")]:
        is_checkpoint = entry.parent != path and entry.name.isdecimal()
        if entry.name == STORE == summary.get("store"):
            check_destination(entry, overwrite=True)
        elif not (entry.name in FILES or is_checkpoint or entry.match(".*.partial*")):
            raise HalographError(
                f"Replacing the run would delete {entry}, which is no part of it. "
                "Move that away, or choose another --out."
            )


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
