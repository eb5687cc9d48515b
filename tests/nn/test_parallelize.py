import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from reference import assert_equal, awkward_graph

import halograph as hg
from halograph.cluster.worker import current_worker

pytestmark = pytest.mark.device

DATA = awkward_graph()


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    return hg.build(tmp_path_factory.mktemp("parallelize") / "store", DATA)


class Dropping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = pyg.SAGEConv(-1, 7), pyg.GCNConv(7, 3)
        self.norm, self.dropout = pyg.BatchNorm(7), torch.nn.Dropout(0.3)

    def encode(self, x, edge_index):
        return self.norm(self.first(F.dropout(x, 0.2, self.training), edge_index)).relu()

    def forward(self, x, edge_index, edge_weight):
        edge_weight = F.dropout(edge_weight, 0.1, self.training)
        return self.second(self.dropout(self.encode(x, edge_index)), edge_index, edge_weight)


def loss_curve(graph, evaluate=False):
    shard, model, losses = hg.Shard(graph), hg.parallelize(Dropping().double()), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(8):
        optimizer.zero_grad()
        out, mask = model.train()(shard.x, shard.edge_index, shard.edge_weight), shard.train_mask
        loss = hg.mean(F.cross_entropy(out[mask], shard.y[mask], reduction="none"))
        loss = loss + 0.1 * hg.mean(model.encode(shard.x, shard.edge_index))
        loss = loss + 0.01 * sum(p.square().sum() for p in model.parameters())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
        if evaluate:
            with torch.inference_mode():
                model.eval()(shard.x, shard.edge_index, shard.edge_weight)
    return losses


def test_loss_curves_with_dropout_agree_on_any_workers(run, graph):
    alone = run(loss_curve, graph, workers=1)
    assert alone[-1] < alone[0]
    assert run(loss_curve, graph, workers=3) == pytest.approx(alone, abs=1e-9)
    assert run(loss_curve, graph, True, workers=2) == pytest.approx(alone, abs=1e-9)
    assert hg.launch(loss_curve, graph, seed=1, device="cpu") != pytest.approx(alone, abs=1e-3)


def test_masks_differ_between_calls_and_between_passes(graph):
    class Twice(torch.nn.Module):
        def forward(self, x):
            return F.dropout(x), F.dropout(x)

    shard, model = hg.Shard(graph), hg.parallelize(Twice())
    masks = [out != 0 for _ in range(2) for out in model(shard.x)]
    assert len(torch.stack(masks).unique(dim=0)) == 4


def test_models_in_a_row_get_other_masks_and_leave_torchs_generator_alone():
    def masks():
        torch.manual_seed(0)
        before = torch.get_rng_state()
        models = [hg.parallelize(torch.nn.Dropout()) for _ in range(2)]
        assert torch.equal(torch.get_rng_state(), before)
        return [model(x).tolist() for model in models]

    x = hg.distribute(DATA).x
    masks()  # Whatever models came before.
    first, second = masks()
    assert first != second
    assert masks() == [first, second]


def test_cached_has_no_effect_on_a_shard(run, graph):
    def check():
        shard, conv = (
            hg.Shard(graph),
            hg.parallelize(pyg.SGConv(5, 7, bias=False, cached=True).double()),
        )
        first, second = (shard.gather(conv(shard.x * k, shard.edge_index)) for k in (1, 2))
        assert_equal(2 * first, second)

    run(check)
    run(check, workers=1)


def test_it_starts_from_worker_0_and_keeps_parameters_and_keys(run):
    def check():
        torch.manual_seed(hg.rank())
        model = pyg.GCN(5, 7, 2)
        parameters, keys = list(model.parameters()), list(model.state_dict())
        assert hg.parallelize(model) is model
        assert [id(p) for p in model.parameters()] == [id(p) for p in parameters]
        assert list(model.state_dict()) == keys
        torch.manual_seed(0)
        assert_equal(model.state_dict(), pyg.GCN(5, 7, 2).state_dict())

    run(check)


def test_a_parameter_that_one_worker_uses_and_one_that_none_does(run):
    def check():
        layers = hg.parallelize(torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(2)))
        x = torch.full((1, 1), 3.0, device=hg.device(), requires_grad=True)
        hg.sum(layers[0](x) if hg.rank() == 1 else x).backward()
        assert (layers[0].weight.grad.item(), layers[1].weight.grad) == (3, None)

    run(check)


