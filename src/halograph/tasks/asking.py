"""From a label table, or a set's own labels, to a run's `Questions`. It needs no torch."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from halograph.base.errors import HalographError
from halograph.importing import label_table
from halograph.importing.columns.labels import NodeLabels
from halograph.importing.label_copies import refuse_copies
from halograph.importing.options import ImportOptions
from halograph.importing.tables.names import nearest
from halograph.importing.tables.times import format_time, parse_time
from halograph.runs.settings import Settings
from halograph.sampling import requests
from halograph.sampling.requests import GraphMetadata, Reply, Source
from halograph.sampling.sampler import Sampler
from halograph.splits import keys
from halograph.splits import times as by_time
from halograph.splits.nodes import drawn_split, is_labelled
from halograph.store.format import SPLITS
from halograph.store.labels import Labels
from halograph.store.sets import ALWAYS, FOREVER, Sets, TimeKind
from halograph.tasks.questions import Questions, Seeds


class _Table(NamedTuple):
    """As a `LabelTable`."""

    nodes: np.ndarray  # [n]: indices in the set.
    times: np.ndarray | None
    split: np.ndarray | None
    labels: Callable[[int], tuple[NodeLabels, list[str]]]  # As the rows before a time show them.
    label: str | None
    notes: list[str]


def ask(source: Source, settings: Settings, reading: ImportOptions) -> Questions | None:
    """`reading` says how to read the label table. None for a plain store's own labels."""
    metadata, sets = source.metadata, source.metadata.sets
    if settings.spec.scores != "nodes":
        return None
    if sets.is_plain and settings.on is not None:
        raise HalographError("--on chooses among sets of nodes, and this graph has only one.")
    if settings.labels is not None:
        reading = replace(reading, nodes=reading.nodes or Path(settings.labels))
        reading = replace(reading, label=settings.label)
    elif sets.is_plain:
        if reading.split is not None:
            raise HalographError(
                "--split says how to read files, but the graph is a store already."
            )
        _check_untimed(settings)
        return None
    number = _choose_set(metadata, settings, reading)
    nodes, ids = sets.nodes[number], requests.ids_of_set(source, number)
    own = requests.rows_of_set(source, number)
    own_times = own["time"] if nodes.is_dated else None
    if settings.labels is None:
        table = _own_labels(source, number, own, nodes.has_split and reading.split != "")
    else:
        origin = source.store.origin if isinstance(source, Sampler) else metadata.origin
        column = label_table.id_column_of(origin, nodes.name)
        asked = label_table.AskedSet(nodes.name, ids, column, sets.time_kind, own_times)
        read = label_table.read_label_table(reading, asked)
        if isinstance(source, Sampler):
            refuse_copies(source.store, number, read)
        table = _Table(read.nodes, read.times, read.split, read.labels, read.label, read.notes)
    if table.times is None and own_times is not None:  # Labels of a dated table are of events.
        table = table._replace(times=own_times[table.nodes])
    if table.times is None:
        _check_untimed(settings)
        questions = _untimed(table, number, ids, settings)
    else:
        assert sets.time_kind is not None
        questions = _timed(table, number, ids, own, sets.time_kind, settings)
    in_union = nodes.first + questions.seeds.nodes.astype(np.int64)
    return replace(questions, seeds=replace(questions.seeds, nodes=in_union))


def as_answered(settings: Settings, source: Source, questions: Questions) -> Settings:
    """With the set and the label that were found."""
    sets = source.metadata.sets
    on = None if sets.is_plain else sets.nodes[questions.node_set].name
    return settings.changed(on=on, label=questions.label)


def describe(questions: Questions, sets: Sets) -> list[str]:
    """For the run's first lines."""
    kind, name = sets.time_kind, sets.nodes[questions.node_set].name
    what = [*filter(None, [questions.label, None if sets.is_plain else f"of {name}"])]
    lines = [f"Labels: {' '.join(what)}"]
    if kind is not None and questions.is_timed:
        seen = "before its row's" if questions.seeds.strict else "up to its"
        lines[0] += f"; each sees the graph as it was {seen} time"
        starts = {"validation": questions.valid_from, "test": questions.test_from}
        said = [f"{n} from {format_time(t, kind)}" for n, t in starts.items() if t is not None]
        lines += [f"Times: {', '.join(said)}"] if said else []
    elif kind is not None:
        lines.append(
            "Note: the labels have no times, so each prediction sees every row, however late. To "
            "hide the future, give --labels a table with a column of times."
        )
    return lines + [f"Note: {note}" for note in questions.notes]


