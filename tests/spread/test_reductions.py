"""Rules that end in an all-reduce, against plain torch."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from spreading import assert_as_plain, plain, random_layout, spread
from torch_geometric.data import Data

import halograph as hg
from halograph.cluster.worker import current_worker

pytestmark = [pytest.mark.device, pytest.mark.parametrize("workers", [1, 3])]
ROWS = 7


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64).to(hg.device()).requires_grad_()


def integers(high, *shape):
    return torch.randint(high, shape).to(hg.device())


def shares(*shape):
    return drawn(*shape).softmax(-1).detach()


def check(function, *arguments, **options):
    try:
        assert_as_plain(partial(function, **options), *arguments)
    except AssertionError as error:
        error.add_note(f"{function} {options} of {[getattr(x, 'shape', x) for x in arguments]}")
        raise


def along_rows(whole, seed):
    """`whole` [rows, a, b] spread along a drawn axis, and `dim`s that name it."""
    axis = random.Random(seed).randrange(3)
    x = spread(whole.movedim(0, axis), random_layout(len(whole), seed), axis)
    return x, axis - 3 * (seed % 2), (axis, (axis + 1) % 3)


def test_sums_spreads_and_norms(run, workers):
    def job():
        for seed in range(4):
            whole = drawn(ROWS, 2, 3) * (torch.arange(3, device=hg.device()) > 0)
            x, axis, axes = along_rows(whole, seed)
            functions = [torch.sum, torch.nansum, torch.mean, torch.var, torch.std_mean, torch.norm]
            for function in [*functions, torch.linalg.vector_norm, torch.linalg.norm]:
                check(function, x)
                check(function, x, dim=[axis, axes][seed // 2], keepdim=seed % 2 == 0)
            check(lambda x: x.std(False), x)
            check(torch.std, x, dim=axis, correction=0.5)
            check(torch.Tensor.norm, x, p=[1, 3, 2.5, torch.inf][seed], dim=axis)
            check(F.normalize, spread(drawn(ROWS, 2), x.rows), dim=0)
            check(torch.logsumexp, x, dim=axes)
            for function in (torch.logsumexp, torch.softmax, F.log_softmax):
                check(function, x, dim=axis)
        nothing = spread(drawn(0, 2), random_layout(0))
        check(lambda x: (x.sum(0), x.mean(), x.norm(), x.any(), x.all()), nothing)

    run(job, workers=workers)


def test_extremes_with_ties_nan_and_infinities(run, workers):
    def job():
        for seed in range(4):
            whole = integers(3, ROWS, 2, 3).double()
            if seed >= 2:
                whole[2:5, 0, 0], whole[:, 1, 0], whole[3:6, 1, 1] = (
                    torch.nan,
                    -torch.inf,
                    torch.inf,
                )
            x, axis, axes = along_rows(whole.requires_grad_(), seed)
            for function in (torch.max, torch.min, torch.amax, torch.argmax, torch.argmin):
                check(function, x)
                check(function, x, dim=axis, keepdim=seed == 1)
            check(torch.amin, x, dim=axes)
            for function in (torch.nansum, torch.logsumexp, torch.softmax):
                check(function, x.detach(), dim=axis)

    run(job, workers=workers)


def test_integers_booleans_and_halves(run, workers):
    def job():
        rows = random_layout(ROWS, 3)
        for dtype in (torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16):
            x = spread((integers(3, ROWS, 4) * 60).to(dtype), rows)
            for function in (torch.sum, torch.max, torch.amin, torch.any, torch.all):
                check(function, x)
                check(function, x, dim=0)
            check(lambda x: (x.count_nonzero(), x.count_nonzero(0)), x)
        large = spread(torch.full((ROWS,), 60_000).half(), rows)
        assert large.mean() == 60_000
        assert hg.sum(large) == 60_000 * ROWS
        ids, other = spread(integers(5, ROWS), rows), random_layout(ROWS, 1, rows)
        check(torch.bincount, ids, minlength=9)
        check(torch.bincount, ids, spread(drawn(ROWS).detach(), other))
        check(torch.unique, ids)
        check(torch.unique, ids, return_inverse=True, return_counts=True)
        changed = plain(ids) + (torch.arange(ROWS, device=hg.device()) == 4)
        for second in (spread(plain(ids), other), changed):
            check(lambda a, b: (torch.equal(a, b), torch.allclose(a, b)), ids, second)
        for refused in (ids.mean, ids.var, (ids > 1).argmax, (ids - 9).bincount):
            with pytest.raises(RuntimeError):
                refused()

    run(job, workers=workers)


def test_products_that_contract_the_rows(run, workers):
    def job():
        for seed in (2, 3):
            rows = random_layout(ROWS, seed)
            other = random_layout(ROWS, 9, rows)
            x, v = spread(drawn(ROWS, 3), rows), spread(drawn(ROWS), other)
            wide = spread(drawn(2, ROWS), other, 1)
            for pair in [(wide, x), (drawn(2, ROWS), x), (wide, drawn(ROWS, 3)), (v, x), (wide, v)]:
                check(lambda a, b: a @ b, *pair)
            check(torch.dot, v, drawn(ROWS))
            check(torch.bmm, spread(drawn(2, 4, ROWS), rows, 2), spread(drawn(2, ROWS, 3), rows, 1))
            k, values = (spread(drawn(2, ROWS, 3, 2), each, 1) for each in (rows, other))
            for equation, *operands in [
                ("bndh, bnmh -> bdmh", k, values),
                ("bndh -> bdh", k),
                ("blhm,bl->bhm", k, drawn(2, ROWS)),
                ("bn...,...->b...", k, drawn(3, 2)),
                ("...n,nk", wide, x),
            ]:
                check(torch.einsum, equation, *operands)

    run(job, workers=workers)


def losses():
    """Each with its leading tensors, and its options."""
    x, signs, classes = drawn(ROWS, 3), integers(2, ROWS, 3) * 2.0 - 1, integers(3, ROWS)
    weight, each = shares(3), shares(ROWS, 3)
    return [
        (F.cross_entropy, [x, classes], {}),
        (
            F.cross_entropy,
            [x, classes],
            {"weight": weight, "ignore_index": 1, "label_smoothing": 0.2},
        ),
        (F.cross_entropy, [x, each.clone().requires_grad_()], {"weight": weight}),
        (F.cross_entropy, [drawn(ROWS, 3, 2), integers(3, ROWS, 2)], {"weight": weight}),
        (F.nll_loss, [x, classes.where(classes > 0, -100)], {"weight": weight}),
        (F.nll_loss, [x, classes * 0], {"ignore_index": 0}),
        (F.binary_cross_entropy, [x.sigmoid(), each], {"weight": shares(ROWS, 1) * 2}),
        (F.binary_cross_entropy_with_logits, [x, each], {"weight": each, "pos_weight": weight}),
        (F.mse_loss, [x, drawn(ROWS, 3)], {}),
        (F.mse_loss, [x, signs], {"weight": each}),
        (F.l1_loss, [x, signs], {"weight": each}),
        (F.smooth_l1_loss, [x, each], {"beta": 0.5}),
        (F.huber_loss, [x, each], {"delta": 0.5, "weight": each}),
        (F.poisson_nll_loss, [x, each], {}),
        (F.gaussian_nll_loss, [x, drawn(ROWS, 3), each], {}),
        (F.margin_ranking_loss, [x, drawn(ROWS, 3), signs], {"margin": 0.3}),
        (F.hinge_embedding_loss, [x, signs], {}),
        (F.soft_margin_loss, [x, signs.double()], {}),
        (F.cosine_embedding_loss, [x, drawn(ROWS, 3), signs[:, 0]], {}),
        (F.triplet_margin_loss, [x, drawn(ROWS, 3), drawn(ROWS, 3)], {"swap": True}),
        (F.multi_margin_loss, [x, classes], {"weight": weight}),
        (F.multilabel_margin_loss, [x, integers(4, ROWS, 3) - 1], {}),
        (F.multilabel_soft_margin_loss, [x, each], {"weight": weight}),
        (F.kl_div, [x, each], {}),
    ]


def test_losses_with_their_options(run, workers):
    def job():
        draw, rows = random.Random(0), random_layout(ROWS, 3)
        layouts = [rows, random_layout(ROWS, 1, rows)]
        for loss, tensors, options in losses():
            for reduction in ("none", "sum", "batchmean" if loss is F.kl_div else "mean"):
                given = [spread(x, draw.choice(layouts)) for x in tensors]
                if (place := draw.randrange(len(tensors) + 1)) < len(tensors):
                    given[place] = tensors[place]
                check(loss, *given, reduction=reduction, **options)
        check(F.nll_loss, spread(drawn(2, 3, ROWS), rows, 2), integers(3, 2, ROWS))
        check(F.cross_entropy, spread(drawn(0, 3), random_layout(0)), integers(3, 0))

    run(job, workers=workers)


def test_a_loss_is_one_all_reduce(run, workers):
    def job():
        rows, sent = random_layout(ROWS), []
        x, y, group = spread(drawn(ROWS, 3), rows), integers(3, ROWS), current_worker().group
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(group, "all_reduce", lambda tensor: sent.append(tensor) or tensor)
            F.cross_entropy(x, y, weight=shares(3), ignore_index=0)
        assert len(sent) == 1

    run(job, workers=workers)


def test_norms_and_their_running_statistics(run, workers):
    def job():
        for seed in (2, 3):
            rows = random_layout(ROWS, seed)
            x, series = spread(drawn(ROWS, 3), rows), spread(drawn(1, 3, ROWS), rows, 2)
            state = [shares(3), shares(3), drawn(3), drawn(3)]
            for training in (True, False):
                check(F.batch_norm, x, *state, training=training, momentum=0.3)
                check(F.batch_norm, series, *state, training=training)
                check(F.instance_norm, series, *state, use_input_stats=training)
            check(F.batch_norm, x, None, None, training=True)
        with pytest.raises(ValueError, match="more than 1 value"):
            F.batch_norm(spread(drawn(1, 3), random_layout(1)), None, None, training=True)

    run(job, workers=workers)


def test_a_weighted_mean(run, workers):
    def job():
        values, weight, rows = drawn(ROWS, 2), shares(ROWS), random_layout(ROWS, 3)
        expected = (values.mean(1) * weight).sum() / weight.sum()
        x, w = spread(values, rows), spread(weight, rows)
        for pair in [(x, w), (x, weight), (values, w), (x.local, w.local)]:
            torch.testing.assert_close(hg.mean(*pair), expected)
        hg.mean(x, w).backward()
        torch.testing.assert_close(plain(x.grad), torch.autograd.grad(expected, values)[0])
        torch.testing.assert_close((hg.mean(x), hg.sum(x)), (values.mean(), values.sum()))
        with pytest.raises(hg.HalographError, match=r"\[7, 2\], but got shape \[2\]"):
            hg.mean(x, shares(2))

    run(job, workers=workers)


def test_a_sum_over_workers_refuses_what_is_whole_already(run, workers):
    def job():
        x = hg.distribute(Data(torch.ones(ROWS, 2), torch.tensor([[0], [1]]))).x
        assert hg.sum(x) == 2 * ROWS
        assert hg.sum(torch.tensor(hg.rank() + 1)) == sum(range(workers + 1))
        for whole in (x.sum(), x.sort(0).values) if workers > 1 else ():
            with pytest.raises(hg.HalographError, match="once for each"):
                hg.sum(whole)

    run(job, workers=workers)
