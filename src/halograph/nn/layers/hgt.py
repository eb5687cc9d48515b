"""HGTConv: for each target set, one softmax over the edges of all its relations."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import HGTConv

from halograph.kernels.csr import Csr
from halograph.kernels.ops.attention import WIDEST_HEAD, Operands, Options, attention
from halograph.kernels.ops.dense import project_sum
from halograph.nn.layers import table
from halograph.nn.layers.linear import apply_linear
from halograph.nn.layers.typed_sums import project_set
from halograph.sharded.async_exchange import AsyncExchange
from halograph.sharded.relation import Entries, Relation
from halograph.sharded.relations import Relations
from halograph.sharded.set_halos import SetHalos
from halograph.store.sets import EdgeType

Names = tuple[Sequence[str], Sequence[EdgeType]]  # As PyG's metadata, by the numbers of the sets.


def hgt_serves(conv: HGTConv) -> bool:
    if type(conv) is not HGTConv or conv.out_channels // conv.heads > WIDEST_HEAD:
        return False
    parts = [conv.kqv_lin, conv.out_lin, conv.k_rel, conv.v_rel, conv.aggr_module]
    parts += [*conv.kqv_lin.lins.values(), *conv.out_lin.lins.values()]
    return table.is_as_made(conv, parts) and not any(map(table.is_altered, parts))


def hgt(
    conv: HGTConv,
    relations: Relations,
    xs: Sequence[Tensor | None],
    edge_sets: Sequence[int] | None = None,
    wanted: Collection[int] | None = None,
    names: Names | None = None,
) -> dict[int, Tensor]:
    """Collective: by node set, the rows of those that are `wanted` and that the conv gives.

    It reads `edge_sets`, or else all that it has weights for. `names` replace the sets' own.
    """
    sets = relations.sets
    node_names, edge_names = names or (sets.node_types, sets.edge_types)
    rows = {number: x for number, x in enumerate(xs) if x is not None}
    lins = {n: conv.kqv_lin.lins[node_names[n]] for n in rows if node_names[n] in conv.node_types}
    if any(is_lazy(lin.weight) for lin in lins.values()):
        conv.kqv_lin(
            {node_names[number]: rows[number].new_zeros(1, rows[number].size(1)) for number in lins}
        )
    if edge_sets is None:
        edge_sets = [n for n, name in enumerate(edge_names) if name in conv.edge_types_map]
    targets = [n for n in lins if node_names[n] in conv.dst_node_types]
    targets = [n for n in targets if wanted is None or n in wanted]
    by_source: dict[int, list[int]] = {}
    for number in edge_sets:
        if sets.edges[number].target in targets:
            by_source.setdefault(sets.edges[number].source, []).append(number)

    # A source's key and value are linear in its rows, which travel as they are if they are narrow.
    width, halos, maps = conv.out_channels, SetHalos(relations), {}
    for source in by_source:
        x, lin = rows[source], lins[source]
        weight, bias = (each.unflatten(0, (3, width))[::2] for each in (lin.weight, lin.bias))
        if x.size(1) > 2 * width:
            x = project_set(relations, source, x, weight.flatten(0, 1), bias.flatten())
        else:
            maps[source] = torch.cat([weight, bias[..., None]], 2)
        halos.ask("x", source, x)
    transfer = AsyncExchange(halos.parcels)

    # PyG joins all sets into one matrix, and so gives each of these a gradient, if only zero.
    priors = [conv.p_rel["__".join(edge_names[number])] for number in edge_sets]
    read = [each for n, lin in lins.items() for each in (rows[n], lin.weight, lin.bias)]
    zero = _Zero.apply(conv.k_rel.weight, conv.v_rel.weight, *priors, *read)
    own = {n: _first(rows[n], relations.nodes.counts[n]) for n in targets}
    queries = {}
    for number, x in own.items():
        weight, bias = (
            each[width : 2 * width] for each in (lins[number].weight, lins[number].bias)
        )
        queries[number] = project_set(relations, number, x, weight, bias + zero)

    arrived = transfer.wait()
    messages: dict[int, list[tuple[Relation, Tensor, Tensor]]] = {n: [] for n in targets}
    blocks = _blocks(conv, [edge_names[number] for number in edge_sets])
    for source, numbers in by_source.items():
        narrowed = relations.narrowed(numbers, halos.extended("x", source, arrived))
        of_relations = torch.stack([blocks[edge_names[number]] for number in numbers])
        found = _keys_and_values([x for _, x in narrowed], of_relations, maps.get(source))
        for (relation, _), key, value in zip(narrowed, found[::2], found[1::2], strict=True):
            messages[relation.edge_set.target].append((relation, key, value))

    results = {}
    for number, query in queries.items():
        out = F.gelu(_attended(relations, query, messages.pop(number), conv.heads))
        out, name = apply_linear(conv.out_lin.lins[node_names[number]], out), node_names[number]
        if out.size(1) == own[number].size(1):
            gate = conv.skip[name].sigmoid()
            out = torch.addcmul(own[number], gate, out - own[number])
        results[number] = out
    return results


def _first(x: Tensor, count: int) -> Tensor:
    return x if len(x) == count else x[:count]


def _blocks(conv: HGTConv, names: list[EdgeType]) -> dict[EdgeType, Tensor]:
    """[2, heads, outputs, inputs] for each relation: its maps of each head's key and value. The
    key's has the score's scale."""
    if not names:
        return {}
    both = torch.stack([conv.k_rel.weight, conv.v_rel.weight]).unflatten(1, (conv.heads, -1))
    by_relation = both.mT.unbind(2)
    priors = torch.stack([conv.p_rel["__".join(name)] for name in names])
    scales = torch.cat([priors / math.sqrt(both.size(-1)), torch.ones_like(priors)], 1)
    blocks = torch.stack([by_relation[conv.edge_types_map[name]] for name in names])
    return dict(zip(names, (blocks * scales[..., None, None]).unbind(), strict=True))


def _keys_and_values(xs: list[Tensor], blocks: Tensor, maps: Tensor | None) -> list[Tensor]:
    """In turn, for some relations from one set, each with its rows x and its `blocks`.

    `maps` [2, width, inputs + 1] give a row its set's key and value, with the bias last. Without
    them, a row is those two side by side.
    """
    if maps is None:
        halves = [half.contiguous() for x in xs for half in x.chunk(2, 1)]
        weights = [torch.block_diag(*heads) for heads in blocks.flatten(0, 1)]
        return [project_sum([x], [w], None) for x, w in zip(halves, weights, strict=True)]
    with torch.autocast(blocks.device.type, enabled=False):
        folded = (blocks @ maps.unflatten(1, (blocks.size(2), -1))).flatten(2, 3).flatten(0, 1)
    weight, bias = folded.split([folded.size(2) - 1, 1], 2)
    each = zip((x for x in xs for _ in range(2)), weight, bias.flatten(1), strict=True)
    return [project_sum([x], [w], b) for x, w, b in each]


def _attended(
    relations: Relations, query: Tensor, messages: list[tuple[Relation, Tensor, Tensor]], heads: int
) -> Tensor:
    if not messages:
        return query * 0
    into, keys, values = zip(*messages, strict=True)
    csr = relations.cache.get(("side by side", into), [], partial(_side_by_side, relations, into))
    key, value = (torch.cat(each) if len(each) > 1 else each[0] for each in (keys, values))
    return attention(csr, Operands(query, key, value), Options(heads))


def _side_by_side(relations: Relations, into: Sequence[Relation]) -> Csr:
    """The matrices of some relations into one node set."""
    if len(into) == 1:
        return into[0].halo.csr
    rows, columns, width = [], [], 0
    for relation in into:
        rows.append(torch.repeat_interleave(relation.in_degree, output_size=relation.num_edges))
        columns.append(relation.entries.columns.long() + width)
        width += relation.entries.num_columns
    lengths = torch.stack([relation.in_degree for relation in into]).sum(0)
    entries = Entries(lengths, torch.cat(columns)[torch.cat(rows).argsort(stable=True)], width)
    return entries.csr(relations.adjacency.halo.csr)


class _Zero(torch.autograd.Function):
    """A zero that depends on all these tensors."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.kinds = [(each.shape, each.dtype) for each in tensors]
        return tensors[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kinds = zip(ctx.kinds, ctx.needs_input_grad, strict=True)
        return tuple(
            grad.new_zeros((), dtype=dtype).expand(shape) if needed else None
            for (shape, dtype), needed in kinds
        )
