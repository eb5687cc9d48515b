"""torch's layers, where the spread axis is that of their batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from halograph.spread.operands import common_rows, have_rows, local_rows, shared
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


@rule(*named("layer_norm rms_norm", F, torch))
def layer_norm(
    func: Function, input: Tensor, normalized_shape: Any, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(input, Spread) or input.axis >= input.dim() - len(normalized_shape):
        return NotImplemented
    return _with_weights(func, input, (normalized_shape, *args), kwargs)


@rule(*_DIMS_OF_BATCH)
def over_windows(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Spread) or input.axis or input.dim() != _DIMS_OF_BATCH[func]:
        return NotImplemented
    return _with_weights(func, input, args, kwargs)


@rule(F.group_norm)
def group_norm(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Spread) or input.axis:
        return NotImplemented
    return _with_weights(torch.group_norm, input, args, kwargs)  # F's refuses a single row.


def _states(hx: Any) -> list[Tensor]:
    return [hx] if isinstance(hx, Tensor) else list(hx)


@rule(*named("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", torch))
def cell(func: Function, input: Tensor, hx: Any, *weights: Tensor | None) -> Any:
    spread = spread_in(input, hx)
    total = spread[0].rows.total
    if spread_in(weights) or not have_rows([input, *_states(hx)], total, 0):
        return NotImplemented
    rows = common_rows(spread)
    input, hx = tree_map_only(Tensor, lambda x: local_rows(x, rows), (input, hx))
    return tree_map_only(Tensor, lambda x: Spread(x, rows), func(input, hx, *map(shared, weights)))


@rule(*named("lstm gru rnn_tanh rnn_relu", torch))
def rnn(func: Function, input: Tensor, hx: Any, weights: Any, *options: Any) -> Any:
    has_biases, num_layers, dropout, training, _, batch_first = options
    is_packed, axis = not isinstance(has_biases, bool), 0 if batch_first else 1
    if is_packed or spread_in(weights) or (dropout and training and num_layers > 1):
        return NotImplemented
    spread = spread_in(input, hx)
    total = spread[0].rows.total
    if not have_rows([input], total, axis) or not have_rows(_states(hx), total, 1):
        return NotImplemented
    rows = common_rows(spread)
    hx = tree_map_only(Tensor, lambda state: local_rows(state, rows, 1).contiguous(), hx)
    out, *last = func(local_rows(input, rows, axis), hx, list(map(shared, weights)), *options)
    return Spread(out, rows, axis), *(Spread(state, rows, 1) for state in last)


@rule(F.scaled_dot_product_attention)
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


@rule(F.multi_head_attention_forward)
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
    total = spread[0].rows.total
    if (mask is not None and mask.dim() != 2) or not have_rows([query, key, value], total, 1):
        return NotImplemented
    if padding is not None and not have_rows([padding], total, 0):
        return NotImplemented
    rows = common_rows(spread)
    out, weights = func(
        *(local_rows(x, rows, 1) for x in (query, key, value)),
        *map(shared, args),
        key_padding_mask=None if padding is None else local_rows(padding, rows),
        **{name: shared(option) for name, option in options.items()},
    )
    return Spread(out, rows, 1), None if weights is None else Spread(weights, rows)
