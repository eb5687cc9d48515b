"""What the summary of every run says, whatever its task."""

from dataclasses import asdict
from typing import Any

from halograph.store.format import SPLITS
from halograph.tasks.loop import Fit, Scores
from halograph.tasks.progress import resources
from halograph.tasks.settings import RunSettings


def summarize(
    task: Any, scores: dict[str, Scores], fit: Fit, settings: RunSettings
) -> dict[str, Any]:
    """`task` has a `metric`, and the `sizes` of its splits in some `unit`."""
    splits = {name: {task.unit: size} for name, size in task.sizes.items()}
    for name, own in scores.items():
        splits[name] |= {"loss": own.loss, **own.details}
    return {
        "metric": task.metric,
        **{name: scores[name].metric if name in scores else None for name in SPLITS},
        "splits": splits,
        **asdict(fit),
        "settings": asdict(settings) | resources(),
    }
