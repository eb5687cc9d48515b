"""Writing a file or a folder under a hidden name, so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from halograph.errors import HalographError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block succeeds."""
    draft = staging_for(path)
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
    except OSError as error:
        raise HalographError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        draft.unlink(missing_ok=True)


def staging_for(path: Path) -> Path:
    """A new hidden name beside `path`, of the form that `swap` takes."""
    return path.with_name(f".{path.name}.partial-{secrets.token_hex(4)}")


def swap(staging: Path, path: Path) -> None:
    """Rename `staging` to `path`. What was there goes only once that has worked."""
    old = staging.with_name(staging.name.replace(".partial-", ".replaced-"))
    try:
        if path.exists():
            path.rename(old)
        staging.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
    shutil.rmtree(old, ignore_errors=True)


def sync(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the bytes."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
