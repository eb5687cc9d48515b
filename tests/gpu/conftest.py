import numpy as np
import pytest
import standin

import halograph as hg
from halograph.runtime.context import KernelChoices, current_runtime


@pytest.fixture
def card(device):
    """For a test that needs a GPU, or the stand-in."""
    if device == "cpu":
        pytest.skip("needs --device cuda or --device stand-in")


@pytest.fixture
def machine():
    """The stand-in's counts and contexts, for a test that needs them."""
    if not standin.is_installed():
        pytest.skip("needs --device stand-in")
    return standin.streams.machine


@pytest.fixture
def choices(monkeypatch):
    """No kernel has been checked yet."""
    monkeypatch.setattr(current_runtime(), "kernel_choices", KernelChoices())
    return current_runtime().kernel_choices


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """No node has over three edges in or out: the interpreter's time goes by the longest row."""
    rng = np.random.default_rng(0)
    edges = np.hstack([[rng.permutation(90), rng.permutation(90)] for _ in range(3)])[:, :240]
    x, kinds = rng.normal(size=(90, 5)), rng.integers(3, size=240)
    path = tmp_path_factory.mktemp("gpu") / "store"
    return hg.build(path, edges, x=x, y=x[:, :3].argmax(1), edge_type=kinds).path
