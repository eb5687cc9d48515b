"""Knowledge graphs: files of head, relation and tail, alone or as train, valid and test."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from halograph.errors import HalographError
from halograph.readers.edges import Edges, Findings, read_end, split_of
from halograph.readers.files import read_parts
from halograph.readers.ids import as_integers, to_ids
from halograph.readers.names import list_names, plain_name
from halograph.readers.options import ImportOptions
from halograph.readers.splits import TRAIN, check_one_each, find_split, parts_by_name
from halograph.readers.table import Table

_ROLES = {
    "source": "head|subject|source|src|from|entity1|node1|h|s",
    "edge_type": "relation|predicate|type|edge|metaedge|rel|label|r|p",
    "target": "tail|object|target|dst|to|entity2|node2|t|o",
}
_ADVICE = "Name the columns with --source, --edge-type and --target"


def read_triples(path: Any, options: ImportOptions, found: Findings) -> Iterator[Edges]:
    """In a folder with a file that has `train` in its name, each file's name gives its split."""
    chosen = [options.source, options.edge_type, options.target]
    if options.weight or (any(chosen) and not all(chosen)):
        raise HalographError(f"Triples have three columns, and no weight. {_ADVICE}, or none.")
    files = _split_files(path, found)
    found.columns = {role: name for role, name in zip(_ROLES, chosen, strict=True) if name}
    is_first = True
    for file, part in files.items() or [(path, None)]:
        for first, rest in read_parts(file, "edges"):
            first, (head, relation, tail) = _name_columns(first, chosen, options.header)
            if is_first and (options.edge_split or not files):
                taken = (head, relation, tail)
                found.split = find_split(first, "--edge-split", options.edge_split, taken)
            is_first = False
            for table in filter(lambda table: len(table.data), first.followed_by(rest)):
                found.note(*table.notes)
                types = as_integers(to_ids(table.data[relation], table.where(relation), "relation"))
                split = None if options.edge_split == "" else split_of(table, found.split, part)
                yield Edges(
                    read_end(table, head), read_end(table, tail), table.place, None, types, split
                )


def _split_files(path: Any, found: Findings) -> dict[Path, int]:
    """Data sets keep lists of entities and the like beside their triples, which are left out."""
    named = parts_by_name(path)
    if TRAIN not in named.values():
        return {}
    files = {entry: part for part in range(3) for entry in named if named[entry] == part}
    check_one_each(files, "Move one away.")
    if others := [entry.name for entry in named if entry not in files]:
        found.note(f"Files left out: {list_names(others)}.")
    return files


def _name_columns(
    table: Table, chosen: list[str | None], header: bool | None
) -> tuple[Table, list[str]]:
    """The table without its header, and its columns of the head, the relation and the tail."""
    if all(chosen):
        by_number = header is False or all(str(name).isdigit() for name in chosen)
        table = table if table.named or (by_number and not header) else table.with_header()
        flags = ("--source", "--edge-type", "--target")
        names = [table.require(str(name), flag) for name, flag in zip(chosen, flags, strict=True)]
        return table, names
    if table.data.num_columns != 3:
        roles = _roles(table.names if table.named else table.row(0))
        if header is not False and sorted(filter(None, roles)) == sorted(_ROLES):
            table = table if table.named else table.with_header()
            return table, [table.names[roles.index(role)] for role in _ROLES]
        raise HalographError(
            f"{table.path} has {table.data.num_columns} columns, but a triple has a head, a "
            f"relation and a tail, with tabs between. {_ADVICE}."
        )
    first = table.names if table.named else table.row(0)
    roles = _roles(first) if header is not False or table.named else [""] * 3
    is_whole = set(roles) == set(_ROLES)
    has_header = table.named or header or is_whole
    # An entity may be called `s` and a relation `type`, but other such words hint at a header.
    if has_header:
        unclear = any(role not in ("", usual) for role, usual in zip(roles, _ROLES, strict=True))
    else:
        unclear = any(roles[end] and len(first[end]) > 1 for end in (0, 2))
    if unclear and not is_whole:
        raise HalographError(
            f"{table.path} starts with {list_names(first)}, which may be column names. {_ADVICE}, "
            "or add --no-header if that is a triple."
        )
    table = table.with_header() if has_header and not table.named else table
    if not is_whole:
        commented = _roles(table.commented_names)
        roles = commented if set(commented) == set(_ROLES) else list(_ROLES)
    return table, [table.names[roles.index(role)] for role in _ROLES]


def _roles(names: Sequence[str]) -> list[str]:
    patterns = {role: rf"({words})(id|name|type|entity|node)?" for role, words in _ROLES.items()}
    return [
        next(
            (role for role, usual in patterns.items() if re.fullmatch(usual, plain_name(name))), ""
        )
        for name in names
    ]
