"""Moving rows from one placement to the next."""

import gc
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.sharded.exchange import Exchange
from halograph.sharded.shard_adjacency import ShardAdjacency

Named = dict[str, Tensor]


class Move:
    """Collective. Each held row goes to its `destination`; each row to be held has an `origin`.

    Rows are in store order before and after, so those from one worker arrive in their order.
    """

    def __init__(self, destination: np.ndarray, origin: np.ndarray) -> None:
        counts = (np.bincount(w, minlength=group.num_workers()) for w in (destination, origin))
        self._exchange = Exchange(*(count.tolist() for count in counts))
        self._leaving = torch.from_numpy(np.argsort(destination, kind="stable"))
        self._places = torch.from_numpy(np.argsort(origin, kind="stable"))

    def __call__(self, rows: Tensor) -> Tensor:
        """The moved rows. A parameter stays the same object, with its gradient and state."""
        if not _is_parameter(rows):
            return self._moved(rows)
        shape, grad, rows.grad = rows.shape, rows.grad, None
        for state, name in _row_states(rows):
            state[name] = self._moved(state[name].to_dense())
        with torch.no_grad():
            rows.set_(self._moved(rows))  # type: ignore[call-overload]
        if group.all_reduce_any(grad is not None):
            rows.grad = self._moved(rows.new_zeros(shape) if grad is None else grad.to_dense())
        return rows

    def _moved(self, rows: Tensor) -> Tensor:
        arrived = self._exchange(rows.detach().index_select(0, self._leaving.to(rows.device)))
        return torch.empty_like(arrived).index_copy_(0, self._places.to(rows.device), arrived)


def check_movable(tensors: Named) -> None:
    """Collective: refuse, before anything has moved, what the workers would not move alike."""

    def describe(rows: Tensor) -> str:
        if rows.requires_grad and not rows.is_leaf:
            return "computed"
        alias = min(name for name, other in tensors.items() if other is rows)
        states = [(name, state[name].shape[1:]) for state, name in _row_states(rows)]
        return repr((alias, rows.dtype, rows.shape[1:], _is_parameter(rows), states))

    current_worker().gradients.find_optimizers()
    if any(map(_row_states, tensors.values())):
        gc.collect()  # A discarded optimizer may linger on some workers and not on others.
    everyones = group.all_gather_json({name: describe(rows) for name, rows in tensors.items()})
    for name in sorted(set().union(*everyones)):
        kinds = {own.get(name) for own in everyones}
        if "computed" in kinds:
            raise HalographError(
                f"The shard's `{name}` is computed from a trainable tensor, and moving it would "
                "cut its gradient off. Keep that tensor in the shard, and compute this each step."
            )
        if len(kinds) > 1:
            raise HalographError(
                f"The shard's `{name}` cannot move: workers differ in whether they keep it, or in "
                "its type, width or optimizer state. Assign and train it alike on every worker."
            )


def _is_parameter(rows: Tensor) -> bool:
    """A frozen one counts too: an optimizer may hold it."""
    return rows.requires_grad or isinstance(rows, torch.nn.Parameter) or bool(_row_states(rows))


def _row_states(rows: Tensor) -> list[tuple[dict[str, Any], str]]:
    """Where optimizers keep something for each of these rows."""
    return [
        (state, name)
        for state in current_worker().gradients.optimizer_states(rows)
        for name, value in state.items()
        if isinstance(value, Tensor) and value.shape[:1] == rows.shape[:1]
    ]


def move_nodes(old: ShardAdjacency, new: ShardAdjacency, tensors: Named) -> Named:
    return _move_all(Move(new.owner[old.own.rows], old.owner[new.own.rows]), tensors)


def move_sets(old: ShardAdjacency, new: ShardAdjacency, tensors: dict[int, Tensor]) -> None:
    """In place, for tensors with a row for each own node of the set of that number."""
    for number in sorted(tensors):
        leaving, coming = (a.own.rows[a.store.is_of_set(number, a.own.rows)] for a in (old, new))
        tensors[number] = Move(new.owner[leaving], old.owner[coming])(tensors[number])


def move_edges(old: ShardAdjacency, new: ShardAdjacency, tensors: Named) -> Named:
    if not tensors:
        return {}
    destination = np.repeat(new.owner[old.own.rows], np.diff(old.own.indptr))
    origin = np.repeat(old.owner[new.own.rows], np.diff(new.own.indptr))
    return _move_all(Move(destination, origin), tensors)


def _move_all(move: Move, tensors: Named) -> Named:
    # One tensor may have two names.
    distinct = {id(tensors[name]): tensors[name] for name in sorted(tensors)}
    moved = {key: move(rows) for key, rows in distinct.items()}
    return {name: moved[id(rows)] for name, rows in tensors.items()}
