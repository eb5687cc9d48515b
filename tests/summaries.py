"""Summaries: of a real training on the workers that are up, and an invented one."""

from halograph.runs.summary import Summary
from halograph.tasks.jobs import Training
from halograph.tasks.runner import run_task


def summary_of(graph, settings, folder=None):
    """Collective: what summary.json would hold."""
    return run_task(Training(graph, settings, folder)).to_json()


def invented(store=None, **extra):
    scores = dict.fromkeys(["metric", "train", "valid", "test"])
    progress = dict.fromkeys(["epochs", "best_epoch", "seconds", "balancing_seconds"], 0)
    empty = {"splits": {}, "settings": {}, "graph": {}}
    return Summary(task="node", **scores, **progress, **empty, store=store, extra=extra)
