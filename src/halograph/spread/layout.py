"""Which rows of a tensor each worker holds."""

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from halograph.base.indices import INT32_LIMIT
from halograph.cluster import group
from halograph.sharded.addresses import Addresses
from halograph.sharded.lookup import LookUp, own_share
from halograph.sharded.rows import Rows
from halograph.spread.gathers import Gathers
from halograph.spread.memo import Memo
from halograph.spread.recent import Recent

_MOST_EVEN = 8  # Layouts that are kept for other totals than the nodes'.


class Mover(Protocol):
    """What moves a distributed graph's nodes: see `moving.py`."""

    def note(self, tensor: Tensor) -> None: ...


class Layout:
    """This worker holds `count` of `total` rows, and every row has one holder. It never changes.

    All workers make their layouts at the same points of the script, so whether two tensors have
    the same one, or whether something is cached on it, is a fact that they share.
    """

    is_closed = False  # Whether ids on these rows name only nodes that the same worker holds.
    graph: Mover | None = None  # Of a distributed graph's nodes and edges, old ones too.
    of_shard = False  # Whether they are the nodes or edges of an `hg.Shard`, or a matrix's rows.
    has_copies = False  # Whether several workers may each hold a row for one node or edge.
    num_single = 0  # So many first own rows have no copies even then, as a batch's seeds.
    node_sets: Sequence["Layout"] = ()  # Of a set of nodes in a typed graph: all its sets.
    was_read = False  # Whether this worker has taken own rows of these nodes out of torch.

    def __init__(
        self,
        count: int,
        total: int,
        index: Callable[[], Tensor],
        *,
        nodes: "Layout | None" = None,
        gathers: Gathers | None = None,
    ) -> None:
        """`index` is called when first needed, and may be collective. `nodes` are those of the
        graph that these rows came from, unless they are the nodes themselves."""
        self.count, self.total, self._make_index, self._nodes = count, total, index, nodes
        self.gathers: Gathers = nodes.gathers if nodes else gathers or Gathers()
        self.derived: Recent = nodes.derived if nodes else Recent()
        self._successor: Layout | None = None
        self.merged: dict[tuple[int, int], Layout] = {}  # With the axes before and after it.
        self._routes = weakref.WeakKeyDictionary[Layout, LookUp | None]()
        self._even: dict[int, Layout] = {}

    @property
    def nodes(self) -> "Layout":
        return self._nodes or self

    @property
    def features(self) -> Tensor | None:
        """The local part of the graph's x, if these are its nodes."""
        return None

    @property
    def successor(self) -> "Layout | None":
        """Of the same rows, once the nodes have moved."""
        return self._successor

    @successor.setter
    def successor(self, layout: "Layout") -> None:
        self._successor, layout.edge_uses = layout, self.edge_uses

    def retire(self, successor: "Layout") -> None:
        """Free the plans that were kept, since a tensor may stay on these rows for good."""
        self.successor = successor
        self._routes.clear()
        self.derived.clear()
        for name in ("addresses", "rows"):
            vars(self).pop(name, None)

    @property
    def current(self) -> "Layout":
        return self if self.successor is None else self.successor.current

    @cached_property
    @torch.inference_mode(False)
    def index(self) -> Tensor:
        """Collective. [count], on the worker's device: each held row's place in the whole."""
        index = self._make_index()
        del self._make_index  # It may hold a mask, or another layout.
        return index

    @property
    def keys(self) -> Tensor:
        """Collective. [count]: what a random draw knows each row by, on any number of workers."""
        return self.index

    @cached_property
    def rows(self) -> Rows:
        """Collective."""
        return Rows(self.index, self.total, "row")

    @cached_property
    def addresses(self) -> Memo[tuple[Addresses, int]]:
        """Of the rows that each index names, with its lowest id."""
        return Memo()

    @cached_property
    def edge_uses(self) -> WeakTensorKeyDictionary:
        """What `other_edges.py` knows of each set of edges between these nodes."""
        return WeakTensorKeyDictionary()

    def even(self, total: int) -> "Layout":
        """Equal runs of `total` other rows, for those that have no better holder."""
        kept = self.nodes._even
        if total not in kept:
            if len(kept) == _MOST_EVEN:
                del kept[next(iter(kept))]
            kept[total] = _EvenLayout(total, self.nodes)
        return kept[total]

    def for_total(self, total: int) -> "Layout":
        """A layout for so many new rows: that of a set of nodes, if they are as many."""
        return self.nodes_of_total(total) or self.even(total)

    def nodes_of_total(self, total: int) -> "Layout | None":
        """These rows' own nodes, or else another set of their graph, if it has so many."""
        if total == self.nodes.total:
            return self.nodes.current
        return next((rows.current for rows in self.nodes.node_sets if rows.total == total), None)

    def joined(self, other: "Layout") -> "Layout":
        """The layout of what is computed from rows of these two, which have the same total."""
        return self.current

    def of_own_slice(self, part: slice) -> "Layout | None":
        """Collective: that of a `part` of each worker's own rows, if it needs a special one."""
        return None

    def places_of(self, ids: Tensor) -> Tensor:
        """[ids]: where this worker holds each of these rows, or -1. Collective at first."""
        if self._nodes is None:
            return self._places.index_select(0, ids.flatten()).view(ids.shape).long()
        held, places = self._sorted
        if not self.count:
            return torch.full_like(ids, -1)
        found = torch.searchsorted(held, ids.contiguous()).clamp_(max=self.count - 1)
        return torch.where(held[found] == ids, places[found], -1)

    def owners_of(self, ids: Tensor) -> Tensor:
        """Collective. [ids]: the holder of each of these rows. Workers may ask for other ones."""
        if self._nodes is None:
            return self.owners[ids].long()
        return self._to_directory(ids)(self._directory)

    def look_up(self, ids: Tensor) -> LookUp:
        """Collective: the way of the rows `ids` [wanted] to this worker."""
        return LookUp.of(ids, self.owners_of(ids), self.places_of)

    @torch.inference_mode(False)
    def route_from(self, other: "Layout") -> LookUp | None:
        """Collective: the way of rows from `other` to here, or None if they are in place."""
        if other is self:
            return None
        if other not in self._routes:
            differs = group.all_reduce_any(not torch.equal(self.index, other.index))
            self._routes[other] = other.look_up(self.index) if differs else None
        return self._routes[other]

    @cached_property
    @torch.inference_mode(False)
    def owners(self) -> Tensor:
        """Collective at first. [total]: only the nodes keep a number for each row."""
        owners = self.index.new_zeros(self.total, dtype=torch.int32)
        return group.all_reduce(owners.index_fill_(0, self.index, group.rank()))

    @cached_property
    @torch.inference_mode(False)
    def _places(self) -> Tensor:
        dtype = torch.int32 if self.count <= INT32_LIMIT else torch.int64
        places = self.index.new_full((self.total,), -1, dtype=dtype)
        places[self.index] = torch.arange(self.count, dtype=dtype, device=places.device)
        return places

    @cached_property
    @torch.inference_mode(False)
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self.index.sort()

    @cached_property
    @torch.inference_mode(False)
    def _directory(self) -> Tensor:
        """The holders of every `num_workers`-th row, so that nobody keeps a number for each."""
        workers = group.num_workers()
        holders = self.index.new_empty(len(range(group.rank(), self.total, workers)))
        own = torch.full_like(self.index, group.rank())
        for places, ranks in self._to_directory(self.index).sent_back(own):
            holders[places] = ranks
        return holders

    def _to_directory(self, ids: Tensor) -> LookUp:
        workers = group.num_workers()
        return LookUp.of(ids, ids % workers, lambda own: own // workers)


class _EvenLayout(Layout):
    def __init__(self, total: int, nodes: Layout) -> None:
        share = self._share = own_share(total)
        index = partial(torch.arange, share.start, share.stop, device=group.device())
        super().__init__(share.stop - share.start, total, index, nodes=nodes)

    def places_of(self, ids: Tensor) -> Tensor:
        places = ids - self._share.start
        return places.masked_fill_((places < 0) | (places >= self.count), -1)

    def owners_of(self, ids: Tensor) -> Tensor:
        return ((ids + 1) * group.num_workers() - 1) // max(self.total, 1)
