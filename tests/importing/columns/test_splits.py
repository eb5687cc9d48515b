"""A split that the user gave reaches the store, however it is written."""

import numpy as np
import pytest
import torch
from store.contents import edge_values, edges_by_id, node_values
from torch_geometric.data import Data

import halograph as hg
from halograph import HalographError

EDGES = "source,target\n0,1\n"


def nodes_of(header, rows):
    return f"id,x,{header}\n" + "".join(f"{i},{i}.5,{row}\n" for i, row in enumerate(rows.split()))


def save(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("header", "rows", "chosen", "split"),
    [
        ("set", "test Train val NA", None, [2, 0, 1, -1]),
        ("split_0,split_1", "2,0 0,1 1,2", None, [2, 0, 1]),
        ("is_train", "1 0 1", None, [0, 2, 0]),
        ("is_train", "1 0 NA", "is_train", [0, 2, -1]),
        ("usedForTraining", "yes no yes", "usedForTraining", [0, 2, 0]),
        ("isTest", "True False False", None, [2, 0, 0]),
        ("is_train,is_test", "1,0 0,1 0,0", None, [0, 2, -1]),
        ("is_train,is_val,test_mask", "1,0,1 0,1,1 0,0,1", "is_train", [0, 1, -1]),
        ("train,test", "1.0,0.0 0.0,1.0", None, [0, 2]),
        ("train_mask,valid_mask,test_mask", "0,1,0 1,0,0 0,0,1", None, [1, 0, 2]),
        ("train_mask", "1 0", None, [0, -1]),
        ("part", "0 1 2", "part", [0, 1, 2]),
        ("split", "0.0 1.0 2.0 NA", None, [0, 1, 2, -1]),
        ("in_training", "1 0", "in_training", [0, 2]),
    ],
)
def test_a_split_of_nodes_is_used_and_is_no_feature(load, header, rows, chosen, split):
    graph = load(EDGES, nodes_of(header, rows), split=chosen)
    assert (node_values(graph, "split"), graph.num_features) == (split, 1)


@pytest.mark.parametrize(
    ("header", "rows", "options"),
    [
        ("is_valid", "1 0", {}),
        ("test", "71 85", {}),
        ("mode", "train bus", {}),
        ("fold", "0 1", {}),
        ("dept", "sales dev training hr dev", {}),
        ("dept", "training NA NA", {}),
        ("stage", "dev test prod", {}),
        ("is_train", "NA NA", {}),
        ("set", "train test", {"split": ""}),
        ("is_train", "1 0", {"features": "is_train"}),
        ("is_test", "1 0", {"label": "is_test"}),
    ],
)
def test_other_columns_are_no_split(load, header, rows, options):
    assert load(EDGES, nodes_of(header, rows), **options)._store.nodes("split") is None


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("a,b", "train,test test,train", "'a', 'b' each hold a split"),
        ("set", "train test holdout", "line 4, column 'set': 'holdout' is not a split"),
        ("set", "fit valid test", "'fit' is not a split"),
        ("set", "test NA", "has no 'train'"),
        ("train", "1 0", "may be a split"),
        ("in_training", "1 0", "add --split 'in_training'"),
        ("is_valid,in_training", "1,1 1,0", "add --split 'in_training'"),
        ("set", "training testing holdout", "'holdout' is not a split"),
        ("split_0", "train eval", "'eval' is not a split"),
        ("is_train,is_test", "1,0 1,1", "line 3 is in is_train and in is_test"),
        ("is_train,train_mask", "1,0 0,1", "two mark the same part"),
    ],
)
def test_a_doubtful_split_is_refused_with_the_way_on(load, header, rows, message):
    with pytest.raises(HalographError, match=f"{message}.*--split ''"):
        load(EDGES, nodes_of(header, rows))
    assert load(EDGES, nodes_of(header, rows), split="")._store.nodes("split") is None


def test_a_split_that_starts_after_the_first_piece_is_not_overlooked(load):
    parts = ["id,set\n0,\n1,\n", "id,set\n2,train\n3,test\n4,train\n5,test\n"]
    with pytest.raises(HalographError, match="'set' holds a split"):
        load(EDGES, parts)


