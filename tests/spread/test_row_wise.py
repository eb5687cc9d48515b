"""Every rule that treats each row by itself, against plain torch."""

import random

import pytest
import torch
import torch.nn.functional as F
from spreading import assert_as_plain, plain, random_layout, spread
from torch import nn

import halograph as hg
from halograph.spread import tensor
from halograph.spread.layout import Layout
from halograph.spread.rules import pointwise
from halograph.spread.tensor import Spread

N = 7


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64).to(hg.device()).requires_grad_()


def lopsided():
    """The first worker has one row, and the second of three has none."""
    ends = [0, N] if hg.num_workers() == 1 else [0, 1, 1, N]
    index = torch.tensor([3, 6, 0, 2, 5, 1, 4], device=hg.device())
    index = index[ends[hg.rank()] : ends[hg.rank() + 1]]
    return Layout(len(index), N, lambda: index)


def operands(rows):
    """By the names that the cases use."""
    other = random_layout(N, 1, rows)
    return {
        "x": spread(drawn(N, 4), rows),
        "y": spread(drawn(N, 4), other),
        "v": spread(drawn(N), rows),
        "h": spread(drawn(N, 2, 4), rows),
        "m": spread(drawn(2, N, 4), rows, 1),
        "i": spread(torch.randint(4, (N, 2)), rows),
        "p": drawn(N, 4),
        "w": drawn(4, 4),
        "b": drawn(4),
        "s": drawn(),
    }


def check(cases, gathers=0):
    given = operands(lopsided())
    for case in cases.strip().splitlines():
        names = [name for name in given if name in compile(case.strip(), "", "eval").co_names]
        function = eval(f"lambda {', '.join(names)}: ({case})", {"torch": torch, "F": F})
        try:
            assert_as_plain(function, *(given[name] for name in names), gathers=gathers)
        except Exception as error:
            error.add_note(case)
            raise


