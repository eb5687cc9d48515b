"""Keyed dropout, inside and outside a parallelized model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference import assert_equal
from spreading import plain, random_layout, spread
from torch.utils.checkpoint import checkpoint

import halograph as hg

pytestmark = pytest.mark.device

X = torch.rand(40, 40, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1
KINDS = [
    (lambda x: F.dropout(x, 0.3), X[:, 0, 0], 0),
    (lambda x: F.dropout(x * 1, 0.3, inplace=True), X[0], 0),
    (lambda x: torch.dropout(x, 0.3, True), X, 1),
    (lambda x: F.dropout(x, 0.3), X[0].t(), 1),
    (lambda x: F.alpha_dropout(x, 0.3, True), X, 0),
    (lambda x: F.dropout1d(x, 0.3), X[0], 0),
]


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_masks_and_generators_are_the_same_on_any_workers(run):
    def results():
        found = []
        for seed, (function, whole, axis) in enumerate(KINDS):
            for drop in (function, hg.parallelize(Calls(function))):
                x = spread(whole.clone().requires_grad_(), random_layout(40, seed), axis)
                out = plain(drop(x))
                out.square().sum().backward()
                found += [out.detach().cpu(), plain(x.grad).cpu()]
                assert x.rows.gathers.count == 0
        next_draw = torch.rand(1, dtype=torch.float64)
        assert hg.sum(next_draw).item() == pytest.approx(next_draw.item() * hg.num_workers())
        return found

    alone = run(results, workers=1)
    assert_equal(run(results, workers=3), alone)
    # Each number takes one of the two values that torch gives it.
    for (function, whole, _), out in zip(KINDS, alone[::4], strict=True):
        torchs = torch.stack([function(whole) for _ in range(60)])
        is_dropped = out.isclose(torchs.amin(0))
        assert (is_dropped | out.isclose(torchs.amax(0))).all()
        assert 0.05 < is_dropped.double().mean() < 0.6


def test_evaluating_gives_the_tensor_itself_and_a_bad_chance_is_refused():
    x = spread(X, random_layout(40))
    assert F.dropout(x, training=False) is x
    with pytest.raises(ValueError, match="between 0 and 1"):
        F.dropout(x, 1.5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_checkpoint_draws_the_same_mask_again(run, reentrant):
    def square(x):  # Its backward pass reads the second run's numbers.
        return F.dropout(x).square()

    def again(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    def check():
        rows, inside = random_layout(40), hg.parallelize(Calls(again(square)))
        around = again(hg.parallelize(Calls(square)))
        drops = [again(square), inside, inside, copy.deepcopy(inside), around, around]
        for is_seeded_alike in (False, True):
            inputs, outs = [spread(X.clone().requires_grad_(), rows) for _ in drops], []
            for drop, x in zip(drops, inputs, strict=True):
                if is_seeded_alike:
                    torch.manual_seed(1)
                outs.append(plain(drop(x)))
            sum(outs).sum().backward()
            assert_equal([plain(x.grad).cpu() * X / 2 for x in inputs], outs)
            assert len(torch.stack(outs).unique(dim=0)) == (4 if is_seeded_alike else 6)

    run(check, workers=2)


def test_a_checkpoint_that_does_not_restore_the_generator_is_an_error():
    x = spread(X.clone().requires_grad_(), random_layout(40))
    out = checkpoint(lambda: F.dropout(x).square(), use_reentrant=False, preserve_rng_state=False)
    with pytest.raises(hg.HalographError, match="preserve_rng_state"):
        plain(out).sum().backward()
