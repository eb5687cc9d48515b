"""Spread tensors on random layouts, and comparing a function on them with plain torch."""

import torch
from torch.utils._pytree import tree_leaves

import halograph as hg
from halograph.spread.layout import Layout
from halograph.spread.tensor import Spread


def random_layout(total, seed=0, nodes=None):
    """Shuffled and uneven. With every fourth seed, the last worker has no rows."""
    generator = torch.Generator().manual_seed(seed)
    holders = max(1, hg.num_workers() - (seed % 4 == 3))
    order = torch.randperm(total, generator=generator)
    index = order[torch.randint(holders, (total,), generator=generator) == hg.rank()]
    index = index.to(hg.device())
    return Layout(len(index), total, lambda: index, nodes=nodes)


def spread(whole, rows, axis=0):
    """A new leaf."""
    local = whole.detach().to(hg.device()).index_select(axis, rows.index)
    return Spread(local, rows, axis).requires_grad_(whole.requires_grad)


def plain(value):
    return value.whole("a test", asked=True) if isinstance(value, Spread) else value


def assert_as_plain(function, *arguments, gathers=0):
    """`function` gives the values and the gradients that it gives on whole tensors, after so many
    gathers. With `gathers=None`, after any number."""

    def leaf(x):
        if not isinstance(x, torch.Tensor):
            return x
        return plain(x).detach().clone().requires_grad_(x.requires_grad)

    wholes = [leaf(x) for x in arguments]
    given = [
        spread(leaf(x), x.rows, x.axis) if isinstance(x, Spread) else leaf(x) for x in arguments
    ]
    counters = {id(x.rows.gathers): x.rows.gathers for x in given if isinstance(x, Spread)}
    before = sum(counter.count for counter in counters.values())
    got, expected = (_results(function, inputs) for inputs in (given, wholes))
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
    assert gathers in (None, sum(counter.count for counter in counters.values()) - before)


def _results(function, inputs):
    torch.manual_seed(0)
    outputs = [plain(out) for out in tree_leaves(function(*inputs))]
    trained = [out for out in outputs if isinstance(out, torch.Tensor) and out.requires_grad]
    if trained:
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(out.shape, generator=generator).to(out) for out in trained]
        torch.autograd.backward(trained, weights)
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    return {
        "outputs": outputs,
        "inputs": [plain(x) for x in tensors],
        "gradients": [plain(x.grad) for x in tensors],
    }
