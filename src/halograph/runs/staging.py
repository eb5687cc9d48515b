"""Where a run works until it is finished, and what a failure leaves of it.

    A first run      works in RUN, and is finished once its summary is there.
    A replacement    works in .RUN.partial-next, which then takes the place of RUN.
    An extension     works in RUN/.partial-next, whose files then move up, the summary last.

So a finished run stays as it is until the next one is finished too. All three hold RUN's lock.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from halograph.base import atomic
from halograph.base.atomic import LOCK, NEXT, remove
from halograph.base.errors import HalographError
from halograph.checkpoint import folder as checkpoint_folder
from halograph.importing.writing import folder as store_folder
from halograph.runs import run_folder
from halograph.runs.run_folder import (
    CHECKPOINTS,
    EMBEDDINGS_NPY,
    FILES,
    METRICS,
    REPORT,
    SPLIT,
    STORE,
    SUMMARY,
    TENSORBOARD,
    TRACE,
    UNFINISHED,
    checkpoints_of,
    is_finished,
)
from halograph.runs.summary import Summary
from halograph.store.format import is_store

_EVENTS = re.compile(r"events\.out\.tfevents\..*")
_CARRIED = (METRICS, SPLIT)  # What an extension starts from, besides a checkpoint.
_ADDED = (SPLIT, TRACE, EMBEDDINGS_NPY)  # What it may write though the finished run did not.
_FOLDERS = (CHECKPOINTS, TENSORBOARD)


@contextmanager
def staged(
    path: Path, *, overwrite: bool, resume: bool = False, inputs: Sequence[Path] = ()
) -> Iterator[Path]:
    """Yield the folder to work in, which is a finished run at `path` if the block succeeds.

    If the block fails, the folder stays only if it has a model, or something to resume from.
    """
    path = atomic.resolved(path)
    beside = _beside(path)
    if Path.cwd().is_relative_to(path):
        raise HalographError(f"--out {path} holds the current folder. Give the run its own.")
    _check_name(path)
    with atomic.explaining(path):
        atomic.recover(beside, path)
        existed = path.exists()
        _is_run(path)
        atomic.check_writable(path, deep=False)
        path.mkdir(parents=True, exist_ok=True)
        try:
            with atomic.locked(path, path):
                folder = _choose(path, beside, overwrite, resume, inputs)
                with _working(folder, is_new=folder != path or not _is_run(path)):
                    yield folder
                if folder == beside:
                    _replace(beside, path, inputs)
                elif folder != path:
                    _move_up(folder)
        finally:
            if not existed:
                with suppress(OSError):  # It has a run, or something of the user's.
                    path.rmdir()


def finish_replacement(path: Path, inputs: Sequence[Path] = ()) -> bool:
    """Put a finished run in place that could not take it when it ended, if there is one."""
    path = atomic.resolved(path)
    with atomic.explaining(path):
        atomic.recover(beside := _beside(path), path)
        if not is_finished(beside) or (beside / LOCK).exists():
            return False
        _is_run(path)
        path.mkdir(exist_ok=True)
        with atomic.locked(path, path):
            _clear_partial_files(beside)
            remove(beside / UNFINISHED)
            _replace(beside, path, inputs)
    return True


@contextmanager
def output(path: Path, *, overwrite: bool, inputs: Sequence[Path | None] = ()) -> Iterator[Path]:
    """Yield the name under which to write a command's one file. Its folder is for scratch."""

    def check(path: Path) -> None:
        atomic.check_file(path)
        if any(path.is_relative_to(atomic.resolved(each)) for each in filter(None, inputs)):
            raise HalographError(f"--out {path} is an input, or in one. Choose another --out.")
        in_run = is_finished(path.parent) or (path.parent / UNFINISHED).is_file()
        if is_store(path.parent) or (in_run and path.name in _own_files(path.parent)):
            owner = "run" if in_run else "store"
            raise HalographError(f"--out {path} belongs to a {owner}. Choose another --out.")
        if path.exists() and not overwrite:
            raise HalographError(
                f"{path} exists. Replace it with --overwrite, or choose another --out."
            )

    _check_name(atomic.resolved(path))
    with atomic.staging(path, check) as partial:
        yield partial


