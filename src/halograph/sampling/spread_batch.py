"""A batch from a `Graph` as a model sees it: the workers' samples, one after the other.

No row crosses workers, so a node may be there several times. A tensor's layout says how many graph
layers its rows have passed, which picks the next layer's hop. Rows that have lost that tag, as
through NumPy or a gather, have no known depth.
"""

from functools import cached_property
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.sampling.hop import Hop, Sample
from halograph.sampling.merged import Merged
from halograph.sampling.merged_nodes import MergedNodes, Reached
from halograph.sharded.lookup import LookUp
from halograph.spread.gathers import Gathers
from halograph.spread.layout import Layout
from halograph.spread.own_numbers import Count, refuse_copies
from halograph.spread.tensor import Spread


class Total(Count):
    """A number of rows, of which this worker holds `count`."""

    count: int


class TotalWithCopies(Total):
    """It counts a node or an edge once for each worker that drew it, so it serves only shapes."""

    def _refuse(self, *_: object) -> NoReturn:
        refuse_copies("The number of rows")

    __truediv__ = __rtruediv__ = __pow__ = __float__ = _refuse


class Runs(Layout):
    """Each worker's `counts` [workers] rows in turn. Layouts with the very same `counts` agree."""

    def __init__(
        self,
        counts: np.ndarray,
        keys: Tensor | None = None,
        nodes: Layout | None = None,
        gathers: Gathers | None = None,
        *,
        has_copies: bool = False,
    ) -> None:
        first, count = int(counts[: group.rank()].sum()), int(counts[group.rank()])
        self.counts, self.first, self._keys = counts, first, keys

        def index() -> Tensor:
            return torch.arange(first, first + count, device=group.device())

        self.has_copies, total = has_copies and len(counts) > 1, int(counts.sum())
        if len(counts) > 1:
            total = (TotalWithCopies if has_copies else Total)(total)
            total.count = count
        super().__init__(count, total, index, nodes=nodes, gathers=gathers)

    @property
    def keys(self) -> Tensor:
        return self.index if self._keys is None else self._keys

    def agrees_with(self, other: Layout) -> bool:
        return isinstance(other, Runs) and other.counts is self.counts

    def places_of(self, ids: Tensor) -> Tensor:
        places = ids - self.first
        return places.masked_fill_((places < 0) | (places >= self.count), -1)

    def owners_of(self, ids: Tensor) -> Tensor:
        stops = torch.from_numpy(self.counts.cumsum()).to(ids.device)
        return torch.searchsorted(stops, ids.contiguous(), right=True)

    def route_from(self, other: Layout) -> LookUp | None:
        return None if self.agrees_with(other) else super().route_from(other)


def counts_of(*own: int) -> list[np.ndarray]:
    """Collective: for each of these numbers, those of all workers."""
    return list(group.all_gather(own).astype(np.int64))


class BatchNodes(Runs):
    """A batch's, or each worker's first ones, after `depth` graph layers if that is known."""

    def __init__(
        self,
        counts: np.ndarray,
        reached: Reached,
        depth: int | None = None,
        nodes: Layout | None = None,
        *,
        has_copies: bool = True,
    ) -> None:
        super().__init__(counts, reached.ids.index, nodes, _EveryGather(), has_copies=has_copies)
        self._reached, self.depth = reached, depth
        self.num_single = 0 if reached.first_seed is None else reached.within[0]

    def at_depth(self, depth: int | None) -> "BatchNodes":
        return BatchNodes(self.counts, self._reached, depth, self.nodes, has_copies=self.has_copies)

    def depth_of(self, other: Layout) -> int | None:
        return other.depth if isinstance(other, BatchNodes) and self.agrees_with(other) else None

    def joined(self, other: Layout) -> Layout:
        theirs = self.depth_of(other)
        if self.depth is None or theirs is None:
            return self.at_depth(None) if self.is_trimmed else self.nodes
        return other if theirs > self.depth else self

    @property
    def is_trimmed(self) -> bool:
        return not self.agrees_with(self.nodes)

    def of_own_slice(self, part: slice) -> Runs:
        """`batch.batch_size` is each worker's own, and so is `x[: batch.batch_size]`."""
        whole, (ids, within, first_seed) = self.nodes, self._reached
        assert isinstance(whole, BatchNodes)
        count, is_prefix = len(self.keys[part]), not part.start and part.step in (None, 1)
        counts, beyond, others = counts_of(count, count - within[0], not is_prefix)
        if others.any() or (beyond < 0).any():
            return Runs(counts, self.keys[part], whole)
        counts = whole._first_counts.setdefault(tuple(counts), counts)
        reached = Reached(ids.part(slice(count)), within, first_seed)
        has_copies = bool(beyond.any()) or first_seed is None
        return BatchNodes(counts, reached, self.depth, whole, has_copies=has_copies)

    @cached_property
    def _first_counts(self) -> dict[tuple[int, ...], np.ndarray]:
        """So that equal slices agree."""
        return {tuple(self.counts): self.counts}

    @cached_property
    def distinct(self) -> MergedNodes:
        """Collective."""
        if isinstance(self._nodes, BatchNodes) and not self.is_trimmed:
            return self._nodes.distinct
        return MergedNodes(self._reached, torch.zeros_like(self.keys), self.gathers)


