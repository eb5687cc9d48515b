"""Keyed dropout: a row's mask depends on its key, and not on the worker that holds it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels.ops import dropout
from halograph.spread.keys import next_key
from halograph.spread.strides import contiguous
from halograph.spread.tensor import Function, Spread, rule

_SELU_FLOOR = -1.7580993408473766  # What SELU gives for minus infinity.


@rule(F.dropout, F.alpha_dropout)
def of_elements(
    func: Function, input: Spread, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not 0 <= p <= 1 or not input.is_floating_point():
        return NotImplemented
    if not training or p == 0:
        return input
    if func is F.alpha_dropout:
        is_kept = _dropped(input, torch.ones_like(input.local), p) != 0
        scale = 0.0 if p == 1 else ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        out = (input.local.where(is_kept, _SELU_FLOOR) - p * _SELU_FLOOR) * scale
    else:
        out = _dropped(input, input.local, p)
    return input.copy_(input.like(out)) if inplace else input.like(out)


@rule(torch.dropout, torch.dropout_)
def by_torch(func: Function, input: Spread, p: float, train: bool) -> Tensor:
    return of_elements(F.dropout, input, p, train, inplace=func is torch.dropout_)


@rule(F.dropout1d)
def of_channels(
    func: Function, input: Spread, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """[nodes, features] loses whole nodes."""
    if input.dim() not in (2, 3) or input.axis == input.dim() - 1:
        return NotImplemented
    ones = input.like(input.local.new_ones((*input.local.shape[:-1], 1)))
    if (mask := of_elements(F.dropout, ones, p, training)) is NotImplemented:
        return NotImplemented
    return input.mul_(mask) if inplace else input * mask


def _dropped(x: Spread, local: Tensor, p: float) -> Tensor:
    """`local` has the shape of x's."""
    ids = x.rows.keys.to(local.device)
    if local.dim() == 2 and x.axis == 0:
        return dropout.dropout(local, ids, next_key(), p)
    moved = local.movedim(x.axis, 0)
    rows = moved.reshape(len(moved), math.prod(moved.shape[1:]))
    out = dropout.dropout(rows, ids, next_key(), p).view(moved.shape)
    return contiguous(out.movedim(0, x.axis), x.axis)
