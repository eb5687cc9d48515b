"""Knowledge graphs: files of head, relation and tail, alone or as train, valid and test."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from halograph.errors import HalographError
from halograph.readers.edges import Edges, read_end
from halograph.readers.files import read_parts
from halograph.readers.ids import as_integers, join_ids, to_ids
from halograph.readers.table import Table, list_names, place_in_parts, plain_name

_ROLES = {
    "source": {"head", "subject", "source", "src", "from", "h", "s"},
    "edge_type": {"relation", "predicate", "type", "edgetype", "rel", "label", "r", "p"},
    "target": {"tail", "object", "target", "dst", "to", "t", "o"},
}
_SPLITS = {"train": 0, "valid": 1, "validation": 1, "val": 1, "dev": 1, "test": 2}


def read_triples(path: Path, header: bool | None) -> Edges:
    """In a folder with a file named train, each file's name gives its split."""
    files, notes = _split_files(path)
    parts = [(table, code) for file, code in files for table in read_parts(file)]
    named = [_name_columns(table, header) for table, _ in parts]
    ends = {role: [read_end(table, role) for table in named] for role in ("source", "target")}
    types = [
        as_integers(to_ids(t.data["edge_type"], t.where("relation"), "relation")) for t in named
    ]
    split = None
    if files[0][1] is not None:
        split = np.repeat([code for _, code in parts], [len(t.data) for t in named]).astype(np.int8)
    source, target = (join_ids(ends[role]) for role in ("source", "target"))
    return Edges(source, target, None, join_ids(types), place_in_parts(named), {}, notes, split)


def _split_files(path: Path) -> tuple[list[tuple[Path, int | None]], list[str]]:
    entries = sorted(path.glob("[!._]*")) if path.is_dir() else []
    codes = {entry: _SPLITS.get(entry.name.partition(".")[0].lower()) for entry in entries}
    if 0 not in codes.values():
        return [(path, None)], []
    files = [(entry, code) for code in range(3) for entry in entries if codes[entry] == code]
    for (one, code), (other, next_code) in pairwise(files):
        if code == next_code:
            raise HalographError(f"{one} and {other} hold the same split. Move one away.")
    others = [entry.name for entry, code in codes.items() if code is None]
    return list(files), [f"Files left out: {list_names(others)}."] if others else []


def _name_columns(table: Table, header: bool | None) -> Table:
    """With the columns `source`, `edge_type` and `target`."""
    if table.data.num_columns != 3:
        raise HalographError(
            f"{table.path} has {table.data.num_columns} columns, but a triple has a head, a "
            "relation and a tail. Separate them with tabs, or choose the columns with --source, "
            "--edge-type and --target."
        )
    first = table.names if table.named else table.row(0)
    roles = [next((r for r, usual in _ROLES.items() if plain_name(n) in usual), "") for n in first]
    is_header = set(roles) == set(_ROLES) and header is not False
    if not table.named and (is_header or header):
        table = table.with_header()
    if (
        not is_header
        and any(roles[i] not in ("", role) for i, role in enumerate(_ROLES))
        and table.named
    ):
        raise HalographError(
            f"{table.path} has the columns {list_names(first)}. Choose them with --source, "
            "--edge-type and --target."
        )
    return replace(table, data=table.data.rename_columns(roles if is_header else list(_ROLES)))
