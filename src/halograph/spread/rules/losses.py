"""torch's losses. Each worker takes those of its own rows, and one all-reduce joins them.

`torch.nn.functional` hands its leading tensors on by position, and all options by name.
"""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.spread.operands import broadcast, common_rows, local_rows, shared
from halograph.spread.rules.reductions import total, wide
from halograph.spread.tensor import Function, Spread, gathered, named, rule

# Their weight has the shape of their input. The first two divide a mean by its sum.
_WEIGHED_ALIKE = (F.mse_loss, F.l1_loss, F.huber_loss)


def _is_known(reduction: str, options: dict[str, Any], *others: str) -> bool:
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    return reduction in ("none", "sum", "mean", *others) and not is_legacy


def _reduced(losses: Tensor, reduction: str, divisor: Tensor | int) -> Tensor:
    """Collective. A mean's `divisor` is the whole number, or else this worker's part of it."""
    own = losses.sum(dtype=wide(losses.dtype))
    if reduction == "sum":
        return total(own).to(losses.dtype)
    if isinstance(divisor, int):
        return (total(own) / divisor).to(losses.dtype)
    joint, count = total(torch.stack([own.double(), divisor.double()]))
    return (joint / (count if divisor.requires_grad else count.detach())).to(losses.dtype)


def l1_weight() -> Tensor | None:
    """`F.l1_loss` does not hand its `weight` on, so only its own frame knows it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is F.l1_loss.__code__ and frame.f_locals.get("weight") is not None:
            return frame.f_locals["weight"]
        frame = frame.f_back
    return None


@rule(F.l1_loss)
def l1_loss(func: Function, x: Tensor, target: Tensor, **options: Any) -> Any:
    options.setdefault("weight", l1_weight())
    result = of_each_element(func, x, target, **options)
    if result is NotImplemented and options["weight"] is not None:
        return gathered(func, (x, target), options)
    return result


@rule(
    *named("binary_cross_entropy binary_cross_entropy_with_logits kl_div poisson_nll_loss", F),
    *named("mse_loss smooth_l1_loss huber_loss gaussian_nll_loss", F),
    *named("margin_ranking_loss hinge_embedding_loss soft_margin_loss", F),
)
def of_each_element(
    func: Function, x: Tensor, *others: Tensor, reduction: str = "mean", **options: Any
) -> Any:
    if not _is_known(reduction, options, *(["batchmean"] if func is F.kl_div else [])):
        return NotImplemented
    weights = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    alike = [*others, *weights.values()] if func in _WEIGHED_ALIKE else others
    if not all(isinstance(each, Tensor) and each.shape == x.shape for each in alike):
        return NotImplemented
    if any(torch.broadcast_shapes(each.shape, x.shape) != x.shape for each in weights.values()):
        return NotImplemented
    if not (local := broadcast([x, *others, *weights.values()])):
        return NotImplemented
    given = 1 + len(others)
    options.update(zip(weights, local.operands[given:], strict=True))
    losses = func(*local.operands[:given], reduction="none", **options)
    if reduction == "none":
        return local.result(losses)
    if weights and func in _WEIGHED_ALIKE[:2]:
        return _reduced(losses, reduction, options["weight"].sum(dtype=wide(losses.dtype)))
    return _reduced(losses, reduction, len(x) if reduction == "batchmean" else x.numel())


@rule(F.cross_entropy, F.nll_loss)
def of_classes(
    func: Function,
    x: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    """x is [rows, classes, ...], and `target` [rows, ...] or, if it holds shares, as x."""
    if not _is_known(reduction, options) or isinstance(weight, Spread) or x.dim() < 2:
        return NotImplemented
    shape = x.shape[:1] + x.shape[2:]
    if not isinstance(target, Tensor) or target.shape not in (shape, x.shape):
        return NotImplemented
    has_shares = target.dim() == x.dim()
    spread = [each for each in (x, target) if isinstance(each, Spread)]
    axis = spread[0].axis + (spread[0].dim() < x.dim() and spread[0].axis > 0)  # Of x.
    if axis == 1:
        return NotImplemented
    rows, loss_axis = common_rows(spread), max(axis - 1, 0)
    x, target = (
        local_rows(x, rows, axis),
        local_rows(target, rows, axis if has_shares else loss_axis),
    )
    losses = func(x, target, shared(weight), ignore_index=ignore_index, reduction="none", **options)
    if reduction == "none":
        return Spread(losses, rows, loss_axis)
    if has_shares or reduction == "sum":
        return _reduced(losses, reduction, math.prod(shape))
    target = target.long()
    counts = target != ignore_index
    if weight is not None:
        counts = weight[target * counts].to(wide(weight.dtype)).where(counts, 0)
    return _reduced(losses, reduction, counts.sum())


@rule(
    *named("cosine_embedding_loss triplet_margin_loss multi_margin_loss", F),
    *named("multilabel_margin_loss multilabel_soft_margin_loss", F),
)
def of_each_row(func: Function, *tensors: Tensor, reduction: str = "mean", **options: Any) -> Any:
    """The first is [rows, width], and so are the others, but for a target [rows] of two losses."""
    shapes = [tensors[0].shape] * len(tensors)
    if func in (F.cosine_embedding_loss, F.multi_margin_loss):
        shapes[-1] = shapes[0][:1]
    spread = [x for x in tensors if isinstance(x, Spread)]
    if not _is_known(reduction, options) or len(shapes[0]) != 2:
        return NotImplemented
    if [x.shape for x in tensors] != shapes or any(x.axis for x in spread):
        return NotImplemented
    if (weight := options.get("weight")) is not None:
        if isinstance(weight, Spread) or weight.dim() > 1:
            return NotImplemented
        options["weight"] = shared(weight)
    rows = common_rows(spread)
    losses = func(*(local_rows(x, rows) for x in tensors), reduction="none", **options)
    return Spread(losses, rows) if reduction == "none" else _reduced(losses, reduction, rows.total)
