"""The cost model: how long each worker's share of a step takes.

time of a worker = sum over its nodes of (node + edges into it x the block's edge) / its speed
                   + message x the rows that it sends and receives
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Before anything is measured: a node's dense arithmetic takes about as long as this many edges.
NODE_COST = 80
_LEAST_SPEED = 0.05


class Measured(NamedTuple):
    """Each worker's seconds in one step, without waiting for slower workers. All are [workers]."""

    dense: np.ndarray  # All that is done once per node.
    sparse: np.ndarray  # All that is done once per edge.
    traffic: np.ndarray  # Making messages, and the part of their journey that nothing hides.


@dataclass(frozen=True)
class Costs:
    node: float
    edge: np.ndarray  # [blocks]: edges are cheaper where their sources stay in cache.
    message: float
    speed: np.ndarray  # [workers]
    block_ptr: np.ndarray  # [blocks + 1]

    @classmethod
    def guess(cls, block_ptr: np.ndarray, num_workers: int) -> "Costs":
        return cls(NODE_COST, np.ones(len(block_ptr) - 1), 0.0, np.ones(num_workers), block_ptr)

    def of_nodes(self, degree: np.ndarray) -> np.ndarray:
        """[nodes]"""
        return self.node + degree * np.repeat(self.edge, np.diff(self.block_ptr))

    def times(self, degree: np.ndarray, owner: np.ndarray, messages: np.ndarray) -> np.ndarray:
        """[workers]"""
        work = np.bincount(owner, self.of_nodes(degree), len(self.speed))
        return work / self.speed + self.message * messages

    def fitted(
        self, measured: Measured, degree: np.ndarray, owner: np.ndarray, messages: np.ndarray
    ) -> "Costs":
        """The model, in seconds, that explains what was measured under this placement.

        Dense work is alike for all nodes, so it tells the workers' speeds apart. Each block's edge
        cost is then corrected by its owner's sparse time. Corrections add up from one placement to
        the next, so blocks that have had different owners come to have costs of their own.
        """
        workers = len(self.speed)
        nodes = np.bincount(owner, minlength=workers)
        known = (nodes > 0) & (measured.dense > 0)
        if not known.any():
            return self
        speed = self.speed.copy()
        rates = nodes[known] / measured.dense[known]
        node = speed[known].mean() / rates.mean()
        speed[known] = rates * node
        # A step's fixed costs make a worker with few nodes look slow. It keeps enough to measure.
        speed = np.maximum(speed, _LEAST_SPEED * speed.mean())

        block = np.repeat(np.arange(len(self.edge)), np.diff(self.block_ptr))
        expected = np.bincount(owner, degree * self.edge[block], workers)
        correction = _ratio(measured.sparse * speed, expected)
        edges = np.bincount(block, degree, len(self.edge))
        edge = self.edge * _ratio(np.bincount(block, degree * correction[owner], len(edges)), edges)
        message = float(measured.traffic.sum() / max(messages.sum(), 1))
        return Costs(node, edge, message, speed, self.block_ptr)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Positive everywhere: where either is missing, the overall ratio stands in."""
    known = (above > 0) & (below > 0)
    overall = above[known].sum() / below[known].sum() if known.any() else 1e-12
    return np.where(known, above / np.where(known, below, 1), overall)
