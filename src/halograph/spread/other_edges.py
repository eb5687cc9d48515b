"""Kernels for edges other than the graph's own, such as a split's, once they have proved to last.

Plans cost as much as about two passes by the rules. So edges get theirs only once they have been
used that often, and edges that are drawn anew at each step mostly never do. Uses are counted on the
script's own tensor, so the choice is the same on every worker, and for any number of them.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halograph.base.indices import index_dtype, order_of
from halograph.cluster import group
from halograph.cluster.gradients import backward_pass
from halograph.partition.plan import Pattern
from halograph.sharded.exchange import Exchange
from halograph.sharded.placed_adjacency import GivenAdjacency
from halograph.spread.edges import SpreadEdges
from halograph.spread.ids import ID_TYPES, OutOfRange, check_range
from halograph.spread.layout import Layout
from halograph.spread.tensor import Spread

USES_BY_RULES = 2


def adjacency_of(edge_index: Tensor, nodes: Layout) -> SpreadEdges | None:
    """Collective: `edge_index` [2, edges] between `nodes`, with each edge at its target's owner.
    None means that the rules should serve this use."""
    if isinstance(edge_index, SpreadEdges) and edge_index.is_unchanged:
        return edge_index if edge_index.rows.nodes.total == nodes.total else None
    if edge_index.layout != torch.strided or edge_index.dtype not in ID_TYPES:
        return None
    if edge_index.dim() != 2 or len(edge_index) != 2:
        return None
    if isinstance(edge_index, Spread) and edge_index.axis != 1:
        return None
    return planned(edge_index, nodes, lambda: edge_index)


@dataclass
class _Uses:
    numbers: weakref.ref[Tensor]
    version: int
    rows: Layout | None
    count: int = 0
    edges: SpreadEdges | None = None


def planned(
    source: Tensor, nodes: Layout, edge_index: Callable[[], Tensor], *, flipped: bool = False
) -> SpreadEdges | None:
    """As `adjacency_of`, for the edges that `source` stands for, one way round or `flipped`."""
    numbers, rows = (source.local, source.rows) if isinstance(source, Spread) else (source, None)
    if numbers.is_inference():  # It does not count its changes.
        return None
    if _may_run_twice():
        return None
    known = nodes.nodes.edge_uses.setdefault(source, {})
    uses = known.get(flipped)
    if not uses or uses.numbers() is not numbers or uses.version != numbers._version:
        count = uses.count if uses and uses.rows is not rows else 0  # It has only moved.
        uses = known[flipped] = _Uses(weakref.ref(numbers), numbers._version, rows, count)
    uses.count += 1
    if uses.count <= USES_BY_RULES or nodes is not nodes.nodes:
        return None
    if uses.edges is None or uses.edges.rows.nodes is not nodes:
        try:
            uses.edges = _by_target(edge_index(), nodes, flipped)
        except OutOfRange:  # The targets may be other nodes. If not, the rules raise.
            return None
    return uses.edges


def _may_run_twice() -> bool:
    """Within torch's checkpoint, whose two runs must take the same route. Its first run is under
    hooks on saved tensors or in a Function's forward, which has no forward derivatives."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) or backward_pass() is not None:
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def held_edges(edge_index: Tensor, targets: Layout, flipped: bool) -> tuple[Tensor, Tensor, Layout]:
    """This worker's sources, targets and layout of some edges. Plain ones go to their targets."""
    if isinstance(edge_index, Spread) and edge_index.axis == 1:
        ends, rows = edge_index.local.to(group.device(), torch.int64), edge_index.rows
    else:
        whole = edge_index.whole("edges") if isinstance(edge_index, Spread) else edge_index
        whole = whole.to(group.device(), torch.int64)
        ids = whole[0 if flipped else 1]
        check_range(ids, targets.total, wraps=False, alone=True)
        index = (targets.places_of(ids) >= 0).nonzero().flatten()
        ends, rows = (
            whole[:, index],
            Layout(len(index), len(ids), lambda: index, nodes=targets.nodes),
        )
    return (ends[1], ends[0], rows) if flipped else (ends[0], ends[1], rows)


def to_owners(ids: Tensor, rows: Layout) -> Callable[[Tensor], Tensor]:
    """Collective: a function that takes a row for each of `ids` to the owner of that id."""
    owners = rows.owners_of(ids)
    order = owners.argsort(stable=True)
    exchange = Exchange.sending(owners.bincount(minlength=group.num_workers()).tolist())
    return lambda values: exchange(values.index_select(0, order.to(values.device)))


@torch.inference_mode(False)
def _by_target(edge_index: Tensor, nodes: Layout, flipped: bool) -> SpreadEdges:
    sources, targets, held = held_edges(edge_index, nodes, flipped)
    for ids in (sources, targets):
        check_range(ids, nodes.total, wraps=False)
    sources, targets, index = map(to_owners(targets, nodes), (sources, targets, held.index))
    places = nodes.places_of(targets).cpu().numpy()
    order = group.to_device(order_of(places, index.cpu().numpy()))
    sources, targets, index = sources[order], targets[order], index[order]

    counts = group.all_gather([nodes.count])[0].astype(np.int64)
    first = int(counts[: group.rank()].sum())
    positions = nodes.rows.gather(torch.arange(first, first + nodes.count, device=index.device))
    own = Pattern(
        np.concatenate([[0], np.bincount(places, minlength=nodes.count).cumsum()]),
        positions[sources].cpu().numpy().astype(index_dtype(nodes.total)),
    )
    owner = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    rows = Layout(len(index), held.total, lambda: index, nodes=nodes)
    edges = SpreadEdges(GivenAdjacency(nodes.rows, rows.rows, owner, own), rows)
    edges.local = torch.stack([sources, targets])
    return edges
