"""A layer's calls on the edge sets of a typed graph, run together with one exchange each way."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch_geometric.nn import GATConv, HeteroConv, HGTConv, MessagePassing
from torch_geometric.nn.conv.hetero_conv import group as aggregate

from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.nn.arguments import Arguments, Method
from halograph.nn.layers import table, typed
from halograph.nn.layers.hgt import hgt, hgt_serves
from halograph.nn.recompute import recomputed
from halograph.spread.layout import Layout
from halograph.spread.moving import note_layer_inputs
from halograph.spread.operands import local_rows
from halograph.spread.set_edges import SetEdges, Union
from halograph.spread.tensor import Spread
from halograph.store.sets import EdgeType

_EDGE_INPUTS = ("edge_weight", "edge_attr")


class _Relation(NamedTuple):
    """A call that the kernels serve."""

    conv: MessagePassing
    edges: SetEdges
    x: dict[int, Tensor]  # By node set.
    edge_inputs: dict[str, Tensor]

    @property
    def target(self) -> int:
        return self.edges.union.sets.edges[self.edges.number].target


def by_kernel(conv: MessagePassing, call: Arguments) -> Any:
    """Collective: one layer's own call, or None unless a kernel serves it on a typed graph."""
    if type(conv) is HGTConv:
        return _hgt(conv, call)
    relation = _relation_of(conv, call)
    return None if relation is None else _convolve([relation], summed=False)[0]


def run_together(
    calls: Sequence[tuple[nn.Module, tuple[Any, ...], dict[str, Any]]], sums: Sequence[Hashable]
) -> list[Tensor | None]:
    """Collective: the result of each call, of which none reads another's.

    The caller adds up those with equal `sums`. So one may hold others too, which are then None.
    """
    served: dict[int, _Relation] = {}
    for place, (conv, args, kwargs) in enumerate(calls):
        relation = _relation_of(conv, Arguments(args, kwargs))
        if relation and _can_be_passed_by(conv) and _goes_with(relation, [*served.values()]):
            served[place] = relation
    # Lazy weights draw their numbers in the order of the calls.
    if any(is_lazy(weight) for conv, *_ in calls if served for weight in conv.parameters()):
        served = {}
    pairs = {(sums[place], relation.target) for place, relation in served.items()}
    summed = len(pairs) == len(dict(pairs)) == len({target for _, target in pairs})
    outs = _convolve([*served.values()], summed=summed) if served else []
    found = dict(zip(served, outs, strict=True))
    return [
        found[place] if place in found else conv(*args, **kwargs)
        for place, (conv, args, kwargs) in enumerate(calls)
    ]


def run_hetero_conv(layer: HeteroConv, own: Method, call: Arguments) -> Any:
    """Collective: what its `own` forward gives."""
    given: list[Any] = call.values
    if not (
        all(isinstance(each, dict) for each in given)
        and all(name.endswith("_dict") for name in call.kwargs)
        and any(isinstance(value, SetEdges) for value in call.items)
    ):
        return own(*call.args, **call.kwargs)
    keys = [key for key in layer.convs.keys() if any(key in each for each in given)]  # noqa: SIM118
    calls = [(layer.convs[key], *_arguments_for(key, call)) for key in keys]
    sums = [key[-1] for key in keys] if layer.aggr in ("sum", "mean") else keys
    by_target: dict[str, list[Tensor | None]] = {}
    for key, out in zip(keys, run_together(calls, sums), strict=True):
        by_target.setdefault(key[-1], []).append(out)
    return {target: _aggregated(outs, layer.aggr) for target, outs in by_target.items()}


def _arguments_for(key: EdgeType, call: Arguments) -> Arguments:
    """One relation's part of each dictionary, which has an entry per edge set or per node set."""
    source, _, target = key

    def has_part(given: Any) -> bool:
        return key in given or source in given or target in given

    def part(given: Any) -> object:
        if key in given:
            return given[key]
        return given[source] if source == target else (given.get(source), given.get(target))

    named = {name.removesuffix("_dict"): part(x) for name, x in call.kwargs.items() if has_part(x)}
    return Arguments(tuple(part(given) for given in call.args if has_part(given)), named)


def _aggregated(outs: list[Tensor | None], aggr: str | None) -> Tensor:
    found = [out for out in outs if out is not None]
    if len(found) == len(outs):
        return aggregate(found, aggr)
    total = aggregate(found, "sum")
    return total / len(outs) if aggr == "mean" else total


def _relation_of(conv: nn.Module, call: Arguments) -> _Relation | None:
    if not any(isinstance(given, SetEdges) for given in call.values):
        return None
    inputs = table.bind(type(conv), call) if isinstance(conv, MessagePassing) else None
    if inputs is None or getattr(conv, "cached", False):
        return None
    edges, x, size = inputs.pop("edge_index", None), inputs.pop("x", None), inputs.pop("size", None)
    if not (isinstance(edges, SetEdges) and edges.is_unchanged):
        return None
    described, nodes = edges.union.sets.edges[edges.number], edges.union.nodes
    source, target = described.source, described.target
    if source == target:
        by_set = {source: x}
    elif isinstance(x, tuple) and len(x) == 2:
        by_set = {source: x[0], target: x[1]}
    else:
        return None
    if not all(_is_matrix(rows, nodes[number]) for number, rows in by_set.items()):
        return None
    if size is not None and tuple(size) != (nodes[source].total, nodes[target].total):
        return None
    rest = {name: given for name, given in inputs.items() if given is not None}
    if not all(name in _EDGE_INPUTS and _has_edges(name, rest[name], edges) for name in rest):
        return None
    is_served = typed.serves(
        conv, within_set=source == target, on_hop=edges.union.is_sampled, edge_inputs=rest
    )
    return _Relation(conv, edges, by_set, rest) if is_served else None


