"""Training on whichever device is under test."""

import copy
import json

import pytest
import torch
import torch_geometric.nn as pyg
from reference import assert_equal, awkward_graph
from summaries import summary_of

import halograph as hg
from halograph.runs.settings import Settings
from halograph.tasks.demo import build_demo

pytestmark = pytest.mark.device

DATA = awkward_graph().apply(lambda t: t.float(), "x", "edge_weight", "edge_attr")


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("model_class", [pyg.GCN, pyg.GraphSAGE])
def test_autocast_stays_close_to_full_precision(run, tmp_path, model_class, workers):
    graph = hg.build(tmp_path / "store", DATA)

    def check():
        plain = model_class(5, 13, 3, 3, act="tanh")
        shard, model = hg.Shard(graph), hg.parallelize(copy.deepcopy(plain))
        with torch.autocast(hg.device().type, torch.bfloat16):
            out = model(shard.x, shard.edge_index)
        assert out.dtype == torch.bfloat16
        hg.mean(out.float().square()).backward()
        expected = plain(DATA.x, DATA.edge_index)
        expected.square().mean().backward()
        assert_equal(shard.gather(out).float(), expected, 0.03)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert (ours.grad.cpu() - theirs.grad).norm() < 0.05 * theirs.grad.norm()

    run(check, workers=workers)


@pytest.mark.large
def test_bf16_learns_what_full_precision_does(run, tmp_path):
    build_demo(tmp_path / "store")
    graph = hg.open(tmp_path / "store")
    full, half = (
        run(summary_of, graph, Settings(epochs=20, hidden=13, precision=name), None, workers=2)
        for name in ("full", "bf16")
    )
    assert full["test"] > 0.7
    assert half["test"] == pytest.approx(full["test"], abs=0.02)
    assert half["splits"]["test"]["loss"] != full["splits"]["test"]["loss"]


def test_the_summary_names_the_kernels(run, tmp_path, device):
    graph = hg.build(tmp_path / "store", DATA)
    summary = run(summary_of, graph, Settings(epochs=1, hidden=7), None, workers=1)
    kernels = json.loads(json.dumps(summary))["kernels"]
    if device == "cpu":
        assert kernels is None
    else:
        assert kernels[0]["dropout"] == kernels[0]["relu"] == ["triton"]
        assert set(kernels[0]["product"]) & {"triton", "cusparse"}
