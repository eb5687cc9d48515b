"""Attention over neighbours: scores, softmax, dropout and sum in one pass.

For each head, row i is the sum over its entries (i, j) of softmax(score) * value[j], with

    score = query[i] . key[j]                                   without `mix`
    score = mix . leaky_relu(query[i] + key[j] + bias[entry])   with it

An entry's `features` times `projection` add to its key, and without `mix` to its value too.

The softmax is kept up to date as the entries go by. Only each row's log-sum of exponentials is
stored, from which the backward pass works the weights out again: once along the rows for the
queries, and once along the columns for keys and values. Nothing has the size edges x width.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halograph.kernels import attention_cpu, choice
from halograph.kernels.csr import Csr, Spans, sample_matrix, sum_dtype
from halograph.kernels.first_order import first_order
from halograph.kernels.ops import additive, dropout
from halograph.kernels.ops.dense import add_bias
from halograph.kernels.ops.softmax import row_terms
from halograph.kernels.ops.take import take
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime

WIDEST_HEAD = 512  # A head is one vector, and wider ones take long to compile.


class Operands(NamedTuple):
    query: Tensor  # [rows, heads x k]
    key: Tensor  # [columns, heads x k]
    value: Tensor  # [columns, heads x c]
    mix: Tensor | None = None  # [1, heads x k]
    bias: Tensor | None = None  # [entries, heads], if `additive`
    features: Tensor | None = None  # [entries, d]
    projection: Tensor | None = None  # [d, heads x k], with `features`


class Options(NamedTuple):
    heads: int
    slope: float = 0.2
    ids: Tensor | None = None  # [entries]: with these, weights are dropped as `dropout` would.
    key: int = 0
    p: float = 0.0
    additive: bool = False  # k = 1, and `mix` is a constant one, as in GAT. Otherwise k = c.


def reference(csr: Csr, operands: Operands, options: Options) -> Tensor:
    query, key, value, mix, bias, features, projection = operands
    rows, shape = csr.entry_rows(), (options.heads, -1)
    query, key = query.unflatten(1, shape)[rows], key.unflatten(1, shape)[csr.columns]
    value = value.unflatten(1, shape)[csr.columns]
    if features is not None and projection is not None:
        projected = (features @ projection).unflatten(1, shape)
        key, value = key + projected, value + projected if mix is None else value
    if mix is None:
        score = (query * key).sum(2)
    else:
        inner = query + key if bias is None else query + key + bias[..., None]
        score = (F.leaky_relu(inner, options.slope) * mix.unflatten(1, shape)).sum(2)
    zeros, index = score.new_zeros(csr.shape[0], options.heads), rows[:, None].expand_as(score)
    top = zeros.scatter_reduce(0, index, score.detach(), "amax", include_self=False)
    weight = (score - top[rows]).exp()
    weight = weight / zeros.index_add(0, rows, weight)[rows]
    if options.ids is not None:
        weight = dropout.reference(weight, options.ids, options.key, options.p)
    messages = (weight[..., None] * value).flatten(1)
    return messages.new_zeros(csr.shape[0], messages.size(1)).index_add(0, rows, messages)


def attention(
    csr: Csr, operands: Operands, options: Options, offset: Tensor | None = None
) -> Tensor:
    """[rows, heads x c], in the type of the values and free to be changed in place.

    A row without entries is zero, before `offset` [heads x c] is added to every row.
    """
    value, wide = operands.value, widened(operands)
    _check(csr, operands, options)
    if _is_additive_on_cpu(operands, options):
        return additive.additive_attention(csr, wide, options, offset).to(value.dtype)
    route = _by_kernel if has_kernel(*variant_of(operands, options)) else reference
    out = route(csr, wide, options).to(value.dtype)
    # A copy in any case, since the backward pass needs `out`.
    return add_bias(out, out.new_zeros(out.size(1)) if offset is None else offset)


def widened(operands: Operands) -> Operands:
    """As the kernels take them: contiguous, and in the type of sums."""
    dtype = sum_dtype(operands.value.dtype)
    return Operands._make(None if t is None else t.to(dtype).contiguous() for t in operands)


def variant_of(operands: Operands, options: Options) -> tuple[Any, ...]:
    """What a GPU's kernel is checked for."""
    _, key, value, mix, bias, features, _ = operands
    present = (mix is not None, bias is not None, options.p > 0, options.additive)
    widths = (key.size(1), value.size(1), 0 if features is None else features.size(1))
    return options.heads, *widths, present, sum_dtype(value.dtype), value.device


