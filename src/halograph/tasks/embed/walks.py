"""DeepWalk and node2vec: skip-gram on random walks, which are made a batch at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.embedding.table import ShardedEmbedding
from halograph.embedding.unique import UniqueKeys
from halograph.kernels.cpu.hashing import key_of, shuffled
from halograph.kernels.cpu.walk import pairs_of, walk
from halograph.kernels.csr import Csr
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.dots import dots
from halograph.kernels.ops.product import Terms, product
from halograph.models.scoring import pair_scores
from halograph.optim import RowWiseAdagrad
from halograph.partition.selection import Selection
from halograph.runs import run_folder
from halograph.sampling.prefetch import prefetched
from halograph.sharded.lookup import own_share
from halograph.splits.links import link_codes
from halograph.tasks.embed.task import EmbeddingTask, load_embeddings
from halograph.tasks.jobs import Prediction, Training
from halograph.tasks.task import LinkScorer
from halograph.tasks.trainer import Trainer

_FIRST_RATE = 0.03  # On the gradient of one pair, until a row has met many.


class Pairs:
    """A sparse matrix of distinct centres by distinct other nodes, with an entry for each pair."""

    def __init__(self, centres: np.ndarray, others: np.ndarray, weights: np.ndarray) -> None:
        rows, device = UniqueKeys(centres), group.device()
        columns = UniqueKeys(others[rows.order])
        self.centres, self.others = rows.keys, columns.keys
        self.csr = Csr(rows.bounds, columns.places, len(self.others), device, series="pairs")
        row_of = np.repeat(np.arange(len(self.centres)), np.diff(rows.bounds))[columns.order]
        self.transposed = Csr(columns.bounds, row_of, len(self.centres), device, series="pairs")
        self.by_column = torch.from_numpy(columns.order).to(device)
        self.weights = torch.from_numpy(weights[rows.order]).to(device)


class WalksTask(EmbeddingTask):
    """An epoch starts one walk at every node."""

    metric = None

    def __init__(self, job: Training) -> None:
        super().__init__(job)
        store, settings = self.store, self.settings
        self._indptr, self._source, weight = store.indptr, store.source, store.edges("edge_weight")
        if self.split.edges is not None:
            kept = Selection(store.indptr, np.arange(store.num_nodes), link_codes(store, 0))
            self._indptr, self._source = kept.indptr, kept.entries(store.source)
            weight = None if weight is None else kept.entries(weight)
        self.sizes = {"train": len(self._source), "valid": 0, "test": 0}
        self._weight = (
            np.empty(0, np.float32) if weight is None else weight.astype(np.float32, copy=False)
        )
        if len(self._source) == 0 or self._weight.min(initial=0) < 0:
            raise HalographError(
                "Random walks need edges that are not held out, and no weight may be negative."
            )
        size, storage = (store.num_nodes, settings.dim), settings.storage
        self.table = ShardedEmbedding(*size, storage=storage, std=0.3 / settings.dim)
        self._contexts = ShardedEmbedding(*size, storage=storage, std=0.3 / settings.dim)
        self.model = nn.ModuleList([self.table, self._contexts])

    def describe(self) -> list[str]:
        graph, model = super().describe()
        note = "Note: a walk goes from an edge's target to its source, and not back."
        return [graph, model] if self.store.origin.get("undirected") else [graph, note, model]

    def trainer(self) -> Trainer:
        settings = self.settings
        # From zero, Adagrad's first step on each row is a long one in a direction of noise.
        walks = min(settings.batch_size, self.store.num_nodes)
        reach = min(settings.window + 1, settings.walk_length - 1)
        pairs = walks * settings.walk_length * (reach + max(reach, settings.negatives))
        start = (settings.lr / (_FIRST_RATE * pairs)) ** 2
        tables = [self.table, self._contexts]
        optimizer = RowWiseAdagrad(tables, lr=settings.lr, initial_accumulator_value=start)
        return Trainer([optimizer], self._batches, self._losses)

    @staticmethod
    def link_scorer(job: Prediction) -> LinkScorer:
        table = load_embeddings(job.run, ids := job.run.ids(run_folder.EMBEDDINGS))

        def score(ends: np.ndarray, _: np.ndarray) -> dict[str, Tensor]:
            return {"score": pair_scores(*table(ends), directed=False)}

        return LinkScorer(ids, None, score)

    def _batches(self, epoch: int, step: int) -> Iterator[Pairs]:
        store, settings, count = self.store, self.settings, self.store.num_nodes
        order, steps, noise = (key_of(settings.seed, what, epoch) for what in range(3))

        def make(first: int) -> Pairs:
            own = own_share(min(settings.batch_size, count - first))
            starts = store.position[shuffled(first + own.start, first + own.stop, count, order)]
            bias = (float(settings.p or 1), float(settings.q or 1))
            walks = walk(
                self._indptr, self._source, self._weight, starts, settings.walk_length, *bias, steps
            )
            return Pairs(
                *pairs_of(walks, self._source, count, settings.window, settings.negatives, noise)
            )

        return prefetched(make, range(0, count, settings.batch_size)[step:], 1)

    def _losses(self, pairs: Pairs) -> Tensor:
        n_id = self.store.n_id
        centres, others = self.table(n_id[pairs.centres]), self._contexts(n_id[pairs.others])
        scores = _Scores.apply(centres, others, pairs)
        losses = F.softplus(-pairs.weights.sign() * scores) * pairs.weights.abs()
        return F.pad(losses, (0, int(group.rank() == 0)))  # A batch may have only dead ends.


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, centres: Tensor, others: Tensor, pairs: Pairs) -> Tensor:
        ctx.pairs = pairs
        ctx.save_for_backward(centres, others)
        return dots(pairs.csr, centres, others)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        pairs, (centres, others) = ctx.pairs, ctx.saved_tensors
        by_row, by_column = Terms(grad.contiguous()), Terms(grad[pairs.by_column])
        return (
            product(pairs.csr, others, by_row),
            product(pairs.transposed, centres, by_column),
            None,
        )
