import json

import numpy as np
import pytest
import torch
from torch_geometric.data import HeteroData
from typed import random_hetero

import halograph as hg
from halograph.store.sets import ALWAYS, Sets


def union_ends(store):
    target = np.repeat(np.arange(store.num_nodes), np.diff(store.indptr))
    return store.n_id[store.source], store.n_id[target]


@pytest.mark.parametrize("timed", [False, True])
def test_a_store_holds_each_set_of_a_hetero_data(tmp_path, timed):
    data = random_hetero(timed=timed, featureless=["shop"], scale=30)
    data["follows"].edge_weight = torch.rand(data["follows"].num_edges)
    graph = hg.build(tmp_path / "store", data)
    store, sets = graph._store, graph._store.sets
    store.check_structure()
    assert len(store.block_ptr) > 2
    assert graph.metadata() == data.metadata()
    assert Sets.from_json(json.loads(json.dumps(sets.to_json()))) == sets
    assert (graph["user"].num_classes, graph["item"].num_features) == (3, 7)
    for number, nodes in enumerate(sets.nodes):
        rows = store.rows(store.position[nodes.first : nodes.first + nodes.count])
        for name in ("x", "y"):
            stored, given = store.of_nodes(number, name), data[nodes.name].get(name)
            assert stored is given is None or np.array_equal(stored[rows], given)
    source, target = union_ends(store)
    for number, (edges, name) in enumerate(zip(sets.edges, sets.edge_types, strict=True)):
        own = np.flatnonzero(store.edges("edge_type") == number)
        own = own[np.argsort(store.e_id[own])]
        assert np.array_equal(store.e_id[own] - edges.first, np.arange(edges.count))
        firsts = [[sets.nodes[edges.source].first], [sets.nodes[edges.target].first]]
        assert np.array_equal(np.stack([source[own], target[own]]) - firsts, data[name].edge_index)
        if timed:
            times = [np.full(edges.count, ALWAYS), data[name].get("time")]
            for end in (0, 1):
                if "time" in (ends := data[name[2 * end]]):
                    times.append(ends.time[data[name].edge_index[end]])
            latest = np.max([np.asarray(each) for each in times if each is not None], axis=0)
            assert np.array_equal(store.edges("time")[own], latest)
    assert np.array_equal(store.of_edges(2, "edge_weight"), data["follows"].edge_weight)
    within = [store.edges("time"), store.nodes("key")[store.source]] if timed else [store.source]
    order = [store.position[target], store.edges("edge_type"), *within]
    assert np.array_equal(np.lexsort(order[::-1]), np.arange(store.num_edges))


def test_one_set_of_each_is_a_plain_store(tmp_path):
    data, edges, x = HeteroData(), torch.tensor([[0, 1, 2], [1, 2, 2]]), torch.eye(3)
    data["paper"].x, data["paper", "cites", "paper"].edge_index = x, edges
    typed, plain = hg.build(tmp_path / "a", data), hg.build(tmp_path / "b", edges, x=x)
    assert typed._store.fingerprint == plain._store.fingerprint


@pytest.mark.parametrize(
    ("key", "name", "value", "message"),
    [
        ("sells", "edge_index", torch.tensor([[2], [0]]), "names node 2 of 'shop'"),
        ("order", "time", torch.full((60,), torch.nan), r"data\['order'\]: time\[0\] is nan"),
        ("order", "time", torch.arange(3), r"shape \[60\]"),
        ("user", "y", torch.arange(3), r"data\['user'\]: y has 3 rows"),
    ],
)
def test_a_bad_set_is_named(tmp_path, key, name, value, message):
    data = random_hetero()
    data[key][name] = value
    with pytest.raises(hg.HalographError, match=message):
        hg.build(tmp_path / "store", data)
    assert not [*tmp_path.iterdir()]


def test_a_typed_graph_is_asked_by_set(tmp_path):
    graph = hg.build(tmp_path / "store", random_hetero())
    with pytest.raises(hg.HalographError, match="Did you mean 'user'"):
        graph["usr"]
    with pytest.raises(hg.HalographError, match=r"graph\['user'\].ids"):
        _ = graph.ids
