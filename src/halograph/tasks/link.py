"""Predicting which nodes are joined: a pair's score is the dot product of their embeddings."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.kernels.hashing import key_of, shuffled
from halograph.sampling.loaders import LinkNeighborLoader
from halograph.sampling.requests import Links, Strangers
from halograph.sharded.lookup import own_share
from halograph.sharded.parquet import write_rows
from halograph.store.format import SPLITS
from halograph.tasks import ranking, run_folder
from halograph.tasks.descent import Descent, adam
from halograph.tasks.loop import Scores
from halograph.tasks.models import NodeModel, on_batch
from halograph.tasks.modes import Mode, Sampled, ids_of
from halograph.tasks.settings import Settings

MOST_SCORED = 100_000  # Edges of a split. A larger one is scored on a seeded sample.
RIVALS = 100  # The other targets that an edge is ranked among.
HITS = (1, 10, 50)
_RANKED_AT_ONCE = 2048


class LinkTask:
    """Collective, as are its methods."""

    unit, metric = "edges", "roc_auc"
    labels: dict[str, Any] | None = None
    output_scale = None

    def __init__(self, mode: Mode, settings: Settings) -> None:
        self._mode, self._settings, self.outputs = mode, settings, settings.hidden
        sizes = mode.source.ask(Links(0, settings.seed, np.empty(0, np.int64)))["sizes"]
        self.sizes: dict[str, int] = dict(zip(SPLITS, sizes.tolist(), strict=True))
        if not self.sizes["train"]:
            raise HalographError(
                "No edge is in the train split. Link prediction needs edges between different "
                "nodes, and not only those that join held-out pairs."
            )
        self._scored = cache(self._choose_scored)

    def training_epoch(self, model: NodeModel) -> Descent:
        mode, settings = self._mode, self._settings

        def batch_losses(batch: Any) -> Tensor:
            ends = on_batch(model, batch)[batch.edge_label_index]
            return _losses(_dots(ends), len(batch.edge_label) // (1 + settings.negatives))

        def graph_losses(epoch: int) -> Tensor:
            key = key_of(settings.seed, "links", epoch)
            numbers, pairs = self._draw("train", settings.batch_size, key)
            targets = self._strangers(pairs[0], numbers, settings.negatives, key)
            negatives = np.stack([pairs[0].repeat(settings.negatives), targets.ravel()])
            ends = mode.rows(mode.outputs(model), np.hstack([pairs, negatives]))
            return _losses(_dots(ends), len(numbers))

        if isinstance(mode, Sampled):
            loader = LinkNeighborLoader(negatives=settings.negatives, **mode.loading)
            return Descent(adam(model, settings), loader._batches, batch_losses)
        return Descent(adam(model, settings), lambda epoch, _: [epoch], graph_losses)

    def validate(self, model: NodeModel) -> Scores:
        return self._against_random_pairs(self._mode.outputs(model), "valid")

    def scores(self, out: Tensor, split: str) -> Scores:
        scores, (numbers, pairs, _) = self._against_random_pairs(out, split), self._scored(split)
        count = int(group.table([len(numbers)]).max())
        ranks = []
        for first in range(0, count, _RANKED_AT_ONCE):
            part = slice(first, first + _RANKED_AT_ONCE)
            key = key_of(self._settings.seed, "rivals", split)
            rivals = self._strangers(pairs[0, part], numbers[part], RIVALS, key)
            rows = self._mode.rows(out, np.hstack([pairs[:, part].T, rivals]))
            dots = (rows[:, :1] * rows[:, 1:]).sum(2)
            ranks.append(ranking.ranks(dots[:, 0], dots[:, 1:]))
        details = ranking.summarize(ranking.from_all_workers(torch.cat(ranks)), HITS)
        return Scores(scores.metric, scores.loss, scores.details | details)

    def baselines(self) -> dict[str, float]:
        return {}

    def write(self, folder: Path, out: Tensor) -> None:
        mode = self._mode
        write_rows(
            folder / run_folder.EMBEDDINGS, mode.nodes, ids_of(mode.source), {"embedding": out}
        )

    def _against_random_pairs(self, z: Tensor, split: str) -> Scores:
        _, *kinds = self._scored(split)
        edges, others = (ranking.from_all_workers(_dots(self._mode.rows(z, p))) for p in kinds)
        loss = (np.logaddexp(0, -edges).mean() + np.logaddexp(0, others).mean()) / 2
        details = {"average_precision": ranking.average_precision(edges, others)}
        return Scores(ranking.roc_auc(edges, others), float(loss), details)

    def _choose_scored(self, split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """This worker's share of the edges to score, and as many pairs that no edge joins."""
        key, count = (
            key_of(self._settings.seed, "scored", split),
            min(self.sizes[split], MOST_SCORED),
        )
        numbers, pairs = self._draw(split, count, key)
        nodes = np.random.default_rng(key).integers(self._mode.nodes.total, size=count)
        nodes = nodes[own_share(count)]
        return numbers, pairs, np.stack([nodes, self._strangers(nodes, numbers, 1, key)[:, 0]])

    def _draw(self, split: str, most: int, key: int) -> tuple[np.ndarray, np.ndarray]:
        """This worker's share of some edges of a split: their numbers [n] and ends [2, n]."""
        own = own_share(min(most, self.sizes[split]))
        numbers = shuffled(own.start, own.stop, self.sizes[split], key)
        request = Links(SPLITS.index(split), self._settings.seed, numbers)
        return numbers, self._mode.source.ask(request)["pairs"]

    def _strangers(
        self, nodes: np.ndarray, numbers: np.ndarray, count: int, key: int
    ) -> np.ndarray:
        request = Strangers(nodes, numbers, count, key_of(key, "strangers"))
        return self._mode.source.ask(request)["strangers"]


def _dots(ends: Tensor) -> Tensor:
    """[2, pairs, width] to [pairs]."""
    source, target = ends.unbind()
    return (source * target).sum(1)


def _losses(scores: Tensor, edges: int) -> Tensor:
    """For the scores of so many edges, and then of their negatives."""
    is_edge = torch.arange(len(scores), device=scores.device) < edges
    return F.binary_cross_entropy_with_logits(scores, is_edge.to(scores.dtype), reduction="none")
