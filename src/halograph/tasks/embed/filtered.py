"""Filtered ranks: each worker scores the entities that it owns, and the counts are added up."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.cluster.communicator import host_tensor
from halograph.models.scoring import KnowledgeModel
from halograph.splits.links import ends_of
from halograph.store.format import Store

QUERIES, CANDIDATES = 512, 8192  # Scored at a time.
_HELD_QUERIES = 128 * QUERIES  # On a card, for one pass over a table that may have to be uploaded.
_ROUNDINGS = 8
EDGES = 2**22  # Searched at a time.


class _Asked(NamedTuple):
    """Queries that are scored together."""

    query: Tensor  # [n, dim]
    true: Tensor  # [n, 1]: the answer's score
    known: scipy.sparse.coo_array  # [n, own entities]

    def count_rivals(self, model: KnowledgeModel, start: int, own: Tensor) -> Tensor:
        """[n]: how many of the entities `own`, from `start` on, beat the answer. A tie is half."""
        # Products of different shapes may round equal scores differently.
        kind, known = torch.finfo(self.true.dtype), self.known
        rounding = (_ROUNDINGS * kind.eps * self.true.abs()).clamp(min=kind.tiny)
        gaps = model.score_all(self.query, own).sub_(self.true)
        nans = 0 * gaps.sum(1)  # Keeps a NaN, whose sign is 0.
        signs = gaps.div_(rounding).trunc_().sign_()
        # A known answer, the true one included, is no rival.
        inside = (known.col >= start) & (known.col < start + len(own))
        signs[known.row[inside], known.col[inside] - start] = -1
        return nans + (signs.sum(1) + len(own)) / 2


class Queries:
    """Both directions of `triples` [3, n], with the answers that any split of the store knows."""

    def __init__(self, store: Store, triples: np.ndarray, relations: int) -> None:
        self.entity, self.relation, self.answer = with_inverses(triples, relations)
        keys, place = np.unique(self.entity * 2 * relations + self.relation, return_inverse=True)
        workers, rows, columns = group.num_workers(), [], []
        for first in range(0, store.num_edges, EDGES):
            edges = np.arange(first, min(first + EDGES, store.num_edges))
            entity, relation, answer = with_inverses(triples_at(store, edges), relations)
            asked = entity * 2 * relations + relation
            row = np.searchsorted(keys, asked).clip(max=len(keys) - 1)
            kept = (keys[row] == asked) & (answer % workers == group.rank())
            rows.append(row[kept])
            columns.append(answer[kept] // workers)
        row, column = np.concatenate(rows), np.concatenate(columns)
        shape = (len(keys), store.num_nodes // workers + 1)
        self._known = scipy.sparse.csr_array((np.ones(len(row), bool), (row, column)), shape)
        self._place = place

    def known(self, part: slice) -> scipy.sparse.coo_array:
        """[these queries, own entities]: their known answers."""
        return self._known[self._place[part]].tocoo()

    @torch.no_grad()
    def ranks(self, model: KnowledgeModel) -> np.ndarray:
        """Collective: [2n], from 1. Among equal scores the answer takes the middle rank."""
        held, found = QUERIES if group.device().type == "cpu" else _HELD_QUERIES, []
        for first in range(0, len(self.entity), held):
            firsts = range(first, min(first + held, len(self.entity)), QUERIES)
            parts = [self._ask(model, slice(at, at + QUERIES)) for at in firsts]
            count = sum(len(part.true) for part in parts)
            beaten = parts[0].true.new_zeros(count, dtype=torch.float64)
            for start, own in model.entities._own_blocks(CANDIDATES):
                beaten += torch.cat([part.count_rivals(model, start, own) for part in parts])
            found.append(group.all_reduce(beaten).cpu().numpy() + 1)
        ranks = np.concatenate(found)
        if np.isnan(ranks).any():
            raise HalographError("Training diverged: some scores are not numbers. Lower --lr.")
        return ranks

    def _ask(self, model: KnowledgeModel, part: slice) -> _Asked:
        entity, answer = model.entities(np.stack([self.entity[part], self.answer[part]]))
        query = model.query(entity, model.relations(self.relation[part]))
        true = model.score_all(query, answer).diagonal()[:, None].clone()
        return _Asked(query, true, self.known(part))


def popularity_ranks(store: Store, codes: np.ndarray, queries: Queries) -> np.ndarray:
    """Collective: [queries]. The baseline: an answer scores as often as training has it for that
    relation."""
    relations, workers, rank = store.num_types or 1, group.num_workers(), group.rank()
    owned = len(range(rank, store.num_nodes, workers))
    counts = scipy.sparse.csr_array((2 * relations, store.num_nodes // workers + 1), dtype=np.int64)
    for first in range(0, store.num_edges, EDGES):
        edges = first + np.flatnonzero(codes[first : first + EDGES] == 0)
        _, relation, answer = with_inverses(triples_at(store, edges), relations)
        own = answer % workers == rank
        places = (relation[own], answer[own] // workers)
        counts += scipy.sparse.csr_array((np.ones(own.sum(), np.int64), places), counts.shape)

    relation, answer = queries.relation, queries.answer
    own_true = counts[relation, answer // workers] * (answer % workers == rank)
    true = _summed(own_true).astype(np.int64)
    # One ascending array has each relation's counts in turn.
    span = store.num_edges + 1
    ordered = np.sort(np.arange(2 * relations).repeat(np.diff(counts.indptr)) * span + counts.data)
    low, high = (np.searchsorted(ordered, relation * span + true, way) for way in ("left", "right"))
    unseen = owned - np.diff(counts.indptr)[relation]
    beaten = counts.indptr[relation + 1] - high + np.where(true > 0, high - low, unseen) / 2
    for first in range(0, len(true), QUERIES):
        part = slice(first, first + QUERIES)
        if (known := queries.known(part)).nnz:
            gaps = counts[relation[part][known.row], known.col] - true[part][known.row]
            beaten[part] -= np.bincount(known.row, (np.sign(gaps) + 1) / 2, len(true[part]))
    return _summed(beaten) + 1


def _summed(numbers: np.ndarray) -> np.ndarray:
    return group.all_reduce(host_tensor(numbers.tolist())).numpy()


def triples_at(store: Store, edges: np.ndarray) -> np.ndarray:
    """[3, n]: the head, the relation and the tail of the edges at these positions."""
    (head, tail), types = ends_of(store, edges), store.edges("edge_type")
    return np.stack([head, np.zeros_like(edges) if types is None else types[edges], tail])


def with_inverses(triples: np.ndarray, relations: int) -> np.ndarray:
    """[3, 2n]: the triples, and then their inverses."""
    head, relation, tail = triples
    return np.hstack([triples, [tail, relation + relations, head]])
