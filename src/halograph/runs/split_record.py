"""A run's split on disk: the part of each node, pair and triple, by its key.

It also has those of all runs that this one started from, even if they have left the graph.
"""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from halograph.base.atomic import replacing
from halograph.runs import run_folder
from halograph.store.format import SPLITS

_CODE = 3  # An entry is a key whose last two bits are an index into SPLITS.
_PIECE = 2**20


class Items(NamedTuple):
    """A run of nodes or of edges. One whose code is no index into SPLITS is in no part."""

    first: int
    keys: np.ndarray
    codes: np.ndarray

    @property
    def in_a_part(self) -> np.ndarray:
        return np.asarray((self.codes >= 0) & (self.codes < len(SPLITS)))


@dataclass(frozen=True)
class SplitRecord:
    entries: np.ndarray  # Ascending int64s.
    seed: int
    has_triples: bool  # Whether its run learnt triples, which it then lists beside their pairs.
    is_migrated: bool  # Whether its run began before splits were stored.
    omits_edges: bool = False  # Whether its vectors saw edges that it has not as trained on.

    def codes_of(self, keys: np.ndarray) -> np.ndarray:
        """[keys]: each one's index into SPLITS, or -1 if it is new."""
        codes = np.full(len(keys), -1, np.int8)
        if len(self.entries):
            order = np.argsort(keys)  # A search in order stays in the cache.
            wanted = keys[order] & ~_CODE
            found = self.entries.take(np.searchsorted(self.entries, wanted), mode="clip")
            codes[order] = np.where(found & ~_CODE == wanted, found & _CODE, -1)
        return codes

    def write(self, path: Path) -> None:
        with replacing(path) as file:
            np.savez(file, **vars(self))

    @classmethod
    def read(cls, path: Path) -> "SplitRecord":
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # NumPy would parse a header before its checksum is known.
                    raise ValueError("its checksum differs")
            with np.load(path) as file:
                flags = {name: bool(file[name]) for name in file if name not in ("entries", "seed")}
                return cls(file["entries"], int(file["seed"]), **flags)
        except MemoryError:
            raise
        except FileNotFoundError:
            raise run_folder.damaged(path.parent, path.name, "is gone") from None
        except Exception:  # A damaged archive raises many kinds.
            raise run_folder.damaged(path.parent, path.name) from None


def entries_of(pieces: Iterable[Items], most: int, earlier: SplitRecord | None) -> np.ndarray:
    """Of up to `most` items, and the earlier ones. Once trained on, an item stays so for good."""
    count = 0 if earlier is None else len(earlier.entries)
    entries = np.empty(count + most, np.int64)
    if earlier is not None:
        entries[:count] = earlier.entries
    for items in pieces:
        new = (items.keys & ~_CODE | items.codes)[items.in_a_part]
        entries[count : count + len(new)], count = new, count + len(new)
    entries[:count].sort()
    kept = 0
    for first in range(0, count, _PIECE):  # In place, since there may be one for each edge.
        piece = entries[first : min(first + _PIECE, count)]
        before = entries[kept - 1] if kept else ~piece[0]
        new = piece[np.diff(piece & ~_CODE, prepend=before & ~_CODE) != 0]
        entries[kept : kept + len(new)], kept = new, kept + len(new)
    return entries[:kept]
