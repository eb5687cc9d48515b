"""The split of a run from before splits were stored, drawn again as that release drew it."""

from collections.abc import Iterable
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from halograph.runs import run_folder, split_items
from halograph.runs.catalog import SplitUnit
from halograph.runs.snapshot import Snapshot
from halograph.runs.split_record import Items, SplitRecord, entries_of
from halograph.sampling.requests import Source
from halograph.sampling.sampler import Sampler
from halograph.splits import keys
from halograph.splits.nodes import Split
from halograph.splits.triples import triple_codes
from halograph.store.format import SPLITS, Store, is_store

_SHARES = (0.6, 0.2)  # Of the labelled nodes, for training and validation.


def redrawn(source: Source, scores: SplitUnit | None, seed: int) -> SplitRecord:
    """`source` has the run's own graph."""
    metadata, pieces = source.metadata, list[Iterable[Items]]()
    if scores == "triples":
        assert isinstance(source, Sampler)
        codes = triple_codes(source.store, seed)
        pieces += [split_items.triples(source.store, codes, as_pairs=way) for way in (True, False)]
    else:
        pieces.append(split_items.pairs(source, Split(seed) if scores == "edges" else None))
    if scores == "nodes":
        _, *columns = zip(*split_items.nodes(source, seed), strict=True)
        names, codes = map(np.concatenate, columns)
        if not metadata.has_split:
            drawn = np.random.default_rng(seed).permutation(np.flatnonzero(codes >= 0))
            cuts = np.rint(np.cumsum(_SHARES) * len(drawn)).astype(int)
            for code, part in enumerate(np.split(drawn, cuts)):
                codes[part] = code
        pieces.append([Items(0, names, codes)])
    entries = entries_of(chain(*pieces), metadata.num_nodes + 2 * metadata.num_edges, None)
    return SplitRecord(entries, seed, scores == "triples", is_migrated=True)


def of_finished_run(run: Snapshot, source: Source) -> SplitRecord | None:
    """None if it stored none, and its graph is neither `source`'s nor where it was."""
    summary = run.summary
    if summary.split is not None:
        return run.read(run_folder.SPLIT, SplitRecord.read)
    settings, theirs = summary.run_settings(), summary.graph["fingerprint"]
    can_list = settings.spec.scores != "triples" or isinstance(source, Sampler)
    if source.metadata.fingerprint == theirs and can_list:
        return redrawn(source, settings.spec.scores, settings.seed)
    path = summary.store and run.path / summary.store
    if path and is_store(path) and (store := Store(path)).fingerprint == theirs:
        store.verify()
        return redrawn(Sampler(store), settings.spec.scores, settings.seed)
    return None


def of_nodes_alone(run: Snapshot) -> SplitRecord:
    """Without its graph, a run still has the part of each node in its predictions."""
    pieces, settings = [], run.summary.run_settings()
    if settings.spec.scores == "nodes":
        table = run.read(run_folder.PREDICTIONS, partial(pq.read_table, columns=["id", "split"]))
        codes = pc.index_in(table["split"], pa.array(SPLITS)).fill_null(-1).to_numpy()
        pieces.append(Items(0, keys.id_keys(table["id"].combine_chunks()), codes))
    entries = entries_of(pieces, sum(len(items.keys) for items in pieces), None)
    return SplitRecord(entries, settings.seed, False, is_migrated=True, omits_edges=True)
