"""Connecting the workers: gloo always, and NCCL when each has a card of its own."""

import atexit
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from halograph.cluster import cards, group
from halograph.cluster.group import Membership

# Groups outlive a job: a second one under torchrun would meet the first's stale keys.
_groups: dict[str, Any] = {}


def connect(member: Membership, rendezvous: str | None) -> Membership:
    """Collective: `member` with its groups. Workers meet through the file `rendezvous`, if any."""
    if not dist.is_initialized():
        store = dist.FileStore(rendezvous, member.num_workers) if rendezvous else None
        dist.init_process_group(
            "gloo", store=store, rank=member.rank, world_size=member.num_workers
        )
        _groups.clear()
        atexit.register(disconnect)
    if "gloo" not in dist.get_backend():  # The user's own group may serve cards alone.
        member = replace(member, host_group=_group("gloo"))
    with group.joined(member):
        if not use_nccl(group.all_gather_json(cards.identity(member.device))):
            return member
    member = replace(member, card_group=_group("nccl"))
    # NCCL connects at a group's first call, which needs every worker. An exchange may not.
    dist.all_reduce(torch.zeros(1, device=member.device), group=member.card_group)
    return member


def use_nccl(cards: list[str | None]) -> bool:
    """NCCL refuses two workers on one card."""
    return None not in cards and len(set(cards)) == len(cards) and dist.is_nccl_available()


def disconnect() -> None:
    """Close the connections to the other workers."""
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _group(backend: str) -> Any:
    if backend not in _groups:
        _groups[backend] = dist.new_group(backend=backend)
    return _groups[backend]
