"""Matrices and random numbers that are made on a card, against those that the host makes."""

import numpy as np
import pytest
import torch
from gpu.steps import never_waiting

import halograph as hg
from halograph.kernels import check, csr
from halograph.kernels.device_csr import DeviceCsr
from halograph.kernels.draws import hashing
from halograph.kernels.ops import attention, dots, hubs, maximum, product
from halograph.kernels.ops.runs import find_runs
from halograph.kernels.ops.shuffle import shuffled

pytestmark = [pytest.mark.device, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]

# Hubs at both ends and side by side, and a row of just the limit.
INDPTR = np.cumsum([0, 5, 9, 0, 4, 1, 0, 6])
COLUMNS = np.arange(25) * 3 % 5 * (np.arange(25) % 3 > 0)
PADDING = 7


@pytest.fixture(autouse=True)
def _short_segments(monkeypatch, card):
    monkeypatch.setattr(csr, "GPU_HUB_ENTRIES", 4)


def padded(**bounds):
    arrays = (INDPTR, np.append(COLUMNS, [1] * PADDING).astype(np.int32))
    return DeviceCsr(*(torch.tensor(a, device=hg.device()) for a in arrays), 6, "tests", **bounds)


def on_host():
    return csr.Csr(INDPTR, COLUMNS, 6, torch.device("cpu"))


def test_the_transpose_is_the_hosts_with_padding_last():
    ours, theirs = padded(), on_host()
    assert ours.transposed.indptr.tolist() == theirs.transposed.indptr.tolist()
    assert ours.transposed.columns.tolist() == theirs.transposed.columns.tolist() + [6] * PADDING
    assert ours.transposed_entries.tolist() == [*theirs.transposed_entries.tolist(), *range(25, 32)]
    assert ours.entry_rows().tolist() == theirs.entry_rows().tolist() + [7] * PADDING


@pytest.mark.parametrize("limit", [2, 5, 16])
def test_hubs_are_cut_where_the_host_cuts_them(limit):
    lengths = np.random.default_rng(limit).integers(0, 3 * limit, 150)
    indptr = np.append(0, lengths.cumsum())
    given = (torch.tensor(indptr, device=hg.device()), int(indptr[-1]) + 9, limit)
    cut = hubs.cut_hubs.kernel(hg.device())(*given)
    cut = hubs.Cut._make(array.cpu() for array in cut)
    theirs = csr.Hubs(np.flatnonzero(lengths > limit), indptr, torch.zeros(0), limit)
    is_segment, firsts = cut.stops > cut.starts, cut.counts.nonzero().flatten()
    assert torch.equal(cut.starts[is_segment], theirs.segments.starts)
    assert torch.equal(cut.stops[is_segment], theirs.segments.stops)
    assert torch.equal(cut.rows[firsts], theirs.rows)
    assert torch.equal(cut.counts[firsts], theirs.offsets.diff())
    assert torch.equal(
        cut.stops[firsts + cut.counts[firsts] - 1], cut.stops.new(indptr[1:])[theirs.rows]
    )


def test_a_known_bound_spares_the_search_for_hubs():
    matrix = padded(longest_row=4)
    assert matrix.hubs is None
    assert matrix.transposed.hubs is not None
    assert padded(longest_column=4).transposed.hubs is None


def sums(route):
    def both_ways(matrix, rows, columns, values):
        flipped = values[matrix.transposed_entries, 0].detach()
        with torch.no_grad():
            terms = product.Terms(values[:, 0], row_scale=rows[:, 0])
            return [
                route(matrix, columns, terms, rows.clone(), rows.dtype),
                route(matrix.transposed, rows, product.Terms(flipped), None, rows.dtype),
            ]

    return both_ways


def maxima(route):
    return lambda matrix, rows, columns, values: [route(matrix, columns, values[:, 0].contiguous())]


def attended(route):
    def by_dots(matrix, rows, columns, values):
        operands = attention.Operands(rows, columns, columns, None, None, values, columns[:1] * 2)
        return [route(matrix, operands, attention.Options(1))]

    return by_dots


def dotted(route):
    return lambda matrix, rows, columns, values: [route(matrix, rows.detach(), columns.detach())]


@pytest.mark.parametrize(
    ("use", "operation"),
    [
        (sums, product.spmm),
        (maxima, maximum.spmm_max),
        (attended, attention.attend),
        (dotted, dots.sddmm),
    ],
    ids=["product", "maximum", "attention", "dots"],
)
def test_padding_changes_no_result_and_no_gradient(use, operation):
    sample = check.Sample(torch.device("cpu"), torch.float64, 2)
    rows, columns, values = sample.rows(7), sample.rows(6), sample.noise(25 + PADDING, 1)

    def results(route, matrix):
        given = (rows, columns, values[: len(matrix.columns)])
        leaves = [each.to(matrix.device, copy=True).requires_grad_() for each in given]
        outs = use(route)(matrix, *leaves)
        if outs[0].requires_grad:
            outs += torch.autograd.grad(outs[0].square().sum(), leaves, materialize_grads=True)
        return [out.detach().cpu() for out in outs]

    expected = results(operation.reference, on_host())
    for route in (operation.kernel(hg.device()), operation.reference):
        for ours, theirs in zip(results(route, padded()), expected, strict=True):
            torch.testing.assert_close(ours[: len(theirs)], theirs)
            assert not ours[len(theirs) :].any()


def test_a_new_matrix_and_its_transpose_keep_the_host_from_waiting():
    x = torch.ones(7, 2, dtype=torch.float64, device=hg.device())
    product.product(padded().transposed, x, product.Terms())
    matrix = padded()
    with never_waiting():
        counts = product.product(matrix.transposed, x, product.Terms())
    assert counts[:, 0].tolist() == np.bincount(COLUMNS, minlength=6).tolist()


@pytest.mark.parametrize("count", [1, 17, 3**25])
def test_permutations_are_the_cpus(count):
    first, key = max(0, count - 40), hashing.key_of(count)
    places = torch.arange(first, count + 1, device=hg.device())
    expected = [*hashing.shuffled(first, count, count, key), -1]
    ours = shuffled.kernel(hg.device())(places, count, places.new_full((1,), key))
    assert ours.tolist() == expected


@pytest.mark.parametrize(
    ("count", "padding", "limit"),
    [(0, 0, 5), (0, 3, 5), (1, 0, 5), (1, 1, 1), (512, 0, 2**40), (600, 500, 90)],
)
def test_runs_of_keys_are_numpys(count, padding, limit):
    rng = np.random.default_rng(0)
    given = rng.permutation(np.append(rng.integers(limit, size=count), np.full(padding, limit)))
    ordered, order = torch.tensor(given, device=hg.device()).sort(stable=True)
    keys, lengths = np.unique(given[given < limit], return_counts=True)
    spare = min(len(given), limit) - len(keys)
    expected = [
        [*keys, *[-1] * spare],
        [0, *lengths.cumsum(), *[count] * spare],
        np.where(given < limit, keys.searchsorted(given), -1).tolist(),
    ]
    for route in (find_runs.kernel(hg.device()), find_runs.reference):
        assert [each.tolist() for each in route(ordered, order, limit)] == expected
