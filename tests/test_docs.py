"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
import typer

import halograph as hg
from halograph.cli.main import app
from halograph.runs import run_folder

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKDOWN = [*PAGES, ROOT / "benchmarks/README.md", ROOT / "examples/README.md"]


def examples(page):
    """Without those of JAX and TensorFlow, which tests/frameworks runs in their own processes."""
    text = re.sub(r"(?ms)^## (JAX|TensorFlow)\n.*?(?=^## |\Z)", "", page.read_text())
    return re.findall(r"(?ms)^```python\n(.*?)^```", text)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def sections(page):
    """The text under each heading, by its anchor."""
    _, *parts = re.split(r"(?m)^#+ (.*)\n", prose(page))
    anchors = (re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in parts[::2])
    return dict(zip(anchors, parts[1::2], strict=True))


def trained_run():
    """What the first page takes as given."""
    x, edge_index = torch.randn(4, 3), torch.tensor([[0, 1], [1, 2]])
    hg.build("store", edge_index, x=x, y=[0, 1, 0, 1])
    app(["train", "store", "--epochs", "1", "--out", "run"], standalone_mode=False)
    return {"x": x, "edge_index": edge_index}


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__", **(trained_run() if page.name == "start.md" else {})}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)


def test_the_commands_shown_parse():
    commands = typer.main.get_command(app).commands
    scripts = re.findall(r"(?ms)^```(?:ba)?sh\n(.*?)^```", "".join(p.read_text() for p in PAGES))
    lines = re.findall(r"\bhalograph ([^&\n]+)", "".join(scripts).replace("\\\n", ""))
    assert lines
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in sections(target))

    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link)] == []


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_modules_named_exist(name):
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", prose(ROOT / "docs" / name))
    homes = ROOT, ROOT / "src/halograph"
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []


def code_words(text):
    return {word for span in re.findall("`(.*?)`", text) for word in re.findall(r"[\w-]+", span)}


def test_the_reference_has_the_whole_interface():
    """A flag stands in its command's section, or in a table of options that this links to.
    A member or an argument stands in a section that names its owner."""
    reference = sections(ROOT / "docs/reference.md")

    def is_described(line):
        if command := re.match(r"halograph (\w+) ([\w-]+):", line):
            own = reference.get(f"halograph-{command[1]}", "")
            shared = [reference[anchor] for anchor in re.findall(r"\(#(\w+-options)\)", own)]
            word = command[2] if command[2].startswith("--") else None  # Others go by position.
            return bool(own) and word in {None, *code_words("\n".join([own, *shared]))}
        owner, rest = re.match(r"((?:hg\.optim|\w+)\.\w+)(.*)", line).groups()
        words = set(re.findall(r"\b(?!__)\w+", re.sub(r"=.*| at \d+", "", rest)))
        texts = (text for text in reference.values() if re.search(rf"{owner}\b", text))
        return any(words <= code_words(text) for text in texts)

    interface = (ROOT / "tests/interface.txt").read_text().splitlines()
    assert [line for line in interface if not is_described(line)] == []


def test_the_reference_has_every_file_of_a_run():
    text = sections(ROOT / "docs/reference.md")["the-run-folder"]
    names = {*run_folder.FILES, run_folder.STORE} - {".DS_Store"}
    assert names - set(re.findall(r"`([\w.]+)/?`", text)) == set()


def example(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    names = runpy.run_path(str(ROOT / "examples" / name))
    return names["loss"], names["accuracy"]


def test_the_port_from_pyg_gives_pygs_result(monkeypatch):
    before, after = (example(f"from_pyg/{name}.py", monkeypatch) for name in ("before", "after"))
    assert after == pytest.approx(before, abs=1e-4)


def test_the_port_from_dgl_learns(monkeypatch):
    assert example("from_dgl/after.py", monkeypatch)[1] > 0.9