POINTWISE = """
    2 - x, 2 / x, 2**x, x % 2, -x, abs(x), 1 + x, (x // 1).detach(), p - x, x * s, b / x, x * y
    (x > 0) & (y < 0) | ~(x == p) ^ True, i << 1, 7 // (i + 1), x != 1, x == None
    torch.where(x > 0, y, b), x.where(y > 0, 0.0), torch.where(p > 0, input=x, other=s)
    x.masked_fill(y > 0, s), p.masked_fill(x > 0, 1), x.lerp(y, b), x.addcmul(p, b, value=2)
    x.clamp(min=y), x.clamp(-s.abs(), s.abs()), torch.max(x, y), x.min(b)
    torch.add(input=x, other=y)
    F.prelu(x, b), F.prelu(m, s), F.glu(x), F.gelu(x, approximate="tanh"), F.threshold(x, 0, 2)
    m * x, h * b, m + p, x.log().nan_to_num(), torch.isin(i, b.long().abs())
    (x * 1).add_(y).mul_(p).sub_(b).clamp_(max=s), F.elu(x * 1, inplace=True), (y * 1).copy_(x)
    (x * 1).__iadd__(y).__itruediv__(2).__ipow__(2), (x * 1).fill_(s), (x * 1).zero_(), i.add_(1)
    (x * 1).masked_fill_(y > 0, 2), x.data.mul_(2), x.detach(), x.clone(), torch.relu_(x * 1)
    x.float().detach() * s.detach(), i * s, i / 2, i.to(x), i.type_as(x), b.float().to(x)
    x.type(torch.long)
    x.double() is x, x.to(x.device) is x, x.contiguous() is x, x.to(x.dtype, copy=True) is x
    x.cpu()
"""
SHAPES = """
    h.view(-1, 8), h.view(7, -1), x.view(-1, 2, 2), v.view(-1, 1), v.view(1, -1, 1)
    m.reshape(2, 7, 2, 2)
    h.view(-1, 4), m.view(-1, 4), m.flatten(), h.flatten(1), x.unflatten(1, (2, -1))
    x.t().reshape(-1)
    (h.view(-1, 4) @ w).view(-1, 2, 4), m.view(-1).view_as(m), x.view(-1) * y.view(-1)
    p.view(-1).view_as(x)
    v.unsqueeze(0), v.unsqueeze(-1).squeeze(), m.unsqueeze(1).squeeze(1), x.squeeze(0)
    x.squeeze((0, 1))
    x.t(), x.T, h.mT, m.mT, h.transpose(0, -1), m.permute(2, 0, 1), h.movedim(0, 2)
    m.movedim((0, 2), (2, 1))
    (v * 1).unsqueeze_(0).t_().squeeze_(), (h * 1).transpose_(0, 1).sum(0)
    v.view(-1, 1).expand(-1, 3), x.expand(2, 7, 4), v.view(-1, 1).expand_as(x), b.expand_as(x)
    p.expand_as(m)
    x.repeat(1, 2), v.repeat(3, 1), x.tile(2), x.repeat_interleave(2, dim=1), m.flip(0, 2)
    x.roll(1, 1)
    F.pad(x, (1, 2), value=3.0), F.pad(m, (0, 1, 0, 0, 1, 0)), torch.diag_embed(x)
    torch.broadcast_tensors(x, m)
    x.narrow(1, 1, 2), m.select(0, 1), x.split(3, 1), x.split([1, 3], dim=-1), m.chunk(2)
    h.unbind(1), list(m)
    torch.cat([x, y, p], 1), torch.cat([m, m]), torch.stack([x, y]), torch.stack([v, v], dim=-1)
    torch.hstack([x, y])
    torch.vstack([v, v]), x.index_select(1, b.argsort()), x.gather(1, i), p.gather(1, i)
    x.scatter_add(1, i, y.narrow(1, 0, 2)), torch.zeros_like(x).scatter_(1, i, 1.0)
    p.scatter_add(1, i, src=h.sum(2))
    [(z.view(-1, 2, 2).select(1, 0).mul_(2), z.reshape(-1).neg_(), z) for z in [x * 1]]
    [(z.t().contiguous().mul_(2), z.t().reshape(-1).neg_(), z) for z in [x * 1]]
    [(z.narrow(1, 0, 2).contiguous().neg_(), z.t().add_(1), z) for z in [x * 1]]
    x.stride(), m.stride(), x.t().stride(), x.t().is_contiguous(), m.select(2, 0).stride()
    b.expand_as(x).stride()
"""
OTHER_AXES = """
    x.sum(1), m.sum((0, 2), keepdim=True), m.mean(0), x.max(dim=1), x.argmax(-1), x.sum(axis=1)
    x.amin(1)
    x.norm(dim=1), x.norm(1, -1, True), torch.linalg.norm(x, dim=1)
    torch.linalg.vector_norm(m, 3, 0)
    x.std(1), torch.var_mean(m, dim=0), x.prod(1), x.logsumexp(1), (x > 0).any(1)
    x.median(1).values
    x.softmax(1), F.log_softmax(x, dim=-1), F.softmax(m, 0), x.cumsum(1), x.sort(), x.topk(2)
    x.argsort(dim=1)
    F.normalize(x), F.normalize(m, p=1.0, dim=-1), F.cosine_similarity(x, y)
    F.cosine_similarity(m, p, dim=0)
    F.pairwise_distance(x, p), F.layer_norm(x, (4,), b, b), F.rms_norm(m, (4,), b)
    F.group_norm(x, 2, b, b)
    F.one_hot(i, 5), F.embedding(i, w), F.embedding(i, w, padding_idx=1)
"""
PRODUCTS = """
    F.linear(x, w, b), F.linear(m, w), x @ w, x @ b, x.mm(w), w @ x.t(), b @ x.t(), m @ w
    torch.mv(x, b)
    h @ h.mT, torch.bmm(h, y.unsqueeze(2)), h @ p.unsqueeze(2), torch.addmm(b, x, w, alpha=2)
    torch.addmm(y, p, w)
    torch.einsum("nhc,nc->hn", h, y), torch.einsum("...c, cd -> ...d", [m, w]), torch.outer(v, b)
    F.bilinear(x, y, w.expand(4, 4, 4), b)
    F.scaled_dot_product_attention(h, h, h, is_causal=True), F.scaled_dot_product_attention(x, w, w)
"""
FACTORIES = """
    torch.zeros_like(x), torch.ones_like(m, dtype=torch.long), torch.full_like(v, 2)
    x.new_tensor([1, 2])
    x.new_zeros(7, 2) + i, x.new_ones((3, 7)), i.new_full((7,), 3), x.new_zeros(3), x.new_ones(())
    x.new_zeros(size=[7])
    torch.rand_like(x), torch.randn_like(m), torch.bernoulli(x.sigmoid())
    torch.rand(2)
    x.data.uniform_(-1, 2), m.data.normal_(std=3), v.data.bernoulli_(0.3)
    torch.nn.init.uniform_(y, b=3), torch.rand(2)
"""
ALONG_THE_ROWS = """
    x.view(4, 7), x.repeat(2, 1), F.pad(x, (0, 0, 1, 0)), x.roll(1, 0), x.roll(1)
    F.layer_norm(x, (7, 4))
    x @ x.t(), v * v.view(-1, 1), F.linear(w, x), (p * 1).add_(x), F.prelu(x.t(), v), F.one_hot(i)
    x.sort(0), x.std(False), F.cosine_similarity(x, y, dim=0)
    F.embedding(i, w, scale_grad_by_freq=True)
    torch.einsum("nc,mc->nm", x, x), F.conv1d(x, p.view(1, 7, 4))
    F.scaled_dot_product_attention(x, x, x)
"""


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "cases",
    [POINTWISE, SHAPES, OTHER_AXES, PRODUCTS, FACTORIES],
    ids=["pointwise", "shapes", "other_axes", "products", "factories"],
)
def test_rules_give_plain_results_without_a_gather(run, cases, workers):
    run(check, cases, workers=workers)


