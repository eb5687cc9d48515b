"""Programs for `hg.Shard`: what they compute is the whole graph's, or they are refused."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from reference import assert_equal, awkward_graph
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import degree, scatter

import halograph as hg
from halograph.spread.own_rows import OwnRows

pytestmark = pytest.mark.device

DATA = awkward_graph()
IDS = torch.tensor([7, 3, 11, 3])
PAIRS = torch.tensor([[1, 5, 9], [8, 2, 2]])
MASK = torch.arange(60) % 3 == 1
WEIGHT = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return hg.build(tmp_path_factory.mktemp("own_rows") / "store", DATA)


def uneven(graph):
    """Of three workers, one has as many nodes as x has columns, and one has none."""
    return hg.Shard(graph, placement=np.where(np.arange(60) % 12 == 1, hg.num_workers() > 1, 0) * 1)


class Apply(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.conv = function, pyg.GCNConv(5, 5).double()

    def forward(self, *arguments):
        return self.function(self.conv, *arguments)


def on(data, tensor):
    return tensor.to(data.x.device)


def adjacency(edge_index, size):
    ones = torch.ones(edge_index.size(1), dtype=torch.float64, device=edge_index.device)
    return torch.sparse_coo_tensor(edge_index, ones, (size, size), check_invariants=False)


WHOLE_GRAPH_CODE = {
    "ids": lambda d: d.x[on(d, IDS)],
    "a list of ids": lambda d: d.x[[4, 2], :2],
    "index_select": lambda d: d.x.relu().index_select(0, on(d, IDS)),
    "pairs": lambda d: d.x[on(d, PAIRS)].prod(0).sum(-1),
    "a whole mask": lambda d: d.x[on(d, MASK)],
    "a whole tensor": lambda d: d.x * on(d, MASK)[:, None],
    "a mean loss": lambda d: F.cross_entropy(d.x[:, :3], d.y, weight=on(d, WEIGHT)),
    "batchmean": lambda d: F.kl_div(d.x.log_softmax(1), d.x.softmax(1) ** 2, reduction="batchmean"),
    "an accuracy": lambda d: (d.x.argmax(1) == d.y).double().mean(),
    "a ratio of sums": lambda d: (d.y == 1).sum() / (d.y > 0).sum(),
    "a sum by a length": lambda d: torch.tensor(((d.y == 1).sum() / len(d.y)).item()),
    "a ratio of ints": lambda d: torch.tensor(int((d.y == 1).sum()) / int((d.y > 0).sum())),
    "a float by a length": lambda d: torch.tensor(float(d.x.sum()) / len(d.x)),
    "a ratio of items": lambda d: torch.tensor((0 + d.y.sum().item()) / (d.y > 0).sum().item()),
    "a rounded share": lambda d: torch.tensor(round(100 * d.y.sum().item() / len(d.y), 2)),
    "scaling by an item": lambda d: d.x / d.x.max().item(),
    "centring": lambda d: d.x - d.x.mean(0),
    "scaling": lambda d: d.x / d.x.abs().sum(0),
    "softmax over nodes": lambda d: d.x.t().softmax(-1),
    "pooling": lambda d: pyg.global_mean_pool(d.x, d.y, 3),
    "linear attention": lambda d: d.x @ (d.x.t() @ d.x),
    "out-degrees": lambda d: degree(d.edge_index[0], len(d.x)),
    "gcn_norm": lambda d: gcn_norm(d.edge_index, num_nodes=len(d.x))[1].sum(),
    "neighbours": lambda d: d.x[d.edge_index[0]],
    "a sparse matrix": lambda d: torch.sparse.mm(adjacency(d.edge_index, len(d.x)), d.x),
    "a flipped one": lambda d: torch.sparse.mm(adjacency(d.edge_index.flip(0), len(d.x)), d.x),
}


def test_whole_graph_code_is_right_on_one_worker(run, graph):
    def check():
        shard = hg.Shard(graph)
        assert not torch.equal(shard._local.n_id.cpu(), torch.arange(60))
        for name, code in WHOLE_GRAPH_CODE.items():
            torch.testing.assert_close(code(shard).cpu(), code(DATA), msg=name)

    run(check, workers=1)


def test_the_only_workers_rows_can_be_saved(graph, tmp_path):
    hg.save(tmp_path / "saved", rows=hg.Shard(graph).x)
    assert_equal(hg.load(tmp_path / "saved")["rows"], DATA.x)


def test_whole_graph_code_is_refused_on_several(run, graph):
    def passed():
        shard, names = hg.Shard(graph, placement=np.arange(60) % 3), []
        for name, code in WHOLE_GRAPH_CODE.items():
            try:
                code(shard)
                names.append(name)
            except hg.HalographError as error:
                names += [] if "hg.distribute" in str(error) else [name]
        assert names == []

    run(passed)


def test_whole_graph_code_is_right_within_a_model(run, graph):
    def check():
        shard = uneven(graph)
        for name, code in WHOLE_GRAPH_CODE.items():
            model = hg.parallelize(
                Apply(lambda _, data, code=code: code(data).double().exp().sum())
            )
            torch.testing.assert_close(
                model(shard).cpu(), code(DATA).double().exp().sum(), msg=name
            )

    run(check)


def test_numbers_that_were_read_may_still_be_joined(run, graph):
    def check():
        own, whole = uneven(graph).y.sum(), int(DATA.y.sum())
        assert int(hg.sum(torch.tensor(int(own)))) / 2 == whole / 2
        assert hg.sum(torch.tensor(own.item() / 4 + own.item())) == whole * 1.25
        assert f"{own.item():3d} {own.item()}" == f"{int(own):3d} {int(own)}"
        assert type(pickle.loads(pickle.dumps(own.item()))) is int

    run(check)


ROW_BY_ROW = [
    lambda d: F.normalize(d.x).mul(2).softmax(-1),
    lambda d: d.x.t().contiguous()[1:3].sum(0),
    lambda d: torch.stack([d.x, d.x.sin()]).mean(0),
    lambda d: torch.stack([d.x, d.x.sin()], 1).max(1).values,
    lambda d: torch.cat([d.x, F.one_hot(d.y, 3)], 1).split(3, 1)[1],
    lambda d: d.x[None].expand(2, -1, -1).permute(2, 1, 0)[0],
    lambda d: d.x.view(len(d.x), 5, 1).squeeze(-1) @ torch.ones(5, 5).to(d.x),
    lambda d: torch.einsum("nf,gf->gn", d.x, torch.ones(5, 5).to(d.x)).T,
    lambda d: on(d, WEIGHT)[d.y] * d.x.gather(1, d.y[:, None])[:, 0],
    lambda d: d.x[torch.arange(len(d.x)), d.y],
    lambda d: torch.zeros_like(d.x).scatter_(1, d.y[:, None], 1.0),
    lambda d: F.cross_entropy(d.x, d.y, reduction="none"),
    lambda d: torch.where(d.y[:, None] > 0, d.x, 0).topk(2).values,
    lambda d: F.l1_loss(d.x, d.x.sin(), reduction="none", weight=d.x.abs()),
    lambda d: degree(d.edge_index[1], len(d.x)),
    lambda d: scatter(d.edge_attr, d.edge_index[1], 0, len(d.x), "mean"),
]


def test_rows_keep_their_tags_through_row_wise_code(run, graph):
    def check():
        shard, centre = uneven(graph), hg.parallelize(Apply(lambda _, x: x - x.mean(0)))
        for number, code in enumerate(ROW_BY_ROW):
            own, whole = code(shard), code(DATA)
            assert isinstance(own, OwnRows), number
            assert_equal(shard.gather(centre(own)), whole - whole.mean(0))

    run(check)


def test_one_worker_alone_may_read_its_rows(run, graph):
    def read():
        shard = hg.Shard(graph, placement=np.arange(60) % 3)
        if hg.rank() != 1:
            return
        own = DATA.x[shard.n_id.tolist()]
        loaded = pickle.loads(pickle.dumps(shard.x.cpu()))
        assert type(loaded) is torch.Tensor
        assert_equal(loaded, own)
        assert repr(shard.x.cpu()) == repr(own)
        assert np.array_equal(shard.x.cpu().numpy(), own.numpy())
        assert f"{shard.x.sum():.5f}" == f"{own.sum():.5f}"
        assert int(shard.train_mask.sum()) == len(shard.x[shard.train_mask])
        assert_equal(copy.deepcopy(shard.x)[:4], own[:4])
        assert_equal(shard.x[(shard.x[:, 0] > 0).nonzero()[:, 0]], own[own[:, 0] > 0])
        places = torch.arange(20, device=hg.device())[shard.x[:, 0] > 0]
        assert_equal(shard.x[places], own[own[:, 0] > 0])
        assert_equal(shard.x[shard.x[:, 0].argsort()], own[own[:, 0].argsort()])
        assert_equal(shard.x + torch.ones(20, 1, device=hg.device()), own + 1)
        assert shard.edge_index.max() >= 20
        with pytest.raises(hg.HalographError, match="cannot be changed in place"):
            shard.edge_index.zero_()

    run(read)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_model_takes_own_rows_however_they_come(run, graph, workers):
    def nested(conv, inputs, more):
        x = inputs[0] + more["data"].x / more["data"].num_nodes
        return {"out": [conv(x - x.mean(0), more["data"].edge_index, more["weight"])]}

    def results(data, offset, weight, wrap):
        model = wrap(Apply(nested))
        given = Data(x=data.x, edge_index=data.edge_index, num_nodes=len(data.x))
        out = model([offset], {"data": given, "weight": weight})["out"][0]
        holding = wrap(Apply(lambda conv, h: conv(h * data.x.std(0), data.edge_index)))
        mask = data.y > 0
        head = wrap(Apply(lambda _, h, y: (h[mask] - h.mean(0)).sum(1) * y))
        return head(holding(out), data.y[mask]).square(), model.conv.lin.weight

    def check():
        whole = [DATA.x.cos().requires_grad_(), (DATA.edge_weight + 1).requires_grad_()]
        losses, expected = results(DATA, *whole, lambda model: model)
        losses.mean().backward()
        shard = uneven(graph)
        ids = [shard.n_id.tolist(), shard.e_id.tolist()]
        own = [
            x.detach()[i].to(hg.device()).requires_grad_() for x, i in zip(whole, ids, strict=True)
        ]
        losses, found = results(shard, *own, hg.parallelize)
        hg.mean(losses).backward()
        assert_equal(found.grad, expected.grad)
        for ours, theirs, index in zip(own, whole, ids, strict=True):
            assert_equal(ours.grad, theirs.grad[index])

    run(check, workers=workers)


def test_a_model_may_hold_own_rows_as_parameters_and_buffers(run, graph, tmp_path):
    class Holding(torch.nn.Module):
        def __init__(self, data):
            super().__init__()
            self.rows = torch.nn.Parameter(data.x.sin())
            self.register_buffer("y", data.y.clone())

        def forward(self):
            return F.cross_entropy(self.rows - self.rows.mean(0), self.y)

    def check():
        shard = hg.Shard(graph, placement=np.arange(60) % 3)
        plain, model = Holding(DATA), hg.parallelize(Holding(shard))
        for each in (plain, model):
            each().backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        assert_equal(shard.gather(model.rows), plain.rows - plain.rows.grad)
        with pytest.raises(hg.HalographError, match="one worker's rows"):
            hg.save(tmp_path / "saved", labels=shard.y)

    run(check)


def test_a_batch_norm_covers_the_plain_rows_of_all_workers(run):
    def check():
        plain, norm = (torch.nn.BatchNorm1d(5).double() for _ in range(2))
        part = torch.arange(60).split([45, 15, 0])[hg.rank()]
        assert_equal(hg.parallelize(norm)(DATA.x[part].to(hg.device())), plain(DATA.x)[part])
        assert_equal(norm(DATA.x.to(hg.device())), plain(DATA.x))
        assert_equal(norm.running_var, plain.running_var)

    run(check)


def test_other_norms_cover_them_too(run):
    def check():
        part = torch.arange(60).split([45, 14, 1])[hg.rank()]
        bare = Apply(lambda _, x: F.batch_norm(x.sin(), None, None, training=True))
        for norm in (bare, pyg.GraphNorm(5), pyg.BatchNorm(5, allow_single_element=True)):
            expected = norm.double()(DATA.x)[part]
            assert_equal(hg.parallelize(norm)(DATA.x[part].to(hg.device())), expected)

    run(check)


def test_dropout_knows_a_shards_rows_without_their_tags(run, graph):
    def dropped():
        shard, model = uneven(graph), hg.parallelize(Apply(lambda _, x: F.dropout(x)))
        return shard.gather(model(DATA.x[shard.n_id.tolist()].to(hg.device()))).cpu()

    assert_equal(run(dropped), run(dropped, workers=1))


def test_a_summed_loss_is_the_whole_graphs(run, graph):
    def check():
        plain, shard = Apply(lambda conv, *inputs: conv(*inputs)), uneven(graph)
        model = hg.parallelize(copy.deepcopy(plain))
        F.cross_entropy(plain(DATA.x, DATA.edge_index), DATA.y, reduction="sum").backward()

        def loss(reduction):
            return F.cross_entropy(model(shard.x, shard.edge_index), shard.y, reduction=reduction)

        for summed in (loss("sum"), loss("none").sum(), hg.sum(loss("none").sum())):
            model.zero_grad()
            summed.backward()
            assert_equal(model.conv.bias.grad, plain.conv.bias.grad)
        (grad,) = torch.autograd.grad(hg.sum(loss("none")), model.conv.bias)
        assert_equal(grad, plain.conv.bias.grad)
        with pytest.raises(hg.HalographError, match=r"backward pass.*hg\.distribute"):
            (loss("sum") / max(1, shard.num_nodes)).backward()

    run(check)


def test_sums_that_would_depend_on_the_workers_are_refused(run, graph):
    def check():
        shard = uneven(graph)
        with pytest.raises(hg.HalographError, match="covers the whole graph already"):
            hg.sum(hg.parallelize(Apply(lambda _, x: x.sum()))(shard.x))
        with pytest.raises(hg.HalographError, match="covers the whole graph already"):
            hg.parallelize(Apply(lambda _, x: hg.sum(x.sum())))(shard.x)
        assert_equal(shard.rows(shard.x, PAIRS).prod(0).mean(), DATA.x[PAIRS].prod(0).mean())
        scores = shard.rows(shard.x, PAIRS + hg.rank()).prod(0).sum(1)
        with pytest.raises(hg.HalographError, match=r"one worker's rows.*hg\.distribute"):
            F.binary_cross_entropy_with_logits(scores, torch.ones(3).to(scores))

    run(check)


def test_gradients_for_own_rows_are_the_whole_graphs(run, graph):
    def gradients(data, wrap):
        model, x = wrap(Apply(lambda conv, *inputs: conv(*inputs))), data.x.sin().requires_grad_()
        out = checkpoint(model, h := x.square(), data.edge_index, use_reentrant=False)
        found = torch.autograd.grad(out.square().sum(), [x, h], retain_graph=True)
        out.backward(data.x)
        norm = (hg.clip_grad_norm_ if wrap is hg.parallelize else clip_grad_norm_)([x], 0.1)
        return [*found, x.grad], [norm, model.conv.bias.grad]

    def check():
        shard = uneven(graph)
        (rows, plain), expected = gradients(shard, hg.parallelize), gradients(DATA, lambda m: m)
        assert_equal(([*map(shard.gather, rows)], plain), expected)

    run(check)


def test_draws_agree_although_each_worker_has_drawn_for_its_own_rows(run, graph):
    def draws():
        shard = uneven(graph)
        shuffle = hg.parallelize(Apply(lambda _, x: x[torch.randperm(len(x))]))
        noisy = shard.gather(F.dropout(shard.x) + torch.randn_like(shard.x))
        torch.rand(shard.num_nodes)
        assert_equal(shard.gather(shuffle(shard.y)).bincount(), DATA.y.bincount())
        return noisy.cpu()

    assert_equal(run(draws), run(draws, workers=1))


def test_rows_kept_across_a_move_follow_or_are_refused(run, graph):
    def check():
        plain = Apply(lambda conv, *inputs: conv(*inputs))
        shard = hg.Shard(graph, placement=np.arange(60) % 3)
        model, kept = hg.parallelize(copy.deepcopy(plain)), shard.x * 2
        shard.rebalance(placement=np.arange(60) // 20)  # Each worker keeps its count.
        assert_equal(
            shard.gather(model(kept, shard.edge_index)), plain(DATA.x * 2, DATA.edge_index)
        )
        assert_equal(shard.gather(kept), DATA.x * 2)
        for use in (kept.add, lambda x: kept[x[:, 0] > 0], lambda _: shard.__setitem__("k", kept)):
            with pytest.raises(hg.HalographError, match=r"before its nodes moved.*hg\.distribute"):
                use(shard.x)

    run(check)


@pytest.mark.parametrize("workers", [1, 3])
def test_features_that_change_behind_torchs_back_are_summed_anew(run, graph, workers):
    def check():
        plain = pyg.SAGEConv(5, 9).double()
        shard, model = hg.Shard(graph), hg.parallelize(plain)
        plain = pyg.SAGEConv(5, 9).double()
        plain.load_state_dict(model.state_dict())

        def assert_scaled_by(factor):
            for _ in range(2):
                out = shard.gather(model(shard.x, shard.edge_index))
                assert_equal(out, plain(DATA.x * factor, DATA.edge_index))

        assert_scaled_by(1)
        shard.x.data *= 2
        assert_scaled_by(2)
        if shard.x.is_cpu:
            array = shard.x.numpy()
            assert_scaled_by(2)
            array *= 3
            assert_scaled_by(6)
            array *= 2
            del array
            assert_scaled_by(12)

    run(check, workers=workers)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_table_learns_alike_by_own_spread_and_plain_ids(run, graph, workers):
    def check():
        shard, data = uneven(graph), hg.distribute(Data(DATA.x, DATA.edge_index, n_id=every))
        ways = [(shard, shard.n_id), (data, data.n_id), (data, every)]
        for source, ids in ways:
            table = hg.ShardedEmbedding(60, 5, dtype=torch.float64)
            before = table(every).detach().cpu()
            optimizer = hg.optim.SGD(table, lr=1.0)
            hg.sum(table(ids) * source.x).backward()
            optimizer.step()
            assert_equal(table(every), before - DATA.x)
        assert table(data.n_id).shape == (60, 5)

    every = torch.arange(60)
    run(check, workers=workers)


def test_a_matrix_multiplies_spread_tensors_and_a_shards_rows(run, graph):
    def check():
        matrix = adjacency(DATA.edge_index, 60)
        a, data = hg.ShardedMatrix(matrix), hg.distribute(DATA)
        assert_equal(a @ data.x + data.x, matrix @ DATA.x + DATA.x)
        assert_equal(a.gather(a @ uneven(graph).x), matrix @ DATA.x)

    run(check)
