"""A schema's text, with a comment on whatever was guessed."""

import json
import os
import re
import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from halograph.importing.drafting.keys import Key, find_ids, find_keys, singular
from halograph.importing.drafting.tables import Sampled, tables_in
from halograph.importing.drafting.times import Time, find_time
from halograph.importing.tables.names import ROW_NUMBER, WEIGHT, name_words, plain_name

DOUBT = "# CHECK:"
_LABELS = {"label", "labels", "target"}
_OUTCOMES = {"fraud", "fraudulent", "churn", "churned", "defaulted", "converted"}
_LABEL_TABLES = {"label", "labels", "task", "target", "targets", "submission"}
_PARTS = {"train", "training", "val", "valid", "validation", "test"}


@dataclass(frozen=True)
class _Findings:
    table: Sampled
    file: str
    id: str | None
    id_doubt: str
    keys: dict[str, Key]
    time: Time
    is_named: bool  # By a key of another table.

    @property
    def targets(self) -> dict[str, str]:
        return {name: key.target for name, key in self.keys.items() if key.target is not None}

    @property
    def others(self) -> list[str]:
        """The columns without a role."""
        taken = {self.id, self.time.column, *self.targets}
        return [n for n in self.table.names if n not in taken and plain_name(n) not in ROW_NUMBER]

    @property
    def holds_labels(self) -> bool:
        """As nodes, its rows would show the answers to the model."""
        if len(self.targets) > 1 or self.is_named:
            return False
        # But task_comments may be about a table of tasks.
        of_targets = {singular(word) for name in self.targets.values() for word in name_words(name)}
        words = {word for word in name_words(self.table.name) if singular(word) not in of_targets}
        is_narrow = len(self.others) <= 2
        if words & _LABEL_TABLES:
            return bool(self.targets) or (is_narrow and self.label is not None)
        has_split = words <= _PARTS or "split" in map(plain_name, self.others)
        has_roles = has_split or self.others == [self.label]
        return bool(self.targets and self.id is None and is_narrow and words and has_roles)

    @property
    def label(self) -> str | None:
        """As a feature, it would give the answer away."""
        surveys = [self.table.columns[n] for n in self.others if n in self.table.columns]
        named = [s for s in surveys if s.plain_name in _LABELS and (s.is_numeric or s.repeats)]
        named += [s for s in surveys if _OUTCOMES & {*s.name_words[-1:]} and s.distinct == 2]
        lists = [n for n in self.others if n not in self.table.columns and plain_name(n) in _LABELS]
        return next(iter([s.name for s in named if s.distinct > 1] + lists), None)

    @property
    def holds_edges(self) -> bool:
        """With more columns its rows are nodes, whose features every model reads."""
        is_bare = all(plain_name(name) in WEIGHT for name in self.others)
        return self.id is None and len(self.targets) == 2 and is_bare


