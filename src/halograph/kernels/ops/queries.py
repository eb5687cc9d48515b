"""ComplEx's and DistMult's queries, with their true scores and their N3, in one pass.

    query[i] = entity[i] * relation[i]
    true[i]  = query[i] . entity[the row n / 2 away]
    cubes[i] = the sum of 2 |entity[i]|^3 + |relation[i]|^3

In ComplEx, each pair of numbers is one complex number in the first line and the last.
"""

import torch
from torch import Tensor

from halograph.kernels.check import Sample
from halograph.kernels.csr import sum_dtype
from halograph.kernels.registry import Operation, Variant


@Operation
def bilinear_queries(
    entity: Tensor, relation: Tensor, is_complex: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """[n, width] twice, to [n, width], [n] and [n]."""
    answer = entity.roll(len(entity) // 2, 0)
    if is_complex:
        entity, relation = (torch.complex(x[:, ::2], x[:, 1::2]) for x in (entity, relation))
    query, cubes = entity * relation, 2 * entity.abs().pow(3) + relation.abs().pow(3)
    query = torch.view_as_real(query).flatten(1) if is_complex else query
    return query, (query * answer).sum(1), cubes.sum(1)


def _variant(entity: Tensor, relation: Tensor, is_complex: bool) -> Variant:
    return entity.device, entity.dtype, entity.size(1) // (1 + is_complex), is_complex


@bilinear_queries.example(_variant, cases=[(False,), (True,)])
def _example(sample: Sample, is_complex: bool) -> tuple[Tensor, Tensor, bool]:
    shape, dtype = (10, sample.width * (1 + is_complex)), sum_dtype(sample.dtype)
    entity, relation = (sample.noise(*shape, dtype=dtype).requires_grad_() for _ in range(2))
    return entity, relation, is_complex
