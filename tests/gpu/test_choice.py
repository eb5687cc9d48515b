"""Choosing between our kernels and torch's on a card."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from reference import assert_equal, awkward_graph, compare_with_plain
from torch_geometric.nn import GraphSAGE

import halograph as hg
from halograph.kernels import choice, csr
from halograph.kernels.ops import dropout, maximum, product
from halograph.kernels.ops.product import Terms

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("card")]


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setattr(choice, "_ran", defaultdict(set))
    caches = (maximum._triton_works, csr.sample_matrix)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_kernels_that_cannot_launch_warn_and_fall_back(monkeypatch, tmp_path, aggr):
    def without_a_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    for name in ("product", "maximum"):
        monkeypatch.setattr(f"halograph.kernels.gpu.{name}.over_spans", without_a_compiler)
    data = awkward_graph()
    with pytest.warns(UserWarning, match="GPU kernel for .* failed") as caught:
        compare_with_plain(
            hg.build(tmp_path / "store", data), data, lambda: GraphSAGE(5, 7, 2, aggr=aggr)
        )
    assert len(caught) == 1
    fallback = {"product": ["cusparse"]} if aggr == "mean" else {"maximum": ["torch"]}
    assert choice.summary() == fallback


def test_a_kernel_that_disagrees_warns_and_falls_back(monkeypatch):
    def one_row_wrong(*arguments):
        out = product._by_torch(*arguments)
        out[7] *= 1.01
        return out

    monkeypatch.setattr(product, "_by_kernel", one_row_wrong)
    matrix, x = csr.sample_matrix(hg.device()), torch.randn(40, 3, device=hg.device())
    with pytest.warns(UserWarning, match="differs from torch's"):
        out = product.product(matrix, x, Terms())
    expected = torch.zeros_like(x).index_add(0, matrix.entry_rows(), x[matrix.columns])
    assert_equal(out, expected, 1e-4)


def test_a_matrix_that_cusparse_refuses_keeps_our_kernel(monkeypatch):
    matrix, by_torch = csr.sample_matrix(hg.device()).transposed, product._by_torch

    def refusing(given, *arguments):
        if given is matrix:
            raise torch.OutOfMemoryError
        return by_torch(given, *arguments)

    monkeypatch.setattr(product, "_by_torch", refusing)
    x, scale = (torch.randn(size, device=hg.device()) for size in ((40, 3), 40))
    terms = Terms(row_scale=scale)
    assert_equal(product.product(matrix, x, terms), product.reference(matrix, x, terms), 1e-4)
    assert choice.summary() == {"product": ["triton"]}


def test_each_hop_and_its_transpose_has_its_own_race(monkeypatch):
    races, shared = [], {}
    monkeypatch.setattr(product, "_check", lambda matrix, *_, race: races.append(matrix.shape))
    for seeds in (20, 21):  # Two batches.
        for rows in (seeds, 4 * seeds):
            hop = csr.Csr(
                np.arange(rows + 1) * 4, np.arange(4 * rows), 4 * rows, hg.device(), shared
            )
            for matrix in (hop, hop.transposed):
                product.product(matrix, torch.ones(matrix.shape[1], 3, device=hg.device()), Terms())
    assert races == [(20, 80), (80, 20), (80, 320), (320, 80)]


def test_dropout_masks_are_those_of_the_cpu():
    x, ids = torch.ones(300, 70), torch.arange(300) * 3**20
    on_card = dropout.dropout(x.to(hg.device()), ids.to(hg.device()), 3**39, 0.5)
    assert torch.equal(on_card.cpu(), dropout.dropout(x, ids, 3**39, 0.5))
