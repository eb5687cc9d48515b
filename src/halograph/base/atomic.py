"""The one way to write a file or a folder: under a hidden name, and then in place, whole.

    .NAME.partial/       the workspace, which only its owner can enter
        .lock            held for as long as the writer lives
        new              what is staged, and becomes NAME

The names are fixed, so the next writer finds what a killed one has left, and the lock tells it
that nobody needs that any longer.
"""

import ctypes
import errno
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from halograph.base.errors import HalographError

LOCK = ".lock"
# A staged folder that outlives its writer: `.NAME.partial-next` beside a folder, or this within it.
NEXT = ".partial-next"
_HIDDEN = re.compile(r"/\.partial-next|(?<=/)\.([^/]+)\.partial(?:-next|/[^/]+)?(?=/|$)")
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block succeeds."""
    with staging(path, check_file) as staged, staged.open("wb") as file:
        yield file


@contextmanager
def replacing_folder(path: Path, check: Callable[[Path], object]) -> Iterator[Path]:
    """An empty folder that becomes `path` if the block succeeds."""
    with explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with staging(path, check) as staged:
        staged.mkdir()
        yield staged


@contextmanager
def staging(path: Path, check: Callable[[Path], object]) -> Iterator[Path]:
    """A free name with the suffix of `path`. What the block makes there becomes `path`.

    `check(path)` refuses what must not be replaced, before the block and again after it. The
    block may keep scratch files beside it.
    """
    path = resolved(path)
    with explaining(path):
        workspace = workspace_of(path)
        staged = workspace / f"new{path.suffix}"
        check(path)
        workspace.mkdir(0o700, exist_ok=True)
        try:
            with locked(workspace, path):
                recover(staged, path)
                _empty(workspace)
                check(path)
                check_writable(path)
                try:
                    yield staged
                    check(path)
                    put_in_place(staged, path)
                finally:
                    recover(staged, path)
                    _empty(workspace)
        finally:
            with suppress(OSError):  # Another writer has it.
                workspace.rmdir()


def workspace_of(path: Path) -> Path:
    return path.parent / f".{path.name}.partial"


def resolved(path: str | os.PathLike[str]) -> Path:
    """Where writing to `path` lands: a link stays, and its target is replaced."""
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (pathlib may raise)


@contextmanager
def locked(folder: Path, path: Path) -> Iterator[None]:
    """Be the only writer of `path`. NFS shares a regular file's lock, but not a folder's."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise HalographError(
            f"Another process is writing {final_name(path)}. Wait for it, or choose another path."
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):  # It has no locks.
            raise
    own = _identity(folder / LOCK)
    try:
        yield
    finally:
        if _identity(folder / LOCK) == own:  # The folder may have been replaced.
            remove(folder / LOCK)
        lock.release()


def put_in_place(staged: Path, path: Path) -> None:
    """Rename `staged` to `path`, with the permissions of what it replaces."""
    check_writable(path)
    for entry in [*_within(staged), staged]:
        sync(entry)
        keep_permissions(path / entry.relative_to(staged), entry)
    if not (path.is_dir() and any(path.iterdir())):
        staged.replace(path)
    elif _exchange(staged, path):
        staged.rename(_outgoing(staged))
    else:
        try:
            path.rename(_outgoing(staged))
            staged.rename(path)
        finally:
            recover(staged, path)
    with suppress(OSError):  # It is in place, and not every file system can sync a folder.
        sync(path.parent)
    remove(_outgoing(staged))


def recover(staged: Path, path: Path) -> None:
    """Clear up after a `put_in_place` that was cut short."""
    if _outgoing(staged).exists() and not path.exists():
        _outgoing(staged).rename(path)
    remove(_outgoing(staged))


def keep_permissions(old: Path, new: Path) -> None:
    with suppress(OSError):  # There is no old one, or the file system has no permissions.
        status = old.stat()
        for owner in (-1, status.st_uid):  # Only root can give a file away.
            with suppress(PermissionError):
                os.chown(new, owner, status.st_gid)
        new.chmod(stat.S_IMODE(status.st_mode))


def check_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise HalographError(f"{final_name(path)} is not a regular file, so it is never replaced.")


def check_writable(path: Path, *, deep: bool = True) -> None:
    """A rename would ignore the protection of what it replaces."""
    for entry in filter(Path.exists, [path, *(_within(path) if deep else ())]):
        if not (entry.stat().st_mode & 0o222 and os.access(entry, os.W_OK)):
            raise HalographError(
                f"{entry} is write-protected. Allow writing with chmod, or choose another path."
            )


def foreign_entries(folder: Path, own: re.Pattern[str]) -> list[Path]:
    """What `folder` has besides files with names of the pattern `own`."""
    entries = (entry for entry in folder.iterdir() if entry.name != ".DS_Store")
    return [entry for entry in entries if entry.is_dir() or not own.fullmatch(entry.name)]


@contextmanager
def explaining(path: Path, size: int = 0) -> Iterator[None]:
    """Name `path` in the system's errors, unless they are about another file, such as an input.

    `size` is the room that writing it takes, where that is known.
    """
    try:
        yield
    except OSError as error:
        named = Path(final_name(error.filename)) if isinstance(error.filename, str) else None
        visible = Path(final_name(path))
        if named and not (named.is_relative_to(visible) or visible.is_relative_to(named)):
            raise
        advice = "Choose another path."
        if error.errno in _FULL:
            advice = f"It needs about {size:,} bytes while it is made. " * bool(size)
            advice += "Free some space, or choose another disk."
        reason = os.strerror(error.errno) if error.errno else error
        raise HalographError(f"Cannot write {visible}: {reason}. {advice}") from None


def final_name(path: str | Path) -> str:
    """The name that a path within a staged folder will have."""
    return _HIDDEN.sub(lambda match: match[1] or "", str(path))


def remove(*paths: Path) -> None:
    """As far as possible: what stays is hidden, and the next writer tries again."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(OSError):
                path.unlink()


def sync(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose the bytes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Not every file system can sync a folder.
            raise
    finally:
        os.close(descriptor)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    names = (_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def _outgoing(staged: Path) -> Path:
    return staged.with_name(f"{staged.name}.old")


def _empty(workspace: Path) -> None:
    remove(*(entry for entry in workspace.iterdir() if entry.name != LOCK))


def _within(path: Path) -> list[Path]:
    return [entry for entry in path.rglob("*") if not entry.is_symlink()] if path.is_dir() else []


def _identity(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
