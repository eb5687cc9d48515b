"""The triple scores' queries [n, dim], from the rows of n entities and of their relations."""

import torch
from torch import Tensor


def transe(entity: Tensor, relation: Tensor) -> Tensor:
    return entity + relation


def distmult(entity: Tensor, relation: Tensor) -> Tensor:
    return entity * relation


def complex_product(entity: Tensor, relation: Tensor) -> Tensor:
    return torch.view_as_real(as_complex(entity) * as_complex(relation)).flatten(1)


def rotate(entity: Tensor, angles: Tensor) -> Tensor:
    rotation = torch.complex(angles.cos(), angles.sin())
    return torch.view_as_real(as_complex(entity) * rotation).flatten(1)


def as_complex(rows: Tensor) -> Tensor:
    return torch.view_as_complex(rows.unflatten(1, (-1, 2)))
