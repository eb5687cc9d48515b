"""Graph neural networks on graphs that outgrow one device.

Names load on first use, so that `import halograph` loads no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from halograph.cluster.group import device, num_workers, rank
    from halograph.cluster.launch import launch
    from halograph.errors import HalographError
    from halograph.nn.parallelize import parallelize
    from halograph.nn.verify import verify
    from halograph.sampling.loaders import LinkNeighborLoader, NeighborLoader
    from halograph.sharded.matrix import ShardedMatrix
    from halograph.sharded.reductions import mean, sum
    from halograph.sharded.shard import Shard
    from halograph.sharded.trace import trace
    from halograph.store.build import build
    from halograph.store.graph import Graph, open
    from halograph.tasks.models import NodeModel

_HOMES = {
    "Graph": "store.graph",
    "HalographError": "errors",
    "LinkNeighborLoader": "sampling.loaders",
    "NeighborLoader": "sampling.loaders",
    "NodeModel": "tasks.models",
    "Shard": "sharded.shard",
    "ShardedMatrix": "sharded.matrix",
    "build": "store.build",
    "device": "cluster.group",
    "launch": "cluster.launch",
    "mean": "sharded.reductions",
    "num_workers": "cluster.group",
    "open": "store.graph",
    "parallelize": "nn.parallelize",
    "rank": "cluster.group",
    "sum": "sharded.reductions",
    "trace": "sharded.trace",
    "verify": "nn.verify",
}

__all__ = [
    "Graph",
    "HalographError",
    "LinkNeighborLoader",
    "NeighborLoader",
    "NodeModel",
    "Shard",
    "ShardedMatrix",
    "build",
    "device",
    "launch",
    "mean",
    "num_workers",
    "open",
    "parallelize",
    "rank",
    "sum",
    "trace",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'halograph' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"halograph.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
