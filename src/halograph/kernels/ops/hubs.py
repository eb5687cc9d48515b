"""Cutting hubs into segments, and joining the segments' results, where the host knows of no hub.

There is a slot for each half segment's worth of entries. A hub's segments take the slots from that
of its first entry on. Since a hub is longer than a segment, they end before the next row's slot.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.csr import sum_dtype
from halograph.kernels.registry import Operation, Variant


class Cut(NamedTuple):
    """All are int64."""

    row_stops: Tensor  # [rows]: where each row's entries stop. For a hub, at their start.
    rows: Tensor  # [slots]: the row of the slot's last entry
    starts: Tensor  # [slots]: the entries of the slot's segment. Both are 0 without one.
    stops: Tensor
    counts: Tensor  # [slots]: at a hub's first segment, how many it has. Elsewhere 0.


@Operation
def cut_hubs(indptr: Tensor, entries: int, limit: int) -> Cut:
    """Rows with more than `limit` entries are hubs. `entries` is at least `indptr[-1]`."""
    half = limit // 2
    slots = torch.arange(entries // half, device=indptr.device)
    rows = torch.searchsorted(indptr[1:-1], (slots + 1) * half - 1, right=True)
    start, stop, is_hub = indptr[rows], indptr[rows + 1], indptr.diff() > limit
    first = start + (slots - start // half) * limit
    is_segment = is_hub[rows] & (first < stop)
    return Cut(
        indptr[:-1].where(is_hub, indptr[1:]),
        rows,
        first * is_segment,
        stop.minimum(first + limit) * is_segment,
        (stop - start + limit - 1) // limit * (is_segment & (first == start)),
    )


def _hubs_to_cut(sample: Sample) -> tuple[Tensor, int, int]:
    lengths = torch.tensor([0, 5, 5, 0, 4, 1, 13, 0, 0, 8, 3, 6], device=sample.device)
    return lengths.cumsum(0), 57, 4


cut_hubs.example(lambda indptr, entries, limit: (indptr.device, torch.float32, 1))(_hubs_to_cut)


@Operation
def join_segments(partial: Tensor, cut: Cut, reduce: str, out: Tensor, resumes: bool) -> None:
    """Each hub's row of `out` becomes the "sum" or "max" of its rows of `partial` [slots, width],
    and of itself if it `resumes`."""
    is_segment = cut.stops > 0
    partial, how = partial[is_segment], "amax" if reduce == "max" else reduce
    index = cut.rows[is_segment][:, None].expand_as(partial)
    out.copy_(out.to(partial.dtype).scatter_reduce(0, index, partial, how, include_self=resumes))


def _variant(partial: Tensor, cut: Cut, reduce: str, out: Tensor, resumes: bool) -> Variant:
    return out.device, out.dtype, out.size(1), reduce, resumes


@join_segments.example(_variant, cases=[("sum", True), ("max", False)])
def _segments_to_join(sample: Sample, reduce: str, resumes: bool) -> tuple[object, ...]:
    cut = cut_hubs.reference(*_hubs_to_cut(sample))
    partial = sample.noise(len(cut.rows), sample.width, dtype=sum_dtype(sample.dtype))
    return partial, cut, reduce, sample.rows(len(cut.row_stops)), resumes
