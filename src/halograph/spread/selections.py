"""The layouts of some of a tensor's rows, and of several tensors' rows. No row changes its holder.

Equal masks, ids and pieces give the very same layout, so `out[mask]` and `y[mask]` are aligned.
"""

import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.communicator import host_tensor
from halograph.sharded.lookup import LookUp
from halograph.spread.layout import Layout
from halograph.spread.operands import local_rows
from halograph.spread.recent import Entry
from halograph.spread.tensor import Spread

T = TypeVar("T")

_LONGEST_CHAIN = 32


class Derived(Layout):
    """It holds on to its `parents` until its `index` and `keys` have been asked for."""

    def __init__(
        self,
        parents: Sequence[Layout],
        count: int,
        total: int,
        index: Callable[[], Tensor],
        keys: Callable[[], Tensor] | None = None,
    ) -> None:
        super().__init__(count, total, index, nodes=parents[0].nodes)
        self._make_keys, self.is_closed = keys, all(parent.is_closed for parent in parents)
        self.has_copies = any(parent.has_copies for parent in parents)
        self.depth: int = 1 + max(p.depth if isinstance(p, Derived) else 0 for p in parents)
        if self.depth == _LONGEST_CHAIN:  # As after `x = x[mask]` in a loop.
            _ = self.index, self.keys
            self.depth = 0

    @cached_property
    @torch.inference_mode(False)
    def keys(self) -> Tensor:  # type: ignore[override]
        make, self._make_keys = self._make_keys, None
        return make() if make else self.index


class Selection(NamedTuple):
    rows: Layout
    places: tuple[Tensor, ...]  # [rows.count] for each indexed axis: where they lie in a local.


def by_mask(rows: Layout, mask: Tensor, axis: int = 0) -> Selection:
    """Collective: what a plain or spread `mask`, which has these `rows` along `axis`, keeps."""

    def make() -> Selection:
        kept = _by_own_mask(rows, local_rows(mask, rows, axis), axis, mask.shape)
        if rows.has_copies and kept.rows is not rows:
            is_beyond = bool((kept.places[axis] >= rows.num_single).any())
            kept.rows.has_copies = group.all_reduce_any(is_beyond)
        return kept

    if not isinstance(mask, Spread):
        return _for_plain_index(rows, ("plain mask", axis), mask, make)
    state = (rows, axis, mask.local._version)
    if not mask.selected or mask.selected[0] is not mask.local or mask.selected[1] != state:
        mask.selected = (mask.local, state, make())
    return mask.selected[2]


def by_ids(rows: Layout, ids: Tensor) -> Selection:
    """Collective: the rows that plain `ids` [wanted] name. They may be negative or repeated."""

    def make() -> Selection:
        wanted = ids.to(group.device(), torch.int64)
        if len(outside := wanted[(wanted < -rows.total) | (wanted >= rows.total)]):
            raise IndexError(f"index {int(outside[0])} is out of bounds for {rows.total} rows")
        wanted = torch.where(wanted < 0, wanted + rows.total, wanted)
        if len(ids) == rows.total and wanted.equal(torch.arange(len(ids), device=wanted.device)):
            return Selection(rows, (torch.arange(rows.count, device=wanted.device),))
        places = rows.places_of(wanted)
        held = (places >= 0).nonzero().flatten()
        return Selection(Derived([rows], len(held), len(ids), lambda: held), (places[held],))

    return _for_plain_index(rows, "ids", ids, make)


def by_range(rows: Layout, wanted: range) -> Selection:
    """Collective: a slice of the rows, with a positive step, that all workers have agreed on."""

    @torch.inference_mode(False)
    def make() -> Selection:
        offsets = rows.index - wanted.start
        index = offsets // wanted.step
        places = ((offsets >= 0) & (index < len(wanted)) & (offsets % wanted.step == 0)).nonzero()
        places = places.flatten()
        index = index[places]
        part = Derived([rows], len(index), len(wanted), lambda: index, lambda: rows.keys[places])
        return Selection(part, (places,))

    if len(wanted) == 1:  # A loop over the rows would crowd out all else.
        return make()
    return rows.derived.get((rows, wanted), len(wanted), make)


def spread_ids(rows: Layout, ids: Tensor) -> Spread:
    """Collective: plain `ids` of several axes, cut along the longest, to look up `rows` with."""

    def make() -> Spread:
        axis = ids.shape.index(max(ids.shape))
        runs = rows.even(ids.size(axis))
        return Spread(local_rows(ids, runs, axis).to(group.device()), runs, axis)

    return _for_plain_index(rows, "spread ids", ids, make)