def _is_matrix(x: Any, nodes: Layout) -> bool:
    return table.is_dense(x, nodes.total, 2, 2, group.device()) and x.dtype.is_floating_point


def _has_edges(name: str, rows: object, edges: SetEdges) -> bool:
    return table.is_dense(rows, edges.rows.total, 1, table.EDGE_INPUTS[name], group.device())


def _can_be_passed_by(conv: nn.Module) -> bool:
    """Whether calling it would only run its class's forward."""
    is_hooked = conv._forward_hooks or conv._forward_pre_hooks
    is_hooked = is_hooked or conv._backward_hooks or conv._backward_pre_hooks
    return not is_hooked and getattr(conv.forward, "own", conv.forward) is None


def _goes_with(relation: _Relation, others: list[_Relation]) -> bool:
    """A layer has one union, one call for an edge set and one x for a node set."""
    edges = relation.edges
    return all(
        other.edges.union is edges.union
        and other.edges.number != edges.number
        and all(other.x.get(number, x) is x for number, x in relation.x.items())
        for other in others
    )


def _convolve(relations: list[_Relation], *, summed: bool) -> list[Tensor | None]:
    """Collective: a result for each, or if `summed` for the first into each set."""
    union = relations[0].edges.union
    x = _inputs(union, {number: rows for each in relations for number, rows in each.x.items()})
    convs, edge_inputs = {}, {}
    for conv, edges, _, given in relations:
        note_layer_inputs(given.values())
        convs[edges.number], rows = conv, union.edges[edges.number]
        edge_inputs[edges.number] = {name: local_rows(each, rows) for name, each in given.items()}
        if type(conv) is GATConv and not (rows.total or (conv.add_self_loops and rows.nodes.total)):
            edge_inputs[edges.number] = {}  # Without edges, PyG gives their weights no gradient.

    def then(module: nn.Module, rows: Tensor, target: int) -> Tensor:
        return local_rows(module(Spread(rows, union.nodes[target])), union.nodes[target])

    run = partial(typed.convolve, union.relations, convs, summed=summed, then=then)
    results = _within_budget([*convs.values()], run, x, edge_inputs)
    outs = [results.pop(each.target if summed else each.edges.number, None) for each in relations]
    return [
        None if out is None else Spread(out, union.nodes[each.target])
        for each, out in zip(relations, outs, strict=True)
    ]


def _within_budget(convs: list[MessagePassing], run: Method, *args: object) -> dict[int, Tensor]:
    """Under a memory budget, a layer that does more than sum runs again in the backward pass."""
    layers = (table.LAYERS.get(type(conv)) for conv in convs)
    if current_worker().memory is None or all(layer and not layer.recomputes for layer in layers):
        return run(*args)
    return recomputed(nn.ModuleList(convs), run, Arguments(args, {}))


def _inputs(union: Union, x: dict[int, Tensor]) -> list[Tensor | None]:
    """Collective: what the kernels take of each node set's x."""
    note_layer_inputs(x.values())
    own = [local_rows(x[n], rows) if n in x else None for n, rows in enumerate(union.nodes)]
    return union.inputs_from(own)


def _hgt(conv: HGTConv, call: Arguments) -> dict[str, Tensor] | None:
    inputs = table.bind(HGTConv, call)
    if inputs is None or not all(isinstance(given, dict) for given in inputs.values()):
        return None
    edges = inputs["edge_index_dict"]
    if not edges or not all(isinstance(x, SetEdges) and x.is_unchanged for x in edges.values()):
        return None
    union = next(iter(edges.values())).union
    names, keys = union.sets.node_types, union.sets.edge_types
    if any(x.union is not union or keys[x.number] != key for key, x in edges.items()):
        return None
    # In another order, PyG pairs the relations with other weights.
    if [key for key in conv.edge_types if key in edges] != list(edges):
        return None
    given = {name: inputs["x_dict"][name] for name in conv.in_channels if name in inputs["x_dict"]}
    if not {name for key in edges for name in key[::2]} <= given.keys() <= set(names):
        return None
    x = {names.index(name): rows for name, rows in given.items()}
    if not all(_is_matrix(rows, union.nodes[number]) for number, rows in x.items()):
        return None
    if not hgt_serves(conv):
        return None
    run = partial(hgt, conv, union.relations, edge_sets=[each.number for each in edges.values()])
    outs = _within_budget([conv], run, _inputs(union, x))
    return {names[n]: Spread(outs[n], union.nodes[n]) for n in x if n in outs}
