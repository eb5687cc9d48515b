import copy
import inspect
import io
import re

import pytest
import torch
import torch.nn.functional as F
from spreading import assert_as_plain, plain, random_layout, spread
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

import halograph as hg
from halograph.spread import gathers

VIEWS = [
    lambda x: x[2:7],
    lambda x: x[1::2][1:, 0],
    lambda x: x[:, 1][:5],
    lambda x: x[3],
    lambda x: x[1:][0][1:],
    lambda x: x[4, 2],
    lambda x: x.narrow(0, 1, 4).t(),
    lambda x: x.diagonal(),
    lambda x: x[2:].unfold(0, 2, 2)[1],
    lambda x: x.view(-1)[5:20],
    lambda x: x[::2].contiguous(),  # These are copies.
    lambda x: x.t().flatten(),
    lambda x: x[[1, 2]],
]


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def changed_both_ways(view_of, x, w):
    x = x * 1
    view, other = view_of(x), x[1:6]
    view += w
    seen = [x * 1, other * 1]
    x.mul_(3)
    seen.append(view * 1)
    other[2:].sub_(w)
    seen.append(view * 1)
    view.detach().mul_(2)
    view.data.add_(1)
    return x, view, other, seen


@pytest.mark.parametrize("workers", [1, 3])
def test_a_view_and_its_base_see_each_others_changes(run, workers):
    def job():
        for seed, view_of in enumerate(VIEWS):
            x, w = spread(drawn(9, 3), random_layout(9, seed)), drawn()
            assert_as_plain(changed_both_ways, view_of, x, w, gathers=None)
            with torch.inference_mode():
                got, expected = (changed_both_ways(view_of, y, w)[:3] for y in (x, plain(x)))
                torch.testing.assert_close([plain(y) for y in got], list(expected))

    run(job, workers=workers)


def test_a_view_of_a_parameter_follows_its_steps(run):
    def trained(x):
        views = x[:4], x[5], x.diagonal()
        numbers = x.data[2:]
        for _ in range(2):
            x.grad = None
            sum((plain(view) ** 3).sum() for view in views).backward(retain_graph=True)
            with torch.no_grad():
                x -= 0.1 * x.grad
            x.data.mul_(0.5)
        seen = [plain(view).detach().clone() for view in (*views, numbers)]
        with pytest.raises(RuntimeError, match="leaf Variable"):
            views[0].zero_()
        return seen, [view.detach() for view in views]

    def job():
        assert_as_plain(trained, spread(drawn(9, 3), random_layout(9)), gathers=None)

    run(job)


def test_a_row_prints_and_saves_as_a_plain_tensor(run):
    def job():
        x = spread(torch.arange(6.0).view(3, 2), random_layout(3))
        assert (repr(x[1]), f"{x[2, 1]:.2f}") == ("tensor([2., 3.])", "5.00")
        torch.save(x[1], file := io.BytesIO())
        for row in (copy.deepcopy(x[1]), torch.load(io.BytesIO(file.getvalue()))):
            assert (type(row), row.tolist()) == (torch.Tensor, [2, 3])

    run(job)


@pytest.mark.parametrize("workers", [1, 3])
def test_what_a_gathered_call_changes_is_written_back(run, workers):
    def into(x, order):
        result = torch.sort(x * 2, dim=0, out=(x, order))
        assert result.values is x
        assert result[1] is order

    def each_row(x):
        for number, row in enumerate(x):
            row += number

    def statistics(x):
        F.batch_norm(torch.arange(18.0).view(2, 9), x[:, 0], torch.ones(9), training=True)

    def job():
        rows = random_layout(9, 3)
        x = spread(torch.randn(9, 3), rows)
        assert_as_plain(into, x, spread(torch.zeros(9, 3).long(), rows), gathers=None)
        assert_as_plain(each_row, x, gathers=1)
        assert_as_plain(statistics, x, gathers=None)
        assert_as_plain(lambda x: x[2:].fill_diagonal_(7), x, gathers=1)
        assert_as_plain(
            lambda x: torch.cummax(x[:, 0], 0, out=(x[:, 1], torch.zeros(9).long())), x, gathers=2
        )
        edges = spread(torch.randint(9, (2, 9)), rows, 1)
        assert_as_plain(lambda e: torch.cat([e, EdgeIndex([[0], [1]])], 1) + 0, edges)
        assert_as_plain(lambda e: torch.kron(e, EdgeIndex([[0], [1]])) + 0, edges, gathers=1)

    run(job, workers=workers)


def test_a_change_that_would_be_lost_is_refused(run):
    def job():
        x = spread(torch.randn(9, 3), random_layout(9))
        before = plain(x)
        with pytest.raises(hg.HalographError, match="`resize_` would change the shape"):
            x.resize_(3, 9)
        with pytest.raises(hg.HalographError, match="`untyped_storage` is not possible"):
            x.untyped_storage()
        with pytest.raises(RuntimeError, match="TorchScript"):
            torch.jit.CompilationUnit("def clear(x):\n    x[0] = 0.0\n").clear(x)
        assert torch.equal(plain(x), before)
        with pytest.raises(hg.HalographError, match="two views of the same spread tensor"):
            torch.linalg.qr(torch.eye(3), out=(x[:3], x[2:5]))

    run(job)


def test_a_large_gather_warns_once_and_strict_refuses_any(run):
    def job():
        size = gathers.LARGE + 2**20
        large = spread(torch.zeros(size // 2**20, 2**20, dtype=torch.uint8), random_layout(65))
        with pytest.warns(UserWarning, match="gathers a whole tensor") as caught:
            _, line = large.triu(), inspect.currentframe().f_lineno
        where = re.escape(f"{job.__code__.co_filename}:{line}")
        assert re.match(f"`triu` at {where} .* of 65.0 MB", str(caught[0].message))
        large.triu()

        small = spread(torch.eye(3), random_layout(3))
        small.rows.gathers.strict = large.rows.gathers.strict = True
        assert (small[1].tolist(), small[1:, 0].tolist()) == ([0, 1, 0], [0, 0])
        for call in (small.triu, large.numpy):
            with pytest.raises(hg.HalographError, match=r"test_views.py:.* strict=True forbids"):
                call()

    run(job, workers=1)


def test_workers_with_hardly_any_rows_know_what_is_contiguous(run):
    def job():
        edges = hg.distribute(Data(torch.ones(2, 2), torch.tensor([[0, 1], [1, 0]]))).edge_index
        images = torch.ones(2, 2, 2, 2).to(memory_format=torch.channels_last)
        rows = random_layout(2)
        ids, pairs = spread(torch.tensor([1, 0]), rows), spread(torch.eye(2), rows, 1)
        images = spread(images.permute(0, 2, 3, 1), rows).permute(0, 3, 1, 2)
        results = [
            edges,
            edges[:, ids],
            pairs.index_copy(1, ids, pairs),
            torch.cat([images] * 2, 1),
        ]
        assert [x.is_contiguous() for x in results] == [True] * 4

    run(job, workers=3)
