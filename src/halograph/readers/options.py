"""What the user says about their files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from halograph.errors import HalographError

LabelKind = Literal["class", "multilabel", "regression"]


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The reading options of `halograph import`, by their names there. See docs/data.md."""

    nodes: Any = None  # A path, or a table in memory.
    label: str | None = None
    label_kind: str | None = None  # "class", "multilabel" or "regression"
    unlabelled: str | None = None
    features: str | None = None  # Column names with commas between; "" for none.
    split: str | None = None
    id: str | None = None
    source: str | None = None
    target: str | None = None
    weight: str | None = None  # "" for none.
    edge_type: str | None = None
    triples: bool = False
    undirected: bool = False
    header: bool | None = None
    unknown_nodes: str = "error"  # or "drop" or "add"
    decimal: str | None = None  # "." or ","
    scale: bool = False

    def __post_init__(self) -> None:
        choices = {
            "label_kind": (None, *get_args(LabelKind)),
            "unknown_nodes": ("error", "drop", "add"),
            "decimal": (None, ".", ","),
        }
        for name, allowed in choices.items():
            if (value := getattr(self, name)) not in allowed:
                names = ", ".join(repr(each) for each in allowed if each)
                raise HalographError(
                    f"--{name.replace('_', '-')} is one of {names}, not {value!r}."
                )

    @property
    def nodes_name(self) -> str:
        return str(self.nodes) if isinstance(self.nodes, Path) else "nodes"

    def given(self, *names: str) -> list[str]:
        """The flags of those among `names` that are not at their default."""
        values = {name: (getattr(self, name), getattr(ImportOptions, name)) for name in names}
        changed = [n for n, (a, b) in values.items() if (a is not None if b is None else a != b)]
        return [f"--{name.replace('_', '-')}" for name in changed]
