"""Which columns hold a set's ids, where a schema leaves it open."""

from collections.abc import Collection
from dataclasses import replace

from halograph.base.errors import HalographError
from halograph.importing.edges.rows import read_edge_rows
from halograph.importing.options import ImportOptions
from halograph.importing.readers.formats import format_of
from halograph.importing.schema.model import EdgeSection, NodeSection, Schema
from halograph.importing.tables import names
from halograph.importing.tables.names import list_names, plain_name
from halograph.importing.tables.table import Table


def id_column(section: NodeSection, header: Table, schema: Schema) -> str | None:
    """None if the rows are events, which nothing names."""
    if not section.has_id:
        return None
    if (chosen := section.options.id) is not None:
        return header.require(chosen, "--id") if chosen else header.names[0]
    pointers = _pointers(section.name, schema)
    for usual in (names.ID, _id_names(section.name), {*map(plain_name, pointers)}):
        free = [name for name in header.names if section.keys.get(name) != section.name]
        if found := [name for name in free if plain_name(name) in usual]:
            if len(found) > 1:
                raise HalographError(
                    f"{header.path} has the columns {list_names(found)}. Choose one with --id."
                )
            return found[0]
    if pointers:
        raise HalographError(
            f"keys or edges name its rows, but no column of {header.path} is named as ids are. "
            f"Choose one of {list_names(header.names)} with --id."
        )
    return None


def with_ends(section: EdgeSection, id_columns: dict[str, str]) -> ImportOptions:
    """Its options, with the columns that are named for its two sets. Their order says nothing."""
    options, file = section.options, section.file
    ends = {"source": section.source_set, "target": section.target_set}
    if section.source_set == section.target_set or (file.is_file() and format_of(file).edges):
        return options
    header = options.header is not False
    tables = read_edge_rows(file, replace(options, header=header), lambda _: False)
    if (start := next(tables, None)) is None:
        return options
    found = {}
    for end, name in ends.items():
        usual = _id_names(name) | {plain_name(id_columns.get(name, name))} - names.ID
        columns = [each for each in start[0].names if plain_name(each) in usual | _stems(name)]
        if getattr(options, end) is None and len(columns) == 1:
            found[end] = columns[0]
    return replace(options, **found)  # type: ignore[arg-type]


def _pointers(name: str, schema: Schema) -> Collection[str]:
    """The columns that name this set's rows. Those that are yet to be found are named for it."""
    found = [column for each in schema.nodes for column, to in each.keys.items() if to == name]
    for each in schema.edges:
        ends = (each.source_set, each.options.source), (each.target_set, each.options.target)
        found += [column or name for to, column in ends if to == name]
    return found


def _stems(name: str) -> set[str]:
    """The name, and what its singular may be."""
    name = plain_name(name)
    singular = name.removesuffix("ies") + "y" if name.endswith("ies") else name.removesuffix("es")
    return {name, singular, name.removesuffix("s")}


def _id_names(name: str) -> set[str]:
    return {stem + ending for stem in _stems(name) for ending in ("id", "key")}
