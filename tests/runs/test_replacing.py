"""What may be replaced, and what a replacement keeps."""

import errno
import os
import shutil
import signal
import stat
from contextlib import nullcontext

import pytest
from mishaps import forked
from summaries import invented

import halograph as hg
from halograph.base import atomic
from halograph.runs import run_folder
from halograph.runs.resuming import Checkpoints
from halograph.runs.snapshot import Snapshot
from halograph.runs.staging import output, staged


def write_store(path, number):
    hg.build(path, [[0], [number]], overwrite=True)
    return path / "manifest.json"


def write_checkpoint(path, number):
    hg.save(path, number=number)
    return path / "state.json"


def write_run(path, number):
    with staged(path, overwrite=True) as folder:
        hg.save(folder / "checkpoint/000001", number=number)
        (folder / "tensorboard").mkdir()
        (folder / run_folder.WEIGHTS).write_text(str(number))
        invented().write(folder)
    return path / run_folder.WEIGHTS


def write_file(path, number):
    with output(path, overwrite=True) as draft:
        draft.write_text(str(number))
    return path


each_writer = pytest.mark.parametrize(
    "write", [write_store, write_checkpoint, write_run, write_file]
)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@each_writer
def test_permissions_and_links_stay_and_write_protection_holds(tmp_path, write):
    file = write(path := tmp_path / "out", 1)
    path.chmod(0o700)
    file.chmod(0o600)
    (link := tmp_path / "link").symlink_to(path)
    modes, first = (mode_of(path), mode_of(file)), file.read_bytes()
    write(link, 2)
    assert (mode_of(path), mode_of(file), link.is_symlink()) == (*modes, True)
    assert (second := file.read_bytes()) != first
    for protected in (file, path):
        protected.chmod((mode := mode_of(protected)) & 0o555)
        with pytest.raises(hg.HalographError, match=f"{protected} is write-protected"):
            write(path, 3)
        protected.chmod(mode)
    assert (file.read_bytes(), {*tmp_path.iterdir()}) == (second, {path, link})


