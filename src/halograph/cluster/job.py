"""What `launch` asks of a worker, and how a process becomes that worker.

torch is imported late here: a parent that only starts children never needs it.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from halograph.cluster import collector, slurm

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
    memory: int | None = None
    timeout: float | None = None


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
    """This process's place in a group that an engine or the user's own code has set up."""
    if "RANK" not in os.environ and not _working:
        os.environ.update(slurm.variables())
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
    with collector.paused():
        import torch

        from halograph.cluster import cards, connection, group, limit, numa, watch

    outer_threads = torch.get_num_threads()
    try:
        with cards.explaining_out_of_memory(place.rank):
            device = cards.choose_device(job.device, place.local_rank)
            member = group.Membership(place.rank, place.num_workers, device, job.seed, job.memory)
            cores = numa.cores_for(place.local_rank, place.local_workers, cards.address(device))
            with numa.pinned(cores):
                if place.num_workers > 1:
                    member = connection.connect(member, rendezvous, job.timeout)
                torch.set_num_threads(min(job.threads, len(cores)) if cores else job.threads)
                torch.manual_seed(job.seed)
                is_watched = place.num_workers > 1 and rendezvous is None  # Or else a parent does.
                with (
                    claimed(),
                    group.joined(member),
                    watch.watched(job.timeout) if is_watched else nullcontext(),
                    limit.limited(job.memory, device),
                ):
                    value = job.call()
                    if member.card_group is not None:  # Its last collectives may only be queued.
                        torch.cuda.synchronize(device)
                    return value
    except BaseException:
        if rendezvous is None:  # A parent ends its children itself, once it knows the cause.
            connection.abort_nccl()
        raise
    finally:
        if rendezvous is None and place.num_workers > 1:
            connection.close_rings()
        torch.set_num_threads(outer_threads)
