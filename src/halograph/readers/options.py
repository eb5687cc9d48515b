"""What the user says about their files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

LabelKind = Literal["class", "multilabel", "regression"]


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The reading options of `halograph import`, by their names there. See docs/data.md."""

    nodes: Path | None = None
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

    def given(self, *names: str) -> list[str]:
        """The flags of those among `names` that are not at their default."""
        changed = [name for name in names if getattr(self, name) != getattr(ImportOptions, name)]
        return [f"--{name.replace('_', '-')}" for name in changed]