def draft(folder: Path, beside: Path | None, encoding: str | None = None) -> str:
    """Its paths are relative to the folder `beside`, or else absolute."""
    tables, problems = tables_in(folder, encoding)
    ids = find_ids(tables)
    keys = find_keys({table: column for table, (column, _) in ids.items()})
    targets = {t: {key.target for key in keys[t].values()} - {None, t.name} for t in tables}
    are_named = {name for each in targets.values() for name in each}

    def time_of(table: Sampled, by_numbers: bool) -> Time:
        is_leaf = bool(targets[table]) and table.name not in are_named
        return find_time(table, ids[table][0], is_leaf=is_leaf, by_numbers=by_numbers)

    times = {table: time_of(table, False) for table in tables}
    if not any(time.column for time in times.values()):
        times |= {table: time for table in tables if (time := time_of(table, True)).column}
    for table in tables:
        keys[table].pop(times[table].column or "", None)
    found = [
        _Findings(t, _file(t.path, beside), *ids[t], keys[t], times[t], t.name in are_named)
        for t in tables
    ]

    graph = [each for each in found if not each.holds_labels]
    dated = {each.table.name for each in graph if each.time.column}
    sections = [
        [f"# A draft. Read each line that starts with {DOUBT[2:-1]}, and correct what is wrong."]
    ]
    sections += [[f"encoding = {_quoted(encoding)}"]] if encoding else []
    sections += [[*_node_section(each, dated)] for each in graph if not each.holds_edges]
    named = dict.fromkeys(target for each in graph for target in each.targets.values())
    listed = {each.table.name for each in graph if not each.holds_edges}
    sections += [[f"[nodes.{_key(name)}]"] for name in named if name not in listed]
    sections += [[*_edge_section(each, dated)] for each in graph if each.holds_edges]
    sections += [[*_label_comment(each)] for each in found if each.holds_labels]
    sections += [[*_doubts(f"a file was left out. {problem}")] for problem in problems]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _node_section(found: _Findings, dated: set[str]) -> Iterator[str]:
    yield f"[nodes.{_key(found.table.name)}]"
    yield f"file = {_quoted(found.file)}"
    yield from _doubts(found.id_doubt)
    yield f"id = {'false' if found.id is None else _quoted(found.id)}"
    yield from _time_lines(found, dated)
    yield from _doubts(*(key.doubt for key in found.keys.values()))
    if pairs := [f"{_key(name)} = {_quoted(to)}" for name, to in found.targets.items()]:
        yield f"keys = {{ {', '.join(pairs)} }}"
    if any(key.has_strays for key in found.keys.values()):
        yield 'unknown_nodes = "drop"'
    if not (found.targets or found.is_named):
        yield from _doubts("no key joins it to another table")
    if found.label is not None:
        yield from _doubts(f"by its name {found.label!r} is a label, and so no feature")
        yield f"label = {_quoted(found.label)}"


def _edge_section(found: _Findings, dated: set[str]) -> Iterator[str]:
    (source, source_set), (target, target_set) = found.targets.items()
    yield f"[edges.{_key(found.table.name)}]"
    yield f"file = {_quoted(found.file)}"
    yield from _doubts(*(key.doubt for key in found.keys.values()))
    roles = {"from": source_set, "to": target_set, "source": source, "target": target}
    yield from (f"{role} = {_quoted(name)}" for role, name in roles.items())
    yield from _time_lines(found, dated)
    if any(key.has_strays for key in found.keys.values()):
        yield 'unknown_nodes = "drop"'


def _time_lines(found: _Findings, dated: set[str]) -> Iterator[str]:
    yield from _doubts(found.time.doubt)
    if found.time.column is not None:
        yield f"time = {_quoted(found.time.column)}"
        if found.time.is_unix:
            yield f'column = {{ {_key(found.time.column)} = "date" }}'
    elif parents := [name for name in found.targets.values() if name in dated]:
        yield from _doubts(
            f"it has no time, so a row counts as known once its row of {parents[0]!r} is"
        )
    elif dated and found.targets:
        yield from _doubts("it has no time, so every prediction will see all its rows")


def _label_comment(found: _Findings) -> Iterator[str]:
    table = found.table
    yield from _doubts(f"{table.path.name!r} seems to hold labels, so it is no part of the graph")
    others = [n for n in found.others if plain_name(n) != "split" and n not in table.dates]
    if label := found.label or next(iter(others), None):
        target = next(iter(found.targets.values()), "SET")
        options = ["--labels", str(table.path), "--on", target, "--label", label]
        yield f"#   Train with: {_one_line(shlex.join(options))}"


def _doubts(*doubts: str) -> Iterator[str]:
    wrapper = textwrap.TextWrapper(100, f"{DOUBT} ", "#   ", break_long_words=False)
    for doubt in filter(None, doubts):
        yield from wrapper.wrap(f"{_one_line(doubt).rstrip('.')}.")


def _one_line(text: str) -> str:
    """So that no name in a comment can end it."""
    return "".join(character if character.isprintable() else " " for character in text)


def _file(path: Path, beside: Path | None) -> str:
    whole = path.parent.resolve() / path.name
    return str(whole) if beside is None else os.path.relpath(whole, beside.resolve())


def _quoted(text: str) -> str:
    """JSON's strings are TOML's, but for one character."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _quoted(name)
