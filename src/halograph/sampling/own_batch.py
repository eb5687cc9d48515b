"""A batch from a `Graph` as the loader issues it, with one worker's shapes and no communication."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import Data

from halograph.cluster import group
from halograph.sampling import batch_places as batch_places  # Importing rules registers them.
from halograph.sampling import batch_rules as batch_rules
from halograph.sampling.batch import arrays_of
from halograph.sampling.hop import Sample
from halograph.sampling.sampler import EDGE_ARRAYS
from halograph.sampling.spread_batch import BatchEdges, SpreadBatch, numbers_of, refuse_all_hops
from halograph.spread.layout import Layout
from halograph.spread.own_numbers import NumSeeds
from halograph.spread.own_rows import Later, OwnEdges, note_own, own_rows
from halograph.spread.tensor import Spread


class _EndsOfAllHops(Later):
    """The nodes, as a batch's `edge_index` points to them."""

    @property
    def layout(self) -> Layout:  # type: ignore[override]
        refuse_all_hops("A model")  # It was given numbers that were computed from those edges.

    def check_scatter(self, operation: str) -> None:
        refuse_all_hops(f"`{operation}`")


class OwnBatchEdges(OwnEdges):
    """[2, edges]: this worker's, hop after hop."""

    sample: Sample
    _whole_batch: Callable[[], SpreadBatch]

    def whole_face(self, rows: Layout | None = None) -> Spread:
        nodes = self._whole_batch().nodes
        if self.whole is None:
            self.whole = BatchEdges(self._whole_batch())
        elif not nodes.gathers.count and group.all_reduce_any(nodes.was_read):
            nodes.gathers.count += 1  # An earlier model's rows may be back, without their depth.
        note_own(nodes)
        return self.whole

    def split(self, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Into hops, which any layer may run on."""
        return self.local.split(*args, **kwargs)


def own_batch(sample: Sample, labels: dict[str, Tensor], *, features: bool) -> Data:
    """`labels` are any `edge_label_index` and `edge_label`."""
    whole = cache(partial(SpreadBatch, sample, of_links=bool(labels)))
    nodes = Later(len(sample.nodes), lambda: whole().nodes.at_depth(0), ordered=True)
    edges = Later(len(sample.edges), lambda: whole().edges, ordered=True)
    arrays = {"n_id": sample.nodes.index, "e_id": sample.edges.index}
    tensors = {
        name: own_rows(array, edges if name in ("e_id", *EDGE_ARRAYS) else nodes)
        for name, array in (arrays | arrays_of(sample, features=features)).items()
    }
    if labels:
        pairs = Later(len(labels["edge_label"]))
        tensors["edge_label_index"] = own_rows(labels["edge_label_index"], pairs, 1, nodes)
        tensors["edge_label"] = own_rows(labels["edge_label"], pairs)

    shape = (2, edges.count)
    edge_index = OwnBatchEdges._wrapping(partial(numbers_of, sample), shape, group.device())
    assert isinstance(edge_index, OwnBatchEdges)
    edge_index.sample, edge_index._whole_batch = sample, whole
    edge_index.rows, edge_index.axis = edges, 1
    edge_index.points_to = _EndsOfAllHops(nodes.count, ordered=True)
    return Data(
        edge_index=edge_index,
        batch_size=NumSeeds(sample.num_nodes[0]),
        num_nodes=nodes.count,
        num_sampled_nodes=np.diff(sample.num_nodes, prepend=0).tolist(),
        num_sampled_edges=sample.num_edges,
        **tensors,
    )
