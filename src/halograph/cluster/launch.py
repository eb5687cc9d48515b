"""Run one function on every worker."""

from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any

from halograph.base.errors import HalographError
from halograph.base.sizes import read_bytes
from halograph.cluster import cores
from halograph.cluster.children import run_children
from halograph.cluster.heartbeat import Heartbeat
from halograph.cluster.job import DEVICES, Job, Place, outside_place, work, working


def launch(
    function: Callable[..., Any],
    /,
    *args: Any,
    workers: int | None = None,
    device: str = "auto",
    seed: int = 0,
    threads: int | None = None,
    memory: int | str | None = None,
    timeout: float | None = None,
) -> Any:
    """Call `function(*args)` on every worker, and return worker 0's value.

    One worker is this process. Several are new processes on this machine, which get a copy of
    the function and its arguments. If one fails, all end, and its exception is raised here.

    Under torchrun or srun, or with a `torch.distributed` group already up, this process becomes its
    rank's worker, and ranks other than 0 get `None`.

    Args:
        workers: The number on all machines. By default one, or the size of the group joined.
        device: "cpu", "cuda", or "auto" for a GPU where there is one.
        seed: Seeds torch, NumPy, `random` and dropout alike on every worker.
        threads: For each worker. By default an equal share of the machine's usable cores.
        memory: A budget for each worker's device, in bytes or as in "8G".
        timeout: The seconds that a worker may be silent, or keep the others waiting, before the
            job ends. By default 300 and 1,800.

    >>> hg.launch(lambda scale: scale * hg.num_workers(), 10, device="cpu")
    10
    """
    if working():
        raise HalographError(
            "hg.launch was called inside a worker. In a launched function, call the inner function "
            "directly. In a module that workers import, put the call under "
            "`if __name__ == '__main__':`."
        )
    if not callable(function):
        raise HalographError(
            f"hg.launch needs a function, but got a {type(function).__name__}. "
            "Write hg.launch(train, path), not hg.launch(train(path))."
        )
    if device not in DEVICES:
        raise HalographError(f"device must be one of {', '.join(DEVICES)}, not {device!r}.")
    for name, count in (("workers", workers), ("threads", threads)):
        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise HalographError(f"{name} must be a whole number of at least 1, not {count!r}.")
    if not (isinstance(seed, Integral) and 0 <= seed < 2**63):
        raise HalographError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
    if timeout is not None and not (isinstance(timeout, Real) and 5 <= timeout <= 10**7):
        raise HalographError(f"timeout must be from 5 to 10,000,000 seconds, not {timeout!r}.")

    place = outside_place()
    if place is not None and workers not in (None, place.num_workers):
        raise HalographError(
            f"The number of workers was given as {workers}, but this process belongs to a group "
            f"of {place.num_workers}, started by torchrun or the like. Leave the number out."
        )
    local_workers = place.local_workers if place else int(workers or 1)
    threads = int(threads or cores.share(local_workers))
    budget = None if memory is None else read_bytes(memory, "memory")
    job = Job(partial(function, *args), device, int(seed), threads, budget, timeout)
    if place is None and local_workers > 1:
        return run_children(job, local_workers)
    place = place or Place()
    value = work(job, place, Heartbeat())
    return value if place.rank == 0 else None