def has_kernel(*variant: Any) -> bool:
    return choice.on_numba(variant[-1]) or _triton_works(*variant)


def _is_additive_on_cpu(operands: Operands, options: Options) -> bool:
    return options.additive and choice.on_numba(operands.value.device)


def _check(csr: Csr, operands: Operands, options: Options) -> None:
    """The kernels check no bounds."""
    query, key, value, mix, bias, features, projection = operands
    assert (len(query), len(key), len(value)) == (*csr.shape, csr.shape[1])
    assert query.size(1) == key.size(1)
    assert key.size(1) == (options.heads if options.additive else value.size(1))
    assert mix is None or mix.shape == (1, key.size(1))
    assert bias is None or bias.shape == (len(csr.columns), key.size(1))
    assert bias is None or options.additive
    if features is not None:
        assert projection is not None
        assert not options.additive
        assert (len(features), *projection.shape) == (
            len(csr.columns),
            features.size(1),
            key.size(1),
        )
    assert options.ids is None or options.ids.shape == csr.columns.shape


def _by_kernel(csr: Csr, operands: Operands, options: Options) -> Tensor:
    return _Attention.apply(csr, options, *operands)


@cache
@torch.inference_mode(False)
@torch.enable_grad()
def _triton_works(
    heads: int,
    keys: int,
    values: int,
    edge_width: int,
    present: tuple[bool, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    csr, like = sample_matrix(device), torch.empty(0, dtype=dtype, device=device)
    nodes, entries = csr.shape[0], len(csr.columns)
    shapes = [(nodes, keys), (nodes + 1, keys), (nodes + 2, values), (1, keys), (entries, heads)]
    shapes += [(entries, edge_width), (edge_width, keys)]
    made = [
        choice.noise(like, *shape)[: nodes if i < 3 else None] for i, shape in enumerate(shapes)
    ]
    made[0], made[6] = made[0] / keys**0.5, made[6] / edge_width**0.5
    given = zip(made, (True, True, True, *present[:2], edge_width, edge_width), strict=True)
    operands = Operands._make(t.clone().requires_grad_() if wanted else None for t, wanted in given)
    ids = torch.arange(entries, device=device) if present[2] else None

    def by(route: Callable[..., Tensor], inner: torch.dtype) -> tuple[Tensor, ...]:
        cast = Operands._make(None if t is None else t.to(inner) for t in operands)
        out = route(csr, cast, Options(heads, 0.2, ids, 3**39, 0.3, present[3])).to(dtype)
        leaves = [operand for operand in operands if operand is not None]
        return out.detach(), *torch.autograd.grad(out, leaves, made[2])

    # In 32 bits, the reference's dense product might round to TF32.
    return choice.prefer_triton(
        "attention", device, lambda: by(_by_kernel, dtype), lambda: by(reference, torch.float64)
    )


def _kernels(device: torch.device) -> Any:
    if choice.on_numba(device):
        return attention_cpu
    from halograph.kernels.gpu import attention as attention_gpu

    return attention_gpu


def _new(spans: Spans, like: Tensor, width: int) -> Tensor:
    return buffers.empty((len(spans), width), like.dtype, like.device)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, csr: Csr, options: Options, *tensors: Any) -> Tensor:
        out, log_sums = partial_attention(csr, Operands(*tensors), options)
        ctx.csr, ctx.options = csr, options
        ctx.save_for_backward(*tensors, out, log_sums)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*tensors, out, log_sums), grad = ctx.saved_tensors, grad.contiguous()
        wanted, terms = Operands(*ctx.needs_input_grad[2:]), row_terms(grad, out, log_sums)
        for_entries = bool(wanted.bias or wanted.features)
        arguments = (ctx.csr, Operands(*tensors), ctx.options, terms, grad, for_entries)
        grads = along_rows(*arguments) | along_columns(*arguments)
        return None, None, *(grads.get(name) for name in Operands._fields)