def check_fitted_in_time(metadata: GraphMetadata, questions: Questions) -> None:
    """Refuse a store that was encoded for another period, and that samplers serve as it is."""
    kind, before, labels = metadata.sets.time_kind, questions.fitted_before, questions.labels
    if kind is None:
        return
    if metadata.origin.get("fitted_before", ALWAYS) > before:  # One from arrays fits nothing.
        problem = "columns were encoded with rows that validate or test, which would raise scores"
    elif labels.kind == "class" and (questions.y[questions.mask(0)] >= labels.width).any():
        problem = "classes are those of an earlier period, and some training rows have others"
    else:
        return
    time = None if before == FOREVER else format_time(before, kind)
    option = f"with --valid-from '{time}'" if time else "without `valid_from`"
    raise HalographError(
        f"The store's {problem}. Import the schema {option} and give the samplers that store, or "
        "train without --sampler."
    )


def _check_untimed(settings: Settings) -> None:
    if settings.valid_from is not None or settings.test_from is not None:
        raise HalographError(
            "--valid-from and --test-from need labels with times, in a graph with times. Name the "
            "tables' `time` in the schema, and give --labels a table with a column of times."
        )


def _choose_set(metadata: GraphMetadata, settings: Settings, reading: ImportOptions) -> int:
    sets, names = metadata.sets, metadata.sets.node_types
    if settings.on is not None and settings.on not in names:
        raise HalographError(
            f"--on {settings.on}: the graph has no such set of nodes.{nearest(settings.on, names)} "
            f"Its sets are {', '.join(names)}."
        )
    choices = names if settings.on is None else [settings.on]
    if settings.labels is None:
        choices = [name for name in choices if sets.nodes[names.index(name)].labels]
        if not choices:
            lacks = f"The set {settings.on} has" if settings.on else "The graph has"
            raise HalographError(
                f"{lacks} no labels to learn. Give a table of them with --labels FILE, or name a "
                "set's `label` in the schema."
            )
    elif len(choices) > 1:
        id_columns = {name: label_table.id_column_of(metadata.origin, name) for name in names}
        choices = label_table.sets_named_in(reading, id_columns) or names
    if len(choices) > 1:
        raise HalographError(
            f"The labels may be those of {', '.join(choices[:-1])} or {choices[-1]}. Say which "
            "with --on SET."
        )
    return names.index(choices[0])


def _own_labels(source: Source, number: int, own: Reply, has_split: bool) -> _Table:
    kind = source.metadata.sets.nodes[number].labels
    assert kind is not None
    values = source.ask(requests.Names(0, 0, number)).get("label_values")
    if values is None and kind.kind == "class":
        values = pa.array(np.arange(kind.width))
    found, split = NodeLabels(kind.kind, own["y"], values), own["split"] if has_split else None
    return _Table(np.arange(len(found.y)), None, split, lambda _: (found, []), None, [])


def _untimed(table: _Table, number: int, ids: pa.Array, settings: Settings) -> Questions:
    """With a row for every node of the set, so that those without a label get predictions."""
    found, notes = table.labels(FOREVER)
    gap = np.nan if found.y.dtype.kind == "f" else -1
    y = np.full((len(ids), *found.y.shape[1:]), gap, found.y.dtype)
    y[table.nodes] = found.y
    numbers, seed = keys.id_numbers(ids), settings.split_seed or 0
    if table.split is None:
        split = drawn_split(numbers, y, found.kind, seed)
    else:
        split = np.full(len(ids), -1, np.int8)
        split[table.nodes] = table.split
    if table.split is not None and _lacks_validation(split):
        rows = np.flatnonzero(split == 0)
        split[rows[drawn_split(numbers[rows], y[rows], found.kind, seed) == 1]] = 1
        notes = [*notes, "the split has no valid part, so a fifth of its train part validates."]
    return Questions(
        node_set=number,
        seeds=Seeds(np.arange(len(ids))),
        order=np.arange(len(ids)),
        y=y,
        split=split,
        origin="drawn" if table.split is None else "given",
        labels=Labels(found.kind, found.width),
        values=found.values,
        label=table.label,
        notes=[*table.notes, *notes],
    )


