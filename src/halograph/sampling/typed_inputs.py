"""A loader's arguments that name a set of nodes, or concern time."""

from datetime import date
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.importing.arrays.hetero_data import ticks_of
from halograph.spread.tensor import Spread
from halograph.store.sets import Sets, TimeKind

# In microseconds, April 1970 and the year 9999. Today's seconds and milliseconds lie before the
# first, and its nanoseconds after the second.
_LEAST_DATE, _MOST_DATE = 10**13, 2.6e17


class SeedTimes(NamedTuple):
    ticks: np.ndarray  # [seeds], as the store counts.
    shown: Tensor  # [seeds], as batches have them.


def on_host(value: Tensor) -> Tensor:
    """Collective: all of a plain or a spread tensor."""
    return (value.whole("a loader", asked=True) if isinstance(value, Spread) else value).cpu()


def read_node_set(input_nodes: Any, sets: Sets) -> tuple[int, Any]:
    """The number of the seeds' set, and which of its nodes they are. None stands for all."""
    if isinstance(input_nodes, str) and (len(sets.nodes) > 1 or input_nodes in sets.node_types):
        return sets.number_of(input_nodes), None
    is_pair = isinstance(input_nodes, tuple | list) and len(input_nodes) == 2
    if is_pair and isinstance(input_nodes[0], str):
        return sets.number_of(input_nodes[0]), input_nodes[1]
    if len(sets.nodes) > 1:
        name = sets.node_types[0]
        raise HalographError(
            f"This graph has several sets of nodes, so input_nodes must name one, as in {name!r} "
            f"or ({name!r}, indices). It got {input_nodes!r:.80}."
        )
    return 0, input_nodes


def takes_latest(temporal_strategy: object, *, is_timed: bool) -> bool:
    if temporal_strategy not in ("uniform", "last"):
        raise HalographError(
            f"temporal_strategy is 'uniform' or 'last', not {temporal_strategy!r}."
        )
    if temporal_strategy == "last" and not is_timed:
        raise needs_times("temporal_strategy='last'")
    return temporal_strategy == "last"


def needs_times(option: str) -> HalographError:
    return HalographError(
        f"{option} needs a graph with times, and a time_attr that is not None. Give its nodes or "
        "edges a `time`, or name their attribute as time_attr."
    )


def undated_seeds(name: str | None) -> HalographError:
    seeds = "the seeds" if name is None else f"the nodes of {name!r}"
    return HalographError(
        f"The graph has times, but {seeds} have none, so nothing says what their past is. Pass "
        "input_time with a time for each seed, or time_attr=None to let them see everything."
    )


def typed_links() -> HalographError:
    return HalographError(
        "hg.LinkNeighborLoader takes a graph with one kind of node, one kind of edge and no times. "
        "Pass data.to_homogeneous(), or draw the pairs' ends with hg.NeighborLoader."
    )


def read_times(given: Any, kind: TimeKind, count: int) -> SeedTimes:
    """Collective. `given` has a time for each of `count` seeds, or one for all."""
    tensor = on_host(given).detach() if isinstance(given, Tensor) else None
    times = np.asarray(given if tensor is None else tensor)
    if times.dtype.hasobject and all(isinstance(each, date) for each in times.flat):
        times = np.vectorize(_in_utc, otypes=["datetime64[us]"])(times)
    if times.shape not in ((), (count,)):
        raise HalographError(
            f"input_time needs a time for each of the {count:,} seeds, or one for all, but has "
            f"shape {[*times.shape]}."
        )
    ticks = _ticks(np.broadcast_to(times, count), kind)
    shown = shown_times(torch.tensor(ticks), kind) if tensor is None else tensor.expand(count)
    return SeedTimes(ticks, shown.clone())


def shown_times(ticks: Tensor, kind: TimeKind | None) -> Tensor:
    """Dates stay microseconds since 1970, since torch has no type for them."""
    return ticks.double() / 10**6 if kind == "decimal" else ticks


def _ticks(times: np.ndarray, kind: TimeKind) -> np.ndarray:
    if not times.size:
        return np.empty(0, np.int64)
    if times.dtype.kind not in ("Miu" if kind == "date" else "iuf"):
        wanted = "dates, as datetime64" if kind == "date" else "numbers"
        raise HalographError(
            f"The graph's times are {wanted}, so input_time must be too. It is {times.dtype}."
        )
    if kind == "date" and times.dtype.kind != "M":
        if not _LEAST_DATE <= np.abs(times).max() <= _MOST_DATE:
            raise HalographError(
                f"The graph's times are dates, in microseconds since 1970, and input_time has "
                f"{times[0]}. Pass it as datetime64, as by times.astype('datetime64[s]')."
            )
        kind = "integer"
    if kind == "integer" and times.dtype.kind == "f":
        times = np.floor(times)  # Rounding up would show the future.
    try:
        return ticks_of(times, kind)
    except HalographError as error:
        raise HalographError(f"In input_time: {error}") from None


def _in_utc(moment: Any) -> np.datetime64:
    offset = moment.utcoffset() if getattr(moment, "tzinfo", None) else None
    return np.datetime64(moment if offset is None else moment.replace(tzinfo=None) - offset, "us")
