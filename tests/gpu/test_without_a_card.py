"""What can be checked of the GPU path on any machine."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import halograph as hg
from halograph.cluster import connection, devices
from halograph.kernels import check

TESTS = Path(__file__).parent.parent


@pytest.mark.timeout(900)
@pytest.mark.in_ci
def test_the_kernels_on_the_stand_in():
    """There, warnings are errors too, so a kernel that fell back would fail its test."""
    pytest.importorskip("triton")
    options = ["-q", "--device", "stand-in", "-m", "device", "-k", "not scipy"]
    command = [sys.executable, "-m", "pytest", *options, TESTS / "kernels/test_kernels.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 30


@pytest.mark.parametrize(("ours", "winner"), [(1, "triton"), (3, "cusparse")])
def test_the_faster_route_is_kept(monkeypatch, choices, ours, winner):
    elapsed = [0.0]
    monkeypatch.setattr(check.clock, "now", lambda _: elapsed[0])

    def taking(seconds):
        def route():
            elapsed[0] += seconds
            return [torch.ones(2, 2)]

        return route

    chosen = check.prefer_triton(
        "op", torch.device("cpu"), taking(ours), taking(2), race="cusparse"
    )
    assert (chosen, choices.summary()) == (winner == "triton", {"op": [winner]})


def test_nccl_needs_a_card_for_each_worker(monkeypatch):
    monkeypatch.setattr(connection.dist, "is_nccl_available", lambda: True)
    assert connection.use_nccl(["a", "b", "c"])
    assert not connection.use_nccl(["a", "b", "a"])
    assert not connection.use_nccl(["a", None])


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


@pytest.mark.in_ci
def test_cuda_without_a_gpu_is_one_line(tmp_path):
    command = [sys.executable, "-m", "halograph", "train", "--demo", "--device", "cuda"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert done.returncode == 1
    assert re.fullmatch(r"Error: .* finds no GPU\. .* or use the device 'cpu'\.\n", done.stderr)


def test_auto_says_when_it_leaves_a_card_unused(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert hg.launch(hg.device).type == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.warns(UserWarning, match="has an NVIDIA GPU that PyTorch .* cannot use"):
        assert hg.launch(hg.device).type == "cpu"
    hg.launch(hg.device, device="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hg.launch(hg.device)
