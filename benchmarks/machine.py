"""The machine that the measurements were made on, and its GPU."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks.rows import ROOT, BenchmarkError

# These change speed or memory, and every contender inherits them.
SETTINGS = re.compile(
    r"CUDA_VISIBLE_DEVICES|\w+_NUM_THREADS|OMP_WAIT_POLICY|\w+_ALLOC_(CONF|ENABLE)"
)
GPU_NEEDS = (
    *("cloudpickle", "filelock", "numba", "rich", "safetensors", "torch_geometric", "triton"),
    *("typer", "hypothesis", "pandas", "psutil", "pytest", "pytest_timeout", "sklearn", "xdist"),
)
COPIES = 10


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
        "environment": {name: os.environ[name] for name in os.environ if SETTINGS.fullmatch(name)},
    }


def describe_card(device: str, timeout: float = 120) -> dict:
    """Asks in another process, so that the harness holds no memory on the card."""
    command = [sys.executable, "-m", "benchmarks.machine", device]
    try:
        probe = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise BenchmarkError(f"The device did not answer in {timeout:.0f} s.") from None
    if probe.returncode:
        raise BenchmarkError(probe.stderr.strip())
    return json.loads(probe.stdout.splitlines()[-1])


def _probe_card(device: str) -> dict:
    import torch

    about = {"name": "no GPU", "count": 0, "memory_bytes": 0}
    size, synchronize = 2**24, torch.cpu.synchronize
    if device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(
                f"PyTorch {torch.__version__} finds no GPU. Run this on a machine with an NVIDIA "
                "GPU and a CUDA build of PyTorch, or pass --device cpu."
            )
        if missing := [name for name in GPU_NEEDS if not find_spec(name)]:
            sys.exit(
                f"This Python cannot import {', '.join(missing)}. Install '.[test]' and triton."
            )
        card = torch.cuda.get_device_properties(0)
        count = torch.cuda.device_count()
        about = {"name": card.name, "count": count, "memory_bytes": card.total_memory}
        size, synchronize = min(2**30, card.total_memory // 8), torch.cuda.synchronize

    source = torch.rand(size // 4, device=device)
    target, seconds = source.clone(), []
    for _ in range(7):
        synchronize()
        start = time.perf_counter()
        for _ in range(COPIES):
            target.copy_(source)
        synchronize()
        seconds.append((time.perf_counter() - start) / COPIES)
    triton = next((found.version for found in metadata.distributions(name="triton")), None)
    return about | {
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "triton": triton,
        "copy_bytes_per_second": 2 * source.nbytes / statistics.median(seconds),  # Read + written.
    }


if __name__ == "__main__":
    print(json.dumps(_probe_card(sys.argv[1])))
