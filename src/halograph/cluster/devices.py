"""Which device a worker takes, and what to say when it will not do."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from halograph.base.errors import HalographError

DEVICES = Path("/dev")

# How CUDA, its libraries and NCCL say so, when torch's allocator is not the one to notice.
_FULL_CARD = re.compile(r"(?i:cuda)[^\n]{0,20}out of memory|_STATUS_ALLOC_FAILED")


def choose_device(name: str, local_rank: int) -> torch.device:
    """A machine's workers take its GPUs in turn."""
    if name != "cpu" and torch.cuda.is_available():
        device = torch.device(local_rank % torch.cuda.device_count())
        make_current(device)
        return device
    advice = (
        "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
        if torch.backends.cuda.is_built()
        else "Install a CUDA build of PyTorch"
    )
    if name == "cuda":
        raise HalographError(
            f"The device 'cuda' was asked for, but PyTorch {torch.__version__} finds no GPU. "
            f"{advice}, or use the device 'cpu'."
        )
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if name == "auto" and local_rank == 0 and not is_hidden and any(DEVICES.glob("nvidia[0-9]*")):
        warnings.warn(
            f"This machine has an NVIDIA GPU that PyTorch {torch.__version__} cannot use, so the "
            f"job runs on the CPU. {advice}, or ask for the device 'cpu'.",
            stacklevel=1,
        )
    return torch.device("cpu")


def make_current(device: torch.device) -> None:
    """For this thread. A new one starts on GPU 0, where it would open a context."""
    if device.type != "cpu":
        torch.cuda.set_device(device)


def identity(device: torch.device) -> str | None:
    """The same for two workers exactly when NCCL takes them to share a GPU. None for a CPU.

    NCCL tells machines apart by NCCL_HOSTID, so workers that differ in it can test NCCL on one.
    """
    if device.type == "cpu":
        return None
    return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(device).uuid}"


def address(device: torch.device) -> str | None:
    """A GPU's place on the PCI bus, as Linux names it. None for a CPU."""
    if device.type == "cpu":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


@contextmanager
def explaining_out_of_memory(
    rank: int, kind: type[HalographError] = HalographError
) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or _FULL_CARD.search(str(error))):
            raise
        wanted = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        raise kind(
            f"Worker {rank} ran out of memory on its GPU"
            f"{f', asking for {wanted[1]} more' if wanted else ''}. Use more workers, each with a "
            "free GPU of its own; a narrower model; bf16 (--precision bf16, or torch.autocast); "
            "a lower budget (--memory), under which a built-in model streams the whole graph; "
            "--storage host, or storage='host' for loaders and tables, which keeps their rows off "
            "the GPU; or the device 'cpu'."
        ) from error
