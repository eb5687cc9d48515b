"""METIS alone, cutting an undirected graph into 128 parts: the least that an import has to do."""

import numpy as np
import pymetis

from benchmarks.contenders.job import Job


class Metis(Job):
    def __init__(self, inputs: dict, device: str) -> None:
        arrays = (np.load(f"{inputs['csr']}/{name}.npy") for name in ("indptr", "indices"))
        self.graph = pymetis.CSRAdjacency(*(a.astype(pymetis.zero_copy_dtype()) for a in arrays))

    def step(self) -> None:
        pymetis.part_graph(128, self.graph)
