"""Which nodes train, validate and test, and how a split of nodes or edges is named."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.kernels.draws.hashing import key_of
from halograph.splits import keys
from halograph.store.format import SPLITS, Store
from halograph.store.labels import LabelKind

_HELD_OUT = 0.2  # Of the labelled nodes, for validation and again for the test.


@dataclass(frozen=True)
class Split:
    """The store's split, or else the one drawn from `seed`, with some items `moved` elsewhere.

    Items are nodes in the user's order, or edges in the store's. It is small and hashable, so
    that a request can carry it and a sampler can keep what it makes of it.
    """

    seed: int = 0
    moved: bytes = field(default=b"", repr=False)  # int64s: 4 x the item + its index into SPLITS.

    @classmethod
    def moving(cls, seed: int, items: np.ndarray, codes: np.ndarray) -> "Split":
        return cls(seed, (4 * items + codes).astype("<i8").tobytes())

    def moves(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The items, of so many, and their codes."""
        items, codes = np.divmod(np.frombuffer(self.moved, "<i8", len(self.moved) // 8), 4)
        if ((items < 0) | (items >= count) | (codes >= len(SPLITS))).any():
            raise HalographError("The split moves an item that does not exist.")
        return items, codes


def is_labelled(y: np.ndarray) -> np.ndarray:
    """[n], for y [n] or [n, width]."""
    known = ~np.isnan(y) if y.dtype.kind == "f" else y >= 0
    return known if known.ndim == 1 else np.asarray(known.all(axis=1))


def labelled_nodes(store: Store, number: int = 0) -> np.ndarray:
    """[a set's nodes], in store order. Without labels, any node may be split."""
    y = store.of_nodes(number, "y")
    return np.ones(store.sets.nodes[number].count, bool) if y is None else is_labelled(y)


def split_of(store: Store, seed: int, number: int = 0) -> np.ndarray:
    """[a set's nodes], in store order: the store's split, or else one drawn from `seed`."""
    if (given := store.of_nodes(number, "split")) is not None:
        return given
    own, y = store.sets.nodes[number], store.of_nodes(number, "y")
    index = store.n_id[(own.first <= store.n_id) & (store.n_id < own.first + own.count)] - own.first
    numbers = keys.id_numbers(store.ids(number))[index]
    if y is None or own.labels is None:
        return drawn_split(numbers, np.zeros(own.count, np.int8), "class", seed)
    return drawn_split(numbers, y, own.labels.kind, seed)


def drawn_split(id_numbers: np.ndarray, y: np.ndarray, kind: LabelKind, seed: int) -> np.ndarray:
    """[n]: an index into SPLITS for each labelled row of y, and -1 for the others.

    Each class is ranked by a hash of the ids and cut by itself, so the order of the rows plays no
    part, and a class of three nodes or more is in every part.
    """
    nodes = np.flatnonzero(is_labelled(y))
    nodes = nodes[np.argsort(keys.mixed(key_of(seed, "node split"), id_numbers[nodes]))]
    # Classes are numbered as they first appear now, since their own numbers may follow the rows.
    classes = pa.array(_classes(y, kind, nodes)).dictionary_encode().indices.to_numpy()
    counts = np.bincount(classes)
    # Rounding the running sum keeps the totals right with many small classes.
    share = np.diff(np.rint(_HELD_OUT * np.cumsum(counts)).astype(np.int64), prepend=0)
    test = np.minimum(share.clip(1), counts - 1)
    valid = np.minimum(test, counts - 1 - test)
    sizes = np.stack([counts - valid - test, valid, test], 1)
    split = np.full(len(y), -1, np.int8)
    codes = np.tile(np.arange(len(SPLITS), dtype=np.int8), len(counts))
    split[nodes[np.argsort(classes, kind="stable")]] = codes.repeat(sizes.ravel())
    return split


def _classes(y: np.ndarray, kind: LabelKind, nodes: np.ndarray) -> np.ndarray:
    """[nodes]: what each is stratified by. Of several labels, that is its rarest."""
    if kind == "regression":
        return np.zeros(len(nodes), np.int8)
    if y.ndim == 1:
        return np.asarray(y[nodes])
    has = (y > 0)[nodes]
    by_rarity = np.argsort(has.sum(0), kind="stable")
    return np.where(has.any(1), has[:, by_rarity].argmax(1), -1)
