import random

import numpy as np
import pytest
import torch
from spreading import assert_as_plain, plain, random_layout, spread
from torch_geometric import EdgeIndex, Index
from torch_geometric.utils import add_remaining_self_loops, add_self_loops, remove_self_loops

import halograph as hg
from halograph.cluster import group
from halograph.spread.tensor import Spread

ROWS = 11


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def random_key(draw, shape, axis, layouts):
    """A key for each axis, with at most one mask or list of ids, and none that repeats."""
    key, listed = [], draw.randrange(len(shape) + 1)
    for dim, size in enumerate(shape):
        mask, ids = torch.rand(size) < draw.random(), torch.randperm(size)[: draw.randint(0, size)]
        ends = [draw.choice([None, draw.randint(-size - 1, size + 1)]) for _ in range(2)]
        options = [slice(None), slice(*ends, draw.randint(1, 3)), draw.randrange(-size, size)]
        if dim == listed:
            options = [mask, mask.numpy(), ids - size, ids.int(), ids.tolist(), ids.numpy()]
            options += [spread(mask, rows) for rows in layouts if dim == axis] * 2
        key += [None] * (draw.random() < 0.15) + [draw.choice(options)]
    start = draw.randrange(len(key) + 1)
    if all(isinstance(item, slice) for item in key[start : start + 2]):
        key[start : start + 2] = [...]
    return key


def assigned(x, value, *key):
    x = x * 1
    x[key] = value
    return x


@pytest.mark.device
@pytest.mark.parametrize("workers", [1, 3])
def test_random_keys_read_and_write_as_in_torch(run, workers):
    def job():
        for seed in range(60):
            draw, rows = random.Random(seed), random_layout(ROWS, seed)
            shape = [draw.randint(1, 4) for _ in range(draw.randint(1, 3))]
            shape[axis := draw.randrange(len(shape))] = ROWS
            x = spread(drawn(*shape), rows, axis)
            key = random_key(draw, shape, axis, [rows, random_layout(ROWS, seed + 1, rows)])
            assert_as_plain(lambda x, *key: x[key], x, *key)
            size = plain(x)[tuple(map(plain, key))].shape
            value = drawn(*[draw.choice([1, n, n]) for n in size[draw.randint(0, len(size)) :]])
            assert_as_plain(assigned, x, draw.choice([2.5, value.to(hg.device())]), *key)

    run(job, workers=workers)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_usual_selections_gather_nothing(run, workers):
    ids, square = torch.tensor([3, -1, 3, 0, 7]), torch.tensor([[1, 2, 2], [9, 0, 1]])
    forms = [
        lambda x, y, m, w: (x[ids], x[square], x[:, square % 4], x[Index(ids % ROWS)]),
        lambda x, y, m, w: (
            x[EdgeIndex(square)],
            x[range(2, 5)],
            x[np.int64(2), 1],
            x[[]],
            x - x[:1],
        ),
        lambda x, y, m, w: (x[torch.arange(ROWS), y], x[ids, y[ids]], x[m, y[m]], x[ids, [1]]),
        lambda x, y, m, w: (w[m], w[m, 1:], w[torch.arange(ROWS), y], w[y, y], x[y], w[y]),
        lambda x, y, m, w: (x[x > 0], w[x > 0], x[w > 0], x[m][x[m] > 0], x[m][1:][[0, 0]]),
        lambda x, y, m, w: (x.masked_select(m[:, None]), torch.masked_select(w, x > 0)),
        lambda x, y, m, w: (x.index_select(0, ids % ROWS), x.index_select(-2, torch.tensor(2))),
        lambda x, y, m, w: (m.nonzero(), torch.where(x > 0), y.nonzero(as_tuple=True)),
        lambda x, y, m, w: (x.narrow(0, -4, 3), x.split(4), x.split([0, 5, 6]), x.chunk(3)),
        lambda x, y, m, w: (torch.split(x, 7), x.select(0, -2), x.flip(0), torch.flip(x, [1, 0])),
        lambda x, y, m, w: torch.cat([w[:2], x[m], torch.tensor([]), x, w, x[ids], w[:0]]),
        lambda x, y, m, w: (x.cumsum(0), m.cumsum(-1), torch.cumsum(x[m], dim=0)),
        lambda x, y, m, w: (assigned(x, x[m] * 2, m), assigned(x, w[0, 0], x > 0)),
        lambda x, y, m, w: (assigned(x, w[:5], ids).detach(), assigned(x, x[5:], slice(6))),
        lambda x, y, m, w: (assigned(x, 1, torch.arange(ROWS), y), assigned(x, y, ..., 0)),
    ]

    def job():
        for seed in (0, 3):
            rows = random_layout(ROWS, seed)
            x, y = spread(drawn(ROWS, 4), rows), spread(torch.randint(4, (ROWS,)), rows)
            mask = spread(torch.arange(ROWS) % 3 > 0, rows)
            for form in forms:
                assert_as_plain(form, x, y, mask, drawn(ROWS, 4))

    run(job, workers=workers)


