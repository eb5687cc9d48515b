"""Putting a store's folder in place whole, or not at all."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from halograph.drafts import staging_for, swap, sync
from halograph.errors import HalographError
from halograph.store.format import MANIFEST, is_store

_STORE_FILE = re.compile(rf"{re.escape(MANIFEST)}|(nodes|edges)\.\d+\.\w+\.(npy|arrow)|\.DS_Store")


def check_destination(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Return `path` resolved, if a store can go there without destroying anything else."""
    path = Path(path).expanduser().resolve()
    if path == Path.cwd():
        raise HalographError(f"{path} is the current folder. Give the store a folder of its own.")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return path
    if not is_store(path):
        raise HalographError(
            f"{path} exists and is not a store, so it is never replaced. Choose another path."
        )
    if not overwrite:
        raise HalographError(
            f"There is a store at {path} already. "
            "Replace it with --overwrite (overwrite=True in Python), or choose another path."
        )
    for entry in path.iterdir():
        if not _STORE_FILE.fullmatch(entry.name):
            raise HalographError(
                f"Replacing the store would delete {entry}, which is no part of it. "
                "Move that away, or choose another path."
            )
    return path


@dataclass
class Staging:
    folder: Path
    num_bytes: int = 0  # Of the store, once that is known.


@contextmanager
def staged_folder(path: Path, *, overwrite: bool) -> Iterator[Staging]:
    """Yield a hidden folder to fill, which then becomes `path`."""
    state = Staging(staging := staging_for(path))
    try:
        staging.mkdir(parents=True)
        yield state
        for file in staging.iterdir():
            sync(file)
        swap(staging, check_destination(path, overwrite))
    except OSError as error:
        if error.filename and staging.exists() and not str(error.filename).startswith(str(staging)):
            raise  # An input's.
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            size = f"about {3 * state.num_bytes:,} bytes" if state.num_bytes else "more room"
            advice = f"It needs {size} while it is made. Free some space, or choose another disk."
        else:
            advice = "Choose another path."
        reason = os.strerror(error.errno) if error.errno else error
        raise HalographError(f"Cannot write the store {path}: {reason}. {advice}") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
