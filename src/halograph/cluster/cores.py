"""How many cores this process may use, and each worker's share of them."""

import math
import os
from pathlib import Path

from halograph.cluster import slurm

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer where a container's quota says so."""
    if hasattr(os, "sched_getaffinity"):
        return min([len(os.sched_getaffinity(0)), *_quotas()])
    return os.cpu_count() or 1


def share(local_workers: int) -> int:
    """The threads for each of a machine's workers. OMP_NUM_THREADS can only lower the count."""
    threads = usable_cores() // local_workers
    if slurm.variables() and (own := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        threads = min(usable_cores(), int(own))  # The mask may be this task's alone.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets the variable to 1 by itself, which says nothing of the user's wishes.
    if limit.isdecimal() and "TORCHELASTIC_RUN_ID" not in os.environ:
        threads = min(threads, int(limit))
    return max(1, threads)


def _quotas() -> list[int]:
    """The quotas, in cores, of this process's control groups and of their ancestors."""
    quotas = []
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                text = _read(CGROUPS / folder / "cpu.max")
            elif "cpu" in controllers.split(","):
                files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
                text = " ".join(_read(CGROUPS / "cpu" / folder / file) for file in files)
            else:
                continue
            fields = text.split()
            if len(fields) == 2 and fields[0].isdecimal():  # No quota reads "max" or "-1".
                quotas.append(math.ceil(int(fields[0]) / int(fields[1])))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
