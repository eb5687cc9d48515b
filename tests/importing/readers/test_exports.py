"""Tables as warehouses, databases and R write them."""

import gc
import shutil
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc
from store.contents import edge_values, edges_by_id, node_values

import halograph as hg
from halograph import HalographError
from halograph.importing.nodes.rows import NodeRows
from halograph.importing.options import ImportOptions
from halograph.importing.readers import unpacking


@pytest.fixture
def save(tmp_path):
    """Files by their names, as text or as a dict of columns (Parquet)."""

    def save(files):
        for name, content in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, dict):
                pq.write_table(pa.table(content), path)
            else:
                path.write_text(content, "utf-8")
        return tmp_path

    return save


def rows_of(path):
    tables = NodeRows(ImportOptions(nodes=path))
    return [row for table in tables for row in table.data.to_pylist()]


NOTES = ['say "hi", then', "a\tb\nc", "C:\\new", ""]


@pytest.mark.parametrize("block_bytes", [None, 64])
@pytest.mark.parametrize(
    "content",
    [
        'id,note\n1,"say ""hi"", then"\n2,"a\tb\nc"\n3,C:\\new\n4,\n',
        'id,note\n1,"say \\"hi\\", then"\n2,"a\tb\nc"\n3,C:\\new\n4,""\n',
        'id\tnote\n1\tsay "hi", then\n2\ta\\tb\\nc\n3\tC:\\\\new\n4\t\\N\n\\.\n',
        'id\tnote\n1\tsay "hi", then\n2\ta\\\tb\\\nc\n3\tC:\\\\new\n4\t\\N\n',
        '"id" "note"\n1 "say \\"hi\\", then"\n2 "a\tb\nc"\n3 "C:\\new"\n4 NA\n',
    ],
    ids=["pandas", "Spark", "Postgres", "MySQL", "R"],
)
def test_each_programs_escapes_and_nulls(save, monkeypatch, content, block_bytes):
    if block_bytes:
        monkeypatch.setattr(unpacking, "BLOCK_BYTES", block_bytes)
    assert [row["note"] for row in rows_of(save({"n": content}) / "n")] == NOTES


@pytest.mark.parametrize(
    "files",
    [
        {"e/000000_0": "1\x012\x010.5\n", "e/000001_0": "2\x013\x01\\N\n"},
        {"e/a.csv": "1,2,.5\n", "e/b.csv": "2,3,\n", "e/rels_header.csv": ":START_ID,:END_ID,w\n"},
        {"e/all.csv": "src,dst\n1,2\n\ufeffsrc,dst\n2,3\n"},
        {"e/all.csv": "who,whom\n1,2\nwho,whom\n2,3\n"},
        {"e/a.csv": "src,dst,note\n1,2,x\n", "e/b.csv": "dst,src\n3,2\n", "e/_SUCCESS": "{}"},
        {"e/a": {"src": [1], "dst": [2]}, "e/b": {"dst": [3], "src": [2], "note": ["x"]}},
        {"e/psql": " src | dst \n-----+-----\n   1 |   2\n   2 |   3\n(2 rows)\n\n"},
        {"e/r.txt": '"from" "to"\n"a" 1 2\n"b" 2 3\n'},
        {"e/r.tsv": "from\tto\n1\t1\t2\n2\t2\t3\n"},
        {"e/src=1/p.csv": "dst,n\n2,0\n", "e/src=2/p.csv": "dst,n\n3,0\n"},
    ],
    ids=lambda files: repr(files)[:50],
)
def test_parts_of_edges(save, files):
    folder = save(files)
    assert edges_by_id(hg.build(folder / "g", folder / "e")) == [(1, 2), (2, 3)]


@pytest.mark.parametrize(
    "top",
    [
        "Links,,Values\nsrc,dst,cost\n",
        "Links of March,,\n,,\n",
        "Links\nwho,whom,cost\n",
        "sep=,\n",
        "src,dst,cost\n,,EUR/kg\n",
        "src,dst,cost\n-,-,-\n",
    ],
)
def test_a_spreadsheets_titles_and_units_are_no_edges(load, top):
    roles = {"source": "who", "target": "whom"} if "who" in top else {}
    assert edges_by_id(load(top + "1,2,5\n2,3,6\n", **roles)) == [(1, 2), (2, 3)]


def test_rows_are_not_mistaken_for_titles_or_comments(save):
    folder = save({"a": ",lang,v\n0,id,1\n1,de,2\n", "b": "id,v\n1,1\n#REF!,2\n3,3\n"})
    assert [row["lang"] for row in rows_of(folder / "a")] == ["id", "de"]
    assert [row["v"] for row in rows_of(folder / "b")] == ["1", "2", "3"]


def test_json_lines_as_python_writes_them(save):
    folder = save({"a": '{"id": "NaN", "v": NaN}\n{"id": "b", "v": 1}', "b": '{"id": 1}\n\n{"id",'})
    assert rows_of(folder / "a") == [{"id": "NaN", "v": None}, {"id": "b", "v": 1}]
    with pytest.raises(HalographError, match="line 3 is not JSON Lines"):
        rows_of(folder / "b")


