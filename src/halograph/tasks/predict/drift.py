"""Whether a run can be applied to a graph: it must fit the model, and resemble what that learnt on.

`reading` is the `origin` of the run's store, which the summary keeps.
"""

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from halograph.base.errors import HalographError
from halograph.importing.columns.encodings import from_json
from halograph.importing.tables.ids import join_ids
from halograph.importing.tables.names import list_names
from halograph.models.catalog import MODELS
from halograph.runs import run_folder
from halograph.runs.snapshot import Snapshot
from halograph.runs.summary import Summary
from halograph.store.format import Store
from halograph.store.summary import is_directed

_LEAST_SHARE = 0.5  # Of the run's edges per node, and of its known values in a column.
AGAIN = "Give predict the graph's files, and it reads them as the run did."


def check_fits(store: Store, summary: Summary) -> None:
    """Refuse a graph whose inputs do not mean what the run's did."""
    model, settings, x = summary.model, summary.settings, store.nodes("x")
    wanted = model["arguments"]["in_channels"] - (settings.get("embed_dim") or 0)
    if (width := 0 if x is None else x.shape[1]) != wanted:
        raise HalographError(
            f"The run takes {wanted:,} features, but this graph has {width:,}. {AGAIN}"
        )
    ours, theirs = (
        origin.get("feature_columns") for origin in (store.origin, summary.reading or {})
    )
    if ours and theirs and [*ours] != [*theirs]:
        raise HalographError(
            f"The run's features are {list_names([*theirs])}, not {list_names([*ours])}. {AGAIN}"
        )
    reads = MODELS[settings["model"]].edge_input
    if reads and model.get(reads) and store.edges(reads) is None:
        raise HalographError(f"The run's graph has an {reads}, and the other has none. {AGAIN}")
    # A summary without the setting is from before sage read weights.
    ignores = settings.get("weight", "" if settings["model"] == "sage" else None) == ""
    if reads and store.edges(reads) is not None and not (model.get(reads) or ignores):
        raise HalographError(f"This graph has an {reads}, and the other has none. {AGAIN}")


def find_drift(store: Store, run: Snapshot, own: Store | None) -> Iterator[str]:
    """What makes predictions on `store` meaningless. `own` is the run's store, if that is here."""
    summary, before, reading = run.summary, run.summary.graph, run.summary.reading or {}
    has_ids = run_folder.PREDICTIONS if run.has(run_folder.PREDICTIONS) else run_folder.EMBEDDINGS
    run_ids = cache(partial(run.ids, has_ids))
    yield from _emptied_columns(store, before["nodes"], reading)
    changed = [e.column for e in from_json(reading.get("encodings", [])) if e != e.as_given()]
    if changed and "encodings" not in store.origin:
        yield (
            f"The run scaled the columns {list_names(changed)}, and this graph's features came as "
            f"an array, which may not be scaled so. {AGAIN}"
        )
    now, then = store.num_edges / store.num_nodes, before["edges"] / before["nodes"]
    may_be_directed = not store.origin.get("undirected")
    was_undirected = reading.get("undirected") or (may_be_directed and own and not is_directed(own))
    one_way = not summary.model.get("both_ways")  # Otherwise the messages are the same.
    if one_way and may_be_directed and was_undirected and is_directed(store):
        yield (
            "In the run's graph each edge had its reverse, and in this one some have none. "
            "Import it with --undirected."
        )
    elif (
        one_way and not (may_be_directed or reading.get("undirected")) and own and is_directed(own)
    ):
        yield "The run's graph was directed, and this one is not. Leave out --undirected."
    elif now < _LEAST_SHARE * then:
        yield (
            f"This graph has {store.num_edges:,} edges, or {now:.3g} a node, and the run's had "
            f"{before['edges']:,}, or {then:.3g}. Give all edges, and not only the newest."
        )
    if (added := added_nodes(store.origin)) and store.nodes("x") is not None:
        listed = run_ids()[: before["nodes"] - added_nodes(reading)]
        if len(stripped := _among(store.ids()[-added:], listed)):
            yield (
                f"The node table lacks {len(stripped):,} nodes that had features in the run, such "
                f"as {stripped[0].as_py()!r}, and they would get zeros. Give their rows."
            )
    if summary.settings.get("embed_dim"):
        new = store.num_nodes - len(_among(store.ids(), run_ids()))
        if new > _LEAST_SHARE * store.num_nodes:
            yield (
                f"The run learnt a vector for each of its nodes, and {new:,} of these "
                f"{store.num_nodes:,} are new. Check the ids, or train again with --warm-start."
            )


def describe_gaps(store: Store) -> list[str]:
    """The values that the model must do without."""
    kinds = {"missing": "Missing values", "unseen": "Categories that the run never saw"}
    return [
        f"{words}: {sum(counts.values()):,}, in {list_names([*counts])}."
        for kind, words in kinds.items()
        if (counts := store.origin.get(kind))
    ]


def _emptied_columns(store: Store, run_nodes: int, reading: dict[str, Any]) -> Iterator[str]:
    """All in one sentence, since a table may have thousands."""
    rows, run_rows = store.num_nodes - added_nodes(store.origin), run_nodes - added_nodes(reading)
    ours, theirs = missing_values(store.origin) or {}, missing_values(reading)
    unseen, said = store.origin.get("unseen", {}), []
    for encoding in from_json(store.origin.get("encodings", [])):
        name, width = encoding.column, encoding.cell_size
        empty, new = ours.get(name, 0), unseen.get(name, 0)
        share = 1 - (empty + new) / (rows * width)
        lacked = (theirs or {}).get(name, 0) + reading.get("unseen", {}).get(name, 0)
        earlier = 0 if theirs is None else 1 - lacked / (run_rows * width)
        if not share or share < _LEAST_SHARE * earlier:
            lacks = [f"is empty in {empty // width:,}"] * bool(empty)
            lacks += [f"has a category that the run never saw in {new:,}"] * bool(new)
            said.append(f"{name!r} {' and '.join(lacks)} of {rows:,} rows")
    if said:
        more = f"; and so on for {len(said) - 5:,} more" if len(said) > 5 else ""
        yield f"The column {'; '.join(said[:5])}{more}. Fill in values as the run's table had them."


def _among(ids: pa.Array, known: pa.Array) -> pa.Array:
    both = join_ids([ids, known])  # One new id that is a word turns all into strings.
    return ids.filter(pc.is_in(both[: len(ids)], both[len(ids) :].combine_chunks()))


def missing_values(origin: dict[str, Any]) -> dict[str, int] | None:
    """Gaps by column. None: it has some, and is from before they were recorded so."""
    if "missing" in origin:
        return dict(origin["missing"])
    return None if any(note.startswith("Gaps filled") for note in origin.get("notes", [])) else {}


def added_nodes(origin: dict[str, Any]) -> int:
    """The last nodes, which only edges named. Earlier stores say how many in a note alone."""
    if "added_nodes" in origin:
        return int(origin["added_nodes"])
    noted = re.search(r"Nodes added from the edges\D*([\d,]+)", " ".join(origin.get("notes", [])))
    return int(noted[1].replace(",", "")) if noted else 0
