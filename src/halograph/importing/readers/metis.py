"""METIS graphs: a header, and then the neighbours of each node on a line, counted from 1."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.readers.matrix_market import declared_nodes, read_header
from halograph.importing.readers.protocol import NO_IDS, Edges, File
from halograph.importing.tables.dtypes import Where, to_indices, to_numbers
from halograph.importing.tables.ids import check_declared


def read(file: File) -> Iterator[Edges]:
    header, blocks = read_header(path := file.path, file.lines(), range(2, 5))
    nodes, pairs, code, constraints = [*header, *[0, 1][len(header) - 2 :]]
    if code not in (0, 1, 10, 11, 100, 101, 110, 111) or constraints > 1000:
        raise HalographError(f"{path}: {header} is no METIS header. If it is a table, rename it.")
    check_declared(path, nodes, pairs)
    per_node, per_edge = code // 100 + code // 10 % 10 * constraints, 1 + code % 10
    done = edges = 0
    for block in blocks:
        texts = pa.array(block.data.split(b"\n")[:-1], pa.large_binary()).cast(pa.large_string())
        texts = pc.ascii_trim_whitespace(texts)
        is_node = pc.invert(pc.starts_with(texts, "%")).to_numpy(zero_copy_only=False)
        texts, lines = texts.filter(is_node), block.first + np.flatnonzero(is_node)
        words = pc.ascii_split_whitespace(pc.if_else(pc.equal(texts, ""), None, texts))
        lengths = pc.list_value_length(words).fill_null(0).to_numpy()
        is_past = done + np.arange(len(lines)) >= nodes
        is_uneven = (lengths < per_node) | ((lengths - per_node) % per_edge > 0)
        if (bad := np.where(is_past, lengths > 0, is_uneven)).any():
            raise HalographError(
                f"{path}, line {lines[bad.argmax()]} does not fit the METIS header, which declares "
                f"{nodes:,} nodes with {per_node} numbers each and {per_edge} for each neighbour."
            )
        row = np.repeat(np.arange(len(lines)), lengths)
        nth = np.arange(len(row)) - (np.cumsum(lengths) - lengths)[row] - per_node
        items, places = pc.list_flatten(words), np.flatnonzero((nth >= 0) & (nth % per_edge == 0))
        where = _where(path, lines[row[places]])
        target = to_indices(items.take(places), where, 1, nodes)
        weight = to_numbers(items.take(places + 1), where) if per_edge == 2 else None
        yield Edges(pa.array(done + row[places] + 1), pa.array(target + 1), where, weight)
        done, edges = done + len(lines), edges + len(places)
    if edges != 2 * pairs or (per_node and done < nodes):  # Editors drop empty last lines.
        raise HalographError(
            f"{path} declares {nodes:,} nodes and {pairs:,} edges, each listed at both ends, but "
            f"lists {edges:,} neighbours on {done:,} lines. If it is no METIS file, rename it."
        )
    yield from declared_nodes(nodes)
    if per_node:
        yield Edges(NO_IDS, NO_IDS, str, notes=["The nodes' weights and sizes were left out."])


def _where(path: Path, lines: np.ndarray) -> Where:
    return lambda row: f"{path}, line {lines[row]}"
