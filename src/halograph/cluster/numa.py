"""Keeping a worker on one NUMA node, where Linux then also puts the memory that it touches."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from halograph.cluster.cores import affinity

NODES = Path("/sys/devices/system/node")
PCI_DEVICES = Path("/sys/bus/pci/devices")


def cores_for(local_rank: int, local_workers: int, gpu: str | None) -> set[int] | None:
    """The cores of this worker's node, or None to leave it free. `gpu` is a PCI address.

    A worker stays beside its GPU. CPU workers are pinned if the nodes get equally many.
    """
    allowed = affinity()
    lists = {int(path.parent.name[4:]): path for path in NODES.glob("node[0-9]*/cpulist")}
    nodes = {node: own for node in sorted(lists) if (own := _read_list(lists[node]) & allowed)}
    if len(nodes) < 2:
        return None
    if gpu is not None:
        with suppress(OSError, ValueError):
            return nodes.get(int((PCI_DEVICES / gpu / "numa_node").read_text()))
        return None
    if local_workers % len(nodes) or len(set(map(len, nodes.values()))) > 1:
        return None
    return list(nodes.values())[local_rank * len(nodes) // local_workers % len(nodes)]


@contextmanager
def pinned(cores: set[int] | None) -> Iterator[None]:
    if cores is None:
        yield
        return
    before = affinity()
    _pin_threads(cores)
    try:
        yield
    finally:
        _pin_threads(before)


def _pin_threads(cores: set[int]) -> None:
    """Later threads take after the one that starts them."""
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def _read_list(path: Path) -> set[int]:
    runs = re.findall(r"(\d+)(?:-(\d+))?", path.read_text())
    return {core for first, last in runs for core in range(int(first), int(last or first) + 1)}
