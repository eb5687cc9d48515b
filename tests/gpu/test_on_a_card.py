"""What only a GPU can show. Run with `pytest --device cuda -m device`."""

import numpy as np
import pytest
import torch
from reference import awkward_graph

import halograph as hg
from halograph.cluster import group
from halograph.kernels import clock, dropout, product
from halograph.kernels.csr import Csr
from halograph.tasks.node import training_step
from halograph.tasks.objectives import Classes
from halograph.tasks.settings import Settings

pytestmark = pytest.mark.device


@pytest.fixture(autouse=True)
def _needs_a_card(device):
    if device != "cuda":
        pytest.skip("needs a GPU and --device cuda")
    yield
    torch.cuda.empty_cache()


def test_offsets_past_2_to_the_31():
    rows, card = 2**21 + 8, torch.device("cuda")
    x = torch.zeros(rows, 1024, dtype=torch.float16, device=card)
    x[-1] = 3
    matrix = Csr(np.array([0, 2]), np.array([0, rows - 1]), rows, card)
    assert product._by_kernel(matrix, x, product.Terms(), None, x.dtype).unique().tolist() == [3]
    ids = torch.arange(rows, device=card)
    expected = dropout.reference(x[-1:], ids[-1:], 1, 0.5)
    assert torch.equal(dropout.dropout(x, ids, 1, 0.5)[-1:], expected)


def test_dropout_masks_are_those_of_the_cpu():
    x, ids = torch.ones(300, 70), torch.arange(300) * 3**20
    on_card = dropout.dropout(x.cuda(), ids.cuda(), 3**39, 0.5)
    assert torch.equal(on_card.cpu(), dropout.dropout(x, ids, 3**39, 0.5))


def test_events_measure_the_cards_time_and_not_the_hosts():
    card, x = torch.device("cuda"), torch.ones(8192, 8192, device="cuda")
    x @ x
    start = clock.now(card)
    for _ in range(20):
        x @ x
    stop = clock.now(card)
    assert not clock.has_passed(stop)
    assert clock.seconds(start, stop) > 0
    assert clock.has_passed(stop)


def test_workers_use_nccl_exactly_when_each_has_a_card(run):
    has_nccl = run(lambda: group.membership().card_group is not None, workers=2)
    assert has_nccl == (torch.cuda.device_count() > 1)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_a_step_never_waits_for_the_card(run, tmp_path, name, workers):
    if workers > torch.cuda.device_count():
        pytest.skip("workers that share a card wait for it at each exchange")
    graph = hg.build(tmp_path / "store", awkward_graph(edges=3000))

    def check():
        sizes = {"in_channels": 5, "hidden_channels": 7, "out_channels": 3, "num_layers": 3}
        model = hg.parallelize(hg.NodeModel(name, **sizes, dropout=0.5).double())
        step = training_step(model, hg.Shard(graph), Classes(None), Settings())
        step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert loss.isfinite()

    run(check, workers=workers)


def test_running_out_of_memory_says_what_to_do():
    with pytest.raises(hg.HalographError, match=r"ran out of memory on its GPU, asking for"):
        hg.launch(lambda: torch.empty(2**42, device="cuda"), device="cuda")
