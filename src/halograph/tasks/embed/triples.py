"""Training a knowledge-graph model, with one set of negatives for each global batch."""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.embedding.groups import Groups
from halograph.kernels.cpu.bilinear import TripleBatch, total_loss
from halograph.kernels.cpu.hashing import key_of, shuffled
from halograph.models import scoring
from halograph.optim import Adagrad
from halograph.runs import run_folder
from halograph.runs.embed_settings import EmbedSettings
from halograph.runs.warm_start import WarmStart
from halograph.sharded.lookup import own_share
from halograph.sharded.parquet import as_they_are, write_tables
from halograph.splits import links
from halograph.store.format import SPLITS, Store
from halograph.tasks import ranking, splits
from halograph.tasks.embed.filtered import Queries, both_ways, triples_at
from halograph.tasks.embed.popularity import popularity_ranks
from halograph.tasks.loop import Scores
from halograph.tasks.trainer import Trainer

HITS = (1, 3, 10)
MOST_VALIDATED = 2500  # Triples, between epochs.
MOST_SCORED = 100_000  # Of a split, at the end.
_ABSENT = -1e30  # The score of a negative that is the answer itself.
_PREFETCH_FROM = 20  # Entities per row of a step. With fewer, most rows would be sent twice.


class Step(NamedTuple):
    queries: np.ndarray  # [3, 2n]
    negatives: np.ndarray  # [k], ascending

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.queries[0], self.negatives])

    @property
    def own_column(self) -> np.ndarray:
        """[2n]: the place of each answer among the negatives, or -1."""
        answers = self.queries[2]
        column = np.searchsorted(self.negatives, answers).clip(max=len(self.negatives) - 1)
        return np.where(self.negatives[column] == answers, column, -1)


class TriplesTask:
    """Collective, as are its methods."""

    unit, metric = "edges", "mrr"

    def __init__(self, store: Store, settings: EmbedSettings, split: splits.RunSplit) -> None:
        self._store, self._settings = store, settings
        self._split = links.EdgeSplit(store, splits.triple_codes(store, split))
        self.sizes = dict(zip(SPLITS, self._split.sizes, strict=True))
        if not self.sizes["train"]:
            raise HalographError("No triple is in the train split.")
        self.model = scoring.KnowledgeModel(
            settings.model, store.num_nodes, store.num_types or 1, settings.dim, settings.storage
        )
        self.table = self.model.entities
        self._queries = cache(self._choose_queries)

    def warm_start(self, start: WarmStart) -> None:
        """The relations that an earlier run has too, by name. The others start afresh."""
        if not group.broadcast_json(start.has(run_folder.RELATIONS)):
            return
        names, count = self._relation_names, self.model.num_relations
        with start.file(run_folder.RELATIONS) as path:
            try:
                for half, column in enumerate(("embedding", "inverse")):
                    self.model.relations._read(path, names, column, half * count)
            except HalographError as error:
                if group.rank() == 0:
                    print(f"Note: relations start afresh. {error}")

    @property
    def _relation_names(self) -> pa.Array:
        names = self._store.type_values()
        return pa.array(np.arange(self.model.num_relations)) if names is None else names

    def training_epoch(self) -> Trainer:
        optimizer = Adagrad([self.table, self.model.relations], lr=self._settings.lr)

        def steps(epoch: int, first: int) -> Iterator[tuple[Step, Step | None]]:
            now, coming = itertools.tee(self._steps(epoch, first))
            return zip(now, itertools.chain(itertools.islice(coming, 1, None), [None]), strict=True)

        return Trainer([optimizer], steps, lambda pair: self._losses(*pair))

    def validate(self) -> Scores:
        return self.scores("valid", MOST_VALIDATED)

    def scores(self, split: str, most: int = MOST_SCORED) -> Scores:
        ranks = self._queries(split, min(most, self.sizes[split])).ranks(self.model)
        details = ranking.summarize(ranks, HITS)
        return Scores(details.pop("mrr"), float(np.log(ranks).mean()), details)

    def baselines(self) -> dict[str, float]:
        if not self.sizes["test"]:
            return {}
        queries = self._queries("test", min(MOST_SCORED, self.sizes["test"]))
        ranks = popularity_ranks(self._store, self._split.codes, queries)
        return {"popularity": float(np.mean(1 / ranks))}

    def write_relations(self, folder: Path) -> None:
        count, names = self.model.num_relations, self._relation_names
        with torch.no_grad():
            forward, inverse = self.model.relations(torch.arange(2 * count).view(2, count)).cpu()
        table = pa.table({"id": names, **as_they_are(embedding=forward, inverse=inverse)})
        write_tables(folder / run_folder.RELATIONS, iter([table]))

    def _steps(self, epoch: int, step: int = 0) -> Iterator[Step]:
        settings, count, entities = self._settings, self.sizes["train"], self._store.num_nodes
        order = key_of(settings.seed, "order", epoch)
        for first in range(0, count, settings.batch_size)[step:]:
            own = own_share(min(settings.batch_size, count - first))
            numbers = np.sort(shuffled(first + own.start, first + own.stop, count, order))
            triples = triples_at(self._store, self._split.edges(0, numbers))
            key = key_of(settings.seed, "negatives", epoch, first)
            negatives = np.sort(shuffled(0, min(settings.negatives, entities), entities, key))
            yield Step(both_ways(triples, self.model.num_relations), negatives)

    def _losses(self, step: Step, coming: Step | None) -> Tensor:
        model, settings, relations = self.model, self._settings, step.queries[1]
        rows = self.table(step.ids)
        rows_travel = group.num_workers() > 1 or rows.device != self.table._weight.device
        per_step = 2 * settings.batch_size + settings.negatives
        if coming and rows_travel and self._store.num_nodes > _PREFETCH_FROM * per_step:
            self.table.prefetch(coming.ids)
        penalty, own_column = settings.regularization, step.own_column
        log_weight = math.log(self._store.num_nodes / len(step.negatives))
        if rows.is_cpu and settings.loss == "softmax" and model.score.has_kernel:
            kinds = Groups(relations)
            asked = TripleBatch(
                kinds.places, own_column, model.score.is_complex, penalty, log_weight
            )
            total = total_loss(rows, model.relations(kinds.keys), asked)
            return (total / max(1, len(relations))).expand(len(relations))
        query, true, penalties, negative = model.ask(rows, relations, penalty)
        others, row = model.score_all(query, negative), np.flatnonzero(own_column >= 0)
        with torch.no_grad():
            others[row, own_column[row]] = _ABSENT
        if settings.loss == "softmax":
            return scoring.softmax_losses(true, others, log_weight) + penalties
        return scoring.adversarial_losses(true, others, settings.margin or 0) + penalties

    def _choose_queries(self, split: str, count: int) -> Queries:
        numbers = shuffled(0, count, self.sizes[split], key_of(self._settings.seed, "scored"))
        triples = triples_at(self._store, self._split.edges(SPLITS.index(split), numbers))
        return Queries(self._store, triples, self.model.num_relations)
