"""Scores for a file of links or triples, which worker 0 reads a piece at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from halograph.cluster import group
from halograph.errors import HalographError
from halograph.readers.columns import Column, Where, plain_type
from halograph.readers.edges import Findings, IsNode, read_edges
from halograph.readers.files import read_parts
from halograph.readers.id_map import IdMap
from halograph.readers.options import ImportOptions
from halograph.readers.triples import read_triples
from halograph.sharded.parquet import write_tables
from halograph.tasks.predict.request import Links
from halograph.tasks.predict.spreadsheet import writer_for

_AT_ONCE = 2**15


def write_scores(
    links: Links,
    out: Path,
    ids: pa.Array,
    relations: pa.Array | None,
    score: Callable[[np.ndarray, np.ndarray], dict[str, Tensor]],
) -> int:
    """Collective. `score` makes columns of the nodes' numbers [2, n] and any relations' [n]."""
    pieces, count = _read(links, ids, relations), 0

    def tables() -> Iterator[pa.Table]:
        nonlocal count
        for numbers in group.read_on_first_worker(pieces, np.empty((3, 0), np.int64)):
            scores, count = score(numbers[:2], numbers[2]), count + numbers.shape[1]
            source, target = (ids.take(end) for end in numbers[:2])
            columns = {"source": source, "target": target}
            if relations is not None:
                columns = {"head": source, "relation": relations.take(numbers[2]), "tail": target}
            yield pa.table(columns | {name: rows.cpu().numpy() for name, rows in scores.items()})

    # A refusal must come before any worker is in the middle of writing.
    group.on_first_worker(lambda: sum(1 for _ in _read(links, ids, relations)))
    write_tables(out, tables(), writer_for(out))
    return count


def _read(links: Links, ids: pa.Array, relations: pa.Array | None) -> Iterator[np.ndarray]:
    """[3, n] each: sources, targets, and relations or zeros."""
    nodes, kinds, typed = IdMap(), IdMap(), relations is not None
    nodes.numbers(plain_type(ids), add=True)

    def is_node(word: str) -> bool:
        return nodes.numbers(pa.array([word], pa.large_string()), add=False)[0] >= 0

    options = replace(_options(links, typed, is_node), weight="", edge_split="")
    if relations is None:
        batches = read_edges(links.path, options, Findings(), is_node)
    else:
        kinds.numbers(plain_type(relations), add=True)
        batches = read_triples(links.path, options, Findings())
    edges = None
    for edges in batches:
        ends = [_known(nodes, column, edges.where, "node") for column in edges[:2]]
        third = _known(kinds, edges.types, edges.where, "relation") if typed else 0 * ends[0]
        yield from np.split(np.stack([*ends, third]), range(_AT_ONCE, len(third), _AT_ONCE), 1)
    if edges is None:
        raise HalographError(f"{links.path} has no links.")


def _options(links: Links, typed: bool, is_node: IsNode) -> ImportOptions:
    """Those given, or else the graph's, as far as the file's first row agrees with them."""
    options, like = links.options, links.like
    roles = ("source", "target", "edge_type")[: 2 + typed]
    if options.given(*roles, "header") or links.path.is_dir():
        return options
    if (part := next(read_parts(links.path, "links", encoding=options.encoding), None)) is None:
        return options
    row = part[0].names if part[0].named else part[0].row(0)
    names = {role: getattr(like, role) for role in roles}
    if all(name in row and not name.isdigit() for name in names.values()):
        return replace(options, **names)
    return replace(options, header=True) if like.header and not any(map(is_node, row)) else options


def _known(known: IdMap, column: Column, where: Where, noun: str) -> np.ndarray:
    if (numbers := known.numbers(column, add=False)).min() < 0:
        row = int(numbers.argmin())
        raise HalographError(f"{where(row)}: there is no {noun} {column[row].as_py()!r} to score.")
    return numbers
