"""What the runner asks of a task. A new one is a subclass, and a line in runs/catalog.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from torch import Tensor, nn

from halograph.base.errors import HalographError
from halograph.runs.export import OpenWriter
from halograph.runs.resuming import Checkpoints
from halograph.runs.settings import RunSettings
from halograph.runs.summary import Summary
from halograph.runs.warm_start import WarmStart
from halograph.sampling.requests import Source
from halograph.sharded.shard import Shard
from halograph.store.graph import Graph
from halograph.tasks.jobs import Prediction
from halograph.tasks.scores import Scores
from halograph.tasks.splits import RunSplit
from halograph.tasks.trainer import Trainer

SettingsType = TypeVar("SettingsType", bound=RunSettings)


class Setup(NamedTuple, Generic[SettingsType]):
    graph: Graph | None  # None with samplers alone.
    source: Source
    settings: SettingsType
    split: RunSplit


class LinkScorer(NamedTuple):
    ids: pa.Array
    relations: pa.Array | None  # Their names, if it scores triples.
    # Columns [n], from the nodes' numbers [2, n] and the relations' [n].
    score: Callable[[np.ndarray, np.ndarray], dict[str, Tensor]]


class Task(ABC, Generic[SettingsType]):
    """One worker's part of a run. `fit` calls the methods in this order, and all but `describe`
    are collective. A subclass's `__init__` sets `model`, `sizes` and `metric`."""

    model: nn.Module
    sizes: dict[str, int]  # Of each of SPLITS.
    metric: str | None
    shard: Shard | None = None  # If there is one to rebalance.

    @staticmethod
    @abstractmethod
    def open_source(graph: Graph | None, settings: SettingsType) -> Source: ...

    def __init__(self, setup: Setup[SettingsType]) -> None:
        self.settings, self.split = setup.settings, setup.split
        self.unit = "nodes" if self.settings.spec.scores == "nodes" else "edges"

    @abstractmethod
    def describe(self) -> list[str]:
        """On worker 0: the run's first lines."""

    def precision(self) -> AbstractContextManager[None]:
        """It is around all the steps from `prepare` to `evaluate`."""
        return nullcontext()

    @abstractmethod
    def prepare(self, checkpoints: Checkpoints, start: WarmStart | None) -> None:
        """Make the model ready for its first step."""

    @abstractmethod
    def trainer(self) -> Trainer: ...

    def is_outdated(self, checkpoints: Checkpoints) -> bool:
        """Whether the run goes on from a release that validated in another way."""
        return False

    def validate(self) -> Scores:
        """Between epochs, unless the validation split is empty. All workers must get the same."""
        raise NotImplementedError

    def evaluate(self) -> dict[str, Scores]:
        """The kept weights' scores, by split."""
        return {}

    @abstractmethod
    def write(self, folder: Path, with_provenance: OpenWriter) -> None:
        """Only worker 0 opens files. `with_provenance` is the writer for those of vectors."""

    def baselines(self) -> dict[str, float]:
        """The test metric of each trivial rule. It is asked only if the model has one."""
        return {}

    def summarize(self, summary: Summary) -> Summary:
        """With what only the task knows."""
        return summary

    @staticmethod
    @abstractmethod
    def predict(job: Prediction) -> int:
        """Write a finished run's row for each node to `job.out`, and return their number."""

    @staticmethod
    def link_scorer(job: Prediction) -> LinkScorer:
        raise HalographError(f"A run of --task {job.run.summary.task} cannot score --links.")
