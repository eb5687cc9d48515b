"""The stand-in finds faults that are planted in the GPU path, and answers as `torch.cuda` does."""

import gc
import inspect
import mmap
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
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
    table = hg.ShardedEmbedding(9, 4, storage="host")
    table([1, 2])
    monkeypatch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)
    with pytest.raises(standin.streams.StreamFault, match="has not waited for copy_"):
        table([1, 2])


def test_a_buffer_that_is_freed_while_another_stream_reads_it(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    hg.ShardedEmbedding(9, 4, storage="host")([1, 2])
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


def test_setting_single_numbers_waits_as_on_a_card():
    x, places = torch.ones(3, device=hg.device()), torch.arange(2, device=hg.device())
    with never_waiting():
        x[1:], x[x > 0] = 0, 2
        for index in (0, places):
            with pytest.raises(RuntimeError, match="a blocking copy from the host"):
                x[index] = 5
    assert x.tolist() == [2, 0, 0]


def doubled(x, out):
    """By a Triton kernel."""
    from halograph.kernels.gpu import dropout  # Other machines collect this file without Triton.

    x, out = x.view(-1, 1), out.view(-1, 1)
    ids, two = torch.arange(len(x), device=hg.device()), torch.full((1,), 2.0, device=hg.device())
    dropout._drop[(1,)](x, out, ids, len(x), ids, 0, two, False, 1, 8, 1)


def test_kernels_reach_pinned_memory_and_no_other(machine):
    x, out = torch.arange(5.0).pin_memory(), torch.zeros(8, pin_memory=True)
    machine.counts.clear()
    doubled(torch.from_numpy(x.numpy()[2:]), out[:3])
    assert out.tolist() == [4, 6, 8, 0, 0, 0, 0, 0]
    assert machine.counts["pinned_bytes_read"] == machine.counts["pinned_bytes_written"] == 12
    with pytest.raises(ValueError, match="cannot be accessed"):
        doubled(x.clone(), out)
    with pytest.raises(Exception, match="illegal memory access"):
        doubled(x, out[:4])


def test_registering_memory(machine, monkeypatch):
    x = torch.from_numpy(np.frombuffer(mmap.mmap(-1, 4096), np.float32))
    cuda, place = torch.cuda.cudart(), (x.data_ptr(), x.nbytes, 0)
    assert cuda.cudaHostRegister(*place) == 0
    assert x[5:].is_pinned()
    assert cuda.cudaHostRegister(*place) == 712
    assert cuda.cudaHostUnregister(x.data_ptr()) == 0
    monkeypatch.setattr(machine, "pins", "none")
    assert cuda.cudaHostRegister(*place) != 0
    assert not x.is_pinned()
    with pytest.raises(RuntimeError, match="left by an earlier call"):
        torch.ones(1, device=hg.device())


def test_only_copies_with_pinned_memory_run_behind_the_host(machine):
    machine.counts.clear()
    arriving = torch.zeros(2, pin_memory=True)
    with never_waiting():
        x = torch.ones(2, pin_memory=True).to(hg.device(), non_blocking=True)
        arriving.copy_(x, non_blocking=True)
    assert (machine.counts["waits"], machine.counts["read_backs"]) == (0, 1)
    assert arriving.tolist() == [0, 0]
    x.copy_(torch.ones(2), non_blocking=True)
    assert machine.counts["waits"] == machine.counts["pageable_copies"] == 1
    torch.cuda.synchronize()
    assert arriving.tolist() == [1, 1]


def test_the_allocator_keeps_what_is_freed():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, free = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0]
    torch.empty(1000, dtype=torch.uint8, device=hg.device())
    assert torch.cuda.memory_allocated() == before == torch.cuda.max_memory_allocated() - 1000
    assert torch.cuda.mem_get_info()[0] == free - 1000
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] == free


def test_a_graph_replays_its_addresses_and_its_numbers(machine):
    x, graph, steps = torch.ones(3, device=hg.device()), torch.cuda.CUDAGraph(), [1]
    with torch.cuda.graph(graph):
        y = x + steps[0]
        doubled(y, x)
    assert x.tolist() == [1, 1, 1]
    assert y.isnan().all()
    steps[0] = 100
    machine.counts.clear()
    graph.replay()
    graph.replay()
    assert machine.counts == {"launches": 2, "replays": 2}
    assert (x.tolist(), y.tolist()) == ([10] * 3, [5] * 3)
    del y
    graph.replay()
    del x
    with pytest.raises(standin.streams.StreamFault, match="memory that has been freed"):
        graph.replay()


def fork(_):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.ones(1, device=hg.device())


@pytest.mark.parametrize(
    "forbidden",
    [
        torch.Tensor.item,
        torch.Tensor.nonzero,
        lambda x: x.copy_(torch.ones(1), non_blocking=True),
        lambda _: torch.cuda.synchronize(),
        lambda _: torch.cuda.Event().query(),
        lambda _: torch.cuda.current_stream().wait_stream(torch.cuda.Stream()),
        fork,
    ],
)
def test_what_a_capture_forbids(forbidden):
    x, graph = torch.ones(1, device=hg.device()), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="CUDA error"), torch.cuda.graph(graph):
        forbidden(x)
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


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
