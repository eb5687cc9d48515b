"""`hg.Shard`: one worker's part of a graph, in tensors that know their rows."""

import os
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.sharded.model_call import current_call
from halograph.sharded.rows import Indices
from halograph.sharded.shard import LocalShard
from halograph.sharded.tensor_cache import note_shared
from halograph.spread.edges import edges_of
from halograph.spread.gathers import Gathers
from halograph.spread.own_face import OwnFace, beside_ids, own_ids, shown
from halograph.spread.own_rows import Later, OwnEdges, OwnRows, tag
from halograph.spread.tensor import Spread
from halograph.store.graph import Graph


def _node_rows(name: str, doc: str) -> Any:
    def write(shard: "Shard", rows: Tensor) -> None:
        shard[name] = rows

    def read(shard: "Shard") -> Tensor | None:
        return shard[name] if name in shard else None  # noqa: SIM401

    return property(read, write, doc=doc)


def _edge_rows(name: str, doc: str) -> Any:
    def read(shard: "Shard") -> Tensor | None:
        kept = shard._local.edge_rows
        if name not in kept and (rows := getattr(shard._local, name)) is not None:
            kept[name] = _as_kept(rows, shard._edges)
        return None if (rows := kept[name]) is None else shown(rows)

    def write(shard: "Shard", rows: Tensor) -> None:
        shard._local.edge_rows[name] = shard._edges.keep(rows, f"shard.{name}")

    return property(read, write, doc=doc)


def _as_kept(rows: Tensor, face: OwnFace) -> Tensor:
    """Rows in store order, which a move leaves the same object if they are trainable."""
    with torch.inference_mode(False):
        return face.issue(rows.detach()) if group.num_workers() == 1 else tag(rows, face.layout)


def _axis_of_own(ids: Tensor) -> int | None:
    """Collective: the axis along which the workers' ids are parts of one list, [ids] or pairs
    [2, ids]. None if all ask for the same, or in another shape."""
    is_pairs = ids.dim() == 2 and len(ids) == 2
    digest = zlib.crc32(ids.cpu().numpy().tobytes())
    digests, lists, pairs = group.all_gather([digest, ids.dim() == 1, is_pairs])
    if len(set(digests)) == 1:
        return None
    return 0 if lists.all() else 1 if pairs.all() else None


