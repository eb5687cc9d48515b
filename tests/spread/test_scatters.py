from functools import partial
from itertools import product

import pytest
import torch
from spreading import assert_as_plain, random_layout, spread

import halograph as hg
from halograph.cluster.worker import current_worker
from halograph.spread.rules.scatters import put
from halograph.spread.tensor import Spread

NODES, EDGES = 9, 23
REDUCTIONS = ("sum", "mean", "amax", "amin", "prod")


def tied(*shape):
    """Few values, so that maxima tie and products meet zeros."""
    return torch.randint(-1, 3, shape).double().requires_grad_()


def placed(whole, *_):
    return whole.detach().to(hg.device()).requires_grad_(whole.requires_grad)


def layouts(seed):
    torch.manual_seed(seed)
    nodes = random_layout(NODES, seed)
    return nodes, random_layout(EDGES, seed + 1, nodes)


def reduced(target, index, entries, *, how, include_self):
    return target.clone().scatter_reduce_(0, index, entries, how, include_self=include_self)


def assigned(x, index, values):
    x = x.clone()
    if isinstance(index, Spread):
        return put(x, 1, index, values)
    x[:, index] = values
    return x


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_reductions_equal_plain_torch(run, workers):
    def job():
        for seed, how, include_self in product((0, 2, 3), REDUCTIONS, (True, False)):
            nodes, edges = layouts(seed)
            function = partial(reduced, how=how, include_self=include_self)
            entries = spread(tied(EDGES, 2), edges)
            index = torch.randint(NODES - 1, (EDGES, 2))
            assert_as_plain(function, spread(tied(NODES, 2), nodes), spread(index, edges), entries)
            assert_as_plain(function, placed(tied(4, 2)), placed(index % 3), entries)
            target, counts = torch.randint(-5, 5, (NODES,)), torch.randint(-5, 5, (EDGES,))
            assert_as_plain(function, spread(target, nodes), *map(placed, (index[:, 0], counts)))

    run(job, workers=workers)


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_sums_and_assignments_equal_plain_torch(run, workers):
    def job():
        for seed, place in product(range(4), (spread, placed)):
            nodes, edges = layouts(seed)
            ids = spread(torch.randint(NODES - 1, (EDGES,)), edges)
            signed = spread(torch.randint(-NODES, NODES, (EDGES,)), edges)
            x, rows = place(tied(3, NODES), nodes, 1), spread(tied(3, EDGES), nodes.even(EDGES), 1)
            vector, entries = place(tied(NODES), nodes), spread(tied(EDGES), edges)
            gathers = int(place is placed)  # A plain matrix of all nodes is changed in place.
            assert_as_plain(lambda x, i, v: x.index_add(-1, i, v, alpha=2), x, ids, rows)
            assert_as_plain(lambda x, i: x.index_fill(1, i, 7), x, signed)
            assert_as_plain(assigned, x, signed, placed(tied(3, 1)), gathers=gathers)
            assert_as_plain(lambda x, i, v: x.clone().scatter_add_(0, i, v), vector, ids, entries)
            assert_as_plain(lambda x, i, v: x.index_put((i,), v, True), vector, signed, entries)
            assert_as_plain(lambda x, i: x.scatter(0, i, True), vector > 9, ids)
            if hg.device().type == "cpu":  # Elsewhere any of a repeated id's values may stay.
                assert_as_plain(assigned, x, signed, rows, gathers=gathers)
                assert_as_plain(lambda x, i, v: x.scatter(0, i, v), vector, ids, entries)
                assert_as_plain(lambda x, i, v: x.index_copy(1, i, v), x, ids, rows)

    run(job, workers=workers)


def test_only_partial_results_for_other_workers_travel(run):
    def job():
        nodes, edges = layouts(0)
        x, sent = spread(torch.zeros(NODES, 1000), nodes), current_worker().group.bytes_sent
        entries = spread(torch.ones(EDGES, 1000), edges)
        own = nodes.index[torch.randint(nodes.count, (edges.count,))]
        for ids, rows in ((own, 0), (torch.zeros_like(own), 2)):
            x.index_add_(0, Spread(ids, edges), entries)
            before = sent.total()
            x.index_add_(0, Spread(ids, edges), entries)
            assert hg.sum(torch.tensor(sent.total() - before)) == 4000 * rows
        with pytest.raises(RuntimeError, match="index 9 is out of range"):
            x.index_add_(0, spread(torch.arange(EDGES).clamp(max=NODES), edges), entries)

    run(job)
