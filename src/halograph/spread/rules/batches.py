"""torch's layers, where the spread axis is that of their batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halograph.spread.operands import common_rows, local_rows, shared
from halograph.spread.rules.products import batch_of, labelled
from halograph.spread.tensor import Function, Spread, named, rule, spread_in

_POOLS = "max_pool{0}d avg_pool{0}d adaptive_avg_pool{0}d adaptive_max_pool{0}d conv{0}d"
_DIMS_OF_BATCH = {func: n + 2 for n in (1, 2) for func in named(_POOLS.format(n), F)}


def _with_weights(func: Function, x: Spread, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func` of x's rows, if all its other arguments are plain."""
    if any(isinstance(value, Spread) for value in (*args, *kwargs.values())):
        return NotImplemented
    by_name = {name: shared(value) for name, value in kwargs.items()}
    return x.like(func(x.local, *map(shared, args), **by_name))


@rule(*named("layer_norm rms_norm", F, torch), row_wise=True)
def layer_norm(
    func: Function, input: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(input, Spread) or input.axis >= input.dim() - len(normalized_shape):
        return NotImplemented
    return _with_weights(func, input, (normalized_shape, *args), kwargs)


@rule(*_DIMS_OF_BATCH, row_wise=True)
def over_windows(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Spread) or input.axis or input.dim() != _DIMS_OF_BATCH[func]:
        return NotImplemented
    return _with_weights(func, input, args, kwargs)


@rule(F.group_norm, row_wise=True)
def group_norm(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Spread) or input.axis:
        return NotImplemented
    return _with_weights(torch.group_norm, input, args, kwargs)  # F's refuses a single row.


@rule(F.embedding, row_wise=True)
def embedding(func: Function, input: Tensor, weight: Tensor, **options: Any) -> Any:
    """The two options that are left out need to know all ids."""
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        return NotImplemented
    if not isinstance(input, Spread):
        return NotImplemented
    return _with_weights(func, input, (weight,), options)


def _states(hx: Any) -> list[Tensor]:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def _have_rows(x: Spread, tensors: list[Tensor], axis: int) -> bool:
    return all(
        each.axis == axis and each.rows.total == x.rows.total
        if isinstance(each, Spread)
        else each.dim() > axis and each.size(axis) == x.rows.total
        for each in tensors
    )


@rule(*named("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", torch), row_wise=True)
def cell(func: Function, input: Tensor, hx: Any, *weights: Tensor | None) -> Any:
    spread = spread_in(input, hx)
    if spread_in(weights) or not _have_rows(spread[0], [input, *_states(hx)], 0):
        return NotImplemented
    rows = common_rows(spread)
    input, hx = tree_map_only(Tensor, lambda x: local_rows(x, rows), (input, hx))
    return tree_map_only(Tensor, lambda x: Spread(x, rows), func(input, hx, *map(shared, weights)))


@rule(*named("lstm gru rnn_tanh rnn_relu", torch), row_wise=True)
def rnn(func: Function, input: Tensor, hx: Any, weights: Any, *options: Any) -> Any:
    has_biases, num_layers, dropout, training, _, batch_first = options
    is_packed, axis = not isinstance(has_biases, bool), 0 if batch_first else 1
    if is_packed or spread_in(weights) or (dropout and training and num_layers > 1):
        return NotImplemented
    spread = spread_in(input, hx)
    if not _have_rows(spread[0], [input], axis) or not _have_rows(spread[0], _states(hx), 1):
        return NotImplemented
    rows = common_rows(spread)
    hx = tree_map_only(Tensor, lambda state: local_rows(state, rows, 1).contiguous(), hx)
    out, *last = func(local_rows(input, rows, axis), hx, list(map(shared, weights)), *options)
    return Spread(out, rows, axis), *(Spread(state, rows, 1) for state in last)


@rule(F.scaled_dot_product_attention, row_wise=True)
def attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Any:
    operands = [query, key, value] + ([] if attn_mask is None else [attn_mask])
    own_axes = zip(operands, ("qe", "ke", "kv", "qk"), strict=False)
    labels = [[*batch_of(x, 2), *last] for x, last in own_axes]
    batch = max((batch_of(x, 2) for x in operands), key=len)
    if dropout_p:
        return NotImplemented
    return labelled(
        lambda *local: func(*local, is_causal=is_causal, scale=scale),
        operands,
        labels,
        [*batch, "by place" if is_causal else "q", "only of values"],
    )


@rule(F.multi_head_attention_forward, row_wise=True)
def multi_head_attention(
    func: Function, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
) -> Any:
    """Of [length, rows, width]."""
    dropout, padding, mask = args[7], options.pop("key_padding_mask"), options["attn_mask"]
    if spread_in(args, options) or (dropout and options["training"]) or query.dim() != 3:
        return NotImplemented
    if options["static_k"] is not None or options["static_v"] is not None:
        return NotImplemented
    spread = spread_in(query, key, value, padding)
    if (mask is not None and mask.dim() != 2) or not _have_rows(spread[0], [query, key, value], 1):
        return NotImplemented
    if padding is not None and not _have_rows(spread[0], [padding], 0):
        return NotImplemented
    rows = common_rows(spread)
    out, weights = func(
        *(local_rows(x, rows, 1) for x in (query, key, value)),
        *map(shared, args),
        key_padding_mask=None if padding is None else local_rows(padding, rows),
        **{name: shared(option) for name, option in options.items()},
    )
    return Spread(out, rows, 1), None if weights is None else Spread(weights, rows)
