"""A store that was imported by itself has its own means and categories. This gives it the run's.

`reading` is the `origin` of the run's store, which the summary keeps.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from halograph.errors import HalographError
from halograph.readers.encodings import Encoding, Gaps, Numbers, Text, from_json
from halograph.readers.names import list_names
from halograph.readers.scratch import pieces
from halograph.store.format import Store
from halograph.store.graph import Graph
from halograph.store.write import write_with_features
from halograph.tasks.predict.fit import AGAIN, added_nodes, missing_values


def is_encoded_otherwise(store: Store, reading: dict[str, Any]) -> bool:
    ours, theirs = (from_json(origin.get("encodings", [])) for origin in (store.origin, reading))
    return bool(ours and theirs) and ours != theirs


def recode(store: Store, reading: dict[str, Any], folder: Path) -> Graph:
    """A store in `folder` that shares all but its features with `store`."""
    ours = {each.column: each for each in from_json(store.origin["encodings"])}
    theirs = from_json(reading["encodings"])
    if lacking := [each.column for each in theirs if each.column not in ours]:
        raise HalographError(f"This graph lacks the run's features {list_names(lacking)}. {AGAIN}")
    for wanted in theirs:
        if not _can_recode(ours[wanted.column], wanted, store.origin):
            raise HalographError(
                f"The column {wanted.column!r} is not encoded as the run's. {AGAIN}"
            )
    x, gaps = store.nodes("x"), Gaps()
    assert x is not None
    bounds = np.cumsum([each.width for each in ours.values()])[:-1]

    def recoded() -> Iterator[np.ndarray]:
        for part, n_id in pieces(x, store.n_id):
            listed = n_id < store.num_nodes - added_nodes(store.origin)  # The others have zeros.
            new = np.zeros((len(part), sum(each.width for each in theirs)), np.float32)
            blocks = dict(zip(ours, np.hsplit(part[listed], bounds), strict=True))
            if listed.any():
                found = [_recoded(blocks[e.column], ours[e.column], e, gaps) for e in theirs]
                new[listed] = np.hstack(found)
            yield new

    def origin() -> dict[str, Any]:
        own = {name: reading[name] for name in ("encodings", "feature_columns")}
        missing = {
            k: n
            for k, n in (missing_values(store.origin) or {}).items()
            if k in own["feature_columns"]
        }
        return store.origin | own | {"missing": missing, "unseen": dict(+gaps.unseen)}

    store.verify()
    folder.mkdir()
    write_with_features(folder, store, recoded(), sum(each.width for each in theirs), origin)
    return Graph(folder)


def _is_same(own: Encoding, wanted: Encoding) -> bool:
    return replace(own, flags_gaps=wanted.flags_gaps) == wanted


def _can_recode(own: Encoding, wanted: Encoding, origin: dict[str, Any]) -> bool:
    """Whether its features still show all that the run's encoding asks for."""
    missing = missing_values(origin)
    hides_gaps = (missing is None or own.column in missing) and not own.flags_gaps
    if _is_same(own, wanted):
        return not (hides_gaps and wanted.flags_gaps)
    if own.kind != wanted.kind or isinstance(own, Text) or own.cell_size != wanted.cell_size:
        return False
    return own.column not in origin.get("unseen", {}) and not (
        hides_gaps and isinstance(own, Numbers)
    )


def _recoded(x: np.ndarray, own: Encoding, wanted: Encoding, gaps: Gaps) -> np.ndarray:
    if _is_same(own, wanted):
        return np.pad(x, [(0, 0), (0, 1)])[:, : wanted.width]
    return wanted.encode(own.decode(x), lambda _: f"The column {own.column!r}", gaps)