def partial_attention(csr: Csr, operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    """The result and its log-sums, as `softmax.merge` takes them.

    As the next two, it is outside autograd, and takes `widened` operands.
    """
    _check(csr, operands, options)
    if _is_additive_on_cpu(operands, options):
        return additive.partial_attention(csr, operands, options)
    value, heads = operands.value, options.heads

    def over(spans: Spans, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        out, log_sums = _new(spans, value, value.size(1)), _new(spans, value, heads)
        with current_runtime().timeline.span("sparse", value.device):
            _kernels(value.device).forward(
                spans, rows, csr.columns, operands, options, out, log_sums
            )
        return out, log_sums

    out, log_sums = over(csr.rows, None)
    if (hubs := csr.hubs) is not None:
        # Each segment has its own softmax, and counts by its share of the hub's sum.
        partial, logs = over(hubs.segments, hubs.segment_rows)
        log_sums[hubs.rows] = hubs.combine(logs, "max")
        log_sums[hubs.rows] += hubs.combine((logs - log_sums[hubs.segment_rows]).exp(), "sum").log()
        shares = (logs - log_sums[hubs.segment_rows]).exp()
        partial = (partial.unflatten(1, (heads, -1)) * shares[..., None]).flatten(1)
        out[hubs.rows] = hubs.combine(partial, "sum")
    return out, log_sums


def along_rows(
    csr: Csr, operands: Operands, options: Options, terms: Tensor, grad: Tensor, for_entries: bool
) -> dict[str, Tensor]:
    """What these entries add to the gradients of the queries, by the operand's name.

    `terms` are the `row_terms` of whole rows. This or `along_columns` also gives the gradients of
    `mix` and `projection`, and `for_entries` those of `bias` and `features`.
    """
    if _is_additive_on_cpu(operands, options):
        return additive.along_rows(csr, operands, options, terms, grad)
    bias, features, grad_bias, grad_features = operands.bias, operands.features, None, None
    if bias is not None and for_entries:
        grad_bias = buffers.empty_like(bias)
    if features is not None and for_entries:
        grad_features = _kernels(grad.device).feature_gradients(features, options.heads)
    by_entry = (grad_bias, grad_features)
    (grad_query, by_row), shares = _sums(csr, False, operands, options, grad, terms, *by_entry)
    if grad_features is not None and grad_features.dim() == 3:
        grad_features = grad_features.sum(1)
    grads = {
        "query": grad_query,
        "mix": None if operands.mix is None else by_row.sum(0, keepdim=True),
        "bias": grad_bias,
        "features": grad_features,
        "projection": None if features is None else sum(shares[1:], shares[0]),
    }
    return {name: each for name, each in grads.items() if each is not None}


def along_columns(
    csr: Csr, operands: Operands, options: Options, terms: Tensor, grad: Tensor, for_entries: bool
) -> dict[str, Tensor]:
    """As `along_rows`, for the keys and the values."""
    if _is_additive_on_cpu(operands, options):
        return additive.along_columns(csr, operands, options, terms, grad, for_entries)
    operands = operands._replace(
        bias=_by_column(csr, operands.bias), features=_by_column(csr, operands.features)
    )
    options = options._replace(ids=_by_column(csr, options.ids))
    (key, value), _ = _sums(csr.transposed, True, operands, options, grad, terms, None, None)
    return {"key": key, "value": value}


def _by_column(csr: Csr, of_entries: Tensor | None) -> Tensor | None:
    return None if of_entries is None else take(of_entries, csr.transposed_entries)


def _sums(
    csr: Csr, transposed: bool, operands: Operands, options: Options, *rest: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """Along the rows, the gradients of the queries and each row's share of that of `mix`.
    Along the columns, those of the keys and the values. Then each launch's share of the gradient
    of `projection`, which the rows give."""
    key, value, shares = operands.key, operands.value, []
    second = value.size(1) if transposed else 0 if operands.mix is None else key.size(1)

    def over(spans: Spans, rows: Tensor | None) -> list[Tensor]:
        outs = [_new(spans, value, width) for width in (key.size(1), second)]
        launch = _kernels(value.device).backward
        with current_runtime().timeline.span("sparse", value.device):
            shares.append(
                launch(spans, rows, csr.columns, operands, options, transposed, *rest, *outs)
            )
        return outs

    outs = over(csr.rows, None)
    if (hubs := csr.hubs) is not None:
        for out, partial in zip(outs, over(hubs.segments, hubs.segment_rows), strict=True):
            if out.numel():
                out[hubs.rows] = hubs.combine(partial, "sum")
    return outs, shares