def _lacks_validation(split: np.ndarray) -> bool:
    """A split without a test asks to train on every label."""
    return bool((split == 2).any() and not (split == 1).any())


def _timed(
    table: _Table, number: int, ids: pa.Array, own: Reply, kind: TimeKind, settings: Settings
) -> Questions:
    assert table.times is not None
    times, notes = table.times, [*table.notes]
    valid_from, test_from = _given_times(settings, kind)
    if table.split is not None and valid_from is None and test_from is None:
        origin, split = "given", table.split
        if _lacks_validation(split):
            start, _ = by_time.boundaries(times[split == 0], None, FOREVER)
            split = np.where((split == 0) & (times >= start), 1, split)
            if start != FOREVER:
                notes.append("the split has no valid part, so its latest train rows validate.")
        valid_from, test_from, before = _times_of_split(times, split, kind)
    else:
        if table.split is not None:
            notes.append("the split is by --valid-from and --test-from, and not the labels' own.")
        if valid_from is None or test_from is None:
            found, _ = table.labels(FOREVER)
            known = times[is_labelled(found.y)]
            if valid_from is None and test_from is None and (known == known[:1]).all():
                table = table._replace(split=_drawn_by_node(table, found, ids, settings))
                return replace(_timed(table, number, ids, own, kind, settings), origin="drawn")
            valid_from, test_from = by_time.boundaries(known, valid_from, test_from)
        origin, split, before = "time", by_time.codes_of(times, valid_from, test_from), valid_from
        if not (split == 0).any():
            raise HalographError(
                f"No label is earlier than {format_time(valid_from, kind)}, so none is left to "
                f"train on. The first is of {format_time(int(times.min()), kind)}. Give a later "
                "--valid-from."
            )
    found, more = table.labels(before)
    is_own_time = (times == own["time"][table.nodes])[split == 0]
    return Questions(
        node_set=number,
        seeds=Seeds(table.nodes, times, strict=bool(is_own_time.all())),
        order=np.lexsort((own["key"][table.nodes], times)),
        y=found.y,
        split=np.where(is_labelled(found.y), split, -1).astype(np.int8),
        origin=origin,
        labels=Labels(found.kind, found.width),
        values=found.values,
        label=table.label,
        valid_from=None if valid_from == FOREVER else valid_from,
        test_from=None if test_from == FOREVER else test_from,
        fitted_before=before,
        notes=notes + more,
    )


def _given_times(settings: Settings, kind: TimeKind) -> tuple[int | None, int | None]:
    valid_from, test_from = (
        None if text is None else parse_time(text, kind, flag)
        for text, flag in [
            (settings.valid_from, "--valid-from"),
            (settings.test_from, "--test-from"),
        ]
    )
    if valid_from is not None and test_from is not None and test_from < valid_from:
        raise HalographError(
            f"--test-from {settings.test_from} is earlier than --valid-from {settings.valid_from}. "
            "The test comes last."
        )
    return valid_from, test_from


def _times_of_split(times: np.ndarray, split: np.ndarray, kind: TimeKind) -> tuple[int, int, int]:
    """When validation and the test begin, and the time before which encodings are fitted."""
    parts = {name: times[split == code] for code, name in enumerate(SPLITS)}
    for (name, earlier), (other, later) in combinations(parts.items(), 2):
        if len(earlier) and len(later) and later.min() < earlier.max():
            raise HalographError(
                f"The labels' split is not in order of time: {name} goes on until "
                f"{format_time(int(earlier.max()), kind)}, but {other} begins at "
                f"{format_time(int(later.min()), kind)}. The model would learn from the future of "
                "what it is scored on. Split by time, with --split '' or with --valid-from and "
                "--test-from."
            )
    valid_from, test_from = (int(parts[name].min(initial=FOREVER)) for name in SPLITS[1:])
    after_training = int(parts["train"].max(initial=ALWAYS)) + 1
    return valid_from, test_from, max(min(valid_from, test_from), after_training)


def _drawn_by_node(
    table: _Table, found: NodeLabels, ids: pa.Array, settings: Settings
) -> np.ndarray:
    """[n], for labels that are all of one time. A node's rows share a part."""
    nodes, first, inverse = np.unique(table.nodes, return_index=True, return_inverse=True)
    numbers = keys.id_numbers(ids)[nodes]
    return drawn_split(numbers, found.y[first], found.kind, settings.split_seed or 0)[inverse]
