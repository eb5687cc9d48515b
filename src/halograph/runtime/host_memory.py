"""Host memory, as Linux reports it. Elsewhere nothing is known, and nothing is limited."""

import ctypes
import math
import re
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def resident_bytes() -> float:
    """This process's own memory, without the files that it maps."""
    return 1024 * _number(Path("/proc/self/status"), r"RssAnon:\s*(\d+)", 0)


def process_bytes() -> float:
    """All of this process's resident memory, libraries included."""
    return 1024 * _number(Path("/proc/self/status"), r"VmRSS:\s*(\d+)", 0)


def peak_process_bytes() -> float:
    """The most that `process_bytes` has been since `reset_peak`."""
    return 1024 * _number(Path("/proc/self/status"), r"VmHWM:\s*(\d+)", 0)


def reset_peak() -> None:
    """To the memory that is in use, without what the allocator has kept for later."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def free_host_bytes() -> float:
    """What could still be allocated on this machine, or in this container."""
    machine = 1024 * _number(Path("/proc/meminfo"), r"MemAvailable:\s*(\d+)", math.inf)
    limit = _number(_CGROUP / "memory.max", r"^(\d+)", math.inf)
    return max(0, min(machine, limit - _number(_CGROUP / "memory.stat", r"(?m)^anon (\d+)", 0)))


def _number(file: Path, pattern: str, otherwise: float) -> float:
    try:
        found = re.search(pattern, file.read_text())
    except OSError:
        return otherwise
    return int(found[1]) if found else otherwise
