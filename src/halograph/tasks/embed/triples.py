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
from halograph.embedding.unique import UniqueKeys
from halograph.kernels.cpu.bilinear import TripleBatch, total_loss
from halograph.kernels.cpu.hashing import key_of, shuffled
from halograph.models import scoring
from halograph.optim import Adagrad
from halograph.runs import run_folder
from halograph.sharded.lookup import own_share
from halograph.sharded.parquet import as_they_are, write_tables
from halograph.splits import links
from halograph.store.format import SPLITS
from halograph.tasks import ranking, splits
from halograph.tasks.embed.filtered import Queries, popularity_ranks, triples_at, with_inverses
from halograph.tasks.embed.task import EmbeddingTask, load_embeddings
from halograph.tasks.jobs import Prediction, Training
from halograph.tasks.scores import Scores
from halograph.tasks.task import LinkScorer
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


class TriplesTask(EmbeddingTask):
    metric = "mrr"
    model: scoring.KnowledgeModel

    def __init__(self, job: Training) -> None:
        super().__init__(job)
        store, settings = self.store, self.settings
        self._split = links.EdgeSplit(store, splits.triple_codes(store, self.split))
        self.sizes = dict(zip(SPLITS, self._split.sizes, strict=True))
        if not self.sizes["train"]:
            raise HalographError("No triple is in the train split.")
        self.model = scoring.KnowledgeModel(
            settings.model, store.num_nodes, store.num_types or 1, settings.dim, settings.storage
        )
        self.table = self.model.entities
        self._queries = cache(self._choose_queries)

    def describe(self) -> list[str]:
        graph, model = super().describe()
        graph += f", {self.model.num_relations:,} relations"
        return [graph, self.split.describe(self.sizes, self.unit), model]

    def prepare(self) -> None:
        """The relations that an earlier run has too start from it, by name."""
        super().prepare()
        start = self.warm_start
        if start is None or not group.broadcast_json(start.has(run_folder.RELATIONS)):
            return
        with start.file(run_folder.RELATIONS) as path:
            try:
                _load_relations(self.model, path, self._relation_names)
            except HalographError as error:
                if group.rank() == 0:
                    print(f"Note: relations start afresh. {error}")

    @property
    def _relation_names(self) -> pa.Array:
        names = self.store.type_values()
        return pa.array(np.arange(self.model.num_relations)) if names is None else names

    def trainer(self) -> Trainer:
        optimizer = Adagrad([self.table, self.model.relations], lr=self.settings.lr)

        def steps(epoch: int, first: int) -> Iterator[tuple[Step, Step | None]]:
            now, coming = itertools.tee(self._steps(epoch, first))
            return zip(now, itertools.chain(itertools.islice(coming, 1, None), [None]), strict=True)

        return Trainer([optimizer], steps, lambda pair: self._losses(*pair))

    def validate(self) -> Scores:
        return self.scores("valid", MOST_VALIDATED)

    def evaluate(self) -> dict[str, Scores]:
        return {split: self.scores(split) for split in SPLITS[1:] if self.sizes[split]}

    def scores(self, split: str, most: int = MOST_SCORED) -> Scores:
        ranks = self._queries(split, min(most, self.sizes[split])).ranks(self.model)
        details = ranking.summarize(ranks, HITS)
        return Scores(details.pop("mrr"), float(np.log(ranks).mean()), details)

    def baselines(self) -> dict[str, float]:
        queries = self._queries("test", min(MOST_SCORED, self.sizes["test"]))
        ranks = popularity_ranks(self.store, self._split.codes, queries)
        return {"popularity": float(np.mean(1 / ranks))}

    def write(self, folder: Path) -> None:
        super().write(folder)
        count, names = self.model.num_relations, self._relation_names
        with torch.no_grad():
            forward, inverse = self.model.relations(torch.arange(2 * count).view(2, count)).cpu()
        table = pa.table({"id": names, **as_they_are(embedding=forward, inverse=inverse)})
        write_tables(folder / run_folder.RELATIONS, iter([table]))

    @staticmethod
    def link_scorer(job: Prediction) -> LinkScorer:
        run, given = job.run, job.run.summary.settings
        ids, names = run.ids(run_folder.EMBEDDINGS), run.ids(run_folder.RELATIONS)
        model = scoring.KnowledgeModel(given["model"], len(ids), len(names), given["dim"], "host")
        load_embeddings(run, ids, model.entities)
        with run.file(run_folder.RELATIONS) as path:
            _load_relations(model, path, names)

        def score(ends: np.ndarray, relations: np.ndarray) -> dict[str, Tensor]:
            head, tail = model.entities(ends)
            # The run ranks tails by the first, and heads by the second.
            forward, inverse = model.relations(np.stack([relations, relations + len(names)]))
            return {
                "score": model.score_each(model.query(head, forward), tail),
                "inverse_score": model.score_each(model.query(tail, inverse), head),
            }

        return LinkScorer(ids, names, score)

    def _steps(self, epoch: int, step: int = 0) -> Iterator[Step]:
        settings, count, entities = self.settings, self.sizes["train"], self.store.num_nodes
        order = key_of(settings.seed, "order", epoch)
        for first in range(0, count, settings.batch_size)[step:]:
            own = own_share(min(settings.batch_size, count - first))
            numbers = np.sort(shuffled(first + own.start, first + own.stop, count, order))
            triples = triples_at(self.store, self._split.edges(0, numbers))
            key = key_of(settings.seed, "negatives", epoch, first)
            negatives = np.sort(shuffled(0, min(settings.negatives, entities), entities, key))
            yield Step(with_inverses(triples, self.model.num_relations), negatives)

    def _losses(self, step: Step, coming: Step | None) -> Tensor:
        model, settings, relations = self.model, self.settings, step.queries[1]
        rows = self.table(step.ids)
        rows_travel = group.num_workers() > 1 or rows.device != self.table._weight.tiers.device
        per_step = 2 * settings.batch_size + settings.negatives
        if coming and rows_travel and self.store.num_nodes > _PREFETCH_FROM * per_step:
            self.table.prefetch(coming.ids)
        penalty, own_column = settings.regularization, step.own_column
        log_weight = math.log(self.store.num_nodes / len(step.negatives))
        if rows.is_cpu and settings.loss == "softmax" and model.score.has_kernel:
            kinds = UniqueKeys(relations)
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
        numbers = shuffled(0, count, self.sizes[split], key_of(self.settings.seed, "scored"))
        triples = triples_at(self.store, self._split.edges(SPLITS.index(split), numbers))
        return Queries(self.store, triples, self.model.num_relations)


def _load_relations(model: scoring.KnowledgeModel, path: Path, names: pa.Array) -> None:
    for half, column in enumerate(("embedding", "inverse")):
        model.relations._read(path, names, column, half * model.num_relations, check=True)
