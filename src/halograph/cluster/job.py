"""What `launch` asks of a worker, and how a process becomes that worker.

torch is imported late here: a parent that only starts children never needs it.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from halograph.errors import HalographError

if TYPE_CHECKING:
    import torch

DEVICES = ("auto", "cpu", "cuda")

_working = False


@dataclass(frozen=True)
class Place:
    """A worker's position among all workers, and among those of its machine."""

    rank: int = 0
    num_workers: int = 1
    local_rank: int = 0
    local_workers: int = 1


@dataclass(frozen=True)
class Job:
    call: Callable[[], Any]
    device: str
    seed: int
    threads: int


def working() -> bool:
    """Whether this process is running a job now."""
    return _working


@contextmanager
def claimed() -> Iterator[None]:
    """Mark this process as running a job, for the length of the block."""
    global _working
    _working = True
    try:
        yield
    finally:
        _working = False


def outside_place() -> Place | None:
    """This process's place in a group that torchrun or the user's own code has set up."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        return None
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return Place(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def work(job: Job, place: Place, rendezvous: str | None = None) -> Any:
    """Run the job as the worker at `place`. Workers meet through the file `rendezvous`, if any."""
    import torch

    from halograph.cluster import group

    device = _choose_device(job.device, place.local_rank)
    if place.num_workers > 1:
        _connect(place, device, rendezvous)
    outer_threads = torch.get_num_threads()
    torch.set_num_threads(job.threads)
    torch.manual_seed(job.seed)
    membership = group.Membership(place.rank, place.num_workers, device, job.seed)
    try:
        with claimed(), group.joined(membership):
            return job.call()
    finally:
        torch.set_num_threads(outer_threads)


def disconnect() -> None:
    """Close the connections to the other workers."""
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _choose_device(name: str, local_rank: int) -> "torch.device":
    import torch

    if name != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device
    if name == "cuda":
        raise HalographError(
            f"The device 'cuda' was asked for, but PyTorch {torch.__version__} finds no GPU. "
            "Check the driver and that PyTorch is a CUDA build, or use the device 'cpu'."
        )
    return torch.device("cpu")


def _connect(place: Place, device: "torch.device", rendezvous: str | None) -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        return
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=dist.FileStore(rendezvous, place.num_workers) if rendezvous else None,
        rank=place.rank,
        world_size=place.num_workers,
    )
    # The group outlives the job: a second one under torchrun would meet the first's stale keys.
    atexit.register(disconnect)
