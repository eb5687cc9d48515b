"""Choosing between our kernels and torch's on a card."""

import numpy as np
import pytest
import torch
from reference import assert_equal, awkward_graph, compare_with_plain
from torch_geometric.nn import GraphSAGE

import halograph as hg
from halograph.kernels import csr
from halograph.kernels.check import Sample
from halograph.kernels.ops import dropout, product
from halograph.kernels.ops.product import Terms

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("card", "choices")]


def sample_matrix():
    return Sample(hg.device(), torch.float32, 3).matrix


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_kernels_that_cannot_launch_warn_and_fall_back(monkeypatch, choices, tmp_path, aggr):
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
    assert choices.summary() == fallback


def test_a_kernel_that_disagrees_warns_and_falls_back(monkeypatch):
    def one_row_wrong(*arguments):
        out = product.spmm.reference(*arguments)
        out[7] *= 1.01
        return out

    monkeypatch.setattr(product, "_by_kernel", one_row_wrong)
    matrix, x = sample_matrix(), torch.randn(40, 3, device=hg.device())
    with pytest.warns(UserWarning, match="differs from torch's"):
        out = product.product(matrix, x, Terms())
    expected = torch.zeros_like(x).index_add(0, matrix.entry_rows(), x[matrix.columns])
    assert_equal(out, expected, 1e-4)


def test_a_matrix_that_cusparse_refuses_keeps_our_kernel(monkeypatch, choices):
    matrix, by_torch = sample_matrix().transposed, product.spmm.reference

    def refusing(given, *arguments):
        if given is matrix:
            raise torch.OutOfMemoryError
        return by_torch(given, *arguments)

    monkeypatch.setattr(product.spmm, "reference", refusing)
    x, scale = (torch.randn(size, device=hg.device()) for size in ((40, 3), 40))
    terms = Terms(row_scale=scale)
    assert_equal(product.product(matrix, x, terms), by_torch(matrix, x, terms, None, x.dtype), 1e-4)
    assert choices.summary() == {"product": ["triton"]}


def test_each_hop_and_its_transpose_has_its_own_race(monkeypatch):
    races = []
    monkeypatch.setattr(product, "_race", lambda matrix, *_: races.append(matrix.shape))
    for seeds in (20, 21):  # Two batches.
        for rows in (seeds, 4 * seeds):
            pattern = (np.arange(rows + 1) * 4, np.arange(4 * rows), 4 * rows)
            hop = csr.Csr(*pattern, hg.device(), series="hops")
            for matrix in (hop, hop.transposed):
                product.product(matrix, torch.ones(matrix.shape[1], 3, device=hg.device()), Terms())
    assert races == [(20, 80), (80, 20), (80, 320), (320, 80)]


def test_an_even_and_a_skewed_matrix_of_one_size_race_once_each(monkeypatch):
    races = []
    monkeypatch.setattr(product, "_race", lambda matrix, *_: races.append(matrix))
    even, skewed = (
        csr.Csr(np.array(indptr), np.arange(4), 4, hg.device())
        for indptr in ([0, 1, 2, 3, 4], [0, 4, 4, 4, 4])
    )
    assert even.size_class == skewed.size_class
    for matrix in (even, skewed, even, skewed):
        product.product(matrix, torch.ones(4, 3, device=hg.device()), Terms())
    assert races == [even, skewed]


def test_dropout_masks_are_those_of_the_cpu():
    x, ids = torch.ones(300, 70), torch.arange(300) * 3**20
    on_card = dropout.dropout(x.to(hg.device()), ids.to(hg.device()), 3**39, 0.5)
    assert torch.equal(on_card.cpu(), dropout.dropout(x, ids, 3**39, 0.5))
