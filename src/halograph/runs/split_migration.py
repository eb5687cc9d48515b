"""The split of a run from before splits were stored, drawn again as that release drew it."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from halograph.runs import run_folder, split_items
from halograph.runs.embed_settings import EmbedSettings
from halograph.runs.snapshot import Snapshot
from halograph.runs.split_record import Items, SplitRecord, entries_of
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.splits import keys
from halograph.splits.nodes import Split
from halograph.splits.triples import triple_codes
from halograph.store.format import SPLITS, Store, is_store

_SHARES = (0.6, 0.2)  # Of the labelled nodes, for training and validation.


def redrawn(source: Source, task: str, seed: int) -> SplitRecord:
    """`source` has the run's own graph. `task` is node, link, triples or walks."""
    metadata, pieces = source.metadata, list[Iterable[Items]]()
    if task == "triples":
        assert isinstance(source, Sampler)
        codes = triple_codes(source.store, seed)
        pieces += [split_items.triples(source.store, codes, as_pairs=way) for way in (True, False)]
    else:
        pieces.append(split_items.pairs(source, Split(seed) if task == "link" else None))
    if task == "node":
        _, *columns = zip(*split_items.nodes(source, seed), strict=True)
        names, codes = map(np.concatenate, columns)
        if not metadata.has_split:
            drawn = np.random.default_rng(seed).permutation(np.flatnonzero(codes >= 0))
            cuts = np.rint(np.cumsum(_SHARES) * len(drawn)).astype(int)
            for code, part in enumerate(np.split(drawn, cuts)):
                codes[part] = code
        pieces.append([Items(0, names, codes)])
    entries = entries_of(chain(*pieces), metadata.num_nodes + 2 * metadata.num_edges, None)
    return SplitRecord(entries, seed, task == "triples", is_migrated=True)


def of_finished_run(run: Snapshot, source: Source) -> SplitRecord | None:
    """None if the run's graph is neither `source`'s nor where it was."""
    summary = run.summary
    task, settings, theirs = summary["task"], summary["settings"], summary["graph"]["fingerprint"]
    if task == "embed":
        task = "walks" if EmbedSettings(model=settings["model"]).walks else "triples"
    # Triples cannot be listed by a remote sampler.
    if source.metadata.fingerprint == theirs and (task != "triples" or isinstance(source, Sampler)):
        return redrawn(source, task, settings["seed"])
    path = summary["store"] and run.path / summary["store"]
    if path and is_store(path) and (store := Store(path)).fingerprint == theirs:
        store.verify()
        return redrawn(Sampler(store), task, settings["seed"])
    return None


def of_nodes_alone(run: Snapshot) -> SplitRecord:
    """Without its graph, a run still has the part of each node in its predictions."""
    pieces, summary = [], run.summary
    if summary["task"] == "node":
        with run.file(run_folder.PREDICTIONS) as path:
            try:
                table = pq.read_table(path, columns=["id", "split"])
            except (OSError, pa.ArrowException):
                raise run_folder.damaged(run.path, path.name) from None
        codes = pc.index_in(table["split"], pa.array(SPLITS)).fill_null(-1).to_numpy()
        pieces.append(Items(0, keys.id_keys(table["id"].combine_chunks()), codes))
    entries = entries_of(pieces, sum(len(items.keys) for items in pieces), None)
    return SplitRecord(entries, summary["settings"]["seed"], False, is_migrated=True)
