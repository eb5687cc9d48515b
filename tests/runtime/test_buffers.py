import numpy as np
import pytest
import torch

from halograph.runtime import buffers
from halograph.runtime.context import current_runtime

pytestmark = pytest.mark.device

CPU = torch.device("cpu")


def test_live_buffers_never_overlap_and_idle_ones_join_again():
    rng, live = np.random.default_rng(0), {}
    buffers.release()
    buffers.empty((2**26,), torch.uint8, CPU)
    for number in range(200):
        size = int(rng.integers(2**20, 2**21))
        live[number] = buffers.empty((size,), torch.uint8, CPU).fill_(number)
        if len(live) > 8:
            oldest = rng.choice(list(live))
            assert live.pop(oldest).aminmax() == (oldest, oldest)
    live.clear()
    assert current_runtime().pool.idle_bytes() == 2**26
    whole = buffers.empty((2**26,), torch.uint8, CPU)
    assert (len(whole), current_runtime().pool.idle_bytes()) == (2**26, 0)


def test_a_buffer_is_reused_only_once_nothing_holds_it():
    buffers.release()
    first = buffers.empty((1024, 512), torch.float32, CPU).fill_(2)
    address, weight = first.data_ptr(), torch.ones(512, requires_grad=True, device=CPU)
    loss = (first[1:] * weight).sum()
    del first
    second = buffers.empty((1024, 512), torch.float32, CPU).fill_(5)
    assert second.data_ptr() != address
    loss.backward()
    assert weight.grad.unique().item() == 2 * 1023
    assert buffers.empty((1024, 300), torch.float32, CPU).data_ptr() == address
