"""Tables of labels, and of ids to predict for."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from halograph.base.errors import HalographError
from halograph.importing.importer import import_files
from halograph.importing.label_copies import refuse_copies
from halograph.importing.label_table import AskedSet, read_ids, read_label_table, sets_named_in
from halograph.importing.options import ImportOptions


def day(text):
    return pd.Timestamp(text).value // 1000


JOINED = np.array([day("2020-01-01"), day("2020-01-01"), day("2021-01-01")])
USERS = AskedSet("users", pa.array([30, 10, 20]), "uid", "date", JOINED)
STEPS = replace(USERS, time_kind="integer", times=None)
PLAIN = AskedSet("node", pa.array(["ann", "007", "7"], pa.large_string()))


@pytest.fixture
def file(tmp_path):
    def file(text, **options):
        (tmp_path / "asked.csv").write_text(text)
        return ImportOptions(nodes=tmp_path / "asked.csv", **options)

    return file


def test_a_node_is_asked_about_at_many_times(file):
    text = "snapshot,UID,churn,split\n2020-05-01,10,no,train\n2021-05-01,10,yes,train\n"
    text += "2022-05-01,20,maybe,test\n2022-05-01,30,,\n"
    table = read_label_table(file(text), USERS)
    assert (table.label, table.nodes.tolist()) == ("churn", [1, 1, 2, 0])
    assert table.times.tolist() == [day(f"{year}-05-01") for year in (2020, 2021, 2022, 2022)]
    assert table.split.tolist() == [0, 0, 2, -1]
    assert table.labels()[0].y.tolist() == [1, 2, 0, -1]
    labels, _ = table.labels(day("2022-01-01"))
    assert (labels.values.to_pylist(), labels.y.tolist()) == (["no", "yes"], [0, 1, 2, -1])


def test_a_plain_graph_takes_a_label_table(file):
    table = read_label_table(
        file("id,day,y\n7,2020-01-31,1.5\n007,2020-01-31,2\n", label="y"), PLAIN
    )
    assert (table.nodes.tolist(), table.times) == ([2, 1], None)
    assert table.labels()[0].y.tolist() == [1.5, 2]
    assert "'day' is not read" in table.notes[0]


@pytest.mark.parametrize(
    ("text", "nodes", "message"),
    [
        ("uid,y\n10,a\n11,b\n", USERS, "line 3, column 'uid': '11' is not among the set 'users'"),
        ("uid,y\n10,a\n20,a\n10,b\n", USERS, "line 4: the id 10 is also at .*line 2, with no time"),
        ("uid,t,y\n10,1,a\n10,2,a\n10,1,b\n", STEPS, "line 4.*line 2, for the same time"),
        ("uid,a,b,y\n10,2020-05-01,2020-06-01,a\n", USERS, "several columns of times: 'a', 'b'"),
        (
            "uid,at,y\n20,2020-05-01,a\n",
            USERS,
            "20 is asked about at 2020-05-01, but .* 2021-01-01",
        ),
        ("uid,at,y\n10,2020-05-01,a\n20,,a\n", USERS, "line 3, column 'at': the time is missing"),
        ("uid,time,y\n10,17,a\n", USERS, "holds numbers, but the graph's times are dates"),
        ("uid,tick,y\n10,17,a\n", STEPS, "which of 'tick' has the times"),
        ("who,y\n10,a\n", USERS, "needs a column 'uid'"),
        ("uid,y\n", USERS, "has no rows"),
    ],
)
def test_a_bad_label_table_is_refused(file, text, nodes, message):
    with pytest.raises(HalographError, match=message):
        read_label_table(file(text, label="y"), nodes)


@pytest.mark.parametrize(
    ("text", "nodes", "found", "times"),
    [
        ("20\n10\n20\n", USERS, [2, 1, 2], None),
        ("customer\n20.0\n", USERS, [2], None),
        ("ann\n007\n", PLAIN, [0, 1], None),
        ("name,user_id,step\nx,30,5\n", STEPS, [0], [5]),
    ],
)
def test_ids_may_be_a_list_or_a_table(file, text, nodes, found, times):
    asked = read_ids(file(text), nodes)
    assert asked.nodes.tolist() == found
    assert times == (None if asked.times is None else asked.times.tolist())


@pytest.mark.parametrize(
    ("text", "message"), [("uid\n", "has no ids"), ("11\n10\n", "'11' is not")]
)
def test_bad_ids_are_refused(file, text, message):
    with pytest.raises(HalographError, match=message):
        read_ids(file(text), USERS)


@pytest.mark.parametrize(
    "copy", [lambda y: np.where(y, "gone", "here"), lambda y: y * np.arange(1.0, 61), None]
)
def test_a_feature_that_copies_the_labels_is_refused(load, file, copy):
    y = np.random.default_rng(0).integers(2, size=60)
    nodes = {"id": np.arange(60), "age": np.arange(60) % 7, "state": copy(y) if copy else y[::-1]}
    store = load("source,target\n0,1\n", nodes, scale=True)._store
    text = "id,churn\n" + "".join(f"{node},{label}\n" for node, label in enumerate(y))
    table = read_label_table(file(text), AskedSet("node", store.ids()))
    message = "'state' gives the label 'churn' away.*--column 'state=skip'"
    with pytest.raises(HalographError, match=message) if copy else nullcontext():
        refuse_copies(store, 0, table)


@pytest.mark.parametrize("days_later", [0, 1])
def test_labels_that_the_graph_shows_in_time_are_refused(tmp_path, file, days_later):
    rows = pd.DataFrame({"id": np.tile(np.arange(40), 2), "at": pd.date_range("2024", periods=80)})
    rows["churn"] = np.random.default_rng(0).integers(2, size=80)
    options = file(rows.to_csv(index=False))
    rows["at"] += pd.Timedelta(days=days_later)
    rows.to_csv(tmp_path / "history.csv", index=False)
    (tmp_path / "schema.toml").write_text(
        '[nodes.user]\n[nodes.history]\nfile = "history.csv"\nid = false\ntime = "at"\n'
        'keys = { id = "user" }'
    )
    store = import_files(tmp_path, tmp_path / "store", ImportOptions(), overwrite=False)._store
    table = read_label_table(options, AskedSet("user", store.ids(0), None, "date"))
    message = r"'churn' of \[nodes.history\].*column = \{ churn = \"skip\" \}"
    with nullcontext() if days_later else pytest.raises(HalographError, match=message):
        refuse_copies(store, 0, table)


def test_unix_times_ask_about_a_graph_with_dates(file):
    table = read_label_table(file("uid,timestamp,y\n10,1700000000,a\n"), USERS)
    assert table.times.tolist() == [day("2023-11-14 22:13:20")]


def test_one_id_may_stand_under_a_header_of_two_words(file):
    assert read_ids(file("User ID\n20\n"), USERS).nodes.tolist() == [2]


def test_a_label_table_names_a_set_without_a_file(tmp_path):
    (path := tmp_path / "labels.csv").write_text("Page_ID,spam\n7,1\n")
    assert sets_named_in(ImportOptions(nodes=path), {"users": "id", "pages": None}) == ["pages"]