@pytest.mark.parametrize(
    ("edges", "options", "split"),
    [
        ("src,dst,split\n1,2,test\n2,3,train\n", {}, [2, 0]),
        ("user,friend,set\n1,2,val\n2,3,train\n", {}, [1, 0]),
        ("src,dst,is_train\n1,2,0\n2,3,1\n", {}, [2, 0]),
        ("1 2 2\n2 3 0\n", {"edge_split": "3"}, [2, 0]),
        ({"src": [1, 2], "dst": [2, 3], "test_mask": [True, False]}, {}, [2, 0]),
        ("head,relation,tail,split\n1,r,2,test\n2,r,3,train\n", {"triples": True}, [2, 0]),
        ("src,dst,split\n1,2,2.0\n2,3,0.0\n", {}, [2, 0]),
        ("src,dst,split\n1,2,0.3\n2,3,0.7\n", {}, None),
        ("src,dst,split\n1,2,test\n2,3,train\n", {"edge_split": ""}, None),
    ],
)
def test_a_column_splits_edges(load, edges, options, split):
    graph = load(edges, **options)
    assert edges_by_id(graph) == [(1, 2), (2, 3)]
    is_split = graph._store.edges("edge_split") is not None
    assert (edge_values(graph, "edge_split") if is_split else None) == split


@pytest.mark.parametrize(("first", "unknown"), [("train", "holdout"), ("train", "eval"), (1, 3)])
def test_an_unknown_part_of_edges_is_refused(load, first, unknown):
    with pytest.raises(HalographError, match=f"'{unknown}' is not a split.*--edge-split ''"):
        load(f"src,dst,split\n1,2,{first}\n2,3,{unknown}\n")


def test_departments_stay_features(load):
    assert load(EDGES, nodes_of("dept", "sales dev training hr " * 10)).num_features == 5


def test_a_pair_that_is_held_out_one_way_is_held_out_when_undirected(load):
    graph = load("src,dst,split\n1,2,train\n2,3,train\n2,1,test\n", undirected=True)
    found = dict(zip(edges_by_id(graph), edge_values(graph, "edge_split"), strict=True))
    assert found == {(1, 2): 2, (2, 1): 2, (2, 3): 0, (3, 2): 0}


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["train-0.csv", "train-1.csv", "valid.csv", "edges_test.csv"], ""),
        (["train-0.csv", "train-1.csv", "valid.csv", "test.csv"], "*.csv"),
        (["train/a.csv", "train/b.csv", "dev/a.csv", "test/a.csv"], ""),
        (["train/a.csv", "train/b.csv", "dev/a.csv", "test/a.csv"], "*/*.csv"),
    ],
)
def test_the_names_of_files_split_edges_and_nodes(tmp_path, names, pattern):
    edges = save(tmp_path / "e", {name: f"src,dst\n{i},0\n" for i, name in enumerate(names)})
    nodes = save(tmp_path / "n", {name: f"id\n{i}\n" for i, name in enumerate(names)})
    nodes = nodes / (pattern or "**/*.csv")
    graph = hg.build(tmp_path / "g", edges / pattern, nodes=nodes)
    found = zip(edges_by_id(graph), edge_values(graph, "edge_split"), strict=True)
    assert sorted(found) == [((0, 0), 0), ((1, 0), 0), ((2, 0), 1), ((3, 0), 2)]
    found = zip(graph.ids.tolist(), node_values(graph, "split"), strict=True)
    assert sorted(found) == [(0, 0), (1, 0), (2, 1), (3, 2)]


@pytest.mark.parametrize("other", ["test_neg.csv", "more.csv"])
def test_a_file_of_no_clear_part_is_refused(tmp_path, other):
    folder = save(tmp_path / "e", dict.fromkeys(["train.csv", "test.csv", other], EDGES))
    with pytest.raises(HalographError, match=f"{other}.*--edge-split ''"):
        hg.build(tmp_path / "g", folder)
    graph = hg.build(tmp_path / "g", folder, edge_split="")
    assert (graph.num_edges, graph._store.edges("edge_split")) == (3, None)


def test_masks_of_arrays_may_be_named_valid(tmp_path):
    arrays = {"edge_index": np.array([[0, 1, 2], [1, 2, 0]])}
    arrays |= dict(zip(["test_mask", "valid_mask", "train_mask"], np.eye(3) > 0, strict=True))
    np.savez(tmp_path / "a.npz", **arrays)
    (tmp_path / "a").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / "a" / name, array)
    data = Data(**{name: torch.tensor(array) for name, array in arrays.items()})
    named = Data(edge_index=data.edge_index, split=["test", "val", "train"], num_nodes=3)
    for source in (tmp_path / "a.npz", tmp_path / "a", data, named):
        assert node_values(hg.build(tmp_path / "g", source, overwrite=True), "split") == [2, 1, 0]
