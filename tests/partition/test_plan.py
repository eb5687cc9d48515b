import networkx as nx
import numpy as np
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from halograph.partition.plan import Pattern, make_plan, make_split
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
@given(st.integers(0, 10**6), st.integers(2, 3), st.sampled_from([1.25, 1.5, 2.25, None]))
def test_a_split_has_each_entry_once_at_the_least_cost(seed, workers, cost):
    own, owner, rng = random_case(seed, workers)
    values, x = rng.standard_normal(len(own.columns)), rng.standard_normal(20)
    split = make_split(own, owner, 0, workers, cost)
    y = as_scipy(split.local, values[owner[own.columns] == 0], (owner == 0).sum()) @ x[owner == 0]
    y += as_scipy(split.fetched, values[split.fetched_entries], len(split.halo)) @ x[split.halo]
    partials = as_scipy(split.requests, values[split.request_entries], 20) @ x
    np.add.at(y, split.partial_rows, partials)
    np.testing.assert_allclose(y, as_scipy(own, values, 20) @ x, atol=1e-12)
    assert owner[split.halo].tolist() == np.repeat(range(workers), split.halo_counts).tolist()

    network, price = nx.empty_graph(["in", "out"], nx.DiGraph), cost or 99
    for i, j in zip(*as_scipy(own, np.ones(len(values)), 20).nonzero(), strict=True):
        if owner[j] != 0:
            network.add_edge("in", int(j), capacity=1)
            network.add_edge(int(j), f"{i} from {owner[j]}")
            network.add_edge(f"{i} from {owner[j]}", "out", capacity=price)
    least = nx.maximum_flow_value(network, "in", "out")
    assert len(split.halo) + price * sum(split.partial_counts) == least


@quick
@given(st.integers(0, 10**6))
def test_a_selection_reads_its_rows(seed):
    own, _, rng = random_case(seed, 1)
    rows = np.flatnonzero(rng.random(len(own.indptr) - 1) < 0.6)
    selection = Selection(own.indptr, rows)
    expected = [own.columns[own.indptr[row] : own.indptr[row + 1]].tolist() for row in rows]
    assert selection.entries(own.columns).tolist() == [j for row in expected for j in row]
    assert np.diff(selection.indptr).tolist() == [len(row) for row in expected]
