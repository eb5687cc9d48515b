"""An `HGTConv` that knows sets by their numbers, so that users' names may hold anything."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch_geometric.nn import HGTConv

from halograph.base.errors import HalographError
from halograph.kernels.ops.attention import WIDEST_HEAD
from halograph.models.architecture import Edges
from halograph.nn.layers.hgt import hgt
from halograph.sharded.relations import Relations
from halograph.store.sets import EdgeSet, EdgeType, NodeSet, Sets


def make_hgt(ends: Mapping[int, tuple[int, int]], width: int, heads: int) -> HGTConv:
    """For the edge sets of these numbers, each with the node sets of its sources and targets."""
    if width // heads > WIDEST_HEAD:
        raise HalographError(f"A head of hgt may be {WIDEST_HEAD} wide. Use more heads.")
    nodes = sorted({number for pair in ends.values() for number in pair})
    edge_types = [_edge_type(number, *pair) for number, pair in ends.items()]
    return HGTConv(width, width, ([*map(str, nodes)], edge_types), heads)


def run_hgt(conv: HGTConv, xs: Sequence[Tensor | None], edges: Edges) -> dict[int, Tensor]:
    """The rows of each set that one of its relations leads into."""
    if edges.relations is None:
        x_dict = {name: xs[int(name)] for name in conv.node_types}
        out = conv(x_dict, {name: edges.edge_index[int(name[1])] for name in conv.edge_types})
        return {int(name): rows for name, rows in out.items()}
    edge_sets = enumerate(edges.relations.sets.edges)
    edge_types = [_edge_type(number, each.source, each.target) for number, each in edge_sets]
    return hgt(conv, edges.relations, xs, names=([*map(str, range(len(xs)))], edge_types))


def of_one_set(edges: Edges) -> Edges:
    """A plain graph's edges, as a typed graph's."""
    assert isinstance(edges.edge_index, Tensor)
    if (adjacency := edges.local) is None:
        return Edges([edges.edge_index])
    nodes = NodeSet(name="0", first=0, count=adjacency.inputs.total)
    own = EdgeSet(name="0", source=0, target=0, first=0, count=adjacency.num_edges)
    return edges._replace(relations=Relations.of(adjacency, Sets((nodes,), (own,)), None))


def _edge_type(number: int, source: int, target: int) -> EdgeType:
    return str(source), str(number), str(target)
