"""The table of a run's learnt inputs: a row for each node of a plain graph, and of a typed one for
each node of the model's `learnt` sets, one set after the other."""

import pyarrow as pa
import torch
from torch import Tensor

from halograph.embedding.table import ShardedEmbedding
from halograph.models.node_model import NodeModel, attach_vectors, vectors_of
from halograph.models.typed import TypedArchitecture
from halograph.models.vector_names import vector_names
from halograph.sampling.requests import Source, ids_of_set
from halograph.sharded.relations import Relations
from halograph.store.sets import Sets

_PLAIN_STD = 0.1


def add_vectors(
    model: NodeModel,
    sets: Sets,
    width: int | None,
    *,
    dtype: torch.dtype,
    storage: str = "auto",
    std: float | None = None,
) -> ShardedEmbedding | None:
    """Collective: give the model its table, if it has one. A typed model knows its own `width`.

    A typed graph's rows start at zero, so that new nodes change no other node's start.
    """
    architecture, rows, start = model.architecture, sets.node_ptr[-1], _PLAIN_STD
    if isinstance(architecture, TypedArchitecture):
        learnt = [sets.nodes[n] for n in architecture.learnt_sets]
        rows, start = sum(each.count for each in learnt), 0.0
        width = architecture.in_channels[learnt[0].name] if rows else None
    if not width:
        return None
    start = start if std is None else std
    table = ShardedEmbedding(rows, width, storage=storage, std=start, dtype=dtype)
    attach_vectors(model, table)
    return table


def vector_ids(model: NodeModel, source: Source) -> pa.Array:
    """One for each row of the table. On a typed graph it is the text SET/ID."""
    architecture = model.architecture
    if not isinstance(architecture, TypedArchitecture):
        return ids_of_set(source, 0)
    names = architecture.node_types
    return pa.concat_arrays(
        [vector_names(names[n], ids_of_set(source, n)) for n in architecture.learnt_sets]
    )


def vectors_by_set(model: NodeModel, relations: Relations) -> dict[int, Tensor]:
    """Collective, in one look-up: [inputs, width] for each of a typed model's learnt sets.

    Until the model has its table, as while it is calibrated, they are zeros.
    """
    architecture = model.architecture
    assert isinstance(architecture, TypedArchitecture)
    if not (learnt := architecture.learnt_sets):
        return {}
    first, parts, weight = 0, list[Tensor](), next(model.parameters())
    for n in learnt:
        parts.append(relations.inputs[n].index + first)
        first += relations.sets.nodes[n].count
    rows, counts = torch.cat(parts), [*map(len, parts)]
    if (table := vectors_of(model)) is None:
        width = architecture.in_channels[architecture.node_types[learnt[0]]]
        vectors = weight.new_zeros((len(rows), width), requires_grad=True)
    else:
        vectors = table(rows).to(weight.dtype)
    return dict(zip(learnt, vectors.split(counts), strict=True))
