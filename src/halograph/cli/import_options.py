"""The options that say how to read a graph's files, for each command that imports."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class LabelKindChoice(StrEnum):
    CLASS = "class"
    MULTILABEL = "multilabel"
    REGRESSION = "regression"


class UnknownNodesChoice(StrEnum):
    ERROR = "error"
    DROP = "drop"
    ADD = "add"


def _option(name: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=text, metavar=metavar, rich_help_panel="Reading files")


def _column(name: str, text: str) -> Any:
    return _option(name, text, "COLUMN")


# Each alias is named after its field of ImportOptions, and has the same default.
Nodes = Annotated[
    Path | None, _option("--nodes", "Node table: ids, features, labels and split.", "FILE")
]
Label = Annotated[str | None, _column("--label", "Node column to predict.")]
LabelKind = Annotated[
    LabelKindChoice | None,
    _option("--label-kind", "By default floats are regression, lists multilabel, the rest class."),
]
Unlabelled = Annotated[
    str | None, _option("--unlabelled", "A label that means none, such as -1.", "VALUE")
]
Features = Annotated[
    str | None,
    _option("--features", "Feature columns, with commas. By default all that suit.", "COLUMNS"),
]
Split = Annotated[
    str | None,
    _column("--split", "Node column with train, valid or test; or which of a data set's splits."),
]
Id = Annotated[str | None, _column("--id", "Node column with the ids.")]
Source = Annotated[str | None, _column("--source", "Edge column with the source ids.")]
Target = Annotated[str | None, _column("--target", "Edge column with the target ids.")]
Weight = Annotated[str | None, _column("--weight", "Edge column with the weights.")]
EdgeType = Annotated[str | None, _column("--edge-type", "Edge column with the relations.")]
Triples = Annotated[
    bool, _option("--triples", "Head, relation and tail; or a folder with train, valid and test.")
]
Undirected = Annotated[bool, _option("--undirected", "Give each pair one edge each way.")]
Header = Annotated[
    bool | None,
    _option("--header/--no-header", "Whether a text file of edges starts with column names."),
]
UnknownNodes = Annotated[
    UnknownNodesChoice,
    _option("--unknown-nodes", "For an edge to a node that the node table lacks."),
]
Decimal = Annotated[
    str | None, _option("--decimal", "The decimal mark, where a file leaves it open.", ".|,")
]
Scale = Annotated[bool, _option("--scale", "Give numeric features mean 0 and variance 1.")]
