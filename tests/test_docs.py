"""The manual's Python examples run as they stand."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import halograph as hg
from halograph.cli.main import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def trained_run():
    """What the page on training takes as given."""
    x, edge_index = torch.randn(4, 3), torch.tensor([[0, 1], [1, 2]])
    hg.build("store", edge_index, x=x, y=[0, 1, 0, 1])
    app(["train", "store", "--epochs", "1", "--out", "run"], standalone_mode=False)
    return {"x": x, "edge_index": edge_index}


# tests/frameworks runs those that need a process of their own.
WITH_EXAMPLES = [page for page in PAGES if examples(page) and page.name != "frameworks.md"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", **(trained_run() if page.name == "training.md" else {})}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def example(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    names = runpy.run_path(str(ROOT / "examples" / name))
    return names["loss"], names["accuracy"]


def test_the_port_from_pyg_gives_pygs_result(monkeypatch):
    before, after = (example(f"from_pyg/{name}.py", monkeypatch) for name in ("before", "after"))
    assert after == pytest.approx(before, abs=1e-4)


def test_the_port_from_dgl_learns(monkeypatch):
    assert example("from_dgl/after.py", monkeypatch)[1] > 0.9
