"""An epoch's timings, for metrics.jsonl."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from halograph.cluster import group
from halograph.kernels import clock, timeline

_COLUMNS = ("compute", "transfer", "waiting")


@dataclass(frozen=True)
class Timings:
    """In seconds. Each list has a figure per worker."""

    seconds: float  # The slowest worker's.
    busy: list[float]
    cpu: list[float]
    forward: dict[str, list[float]]  # With the loss and the update.
    backward: dict[str, list[float]]


def timed(step: Callable[[], Tensor]) -> tuple[float, Timings]:
    """Collective: the loss of `step()`, and where the workers' time went."""
    before, start = timeline.totals(), timeline.mark(group.device())
    loss = step()
    stop = timeline.mark(group.device())
    seconds, spent = clock.seconds(start.moment, stop.moment), timeline.since(before)

    def columns(whole: float, *phases: str) -> list[float]:
        waiting = sum(spent[phase, kind][0] for phase in phases for kind in ("arrival", "wait"))
        return [whole - waiting, sum(spent[phase, "transfer"][0] for phase in phases), waiting]

    in_backward = spent["backward", "pass"][0]
    own = columns(seconds - in_backward, "forward", "between") + columns(in_backward, "backward")
    everyone, cpu, *rest = group.table([seconds, stop.cpu - start.cpu, *own]).round(6)
    forward, backward = (
        {name: column.tolist() for name, column in zip(_COLUMNS, part, strict=True)}
        for part in (rest[:3], rest[3:])
    )
    busy = (everyone - rest[2] - rest[5]).round(6).tolist()
    return float(loss), Timings(float(everyone.max()), busy, cpu.tolist(), forward, backward)