def test_orc_and_hadoops_deflate(load, tmp_path):
    orc.write_table(pa.table({"id": [2, 1], "y": ["p", "q"]}), tmp_path / "n.orc")
    graph = load(zlib.compress(b"1,2\n"), (tmp_path / "n.orc").read_bytes(), label="y")
    assert (edges_by_id(graph), node_values(graph, "y")) == ([(1, 2)], [0, 1])


def test_neo4js_list_of_a_header_and_its_parts(save):
    folder = save({"h.csv": "id:ID,age:int\n", "a.csv": "x,3\n", "b.csv": "y,4\n"})
    listed = Path(",".join(str(folder / name) for name in ("h.csv", "a.csv", "b.csv")))
    assert rows_of(listed) == [{"id:ID": "x", "age:int": "3"}, {"id:ID": "y", "age:int": "4"}]


def test_hives_lists_and_quotes(save):
    folder = save({"n": 'id\x01v\x01name\n1\x010.5\x021.5\x01"Al\n'})
    assert rows_of(folder / "n") == [{"id": "1", "v": "0.5,1.5", "name": '"Al'}]


def test_a_part_that_lacks_a_column_has_gaps_and_types_are_widened(save):
    folder = save({"n/a": {"id": [1], "v": [2]}, "n/b": {"id": [2], "v": [0.5], "w": [7]}})
    assert rows_of(folder / "n") == [{"id": 1, "v": 2.0, "w": None}, {"id": 2, "v": 0.5, "w": 7}]


def test_partitions_are_decoded_and_keep_their_zeros(save):
    names = ["code=007/city=New%20York", "code=7/city=__HIVE_DEFAULT_PARTITION__"]
    folder = save({f"n/{name}/p": {"id": [n]} for n, name in enumerate(names)})
    assert rows_of(folder / "n") == [
        {"id": 0, "code": "007", "city": "New York"},
        {"id": 1, "code": "7", "city": None},
    ]


@pytest.mark.parametrize("pattern", ["", "*/*", "**/p*"])
@pytest.mark.parametrize("is_text", [False, True])
def test_partitions_give_the_split_and_the_relation(save, pattern, is_text):
    files = {"e/rel=a/p": {"src": [1], "dst": [2]}, "e/rel=b/p": {"src": [2], "dst": [3]}}
    for n, part in enumerate(["test", "train", "valid"], 1):
        files[f"n/split={part}/p"] = {"id": [n], "y": [n % 2]}
    if is_text:
        files = {
            k: f"{','.join(v)}\n{','.join(str(c[0]) for c in v.values())}" for k, v in files.items()
        }
    folder = save(files | {"e/_SUCCESS": "", "n/split=test/.p.crc": "x", "n/_temporary/p": "x"})
    edges, nodes = folder / "e" / pattern, folder / "n" / pattern
    graph = hg.build(folder / "g", edges, nodes=nodes, label="y", edge_type="rel")
    assert (node_values(graph, "split"), edge_values(graph, "edge_type")) == ([2, 0, 1], [0, 1])


@pytest.fixture
def delta(tmp_path):
    edges = pa.table({"src": [1, 2, 3], "dst": [2, 3, 1], "rel": ["a b", "a b", "c=%"]})
    deltalake.write_deltalake(tmp_path / "e", edges, partition_by=["rel"])
    deltalake.DeltaTable(tmp_path / "e").delete("src = 2")
    return tmp_path / "e"


def test_a_delta_tables_deleted_rows_stay_deleted(delta, tmp_path):
    graph = hg.build(tmp_path / "g", delta, edge_type="rel")
    assert (edges_by_id(graph), edge_values(graph, "edge_type")) == ([(1, 2), (3, 1)], [0, 1])


def test_a_delta_table_is_never_read_without_its_log(delta, tmp_path, monkeypatch):
    for within in (delta / "*" / "*.parquet", next(delta.glob("rel=*"))):
        with pytest.raises(HalographError, match=r"is a Delta table.*Give that folder itself"):
            hg.build(tmp_path / "g", within)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(HalographError, match=r"pip install 'halograph\[delta\]'"):
        hg.build(tmp_path / "g", delta)


@pytest.mark.parametrize("path", ["e", "e/data", "e/data/*.parquet"])
@pytest.mark.parametrize(
    ("log", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/1.commit", "Hudi")]
)
def test_other_tables_with_a_log_are_refused_by_name(save, log, name, path):
    folder = save({"e/data/a.parquet": {"src": [1], "dst": [2]}, f"e/{log}": "{}"})
    with pytest.raises(HalographError, match=f"e is an? {name} table"):
        hg.build(folder / "g", folder / path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("is_faulty", [False, True])
def test_no_scratch_file_is_removed_while_it_is_mapped(load, tmp_path, monkeypatch, is_faulty):
    """NFS renames such a file instead, and then cannot remove its folder."""
    remove, mapped = shutil.rmtree, []

    def checked(path, *arguments, **options):
        mapped.append(str(path) in Path("/proc/self/maps").read_text())
        remove(path, *arguments, **options)

    monkeypatch.setattr(shutil, "rmtree", checked)
    edges = f"src,dst,weight\n1,2,5\n2,1,{5 + is_faulty}\n"
    gc.disable()
    try:
        with pytest.raises(HalographError, match="same nodes") if is_faulty else nullcontext():
            load(edges, "id,v\n1,0.5\n2,1.5\n", undirected=True)
    finally:
        gc.enable()
    assert set(mapped) == {False}