def test_an_optimizer_steps_on_spread_rows(run):
    def steps(x):
        x = x.detach().clone().requires_grad_()
        optimizer = torch.optim.AdamW([x], amsgrad=True)
        for _ in range(2):
            x.grad = x.detach().sin()
            optimizer.step()
        return x.detach()

    run(lambda: assert_as_plain(steps, operands(lopsided())["x"].detach()))


def test_rules_decline_what_mixes_rows(run):
    run(check, ALONG_THE_ROWS, None)


def test_every_pointwise_function_of_one_or_two_tensors(run):
    def job():
        x, y = (operands(lopsided())[name].detach() for name in "xx")
        wholes, checked = (plain(x), plain(y)), 0
        for func, rules in list(tensor.RULES.items()):
            if pointwise.pointwise not in rules and pointwise.in_place not in rules:
                continue
            for count in (1, 2):
                try:
                    expected = func(*(z.clone() for z in wholes[:count]))
                except (TypeError, RuntimeError, UserWarning):
                    continue
                if expected is NotImplemented:
                    continue
                got = func(*(z.clone() for z in (x, y)[:count]))
                assert isinstance(got, Spread), func
                torch.testing.assert_close(plain(got), expected, equal_nan=True, msg=str(func))
                checked += 1
        assert checked > 300

    run(job)


def rearranged(x, seed):
    """By a random chain of views and copies. Every second step's result is changed in place."""
    choose, steps = random.Random(seed), [x * 1]
    for _ in range(6):
        x = steps[-1]
        a, b = choose.randrange(x.dim()), choose.randrange(x.dim())
        steps += choose.choice(
            [
                lambda x, a, b: [x.transpose(a, b)],
                lambda x, a, b: [x.movedim(a, b)],
                lambda x, a, b: [x.unsqueeze(a)],
                lambda x, a, b: [x.squeeze()],
                lambda x, a, b: [x.flatten(min(a, b), max(a, b))],
                lambda x, a, b: [x.reshape(*x.shape[:a], 1, -1)],
                lambda x, a, b: [x.contiguous()],
                lambda x, a, b: [x + 1],
                lambda x, a, b: [x.clone()],
                lambda x, a, b: [x.narrow(a, 0, (x.size(a) + 1) // 2) if x.size(a) % N else x],
                lambda x, a, b: [torch.stack([x, x], a)],
            ]
        )(x, a, b)
        steps[-1].mul_(2)
    return steps


def test_chains_of_views_alias_as_plain_ones(run):
    def job():
        given = operands(lopsided())
        for seed in range(40):
            x = given["xhm"[seed % 3]]
            assert_as_plain(lambda x, seed=seed: rearranged(x, seed), x)

    run(job)


def test_layers_over_a_batch_of_rows(run):
    def job():
        check("F.conv1d(h, w.view(4, 2, 2), b), F.max_pool1d(h, 2)")
        given = operands(lopsided())
        layers = [
            (nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True), lambda f, h, m, x: f(h)),
            (nn.GRU(4, 4), lambda f, h, m, x: f(m, x.unsqueeze(0))),
            (nn.GRUCell(4, 4), lambda f, h, m, x: f(x, f(x))),
            (nn.LSTMCell(4, 4), lambda f, h, m, x: f(x, f(x))),
            (nn.MultiheadAttention(4, 2), lambda f, h, m, x: f(m, m, m)),
            (
                nn.MultiheadAttention(4, 2, batch_first=True),
                lambda f, h, m, x: f(h, h, h, h.sum(2) > 9),
            ),
        ]
        for layer, call in layers:
            names, weights = zip(*layer.double().to(hg.device()).named_parameters(), strict=True)

            def function(h, m, x, *weights, layer=layer, call=call, names=names):
                state = dict(zip(names, weights, strict=True))
                return call(lambda *args: torch.func.functional_call(layer, state, args), h, m, x)

            assert_as_plain(function, *(given[name] for name in "hmx"), *weights)

    run(job)
