import networkx as nx
import numpy as np
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from halograph.partition.plan import Pattern, make_plan
from halograph.partition.selection import Selection

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def random_case(seed, workers):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 7, rng.integers(0, 15))
    owner = rng.integers(0, workers, 20)
    own = Pattern(np.concatenate([[0], np.cumsum(lengths)]), rng.integers(0, 20, lengths.sum()))
    return own, owner, rng


def as_scipy(pattern, values, columns):
    shape = (len(pattern.indptr) - 1, columns)
    return scipy.sparse.csr_array((values, pattern.columns, pattern.indptr), shape=shape)


@quick
@given(st.integers(0, 10**6), st.integers(1, 4))
def test_a_plan_computes_the_product(seed, workers):
    own, owner, rng = random_case(seed, workers)
    values, x = rng.standard_normal(len(own.columns)), rng.standard_normal(20)
    plan = make_plan(own, owner, 0, workers)
    padded = np.append(values, 1)
    messages = as_scipy(plan.requests, padded[plan.request_entries], 20) @ x
    local = as_scipy(plan.local, values[owner[own.columns] == 0], (owner == 0).sum())
    remote = as_scipy(plan.remote, padded[plan.remote_entries], len(messages))
    expected = as_scipy(own, values, 20) @ x
    np.testing.assert_allclose(local @ x[owner == 0] + remote @ messages, expected, atol=1e-12)
    asked = np.repeat(np.repeat(np.arange(workers), plan.counts), np.diff(plan.requests.indptr))
    assert (owner[plan.requests.columns] == asked).all()


@quick
@given(st.integers(0, 10**6), st.integers(2, 4))
def test_the_cover_is_as_small_as_a_maximum_matching(seed, workers):
    own, owner, _ = random_case(seed, workers)
    rows = np.repeat(np.arange(len(own.indptr) - 1), np.diff(own.indptr))
    pairs = zip(rows, own.columns, strict=True)
    cut = nx.Graph((j, (owner[j], i)) for i, j in pairs if owner[j] != 0)
    cut = nx.convert_node_labels_to_integers(cut)
    matching = nx.max_weight_matching(cut, maxcardinality=True)
    assert sum(make_plan(own, owner, 0, workers).counts) == len(matching)


@quick
@given(st.integers(0, 10**6))
def test_a_selection_reads_its_rows(seed):
    own, _, rng = random_case(seed, 1)
    rows = np.flatnonzero(rng.random(len(own.indptr) - 1) < 0.6)
    selection = Selection(own.indptr, rows)
    expected = [own.columns[own.indptr[row] : own.indptr[row + 1]].tolist() for row in rows]
    assert selection.entries(own.columns).tolist() == [j for row in expected for j in row]
    assert np.diff(selection.indptr).tolist() == [len(row) for row in expected]
