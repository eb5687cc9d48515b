"""The cross-entropy of queries that share their negatives. A query's own answer is none of them.

loss[i] = log(exp(true[i]) + the sum of exp(others[i])) - true[i]
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.csr import sum_dtype
from halograph.kernels.registry import Operation

ABSENT = -1e30  # The score of a negative that is the answer itself.


def is_answer(ids: Tensor, count: int) -> Tensor:
    """[count, k]. `ids` are the entities of `count` queries, each with its answer `count` / 2 away,
    and then k negatives."""
    return ids[:count].roll(count // 2)[:, None] == ids[count:]


@Operation
def sampled_softmax(true: Tensor, others: Tensor, ids: Tensor) -> Tensor:
    """[n], [n, k] and the `ids` [n + k] of `is_answer`, to [n]."""
    return F.softplus(others.masked_fill(is_answer(ids, len(true)), ABSENT).logsumexp(1) - true)


@sampled_softmax.example(lambda true, others, ids: (others.device, others.dtype, others.size(1)))
def _example(sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    dtype = sum_dtype(sample.dtype)
    true, others = sample.noise(10, dtype=dtype), sample.noise(10, sample.width, dtype=dtype)
    ids = torch.arange(10 + sample.width, device=sample.device) % (sample.width + 5)
    return true.requires_grad_(), others.requires_grad_(), ids
