"""Values reach the store as they were written, and no answer comes with them."""

import numpy as np
import pytest
from store.contents import edges_by_id, node_values

from halograph import HalographError

EDGES = "source,target\n0,1\n"


def as_text(columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("written", [dict, as_text])
def test_large_numbers_are_scaled_before_they_are_rounded(load, written):
    k, t = 2**26 + np.arange(3), 1.7e9 + np.array([0.25, 3, -7.5])
    nodes = {"id": [0, 1, 2], "k": k.tolist(), "t": [[v] for v in t.tolist()], "c": [0.1] * 3}
    expected = np.stack([(k - k.mean()) / k.std(), (t - t.mean()) / t.std(), 0 * t], 1)
    found = node_values(load(EDGES, written(nodes), scale=True), "x")
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("written", [dict, as_text])
def test_targets_have_64_bits_where_32_would_blur_them(load, written):
    large = [1700000013.8, 1699999992.34, 1700000000.5]
    for y in (large, [[0.5, value] for value in large]):
        assert node_values(load(EDGES, written({"id": [0, 1, 2], "y": y}), label="y"), "y") == y
    graph = load(EDGES, written({"id": [0, 1, 2], "y": [0.1, 2.5, 7.3]}), label="y")
    assert graph._store.nodes("y").dtype == np.float32


def test_between_tabs_only_quotes_around_a_whole_field_are_taken_off(load):
    graph = load('source\ttarget\n"Weird Al" Yankovic\t"a\t""b"" c"\n12" single\t"x" & "y"\n')
    assert edges_by_id(graph) == [('"Weird Al" Yankovic', 'a\t"b" c'), ('12" single', '"x" & "y"')]


def test_a_file_with_fewer_edges_than_it_declares_is_refused(load):
    with pytest.raises(HalographError, match="declares 5 edges, but has 2"):
        load("# Nodes: 3 Edges: 5\n1 2\n2 3\n")
    assert load("# Nodes: 3 Edges: 1\n1 2\n2 1\n").num_edges == 2