def concatenated(pieces: Sequence[Layout]) -> Layout:
    """Each worker holds its rows of one piece after another."""
    *starts, total = accumulate((piece.total for piece in pieces), initial=0)

    def shifted(numbers: Sequence[Tensor]) -> Tensor:
        return torch.cat([each + start for each, start in zip(numbers, starts, strict=True)])

    def make() -> Layout:
        return Derived(
            pieces,
            sum(piece.count for piece in pieces),
            total,
            lambda: shifted([piece.index for piece in pieces]),
            lambda: shifted([piece.keys for piece in pieces]),
        )

    return pieces[0] if len(pieces) == 1 else pieces[0].derived.get(tuple(pieces), total, make)


def flipped(rows: Layout) -> Layout:
    """The same local rows, counted from the end."""

    def make() -> Layout:
        last = rows.total - 1
        return Derived([rows], rows.count, rows.total, lambda: last - rows.index, lambda: rows.keys)

    return rows.derived.get((rows, "flipped"), rows.total, make)


def positions(rows: Layout, places: Sequence[Tensor], axis: int) -> list[Tensor]:
    """Collective: `places` in a local mask as positions in the whole one."""
    index = rows.index.to(places[axis].device)
    return [index[each] if dim == axis else each for dim, each in enumerate(places)]


@torch.inference_mode(False)
def _by_own_mask(rows: Layout, own: Tensor, axis: int, shape: torch.Size) -> Selection:
    """One all-reduce both counts the kept rows, and finds out whether an earlier mask was equal."""
    places = tuple(each.contiguous() for each in own.to(group.device()).nonzero(as_tuple=True))
    key = (rows, "mask", axis, shape)
    known = rows.derived.under(key)
    differs = [not all(map(torch.equal, places, entry.value.places)) for entry in known]
    total, *differs = group.all_reduce(host_tensor([len(places[0]), *differs])).tolist()
    if not all(differs):
        return rows.derived.keep(known[differs.index(False)])

    def index() -> Tensor:
        flat = torch.zeros_like(places[0])
        for size, position in zip(shape, positions(rows, places, axis), strict=True):
            flat = flat * size + position
        return _ranks(flat, shape.numel())

    if len(shape) > 1:
        kept: Layout = Derived([rows], len(places[0]), total, index)
    elif total < rows.total:
        kept = Derived([rows], len(places[0]), total, index, lambda: rows.keys[places[0]])
    else:
        kept = rows
    return rows.derived.keep(Entry(key, Selection(kept, places), total))


def _ranks(numbers: Tensor, bound: int) -> Tensor:
    """Collective: for each of these distinct numbers below `bound`, how many of all are smaller.

    Each worker ranks one run of the numbers, so none holds a number for every row.
    """
    run = bound // group.num_workers() + 1

    def rank_run(arrived: Tensor) -> Tensor:
        before = int(group.all_gather([len(arrived)])[0, : group.rank()].sum())
        offsets = arrived - run * group.rank()
        is_there = torch.zeros(run, dtype=torch.bool, device=arrived.device)
        return is_there.index_fill_(0, offsets, True).cumsum(0)[offsets] + (before - 1)

    way = LookUp.of(numbers, numbers // run, rank_run)
    return way(way.served, lambda ranks, _: ranks)


def _for_plain_index(rows: Layout, kind: Hashable, index: Tensor, make: Callable[[], T]) -> T:
    """`make()`, or what it gave for an equal index. NumPy can change one behind its version."""
    key = (rows, kind, index.shape, index.dtype, index.device)
    known = next((e for e in rows.derived.under(key) if torch.equal(e.value[0], index)), None)
    digest = known.value[1] if known else _digest(index)
    _require_same_digest(digest)
    with torch.inference_mode(False):
        entry = known or Entry(key, (index.clone(), digest, make()), index.numel())
    return rows.derived.keep(entry)[2]


def require_same(index: Tensor | range) -> None:
    """Collective: raise unless all workers have this same plain index."""
    _require_same_digest(_digest(index))


def _digest(index: Tensor | range) -> int:
    if group.num_workers() == 1:
        return 0
    if isinstance(index, range):
        return zlib.crc32(repr((index.start, index.step, len(index))).encode())
    return zlib.crc32(index.cpu().numpy().ravel().data, zlib.crc32(repr(index.shape).encode()))


def _require_same_digest(digest: int) -> None:
    if group.num_workers() == 1:
        return
    (digests,) = group.all_gather([digest])
    if len(others := (digests != digests[0]).nonzero()[0]):
        raise HalographError(
            f"Workers 0 and {others[0]} index a spread tensor with different ids, masks or slices. "
            "It stands for the whole tensor, so all must ask for the same rows. If the index is "
            "drawn at random, seed its generator alike on all, as in np.random.default_rng(0), "
            "and do not let it depend on hg.rank() or on the order of a set."
        )
