"""Damage is named, and a reader gets one run and one graph, or a refusal."""

import os
import pickle
import random
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from mishaps import forked, write_files
from summaries import invented

import halograph as hg
from halograph.cli.main import main
from halograph.cluster import machine
from halograph.runs import run_folder
from halograph.runs.snapshot import Snapshot
from halograph.runs.staging import staged
from halograph.store import format as fmt
from halograph.tasks.loop import Loop


def flip(file, bit):
    with file.open("r+b") as opened:
        byte = os.pread(opened.fileno(), 1, bit // 8)[0]
        os.pwrite(opened.fileno(), bytes([byte ^ 1 << bit % 8]), bit // 8)


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.long)])
def test_a_flipped_bit_is_refused_as_damage_or_changes_nothing(
    halograph, capsys, tmp_path, monkeypatch, count
):
    rng, whole, run = random.Random(count), tmp_path / "whole", tmp_path / "run"
    options = ["--hidden", 4, "--embed-dim", 2, "--threads", 1]
    halograph("train", *write_files(tmp_path), *options, "--epochs", 2, "--out", whole)
    (whole / run_folder.REPORT).unlink()  # Nothing reads it.
    monkeypatch.setattr("halograph.report.page.write_report", lambda *_: None)
    resume = ["train", run / "store", *options, "--epochs", 3, "--resume", "--out", run]
    predict = ["predict", run, "--threads", 1, "--out", run / "out.csv"]

    def outcome(command, file=None, bit=0):
        """What the command wrote, or what it said in refusing."""
        shutil.rmtree(run, ignore_errors=True)
        shutil.copytree(whole, run)
        if file:
            flip(run / file.relative_to(whole), bit)
        monkeypatch.setattr(sys, "argv", ["halograph", *map(str, command)])
        with pytest.raises(SystemExit) as ending:
            main()
        said = f"{capsys.readouterr().out}{ending.value.code}"
        result = run / ("out.csv" if command is predict else run_folder.PREDICTIONS)
        return said if ending.value.code else result.read_bytes()

    expected = {command[0]: outcome(command) for command in (resume, predict)}
    assert all(isinstance(result, bytes) for result in expected.values())
    parts = [(whole / "store", [resume, predict]), (whole / "checkpoint/000001", [resume])]
    parts, found = [*parts, (whole, [predict])], Counter()
    for trial in range(count):
        folder, commands = parts[trial % 3]
        file, command = rng.choice(sorted(folder.glob("*.*"))), rng.choice(commands)
        if file.name in (run_folder.METRICS, run_folder.PREDICTIONS):
            command = ["report", run]  # Only this reads them.
        result = outcome(command, file, bit := rng.randrange(8 * file.stat().st_size))
        if isinstance(result, str):
            assert "damaged" in result, (file, bit)
            assert file.name in result, bit
        else:
            assert result == expected[command[0]], (file, bit)
        found[folder.name, "refused" if isinstance(result, str) else "harmless"] += 1
    with capsys.disabled():
        print(sorted(found.items()) if count > 100 else "", end="")


def test_predict_minds_only_the_files_that_it_reads(halograph, store, tmp_path):
    halograph("train", store, "--epochs", 1, "--out", run := tmp_path / "run")
    (run / run_folder.METRICS).write_text("")
    halograph("predict", run, "--embeddings", "--out", run / run_folder.EMBEDDINGS)
    assert "damaged: metrics.jsonl" in halograph("report", run, fails=True)


def test_a_machines_workers_read_each_file_once_between_them(run, tmp_path):
    path = hg.build(tmp_path / "store", [[0, 1], [1, 2]], x=np.ones((3, 9))).path

    def verify():
        def is_whole(file, check=fmt._File.is_whole):
            with (tmp_path / "read").open("a") as log:
                print(file.path.name, file=log)
            return check(file)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fmt._File, "is_whole", is_whole)
            machine.verify(store := hg.open(path)._store)
            machine.verify(store)

    run(verify, workers=2)
    names = sorted(file.name for file in path.glob("*.npy"))
    assert sorted((tmp_path / "read").read_text().split()) == names
    flip(path / "nodes.0.x.npy", 8 * 130)
    with pytest.raises(hg.HalographError, match=r"damaged: nodes\.0\.x\.npy"):
        run(verify, workers=2)


def test_an_open_graph_never_turns_into_the_one_that_replaced_it(tmp_path):
    sent = pickle.dumps(hg.build(tmp_path / "g", [[0], [1]]))
    hg.build(tmp_path / "g", [[0], [1]], overwrite=True)
    assert pickle.loads(sent).num_nodes == 2
    hg.build(tmp_path / "g", [[0], [2]], overwrite=True)
    with pytest.raises(hg.HalographError, match="replaced after it was opened"):
        pickle.loads(sent)


@pytest.mark.parametrize("resume", [False, True])
def test_a_snapshot_never_mixes_two_runs(tmp_path, resume):
    def write(text, **options):
        with staged(tmp_path / "run", **options) as folder:
            (folder / "checkpoint" / text).mkdir(parents=True)
            (folder / run_folder.WEIGHTS).write_text(text)
            invented(name=text).write(folder)

    write("1", overwrite=False)
    old = pickle.loads(pickle.dumps(Snapshot(tmp_path / "run")))
    with pytest.raises(hg.HalographError, match="replaced while"), old.file(run_folder.WEIGHTS):
        write("2", overwrite=not resume, resume=resume)
    with (new := Snapshot(tmp_path / "run")).file(run_folder.WEIGHTS) as path:
        assert (old.summary.extra["name"], new.summary.extra["name"], path.read_text()) == (
            "1",
            "2",
            "2",
        )


def test_a_store_that_is_overwritten_in_place_is_named(halograph, store, tmp_path, monkeypatch):
    copy = Path(shutil.copytree(store, tmp_path / "store"))
    command = ["train", copy, "--num-neighbors", 2, "--epochs", 2, "--threads", 1, "--out"]

    def meanwhile(change):
        def epoch(loop, number, run=Loop._epoch):
            if number == 2:
                change(copy / "nodes.0.x.npy")
            return run(loop, number)

        return epoch

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_epoch", meanwhile(lambda file: flip(file, 8 * 200)))
        assert "nodes.0.x.npy has changed" in halograph(*command, tmp_path / "a", fails=True)
    flip(copy / "nodes.0.x.npy", 8 * 200)
    monkeypatch.setattr(Loop, "_epoch", meanwhile(lambda file: os.truncate(file, 0)))
    with (tmp_path / "log").open("w") as log:
        ending = forked(*command, tmp_path / "b", prepare=lambda: os.dup2(log.fileno(), 2))
    assert ending.status == 1
    assert f"{copy}. A file that it had mapped was overwritten" in (tmp_path / "log").read_text()
