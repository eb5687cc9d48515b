"""Files that must not outlive a worker, even one that its parent kills."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halograph.cluster.worker import current_worker


@contextmanager
def folder() -> Iterator[Path]:
    """A new, private one. What is mapped from it stays readable after the block."""
    within = current_worker().scratch
    with tempfile.TemporaryDirectory("", "halograph-", within, ignore_cleanup_errors=True) as made:
        yield Path(made)


@contextmanager
def removed_if_killed(path: Path) -> Iterator[None]:
    """For what the block makes elsewhere, and clears up itself if it gets to."""
    with folder() as notes:
        (notes / "unfinished").symlink_to(path)
        yield
