"""What a store's labels mean. It needs no NumPy, so that `--help` is quick."""

from dataclasses import dataclass
from typing import Literal

LabelKind = Literal["class", "multilabel", "regression"]


@dataclass(frozen=True)
class Labels:
    """`width` counts the classes, the labels or the regression targets."""

    kind: LabelKind
    width: int
