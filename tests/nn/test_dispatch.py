"""Which calls a kernel serves. The others run the layer's own forward, and all equal plain PyG."""

import copy
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from reference import assert_equal, awkward_graph
from spreading import plain
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import halograph as hg
from halograph.nn import dispatch
from halograph.spread.other_edges import USES_BY_RULES

pytestmark = pytest.mark.device

DATA = awkward_graph()
DATA.edge_weight += 0.01


def compare(make, use, kernels):
    """`use(model, data)` gives plain PyG's results and gradients, with so many calls of kernels."""
    model = make().double().to(hg.device())
    ours, found = hg.parallelize(copy.deepcopy(model)), []
    with mock.patch.object(dispatch, "_run_kernel", wraps=dispatch._run_kernel) as kernel:
        for each, data in ((model, DATA.clone().to(hg.device())), (ours, hg.distribute(DATA))):
            torch.manual_seed(0)
            outs = tree_map(plain, list(use(each, data)))
            sum(out.sin().sum() for out in outs if out.requires_grad).backward()
            found.append([outs, [parameter.grad for parameter in each.parameters()]])
    assert_equal(*found)
    assert kernel.call_count == kernels


def whole(name):
    return DATA[name].to(hg.device())


def hooked():
    conv = pyg.GCNConv(5, 7)
    conv.register_message_forward_hook(lambda _, __, messages: messages.sin())
    return conv


def gcn(**options):
    return lambda: pyg.GCNConv(5, 7, **options)


def sage():
    return pyg.SAGEConv(5, 7)


def once(conv, data):
    yield conv(data.x, data.edge_index)


def changed_in_place(conv, data):
    with torch.no_grad():
        yield from once(conv, data)
        data.edge_index[0].remainder_(7)
    yield from once(conv, data)


def other_edges_in_a_copy(conv, data):
    yield conv(data.x, data.edge_index)
    yield copy.deepcopy(conv)(data.x, data.edge_index[:, ::2]).detach()


def other_edges_later(conv, data):
    yield from (conv(data.x, data.edge_index) for _ in range(2))
    yield conv(data.x * 2, data.edge_index.flip(0), data.edge_weight)
    yield conv(whole("x"), whole("edge_index")[:, :9])


def reset_between(conv, data):
    with torch.no_grad():
        yield conv(data.x, data.edge_index)
    conv.reset_parameters()
    yield conv(data.x, data.edge_index, data.edge_weight)


def lasting_edges(conv, data):
    edges = data.edge_index.flip(0)
    return (conv(data.x, edges, data.edge_weight) for _ in range(USES_BY_RULES + 2))


def checkpointed_edges(conv, data):
    edges = data.edge_index.flip(0)
    return (checkpoint(conv, data.x, edges, use_reentrant=False) for _ in range(USES_BY_RULES))


CASES = {
    "plain rows": (gcn(), lambda m, d: [m(whole("x"), d.edge_index, whole("edge_weight"))], 1),
    "all plain": (gcn(), lambda m, d: [m(whole("x"), whole("edge_index"))], 0),
    "by name": (gcn(), lambda m, d: [m(edge_weight=None, edge_index=d.edge_index, x=d.x)], 1),
    "pairs": (sage, lambda m, d: [m((d.x, y), d.edge_index) for y in (d.x, d.x * 2, None)], 3),
    "fewer targets": (sage, lambda m, d: [m((d.x, d.x[:59]), d.edge_index)], 0),
    "size": (sage, lambda m, d: [m((d.x, None), d.edge_index, (60, 70))], 0),
    "three dimensions": (gcn(), lambda m, d: [m(d.x.expand(2, 60, 5), d.edge_index)], 0),
    "integers": (
        lambda: pyg.RGCNConv(60, 7, 3),
        lambda m, d: [m(None, d.edge_index, d.y[d.edge_index[0]])],
        0,
    ),
    "hook": (hooked, once, 0),
    "flow": (gcn(flow="target_to_source"), once, 0),
    "attention weights": (
        lambda: pyg.GATConv(5, 7),
        lambda m, d: m(d.x, d.edge_index, return_attention_weights=True)[1],
        0,
    ),
    "a norm within": (lambda: pyg.GINConv(pyg.GraphNorm(5)), once, 1),
    "changed in place": (gcn(), changed_in_place, 1),
    "cached": (gcn(cached=True), other_edges_later, 2),
    "cached and copied": (gcn(cached=True), other_edges_in_a_copy, 1),
    "cached rows": (lambda: pyg.SGConv(5, 7, 2, cached=True), other_edges_later, 2),
    "cached and reset": (gcn(cached=True), reset_between, 2),
    "other edges": (gcn(), lasting_edges, 2),
    "other edges under checkpoint": (gcn(), checkpointed_edges, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_a_call_equals_plain_pyg_by_its_route(run, name):
    run(compare, *CASES[name])


def test_pygs_models_have_other_ways_in(run):
    def autoencoder(model, data):
        z = model.encode(data.x, data.edge_index)
        yield model.recon_loss(z, data.edge_index, whole("edge_index").roll(1, 1).flip(0))

    def infomax():
        encoder = pyg.GCNConv(5, 7)
        return pyg.DeepGraphInfomax(7, encoder, lambda z, *_: z.mean(0), lambda x, e: (-x, e))

    def check():
        compare(lambda: pyg.GAE(pyg.GCN(5, 7, 2)), autoencoder, 2)
        compare(infomax, lambda m, d: [m.loss(*m(d.x, d.edge_index))], 2)
        compare(lambda: pyg.LightGCN(60, 4, 2), lambda m, d: [m.get_embedding(d.edge_index)], 2)

    run(check)


@pytest.mark.parametrize("layer", [pyg.GATConv, pyg.GATv2Conv])
def test_lazy_weights_are_drawn_as_in_plain_pyg(layer):
    compare(lambda: layer(-1, 7, residual=True), once, 1)


def test_the_first_sum_over_the_features_is_kept():
    data, conv = hg.distribute(DATA), hg.parallelize(sage().double())
    conv(data.x, data.edge_index)
    with mock.patch("halograph.sharded.product.Product.__call__", side_effect=AssertionError):
        conv(data.x, data.edge_index)
        with pytest.raises(AssertionError):
            conv(data.x * 1, data.edge_index)


def test_a_cached_input_that_was_changed_in_place_is_an_error():
    data, conv = hg.distribute(DATA), hg.parallelize(gcn(cached=True)().double())
    conv(data.x, data.edge_index, data.edge_weight)
    with pytest.raises(hg.HalographError, match="cached=True"):
        conv(data.x, data.edge_index, data.edge_weight.add_(1))
