"""The stand-in finds faults that are planted in the GPU path, and answers as `torch.cuda` does."""

import gc
import inspect
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import standin
import torch
from gpu.steps import never_waiting, warm_step

import halograph as hg
from halograph.cluster import group
from halograph.cluster.worker import Worker
from halograph.kernels import csr
from halograph.tasks.objectives import Classes

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("machine")]


@pytest.mark.usefixtures("choices")
def test_a_host_tensor_in_a_kernel(monkeypatch, store):
    on_host = property(lambda spans: (torch.arange(len(spans)), spans.starts, spans.stops))
    monkeypatch.setattr(csr.Spans, "arrays", on_host)
    with pytest.raises(UserWarning, match=r"cannot be accessed from Triton \(cpu tensor\?\)"):
        warm_step(hg.open(store), "gcn")


def test_an_item_in_a_step(store):
    class Logging(Classes):
        def losses(self, out, y):
            out.sum().item()
            return super().losses(out, y)

    step = warm_step(hg.open(store), "gcn", Logging(None))
    with pytest.raises(RuntimeError, match=r"synchronizing.*_local_scalar_dense"), never_waiting():
        step()


def test_a_missing_wait_for_the_copying_stream(monkeypatch):
    table = hg.ShardedEmbedding(9, 4)
    table([1, 2])
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)
    with pytest.raises(standin.streams.StreamFault, match="has not waited for copy_"):
        table([1, 2])


def test_a_buffer_that_is_freed_while_another_stream_reads_it(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    hg.ShardedEmbedding(9, 4)([1, 2])
    gc.collect()
    with pytest.raises(standin.streams.StreamFault, match=r"freed while .*index_select"):
        standin.streams.raise_faults()


def test_a_missing_wait_for_nccl(run):
    def check():
        sent, arriving = torch.ones(2, 2, 3, device=hg.device())
        transfer = group.all_to_all(sent, [1, 1], arriving, [1, 1])
        with pytest.raises(standin.streams.StreamFault, match="has not waited for NCCL"):
            arriving.sum()
        assert transfer.wait().sum() == 6

    run(check, workers=2)


def test_it_refuses_what_a_card_refuses():
    x, on_host = torch.ones(3, device=hg.device()), torch.ones(3)
    for mixed in (lambda: x + on_host, lambda: on_host[x.long()], lambda: on_host.mul_(x.sum())):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()
    assert (x * on_host.sum())[on_host.long()].tolist() == [3, 3, 3]


def test_it_counts(machine):
    machine.counts.clear()
    (torch.ones(3).to(hg.device()) + 1)[:2].cpu()
    expected = {"launches": 3, "bytes_up": 12, "bytes_down": 8, "read_backs": 1, "waits": 2}
    assert machine.counts == expected


def test_it_takes_no_argument_that_torch_would_refuse():
    real = runpy.run_path(torch.cuda.__file__, {"__package__": "torch.cuda"}, "torch.cuda.real")
    for name, answer in standin.cuda.ANSWERS.items():
        ours, theirs = (inspect.signature(f).parameters for f in (answer, real[name]))
        assert list(ours) == list(theirs)[: len(ours)], name


def test_loader_threads_open_no_other_card(run, store):
    def contexts():
        for _ in hg.NeighborLoader(hg.open(store), num_neighbors=[2], batch_size=32):
            pass
        return group.all_gather_json(sorted(standin.streams.machine.contexts))

    assert run(contexts, workers=2) == [[0], [1]]


def test_threads_share_one_copying_stream():
    both, make = threading.Barrier(2), torch.cuda.Stream

    def when_both_ask(device):
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.2)
        return make(device)

    with (
        mock.patch.object(torch.cuda, "Stream", when_both_ask),
        ThreadPoolExecutor(2) as threads,
    ):
        assert len(set(threads.map(Worker.copy_stream, [Worker(device=hg.device())] * 2))) == 1
