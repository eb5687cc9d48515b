"""A sample, or a sampler's reply, as a PyG `Data` on this worker's device."""

import sys
import traceback
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.nn import MessagePassing

from halograph.base.errors import HalographError
from halograph.base.indices import INT32_LIMIT
from halograph.cluster.worker import current_worker
from halograph.runtime import buffers
from halograph.sampling.hop import Drawn, Hop, Sample
from halograph.sampling.requests import GraphMetadata, Neighbourhood, Reply, Source
from halograph.sampling.sampler import EDGE_ARRAYS, Sampler
from halograph.sharded.edge_index import ShardEdges

_SIZES = ("num_nodes", "num_edges")


class BatchEdges(ShardEdges):
    """[2, edges]: those of all hops, the seeds' first. Each layer runs on one hop's."""

    adjacency: Hop

    def __new__(cls, adjacency: Hop, targets: None = None) -> "BatchEdges":
        edges = super().__new__(cls, adjacency, size=sum(adjacency.sample.num_edges))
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
        targets = [
            torch.repeat_interleave(hop.indptr.diff(), output_size=len(hop.source))
            for hop in sample.hops
        ]
        return torch.stack([torch.cat([hop.source for hop in sample.hops]), torch.cat(targets)])


def edge_index_of(sample: Sample) -> BatchEdges:
    return BatchEdges(Hop(sample, 0, len(sample.nodes), len(sample.nodes)))


def as_data(sample: Sample, *, features: bool = True) -> Data:
    """Without `features` it has neither x nor y. Nor has it an x that is read in place."""
    names = [*EDGE_ARRAYS]
    if features:
        names = ["x", "y", *names] if sample.features is None else ["y", *names]
    rows = {name: array for name in names if (array := sample.array(name)) is not None}
    if "x" in rows:
        sample.nodes.mark(rows["x"])
    return Data(
        edge_index=edge_index_of(sample),
        n_id=sample.nodes.index,
        e_id=sample.edges.index,
        batch_size=sample.num_nodes[0],
        num_nodes=len(sample.nodes),
        num_sampled_nodes=np.diff(sample.num_nodes, prepend=0).tolist(),
        num_sampled_edges=sample.num_edges,
        **rows,
    )


def of_reply(
    reply: Reply, metadata: GraphMetadata, fanouts: Sequence[int] = (), x: Tensor | None = None
) -> Data:
    """From a reply with each hop's `num_edges`, whose other arrays but `num_nodes` are tensors on
    the device. `x` are the store's features, for a reply that has positions in place of its own."""
    arrays = dict(reply)
    num_nodes, num_edges = ([*map(int, arrays.pop(name))] for name in _SIZES)
    counts = arrays.pop("counts").split(num_nodes[:-1])
    sources, fanouts = arrays.pop("source").split(num_edges), fanouts or [-1] * len(num_edges)
    hops = [
        Drawn(F.pad(own.cumsum(0), (1, 0)), source, None if fanout < 0 else fanout)
        for own, source, fanout in zip(counts, sources, fanouts, strict=True)
    ]
    if x is not None:
        position = arrays["position"].int() if len(x) <= INT32_LIMIT else arrays["position"]
        hops[-1] = hops[-1]._replace(source=position.index_select(0, hops[-1].source))
    sample = Sample(num_nodes, hops, arrays, metadata)
    sample.features = x
    return as_data(sample)


def fetch(source: Source, request: Neighbourhood, device: torch.device) -> Callable[[], Data]:
    """For a background thread. The function that it returns is for the one that computes."""

    def allocate(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        kind = torch.from_numpy(np.empty(0, dtype)).dtype
        if device.type != "cpu":
            return torch.empty(shape, dtype=kind, device="cpu", pin_memory=True).numpy()
        return buffers.empty(shape, kind, device).numpy()

    reply = source.ask(request, allocate)
    counts = np.split(reply["counts"], np.cumsum(reply["num_nodes"][:-2]))
    _keep_loops(reply, counts)
    sizes = {"num_nodes": reply.pop("num_nodes"), "num_edges": [own.sum() for own in counts]}
    arrays = uploaded(reply)

    def assemble() -> Data:
        x = None
        if request.in_place and isinstance(source, Sampler):
            with warnings.catch_warnings(action="ignore"):  # It is read-only, and never written to.
                x = torch.from_numpy(source.store.nodes("x"))
        return of_reply(sizes | arrays, source.metadata, request.num_neighbors, x)

    return assemble


def uploaded(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    """For a background thread, which waits once for all the copies."""
    worker = current_worker()
    on_host = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if worker.device.type == "cpu":
        return on_host
    pinned = {name: tensor.pin_memory() for name, tensor in on_host.items()}
    copies = {name: worker.start_copy(tensor) for name, tensor in pinned.items()}
    worker.copy_stream().synchronize()  # The pinned buffers are about to be freed.
    return copies


def _keep_loops(reply: Reply, counts: list[np.ndarray]) -> None:
    """Each copy of a repeated seed is the source of its own loops, and not the first copy."""
    n_id, source = reply["n_id"], reply["source"]
    seeds = n_id[: reply["num_nodes"][0]]
    if len(np.unique(seeds)) < len(seeds):
        target = np.concatenate([np.repeat(np.arange(len(own)), own) for own in counts])
        is_loop = n_id[source] == n_id[target]
        source[is_loop] = target[is_loop]