def prune_checkpoints(folder: Path, kept: Sequence[Path]) -> None:
    """Delete the folder's others, unless the user has protected them or added to them."""
    for path in checkpoints_of(folder):
        if path not in kept and path.parent.parent == folder:
            with suppress(HalographError, OSError):
                atomic.check_writable(path)
                if not atomic.foreign_entries(path, checkpoint_folder.OWN_FILE):
                    # Under its own name, a kill would leave it looking damaged.
                    remove(path.rename(atomic.workspace_of(path)))


def _beside(path: Path) -> Path:
    return path.parent / f".{path.name}{NEXT}"


def _choose(
    path: Path, beside: Path, overwrite: bool, resume: bool, inputs: Sequence[Path]
) -> Path:
    """The folder to work in, made ready."""
    _clear_partial_files(path)
    if (beside / LOCK).exists():  # The old run, of a replacement that was killed as it ended.
        remove(beside)
    if is_finished(extension := path / NEXT):
        _move_up(extension)
    if is_finished(beside):
        raise HalographError(
            f"A finished run waits to replace {path}. Put it there by repeating its command with "
            f"--overwrite --resume, or move or delete {beside}."
        )
    if resume and checkpoints_of(beside):
        if not overwrite:
            raise HalographError(
                f"A run that was to replace {path} was stopped. Go on with it by --overwrite "
                f"--resume, or give it up by deleting {beside}."
            )
        _check_replaceable(path, overwrite, inputs)
        return beside
    if _is_run(path) and not (resume and not (overwrite and is_finished(path))):
        _check_replaceable(path, overwrite, inputs)
        remove(beside)
        beside.mkdir()
        atomic.keep_permissions(path, beside)
        return beside
    remove(beside)  # It has nothing to resume from, or the run that it was to replace is gone.
    return _prepare_extension(path) if is_finished(path) else path


def _prepare_extension(path: Path) -> Path:
    extension, summary = path / NEXT, Summary.read(path)
    assert summary is not None
    if not checkpoints_of(extension):
        raise HalographError(
            f"The run at {path} is finished, and has no checkpoint to go on from. "
            "Replace it with --overwrite, or choose another --out."
        )
    for name in FILES:
        atomic.check_writable(path / name, deep=False)
    for name in set(_ADDED) - _own_files(path):
        if (path / name).exists():
            raise HalographError(
                f"Going on could replace {path / name}, which is no part of the run. Move it away."
            )
    if checkpoints_of(extension) == checkpoints_of(path):  # It has come no further.
        _discard(extension)
        carried = [path / name for name in _CARRIED if (path / name).is_file()]
        for file in carried:
            summary.verify(file)
        extension.mkdir()
        for file in carried:
            shutil.copy(file, extension)
        for name in _FOLDERS:  # One that is on another disk is staged there too.
            if (path / name).is_dir() and ((path / name).is_symlink() or (path / name).is_mount()):
                (path / name / NEXT).mkdir()
                (extension / name).symlink_to(Path("..", name, NEXT))
    return extension


def _discard(extension: Path) -> None:
    remove(extension, *(extension.parent / name / NEXT for name in _FOLDERS))


@contextmanager
def _working(folder: Path, is_new: bool) -> Iterator[None]:
    _clear_partial_files(folder)
    try:
        (folder / UNFINISHED).write_text("Go on with --resume.\n")
        yield
    except BaseException:
        _clear_partial_files(folder)
        has_model = any((folder / name).exists() for name in run_folder.MODELS)
        has_progress = any(each.parent.parent == folder for each in checkpoints_of(folder))
        if is_new and not (has_model or has_progress or is_finished(folder)):
            remove(*(folder / name for name in (*FILES - {UNFINISHED}, STORE, UNFINISHED)))
            with suppress(OSError):  # It has the lock, or something of the user's.
                folder.rmdir()
        raise
    finally:
        if is_finished(folder):
            remove(folder / UNFINISHED)


