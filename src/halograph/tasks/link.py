"""Predicting which nodes are joined, from a score of their two embeddings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.kernels.draws.hashing import key_of, shuffled
from halograph.models.forward import on_sample
from halograph.models.scoring import pair_scores
from halograph.runs.summary import Summary
from halograph.sampling import requests
from halograph.sampling.hop import Sample
from halograph.sampling.loaders import LinkNeighborLoader
from halograph.sharded.lookup import own_share
from halograph.splits.negatives import BOTH_ENDS, EITHER_END, TARGET
from halograph.store.format import SPLITS
from halograph.tasks import ranking
from halograph.tasks.batch_steps import on_batches
from halograph.tasks.gnn import GnnTask
from halograph.tasks.inference import Inference
from halograph.tasks.jobs import Prediction, Training
from halograph.tasks.modes import FullGraph, Sampled, Streamed
from halograph.tasks.per_seed import PerSeed
from halograph.tasks.scores import Scores
from halograph.tasks.task import LinkScorer
from halograph.tasks.trainer import Trainer, adam

MOST_SCORED = 100_000  # Edges of a split. A larger one is scored on a seeded sample.
NEGATIVES = 100  # The other targets that an edge is ranked among.
HITS = (1, 10, 50)
_RANKED_AT_ONCE = 2048


class _Scored(NamedTuple):
    """The edges of a split that are scored, with their numbers in it. All workers have all."""

    numbers: np.ndarray
    pairs: np.ndarray  # [2, n]
    key: int


class _DirectedLoader(LinkNeighborLoader):
    _ends = EITHER_END


class LinkTask(GnnTask):
    metric = "roc_auc"
    mode: FullGraph | Streamed | Sampled

    def __init__(self, job: Training) -> None:
        super().__init__(job)
        assert self.split.edges is not None
        self._split, self._ask = self.split.edges, self.source.ask
        sizes = self._ask(requests.Links(0, self._split, np.empty(0, np.int64)))["sizes"]
        self.sizes = dict(zip(SPLITS, sizes.tolist(), strict=True))
        if not self.sizes["train"]:
            raise HalographError(
                "No edge is in the train split. Link prediction needs edges between different "
                "nodes, and not only those that join held-out pairs."
            )
        structure = self._ask(requests.Structure(self._split))
        self._has_direction = bool(structure["directed"])
        self.bipartite = bool(structure["bipartite"])
        self.directed = self._has_direction and not self.split.is_migrated  # Of the score.
        self._scored, self._others = cache(self._choose_scored), cache(self._choose_others)
        # Drawn now, so that no validation waits for a sampler.
        self._others("valid")
        self.is_outdated = self.checkpoints.predates("split_seed")  # It drew other negatives.
        self.make_model(self.settings.hidden)

    def describe_edges(self) -> list[str]:
        score = "that depends on direction" if self.directed else "that is the same both ways"
        sides = "; the graph is bipartite, so negatives join its two sides" * self.bipartite
        return [f"Links: a score {score}{sides}"]

    def trainer(self) -> Trainer:
        mode, model, settings = self.mode, self.model, self.settings
        ends = EITHER_END if self.directed else TARGET

        def graph_losses(epoch: int) -> Tensor:
            key, size = key_of(settings.seed, "links", epoch), self.sizes["train"]
            own = own_share(min(settings.batch_size, size))
            numbers = shuffled(own.start, own.stop, size, key)
            pairs = self._ask(requests.Links(0, self._split, numbers))["pairs"]
            negatives = self._negatives(pairs, numbers, settings.negatives, key, ends=ends)
            rows = mode.rows(mode.outputs(model), np.hstack([pairs, negatives]))
            return _losses(self._score(*rows), len(numbers))

        if isinstance(mode, Sampled):
            return self._sampled_trainer(mode)
        uncaptured = "the host draws its pairs"
        return Trainer(adam(model, settings), lambda epoch, _: [epoch], graph_losses, uncaptured)

    def _sampled_trainer(self, mode: Sampled) -> Trainer:
        model, negatives = self.model, self.settings.negatives
        optimizers = adam(model, self.settings)  # Tables take their room on a card first.
        kind = _DirectedLoader if self.directed else LinkNeighborLoader
        loader = mode.loader(kind, negatives=negatives)

        def losses(sample: Sample, labels: Mapping[str, Tensor]) -> Tensor:
            pairs = labels["edge_label_index"]
            scores = self._score(*on_sample(model, sample)[pairs])
            return _losses(scores, pairs.size(1) // (1 + negatives))

        return on_batches(model, loader, self.settings, optimizers, losses)

    def validate(self) -> Scores:
        return self._against_random_pairs(self.mode.outputs(self.model), "valid")

    def scores(self, out: Tensor, split: str) -> Scores:
        numbers, pairs, key = self._scored(split)
        scores = self._against_random_pairs(out, split)
        own, ranks = own_share(len(numbers)), []
        # Other edges' targets come by degree, so popularity alone scores chance against them.
        popular = self._negatives(
            pairs[:, own], numbers[own], 1, key_of(key, "degree"), scoring=True, candidates=pairs[1]
        )
        by_degree = ranking.roc_auc(*(self._all_scores(out, p) for p in (pairs[:, own], popular)))
        step = _RANKED_AT_ONCE * group.num_workers()
        for part in np.split(np.arange(len(numbers)), range(step, len(numbers), step)):
            part = part[own_share(len(part))]
            draw = (numbers[part], NEGATIVES, key_of(key, "rivals"))
            others = self._negatives(pairs[:, part], *draw, scoring=True)[1].reshape(-1, NEGATIVES)
            rows = self.mode.rows(out, np.hstack([pairs[:, part].T, others]))
            found = self._score(rows[:, :1], rows[:, 1:])
            ranks.append(ranking.ranks(found[:, 0], found[:, 1:]))
        details = ranking.summarize(ranking.from_all_workers(torch.cat(ranks)), HITS)
        details["roc_auc_by_degree"] = by_degree
        return Scores(scores.metric, scores.loss, scores.details | details)

    def baselines(self) -> dict[str, float]:
        """On the model's own test pairs, from the edges that carry messages."""

        def score() -> dict[str, float]:
            pairs = np.hstack([self._scored("test").pairs, self._others("test")])
            found = self._ask(requests.Heuristics(pairs, self._split))
            return {"random": 0.5} | {
                name: ranking.roc_auc(*np.sort(scores.reshape(2, -1)))
                for name, scores in found.items()
            }

        return group.broadcast_json(group.on_first_worker(score))

    def summarize(self, summary: Summary) -> Summary:
        extra: dict[str, object] = {"directed": self.directed, "bipartite": self.bipartite}
        return replace(super().summarize(summary), extra=extra)

    @staticmethod
    def link_scorer(job: Prediction) -> LinkScorer:
        found, directed = Inference(job), bool(job.run.summary.extra.get("directed"))

        def score(ends: np.ndarray, _: np.ndarray) -> dict[str, Tensor]:
            assert not isinstance(found.mode, PerSeed)
            scores = pair_scores(*found.mode.rows(found.out, ends), directed=directed)
            return {"score": scores, "probability": scores.sigmoid()}

        return LinkScorer(found.ids, None, score)

    def _against_random_pairs(self, z: Tensor, split: str) -> Scores:
        kinds = (self._scored(split).pairs, self._others(split))
        edges, others = (self._all_scores(z, p[:, own_share(p.shape[1])]) for p in kinds)
        loss = (np.logaddexp(0, -edges).mean() + np.logaddexp(0, others).mean()) / 2
        details = {"average_precision": ranking.average_precision(edges, others)}
        return Scores(ranking.roc_auc(edges, others), float(loss), details)

    def _choose_scored(self, split: str) -> _Scored:
        key, size = key_of(self._split.seed, "scored", split), self.sizes[split]
        numbers = shuffled(0, min(size, MOST_SCORED), size, key)
        from_left = self.bipartite and not self._has_direction
        request = requests.Links(SPLITS.index(split), self._split, numbers, from_left)
        return _Scored(numbers, self._ask(request)["pairs"], key)

    def _choose_others(self, split: str) -> np.ndarray:
        """[2, n]: a pair that no edge joins for each scored edge.

        In a bipartite graph it keeps the source: the task there is to choose among items, and
        knowing which users are busy is no help with that.
        """
        numbers, pairs, key = self._scored(split)
        ends = TARGET if self.bipartite else BOTH_ENDS
        return self._negatives(pairs, numbers, 1, key, ends=ends, scoring=True)

    def _negatives(
        self, pairs: np.ndarray, numbers: np.ndarray, count: int, key: int, **options: Any
    ) -> np.ndarray:
        """[2, pairs x count]"""
        draw = (numbers, count, key_of(key, "negatives"), self._split)
        negatives = self._ask(requests.Negatives(pairs, *draw, **options))["negatives"]
        return negatives.reshape(2, len(numbers) * count)

    def _all_scores(self, z: Tensor, pairs: np.ndarray) -> np.ndarray:
        """Of every worker's `pairs` [2, n], sorted."""
        return ranking.from_all_workers(self._score(*self.mode.rows(z, pairs)))

    def _score(self, source: Tensor, target: Tensor) -> Tensor:
        return pair_scores(source, target, directed=self.directed)


def _losses(scores: Tensor, edges: int) -> Tensor:
    """For the scores of so many edges, and then of their negatives."""
    is_edge = torch.arange(len(scores), device=scores.device) < edges
    return F.binary_cross_entropy_with_logits(scores, is_edge.to(scores.dtype), reduction="none")