@pytest.mark.parametrize("exchanges", [True, False])
def test_a_killed_writer_leaves_the_old_or_the_new_and_the_next_clears_up(
    tmp_path, monkeypatch, exchanges
):
    if not exchanges:  # As on NFS, where the folder is briefly under another name.
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    write_checkpoint(path := tmp_path / "out", 1)
    changes = forked(lambda: write_checkpoint(path, 1)).changes
    for change in range(changes):
        write_checkpoint(path, 1)
        forked(lambda: write_checkpoint(path, 2), signal=signal.SIGKILL, at_change=change)
        assert path.exists() or not exchanges
        with pytest.raises(KeyError), atomic.staging(path, lambda _: None):
            raise KeyError
        assert hg.load(path)["number"] in (1, 2)
        assert [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize(
    "name",
    ["checkpoint/000001/a.txt", "checkpoint/best", "tensorboard/a.txt", "embeddings.parquet"],
)
def test_the_users_files_within_a_run_are_never_deleted(tmp_path, name):
    write_run(tmp_path, 1)
    (tmp_path / name).touch()
    with pytest.raises(hg.HalographError, match=f"would delete {tmp_path / name}"):
        write_run(tmp_path, 2)


def test_an_output_has_one_writer_and_is_no_input_nor_part_of_a_run(tmp_path):
    def refusal(path, **options):
        with pytest.raises(hg.HalographError) as error, output(path, overwrite=True, **options):
            pass
        return str(error.value)

    with output(out := tmp_path / "out.csv", overwrite=False) as draft:
        assert "Another process is writing" in refusal(out)
        draft.write_text("first")
    assert "is an input" in refusal(out, inputs=[None, out])
    write_run(tmp_path / "run", 1)
    assert "belongs to a run" in refusal(tmp_path / "run/model.safetensors")
    os.mkfifo(tmp_path / "pipe.csv")
    assert "not a regular file" in refusal(tmp_path / "pipe.csv")
    assert "not valid UTF-8" in refusal(tmp_path / os.fsdecode(b"caf\xe9.csv"))
    assert f"Cannot write {tmp_path}/no/out.csv: No such" in refusal(tmp_path / "no/out.csv")
    assert out.read_text() == "first"


def test_a_file_system_without_locks_still_takes_files(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    assert [write_file(tmp_path / "out", 1)] == [*tmp_path.iterdir()]


def test_a_full_tmpdir_is_named(tmp_path, monkeypatch):
    pytest.importorskip("kaminpar")
    (temporary := tmp_path / "tmp").mkdir()
    (temporary / "graph.parhip").symlink_to("/dev/full")
    monkeypatch.setattr("tempfile.TemporaryDirectory", lambda **_: nullcontext(temporary))
    with pytest.raises(hg.HalographError, match=r"^No space left.*set TMPDIR"):
        hg.build(tmp_path / "store", [range(99), range(1, 100)])


@pytest.fixture
def train(halograph, store, tmp_path, monkeypatch):
    monkeypatch.setattr("halograph.report.page.write_report", lambda *_: None)
    command = ["train", store, "--hidden", 4, "--out", tmp_path / "run", "--epochs"]

    def train(*options, stops=False, fails=False):
        with monkeypatch.context() as patch:
            if stops:
                patch.setattr(Checkpoints, "is_due", lambda _: (True, True))
            return halograph(*command, *options, fails=fails or stops)

    return train


def test_a_stopped_extension_leaves_the_finished_run_as_it_was(train, halograph, tmp_path):
    train(2)
    before = Snapshot(tmp_path / "run").summary
    train(9, "--resume", stops=True)
    assert Snapshot(tmp_path / "run").summary == before
    halograph("predict", tmp_path / "run", "--out", tmp_path / "out.csv")
    assert "Resuming after 3 epochs" in train(4, "--resume").out
    assert Snapshot(tmp_path / "run").summary.epochs == 4


def test_resume_alone_never_takes_up_a_stopped_replacement(train, tmp_path):
    train(2)
    train(3, "--overwrite", stops=True)
    assert "--overwrite --resume" in train(3, "--resume", fails=True)
    assert Snapshot(tmp_path / "run").summary.epochs == 2
    assert "Resuming after 1 epochs" in train(3, "--overwrite", "--resume").out


def test_a_finished_run_never_falls_back_to_a_stale_checkpoint(train, tmp_path):
    train(2, "--lr", 1e-30)
    train(9, "--lr", 1e-30, "--resume", "--no-checkpoints")
    for options in ([2], [5], [9, "--patience", 2]):
        assert "has finished 9" in train(*options, "--lr", 1e-30, "--resume", fails=True)
    assert Snapshot(tmp_path / "run").summary.epochs == 9
    assert "Resuming after" in train(10, "--lr", 1e-30, "--resume").out


@pytest.mark.parametrize("keeps", ["--checkpoints", "--no-checkpoints"])
def test_a_finished_replacement_waits_for_its_place(train, tmp_path, monkeypatch, capsys, keeps):
    train(2)
    notes = tmp_path / "run/notes.txt"
    with monkeypatch.context() as patch:
        patch.setattr("halograph.report.page.write_report", lambda *_: notes.touch())
        assert "--overwrite --resume" in train(3, keeps, "--overwrite", fails=True)
    assert "notes.txt" in train(3, keeps, "--overwrite", "--resume", fails=True)
    notes.unlink()
    for option in ("--overwrite", "--resume"):
        assert "A finished run waits" in train(3, option, fails=True)
    capsys.readouterr()
    assert "epoch 3/3" not in train(3, keeps, "--overwrite", "--resume").out
    assert Snapshot(tmp_path / "run").summary.epochs == 3
    assert [*tmp_path.iterdir()] == [tmp_path / "run"]


def test_a_stopped_replacement_goes_with_the_run_that_it_was_to_replace(train, tmp_path):
    train(2)
    train(3, "--overwrite", stops=True)
    shutil.rmtree(tmp_path / "run")
    train(2)
    assert [*tmp_path.iterdir()] == [tmp_path / "run"]


def test_an_extension_keeps_checkpoints_on_the_disk_that_they_are_linked_to(train, tmp_path):
    train(2)
    (link := tmp_path / "run/checkpoint").rename(disk := tmp_path / "disk")
    link.symlink_to(disk)
    train(4, "--resume", stops=True)
    assert [path.name for path in disk.glob(".*/*")] == ["000002"]
    assert "after 3 epochs" in train(4, "--resume").out
    assert sorted(path.name for path in disk.iterdir()) == ["000002", "000003"]
