"""Where a store may be written."""

import re
from pathlib import Path

from halograph.base.atomic import foreign_entries
from halograph.base.errors import HalographError
from halograph.store.format import MANIFEST, UNION, is_store

OWN_FILE = re.compile(rf"{re.escape(MANIFEST)}|(nodes|edges)\.(\d+|{UNION})\.\w+\.(npy|arrow)")


def check_destination(path: Path, overwrite: bool) -> None:
    """Refuse unless a store can go there without destroying anything else."""
    if path == Path.cwd():
        raise HalographError(f"{path} is the current folder. Give the store a folder of its own.")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not is_store(path):
        raise HalographError(
            f"{path} exists and is not a store, so it is never replaced. Choose another path."
        )
    if not overwrite:
        raise HalographError(
            f"There is a store at {path} already. "
            "Replace it with --overwrite (overwrite=True in Python), or choose another path."
        )
    if others := foreign_entries(path, OWN_FILE):
        raise HalographError(
            f"Replacing the store would delete {others[0]}, which is no part of it. "
            "Move that away, or choose another path."
        )
