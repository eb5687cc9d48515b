"""A batch that does not fit on the card."""

import gc
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import halograph as hg
from halograph.cluster.job import Place
from halograph.runs.settings import Settings
from halograph.tasks import batch_room
from halograph.tasks.jobs import Training

pytestmark = [pytest.mark.device(starts_workers=True), pytest.mark.usefixtures("card", "machine")]

long = pytest.mark.long
NODES = ["train", "--model", "gcn", "--num-neighbors", "2", "--layers", "1", "--hidden", "8"]
COMMANDS = {
    "nodes": NODES,
    "links": [*NODES, "--task", "link"],
    "triples": ["embed", "--dim", "16", "--negatives", "128"],
    "walks": ["embed", "--model", "deepwalk", "--dim", "16", "--walk-length", "5", "--window", "2"],
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    rng = np.random.default_rng(0)
    edges, x = np.stack([rng.permutation(1500) for _ in "st"]), rng.normal(size=(1500, 128))
    path, kinds = tmp_path_factory.mktemp("wide") / "store", rng.integers(2, size=1500)
    split = np.array(["train"] * 1490 + ["valid"] * 10)
    return hg.build(path, edges, x=x, y=x[:, :3].argmax(1), split=split, edge_type=kinds).path


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("nodes", 1),
        *(pytest.param(name, 1, marks=long) for name in [*COMMANDS][1:]),
        pytest.param("nodes", 2, marks=long),
    ],
)
def test_the_size_that_is_named_fits(
    halograph, machine, monkeypatch, wide, tmp_path, name, workers
):
    gc.collect()
    torch.cuda.empty_cache()
    monkeypatch.setattr(machine, "card_bytes", torch.cuda.memory_allocated() + 2_000_000)
    monkeypatch.setenv("STANDIN_CARD_BYTES", "1000000")  # For each of several workers.
    command = [*COMMANDS[name], wide, "--epochs", 1, "--device", "cuda", "--workers", workers]
    command += ["--out", tmp_path / "run"]
    message = halograph(*command, "--batch-size", 2048, fails=True)
    assert "A batch of 2,048 does not fit" in message
    assert "Traceback" not in message
    size = int(re.search(r"Use --batch-size (\d+):", message)[1])
    assert size >= (32 if name == "links" else 128)
    halograph(*command, "--batch-size", size)


def test_workers_that_cannot_be_started_again_get_a_guess(monkeypatch):
    monkeypatch.setattr(batch_room, "outside_place", lambda: Place(1, 2))
    job = Training(None, Settings(num_neighbors="2", batch_size=100), None)
    assert "Try --batch-size 50 or less" in batch_room.advice(job, None)


def test_if_no_size_fits_it_names_none():
    tried = []

    def launch(_, job):
        tried.append(job.settings.batch_size)
        typed = SimpleNamespace(sets=SimpleNamespace(is_plain=False))
        assert job.settings.for_graph(typed).model == "sage"  # Left out, as with samplers alone.
        raise batch_room.StepTooLarge

    job = Training(None, Settings(num_neighbors="2", batch_size=10**9), None)
    assert "Neither does a batch of one" in batch_room.advice(job, launch)
    assert tried == [1024, 64, 4, 1]
