"""The limits that Linux's control groups put on this process, in a container or a Slurm job.

A limit on any ancestor of its group binds it too. Version 2 has one tree of groups, and version 1
has one for each controller, with other names for the files.
"""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
OWN = Path("/proc/self/cgroup")


def cores() -> float:
    """The least quota, or infinity."""
    least = math.inf
    for folder in _folders("cpu"):
        fields = _read(folder, "cpu.max") or _read(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(fields) == 2 and fields[0].isdecimal():  # No quota reads "max" or "-1".
            least = min(least, math.ceil(int(fields[0]) / int(fields[1])))
    return least


def free_bytes() -> float:
    """The least that a limit leaves, or infinity. Cached files count as free, unless they have no
    disk to go back to."""
    least = math.inf
    for folder, limit in _memory_limits():
        words = _read(folder, "memory.stat")
        used = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        names = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
        least = min(least, limit - sum(used.get(name, 0) for name in names))
    return least


@cache  # The balancer asks at every step.
def _memory_limits() -> list[tuple[Path, int]]:
    limits = []
    for folder in _folders("memory"):
        words = _read(folder, "memory.max") or _read(folder, "memory.limit_in_bytes")
        if words and words[0].isdecimal() and int(words[0]) < 2**62:  # None reads "max" or 2**63.
            limits.append((folder, int(words[0])))
    return limits


def _folders(controller: str) -> Iterator[Path]:
    for line in OWN.read_text().splitlines() if OWN.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, own = ROOT / controller if controllers else ROOT, Path(name.lstrip("/"))
            yield from (root / folder for folder in (own, *own.parents))


def _read(folder: Path, *names: str) -> list[str]:
    """The words of these files, or none if one is missing."""
    try:
        return [word for name in names for word in (folder / name).read_text().split()]
    except OSError:
        return []
