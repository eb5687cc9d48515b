import numpy as np
import pyarrow as pa
import pytest
from store.contents import edges_by_id, node_values

from halograph import HalographError, build
from halograph.importing.importer import import_files
from halograph.importing.options import ImportOptions

EDGES = "source,target\n1,2\n"


def test_nodes_keep_the_tables_order_and_their_own_rows(load):
    ids = np.random.default_rng(0).permutation(200).tolist()
    edges = [(i, (i + 1) % 150) for i in range(150)]
    nodes = {"v": [[i, -i] for i in ids], "id": ids, "odd": [i % 2 == 1 for i in ids]}
    graph = load("".join(f"{a} {b}\n" for a, b in edges), nodes)
    assert graph.ids.tolist() == ids
    assert edges_by_id(graph) == edges
    assert node_values(graph, "x") == [[i, -i, i % 2] for i in ids]


def test_ids_labels_splits_and_text_stay_out_of_the_features(load):
    nodes = (
        ",id,user_id,name,age,vector,paid,label,topic,split,is_train\n"
        '0,1,7,Ann,31,"[1, 2.5]",True,0,1,Train,1\n'
        '1,2,8,Bo,45,"[3, 4e1]",false,1,0,val,0\n'
    )
    graph = load(EDGES, nodes, label="topic")
    assert node_values(graph, "x") == [[31, 1, 2.5, 1], [45, 3, 40, 0]]
    assert node_values(graph, "split") == [0, 1]
    notes = " ".join(graph._store.origin["notes"])
    assert all(repr(name) in notes for name in ["user_id", "name", "label", "is_train"])
    assert node_values(load(EDGES, nodes, features="user_id, age"), "x") == [[7, 31], [8, 45]]
    assert load(EDGES, nodes, features="").num_features == 0
    with pytest.raises(HalographError, match="out of --features"):
        load(EDGES, nodes, label="topic", features="topic")


MIXED = (
    "id;age;v;colour;set;topic\n"
    "1;1,5;[1, 2];red;train;0\n2;;[3, 6];blue;test;1\n3;4,5;;red;train;1\n"
    "4;3;[2, 4];;test;0\n5;3;[2, 4];blue;test;0\n"
)


def test_categories_are_one_hot_and_gaps_take_the_mean(load):
    graph = load(EDGES, MIXED, label="topic")
    rows = [[1.5, 1, 2, 0, 1], [3, 3, 6, 1, 0], [4.5, 2, 4, 0, 1], [3, 2, 4, 0, 0], [3, 2, 4, 1, 0]]
    assert node_values(graph, "x") == rows
    assert graph._store.origin["missing"] == {"age": 1, "v": 2, "colour": 1}
    assert node_values(graph, "split") == [0, 2, 0, 2, 2]


def test_a_stored_encoding_is_replayed_on_new_rows(load, tmp_path):
    encodings = load(EDGES, MIXED, label="topic")._store.origin["encodings"]
    (tmp_path / "new").write_text("colour,v,id,age\ngreen,,1,9\nred,,2,\n")
    options = ImportOptions(nodes=tmp_path / "new")
    graph = import_files(
        tmp_path / "edges", tmp_path / "g", options, overwrite=False, encodings=encodings
    )
    assert node_values(graph, "x") == [[9, 2, 4, 0, 0], [3, 2, 4, 0, 1]]


