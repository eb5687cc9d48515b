"""`hg.Shard`."""

from halograph.base.errors import HalographError
from halograph.cluster.worker import current_worker
from halograph.sharded.rows import Indices
from halograph.sharded.shard import LocalShard
from halograph.store.graph import Graph


class Shard(LocalShard):
    """This worker's part of a graph, on its device. Collective to make."""

    def __init__(self, graph: Graph, *, placement: Indices | None = None) -> None:
        if not isinstance(graph, Graph):
            raise HalographError(
                f"Shard takes a Graph, not {type(graph).__name__}. Get one from hg.open(path) or "
                "hg.build(path, data)."
            )
        super().__init__(graph._store, placement)
        current_worker().gradients.note_local_rows()

    @property
    def _local(self) -> LocalShard:
        return self
