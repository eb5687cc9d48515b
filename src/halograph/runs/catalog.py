"""The tasks, with what is known of each before torch is loaded: by `--help`, or of a run folder."""

from dataclasses import dataclass
from typing import Literal

SplitUnit = Literal["nodes", "edges", "triples"]


@dataclass(frozen=True)
class TaskSpec:
    path: str  # Of its subclass of `Task`, within halograph.tasks. Only workers load it.
    scores: SplitUnit | None  # What its split divides: labelled nodes, pairs, or nothing.
    options: tuple[str, ...] = ()  # Those that it takes, and other tasks refuse.
    weight_decay: float = 5e-4
    batch_size: int | None = None  # If it also takes batches on the whole graph, a step an epoch.


_OF_LABELS = ("metric", "class_weight", "on", "labels", "valid_from", "test_from")
# The choices of `halograph train --task`.
TASKS = {
    "node": TaskSpec("node:NodeTask", "nodes", _OF_LABELS),
    # Any penalty would flatten the dot products that score links.
    "link": TaskSpec("link:LinkTask", "edges", ("negatives",), weight_decay=0.0, batch_size=2**18),
}
# `halograph embed` chooses by its --model.
TRIPLES = TaskSpec("embed.triples:TriplesTask", "triples")
WALKS = TaskSpec("embed.walks:WalksTask", None)
