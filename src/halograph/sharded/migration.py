"""Moving rows from one placement to the next."""

import numpy as np
import torch
from torch import Tensor

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.sharded import gradients
from halograph.sharded.adjacency import Adjacency
from halograph.sharded.exchange import Exchange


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
        """The moved rows. A trainable leaf stays the same object, with its gradient and state."""
        if not (rows.is_leaf and rows.requires_grad):
            return self._moved(rows)
        shape, grad, rows.grad = rows.shape, rows.grad, None
        with torch.no_grad():
            rows.set_(self._moved(rows))  # type: ignore[call-overload]
        if group.anywhere(grad is not None):
            rows.grad = self._moved(rows.new_zeros(shape) if grad is None else grad)
        for state in gradients.optimizer_states(rows):
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == shape:
                    state[name] = self._moved(value)
        return rows

    def _moved(self, rows: Tensor) -> Tensor:
        arrived = self._exchange(rows.detach().index_select(0, self._leaving.to(rows.device)))
        return torch.empty_like(arrived).index_copy_(0, self._places.to(rows.device), arrived)


def move_nodes(old: Adjacency, new: Adjacency, kept: dict[str, Tensor]) -> dict[str, Tensor]:
    names = group.all_gather_json(sorted(kept))
    if any(other != names[0] for other in names):
        odd = set().union(*names) - set(names[0]).intersection(*names)
        raise HalographError(
            f"Only some workers keep {sorted(odd)} in their shard, so those rows cannot move. "
            "Assign them on every worker."
        )
    return _move_all(Move(new.owner[old.own.rows], old.owner[new.own.rows]), kept)


def move_edges(old: Adjacency, new: Adjacency, kept: dict[str, Tensor]) -> dict[str, Tensor]:
    """`kept` must have the same names on every worker."""
    if not kept:
        return {}
    destination = np.repeat(new.owner[old.own.rows], np.diff(old.own.indptr))
    return _move_all(
        Move(destination, np.repeat(old.owner[new.own.rows], np.diff(new.own.indptr))), kept
    )


def _move_all(move: Move, kept: dict[str, Tensor]) -> dict[str, Tensor]:
    moved: dict[int, Tensor] = {}
    for name in sorted(kept):
        if id(kept[name]) not in moved:  # One tensor may have two names.
            moved[id(kept[name])] = move(kept[name])
    return {name: moved[id(rows)] for name, rows in kept.items()}
