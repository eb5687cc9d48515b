"""Choosing a home for rows, from the memory that is free. Every worker chooses alike."""

import socket
from enum import Enum
from typing import NamedTuple

import torch

from halograph.cluster import group, machine
from halograph.cluster.worker import current_worker
from halograph.kernels.ops.gather import gather
from halograph.runtime.context import current_runtime
from halograph.runtime.host_memory import free_host_bytes

SLOT_BYTES = 4

# A step's activations keep half of a worker's part of its card, up to this.
_MOST_FOR_STEPS = 2**34
# Of the card's free memory. Loaders take no more beside an unknown model, and no less beside one
# whose need is only a bound.
_MOST_FOR_LOADERS, _LEAST_FOR_LOADERS = 1 / 4, 1 / 16
_MOST_CACHED = 0.8  # Of the room on the card, so that rows which come later find some.
_MOST_PINNED = 2 / 3  # Of the host's free memory. The system can neither swap nor drop it.


class Home(Enum):
    CARD = "on the GPU"
    CACHED = "on the GPU and the rest in pinned host memory"
    HOST = "in host memory"
    FILES = "in mapped files"


class Choice(NamedTuple):
    home: Home
    share: float = 0.0  # Of the rows, on the card.

    def describe(self) -> str:
        if self.home is not Home.CACHED:
            return self.home.value
        if not self.share:
            return "in pinned host memory"
        return f"{min(self.share, 0.99):.{0 if self.share >= 0.01 else 2}%} {self.home.value}"


class Room(NamedTuple):
    """The bytes that a worker may still fill for good."""

    card: int
    host: int
    local_workers: int = 1

    def for_one_copy(self) -> "Room":
        """For rows of which a machine's workers share one copy in host memory."""
        return Room(self.card, self.host * self.local_workers)


class Need(NamedTuple):
    """The most bytes that a worker's steps and validations will take for a while."""

    card: int
    host: int


def free_room() -> Room:
    """Collective: the least that any worker has. There is none on a CPU, or without Triton."""
    device = group.device()
    if device.type == "cpu" or group.all_reduce_any(
        not gather.has_kernel(device, torch.int64, 1, False)
    ):
        return Room(0, 0)
    own = _part_of_card()
    on_card = own - min(own // 2, _MOST_FOR_STEPS) - torch.cuda.memory_allocated(device)
    local_workers = machine.sharing().local_workers
    on_host = free_on_host() * _MOST_PINNED // local_workers
    least = group.all_gather([on_card, on_host, local_workers]).min(1)
    return Room(*(max(0, int(number)) for number in least))


def room_for_loaders(held: int, need: Need | None) -> Room:
    """Collective: what is left for loaders that hold so many bytes of the card already.

    They can do without any, and the model cannot, so its `need` comes first.
    """
    room, free = free_room(), free_bytes()
    if need is None:
        card, host = (free + held) * _MOST_FOR_LOADERS - held, 0.0
    else:
        card = max(free - need.card, (free + held) * _LEAST_FOR_LOADERS - held)
        host = need.host * _MOST_PINNED
    least = group.all_gather([min(room.card, card), room.host - host]).min(1)
    return Room(max(0, int(least[0])), max(0, int(least[1])), room.local_workers)


def free_on_host() -> float:
    """Linux counts the pages of files as free, even while they are pinned."""
    pinned = sum(tensor.nbytes for tensor in current_runtime().pinned_files.values())
    return free_host_bytes() - pinned


def free_bytes() -> int:
    """Collective: the least that any worker can allocate on its card now."""
    free = _part_of_card() - torch.cuda.memory_allocated(group.device())
    free -= sum(current_runtime().step_graphs.values())
    return max(0, int(group.all_gather([free]).min()))


def _part_of_card() -> int:
    """Collective: the most bytes that this worker may hold. Those that share a card get as many."""
    device = group.device()
    card = [socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)]
    everyone = group.all_gather_json([card, torch.cuda.memory_reserved(device)])
    taken = [reserved for theirs, reserved in everyone if theirs == card]
    own = (torch.cuda.mem_get_info(device)[0] + sum(taken)) // len(taken)
    return min(own, current_worker().memory or own)


def choose(size: int, pages: int, room: Room) -> Choice:
    """For `size` bytes, which can be moved in so many `pages`, or rows."""
    if size <= room.card:
        return Choice(Home.CARD, 1.0)
    for_hot = room.card * _MOST_CACHED - pages * SLOT_BYTES
    if for_hot < 0 or size > room.host:
        return Choice(Home.FILES)
    return Choice(Home.CACHED, for_hot / size)


def describe(homes: dict[str, Choice]) -> list[str]:
    """The line for a run's start, if it has a GPU."""
    if group.device().type == "cpu" or not homes:
        return []
    return ["Memory: " + "; ".join(f"{name} {home.describe()}" for name, home in homes.items())]
