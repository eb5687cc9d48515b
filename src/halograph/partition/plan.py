"""Plans: how one worker's rows of a sparse product get what other workers hold.

An entry (i, j) is cut when row i and column j have different owners. The row's owner then asks
for a message. That is either x[j] itself, or a partial sum: all that the other worker's columns
add to row i. So a product takes three local ones,

    sent = send @ x                          # on the columns' owner
    y = local @ x + remote @ received        # on the rows' owner

and its transpose takes the same three, transposed and in reverse. A worker's `send` matrix is
made of the `requests` that the others address to it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_bipartite_matching

UNIT = -1  # In place of an entry's number: the value is one.


class Pattern(NamedTuple):
    """A sparse matrix without its values, by rows."""

    indptr: np.ndarray  # [rows + 1]
    columns: np.ndarray  # [entries]


@dataclass(frozen=True)
class Plan:
    local: Pattern  # [own rows, own columns]: the entries that are not cut, in their order
    remote: Pattern  # [own rows, messages]
    requests: Pattern  # [messages, all columns], grouped by the worker asked
    remote_entries: np.ndarray  # Whose value each entry of `remote` takes, or UNIT.
    request_entries: np.ndarray  # Likewise.
    counts: list[int]  # Messages from each worker.


def make_plan(own: Pattern, owner: np.ndarray, rank: int, num_workers: int) -> Plan:
    """Plan for the rows `own` [own rows, all columns], given each column's `owner`."""
    mine = owner == rank
    is_local = mine[own.columns]
    cut = np.flatnonzero(~is_local)
    local = own
    if not mine.all():
        own_index = (np.cumsum(mine) - 1).astype(own.columns.dtype)
        kept = own.indptr - np.searchsorted(cut, own.indptr)
        local = Pattern(kept, own_index[own.columns[is_local]])

    rows, columns = np.searchsorted(own.indptr, cut, side="right") - 1, own.columns[cut]
    peers = owner[columns].astype(np.int64)
    summed = choose_partial_sums(rows, columns, peers)
    span = len(owner) + len(own.indptr)
    keys = peers * span + np.where(summed, len(owner) + rows, columns)
    keys, first, message = np.unique(keys, return_index=True, return_inverse=True)

    # Each entry stands once, with its value. A message's first entry also lends it a unit entry
    # on the other side: to fetch the row, or to add the partial sum.
    is_first = np.zeros(len(cut), bool)
    is_first[first] = True
    here, there = np.flatnonzero(~summed | is_first), np.flatnonzero(summed | is_first)
    there = there[np.argsort(message[there], kind="stable")]
    return Plan(
        local=local,
        remote=Pattern(np.searchsorted(rows[here], np.arange(len(own.indptr))), message[here]),
        requests=Pattern(np.searchsorted(message[there], np.arange(len(keys) + 1)), columns[there]),
        remote_entries=np.where(summed[here], UNIT, cut[here]),
        request_entries=np.where(summed[there], cut[there], UNIT),
        counts=np.bincount(keys // span, minlength=num_workers).tolist(),
    )


def choose_partial_sums(rows: np.ndarray, columns: np.ndarray, peers: np.ndarray) -> np.ndarray:
    """[cut entries]: which to serve by a partial sum, so that messages are fewest.

    Possible messages are the vertices of a bipartite graph whose edges are the cut entries. By
    Kőnig's theorem, a maximum matching gives a minimum vertex cover: the columns that alternating
    paths from unmatched columns do not reach, and the partial sums that they do.
    """
    if len(rows) == 0:
        return np.zeros(0, bool)
    left = np.unique(columns, return_inverse=True)[1]
    right = np.unique(peers * (rows.max() + 1) + rows, return_inverse=True)[1]
    cut = scipy.sparse.csr_matrix((np.ones(len(rows), bool), (left, right)))
    mate = maximum_bipartite_matching(cut, perm_type="row")  # of each right vertex, or -1

    # Two steps of a path lead from a column to the mate of one of its partial sums.
    root = cut.shape[0]
    unmatched = np.setdiff1d(np.arange(root), mate)
    steps = mate[right] >= 0
    tails = np.concatenate([left[steps], np.full(len(unmatched), root)])
    heads = np.concatenate([mate[right[steps]], unmatched])
    paths = scipy.sparse.csr_matrix((np.ones(len(tails)), (tails, heads)), (root + 1, root + 1))
    reached = np.zeros(root + 1, bool)
    reached[breadth_first_order(paths, root, return_predecessors=False)] = True
    return reached[left]
