"""A whole graph that streams through a card, and sampled validation a layer at a time."""

from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import standin
import torch
from jobs import assert_same_result, result_of
from reference import assert_equal
from typed import random_hetero

import halograph as hg
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.homes import choice, transit
from halograph.runs.settings import Settings
from halograph.tasks import modes
from halograph.tasks.footprint import need_of_batches
from halograph.tasks.jobs import Training
from halograph.tasks.node import NodeTask
from halograph.tasks.runner import run_task

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("card")]

long = pytest.mark.long
ATTENDING = {"heads": 2, "attention_dropout": 0.2, "weight": ""}
CASES = {
    "sage": {"model": "sage", "weight": ""},
    "gcn": {"model": "gcn", "norm": "layer", "input_dropout": 0.1},
    "gat": {"model": "gat", **ATTENDING},
    "gatv2": {"model": "gatv2", "residual": True, **ATTENDING},
    "gin": {"model": "gin", "weight": ""},
    "appnp": {"model": "appnp", "layers": 3},
    "gcn2": {"model": "gcn2", "layers": 3, "norm": "pair"},
    "rgcn": {"model": "rgcn", "weight": ""},
    "links": {"model": "gcn", "task": "link", "batch_size": 256},
    "vectors": {"model": "gcn", "embed_dim": 32},
    "bf16": {"model": "gcn", "precision": "bf16"},
}


@pytest.fixture(scope="module")
def band(tmp_path_factory, request):
    """Each node is joined to a few near ones. A real card's libraries need a larger one."""
    nodes = 2_000_000 if request.config.getoption("--device") == "cuda" else 3000
    rng = np.random.default_rng(0)
    targets = np.tile(np.arange(nodes), 2)
    edges = np.stack([(targets + np.repeat([1, 3], nodes)) % nodes, targets])
    x = rng.normal(size=(nodes, 32)).astype(np.float32)
    return hg.build(
        tmp_path_factory.mktemp("band") / "store",
        edges,
        x=x,
        y=x[:, :3].argmax(1),
        edge_weight=rng.uniform(0.5, 2, 2 * nodes).astype(np.float32),
        edge_type=rng.integers(2, size=2 * nodes),
    )


def peak_of_training(graph, settings, folder, budget):
    """On a worker: the most bytes that any worker's card held."""
    before = torch.cuda.memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with current_worker().limited(budget and before + budget):
        summary = run_task(Training(graph, settings, folder))
    group.on_first_worker(lambda: summary.write(folder))
    return int(group.all_gather([torch.cuda.max_memory_allocated() - before]).max())


@pytest.mark.parametrize(
    ("case", "workers"),
    [
        ("sage", 1),
        *(pytest.param(case, 1, marks=long) for case in [*CASES][1:]),
        *(pytest.param(case, 2, marks=long) for case in ("sage", "gat", "gcn2", "links")),
    ],
)
def test_a_quarter_of_the_need_gives_the_same_result(run, band, tmp_path, capfd, case, workers):
    settings = Settings(hidden=32, epochs=2, eval_every=2, balance="static", **CASES[case])
    whole, streamed = tmp_path / "whole", tmp_path / "streamed"
    whole.mkdir(), streamed.mkdir()
    need = run(peak_of_training, band, settings, whole, None, workers=workers, seconds=400)
    assert "stream through" not in capfd.readouterr().out
    peak = run(peak_of_training, band, settings, streamed, need // 4, workers=workers, seconds=400)
    assert workers > 1 or "stream through the GPU" in capfd.readouterr().out
    print(f"{case} on {workers}: needs {need:,} bytes, and takes {peak:,} of {need // 4:,}")
    assert peak <= need // 4
    assert np.array_equal(*(np.load(each / "placement.npy") for each in (streamed, whole)))
    assert_same_result(streamed, whole, 0.05 if case == "bf16" else 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "gat", "heads": 2},
        pytest.param({"model": "gatv2", "heads": 2, "input_dropout": 0.1}, marks=long),
        pytest.param({"model": "gcn", "input_dropout": 0.1, "precision": "bf16"}, marks=long),
        pytest.param({"model": "gin", "embed_dim": 256, "residual": True}, marks=long),
    ],
)
def test_a_batch_of_wide_features_is_counted_closely(machine, tmp_path, options):
    rng = np.random.default_rng(0)
    x, split = rng.normal(size=(800, 256)).astype(np.float32), ["train"] * 32 + ["valid"] * 768
    edges, y = rng.integers(800, size=(2, 4000)), x[:, :3].argmax(1)
    graph = hg.build(tmp_path / "store", edges, x=x, y=y, split=np.array(split))
    settings = Settings(hidden=16, num_neighbors="4,4", batch_size=32, **options)
    task = NodeTask(Training(graph, settings, None))
    task.prepare()
    epoch, before = task.trainer(), torch.cuda.memory_allocated()
    epoch.steps.uncaptured = "it is measured"
    torch.cuda.reset_peak_memory_stats()
    epoch()
    peak = torch.cuda.max_memory_allocated() - before
    assert peak <= need_of_batches(settings, task.source.metadata).card <= 3 * peak


