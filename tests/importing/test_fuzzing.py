"""Damaged files are read or refused, but never crash a parser."""

import io
import os
import random
import shutil

import pytest
import scipy.sparse

import halograph as hg
from halograph.importing.readers import unpacking

_USUAL_ROUNDS = 1500 if os.environ.get("HALOGRAPH_TEST_ALL") else 15
ROUNDS = int(os.environ.get("HALOGRAPH_FUZZ_ROUNDS", _USUAL_ROUNDS))
SEED = os.environ.get("HALOGRAPH_FUZZ_SEED", "0")


def sparse_matrix():
    matrix = scipy.sparse.csr_array([[0, 1.5], [2, 0]])
    scipy.sparse.save_npz(file := io.BytesIO(), matrix, compressed=False)
    return file.getvalue()


# The files of each input, by their paths below the one that is imported.
EDGES = {
    "a.mtx": "%%MatrixMarket matrix coordinate real general\n% c\n3 3 2\n1 2 .5\n3 1 2\n",
    "b.mtx": "%%MatrixMarket matrix array real symmetric\n2 2\n1\n2\n0\n",
    "a.graph": "% c\n3 2 11\n7 2 1\n7 1 1 3 2\n7 2 2\n",
    "a.konect": "% sym posweighted\n% 2 3 3\n1 2 .5\n2 3 1\n",
    "a.adjlist": "# c\n1 2 3\n2 3\n3\n",
    "a.edgelist": "1 2 {'weight': 0.5}\n2 3 {}\n",
    "a.nt": '<a> <p> <b> .\n_:x <p> "c d"@en .\n',
    "matrix.csv": ",a,b\na,0,1\nb,1,0\n",
    "excel.csv": 'Title\nsrc;dst;weight\n;;kg\n"é";b;1.200,5 €\r\nb;c;(2)\nc;b;3-\n',
    "utf16.csv": "src,dst\na,b\n".encode("utf-16"),
    "cp1251.csv": "src,dst\nМосква,Казань\n".encode("cp1251"),  # noqa: RUF001
    "spark.csv": 'src,dst,note\n1,2,"a \\"b\\", c"\nsrc,dst,note\n2,3,""\n',
    "postgres": "1\t2\ta\\tb\\\\\n2\t3\t\\N\n\\.\n",
    "psql": " src | dst \n-----+-----\n   1 |   2\n(1 row)\n",
    "hive": "1\x012\x01a\x02b\n2\x013\x01\\N\n",
    "r.txt": '"from" "to" "weight"\n"1" "a b" "c" 1\n"2" "c" "d" 2\n',
    "a.jsonl": '{"src": 1, "dst": 2, "v": [1]}\n{"src": 2, "dst": 3, "w": NaN}\n',
    "a.npz": sparse_matrix(),
}
INPUTS = {name: {"": content} for name, content in EDGES.items()} | {
    "ogb": {
        "raw/edge.csv": "0,1\n1,2\n",
        "raw/num-node-list.csv": "3\n",
        "raw/num-edge-list.csv": "2\n",
        "raw/node-feat.csv": "1,2\n3,4\n5,6\n",
        "raw/node-label.csv": "1\n0\nnan\n",
        "split/time/train.csv": "0\n",
        "split/time/test.csv": "1\n",
    },
    "triples": {"train.tsv": "head\trelation\ttail\na\tr\tb\n", "test.tsv": "b\tr\ta\n"},
    "openke triples": {"train2id.txt": "2\n0 1 0\n1 2 1\n", "test2id.txt": "1\n2 0 0\n"},
    "parts": {"header.csv": ":START_ID(A),:END_ID(B),w\n", "a.csv": "1,2,\n", "b.csv": "2,3,4\n"},
    "partitions": {"k=1/a": "src,dst,w\n1,2,3\n", "k=2/a": "dst,src\n1,2\n"},
    "labelled lists": {
        "edges.csv": "1,2\n",
        "nodes.csv": 'id,v,c,t,y\n1,"[1,2]",a,p|q,x\n2,,a,q,\n3,"[0,1]",b,,y\n4,"[0,1]",b,p,x\n',
    },
    "labelled amounts": {
        "edges.csv": "1,2\n",
        "nodes.csv": "id;v;d;y\n1;1.200;31.01.2024;1,5\n2;980;2.2.2024;2\n3;;;3%\nTotal;2.180;;\n",
    },
    "labelled partitions": {
        "edges": "1 2\n",
        "nodes/split=train/a": "id\ty\n1\ta\n",
        "nodes/split=test/a": "id\tv\ty\n2\t{2}\tb\n",
    },
}
PIECES = [bytes([byte]) for byte in b'\n\n\n\r\t ,,;|""\'\\#%$-.0129e()[]{}<>:=\0\1\2\x1a\xa3\xff']
PIECES += [b"", b"9" * 12, b"9" * 20, b"1e999", b"\\N", b"NA", b"id", b"null", b"\xef\xbb\xbf"]
PIECES += [piece.encode() for piece in "é\u2212\xa0\u2028\uff11\u0663"]


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        lines = data.splitlines(keepends=True) or [b""]
        start = rng.randrange(len(data) + 1)
        match rng.randrange(10):
            case 0:
                del data[start:]
            case 1:
                data = bytearray().join(rng.choices(lines, k=rng.randint(1, 6)))
            case 2:
                data[start:start] = rng.choice(lines)
            case _:
                data[start : start + rng.choice([0, 1, 1, 5])] = rng.choice(PIECES)
    return bytes(data)


@pytest.mark.parametrize("name", INPUTS)
def test_damaged_files_are_read_or_refused(tmp_path, monkeypatch, name):
    files = {k: v.encode() if isinstance(v, str) else v for k, v in INPUTS[name].items()}
    options = {"triples": True} if "triples" in name else {}
    options |= {"label": "y"} if "labelled" in name else {}

    def build(files):
        shutil.rmtree(tmp_path / "in", ignore_errors=True)
        for part, data in files.items():
            (path := tmp_path / "in" / name / part).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return hg.build(tmp_path / "store", tmp_path / "in" / name, overwrite=True, **options)

    assert build(files).num_edges
    rng = random.Random(f"{SEED} {name}")
    for _ in range(ROUNDS):
        part = rng.choice([*files])
        data = damaged(files[part], rng)
        monkeypatch.setattr(unpacking, "BLOCK_BYTES", rng.choice([7, 32, 4096, 4096]))
        try:
            build(files | {part: data})
        except hg.HalographError as error:
            assert str(tmp_path) in str(error), (part, data)  # noqa: PT017
        except BaseException as error:
            error.add_note(f"{part or name}: {data!r}")
            raise
