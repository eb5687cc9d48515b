"""A sampler's reply as a PyG `Data` on this worker's device."""

import sys
import traceback
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from halograph.base.errors import HalographError
from halograph.cluster.worker import current_worker
from halograph.runtime import buffers
from halograph.sampling.hop import Hop, Sample
from halograph.sampling.requests import Neighbourhood, Source
from halograph.sampling.sampler import EDGE_ARRAYS, Sampler
from halograph.sharded.edge_index import ShardEdges

_ROWS = ("x", "y", *EDGE_ARRAYS)


class BatchEdges(ShardEdges):
    """[2, edges]: those of all hops, the seeds' first. Each layer runs on one hop's."""

    adjacency: Hop

    def __new__(cls, adjacency: Hop, targets: None = None) -> "BatchEdges":
        edges = super().__new__(cls, adjacency, size=len(adjacency.sample.edges))
        assert isinstance(edges, cls)
        return edges

    def plain(self) -> Tensor:
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
        if layer := next(
            (caller for caller in callers if isinstance(caller, MessagePassing)), None
        ):
            raise HalographError(
                f"{type(layer).__name__} got a batch's edge_index, which holds separate edges for "
                "each layer. Pass the model through hg.parallelize(), on one worker too."
            )
        sample = self.adjacency.sample
        sample.numbers_read += 1
        return torch.from_numpy(np.stack([sample.source, sample.target()])).to(self.device)


def fetch(source: Source, request: Neighbourhood, device: torch.device) -> Callable[[], Data]:
    """For a background thread. The function that it returns is for the one that computes."""

    def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        kind = torch.from_numpy(np.empty(0, dtype)).dtype
        if device.type != "cpu":
            return torch.empty(shape, dtype=kind, device="cpu", pin_memory=True).numpy()
        return buffers.empty(shape, kind, device).numpy()

    reply = source.ask(request, allocate)
    on_host = {name: torch.from_numpy(reply.pop(name)) for name in _ROWS if name in reply}
    rows = {name: current_worker().start_copy(tensor) for name, tensor in on_host.items()}
    if device.type != "cpu":
        current_worker().copy_stream().synchronize()  # The pinned buffers are about to be freed.

    def assemble() -> Data:
        sample = Sample(reply | rows, source.metadata)
        if request.in_place and isinstance(source, Sampler):
            sample.features = source.store.nodes("x")
        if "x" in rows:
            sample.nodes.mark(rows["x"])
        return Data(
            edge_index=BatchEdges(Hop(sample, 0, len(sample.nodes), len(sample.nodes))),
            n_id=sample.nodes.index,
            e_id=sample.edges.index,
            batch_size=sample.num_nodes[0],
            num_nodes=len(sample.nodes),
            num_sampled_nodes=np.diff(sample.num_nodes, prepend=0).tolist(),
            num_sampled_edges=sample.num_edges,
            **rows,
        )

    return assemble
