"""A layer of a graph with several kinds of node: a conv for each relation, and one exchange.

Sums send what their plans ask for (see `typed_sums`). All other convs get the halo of their source
set, which travels once for all of its relations, and then run on each relation as on a hop.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn import MessagePassing, aggr

from halograph.kernels.csr import sum_dtype
from halograph.kernels.ops.dense import compute_dtype
from halograph.kernels.ops.product import Terms
from halograph.nn.arguments import Arguments
from halograph.nn.layers import table
from halograph.nn.layers.linear import apply_linear, weight_of
from halograph.nn.layers.typed_sums import Sum, Sums, Total, project_set
from halograph.nn.neighbours import SUMS, gcn_terms
from halograph.sharded.async_exchange import AsyncExchange
from halograph.sharded.edge_index import ShardEdges
from halograph.sharded.relation import Relation
from halograph.sharded.relations import Relations
from halograph.sharded.set_halos import SetHalos
from halograph.store.sets import Sets

__all__ = ["convolve", "project_set", "serves", "sources_of"]

Then = Callable[[nn.Module, Tensor, int], Tensor]  # Runs a module on local rows of a node set.
EdgeInputs = Mapping[str, Tensor]

_SUMMING = (pyg.SAGEConv, pyg.GraphConv, pyg.GINConv)
_BY_KERNEL = (*_SUMMING, pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv, pyg.GCNConv)
# A target's result follows from its own row and its edges, if their modules work row by row.
_BY_OWN_CODE = (
    *(pyg.CGConv, pyg.EdgeConv, pyg.FiLMConv, pyg.GeneralConv, pyg.GINEConv, pyg.LEConv),
    *(pyg.MFConv, pyg.NNConv, pyg.ResGatedGraphConv),
)
_ROW_BY_ROW = (
    *(nn.Linear, pyg.Linear, nn.Identity, nn.LayerNorm, nn.Sequential, nn.ModuleList),
    *(nn.ELU, nn.GELU, nn.LeakyReLU, nn.ReLU, nn.Sigmoid, nn.SiLU, nn.Tanh),
    *(aggr.SumAggregation, aggr.MeanAggregation, aggr.MaxAggregation, aggr.MinAggregation),
)


def serves(
    conv: nn.Module, *, within_set: bool, on_hop: bool, edge_inputs: EdgeInputs | None = None
) -> bool:
    """Whether `convolve` gives what this conv would, on a relation of that kind."""
    kind, given = type(conv), dict[str, object](edge_inputs or {})
    if kind not in _BY_KERNEL + _BY_OWN_CODE:
        return False
    assert isinstance(conv, MessagePassing)
    inputs = table.bind(kind, Arguments((torch.empty(0), None), given))
    if inputs is None or not given.keys() <= {"edge_weight", "edge_attr"}:
        return False
    if kind in _BY_OWN_CODE:
        parts = [part for part in conv.modules() if part is not conv]
        return table.is_as_made(conv, parts) and all(map(_is_row_by_row, parts))
    if _needs_own_rows(conv) and not within_set:
        return False
    if kind is pyg.GCNConv and conv.normalize and on_hop:  # It lacks the degrees by relation.
        return False
    return table.serves(table.LAYERS[kind], conv, inputs)


def sources_of(sets: Sets, edge_sets: Iterable[int]) -> set[int]:
    """The node sets whose rows the convs of these relations read."""
    return {end for n in edge_sets for end in (sets.edges[n].source, sets.edges[n].target)}


def convolve(
    relations: Relations,
    convs: Mapping[int, MessagePassing],
    xs: Sequence[Tensor | None],
    edge_inputs: Mapping[int, EdgeInputs] | None = None,
    *,
    summed: bool = True,
    then: Then | None = None,
) -> dict[int, Tensor]:
    """Collective: each conv on the relation of its number, with a matrix for each node set.

    The results are `summed` by target set, or else by relation. `edge_inputs` have a row for each
    of a relation's `edges`. `then` runs the user's own module within a conv.
    """
    rows = {number: x for number, x in enumerate(xs) if x is not None}
    inputs = {number: (edge_inputs or {}).get(number, {}) for number in convs}
    edge_sets = relations.sets.edges
    summing = {
        number: conv
        for number, conv in convs.items()
        if _only_sums(conv, inputs[number], rows[edge_sets[number].source])
    }
    totals = _totals(relations, summing, rows, summed)
    sums = Sums(relations, [*totals.values()], rows)
    others = _OnHalos(relations, {n: convs[n] for n in convs if n not in summing}, rows, inputs)

    transfer = AsyncExchange(sums.parcels | others.halos.parcels)
    results = {number: sums.local(total) for number, total in totals.items()}
    arrived = transfer.wait()
    for number, total in totals.items():
        conv, out = convs[number], sums.complete(total, results[number], arrived)
        if isinstance(conv, pyg.GINConv) and total.target in rows:
            out = out.addcmul(1 + conv.eps, sums.targets(total.target))
        results[number] = F.normalize(out, p=2.0, dim=-1) if _normalizes(conv) else out
    results |= others.results(arrived, sums.targets)

    by_target: dict[int, list[Tensor]] = {}
    for number in [number for number in convs if number in results]:
        conv, target, out = convs[number], edge_sets[number].target, results[number]
        if isinstance(conv, pyg.GINConv):
            out = conv.nn(out) if then is None else then(conv.nn, out, target)
        by_target.setdefault(target if summed else number, []).append(out)
    return {number: _added(*outs) for number, outs in by_target.items()}


class _OnHalos:
    """Collective: the convs that need their sources' own rows."""

    def __init__(
        self,
        relations: Relations,
        convs: Mapping[int, MessagePassing],
        rows: Mapping[int, Tensor],
        inputs: Mapping[int, EdgeInputs],
    ) -> None:
        self._relations, self._convs, self._rows, self._inputs = relations, convs, rows, inputs
        self.halos, self._by_source = SetHalos(relations), dict[int, list[int]]()
        self._terms: dict[int, Terms] = {}  # Of GCN's normalisations.
        for number, conv in convs.items():
            source = relations.sets.edges[number].source
            if source not in self._by_source:
                self.halos.ask("x", source, rows[source])
            self._by_source.setdefault(source, []).append(number)
            if isinstance(conv, pyg.GCNConv) and conv.normalize:
                terms = _gcn_terms(conv, relations[number], rows[source], **inputs[number])
                assert terms.column_scale is not None
                self.halos.ask(number, source, terms.column_scale[:, None])
                self._terms[number] = terms

    def results(
        self, arrived: Mapping[Hashable, Tensor], targets_of: Callable[[int], Tensor]
    ) -> dict[int, Tensor]:
        relations, results = self._relations, {}
        for source, numbers in self._by_source.items():
            x = self.halos.extended("x", source, arrived)
            narrow = [number for number in numbers if not _needs_own_rows(self._convs[number])]
            given = dict(zip(narrow, relations.narrowed(narrow, x), strict=True))
            for number in numbers:
                conv, target = self._convs[number], relations.sets.edges[number].target
                relation, sources = given.get(number, (relations[number], x))
                if number in self._terms:
                    scale = self.halos.extended(number, source, arrived).flatten()
                    product = relation.product(self._terms[number]._replace(column_scale=scale))
                    results[number] = product(apply_linear(conv.lin, sources), bias=conv.bias)
                else:
                    pair = sources, targets_of(target) if target in self._rows else None
                    results[number] = _on_relation(conv, relation, pair, self._inputs[number])
        return results


