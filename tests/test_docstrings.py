"""Each public name has an example in its docstring, which runs with `hg` and `torch` imported."""

import doctest

import pytest
import torch

import halograph as hg

PUBLIC = [
    *(f"hg.{name}" for name in hg.__all__ if name != "optim"),
    *(f"hg.optim.{name}" for name in hg.optim.__all__),
]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"hg": hg, "torch": torch}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for docstring in doctest.DocTestFinder().find(eval(name, names), name, globs=names):
        assert runner.run(docstring).failed == 0
    assert runner.tries > 0, f"Give the docstring of {name} a short >>> example."
