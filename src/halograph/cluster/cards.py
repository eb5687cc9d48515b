"""Which device a worker takes, and what to say when it will not do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from halograph.errors import HalographError

# How CUDA, its libraries and NCCL say so, when torch's allocator is not the one to notice.
_FULL_CARD = re.compile(r"(?i:cuda)[^\n]{0,20}out of memory|_STATUS_ALLOC_FAILED")


def choose_device(name: str, local_rank: int) -> torch.device:
    """A machine's workers take its cards in turn."""
    if name != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device
    if name == "cuda":
        advice = (
            "Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
            if torch.backends.cuda.is_built()
            else "Install a CUDA build of PyTorch"
        )
        raise HalographError(
            f"The device 'cuda' was asked for, but PyTorch {torch.__version__} finds no GPU. "
            f"{advice}, or use the device 'cpu'."
        )
    return torch.device("cpu")


def identity(device: torch.device) -> str | None:
    """The same for two workers exactly when they share a card. None for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def address(device: torch.device) -> str | None:
    """A card's place on the PCI bus, as Linux names it. None for a CPU."""
    if device.type != "cuda":
        return None
    card: Any = torch.cuda.get_device_properties(device)
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"


@cache
def copying_stream(device: torch.device) -> torch.cuda.Stream:
    """For copies to a card that run beside its kernels."""
    return torch.cuda.Stream(device)


def start_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory, if it is not there yet. Wait for `copying_stream` before reading it."""
    if tensor.device == device:
        return tensor
    with torch.cuda.stream(copying_stream(device)):
        copy = tensor.to(device, non_blocking=True)
    copy.record_stream(torch.cuda.current_stream(device))
    return copy


@contextmanager
def explaining_out_of_memory(rank: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or _FULL_CARD.search(str(error))):
            raise
        wanted = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
        raise HalographError(
            f"Worker {rank} ran out of memory on its GPU"
            f"{f', asking for {wanted[1]} more' if wanted else ''}. Use more workers, each with a "
            "free card of its own; a narrower model; bf16 (--precision bf16, or torch.autocast); "
            "or the device 'cpu'."
        ) from error