def nodes_with_copies(x: object) -> BatchNodes | None:
    """The rows of x, if they are a batch's nodes, of which several workers may have drawn one."""
    rows = x.rows if isinstance(x, Spread) else None
    return rows if isinstance(rows, BatchNodes) and rows.has_copies else None


class _EveryGather(Gathers):
    """Rows lose their depth also where the user asks for them, as by `.numpy()`."""

    def note(self, operation: str, size: int, *, asked: bool) -> None:
        super().note(operation, size, asked=False)


class BatchEdges(Spread):
    """[2, edges]: those of all hops. A layer takes one hop's, so the numbers are seldom made."""

    batch: "SpreadBatch"

    def __new__(cls, batch: "SpreadBatch") -> "BatchEdges":
        rows = Runs(batch.edges.counts, batch.edges.keys, _MarkedNodes(batch.nodes))
        shape = torch.Size((2, rows.total))
        edges = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.int64, device=group.device())
        edges.batch, edges.rows, edges.axis, edges.whole_shape = batch, rows, 1, shape
        return edges

    def make_local(self) -> Tensor:
        return numbers_of(self.batch.sample) + self.batch.nodes.first

    @property
    def is_unchanged(self) -> bool:
        return "local" not in vars(self) or self.local._version == 0


class AllHops(Gathers):
    """It marks the layouts of all that is computed from a `BatchEdges`, which inherit it."""

    def note(self, operation: str, size: int, *, asked: bool) -> None:
        if not asked:  # The result would have lost this mark.
            refuse_all_hops(f"`{operation}`")
        super().note(operation, size, asked=asked)


class _MarkedNodes(Runs):
    """Only edges inherit the mark: rows that are put on these nodes go to the `current` ones."""

    def __init__(self, nodes: BatchNodes) -> None:
        super().__init__(nodes.counts, nodes.keys, gathers=AllHops())
        self._unmarked = nodes

    @property
    def current(self) -> Layout:
        return self._unmarked


def refuse_all_hops(taker: str) -> NoReturn:
    raise HalographError(
        f"{taker} got a batch's edge_index, which holds separate edges for each layer. Pass "
        "the model through hg.parallelize(), on one worker too, and give its layers "
        "batch.edge_index as it is. Or give the loader a Data from hg.distribute, whose batches "
        "are PyG's own."
    )


class SpreadBatch:
    """Collective. Unless it is one of links, its seeds are a list, and may repeat."""

    def __init__(self, sample: Sample, *, of_links: bool) -> None:
        seeds, nodes, edges = counts_of(sample.num_nodes[0], len(sample.nodes), len(sample.edges))
        self.sample, self._first_seed = sample, None if of_links else Runs(seeds).first
        self.nodes = BatchNodes(nodes, Reached(sample.nodes, sample.num_nodes, self._first_seed))
        self.edges = Runs(edges, sample.edges.index, self.nodes, has_copies=True)

    @cached_property
    def merged(self) -> Merged:
        """Collective."""
        return Merged(self.sample, self._first_seed, self.nodes.gathers)


def numbers_of(sample: Sample) -> Tensor:
    """[2, edges]: all hops' edges, by their ends' places in the sample."""
    targets = [
        torch.repeat_interleave(hop.indptr.diff(), output_size=len(hop.source))
        for hop in sample.hops
    ]
    return torch.stack([torch.cat([hop.source for hop in sample.hops]), torch.cat(targets)])


def spread_edges(hop: Hop) -> Spread:
    """Collective: [2, edges] of all workers' hops, which have as many targets as sources."""
    of_nodes, of_edges = counts_of(len(hop.nodes), hop.num_edges)
    nodes = Runs(of_nodes, hop.nodes.index)
    rows = Runs(of_edges, hop.edges.index, nodes)
    rows.is_closed = True
    return Spread(numbers_of(hop.sample)[:, hop.range] + nodes.first, rows, 1)
