"""`halograph train` on graphs of some size gives on a card the CPU's loss curve."""

import json
import os
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from jobs import COMMAND, assert_same_result, result_of

pytestmark = [
    pytest.mark.device(starts_workers=True),
    pytest.mark.usefixtures("card"),
    pytest.mark.long,
    pytest.mark.timeout(900),
]


@pytest.fixture
def cora(test_data):
    folder = test_data / "cora"
    return [folder / "edges.csv", "--nodes", folder / "nodes.parquet", "--label", "label"]


@pytest.fixture
def small(tmp_path):
    """The benchmarks' `small`, with a hundredth of its nodes and edges."""
    graphs = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/graphs.py"))
    whole = graphs["RECIPES"]["small"]
    cut = replace(whole, nodes=whole.nodes // 100, pairs=whole.pairs // 100)
    graphs["generate"](cut, tmp_path / "small")
    return [tmp_path / "small"]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("graph", ["cora", "small"])
def test_the_loss_curve_is_the_cpus(request, halograph, tmp_path, graph, workers):
    command = ["train", *request.getfixturevalue(graph), "--epochs", 10]
    halograph(*command, "--device", "cpu", "--out", tmp_path / "cpu")
    command += ["--device", "cuda", "--workers", workers, "--out", tmp_path / "card"]
    environment = os.environ | {"STANDIN_LARGE_BLOCKS": "1"}
    subprocess.run([*COMMAND, *map(str, command)], env=environment, check=True)

    print(*(result_of(tmp_path / run)["losses"] for run in ("cpu", "card")), sep="\n")
    assert_same_result(tmp_path / "card", tmp_path / "cpu")
    for kernels in json.loads((tmp_path / "card/summary.json").read_text())["kernels"]:
        assert kernels["dropout"] == kernels["relu"] == ["triton"]
        assert "triton" in kernels["product"]
