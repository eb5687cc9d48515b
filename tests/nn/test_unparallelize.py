"""The plain model again: exported, scripted and pickled."""

import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from reference import assert_equal, awkward_graph

import halograph as hg
from halograph.cluster import outcome
from halograph.nn.wrapped import WrappedMethod

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")

DATA = awkward_graph()
INPUTS = (DATA.x, DATA.edge_index)


def trained(make):
    data, model = hg.distribute(DATA), hg.parallelize(make().double())
    model(data.x, data.edge_index).square().mean().backward()
    return model


def reloaded(model):
    """From a pickle that names nothing of ours."""
    pickled = pickle.dumps(model)
    assert b"halograph" not in pickled
    return pickle.loads(pickled)


def test_export_and_script_take_the_plain_model_and_name_the_way_to_it():
    model = trained(lambda: pyg.GraphSAGE(5, 7, 2)).eval()
    expected = model(*INPUTS)
    for take in (torch.jit.script, lambda model: torch.export.export(model, INPUTS)):
        with pytest.raises(AttributeError, match=r"hg\.unparallelize"):
            take(model)
    assert hg.unparallelize(model) is model
    assert_equal(torch.export.export(model, INPUTS).module()(*INPUTS), expected)
    assert_equal(torch.jit.script(model)(*INPUTS), expected)


def test_a_pickle_holds_the_plain_model_and_can_be_parallelized_again():
    model = trained(lambda: pyg.GCN(5, 7, 2, cached=True))
    loaded = reloaded(model)
    assert isinstance(model.forward, WrappedMethod)
    assert_equal(loaded(*INPUTS), model(*INPUTS))
    assert hg.parallelize(loaded).convs[0].forward.own is None


def test_spread_tensors_and_hooks_go(run):
    def check():
        make = lambda: pyg.SSGConv(5, 7, 0.1, cached=True)  # noqa: E731
        model = trained(make)
        model.register_buffer("labels", hg.distribute(DATA).y)
        loaded = reloaded(hg.unparallelize(model))
        assert_equal(loaded.labels, DATA.y)
        assert_equal(loaded(*INPUTS), loaded.lin(model._cached_h))
        model.zero_grad()
        model.lin.bias.mul(hg.rank()).sum().backward()  # Nothing averages it.
        assert (model.lin.bias.grad == hg.rank()).all()

    run(check)


def test_a_model_stays_parallelized_between_a_launchs_processes():
    model = pickle.loads(outcome.dumps(trained(lambda: pyg.GCN(5, 7, 2))))
    assert model.forward.module is model
