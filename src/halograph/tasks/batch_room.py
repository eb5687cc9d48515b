"""Finding a batch size that fits, once a step has run out of a GPU's memory.

The step that failed cannot tell how much more it would have needed, and the other workers may be
waiting for it. So new workers take a few steps on a much smaller batch, and measure those. The
process that launches them imports this too, so all that needs torch is imported in the call.
"""

import gc
import itertools
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from halograph.base.errors import StepTooLarge
from halograph.base.sizes import describe_bytes
from halograph.cluster.job import outside_place
from halograph.runs.embed_settings import EmbedSettings
from halograph.runs.settings import Settings
from halograph.tasks.jobs import Training

_SHRINK, _LARGEST_TRIAL, _STEPS = 16, 1024, 3
# Of the free memory. Batches vary, and a captured step keeps its memory beside a plain one's.
_STEP_SHARE = 0.5


class _Enough(Exception):
    pass


def advice(job: Training, launch: Callable[..., Any]) -> str:
    """The message for a job whose batch does not fit. `launch(function, job)` starts workers."""
    given = job.settings
    assert isinstance(given, Settings | EmbedSettings)
    asked = given.batch_size
    problem = f"A batch of {asked:,} does not fit in the GPU's memory."
    others = "Use a narrower model, fewer neighbours or negatives, or more of a GPU's memory."
    if asked == 1:
        return f"{problem} {others}"
    if (place := outside_place()) is not None and place.num_workers > 1:  # None can be started.
        return f"{problem} Try --batch-size {asked // 2} or less, or use more workers."
    print(f"{problem} Measuring a smaller one.", file=sys.stderr, flush=True)
    size = asked
    while size > 1:
        most, size = size // 2, min(max(1, size // _SHRINK), _LARGEST_TRIAL)
        settings = given.changed(batch_size=size, resume=False, warm_start=None)
        gc.collect()  # One worker is this process, which may still hold the failed step.
        with suppress(StepTooLarge):
            needed, free = launch(_measure, replace(job, settings=settings, folder=None))
            # Twice the batch needs at most twice the memory.
            fitting = min(max(size, int(size * _STEP_SHARE * free / max(needed, 1))), most)
            return (
                f"{problem} Use --batch-size {fitting}: a step on {size:,} needed "
                f"{describe_bytes(needed)} of the {describe_bytes(free)} that a worker has free."
            )
    return f"{problem} Neither does a batch of one. {others}"


def _measure(job: Training) -> tuple[int, int]:
    """Collective: the most bytes that a step takes for a moment, and the least that are free."""
    import torch

    from halograph.cluster import devices, group, machine
    from halograph.homes import choice

    steps = itertools.count(1)

    def between() -> None:
        if next(steps) == _STEPS:
            raise _Enough

    torch.cuda.empty_cache()
    with machine.reading(job.graph) as graph:
        kind = pkgutil.resolve_name(f"halograph.tasks.{job.settings.spec.path}")
        task = kind(replace(job, graph=graph))
        task.prepare()
        trainer = task.trainer()
        torch.cuda.reset_peak_memory_stats()
        with devices.explaining_out_of_memory(group.rank(), StepTooLarge), suppress(_Enough):
            trainer(between)
        needed = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return int(group.all_gather([needed]).max()), choice.free_bytes()
