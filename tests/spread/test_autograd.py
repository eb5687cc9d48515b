"""Autograd's interface on spread tensors, and on the parameters beside them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from spreading import assert_as_plain, plain, random_layout, spread
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GraphSAGE

import halograph as hg
from halograph.cluster.worker import current_worker
from halograph.spread.tensor import Spread

pytestmark = pytest.mark.parametrize("workers", [1, 3])
ROWS = 7


def drawn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same(got, expected):
    torch.testing.assert_close(tree_map(plain, got), expected, rtol=1e-9, atol=1e-9)


def test_gradients_that_the_user_gives_and_gets_are_true(run, workers):
    def from_rows(x, w, grad):
        hidden, seen = x * w, []
        hidden.retain_grad()
        hidden.register_hook(lambda grad: seen.append(grad.clone()) or grad.clamp(max=0.5))
        x.register_hook(lambda grad: grad + 1)
        x.grad = grad.detach().clone()
        hidden.exp().backward(grad.detach())
        return seen, hidden.grad

    def asked(x, w, grad):
        hidden = x * w
        return torch.autograd.grad([hidden.exp(), hidden.sum()], [x, hidden, w], [grad, None])

    def penalty(x, w, grad):
        out = F.batch_norm(x * w, None, None, w, training=True).softmax(0) * x.std(0)
        slopes = torch.autograd.grad(out, [x, w], grad, create_graph=True)
        return (slopes[0].norm(dim=0) - 1).square().mean() + (slopes[1] * x).sum()

    def only_some(x, w, grad):
        torch.autograd.backward(x * w, grad, inputs=[x])

    def job():
        rows = random_layout(ROWS, 3)
        x, other = spread(drawn(ROWS, 2), rows), random_layout(ROWS, 1, rows)
        for function in (from_rows, asked, penalty, only_some):
            for grad in (drawn(ROWS, 2), spread(drawn(ROWS, 2), other)):
                assert_as_plain(function, x, drawn(2), grad)
        with pytest.raises(RuntimeError, match="only for scalar outputs"):
            x.exp().backward()
        with pytest.raises(RuntimeError, match=r"shape \[2\] does not fit"):
            x.exp().backward(drawn(2))

    run(job, workers=workers)


def test_replicated_parameters_show_only_true_gradients(run, workers):
    def steps(w, b, x):
        seen = []
        w.register_hook(lambda grad: seen.append(grad.clone()) or grad.square())
        b.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
        slopes = torch.autograd.grad((x * w).tanh().mean(), [w, b], allow_unused=True)
        (slope,) = torch.autograd.grad((x * b).tanh().mean(), b, create_graph=True)
        (x * slope).sigmoid().sum().backward()
        for _ in range(2):
            (x * w).tanh().sum().backward()
        (x * b * w).exp().sum().backward(inputs=[b])
        return seen, slopes, w.grad, b.grad

    def job():
        x, leaves = drawn(ROWS, 2).detach(), [drawn(2), drawn(2)]
        expected = steps(*copy.deepcopy(leaves), x)
        current_worker().gradients.replicate(leaves)
        assert_same(steps(*leaves, spread(x, random_layout(ROWS, 3))), expected)

    run(job, workers=workers)


def test_a_hook_on_one_worker_holds_up_nobody(run, workers):
    def job():
        x, w, seen = drawn(ROWS, 2).detach(), drawn(2), []
        if hg.rank() == 0:
            w.register_hook(seen.append)
        current_worker().gradients.replicate([w])
        hg.sum(spread(x, random_layout(ROWS)).local * w).backward()
        assert_same(seen, [x.sum(0)] if hg.rank() == 0 else [])

    run(job, workers=workers)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        return x.cumsum(0) * scale

    @staticmethod
    def backward(ctx, grad):
        return -grad, (grad * ctx.saved_tensors[0]).sum(0)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def doubled_in_place(x):
    Doubled.apply(hidden := x + 1)
    return hidden


def with_module_hook(x):
    module = nn.Tanh()
    module.register_full_backward_hook(lambda _, grads, __: (grads[0].cumsum(0),))
    return module(x)


def test_functions_and_checkpoints_lose_no_gradient(run, workers):
    def job():
        x = spread(drawn(ROWS, 2), random_layout(ROWS, 3))
        assert_as_plain(lambda x, w: Reversed.apply(x * 2, w) * x, x, drawn(2), gathers=1)
        assert_as_plain(doubled_in_place, x, gathers=1)
        assert_as_plain(with_module_hook, x, gathers=1)
        for reentrant in (True, False):

            def saving(x, w, reentrant=reentrant):
                return checkpoint(lambda h: (h * w).softmax(0), x * 2, use_reentrant=reentrant)

            assert_as_plain(saving, x, drawn(2))
        with pytest.raises(hg.HalographError, match="gradient would be lost"):
            checkpoint(lambda w: x * w, drawn(2), use_reentrant=True)

    run(job, workers=workers)


@pytest.mark.parametrize("is_registered", [True, False])
def test_a_sparse_embedding(run, workers, is_registered):
    def trained(table, ids):
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            table(ids + step).tanh().sum().backward()
            assert table.weight.grad.is_sparse
            norm = table.weight.grad.to_dense().norm()
            assert_same(hg.clip_grad_norm_(table, 0.5), norm)
            optimizer.step()
        return table.weight

    def job():
        table, ids = nn.Embedding(20, 2, sparse=True).double(), torch.randint(9, (ROWS,))
        expected = trained(copy.deepcopy(table), ids)
        table = hg.parallelize(table) if is_registered else table
        assert_same(trained(table, spread(ids, random_layout(ROWS, 3))), expected)

    run(job, workers=workers)


class Learnt(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows, self.scale = nn.Parameter(rows), nn.Parameter(torch.ones(2))

    def forward(self):
        return (self.rows * self.scale.exp()).tanh()


def test_a_spread_parameter_trains(run, workers):
    def trained(rows, kind, options):
        model = Learnt(rows).double()
        if kind is torch.optim.AdamW and isinstance(rows, Spread):
            hg.parallelize(model)
        optimizer = kind(model.parameters(), lr=0.1, **options)

        def closure():
            optimizer.zero_grad(set_to_none=kind is not torch.optim.SGD)
            (loss := model().var(0).sum()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_value_(model.parameters(), 0.04)
            return loss

        optimizer.step(closure)
        best = copy.deepcopy(model.state_dict())
        optimizer.step(closure)
        last = model.rows.detach().clone()
        model.load_state_dict(best)
        optimizer.step(closure)
        norm = hg.clip_grad_norm_(model, 0.01)
        return norm, last, dict(model.state_dict()), model.rows.grad

    def job():
        whole, rows = torch.randn(ROWS, 2), random_layout(ROWS, 3)
        for kind, options in [
            (torch.optim.Adam, {"weight_decay": 0.1}),
            (torch.optim.AdamW, {}),
            (torch.optim.SGD, {"momentum": 0.9}),
            (torch.optim.Adagrad, {}),
            (torch.optim.RMSprop, {}),
        ]:
            expected = trained(whole.clone(), kind, options)
            assert_same(trained(spread(whole, rows), kind, options), expected)
        assert rows.gathers.count == 0

    run(job, workers=workers)


def test_a_shards_model_gives_true_gradients_when_asked(run, workers, tmp_path):
    x, edges, y = drawn(30, 4).detach(), torch.randint(30, (2, 90)), torch.randint(3, (30,))
    graph, weight = hg.build(tmp_path / "store", edges, x=x, y=y), drawn(3).detach().exp()

    def job():
        shard, model = hg.Shard(graph), GraphSAGE(4, 5, 2, 3).double()
        loss = F.cross_entropy(model(x, edges), y, weight)
        expected = torch.autograd.grad(loss, list(model.parameters()))
        out = hg.parallelize(model)(shard.x, shard.edge_index)
        loss = hg.mean(F.cross_entropy(out, shard.y, reduction="none"), weight=weight[shard.y])
        assert_same(torch.autograd.grad(loss, list(model.parameters())), expected)

    run(job, workers=workers)
