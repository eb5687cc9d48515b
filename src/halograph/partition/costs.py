"""The cost model: how long each worker's share of a step takes.

time of a worker = its slowness x (a step's fixed cost
                                   + sum over its nodes of their work x their block's factor)
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse

from halograph.partition.plan import Pattern
from halograph.partition.work import STEP, count_work

# Before anything is measured: a node's dense arithmetic takes about as long as this many edges.
NODE_COST = 80
GUESS = np.array([1000, NODE_COST, 1, 0.3, 2, 2, 1, 10])  # For each of `KINDS`, in edges.


class Load(NamedTuple):
    """A placement, and what it is predicted to cost."""

    owner: np.ndarray  # [nodes]
    counts: np.ndarray  # [workers, KINDS]
    of_nodes: np.ndarray  # [nodes]: on a worker of slowness 1
    times: np.ndarray  # [workers]


@dataclass(frozen=True)
class Costs:
    unit: np.ndarray  # [KINDS]
    slowness: np.ndarray  # [workers]
    block: np.ndarray  # [blocks]: work is cheaper where the rows that it reads stay in cache.
    block_ptr: np.ndarray  # [blocks + 1]
    doubt: float  # How far each `unit` may be off: the standard deviation of its logarithm.

    @classmethod
    def guess(cls, block_ptr: np.ndarray, num_workers: int) -> "Costs":
        return cls(GUESS, np.ones(num_workers), np.ones(len(block_ptr) - 1), block_ptr, 1.2)

    def load(self, graph: Pattern, owner: np.ndarray) -> Load:
        workers = len(self.slowness)
        counts, of_nodes = count_work(graph, owner, workers, self.unit)
        of_nodes *= np.repeat(self.block, np.diff(self.block_ptr))
        times = self.slowness * (self.unit[STEP] + np.bincount(owner, of_nodes, workers))
        return Load(owner, counts, of_nodes, times)

    def shares(self, load: Load) -> scipy.sparse.csr_array:
        """[workers, blocks]: the part of each worker's time that goes to each block."""
        block = np.repeat(np.arange(len(self.block), dtype=np.int32), np.diff(self.block_ptr))
        parts = load.of_nodes * (self.slowness / load.times)[load.owner]
        return scipy.sparse.csr_array(
            (parts, (load.owner, block)), (len(load.times), len(self.block))
        )
