"""The steps of `draws.runs` for a graph on a card. All numbers are int64, unless it says so."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.draws import hashing, runs
from halograph.kernels.ops.gather import Tiered, example_array, gather
from halograph.kernels.registry import Operation, Variant


class Past(NamedTuple):
    """What `runs.keep_past` takes."""

    time: Tiered  # [edges]
    source: Tiered  # [edges] of any integer type.
    node_time: Tensor  # [all nodes]
    seed_time: Tensor  # [nodes]
    ties: Tensor  # [nodes, slots] int8


@Operation
def visible_runs(
    nodes: Tensor, sets: Tensor, indptr: Tensor, edge_type: Tiered, past: Past | None
) -> tuple[Tensor, Tensor]:
    """The first edge and the length of each run, as `runs.find_runs` and `runs.keep_past` give.

    Both are [nodes, slots], as is `sets`. A negative node or set has no edges.
    """
    is_real = (nodes[:, None] >= 0) & (sets >= 0)
    first, last = (indptr[nodes + end][:, None] * is_real for end in (0, 1))
    starts = _first_not(lambda edges: gather(edge_type, edges) < sets, first, last)
    stops = _first_not(lambda edges: gather(edge_type, edges) <= sets, starts, last)
    if past is None:
        return starts, stops - starts
    seed_time = past.seed_time[:, None]

    def is_visible(edges: Tensor) -> Tensor:
        time, is_earlier = gather(past.time, edges), past.ties == runs.EARLIER_SOURCES
        is_earlier &= past.node_time[gather(past.source, edges)] < seed_time
        is_shown = (past.ties == runs.ALL_TIES) | is_earlier
        return (time < seed_time) | ((time == seed_time) & is_shown)

    return starts, _first_not(is_visible, starts, stops) - starts


def _first_not(holds: Callable[[Tensor], Tensor], first: Tensor, stop: Tensor) -> Tensor:
    while (is_open := first < stop).any():
        middle = (first + stop) >> 1
        is_before = holds(middle.masked_fill(~is_open, -1))
        first = torch.where(is_open & is_before, middle + 1, first)
        stop = torch.where(is_open & ~is_before, middle, stop)
    return first


@Operation
def draw_ranks(
    run: Tensor, bounds: Tensor, counts: Tensor, ids: Tensor, key: Tensor, latest: bool
) -> Tensor:
    """[draws]: those of `runs.draw_ranks`, and then zeros. `key` holds one number.

    Run r has the draws `bounds[r]` to `bounds[r + 1]`, and `run` says which each is of.
    """
    of_runs = (each.cpu().numpy() for each in (counts, bounds.diff(), ids))
    ranks = torch.from_numpy(runs.draw_ranks(*of_runs, int(key), latest))
    return F.pad(ranks, (0, len(run) - len(ranks))).to(run.device)


@Operation
def mixed(keys: Tensor, numbers: Tensor) -> Tensor:
    """A hash of each number with its key. All three have one shape."""
    given = (np.array(each.cpu().numpy().ravel()) for each in (keys, numbers))
    return torch.from_numpy(hashing.mix_each(*given)).view(keys.shape).to(keys.device)


def _runs_variant(
    nodes: Tensor, sets: Tensor, indptr: Tensor, edge_type: Tiered, past: Past | None
) -> Variant:
    return nodes.device, torch.float32, 1, past is not None, edge_type.slots is not None


@visible_runs.example(_runs_variant, cases=[(False, False), (True, True)])
def _runs_example(sample: Sample, is_timed: bool, is_cached: bool) -> tuple[object, ...]:
    def tiered(array: Tensor) -> Tiered:
        return example_array(array, 2) if is_cached else Tiered(array)

    # Four nodes have 24 edges each: of two sets, of three times, and from each of the four.
    edge = torch.arange(96, device=sample.device)
    nodes, indptr = edge[:10] % 5 - 1, edge[:5] * 24
    sets, edge_type = (edge[:30] % 3 - 1).view(10, 3), tiered((edge // 12 % 2).short())
    ties = (edge[:30] // 2 % 3).to(torch.int8).view(10, 3)
    past = Past(tiered(edge // 4 % 3), tiered(edge.int() % 4), edge[:4], edge[:10] % 4, ties)
    return nodes, sets, indptr, edge_type, past if is_timed else None


def _ranks_variant(
    run: Tensor, bounds: Tensor, counts: Tensor, ids: Tensor, key: Tensor, latest: bool
) -> Variant:
    return run.device, torch.float32, 1, latest


@draw_ranks.example(_ranks_variant, cases=[(False,), (True,)])
def _ranks_example(sample: Sample, latest: bool) -> tuple[object, ...]:
    counts = torch.tensor([0, 3, 9, runs.SHORT, runs.SHORT + 1, 2**33])
    bounds = F.pad(counts.clamp(max=7).cumsum(0), (1, 0))
    run = torch.searchsorted(bounds[1:-1], torch.arange(40), right=True)
    given = (run, bounds, counts, (-7) ** torch.arange(6), torch.tensor([3**39]))
    return *(each.to(sample.device) for each in given), latest


@mixed.example(lambda keys, numbers: (keys.device, torch.float32, 1))
def _mixed_example(sample: Sample) -> tuple[Tensor, Tensor]:
    numbers = torch.arange(-3, 4, device=sample.device)
    return numbers * 3**38, numbers * 2**40
