"""Which nodes train, validate and test."""

import numpy as np

from halograph.store.format import Store

_SHARES = (0.6, 0.2)  # Of the labelled nodes, for training and validation, if no split is given.


def labelled_nodes(store: Store) -> np.ndarray:
    """[all nodes], in store order. Without labels, any node may be split."""
    y = store.nodes("y")
    if y is None:
        return np.ones(store.num_nodes, bool)
    known = ~np.isnan(y) if y.dtype.kind == "f" else y >= 0
    return known if known.ndim == 1 else np.asarray(known.all(axis=1))


def split_of(store: Store, seed: int) -> np.ndarray:
    """[all nodes], in store order: the store's split, or else one drawn from `seed`."""
    if (given := store.nodes("split")) is not None:
        return given
    labelled = labelled_nodes(store)
    # Drawn in the user's order, so that blocks play no part.
    positions = store.position
    drawn = np.random.default_rng(seed).permutation(positions[labelled[positions]])
    split = np.full(store.num_nodes, -1, np.int8)
    for code, part in enumerate(
        np.split(drawn, np.rint(np.cumsum(_SHARES) * len(drawn)).astype(int))
    ):
        split[part] = code
    return split
