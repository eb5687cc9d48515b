"""The pairs of nodes in a batch of walks, and skip-gram's loss on them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.cluster import group
from halograph.embedding.unique import PaddedKeys, UniqueKeys
from halograph.kernels.csr import Csr
from halograph.kernels.device_csr import DeviceCsr
from halograph.kernels.first_order import first_order
from halograph.kernels.ops.dots import dots
from halograph.kernels.ops.product import Terms, product


@dataclass(frozen=True)
class Pairs:
    """A sparse matrix of centres by distinct other nodes, with an entry for each pair."""

    centres: Tensor  # [rows] ids
    others: Tensor  # [columns] ids
    csr: Csr
    transposed: Csr
    by_column: Tensor  # [pairs]: where each entry of `transposed` stands in `csr`.
    weights: Tensor  # [pairs]: below zero for a negative, and zero for padding.

    @classmethod
    def of_host(
        cls, n_id: np.ndarray, centres: np.ndarray, others: np.ndarray, weights: np.ndarray
    ) -> "Pairs":
        """From the positions and weights [pairs] of `draws.walk.pairs_of`."""
        rows, device = UniqueKeys(centres), group.device()
        columns = UniqueKeys(others[rows.order])
        row_of = np.repeat(np.arange(len(rows.keys)), np.diff(rows.bounds))[columns.order]
        return cls(
            torch.from_numpy(n_id[rows.keys]),
            torch.from_numpy(n_id[columns.keys]),
            Csr(rows.bounds, columns.places, len(columns.keys), device, series="pairs"),
            Csr(columns.bounds, row_of, len(rows.keys), device, series="pairs"),
            torch.from_numpy(columns.order).to(device),
            torch.from_numpy(weights[rows.order]).to(device),
        )

    @classmethod
    def of_card(cls, n_id: Tensor, centres: Tensor, others: Tensor, weights: Tensor) -> "Pairs":
        """From `centres` [n], and the positions and weights [n, places] of `walk_pairs`.

        `n_id` ends with one more item, NO_ID, which the padding's -1 picks.
        """
        count, places = others.shape
        columns = PaddedKeys(others.flatten(), len(n_id) - 1)
        indptr = torch.arange(0, count * places + 1, places, device=others.device)
        column_of = columns.places.clamp(min=0)
        return cls(
            n_id[centres],
            n_id[columns.keys],
            DeviceCsr(indptr, column_of, len(columns.keys), "pairs", longest_row=places),
            DeviceCsr(columns.bounds, columns.order // places, count, "pairs"),
            columns.order,
            weights.flatten(),
        )

    def losses(self, centres: Tensor, others: Tensor) -> Tensor:
        """[pairs], from the vectors of `self.centres` and `self.others`."""
        scores = _Scores.apply(centres, others, self)
        return F.softplus(-self.weights.sign() * scores) * self.weights.abs()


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