def test_a_module_that_was_never_parallelized_cannot_drift(run, graph):
    def check():
        shard, head = hg.Shard(graph), torch.nn.Linear(5, 1).double().to(hg.device())
        hg.mean(head(shard.x)).backward()
        with pytest.raises(hg.HalographError, match=r"shape \[1, 5\].*hg.parallelize"):
            torch.optim.SGD(head.parameters()).step()

    run(check)


def test_a_copy_trains_by_itself(run, graph):
    def check():
        shard, plain = hg.Shard(graph), pyg.GraphSAGE(5, 7, 2).double()
        original = hg.parallelize(copy.deepcopy(plain))
        twin = copy.deepcopy(original)
        hg.sum(twin(shard.x, shard.edge_index).square()).backward()
        plain(DATA.x, DATA.edge_index).square().sum().backward()
        assert_equal([p.grad for p in twin.parameters()], [p.grad for p in plain.parameters()])
        assert all(p.grad is None for p in original.parameters())

    run(check)


def test_a_model_returned_from_launch_runs_on_a_plain_graph(run, graph):
    def train():
        shard, model = hg.Shard(graph), hg.parallelize(pyg.GCN(5, 7, 2).double())
        out = shard.gather(model(shard.x, shard.edge_index)).detach().cpu()
        return model.cpu(), out

    model, out = run(train)
    assert_equal(model(DATA.x, DATA.edge_index), out)


def test_kept_sums_follow_changes_that_one_worker_makes_alone(run, graph):
    def check():
        shard, plain = hg.Shard(graph), pyg.GCNConv(5, 7).double()
        conv = hg.parallelize(copy.deepcopy(plain))
        conv(shard.x, shard.edge_index, shard.edge_weight)
        if hg.rank() == 1:
            shard.x.mul_(2)
        x, weight = shard.gather(shard.x).cpu(), DATA.edge_weight
        out = conv(shard.x, shard.edge_index, shard.edge_weight)
        assert_equal(shard.gather(out), plain(x, DATA.edge_index, weight))
        shard.edge_weight.add_(1)
        out = conv(shard.x, shard.edge_index, shard.edge_weight)
        assert_equal(shard.gather(out), plain(x, DATA.edge_index, weight + 1))

    run(check)


def test_workers_must_make_the_same_model(run):
    def check():
        with pytest.raises(hg.HalographError, match="different models"):
            hg.parallelize(torch.nn.Linear(2, 1 + hg.rank()))

    run(check)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.conv = function, pyg.GCNConv(5, 7).double()

    def forward(self, *inputs):
        return self.function(self.conv, *inputs)


def test_edge_dropout_with_as_many_edges_as_nodes(run, tmp_path):
    ring = torch.stack([torch.arange(60), torch.arange(60).roll(1)])
    graph = hg.build(tmp_path / "store", ring, x=DATA.x, edge_weight=torch.ones(60).double())

    def output():
        shard = hg.Shard(graph)
        model = hg.parallelize(Calls(lambda conv, x, e, w: conv(F.dropout(x), e, F.dropout(w))))
        return shard.gather(model(shard.x, shard.edge_index, shard.edge_weight)).detach().cpu()

    assert_equal(run(output, workers=3), run(output, workers=1))


def test_copies_that_differ_are_noticed(run, graph):
    def check():
        shard, conv = hg.Shard(graph), hg.parallelize(pyg.GCNConv(5, 3).double())
        torch.manual_seed(hg.rank())
        conv.reset_parameters()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(current_worker().gradients, "_averagings", itertools.count(1))
            with pytest.raises(hg.HalographError, match="copies of the model differ"):
                hg.mean(conv(shard.x, shard.edge_index)).backward()
        hg.mean(hg.parallelize(conv)(shard.x, shard.edge_index)).backward()

    run(check)


def test_a_kernel_refuses_a_second_derivative_which_the_plain_layer_gives():
    def penalty(conv, data):
        x = data.x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(conv(x, data.edge_index).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), conv.lin.weight)

    data, conv = hg.distribute(DATA), hg.parallelize(pyg.GCNConv(5, 7).double())
    with pytest.raises(hg.HalographError, match=r"first derivatives only.*hg\.unparallelize"):
        penalty(conv, data)
    assert_equal(penalty(hg.unparallelize(conv), data), penalty(conv, DATA.clone().to(hg.device())))


def test_torch_compile_leaves_the_model_working(graph):
    shard, model = hg.Shard(graph), hg.parallelize(pyg.GCN(5, 7, 2).double())
    compiled = torch.compile(model, backend="eager")
    assert_equal(compiled(shard.x, shard.edge_index), model(shard.x, shard.edge_index))
