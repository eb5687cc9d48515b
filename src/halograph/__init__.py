"""Graph neural networks on graphs that outgrow one device.

Names load on first use, so that `import halograph` loads no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from halograph import optim
    from halograph.base.errors import HalographError
    from halograph.checkpoint.saving import load, save
    from halograph.cluster.group import device, num_workers, rank
    from halograph.cluster.launch import launch
    from halograph.embedding.table import ShardedEmbedding
    from halograph.importing.build import build
    from halograph.models.node_model import NodeModel
    from halograph.nn.parallelize import parallelize
    from halograph.nn.verify import verify
    from halograph.optim.clipping import clip_grad_norm_
    from halograph.sampling.loaders import LinkNeighborLoader, NeighborLoader
    from halograph.sharded.matrix import ShardedMatrix
    from halograph.sharded.reductions import mean, sum
    from halograph.sharded.shard import Shard
    from halograph.sharded.trace import trace
    from halograph.store.graph import Graph, open

_HOMES = {
    "Graph": "store.graph",
    "HalographError": "base.errors",
    "LinkNeighborLoader": "sampling.loaders",
    "NeighborLoader": "sampling.loaders",
    "NodeModel": "models.node_model",
    "Shard": "sharded.shard",
    "ShardedEmbedding": "embedding.table",
    "ShardedMatrix": "sharded.matrix",
    "build": "importing.build",
    "clip_grad_norm_": "optim.clipping",
    "device": "cluster.group",
    "launch": "cluster.launch",
    "load": "checkpoint.saving",
    "mean": "sharded.reductions",
    "num_workers": "cluster.group",
    "open": "store.graph",
    "parallelize": "nn.parallelize",
    "rank": "cluster.group",
    "save": "checkpoint.saving",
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
    "ShardedEmbedding",
    "ShardedMatrix",
    "build",
    "clip_grad_norm_",
    "device",
    "launch",
    "load",
    "mean",
    "num_workers",
    "open",
    "optim",
    "parallelize",
    "rank",
    "save",
    "sum",
    "trace",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "optim":
        return import_module("halograph.optim")
    if name not in _HOMES:
        raise AttributeError(f"module 'halograph' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"halograph.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
