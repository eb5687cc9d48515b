"""What can be checked of the GPU path on any machine."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import assert_equal, awkward_graph, compare_with_plain
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import GraphSAGE

import halograph as hg
from halograph.cluster import connection, group
from halograph.kernels import choice, csr, dots, dropout, maximum, product
from halograph.tasks.node import training_step
from halograph.tasks.objectives import Classes
from halograph.tasks.settings import Settings

pytest.importorskip("triton")

TESTS = Path(__file__).parent.parent
KERNELS = Path(choice.__file__).parent / "gpu"
DATA = awkward_graph()


def python(*args, **environment):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_kernels_and_workers_under_the_interpreter():
    """There, warnings are errors too, so a kernel that fell back would fail its test."""
    chosen = [
        TESTS / "kernels/test_kernels.py",
        TESTS / "gpu/test_training.py::test_the_summary_names_the_kernels",
        f"{TESTS}/nn/test_exact.py::test_outputs_gradients_and_state[GCNConv-True-2]",
    ]
    output = python("-m", "pytest", "-q", "--device", "interpreter", "-k", "not scipy", *chosen)
    assert int(re.search(r"(\d+) passed", output)[1]) > 35


@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.long), 90])
def test_every_kernel_compiles_without_atomics(architecture, tmp_path):
    script = TESTS / "gpu/compile_kernels.py"
    compiled = json.loads(python(script, architecture, TRITON_CACHE_DIR=str(tmp_path)))
    files = {path.stem for path in KERNELS.glob("*.py")} - {"__init__", "launch"}
    assert {name.partition(".")[0] for name, *_ in compiled} == files
    for name, size, has_atomics, ptx in compiled:
        assert size > 0, name
        assert not has_atomics, name
        assert f".target sm_{architecture}" in ptx


@pytest.fixture
def gpu_routes(monkeypatch):
    """CPU tensors take the GPU's routes. No interpreter is on, so every Triton launch fails."""
    monkeypatch.setattr(choice, "INTERPRETED", True)
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(choice, "_ran", choice.defaultdict(set))
    yield
    for module in (dots, dropout, maximum):
        module._triton_works.cache_clear()
    csr.sample_matrix.cache_clear()


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_kernels_that_cannot_launch_warn_and_fall_back(gpu_routes, tmp_path, aggr):
    graph = hg.build(tmp_path / "store", DATA)
    with pytest.warns(UserWarning, match="GPU kernel for .* failed") as caught:
        compare_with_plain(graph, DATA, lambda: GraphSAGE(5, 7, 2, aggr=aggr))
    assert len(caught) == 1
    fallback = {"product": ["cusparse"]} if aggr == "mean" else {"maximum": ["torch"]}
    assert choice.summary() == fallback


def test_a_kernel_that_disagrees_warns_and_falls_back(gpu_routes, monkeypatch):
    def one_row_wrong(*arguments):
        out = product._by_torch(*arguments)
        out[7] *= 1.01
        return out

    monkeypatch.setattr(product, "_by_kernel", one_row_wrong)
    matrix, x = csr.sample_matrix(torch.device("cpu")), torch.randn(40, 3)
    with pytest.warns(UserWarning, match="differs from torch's"):
        out = product.product(matrix, x, product.Terms())
    expected = torch.zeros(40, 3).index_add(0, matrix.entry_rows(), x[matrix.columns])
    assert_equal(out, expected, 1e-4)


def test_a_matrix_that_cusparse_refuses_keeps_our_kernel(gpu_routes, monkeypatch):
    matrix, by_torch = csr.sample_matrix(torch.device("cpu")).transposed, product._by_torch

    def refusing(given, *arguments):
        if given is matrix:
            raise torch.OutOfMemoryError
        return by_torch(given, *arguments)

    monkeypatch.setattr(product, "_by_torch", refusing)
    monkeypatch.setattr(product, "_by_kernel", by_torch)
    x, terms = torch.randn(40, 3), product.Terms(row_scale=torch.randn(40))
    assert_equal(product.product(matrix, x, terms), product.reference(matrix, x, terms))
    assert choice.summary() == {"product": ["triton"]}


@pytest.mark.parametrize(("ours", "winner"), [(1, "triton"), (3, "cusparse")])
def test_the_faster_route_is_kept(monkeypatch, ours, winner):
    monkeypatch.setattr(choice, "_ran", choice.defaultdict(set))
    elapsed = [0.0]
    monkeypatch.setattr(choice.clock, "now", lambda _: elapsed[0])

    def taking(seconds):
        def route():
            elapsed[0] += seconds
            return torch.ones(2, 2)

        return route

    chosen = choice.prefer_triton(
        "op", torch.device("cpu"), taking(ours), taking(2), race="cusparse"
    )
    assert (chosen, choice.summary()) == (winner == "triton", {"op": [winner]})


def test_nccl_needs_a_card_for_each_worker(monkeypatch):
    monkeypatch.setattr(connection.dist, "is_nccl_available", lambda: True)
    assert connection.use_nccl(["a", "b", "c"])
    assert not connection.use_nccl(["a", "b", "a"])
    assert not connection.use_nccl(["a", None])


def test_rows_staged_through_host_buffers_give_the_same_result(run, tmp_path):
    graph = hg.build(tmp_path / "store", DATA)

    def check():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(group, "_needs_staging", lambda tensor: True)
            compare_with_plain(graph, DATA, lambda: GraphSAGE(5, 7, 2, norm="batch_norm"))

    run(check)


class Readbacks(TorchDispatchMode):
    """Records the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masked = name.startswith("index") and any(
            getattr(index, "dtype", None) == torch.bool
            for index in (args[1] if isinstance(args[1], list) else [])
        )
        if masked or name in ("_local_scalar_dense", "nonzero", "bincount", "repeat_interleave"):
            self.seen.append(name)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_a_step_reads_nothing_back(tmp_path, name):
    shard = hg.Shard(hg.build(tmp_path / "store", DATA))
    sizes = {"in_channels": 5, "hidden_channels": 7, "out_channels": 3, "num_layers": 3}
    model = hg.parallelize(hg.NodeModel(name, **sizes, dropout=0.5).double())
    step = training_step(model, shard, Classes(None), Settings())
    with Readbacks() as first:
        step()
    with Readbacks() as second:
        step()
    assert first.seen
    assert second.seen == []


@pytest.mark.parametrize(
    ("error", "detail"),
    [
        (torch.OutOfMemoryError("Tried to allocate 9.50 GiB. GPU 0"), ", asking for 9.50 GiB more"),
        (RuntimeError("CUDA error: out of memory"), ""),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), ""),
    ],
)
def test_running_out_of_device_memory_says_what_to_do(error, detail):
    def allocate():
        raise error

    with pytest.raises(hg.HalographError, match=f"Worker 0 ran out .* GPU{detail}. Use more"):
        hg.launch(allocate)


def test_cuda_without_a_gpu_is_one_line(tmp_path):
    command = [sys.executable, "-m", "halograph", "train", "--demo", "--device", "cuda"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert done.returncode == 1
    assert re.fullmatch(r"Error: .* finds no GPU\. .* or use the device 'cpu'\.\n", done.stderr)
