"""The options of PyG's loaders: those that ours honour, that change nothing, and the refused."""

import inspect
from typing import Any

from torch_geometric.data import Data, HeteroData

from halograph.base.errors import HalographError

OF_ORDER = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator")
OF_TIME = ("time_attr", "input_time", "temporal_strategy")

# They say how PyG would get to the same batches.
_HARMLESS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn", "timeout"),
    *("multiprocessing_context", "in_order", "pin_memory", "pin_memory_device"),
    *("is_sorted", "filter_per_worker"),
)
_TIME = "it does not sample links by time"
_ONLY_DRAWN = "its batches have only the edges that were drawn, in their own direction"
_OWN_SAMPLER = "it has a sampler of its own. To change a batch, pass transform"

# The one value that each may have unless a loader honours it, and why.
_FIXED: dict[str, tuple[object, str]] = {
    "edge_label_time": (None, _TIME),
    "time_attr": (None, _TIME),
    "temporal_strategy": ("uniform", _TIME),
    "replace": (False, "it draws without replacement"),
    "disjoint": (False, "the seeds of a batch share their neighbours"),
    "subgraph_type": ("directional", _ONLY_DRAWN),
    "directed": (True, _ONLY_DRAWN),
    "neighbor_sampler": (None, _OWN_SAMPLER),
    "transform_sampler_output": (None, _OWN_SAMPLER),
    "custom_cls": (None, "its batches have the class of the data"),
}


def read_options(
    pyg_loader: type, honoured: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """By name, the arguments that were given as for that loader, but for those without effect."""
    loader = f"hg.{pyg_loader.__name__}"
    try:
        given = inspect.signature(pyg_loader).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{loader} takes PyG's arguments with a Data: {error}") from None
    given |= given.pop("kwargs", {})
    honoured = ("data", "num_neighbors", "weight_attr", "transform", *OF_ORDER, *honoured)
    for name, value in given.items():
        if name in honoured:
            continue
        if name in _FIXED:
            only, reason = _FIXED[name]
            value = getattr(value, "value", value)  # Of an enum.
            if value is not only and (only is None or value != only):
                raise HalographError(f"{loader} cannot honour {name}, since {reason}.")
        elif name not in _HARMLESS:
            raise TypeError(f"{loader} takes PyG's arguments with a Data, and {name!r} is none.")
    data = given["data"]
    edges = data.edge_stores if isinstance(data, Data | HeteroData) else []
    if not edges or any("edge_index" not in each or "adj_t" in each for each in edges):
        raise HalographError(
            f"{loader} takes a Data with an edge_index and no adj_t, or a HeteroData with one for "
            f"each edge type, but got {data!r:.200}."
        )
    return {name: value for name, value in given.items() if name in honoured}
