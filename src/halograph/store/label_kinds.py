"""The kinds of label that a store can hold. It needs no NumPy, so that `--help` is quick."""

from typing import Literal

LabelKind = Literal["class", "multilabel", "regression"]