@pytest.fixture
def in_a_few_chunks(monkeypatch):
    """Under any budget, `store` streams."""
    monkeypatch.setattr(modes, "need_of_shard", lambda *_: 2**50)
    monkeypatch.setattr(modes, "_MOST_ROOM", 50_000)


@long
@pytest.mark.device(starts_workers=True)
@pytest.mark.usefixtures("in_a_few_chunks")
def test_a_streamed_run_resumes_on_a_shard_and_predicts(halograph, store, tmp_path):
    ours, theirs, budget = tmp_path / "card", tmp_path / "cpu", ["--memory", "2G"]
    command = ["train", store, "--hidden", 8, "--norm", "batch"]
    halograph(*command, "--epochs", 2, "--out", theirs, "--device", "cpu")
    assert "stream through" in halograph(*command, "--epochs", 1, "--out", ours, *budget).out
    assert "stream through" not in halograph(*command, "--epochs", 2, "--out", ours, "--resume").out
    assert_same_result(ours, theirs)
    halograph("predict", ours, "--out", tmp_path / "again.parquet", *budget)
    found = pq.read_table(tmp_path / "again.parquet")["probabilities"].to_pylist()
    np.testing.assert_allclose(found, result_of(theirs)["rows"], atol=1e-4)


@pytest.mark.usefixtures("in_a_few_chunks")
@pytest.mark.parametrize("model", ["sage", *(pytest.param(m, marks=long) for m in ("gat", "hgt"))])
def test_a_typed_graph_streams_to_the_result_of_a_cpu(run, tmp_path, capfd, monkeypatch, model):
    monkeypatch.setattr(modes, "_MOST_ROOM", 400_000)
    graph = hg.build(tmp_path / "store", random_hetero(featureless=["item"], dtype=torch.float32))
    settings, cpu, card = (
        Settings(model=model, hidden=8, epochs=2),
        tmp_path / "cpu",
        tmp_path / "card",
    )
    cpu.mkdir(), card.mkdir()
    hg.launch(run_task, Training(graph, settings, cpu), device="cpu").write(cpu)
    run(peak_of_training, graph, settings, card, 2**31, workers=1)
    assert "stream through the GPU" in capfd.readouterr().out
    assert_same_result(card, cpu, 1e-4)


@pytest.mark.usefixtures("in_a_few_chunks")
def test_the_host_waits_once_for_each_layer_and_direction(store, machine):
    with current_worker().limited(2**31):
        task = NodeTask(Training(hg.open(store), Settings(hidden=8), None))
        (step := task.trainer())()
        before = machine.counts.copy()
        step()
    counts = machine.counts - before
    assert len(list(task.mode._chunks.get("chunks", [None], None).of_layer(0))) > 2
    assert (counts["waits"], counts["read_backs"], counts["pageable_copies"]) == (4, 0, 0)


def test_a_budget_without_room_for_a_chunk_says_so(run, store):
    with pytest.raises(hg.HalographError, match=r"no room on the GPU .* Raise --memory"):
        run(peak_of_training, hg.open(store), Settings(hidden=256), None, 60_000, workers=1)


@pytest.mark.parametrize(
    ("fits", "workers"), [(True, 1), (False, 1), pytest.param(False, 2, marks=long)]
)
def test_sampled_validation_makes_no_blocking_copy_of_rows(run, store, machine, fits, workers):
    settings = Settings(model="gcn2", layers=2, hidden=8, num_neighbors="2")

    def outputs():
        task = NodeTask(Training(hg.open(store), settings, None))
        return task.mode, task.model.eval()

    def on_cpu():
        mode, model = outputs()
        return mode.outputs(model)

    def check(expected):
        (mode, model), counts = outputs(), standin.streams.machine.counts
        footprint = mode._footprint(model)
        room = footprint.of_chunk(50, 50, 100)
        with (
            mock.patch.object(choice, "free_bytes", return_value=10 * room if fits else 1),
            mock.patch.object(type(footprint), "edges_within", return_value=200 // workers),
            mock.patch.object(modes.PinnedPool, "empty", autospec=True, side_effect=pin) as pinned,
        ):
            mode.outputs(model)  # The kernels' first use reads their checks back.
            before = counts.copy()
            out = mode.outputs(model)
        assert pinned.call_count == 2 * (1 if fits else 3)
        assert counts["pageable_copies"] == before["pageable_copies"]
        assert workers > 1 or counts["bytes_down"] - before["bytes_down"] < 200
        assert_equal(out, expected[mode.nodes.index], 1e-9)

    pin = transit.PinnedPool.empty
    run(check, hg.launch(on_cpu, device="cpu"), workers=workers)
