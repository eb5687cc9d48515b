"""Connecting the workers: gloo always, rings within a machine, and NCCL if no card is shared."""

import atexit
import secrets
import time
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from halograph import __version__
from halograph.base.errors import HalographError
from halograph.cluster import cards, group, pulse, shared_memory
from halograph.cluster.group import Membership
from halograph.cluster.rings import Rings

_SLACK_SECONDS = 60  # So that a watcher, which can name the worker, is ahead of the backend.
_POLL_SECONDS = 0.05

# Groups outlive a job: a second one under torchrun would meet the first's stale keys.
_groups: dict[str, Any] = {}
_rings: Rings | None = None


def connect(member: Membership, rendezvous: str | None, timeout: float | None) -> Membership:
    """Collective: `member` with its groups. Workers meet through the file `rendezvous`, if any."""
    global _rings
    seconds = (timeout or pulse.WAITING_SECONDS) + _SLACK_SECONDS
    if not dist.is_initialized():
        _start(member, rendezvous, timedelta(seconds=seconds))
        _groups.clear()
        atexit.register(disconnect)
    if "gloo" not in dist.get_backend():  # The user's own group may serve cards alone.
        member = replace(member, host_group=_group("gloo", seconds))
    with group.joined(member):
        group.require_same("versions", {"halograph": __version__}, "Install one on every machine.")
        advice = "An earlier launch failed on only some of them. Start the job again."
        group.require_same("NCCL groups", "nccl" in _groups, advice)
        identities = group.all_gather_json(cards.identity(member.device))
        _check_same_kind(identities)
        _rings = shared_memory.make_rings(seconds)
    member = replace(member, rings=_rings)
    if not use_nccl(identities):
        return member
    member = replace(member, card_group=_group("nccl", seconds))
    # NCCL connects at a group's first call, which needs every worker. An exchange may not.
    dist.all_reduce(torch.zeros(1, device=member.device), group=member.card_group)
    return member


def _check_same_kind(identities: list[str | None]) -> None:
    """A CPU and a card take different routes, with different collectives."""
    if None in identities and any(identities):
        with_card = next(rank for rank, card in enumerate(identities) if card)
        raise HalographError(
            f"Worker {with_card} runs on a GPU, but worker {identities.index(None)} on a CPU. "
            "Give every machine the device 'cuda', which says why if it finds no GPU, or give "
            "every machine the device 'cpu'."
        )


def use_nccl(cards: list[str | None]) -> bool:
    """NCCL refuses two workers on one card."""
    return None not in cards and len(set(cards)) == len(cards) and dist.is_nccl_available()


def abort_nccl() -> None:
    """Leave NCCL's group alone. Closing it is collective, and would wait for the other workers."""
    if (nccl := _groups.pop("nccl", None)) is not None:
        dist.distributed_c10d._abort_process_group(nccl)


def close_rings() -> None:
    """Unlike the groups, they serve one job."""
    global _rings
    if _rings is not None:
        _rings.close()
    _rings = None


def disconnect() -> None:
    """Close the connections to the other workers."""
    close_rings()
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _start(member: Membership, rendezvous: str | None, timeout: timedelta) -> None:
    rank, workers = member.rank, member.num_workers
    try:
        if rendezvous:
            store: dist.Store = dist.FileStore(rendezvous, workers)
        else:
            store = next(dist.rendezvous("env://", rank, workers, timeout=timeout))[0]
            store = _own_attempt(store, rank, workers, timeout)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=workers, timeout=timeout)
    except RuntimeError as error:
        if rendezvous:  # The parent knows more.
            raise
        raise HalographError(
            f"Worker {rank} could not join the other workers: {str(error).partition(chr(10))[0]}. "
            "Check that all have started, and set GLOO_SOCKET_IFNAME to the network between them."
        ) from None


def _own_attempt(store: dist.Store, rank: int, workers: int, timeout: timedelta) -> dist.Store:
    """torchrun's store outlives a restart, with the dead workers' addresses in it. Its count of
    restarts differs between machines, so each worker asks worker 0 for a name for this attempt."""
    own = secrets.token_hex(8)
    if rank > 0:
        store.set(f"halograph/asks/{rank}", own)
        own = store.get(f"halograph/answers/{own}").decode()
        store.add(f"halograph/answered/{own}", 1)
    deadline = time.monotonic() + timeout.total_seconds()
    while rank == 0 and store.add(f"halograph/answered/{own}", 0) < workers - 1:
        for asker in store.multi_get([f"halograph/asks/{peer}" for peer in range(1, workers)]):
            store.set(f"halograph/answers/{asker.decode()}", own)
        if time.monotonic() > deadline:
            raise RuntimeError("some never came")
        time.sleep(_POLL_SECONDS)
    return dist.PrefixStore(own, store)


def _group(backend: str, seconds: float) -> Any:
    if backend not in _groups:
        _groups[backend] = dist.new_group(backend=backend, timeout=timedelta(seconds=seconds))
    return _groups[backend]
