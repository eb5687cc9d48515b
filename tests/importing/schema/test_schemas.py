"""A schema's tables become a typed store, which is compared with the tables themselves."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import halograph as hg
from halograph.cli.info import describe, info
from halograph.importing import scratch
from halograph.importing.importer import import_files
from halograph.importing.options import ImportOptions
from halograph.importing.readers import unpacking
from halograph.importing.schema.recording import as_recorded
from halograph.store.sets import ALWAYS
from halograph.store.summary import summarize

SHOP = """
[nodes.customer]
file = "customers.csv"
label = "churned"
keys = { friend = "customer" }

[nodes.order]
file = "orders"
id = "order_id"
time = "placed"
keys = { customer_id = "customer" }

[nodes.line]
file = "lines.csv"
keys = { order_id = "order", item = "item" }

[nodes.item]

[edges.rates]
file = "ratings.csv"
from = "customer"
to = "item"
time = "rated"
features = ["stars"]
"""
START, VALID = pd.Timestamp("2024-01-01"), pd.Timestamp("2024-03-01")


def shop_tables(seed=0):
    rng = np.random.default_rng(seed)

    def with_gaps(ids, count):  # As floats, as pandas makes them.
        return np.where(rng.random(count) < 0.2, np.nan, rng.choice(ids, count))

    def times(count):
        return START + pd.to_timedelta(rng.integers(90 * 24, size=count), "h")

    customers, orders, items = rng.permutation(30) + 100, rng.permutation(60), [*"zyxwv"]
    return {
        "customers": pd.DataFrame(
            {"customer_id": customers, "friend": with_gaps(customers, 30)}
            | {"age": rng.normal(40, 9, 30).round(1), "churned": rng.choice(["no", "yes"], 30)}
        ),
        "orders": pd.DataFrame(
            {"order_id": orders, "customer_id": with_gaps(customers, 60), "placed": times(60)}
            | {"amount": rng.normal(50, 9, 60).round(2)}
        ),
        "lines": pd.DataFrame(
            {"order_id": rng.choice(orders, 90), "item": rng.choice(items, 90)}
            | {"price": rng.normal(9, 2, 90).round(2)}
        ),
        "ratings": pd.DataFrame(  # The ends are not in the order of `from` and `to`.
            {"item": rng.choice([*items, "a"], 50), "customer_id": rng.choice(customers, 50)}
            | {"rated": times(50), "stars": rng.normal(3, 1, 50).round(1)}
        ),
    }


def save(folder, tables, schema=SHOP, **style):
    (folder / "orders").mkdir(parents=True)
    for name, table in tables.items():
        if name == "orders":
            table[:25].to_parquet(folder / "orders/part-0.parquet", index=False)
            table[25:].to_parquet(folder / "orders/part-1.parquet", index=False)
        else:
            table.to_csv(folder / f"{name}.csv", index=False, **style)
    if schema:
        (folder / "schema.toml").write_text(schema)
    return folder


def of_nodes(store, name, array):
    """In the table's order."""
    number = store.sets.number_of(name)
    nodes = store.sets.nodes[number]
    positions = store.position[nodes.first : nodes.first + nodes.count]
    if array in ("time", "key"):
        return store.nodes(array)[positions]
    return store.of_nodes(number, array)[store.rows(positions)]


def pairs(store, *edge_type):
    """The ids of each edge's ends, in the table's order."""
    number = store.sets.edge_types.index(edge_type)
    edges, target = store.sets.edges[number], np.repeat(store.n_id, np.diff(store.indptr))
    own = np.argsort(store.e_id)[edges.first : edges.first + edges.count]
    ends = (edges.source, store.n_id[store.source[own]]), (edges.target, target[own])
    ids = [store.ids(n).take(index - store.sets.nodes[n].first).to_pylist() for n, index in ends]
    return [*zip(*ids, strict=True)]


def ticks(times):
    return pd.Series(times).to_numpy("M8[us]").astype(np.int64)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("shop") / "tables", shop_tables())
    return hg.build(folder.parent / "store", folder, valid_from=VALID)._store


