"""What each worker of `train`, `embed` and `predict` runs.

The process that launches them imports this too, so all that needs torch is imported in the call.
"""

import pkgutil
from contextlib import nullcontext
from dataclasses import replace

from halograph.cluster import collector, stopping
from halograph.runs.summary import Summary
from halograph.tasks.jobs import Prediction, Training


@stopping.ignoring_output_errors()
def run_task(job: Training | Prediction) -> Summary | int:
    """Collective: the summary of a training, or the number of rows that a prediction wrote."""
    # Only a training has something to save before it stops.
    with stopping.deferred() if isinstance(job, Training) else nullcontext():
        with collector.paused():
            import torch

            from halograph.cluster import group, machine
            from halograph.tasks.fit import fit

            kind = pkgutil.resolve_name(f"halograph.tasks.{job.settings.spec.path}")
        group.require_same(*job.common)
        is_shared = isinstance(job, Training) and group.broadcast_json(job.is_refitted)
        with machine.reading(None if is_shared and group.rank() else job.graph) as graph:
            job = replace(job, graph=graph)
            if isinstance(job, Training):
                return fit(kind(job))
            with torch.no_grad():
                if job.links is None:
                    return kind.predict(job)
                from halograph.tasks.link_scores import write_scores  # With all the readers.

                return write_scores(job.links, job.out, kind.link_scorer(job))
