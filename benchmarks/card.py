"""The GPU that the measurements are made on, and how fast it copies."""

import json
import statistics
import subprocess
import sys
import time
from importlib import metadata

from benchmarks.process import ROOT, BenchmarkError

COPIES = 10


def describe(device: str, timeout: float = 120) -> dict:
    """Asks in another process, so that the harness holds no memory on the card."""
    command = [sys.executable, "-m", "benchmarks.card", device]
    try:
        probe = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise BenchmarkError(f"The device did not answer in {timeout:.0f} s.") from None
    if probe.returncode:
        raise BenchmarkError(probe.stderr.strip())
    return json.loads(probe.stdout.splitlines()[-1])


def _probe(device: str) -> dict:
    import torch

    about = {"name": "no GPU", "count": 0, "memory_bytes": 0}
    size, synchronize = 2**24, torch.cpu.synchronize
    if device == "cuda":
        if not torch.cuda.is_available():
            sys.exit(
                f"PyTorch {torch.__version__} finds no GPU. Run this on a machine with an NVIDIA "
                "GPU and a CUDA build of PyTorch, or pass --device cpu."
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
    print(json.dumps(_probe(sys.argv[1])))
