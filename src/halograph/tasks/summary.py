"""What the summary of every run says, whatever its task."""

import math
from dataclasses import asdict
from typing import Any

from halograph.runs.settings import RunSettings
from halograph.store.format import SPLITS
from halograph.tasks.loop import Fit, Scores
from halograph.tasks.progress import resources

_DEVIATIONS = 2
_CHI_SQUARED = 6  # Exceeded one time in twenty, with two degrees of freedom.


def summarize(
    task: Any, scores: dict[str, Scores], fit: Fit, settings: RunSettings
) -> dict[str, Any]:
    """Collective. `task` has a `metric`, `baselines`, and its splits' `sizes` in some `unit`."""
    splits = {name: {task.unit: size} for name, size in task.sizes.items()}
    for name, own in scores.items():
        splits[name] |= {"loss": own.loss, **own.details}
    return {
        "metric": task.metric,
        **{name: scores[name].metric if name in scores else None for name in SPLITS},
        **_against_baselines(task, scores.get("test")),
        "splits": splits,
        **asdict(fit),
        "settings": asdict(settings) | resources(),
    }


def _against_baselines(task: Any, test: Scores | None) -> dict[str, Any]:
    if test is None or test.metric is None or not (baselines := task.baselines()):
        return {"baselines": {}, "noise": None, "beats_baselines": None}
    best = max(baselines.values())
    lead = noise(task.metric, test.metric, best, test.size or task.sizes["test"])
    return {
        "baselines": baselines,
        "noise": lead,
        "beats_baselines": bool(test.metric > best + lead),
    }


def noise(metric: str, score: float, baseline: float, size: float) -> float:
    """The lead over a baseline that chance alone may give on `size` test examples."""
    if metric == "r2":  # A slope and a level, both of which luck may fit to the test set.
        return _CHI_SQUARED * (1 - baseline) / size
    share = (score + baseline) / 2  # No mean of values in [0, 1] varies more than a share does.
    return _DEVIATIONS * math.sqrt(share * (1 - share) / size)
