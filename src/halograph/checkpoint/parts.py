"""What is kept of each kind of object: small state that all workers share, and tables' arrays."""

from typing import Any, NamedTuple, Protocol, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from halograph.base.errors import HalographError
from halograph.cluster.worker import current_worker
from halograph.embedding.array import Array
from halograph.embedding.table import ShardedEmbedding, tables_in
from halograph.nn.wrapped import WrappedMethod
from halograph.optim.optimizers import TableOptimizer
from halograph.spread.own_rows import OwnRows


class Stateful(Protocol):
    def state_dict(self) -> object: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class TableArray(NamedTuple):
    table: ShardedEmbedding
    rows: Array  # This worker's.

    def describe(self) -> list[int | str]:
        dtype = str(self.rows.dtype).removeprefix("torch.")
        return [self.table.num_embeddings, self.rows.width, dtype]


def has_state(thing: object) -> TypeGuard[Stateful]:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def arrays_of(thing: object) -> dict[str, TableArray]:
    if isinstance(thing, nn.Module):
        return {f"{name}.weight": TableArray(t, t._weight) for name, t in tables_in(thing).items()}
    if not isinstance(thing, TableOptimizer):
        return {}
    return {
        f"{number}.{name}": TableArray(table, rows)
        for number, (table, arrays) in enumerate(thing._arrays.items())
        for name, rows in arrays.items()
    }


def state_of(name: str, thing: object) -> object:
    if isinstance(thing, TableOptimizer):
        return torch.optim.Optimizer.state_dict(thing)
    leaves = [thing] if isinstance(thing, Tensor) else []
    if isinstance(thing, torch.optim.Optimizer):
        leaves = [leaf for options in thing.param_groups for leaf in options["params"]]
    held = thing.state_dict() if isinstance(thing, nn.Module) else thing
    has_own_rows = any(isinstance(x, OwnRows) for x in tree_leaves(held))
    if has_own_rows or any(map(current_worker().gradients.is_sharded, leaves)):
        raise HalographError(
            f"hg.save cannot keep `{name}`, which holds one worker's rows of a shard. Use a "
            "ShardedEmbedding for them, or save what shard.gather() gives."
        )
    if isinstance(thing, nn.Module):
        draws = thing.forward.dropout_state if isinstance(thing.forward, WrappedMethod) else None
        return {"weights": thing.state_dict(), "draws": draws and (draws.seed, draws.passes)}
    return thing.state_dict() if has_state(thing) else thing


def outline(thing: object) -> dict[str, object]:
    """What must be the same in the object that a state is loaded into."""
    described: dict[str, object] = {
        name: array.describe() for name, array in arrays_of(thing).items()
    }
    if isinstance(thing, nn.Module):
        tensors = {k: v for k, v in thing.state_dict().items() if isinstance(v, Tensor)}
        lazy = nn.parameter.is_lazy
        return described | {name: None if lazy(t) else list(t.shape) for name, t in tensors.items()}
    if isinstance(thing, torch.optim.Optimizer):
        described["parameters"] = [
            [None if nn.parameter.is_lazy(p) else list(p.shape) for p in options["params"]]
            for options in thing.param_groups
        ]
    return described | {"class": type(thing).__name__ if has_state(thing) else "value"}


def restore(thing: Stateful, state: Any) -> None:
    if not isinstance(thing, nn.Module):
        thing.load_state_dict(state)
        return
    thing.load_state_dict(state["weights"])
    if state["draws"] and isinstance(thing.forward, WrappedMethod):  # Dropout goes on where it was.
        thing.forward.dropout_state.seed, thing.forward.dropout_state.passes = state["draws"]