def _is_row_by_row(part: nn.Module) -> bool:
    """A hook would see only some rows."""
    return type(part) in _ROW_BY_ROW and not table.is_hooked(part)


def _needs_own_rows(conv: MessagePassing) -> bool:
    """Whether it takes the first sources to be the targets."""
    return isinstance(conv, pyg.GCNConv) or getattr(conv, "add_self_loops", False)


def _normalizes(conv: MessagePassing) -> bool:
    return isinstance(conv, pyg.SAGEConv) and conv.normalize


def _only_sums(conv: MessagePassing, inputs: EdgeInputs, x: Tensor) -> bool:
    """A partial sum has not met its row's scale yet, and could overflow float16."""
    if not isinstance(conv, _SUMMING) or conv.aggr not in SUMS or getattr(conv, "project", False):
        return False
    return inputs.get("edge_weight") is None and compute_dtype(x) != torch.float16


def _totals(
    relations: Relations,
    convs: Mapping[int, MessagePassing],
    rows: Mapping[int, Tensor],
    summed: bool,
) -> dict[int, Total]:
    """By the first of their relations. If `summed`, a target set's linear convs share one."""
    totals, first_into = dict[int, Total](), dict[int, int]()
    for number, conv in convs.items():
        source, target = relations.sets.edges[number].source, relations.sets.edges[number].target
        is_linear = not (isinstance(conv, pyg.GINConv) or _normalizes(conv))
        first = first_into.setdefault(target, number) if summed and is_linear else number
        total = totals.setdefault(first, Total(target))
        _add_conv(total, number, conv, rows[source], rows.get(target))
    return totals


def _add_conv(
    total: Total, number: int, conv: MessagePassing, source: Tensor, target: Tensor | None
) -> None:
    is_mean = conv.aggr == "mean"
    if isinstance(conv, pyg.GINConv):
        total.sums.append(Sum(number, is_mean, None))
        return
    if isinstance(conv, pyg.SAGEConv):
        lin, root = conv.lin_l, conv.lin_r if conv.root_weight else None
    else:
        lin, root = conv.lin_rel, conv.lin_root
    total.sums.append(Sum(number, is_mean, weight_of(lin, source)))
    if lin.bias is not None:
        total.biases.append(lin.bias)
    if root is not None and target is not None:
        total.roots.append(weight_of(root, target))


def _gcn_terms(
    conv: pyg.GCNConv, relation: Relation, x: Tensor, edge_weight: Tensor | None = None
) -> Terms:
    """With the scales of this worker's columns alone."""
    options = (conv.improved, conv.add_self_loops, sum_dtype(x.dtype))
    make = partial(gcn_terms, relation, edge_weight, *options)
    return relation.cache.get(("gcn", options), [edge_weight], make)


def _on_relation(
    conv: MessagePassing, relation: Relation, x: tuple[Tensor, Tensor | None], inputs: EdgeInputs
) -> Tensor:
    kind = type(conv)
    if kind in _BY_OWN_CODE:
        return kind.forward(conv, x, relation.halo.edge_index, **inputs)
    if kind is pyg.GATConv and not (relation.edge_set.count or conv.add_self_loops):
        inputs = {}  # PyG then gives the edges' weights no gradient.
    given = x[0] if kind is pyg.GCNConv else x
    return table.LAYERS[kind].forward(conv, given, ShardEdges(relation), **inputs)


def _added(first: Tensor, *others: Tensor) -> Tensor:
    """Into a new matrix, since the backward pass may need the first as it is."""
    if not others:
        return first
    out = first + others[0]
    for other in others[1:]:
        out.add_(other)
    return out
