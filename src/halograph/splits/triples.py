"""Which triples train, validate and test a knowledge-graph model."""

import numpy as np

from halograph.kernels.jit import kernel
from halograph.splits import keys, links
from halograph.store.format import Store


def triple_codes(store: Store, seed: int) -> np.ndarray:
    """[edges]: an index into SPLITS, or -1. They are drawn by pair, inverses together."""
    given = store.edges("edge_split")
    return links.link_codes(store, seed).clip(0) if given is None else given.copy()


def drop_copies(store: Store, codes: np.ndarray) -> None:
    """Take each triple that is also held out from the training triples among `codes` [edges]."""
    _drop_copies(store.indptr, store.source, _relations(store), store.num_types or 1, codes)


def needed_in_training(store: Store, codes: np.ndarray, movable: np.ndarray) -> np.ndarray:
    """Those of the held-out edges `movable` that give every entity and relation a training triple.

    Each that lacks one gets the pair with the least key, whatever the order of the rows.
    """
    ends, relations = links.ends_of(store, movable), _relations(store)
    pairs = keys.pair_keys(keys.id_keys(store.ids())[ends])
    has_entity = links.training_roles(store, codes)[store.position] > 0
    has_relation = np.zeros(store.num_types or 1, bool)
    has_relation[relations[codes == 0]] = True
    chosen = []
    for owners, has in ((ends, has_entity), (relations[movable], has_relation)):
        lacks, least = ~has[owners], np.full(len(has), np.iinfo(np.int64).max)
        np.minimum.at(least, owners[lacks], np.broadcast_to(pairs, owners.shape)[lacks])
        chosen.append(least[~has])
    return movable[np.isin(pairs, np.concatenate(chosen))]


def _relations(store: Store) -> np.ndarray:
    types = store.edges("edge_type")
    return np.zeros(store.num_edges, np.int8) if types is None else types


@kernel
def _drop_copies(
    indptr: np.ndarray, source: np.ndarray, relations: np.ndarray, count: int, codes: np.ndarray
) -> None:
    held_out_in = np.full(count, -1)  # The last run of edges between two nodes to hold each out.
    for node in range(len(indptr) - 1):
        first = indptr[node]
        for last in range(first, indptr[node + 1]):
            if codes[last] > 0:
                held_out_in[relations[last]] = first
            if last + 1 == indptr[node + 1] or source[last + 1] != source[last]:
                for edge in range(first, last + 1):
                    if codes[edge] == 0 and held_out_in[relations[edge]] == first:
                        codes[edge] = -1
                first = last + 1