def _replace(beside: Path, path: Path, inputs: Sequence[Path]) -> None:
    try:
        _check_replaceable(path, True, inputs)  # Hours may have passed.
        with atomic.explaining(path):
            atomic.put_in_place(beside, path)
    except HalographError as error:
        raise HalographError(
            f"{error}\nThe finished run is in {beside} for now. To put it in place, repeat the "
            "command with --overwrite --resume."
        ) from None


def _move_up(extension: Path) -> None:
    """If this is cut short, `Snapshot` reads from both folders, and the next writer goes on."""
    path = extension.parent
    _clear_partial_files(extension)
    remove(extension / UNFINISHED, path / UNFINISHED)
    if not (extension / REPORT).exists():
        remove(path / REPORT)
    for entry in sorted(extension.iterdir(), key=lambda entry: entry.name == SUMMARY):
        joins = entry.is_dir() and (path / entry.name).exists()
        for part in list(entry.iterdir()) if joins else [entry]:
            atomic.put_in_place(part, path / part.relative_to(extension))
    _discard(extension)
    prune_checkpoints(path, checkpoints_of(path)[: run_folder.KEPT_CHECKPOINTS])


def _clear_partial_files(folder: Path) -> None:
    for name in (*FILES, STORE):
        remove(*folder.glob(f".{name}.partial*"))
    remove(*folder.glob(f"{CHECKPOINTS}/.[0-9]*.partial*"))


def _check_name(path: Path) -> None:
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise HalographError(
            f"--out {str(path)!a} is not valid UTF-8, which Arrow needs. Choose another name."
        ) from None


def _is_run(path: Path) -> bool:
    """False if nothing is there. Anything else is refused."""
    if is_finished(path) or (path / UNFINISHED).is_file():
        return True
    if path.exists() and not (path.is_dir() and {*path.iterdir()} <= {path / LOCK}):
        raise HalographError(
            f"{path} exists and is not a run folder, so it is never replaced. Choose another --out."
        )
    return False


def _check_replaceable(path: Path, overwrite: bool, inputs: Sequence[Path]) -> None:
    for source in map(atomic.resolved, inputs):
        if source.is_relative_to(path):
            raise HalographError(f"--out {path} holds the input {source}. Choose another --out.")
    if not overwrite:
        raise HalographError(
            f"There is a run at {path} already. "
            "Go on with --resume, replace it with --overwrite, or choose another --out."
        )
    if (entry := next(_foreign_entries(path), None)) is not None:
        raise HalographError(
            f"Replacing the run would delete {entry}, which is no part of it. "
            "Move that away, or choose another --out."
        )
    atomic.check_writable(path)


def _intact_summary(path: Path) -> Summary | None:
    with suppress(HalographError):  # A damaged run can be replaced.
        return Summary.read(path)
    return None


def _own_files(path: Path) -> set[str]:
    """The names that the run there has written, or may yet write. Others are the user's."""
    if (summary := _intact_summary(path)) is None:
        return FILES
    # Runs from before there were checksums have no split either.
    return {*(FILES - {SPLIT} if summary.files is None else summary.files), *run_folder.UNLISTED}


def _foreign_entries(path: Path) -> Iterator[Path]:
    """What the run did not write."""
    summary, own = _intact_summary(path), {*_own_files(path), LOCK}
    _clear_partial_files(path)
    for entry in path.iterdir():
        if not entry.is_dir():
            yield from [entry] * (entry.name not in own)
        elif entry.name == STORE and (summary is None or summary.store == STORE):
            yield from atomic.foreign_entries(entry, store_folder.OWN_FILE)
        elif entry.name == TENSORBOARD:
            yield from {*atomic.foreign_entries(entry, _EVENTS)} - {entry / NEXT}
        elif entry.name == CHECKPOINTS:
            numbered = checkpoints_of(path)
            yield from {*entry.iterdir()} - {*numbered, entry / ".DS_Store", entry / NEXT}
            for checkpoint in numbered:
                yield from atomic.foreign_entries(checkpoint, checkpoint_folder.OWN_FILE)
        elif entry.name != NEXT:
            yield entry
