"""Keeping a CPU worker's resident memory within a budget.

Under a budget, large tensors are maps of unnamed files. Kernels walk them block by block, so few
of their pages are in use at a time. A thread watches the resident set, and unmaps all those pages
whenever it nears the budget. The system then keeps them in its cache while nobody needs the
room, and on disk otherwise.
"""

import mmap
import os
import resource
import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from halograph.base.errors import HalographError

_MOUNTS = Path("/proc/self/mountinfo")
_POLL_SECONDS = 0.002
_MARGIN = 0.12  # Of the budget: for what is mapped between two looks.
_LEAST_STREAM = 0.05  # Of the budget: for the blocks that stream past.


class Budget:
    def __init__(self) -> None:
        self._limit: int | None = None
        self._lock = threading.Lock()
        self._mappings = weakref.WeakSet[mmap.mmap]()
        self._library_bytes = 0  # What stayed resident of files when the maps were last dropped.

    @property
    def is_active(self) -> bool:
        return self._limit is not None

    @contextmanager
    def limited(self, budget: int) -> Iterator[None]:
        """Keep this process to `budget` bytes for the length of the block."""
        _check_folder()
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        done, most_fixed = threading.Event(), 0

        def watch() -> None:
            nonlocal most_fixed
            droppable = True
            while not done.wait(_POLL_SECONDS if droppable else 0.1):
                resident, fixed = self._resident()
                most_fixed = max(most_fixed, fixed)
                droppable = fixed < budget * (1 - _MARGIN - _LEAST_STREAM / 2)
                if resident > budget * (1 - _MARGIN):
                    self._drop_pages()

        watcher = threading.Thread(target=watch, name="halograph-budget", daemon=True)
        # Kept open, so that running out of descriptors cannot end the watch.
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            self._limit = budget
            self._drop_pages(quiet=True)
            self.make_room(0, "Halograph and its libraries")
            watcher.start()
            yield
        finally:
            self._limit = None
            done.set()
            if watcher.is_alive():
                watcher.join()
            os.close(self._statm)
        if most_fixed > budget:
            warnings.warn(
                f"The memory budget of {_size(budget)} was passed: {_size(most_fixed)} could not "
                "be put on disk, such as the plan of a shard's edges while it is made. Use more "
                "workers.",
                stacklevel=1,
            )

    def watch_pages(self, mapping: mmap.mmap) -> None:
        """Let a budget unmap the pages of this shared or read-only map of a file."""
        with self._lock:
            self._mappings.add(mapping)

    def map_file(self, size: int, folder: Path | None = None) -> mmap.mmap:
        """Zeros, in a file without a name. By default in the budget's own folder."""
        place = folder or temporary_folder()
        with tempfile.TemporaryFile(dir=place) as file:
            try:  # Space that is taken now cannot be lacking later, which would be a bus error.
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                raise HalographError(
                    f"Halograph needs {size:,} more bytes in {place}: {error.strerror}. "
                    f"Set {'the storage' if folder else 'TMPDIR'} to a folder on a disk with "
                    "more room."
                ) from None
            mapping = mmap.mmap(file.fileno(), size)  # It holds a descriptor while it lives.
        self.watch_pages(mapping)
        return mapping

    def room(self) -> float:
        """The most bytes that a kernel may read or write out of order."""
        if self._limit is None:
            return float("inf")
        return self._limit * (1 - _MARGIN - _LEAST_STREAM) - self._resident()[1]

    def make_room(self, size: int, what: str) -> None:
        """Get ready for `size` bytes to be used out of order. Those must stay mapped, or every
        row would cost a page fault."""
        if self._limit is None:
            return
        if self._resident()[0] + size > self._limit * (1 - _MARGIN):
            self._drop_pages(quiet=True)
        if size > self.room():
            least = self._limit + (size - self.room()) / (1 - _MARGIN - _LEAST_STREAM)
            raise HalographError(
                f"A memory budget of {_size(self._limit)} is too small for {what}. Raise it to at "
                f"least {_size(least * 1.05)}{', or use more workers' if size else ''}."
            )

    def _drop_pages(self, *, quiet: bool = False) -> None:
        """`quiet`: no kernel is mapping pages again meanwhile."""
        with self._lock:
            mappings = list(self._mappings)
        for mapping in mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
        if quiet:
            resident, fixed = self._resident()
            self._library_bytes += resident - fixed

    def _resident(self) -> tuple[int, int]:
        """The resident bytes, and those of them that cannot be unmapped."""
        _, resident, of_files, *_ = os.pread(self._statm, 256, 0).split()
        fixed = (int(resident) - int(of_files)) * mmap.PAGESIZE + self._library_bytes
        return int(resident) * mmap.PAGESIZE, fixed


def temporary_folder() -> str:
    """Not /tmp by default, which is often memory itself."""
    usual = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    return os.environ.get("TMPDIR") or usual


def is_in_memory(folder: Path) -> bool:
    """Whether its files take up memory, as far as the system says."""
    device = f" {os.major(folder.stat().st_dev)}:{os.minor(folder.stat().st_dev)} "
    mounts = _MOUNTS.read_text().splitlines() if _MOUNTS.exists() else []
    return any(device in line and " - tmpfs " in line for line in mounts)


def _check_folder() -> None:
    folder = Path(temporary_folder())
    if not _MOUNTS.exists():
        raise HalographError("A memory budget on the CPU needs Linux. Leave it out.")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise HalographError(f"A memory budget needs a folder to write to, but TMPDIR is {folder}.")
    if is_in_memory(folder):
        warnings.warn(
            f"{folder} is held in memory, so a memory budget frees none of the machine's. "
            "Set TMPDIR to a folder on a disk.",
            stacklevel=1,
        )


def _size(size: float) -> str:
    return f"{size / 2**30:.2f}G" if size >= 2**30 else f"{size / 2**20:.0f}M"
