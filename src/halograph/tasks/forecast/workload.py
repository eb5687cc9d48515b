"""What a built-in model does in an epoch, and each worker's share of it."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from halograph.partition.traffic import Traffic
from halograph.store.graph import Graph
from halograph.tasks.settings import EMBED_DIM, Settings


class Shares(NamedTuple):
    nodes: np.ndarray  # [workers]
    whole: Traffic  # Over all edges.
    train: Traffic  # Over the edges into training nodes.


@dataclass(frozen=True)
class Workload:
    settings: Settings
    features: int
    outputs: int
    dtype: torch.dtype  # Of features and weights.
    weighted: bool  # Whether its products read a value per edge.
    learns_inputs: bool  # Whether `features` are learnt vectors, for want of any others.
    pairs: int  # The edges and negatives that an epoch scores.

    @classmethod
    def of(cls, graph: Graph, settings: Settings, weighted: bool) -> "Workload":
        x = graph._store.nodes("x")
        dtype = torch.float64 if x is not None and x.dtype == np.float64 else torch.float32
        outputs, pairs = graph.num_classes, 0
        if settings.task == "link":
            outputs = settings.hidden
            pairs = min(settings.batch_size, graph.num_edges) * (1 + settings.negatives)
        features = graph.num_features or EMBED_DIM
        return cls(settings, features, outputs, dtype, weighted, not graph.num_features, pairs)

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.settings.precision == "bf16" else self.dtype

    @property
    def widths(self) -> list[int]:
        return [self.features, *[self.settings.hidden] * (self.settings.layers - 1), self.outputs]

    @property
    def weight_bytes(self) -> int:
        matrices = 2 if self.settings.model == "sage" else 1
        return sum((matrices * a + 1) * b for a, b in pairwise(self.widths)) * self.dtype.itemsize

    @property
    def summed_widths(self) -> list[int]:
        """A layer sums at the narrower of its widths. A sum of features is kept, and not here."""
        return [min(pair) for pair in pairwise(self.widths[0 if self.learns_inputs else 1 :])]

    def looked_up_bytes(self, nodes: np.ndarray) -> np.ndarray:
        """[workers]: the learnt vectors of each one's `nodes`, and the ends of its pairs."""
        numbers = nodes * self.features * self.learns_inputs
        return (numbers + 2 * self.pairs * self.outputs / len(nodes)) * self.dtype.itemsize

    def products(self, shares: Shares) -> list[tuple[int, Traffic]]:
        """The width and the traffic of each product in a steady epoch. Each runs in both passes."""
        widths = self.summed_widths
        return [(w, shares.whole) for w in widths[:-1]] + [(w, shares.train) for w in widths[-1:]]

    def bytes_sent(self, shares: Shares) -> np.ndarray:
        """[workers]: the rows of a steady epoch. What arrives forward goes back as a gradient."""
        numbers = np.zeros_like(shares.nodes)
        for width, traffic in self.products(shares):
            numbers += width * (traffic.rows_sent + traffic.rows_received)
        return numbers * self.activation_dtype.itemsize