def test_neo4j_headers_and_tables_without_any(load):
    graph = load(
        EDGES, "v:float[],personId:ID(P),:LABEL,age:int\n1;2,1,A,5\n3;4,2,B,6\n", label="age"
    )
    assert (node_values(graph, "x"), node_values(graph, "y")) == ([[1, 2], [3, 4]], [0, 1])
    graph = load(EDGES, "2 0.5 b\n1 1.5 a\n", label="last")
    assert (node_values(graph, "x"), node_values(graph, "y")) == ([[0.5], [1.5]], [1, 0])
    graph = load(EDGES, "2,7\n1,8\n2,8\n", label="2", label_kind="multilabel")
    assert node_values(graph, "y") == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("nodes", "label", "x"),
    [
        ("1,0\n2,1\n", "2", None),
        ("country,2019,2020\n1,3,0\n2,5,1\n", "2020", [[3], [5]]),
        ("name,1,2\n1,3,0\n2,5,1\n", "2", [[3], [5]]),
        (["id,a,b\n1,3,0\n", "2,5,1\n"], "b", [[3], [5]]),
        (["id,a,b\n", "1,3,0\n", "b,a,id\n1,5,2\n"], "b", [[3], [5]]),
        (",node,split_0,train_mask_0,a,b\n2,1,0,1,3,0\n1,2,2,0,5,1\n", "b", [[3], [5]]),
    ],
)
def test_no_row_is_taken_for_a_header_nor_a_header_for_a_row(load, nodes, label, x):
    graph = load(EDGES, nodes, label=label)
    assert (graph.ids.tolist(), node_values(graph, "y")) == ([1, 2], [0, 1])
    assert (node_values(graph, "x") if graph.num_features else None) == x


@pytest.mark.parametrize(
    ("nodes", "options", "note"),
    [
        ("id,y\n1,a\n2,NULL\n", {}, "'NULL' was read as no label"),
        ("id\ty\n1\t1,2\n2\t3\n", {}, "1,5 was read as 1.5"),
        ("id,y\n1,1\n#tag,1\n2,2\n", {}, "taken for comments"),
        ("id,a,y\n1,1,p\n2,2,q\nTotal,3,\n", {}, "A row of totals"),
    ],
)
def test_what_is_doubtful_has_a_note(load, nodes, options, note):
    assert note in " ".join(load(EDGES, nodes, label="y", **options)._store.origin["notes"])


def test_many_labels_count_against_the_budget(tmp_path):
    nodes = pa.table({"id": range(10_000), "y": [[n] for n in range(10_000)]})
    with pytest.raises(HalographError, match="Raise --memory"):
        build(tmp_path / "g", pa.table({"a": [1], "b": [2]}), nodes=nodes, label="y", memory="512M")


def test_a_long_run_of_digits_is_not_searched_twice_over(load):
    assert load(EDGES, "1" * 100_000 + "x,a\n1,2\n2,3\n").num_features == 1


def test_mask_columns_are_the_split(load):
    graph = load(EDGES, "id,train_mask,test_mask\n1,False,True\n2,True,False\n3,False,False\n")
    assert (node_values(graph, "split"), graph.num_features) == ([2, 0, -1], 0)


def test_parts_are_joined_even_where_one_has_no_labels(load):
    parts = [{"id": [2], "y": [None]}, {"y": [7], "id": [1]}]
    graph = load(EDGES, parts, label="y")
    assert (graph.ids.tolist(), node_values(graph, "y")) == ([2, 1], [-1, 0])


def test_nodes_need_no_edges(load):
    graph = load("", "id\na\nb\n", undirected=True)
    assert (graph.ids.tolist(), graph.num_edges) == (["a", "b"], 0)


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ("id\n1\n2\n1\n", {}, "line 4, column 'id': the id 1 is also at .*line 2"),
        ({"id": [1, 2], "v": [[1.5, 2], [3]]}, {}, "row 2, column 'v': the list has 1"),
        ("id,split\n1,train\n2,holdout\n", {}, "line 3, column 'split': 'holdout'"),
        ("id,a\n1,1\n2,2\n", {"label": "b"}, "no column 'b'.*'id', 'a'"),
        ({"id": [1, 2], "y": [None, None]}, {"label": "y"}, "no node has a label"),
        ("id,a,a\n1,1,1\n", {}, "two columns named 'a'"),
        ("1,0.5\n2,0.5\n", {}, "starts with a header"),
        ("id\n", {}, "no nodes"),
        (None, {"label": "y"}, "--label needs a node table"),
    ],
)
def test_a_faulty_node_table_is_refused_with_its_place(load, nodes, options, message):
    with pytest.raises(HalographError, match=message):
        load(EDGES, nodes, **options)