def test_bad_keys_fail_as_in_torch(run):
    def job():
        x = spread(drawn(ROWS, 4).detach(), random_layout(ROWS, 3))
        keys = [ROWS, [-12], (0, 0, 0), torch.ones(5).bool(), (..., [4]), torch.ones(2), (..., 4)]
        for key in [*keys, ([0, 1], [0, 1, 2]), slice(None, None, -1)]:
            with pytest.raises((IndexError, ValueError)) as expected:
                plain(x)[key]
            with pytest.raises(expected.type):
                x[key]
        with pytest.raises(RuntimeError, match="shape mismatch"):
            x[[0, 1]] = torch.ones(3, 4).double()

    run(job)


def test_an_index_that_differs_between_workers_is_refused(run):
    def job():
        x, rank = spread(drawn(ROWS), random_layout(ROWS)), hg.rank()
        for key in ([rank, 5], torch.arange(ROWS) > rank, slice(rank + 2), rank):
            with pytest.raises(hg.HalographError, match=r"Workers 0 and 1 .* seed its generator"):
                x[key]
        for keys in ([[1, 2], [3, 4]], [slice(3), slice(4)], [slice(ROWS), slice(4)]):
            for known in keys:  # First only one worker has met its index before, and then all.
                x[known]
                with pytest.raises(hg.HalographError, match="Workers 0 and 1"):
                    x[keys[rank == 1]]
        with pytest.raises(hg.HalographError, match="Workers 0 and 1"):
            x.index_add(0, torch.full([ROWS], rank), x)
        with pytest.raises(hg.HalographError, match="Workers 0 and 1"):
            torch.stack([x] * 3, 1)[:, [rank]]

    run(job)


def test_an_index_whose_data_is_replaced_selects_anew(run):
    def job():
        x = spread(torch.arange(ROWS), random_layout(ROWS))
        for index, new in [(x > 3, x < 2), (x // 2, x % 2)]:
            x[index]
            index.data = new
            assert x[index].tolist() == plain(x)[plain(new)].tolist()

    run(job)


def test_selections_share_a_layout_and_are_found_again_without_an_exchange(run):
    def job():
        rows = random_layout(ROWS)
        x, y = spread(drawn(ROWS, 2), rows), spread(torch.arange(ROWS), rows)
        mask, ids = y > 3, np.array([4, 2])
        keys = [mask, ids, plain(mask), slice(3)]
        layouts = [x[key].rows for key in keys]
        assert x[y > 3].rows is layouts[0] is layouts[2]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(group, "all_to_all", None)
            assert [y[key].rows for key in keys] == layouts
            patch.setattr(group, "all_reduce", None)  # Only plain indices are compared.
            assert y[mask].rows is layouts[0]
        mask[0], ids[0] = True, 5
        assert (y[mask].tolist(), y[ids].tolist()) == ([0, *range(4, ROWS)], [5, 2])
        for seed in range(40):
            x[[seed % ROWS, seed // ROWS, 0]]
        assert x[:3].rows is not layouts[3]

    run(job)


def test_keys_do_not_depend_on_the_workers(run):
    def job():
        x = spread(torch.arange(ROWS), random_layout(ROWS))
        rows = torch.cat([x[x > 4], x[[1, 1]], x[2:5], torch.arange(3), x.flip(0)]).rows
        return Spread(rows.keys, rows).tolist()

    keys = run(job)
    assert keys == run(job, workers=1)


def test_a_long_chain_of_selections_needs_no_deep_recursion(run):
    def job():
        x = spread(torch.arange(600), random_layout(600))
        for n in range(599):
            x = x[x > n]
        assert x.tolist() == [599]

    run(job, workers=1)


def test_edges_and_weights_stay_aligned_when_loops_come_and_go(run):
    def job():
        nodes = random_layout(ROWS)
        rows = random_layout(30, 1, nodes)
        edges, weight = spread(torch.randint(ROWS, (2, 30)), rows, 1), spread(drawn(30), rows)
        for change in (
            remove_self_loops,
            lambda *given: add_self_loops(*given, num_nodes=ROWS),
            lambda *given: add_remaining_self_loops(*given, num_nodes=ROWS),
        ):
            assert_as_plain(change, edges, weight)
            first, again = change(edges, weight), change(edges, weight)
            assert first[0].rows is first[1].rows is again[0].rows
        assert torch.equal(first[0].local[0, -nodes.count :], nodes.index)

    run(job)
