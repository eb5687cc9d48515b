"""What ends with a launch, and what outlives it."""

import weakref
from contextlib import closing

import torch

import halograph as hg
from halograph.cluster.worker import Worker, current_worker
from halograph.runtime import buffers
from halograph.runtime.context import current_runtime


def test_a_launch_leaves_nothing_behind():
    def job():
        buffers.release()
        buffers.empty((buffers.LEAST_BYTES,), torch.uint8, hg.device())
        pool = current_runtime().pool
        assert pool.idle_bytes() == buffers.LEAST_BYTES
        return weakref.ref(current_worker()), pool

    outer = current_worker()
    worker, pool = hg.launch(job, device="cpu")
    assert (worker(), pool.idle_bytes()) == (None, 0)
    assert current_worker() is outer


def test_a_closed_worker_leaves_gradients_and_optimizers_alone():
    sharded, replicated, other = leaves = [torch.ones((), requires_grad=True) for _ in range(3)]
    with closing(Worker(0, 2, outer=current_worker())) as worker, worker.entered():
        worker.gradients.mark_sharded(sharded)
        worker.gradients.replicate([replicated])
        worker.gradients.watch_optimizers()
        assert torch.autograd.grad(sharded * 1, sharded) == (0.5,)
    (sharded + replicated + other).backward()
    torch.optim.SGD(leaves, lr=1).step()
    assert leaves == [0, 0, 0]


def test_what_one_worker_made_outside_a_launch_is_known_inside_and_back(tmp_path):
    graph = hg.build(tmp_path / "store", [[0, 1], [1, 2]], x=torch.eye(3))
    before = hg.Shard(graph)

    def job():
        assert before.gather(before.x).equal(torch.eye(3))
        assert set(graph._store.maps) <= set(current_runtime().budget._mappings)
        return hg.Shard(graph)

    within = hg.launch(job, device="cpu")
    assert before.gather(within.x).equal(torch.eye(3))


def test_leaves_keep_their_true_gradients_in_a_later_launch_and_between(run, store):
    def check(path):
        weight, rows = torch.ones((), requires_grad=True), []

        def first():
            current_worker().gradients.replicate([weight])
            shard = hg.Shard(hg.open(path))
            rows.append(torch.ones(shard.num_nodes, requires_grad=True))
            shard["rows"] = rows[0]

        def step():
            weight.grad = rows[0].grad = None
            hg.sum(weight * rows[0]).backward()
            assert rows[0].grad.unique().tolist() == [1]
            assert weight.grad == hg.sum(rows[0])
            torch.optim.SGD([weight, *rows], lr=0).step()

        with Worker().entered():  # As under torchrun: the group is up, and no job runs.
            hg.launch(first, device="cpu", threads=1)
            step()
            hg.launch(step, device="cpu", threads=1)

    run(check, store)
