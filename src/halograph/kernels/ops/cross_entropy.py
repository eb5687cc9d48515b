"""Cross-entropy per row: log(sum(exp(logits[i]))) - logits[i, classes[i]]."""

import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.registry import Operation


@Operation
def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """[rows, width] and [rows] to [rows]."""
    return F.cross_entropy(logits, classes, reduction="none")
