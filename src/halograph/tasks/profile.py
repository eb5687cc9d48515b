"""An epoch's timings, for metrics.jsonl."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from halograph.cluster import group, machine
from halograph.cluster.worker import current_worker
from halograph.runs.history import KINDS_OF_TIME, Timings
from halograph.runtime import clock, timeline
from halograph.runtime.context import current_runtime


def timed(step: Callable[[], Tensor]) -> tuple[float, Timings]:
    """Collective: the loss of `step()`, and where the workers' time went."""
    worker, spans = current_worker(), current_runtime().timeline
    before, start = spans.totals(), timeline.mark(group.device())
    sent_before = worker.group.bytes_sent.copy()
    loss = step()
    stop = timeline.mark(group.device())
    seconds, spent = clock.seconds(start.moment, stop.moment), spans.since(before)

    def columns(whole: float, *phases: str) -> list[float]:
        waiting = sum(spent[phase, kind][0] for phase in phases for kind in ("arrival", "wait"))
        return [whole - waiting, sum(spent[phase, "transfer"][0] for phase in phases), waiting]

    in_backward = spent["backward", "pass"][0]
    own = columns(seconds - in_backward, "forward", "between") + columns(in_backward, "backward")
    sent_since = worker.group.bytes_sent - sent_before
    sent = [sent_since[peer] for peer in range(group.num_workers())]
    table = group.all_gather([seconds, stop.cpu - start.cpu, *own, machine.used_bytes(), *sent])
    (everyone, cpu, *rest), (memory, *to_each) = table[:8].round(6), table[8:].astype(int)
    forward, backward = (
        {name: column.tolist() for name, column in zip(KINDS_OF_TIME, part, strict=True)}
        for part in (rest[:3], rest[3:])
    )
    busy = (everyone - rest[2] - rest[5]).round(6).tolist()
    sizes = memory.tolist(), np.transpose(to_each).tolist()
    return float(loss), Timings(
        float(everyone.max()), busy, cpu.tolist(), forward, backward, *sizes
    )
