"""A table as users exchange it: `.npy` by row, and Parquet by id."""

import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from halograph.base.atomic import replacing
from halograph.base.errors import HalographError
from halograph.cluster import group
from halograph.embedding import streams
from halograph.embedding.groups import Groups
from halograph.embedding.storage import block_rows
from halograph.importing.tables.ids import first_repeat, join_ids
from halograph.sharded.parquet import as_they_are, write_tables
from halograph.store.graph import Graph

if TYPE_CHECKING:
    from halograph.embedding.table import ShardedEmbedding


def export(table: "ShardedEmbedding", path: str | os.PathLike[str], ids: Any) -> None:
    path = Path(path).expanduser()
    if path.suffix not in (".npy", ".parquet"):
        raise HalographError(f"A table is written to a .npy or a .parquet file, not to {path}.")
    if path.suffix == ".parquet":
        write_tables(path, as_tables(table, as_ids(table, ids)))
    else:
        streams.write_npy(table, table._weight, lambda: replacing(path))


def as_tables(table: "ShardedEmbedding", ids: pa.Array) -> Iterator[pa.Table]:
    """Collective. Only worker 0's have rows."""
    first = 0
    for rows in streams.read_out(table, table._weight):
        yield pa.table({"id": ids.slice(first, len(rows)), **as_they_are(embedding=rows)})
        first += len(rows)


def warm_start(
    table: "ShardedEmbedding",
    path: str | os.PathLike[str],
    names: pa.Array,
    column: str = "embedding",
    first_row: int = 0,
) -> int:
    """`names` are the ids of the table's rows from `first_row` on."""
    path, width = Path(path).expanduser(), table.embedding_dim
    matched = group.on_first_worker(lambda: _match(path, names))
    read = partial(_read_blocks, path, column, block_rows(table._weight), width, matched)
    group.on_first_worker(lambda: deque(read(), 0))  # A bad vector must leave the table as it is.
    nothing = (torch.empty(0, width), np.empty(0, np.int64))
    table._forget_prefetched()
    table.zero_grad()
    for rows, places in group.read_on_first_worker(read(), nothing):
        wanted = np.flatnonzero(places >= 0)
        groups = Groups(table._owners.keys(first_row + places[wanted]))
        exchange, keys = table._owners.send(groups.keys)
        rows = exchange(rows[torch.from_numpy(wanted[groups.order])].to(table._weight.dtype))
        own = torch.from_numpy(table._owners.places(keys)).to(table._weight.device)
        for piece in table._storage.pieces(len(own)):
            table._weight[own[piece]] = rows[piece].to(own.device)
    return group.broadcast_json(0 if matched is None else int((matched >= 0).sum()))


def as_ids(table: "ShardedEmbedding", ids: Any) -> pa.Array:
    if isinstance(ids, Graph):
        ids = ids._store.ids()
    elif not isinstance(ids, pa.Array):
        given, ids = ids, np.arange(table.num_embeddings) if ids is None else ids
        try:
            ids = pa.array(ids.cpu().numpy() if isinstance(ids, torch.Tensor) else ids)
        except (pa.ArrowException, TypeError):
            raise HalographError("A table's ids must be all integers, or all strings.") from None
        if given is not None and (ids.null_count or first_repeat(ids)):
            raise HalographError("Each row of a table needs an id of its own.")
    if len(ids) != table.num_embeddings:
        raise HalographError(
            f"The table has {table.num_embeddings:,} rows, but got {len(ids):,} ids."
        )
    return ids


def _match(path: Path, ids: pa.Array) -> np.ndarray:
    """The table's row for each of the file's, or -1."""
    try:
        with pq.ParquetFile(path) as file:
            if not {"id", "embedding"} <= set(file.schema_arrow.names):
                raise HalographError(f"{path} needs the columns `id` and `embedding`.")
            theirs = file.read(["id"])["id"]
        # One new id that is a word turns all of a graph's ids into strings.
        both = join_ids([_widened(theirs), _widened(ids)])
    except (OSError, pa.ArrowException) as error:
        raise HalographError(f"Cannot read vectors from {path}: {error}") from None
    theirs, ids = both[: len(theirs)].combine_chunks(), both[len(theirs) :].combine_chunks()
    if repeat := first_repeat(theirs):
        raise HalographError(f"{path} has the id {theirs[repeat[0]].as_py()!r} twice.")
    places = pc.index_in(theirs, ids).fill_null(-1).to_numpy().astype(np.int64)
    if not (places >= 0).any():
        raise HalographError(f"{path} has none of these ids, such as {ids[0].as_py()!r}.")
    return places


def _widened(ids: Any) -> Any:
    return ids if pa.types.is_integer(ids.type) else ids.cast(pa.large_string())


def _read_blocks(
    path: Path, column: str, step: int, width: int, places: Any
) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
    first = 0
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(step, columns=[column]):
                values = batch[0].cast(pa.list_(pa.float64(), width)).flatten()
                rows = values.to_numpy(zero_copy_only=False, writable=True).reshape(
                    len(batch), width
                )
                if not np.isfinite(rows).all():
                    raise ValueError("some are missing or infinite")
                yield torch.from_numpy(rows), places[first : first + len(batch)]
                first += len(batch)
    except (IndexError, OSError, ValueError, pa.ArrowException) as error:
        raise HalographError(
            f"Each `{column}` of {path} must be {width} numbers, as wide as the table: {error}"
        ) from None
