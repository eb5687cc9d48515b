"""Text files that have no row and column for each edge and end."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from store.contents import edge_values, edges_by_id

import halograph as hg
from halograph import HalographError
from halograph.importing.readers import unpacking


@pytest.fixture
def build(tmp_path):
    def build(name, text=None, **options):
        if text is not None:
            (tmp_path / name).write_text(text)
        return hg.build(tmp_path / "store", tmp_path / name, overwrite=True, **options)

    return build


def triples(graph):
    names = graph._store.type_values().to_pylist()
    types = [names[each] for each in edge_values(graph, "edge_type")]
    return [(a, kind, b) for (a, b), kind in zip(edges_by_id(graph), types, strict=True)]


@pytest.mark.parametrize("mark", ["", "# "])
def test_openke_has_a_count_and_the_relation_last(build, tmp_path, mark):
    (folder := tmp_path / "kg").mkdir()
    (folder / "train2id.txt").write_text(f"{mark}2\n5 6 0\n6 7 1\n")
    (folder / "test2id.txt").write_text(f"{mark}1\n5 7 1\n")
    (folder / "test2id_all.txt").write_text("1\n0 5 7 1\n")
    (folder / "entity2id.txt").write_text("1\nann\t5\n")
    graph = build("kg", triples=True)
    assert triples(graph) == [(5, 0, 6), (6, 1, 7), (5, 1, 7)]
    assert edge_values(graph, "edge_split") == [0, 0, 2]


def test_n_triples_keep_their_terms_as_written(build):
    text = '# A comment\n<a:x> <a:p> _:b1 .\n\n_:b1\t<a:name> "Ann, \\"A.\\" Lee"@en. # More\n'
    expected = [("<a:x>", "<a:p>", "_:b1"), ("_:b1", "<a:name>", '"Ann, \\"A.\\" Lee"@en')]
    assert triples(build("a.nt", text, triples=True)) == expected
    assert triples(build("a.nt", triples=True, source="1", edge_type="2", target="3")) == expected


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_networkxs_edge_lists(build, tmp_path, delimiter):
    edges = [(1, 2, {}), (2, 3, {"weight": np.float64(2.5), "by": "sea, air"}), (3, 1, {"km": 7})]
    nx.write_edgelist(nx.DiGraph(edges), tmp_path / "a.txt", delimiter=delimiter)
    graph = build("a.txt")
    assert edges_by_id(graph) == [(1, 2), (2, 3), (3, 1)]
    assert edge_values(graph, "edge_weight") == [1, 2.5, 1]


@pytest.mark.parametrize("write", [nx.write_adjlist, nx.write_edgelist])
def test_networkxs_tuples_are_one_id_each(build, tmp_path, write):
    write(grid := nx.grid_2d_graph(2, 3), tmp_path / "a.txt")
    assert edges_by_id(build("a.txt")) == [(str(a), str(b)) for a, b in grid.edges]


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.adjlist", "1 2 3\n2 3\n3\n4\n", {}),
        ("a.txt", "1: 2, 3\n2: 3\n4:\n", {"adjacency": True}),
    ],
)
def test_adjacency_lists(build, name, text, options):
    graph = build(name, text, **options)
    assert (edges_by_id(graph), graph.num_nodes) == ([(1, 2), (1, 3), (2, 3)], 4)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize("labels", [[0, 1, 2, 3], list("abcd")])
def test_a_matrix_as_pandas_saves_it(build, tmp_path, monkeypatch, labels, header, index):
    monkeypatch.setattr(unpacking, "BLOCK_BYTES", 40)
    matrix = np.zeros((4, 4))
    matrix[[0, 1, 2], [2, 0, 1]] = [0.5, 2, 3]
    pd.DataFrame(matrix, labels, labels).to_csv(tmp_path / "a", header=header, index=header & index)
    graph, (a, b, c, _) = build("a"), labels if header else range(4)
    assert (edges_by_id(graph), graph.num_nodes) == ([(a, c), (b, a), (c, b)], 4)
    assert edge_values(graph, "edge_weight") == [0.5, 2, 3]


def test_a_matrix_with_decimal_commas(build):
    graph = build("a.csv", ";a;b;c\na;0,0;1,5;0,0\nb;0,0;0,0;2,0\nc;0,0;0,0;0,0\n")
    assert edges_by_id(graph) == [("a", "b"), ("b", "c")]
    assert edge_values(graph, "edge_weight") == [1.5, 2]


def test_a_matrix_of_0_and_1(build):
    graph = build("a.csv", "1,1,0\n0,0,1\n1,0,0\n")
    assert edges_by_id(graph) == [(0, 0), (0, 1), (1, 2), (2, 0)]
    assert graph._store.edges("edge_weight") is None
    assert build("a.csv", source="1", target="2").num_edges == 3
    graph = build("a.csv", "0,0,0,1\n1,0,0,0\n0,0,0,0\n")
    assert edges_by_id(graph) == [("row 0", "column 3"), ("row 1", "column 0")]


@pytest.mark.parametrize(
    "text", ["5,6,7,8,9\n6,7,8,9,5\n", ",0,1,2,3,4\n0,5,6,7,8,9\n1,6,7,8,9,5\n"]
)
def test_a_row_of_sources_and_a_row_of_targets(build, text):
    assert edges_by_id(build("a.csv", text)) == [(5, 6), (6, 7), (7, 8), (8, 9), (9, 5)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train2id.txt", "3\n1 2 0\n", "declares 3 triples, but has 1"),
        ("a.nt", "<a:x> <a:p> <a:y> .\n<a:x> <a:p>\n", "line 2: .* is not a subject"),
        ("a.txt", "New York Boston {}\n", "line 1: .* is not two ids"),
        ("a.txt", "1 2 3 4\n2 3\n3 1 4\n", "--adjacency.*--bipartite"),
        ("a.txt", "1 2 3 4\n2 3 4 5\n3 4 5 1\n4 5 1 2\n5 1 2 3\n", "--adjacency.*--source 1"),
        ("a.adjlist", "1 1\n2 {}\n", "line 2: an adjacency list has only ids"),
    ],
)
def test_what_is_cut_short_or_unclear_is_refused(build, name, text, message):
    with pytest.raises(HalographError, match=message):
        build(name, text)
