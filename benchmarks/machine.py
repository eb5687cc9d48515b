"""The machine that the measurements were made on."""

import os
import platform
import re
from pathlib import Path

# These change speed or memory, and every contender inherits them.
SETTINGS = (
    "CUDA_VISIBLE_DEVICES",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OMP_WAIT_POLICY",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "THP_MEM_ALLOC_ENABLE",
)


def describe() -> dict:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.+)", cpuinfo)
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return {
        "cpu": model[1] if model else platform.machine(),
        "vectors": [flag for flag in ("avx2", "avx512f", "asimd") if flag in cpuinfo.split()],
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "system": f"{platform.system()} {platform.machine()}",
        "huge_pages": huge_pages.read_text().strip() if huge_pages.exists() else None,
        "environment": {name: os.environ[name] for name in SETTINGS if name in os.environ},
    }
