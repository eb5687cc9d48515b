"""Scores for a file of links or triples, which worker 0 reads a piece at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
from torch import Tensor

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.readers.columns import Column, Where, plain_type
from halograph.readers.edges import Findings, read_edges
from halograph.readers.id_map import IdMap
from halograph.readers.triples import read_triples
from halograph.sharded.parquet import write_tables
from halograph.tasks.predict.request import Request
from halograph.tasks.predict.spreadsheet import writer_for

_AT_ONCE = 2**15


def write_scores(
    request: Request,
    ids: pa.Array,
    relations: pa.Array | None,
    score: Callable[[np.ndarray, np.ndarray], Tensor],
) -> int:
    """Collective. `score` takes the nodes' numbers [2, n] and any relations' [n]."""
    pieces, count = _read(request, ids, relations), 0

    def tables() -> Iterator[pa.Table]:
        nonlocal count
        for numbers in group.read_on_first_worker(pieces, np.empty((3, 0), np.int64)):
            scores, count = score(numbers[:2], numbers[2]).cpu(), count + numbers.shape[1]
            source, target = (ids.take(end) for end in numbers[:2])
            columns = {"source": source, "target": target}
            if relations is not None:
                columns = {"head": source, "relation": relations.take(numbers[2]), "tail": target}
            columns["score"] = scores.numpy()
            if request.summary["task"] == "link":
                columns["probability"] = scores.sigmoid().numpy()
            yield pa.table(columns)

    # A refusal must come before any worker is in the middle of writing.
    group.on_first_worker(lambda: sum(1 for _ in _read(request, ids, relations)))
    write_tables(request.out, tables(), writer_for(request.out))
    return count


def _read(request: Request, ids: pa.Array, relations: pa.Array | None) -> Iterator[np.ndarray]:
    """[3, n] each: sources, targets, and relations or zeros."""
    nodes, kinds = IdMap(), IdMap()
    nodes.numbers(plain_type(ids), add=True)
    if relations is None:

        def is_node(word: str) -> bool:
            return nodes.numbers(pa.array([word], pa.large_string()), add=False)[0] >= 0

        batches = read_edges(
            request.links, replace(request.options, weight=""), Findings(), is_node
        )
    else:
        kinds.numbers(plain_type(relations), add=True)
        batches = read_triples(request.links, request.options, Findings())
    edges = None
    for edges in batches:
        ends = [_known(nodes, column, edges.where, "node") for column in edges[:2]]
        typed = relations is not None
        third = _known(kinds, edges.types, edges.where, "relation") if typed else 0 * ends[0]
        yield from np.split(np.stack([*ends, third]), range(_AT_ONCE, len(third), _AT_ONCE), 1)
    if edges is None:
        raise HalographError(f"{request.links} has no links.")


def _known(known: IdMap, column: Column, where: Where, noun: str) -> np.ndarray:
    if (numbers := known.numbers(column, add=False)).min() < 0:
        row = int(numbers.argmin())
        raise HalographError(f"{where(row)}: there is no {noun} {column[row].as_py()!r} to score.")
    return numbers
