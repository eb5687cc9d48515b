import inspect
import json
import subprocess
import sys
from dataclasses import fields

import pytest

import halograph as hg
from halograph.cli.import_ import import_
from halograph.cli.main import main
from halograph.importing.options import ImportOptions
from halograph.store import summary


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command line in a folder with two tables; give its exit value and its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
    (tmp_path / "e.csv").write_text("source,target,time\na,b,1\na,b,2\nc,c,3\n")
    (tmp_path / "n.csv").write_text("id,f,kind,split\na,1,[/b],train\nb,2,x,test\nc,3,,\nd,4,x,\n")

    def command(line):
        monkeypatch.setattr(sys, "argv", ["halograph", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return command


def test_import_says_what_it_understood_and_info_repeats_it(command):
    code, printed = command("import e.csv --nodes n.csv --label kind --out g")
    assert code == 0
    assert "2 classes on 3 nodes: '[/b]', 'x'" in printed
    assert "Edge columns left out: 'time'" in printed
    code, info = command("info g --verify")
    assert (code, info[: len(printed)]) == (0, printed)
    assert "In-degree mean 0.8, median 0.5, largest 2" in info


def test_info_as_json(command, monkeypatch):
    monkeypatch.setattr(summary, "_CHUNK_EDGES", 1)
    command("import e.csv --nodes n.csv --label kind --label-kind class --weight time --out g")
    expected = {
        "nodes": 4,
        "edges": 3,
        "self_loops": 1,
        "duplicate_edges": 1,
        "isolated_nodes": 1,
        "directed": True,
        "in_degree": {"mean": 0.75, "median": 0.5, "max": 2, "counts": [2, 1, 1]},
        "class_sizes": [1, 2],
        "weighted": True,
        "features": 1,
        "label_kind": "class",
        "classes": 2,
        "labelled": 3,
        "split": {"train": 1, "valid": 0, "test": 1},
    }
    found = json.loads(command("info g --json")[1])
    assert {key: found[key] for key in expected} == expected


def test_a_store_is_replaced_only_on_request(command):
    command("import e.csv --weight time --out g")
    assert "--overwrite" in command("import e.csv --out g")[0]
    assert (
        "each edge has its reverse" in command("import e.csv --undirected --out g --overwrite")[1]
    )
    assert hg.open("g")._store.edges("edge_weight") is None


def test_the_command_has_each_reading_option_with_its_default():
    parameters = inspect.signature(import_).parameters
    for field in fields(ImportOptions):
        assert parameters[field.name].default == field.default


def test_an_error_is_one_line_on_stderr(tmp_path):
    line = [sys.executable, "-m", "halograph", "import", "[red]e.csv", "--out", "g"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "Error: [red]e.csv does not exist.\n"


def test_version(command):
    assert command("--version") == (0, f"halograph {hg.__version__}\n")


def test_the_command_line_starts_without_heavy_libraries():
    code = "import sys, halograph.cli.main; print({'numpy', 'pyarrow', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


def test_a_repeated_flag_is_refused_unless_it_takes_several(command):
    code, _ = command("import e.csv --nodes n.csv --nodes=m.csv --out g")
    assert "--nodes is given 2 times" in code
    assert "folder" in code
    columns = "--column f=number --column kind=skip"
    assert command(f"import e.csv --nodes n.csv {columns} --overwrite --overwrite --out g")[0] == 0


def test_a_second_node_table_is_refused_but_another_flags_last_value_wins(halograph, tmp_path):
    (edges := tmp_path / "e.csv").write_text("a,b,c\n1,2,3\n")
    command = ["import", edges, "--out", tmp_path / "store", "--source", "a", "--target", "b"]
    said = halograph(*command, "--nodes", "users.csv", "--nodes", "items.csv", fails=True)
    assert "--nodes is given 2 times" in said
    assert "target = 'c'" in halograph(*command, "--target", "c").out
