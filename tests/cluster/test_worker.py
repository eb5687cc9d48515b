"""What a worker owns ends with its launch."""

import weakref
from contextlib import closing

import torch

import halograph as hg
from halograph.cluster.worker import Worker, current_worker
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime


def test_a_launch_leaves_nothing_behind():
    def job():
        buffers.empty((buffers.LEAST_BYTES,), torch.uint8, hg.device())
        pool = current_runtime().pool
        assert pool.idle_bytes() == buffers.LEAST_BYTES
        return weakref.ref(current_worker()), pool

    outer = current_worker()
    worker, pool = hg.launch(job, device="cpu")
    assert (worker(), pool.idle_bytes()) == (None, 0)
    assert (current_worker(), current_runtime()) == (outer, outer.runtime)


def test_a_closed_worker_leaves_no_hook_on_leaves_or_optimizers():
    sharded, replicated, other = leaves = [torch.ones((), requires_grad=True) for _ in range(3)]
    with closing(Worker(0, 2, outer=current_worker())) as worker:
        worker.gradients.mark_sharded(sharded)
        worker.gradients.replicate([replicated])
        worker.gradients.watch_optimizers()
        assert torch.autograd.grad(sharded * 1, sharded) == (0.5,)
    (sharded + replicated + other).backward()
    torch.optim.SGD(leaves, lr=1).step()
    assert leaves == [0, 0, 0]
