"""What only a real GPU can show. Run with `pytest --device cuda -m device`."""

import numpy as np
import pytest
import standin
import torch

from halograph.kernels.csr import Csr
from halograph.kernels.ops import dropout, product
from halograph.runtime import clock

pytestmark = pytest.mark.device


@pytest.fixture(autouse=True)
def _needs_a_real_card(card):
    if standin.is_installed():
        pytest.skip("needs a real GPU")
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