@pytest.fixture
def small(tmp_path):
    def build(schema, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.csv").write_text(text)
        (tmp_path / "s.toml").write_text(schema)
        return hg.build(tmp_path / "store", tmp_path / "s.toml", overwrite=True)._store

    return build


def test_keys_and_edge_tables_give_the_edges(shop):
    tables = shop_tables()
    tables["lines"]["row"] = range(90)
    for table, edge_type, ends in [
        ("customers", ("customer", "friend", "customer"), ["customer_id", "friend"]),
        ("orders", ("order", "customer_id", "customer"), ["order_id", "customer_id"]),
        ("lines", ("line", "order_id", "order"), ["row", "order_id"]),
        ("lines", ("line", "item", "item"), ["row", "item"]),
        ("ratings", ("customer", "rates", "item"), ["customer_id", "item"]),
    ]:
        source, name, target = edge_type
        expected = [*tables[table][ends].dropna().itertuples(index=False, name=None)]
        assert pairs(shop, *edge_type) == expected
        assert pairs(shop, target, f"rev_{name}", source) == [pair[::-1] for pair in expected]
    assert [edges.is_key for edges in shop.sets.edges] == [True] * 4 + [False] * 6
    assert shop.ids(3).to_pylist() == [*"avwxyz"]


def test_times_are_the_rows_own_or_those_of_their_keys(shop):
    tables = shop_tables()
    placed = tables["orders"].set_index("order_id").placed
    assert np.array_equal(of_nodes(shop, "order", "time"), ticks(placed))
    assert np.array_equal(of_nodes(shop, "line", "time"), ticks(placed[tables["lines"].order_id]))
    assert (of_nodes(shop, "customer", "time") == ALWAYS).all()
    assert np.array_equal(shop.of_edges(4, "time"), ticks(tables["ratings"].rated))


def test_features_are_fitted_before_the_validation_time_and_hold_no_keys(shop):
    tables = shop_tables()
    orders, lines, ratings = tables["orders"], tables["lines"], tables["ratings"]
    placed = orders.set_index("order_id").placed[lines.order_id].to_numpy()
    for x, values, times in [
        (of_nodes(shop, "order", "x"), orders.amount, orders.placed),
        (of_nodes(shop, "line", "x"), lines.price, placed),
        (shop.of_edges(4, "edge_attr"), ratings.stars, ratings.rated),
    ]:
        early = values[times < VALID]
        np.testing.assert_allclose(x[:, 0], (values - early.mean()) / early.std(ddof=0), atol=1e-5)
    columns = {name: {*own.get("feature_columns", ())} for name, own in shop.origin["sets"].items()}
    columns["order"].discard("placed")  # Its hour and its day of the week.
    assert columns == {"customer": {"age"}, "order": {"amount"}, "line": {"price"}, "item": set()}
    labels = shop.label_values(0).take(of_nodes(shop, "customer", "y"))
    assert labels.to_pylist() == tables["customers"].churned.tolist()


def test_later_rows_change_nothing_of_the_earlier_ones(shop, tmp_path):
    tables = shop_tables()
    early = tables["orders"].placed < VALID
    kept = tables["lines"].order_id.isin(tables["orders"].order_id[early])
    rated = tables["ratings"].rated < VALID
    cut = {"orders": tables["orders"][early], "lines": tables["lines"][kept]}
    folder = save(tmp_path / "t", tables | cut | {"ratings": tables["ratings"][rated]})
    past = hg.build(tmp_path / "store", folder, valid_from=VALID)._store
    for name, rows in [("order", early), ("line", kept)]:
        for array in ("x", "key"):
            assert np.array_equal(of_nodes(past, name, array), of_nodes(shop, name, array)[rows])
    assert np.array_equal(past.of_edges(4, "edge_attr"), shop.of_edges(4, "edge_attr")[rated])


def test_neither_pieces_nor_the_way_of_saving_change_the_arrays(shop, tmp_path, monkeypatch):
    style = {"sep": ";", "decimal": ",", "na_rep": "NULL", "date_format": "%m/%d/%Y %I:%M %p"}
    folder = save(tmp_path / "t", shop_tables(), **style, encoding="utf-16")
    monkeypatch.setattr(unpacking, "BLOCK_BYTES", 601)
    monkeypatch.setattr(scratch, "PIECE_BYTES", 500)
    other = hg.build(tmp_path / "store", folder, valid_from=VALID)._store
    assert other.sets == shop.sets
    for edge_type in shop.sets.edge_types:
        assert pairs(other, *edge_type) == pairs(shop, *edge_type)
    for name in ("customer", "line"):
        assert np.array_equal(of_nodes(other, name, "x"), of_nodes(shop, name, "x"))
    for array in ("time", "edge_attr"):
        assert np.array_equal(other.of_edges(4, array), shop.of_edges(4, array))
    assert other.origin["schema"]["edges"]["rates"][0]["column"] == {"rated": "date:mdy"}


@pytest.mark.parametrize("with_schema", [False, True])
def test_a_newer_export_is_read_as_the_first_was(shop, tmp_path, with_schema):
    tables = shop_tables()
    tables["customers"] = tables["customers"].drop(columns="churned")
    tables["lines"], tables["ratings"] = tables["lines"][:40], tables["ratings"][:0]
    if with_schema:
        tables["positions"] = tables.pop("lines")
    folder = save(tmp_path / "t", tables, with_schema and SHOP.replace("lines.", "positions."))
    schema = as_recorded(json.loads(json.dumps(shop.origin)), folder)
    newer = import_files(schema, tmp_path / "store", ImportOptions(), overwrite=False)._store
    assert newer.sets.edge_types == shop.sets.edge_types
    assert np.array_equal(of_nodes(newer, "line", "x"), of_nodes(shop, "line", "x")[:40])
    assert np.array_equal(of_nodes(newer, "customer", "x"), of_nodes(shop, "customer", "x"))
    assert newer.of_edges(4, "edge_attr").shape == (0, 1)


def test_info_describes_sets_and_times(shop, capsys):
    orders = shop_tables()["orders"]
    first, last = (
        str(each).removesuffix(" 00:00:00") for each in orders.placed.agg(["min", "max"])
    )
    text = describe(summarize(shop))
    assert re.search(rf"order: 60, \d+ feature\(s\), from {first} to {last}\n", text)
    assert "customer > rates > item: 50 and their reverses, 1 feature(s), from 2024" in text
    assert "[nodes.line] It has no times, so each row got the latest" in text
    assert "[nodes.customer] It has no times, so every seed sees all its links" in text
    capsys.readouterr()
    info(shop.path, as_json=True)
    said = json.loads(capsys.readouterr().out)
    assert (said["fitted_before"], said["node_sets"][1]["times"]) == ("2024-03-01", [first, last])
    assert said["edge_sets"][1]["edges"] == orders.customer_id.count()


TWO = '[nodes.a]\nfile = "a.csv"\n[nodes.b]\nfile = "b.csv"\nkeys = { a_id = "a" }\n'
A, B = "id,v\n1,0.5\n2,0.7\n", "id,a_id,at\nx,2,5\ny,1,7\n"
LINKS = '[edges.e]\nfile = "e.csv"\nfrom = "a"\nto = "a"\n'


def test_unknown_keys_are_dropped_or_added(small):
    b = "id,a_id\nx,9\ny,1\nz,7\nw,NULL\n"
    dropped = small(TWO + 'unknown_nodes = "drop"\nreverse = false', a=A, b=b)
    assert dropped.sets.edge_types == [("b", "a_id", "a")]
    assert pairs(dropped, "b", "a_id", "a") == [("y", 1)]
    assert "give no edge: 2." in dropped.origin["notes"][0]
    added = small('unknown_nodes = "add"\n' + TWO)
    assert pairs(added, "b", "a_id", "a") == [("x", 9), ("y", 1), ("z", 7)]
    assert added.ids(0).to_pylist() == [1, 2, 7, 9]
    assert of_nodes(added, "a", "x")[:, 0].tolist() == pytest.approx([-1, 1, 0, 0])


def test_each_end_has_its_own_ids_and_gaps(small):
    links = LINKS.replace('to = "a"', 'to = "tag"').replace("[edges.e]", "[[edges.e]]")
    schema = TWO + "[nodes.tag]\n" + links + links.replace('"a"', '"b"').replace("e.csv", "f.csv")
    store = small(
        schema, a=A, b=B, e="tag,a\nNA,2.0\nlone,NaN\n", f="source,target\ny,NA\nx,lone\n"
    )
    assert pairs(store, "a", "e", "tag") == [(2, "NA")]
    assert pairs(store, "b", "e", "tag") == [("y", "NA"), ("x", "lone")]
    assert store.ids(2).to_pylist() == ["NA", "lone"]


def test_undirected_edges_keep_each_time(small):
    edges = "source,target,at,weight\n1,2,1.5,3\n2,1,1.5,3\n2,1,4,8\n"
    store = small(
        TWO + 'time = "at"\n' + LINKS + 'time = "at"\nundirected = true', a=A, b=B, e=edges
    )
    assert pairs(store, "a", "e", "a") == [(1, 2), (2, 1), (2, 1), (1, 2)]
    assert ("a", "rev_e", "a") not in store.sets.edge_types
    assert store.of_edges(1, "edge_weight").tolist() == [3, 8, 3, 8]
    assert store.sets.time_kind == "decimal"
    assert store.of_edges(1, "time").tolist() == [1_500_000, 4_000_000] * 2
    assert of_nodes(store, "b", "time").tolist() == [5_000_000, 7_000_000]


def test_empty_tables_are_empty_sets(small):
    store = small(TWO + 'time = "at"\n' + LINKS, a=A, b="id,a_id,at\n", e="source,target\n")
    assert ([each.count for each in store.sets.nodes], store.num_edges) == ([2, 0], 0)
    assert "b: 0" in describe(summarize(store))


def test_times_pass_along_keys_unless_told_not_to(small):
    schema = TWO + 'time = "at"\n[nodes.c]\nfile = "c.csv"\nkeys = { b = "b", parent = "c" }\n'
    store = small(schema, a=A, b=B, c="id,b,parent\n1,,2\n2,x,3\n3,y,\n4,x,\n5,,\n")
    assert of_nodes(store, "c", "time").tolist() == [7, 7, 7, 5, ALWAYS]
    assert not small(schema + "time = false").sets.nodes[2].is_dated


def test_one_set_of_each_is_a_plain_store(small, tmp_path):
    store = small(
        '[nodes.a]\nfile = "a.csv"\n' + LINKS + "reverse = false", a=A, e="src,dst\n2,1\n"
    )
    assert store.sets.is_plain
    assert "number, scaled: 'v'" in describe(summarize(store))
    newer = as_recorded(store.origin, tmp_path)
    again = import_files(newer, tmp_path / "again", ImportOptions(), overwrite=False)._store
    assert np.array_equal(again.nodes("x"), store.nodes("x"))


@pytest.mark.parametrize(
    ("schema", "files", "message"),
    [
        (
            TWO.replace('"a" }', '"aa" }'),
            {},
            "[nodes.b]: the key 'a_id' names the set 'aa'*mean 'a'?",
        ),
        (TWO.replace("a_id", "aid"), {}, "[nodes.b]: *b.csv has no column 'aid'*mean 'a_id'?"),
        (
            TWO.replace("b.csv", "bb.csv"),
            {},
            "[nodes.b]: *bb.csv does not exist. Did you mean 'b.csv'",
        ),
        (
            TWO + 'tiem = "at"',
            {},
            "[nodes.b]: there is no option 'tiem' here. Did you mean 'time'?",
        ),
        (TWO.replace("nodes.a", "node.a"), {}, "no option 'node' here. Did you mean 'nodes'?"),
        (TWO + 'time = "att"', {}, "no column 'att' (`time`)*Did you mean 'at'?"),
        (TWO + "time = at", {}, "s.toml, line 6: 'time = at' is not TOML*quotes"),
        (TWO + 'label = "at', {}, "s.toml, line 6: *is not TOML"),
        (TWO + "label = true", {}, "`label` must be text in quotes, not True"),
        (TWO + 'reverse = "no"', {}, "`reverse` must be true or false"),
        (TWO + 'label_kind = "x"', {}, "`label_kind` must be one of class"),
        (TWO + "[nodes.c]", {}, "[nodes.c]: it has no file, and no key or edge names it"),
        (TWO + LINKS.replace('to = "a"', ""), {}, "[edges.e]: it has no `to`"),
        (TWO + 'features = ["a_id"]', {}, "'a_id' holds keys, which are no features"),
        (TWO + "column = 1.5", {}, "`column` must give kinds"),
        ("", {}, "has no nodes"),
        ("valid_from = 3\n" + TWO, {}, "--valid-from needs a graph with times"),
        ("valid_from = 2024-01-01\n" + TWO + 'time = "at"', {}, "times are whole numbers"),
        (
            TWO,
            {"b": "id,a_id\nx,1\ny,3\n"},
            "b.csv, line 3, column 'a_id': the node 3 is not in*a.csv",
        ),
        (TWO, {"a": "id\nann\nbob\n", "b": "id,a_id\nx,anne\n"}, "'anne' is not in*mean 'ann'?"),
        (TWO, {"b": "id,a_id\nx,y\ny,x\n"}, "The set 'b' has these ids."),
        (TWO + 'unknown_nodes = "drop"', {"b": "id,a_id\nx,8\n"}, "no key in 'a_id' matches"),
        (TWO, {"a": "name,v\n1,2\n"}, "[nodes.a]: keys or edges name its rows*with `id`"),
        (TWO + 'time = "at"', {"b": B + "z,1,\n"}, "line 4, column 'at': the time is missing"),
        (TWO + 'time = "at"', {"b": "id,a_id,at\nx,1,1/2/2024\n"}, 'column = { at = "date:dmy" }'),
        (
            TWO + 'time = "at"\n' + LINKS + 'time = "on"',
            {"e": "source,target,on\n1,2,2024-01-01\n"},
            "[nodes.b] has whole numbers in 'at', but [edges.e] has dates in 'on'",
        ),
        (TWO + LINKS, {"e": "source,target\n1,5\n"}, 'line 2: the node 5*unknown_nodes = "drop"'),
    ],
)
def test_errors_say_where_and_what_to_write(small, tmp_path, schema, files, message):
    with pytest.raises(hg.HalographError, match=".*".join(map(re.escape, message.split("*")))):
        small(schema, **{"a": A, "b": B} | files)
    assert not (tmp_path / "store").exists()


def test_flags_and_folders_point_to_the_schema(tmp_path):
    folder = save(tmp_path / "t", shop_tables())
    with pytest.raises(hg.HalographError, match="--label says how to read one table"):
        hg.build(tmp_path / "store", folder, label="churned")
    (folder / "schema.toml").unlink()
    with pytest.raises(hg.HalographError, match=r"draft a schema: halograph schema \S+ --out"):
        hg.build(tmp_path / "store", folder)


def test_edges_with_a_time_are_one_set_of_each(tmp_path):
    edges = pd.DataFrame({"on": ["1/2/2024", "3/2/2024"], "a": [7, 8], "b": [8, 7]})
    nodes = pd.DataFrame({"v": [0.5, 0.7], "key": [8, 7]})
    options = {"time": "on", "column": {"on": "date:dmy"}, "undirected": True, "nodes": nodes}
    store = hg.build(tmp_path / "store", edges, **options)._store
    assert pairs(store, "node", "edge", "node") == [(7, 8), (8, 7), (8, 7), (7, 8)]
    assert np.array_equal(store.of_edges(0, "time"), ticks(["2024-02-01", "2024-02-03"] * 2))
    assert of_nodes(store, "node", "x")[:, 0].tolist() == pytest.approx([-1, 1])
    assert "time = 'on'" in describe(summarize(store))
    with pytest.raises(hg.HalographError, match="--valid-from needs a graph with times"):
        hg.build(tmp_path / "plain", edges[["a", "b"]], valid_from="2024")