class Shard:
    """This worker's part of a graph, on its device. Collective to make.

    Its tensors have a row per owned node or per edge into one, in no promised order: `n_id` and
    `e_id` give the user's index of each. It lacks the edges that the store's `edge_split` holds
    out, and all others between their ends.

    Within a parallelized model they stand for the whole graph's tensors. Outside one, what would
    take one worker's rows for all is refused. `hg.distribute` has no such limit.

    `placement` [all nodes] gives each node's worker, as `shard.placement` does. By default the
    workers get parts of equal estimated cost, with few edges between them.

    >>> shard = hg.Shard(hg.build("store", [[0, 1], [1, 2]], x=torch.eye(3)))
    >>> shard.x.shape, shard.edge_index.shape
    (torch.Size([3, 3]), torch.Size([2, 2]))
    >>> shard.gather(shard.n_id)
    tensor([0, 1, 2])
    """

    x = _node_rows("x", "[nodes, features], or None.")
    y = _node_rows("y", "[nodes] or [nodes, labels], or None.")
    split = _node_rows("split", "[nodes]: 0 train, 1 validation, 2 test, -1 none.")
    train_mask = _node_rows("train_mask", "[nodes]: the labelled training nodes.")
    val_mask = _node_rows("val_mask", "[nodes]: the labelled validation nodes.")
    test_mask = _node_rows("test_mask", "[nodes]: the labelled test nodes.")
    edge_weight = _edge_rows("edge_weight", "[edges], or None.")
    edge_attr = _edge_rows("edge_attr", "[edges, features], or None.")
    edge_type = _edge_rows("edge_type", "[edges], or None.")

    def __init__(self, graph: Graph, *, placement: Indices | None = None) -> None:
        if not isinstance(graph, Graph):
            raise HalographError(
                f"Shard takes a Graph, not {type(graph).__name__}. Get one from hg.open(path) or "
                "hg.build(path, data)."
            )
        if not graph._store.sets.is_plain:
            raise HalographError(
                f"hg.Shard takes a graph with one kind of node, one kind of edge and no times, but "
                f"{graph.path} is a typed graph. Use hg.distribute, which gives a HeteroData."
            )
        self._show(LocalShard(graph._store, placement))
        current_worker().gradients.note_local_rows()
        current_worker().latest_shard = weakref.ref(self)

    @property
    def num_nodes(self) -> int:
        """The nodes that this worker owns."""
        return self._nodes.length()

    @property
    def num_edges(self) -> int:
        """The edges into them."""
        return self._edges.length()

    @property
    def n_id(self) -> Tensor:
        """[nodes]: each row's index in the user's node order."""
        return self._nodes.issue(self._local.n_id)

    @property
    def e_id(self) -> Tensor:
        """[edges]: each edge's index in the user's edge order."""
        return self._edges.issue(self._local.e_id)

    @property
    def edge_index(self) -> Tensor:
        """[2, edges]: pass it, as it is, to a parallelized model."""
        return shown(self._edge_index)

    @property
    def version(self) -> int:
        """How often the nodes have moved."""
        return self._local.version

    @property
    def placement(self) -> np.ndarray:
        """[all nodes], in the user's order: the worker that owns each."""
        return self._local.placement

    def rebalance(self, *, placement: Indices | None = None, steps_left: int | None = None) -> bool:
        """Collective: end a step, move nodes if that pays, and say whether any moved.

        The model's passes between calls are timed. Nodes move once a worker has been the slowest
        long and far enough for the gain to repay the move, within `steps_left` if that is given.
        With a `placement`, they move there instead. Only worker 0's arguments count.

        The shard's tensors move with their nodes and are new ones afterwards, except that a
        trainable one stays the same object, and takes its gradient and optimizer state along.
        """
        return self._follow(self._local.rebalance(placement=placement, steps_left=steps_left))

    def calibrate(
        self, model: Module, forward: "Callable[[Any, Shard], Tensor] | None" = None
    ) -> bool:
        """Collective: time a parallelized model on a few blocks, and place the nodes for it.

        `forward(model, shard)` gives its output or its loss, and is by default
        `model(shard.x, shard.edge_index)`. It is run, with a backward pass, on a copy of the model
        and on small shards, and must use no other modules or rows. Those shards are of other
        graphs, some without edges. It says whether any nodes moved, which is as in `rebalance`.
        """
        probe = Shard.__new__(Shard)

        def on_probe(model: Module, local: LocalShard) -> Tensor:
            if getattr(probe, "_local", None) is not local:
                probe._show(local)
            return forward(model, probe) if forward else model(probe.x, probe.edge_index)

        return self._follow(self._local.calibrate(model, on_probe))

    def __getitem__(self, name: str) -> Tensor:
        rows = self._local.node_rows[name]
        if name == "x":  # The user may have changed it, as by `.data`.
            self._local.adjacency.features = (
                rows.local if isinstance(rows, OwnRows | Spread) else None
            )
        return shown(rows)

    def __setitem__(self, name: str, rows: Tensor) -> None:
        """Keep rows [nodes, ...] with their nodes."""
        is_foreign = type(rows) is Tensor and rows.layout == torch.strided
        if is_foreign and not rows.untyped_storage().resizable():  # As NumPy's memory is not.
            note_shared(rows, rows)
        self._local.node_rows[name] = self._nodes.keep(rows, f"shard[{name!r}]")

    def __contains__(self, name: str) -> bool:
        return name in self._local.node_rows

    def scatter(self, whole: Tensor | np.ndarray) -> Tensor:
        """This worker's rows of `whole` [all nodes, ...], which is the same on every worker."""
        return self._nodes.scatter(whole)

    def gather(self, rows: Tensor) -> Tensor:
        """Collective and differentiable: [nodes, ...] to [all nodes, ...] in the user's order."""
        return self._nodes.gather(rows)

    def rows(self, z: Tensor, n_id: Indices) -> Tensor:
        """Collective and differentiable: any nodes' rows of z [nodes, ...], whoever owns them.

        Each worker passes its own `n_id`, of any shape, possibly empty or with repeats.
        """
        ids = own_ids(n_id)
        rows = self._local.rows(self._nodes.take(z, "shard.rows"), ids)
        if isinstance(n_id, Spread | OwnRows) or current_call() or group.num_workers() == 1:
            return beside_ids(rows, n_id)
        axis = _axis_of_own(ids)
        if axis is None:
            return rows
        return tag(rows, Later(ids.size(axis), nodes=self._nodes.layout), axis)

    def write(self, path: str | os.PathLike[str], **columns: Tensor) -> None:
        """Collective: write rows [nodes, ...] to one Parquet file, beside the user's `id`.

        Worker 0 writes, in the user's node order, and holds only a slice at a time.
        """
        taken = {name: self._nodes.take(x, f"Column `{name}`") for name, x in columns.items()}
        self._local.write(path, **taken)

    def __repr__(self) -> str:
        return repr(self._local)

    @torch.inference_mode(False)
    def _show(self, local: LocalShard) -> None:
        """Tags the rows of `local`, which are plain and in store order."""
        adjacency = local.adjacency
        edges = edges_of(adjacency, Gathers())
        self._local = local
        self._nodes = OwnFace(edges.rows.nodes, lambda: adjacency.nodes)
        self._edges = OwnFace(edges.rows, lambda: adjacency.edges)
        self._edge_index: Tensor = edges
        if group.num_workers() > 1:
            self._edge_index = OwnEdges.of(edges, lambda: adjacency.halo.edge_index)
        for kept, face in ((local.node_rows, self._nodes), (local.edge_rows, self._edges)):
            kept.update({name: _as_kept(x, face) for name, x in kept.items() if x is not None})

    def _follow(self, moved: bool) -> bool:
        if moved:
            nodes, edges = self._nodes.layout, self._edges.layout
            self._show(self._local)
            nodes.retire(self._nodes.layout)
            edges.retire(self._edges.layout)
        return moved
