"""Which device a worker takes, and what to say when it will not do."""

import re

import torch

from halograph.cluster.group import Membership
from halograph.errors import HalographError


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


def out_of_memory(error: Exception, member: Membership) -> HalographError:
    wanted = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
    return HalographError(
        f"Worker {member.rank} ran out of memory on {member.device}"
        f"{f', asking for {wanted[1]} more' if wanted else ''}. Use more workers, each with a card "
        "of its own; a narrower model; bf16 (--precision bf16, or torch.autocast); or the device "
        "'cpu'."
    )
