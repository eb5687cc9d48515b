"""Tables and their optimizers, against torch's on the joined batch."""

import copy
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from reference import assert_equal
from scipy.stats import kstest
from table_rows import OPTIMIZERS, ROWS, assert_same, batches, own_part, plain_twin, whole

import halograph as hg
from halograph.embedding import storage
from halograph.homes import choice

pytestmark = pytest.mark.device


def train_both(name, place, width=7, steps=50, prefetch=False):
    table = hg.ShardedEmbedding(ROWS, width, storage=place, dtype=torch.float64)
    plain, (kind, options) = plain_twin(table), OPTIMIZERS[name]
    start = plain.weight.detach().clone()
    ours = getattr(hg.optim, name)(table, lr=0.1, **options)
    theirs = kind(plain.parameters(), lr=0.1, **options)
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 7, 0.8) for o in (ours, theirs)]
    drawn = batches(steps + 1)
    for step, ids in enumerate(drawn[:-1]):
        ours.zero_grad()
        theirs.zero_grad()
        for part in (ids, ids[:1])[: 1 + step % 2]:  # Every other step accumulates.
            hg.sum(table(own_part(part)).sin()).backward()
            plain(part).sin().sum().backward()
        if prefetch:  # Some of these are about to change, and now and then the guess is wrong.
            table.prefetch(own_part(drawn[step + (step % 5 > 0)]))
        for stepping in (ours, theirs, *schedulers):
            stepping.step()
    assert_same(table, ours, plain, theirs)
    assert torch.equal(whole(table)[-3:], start[-3:])  # Never looked up.


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("place", ["host", "device", "folder"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_equal_torchs(run, tmp_path, name, place, workers):
    run(train_both, name, tmp_path if place == "folder" else place, workers=workers)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("workers", [1, 3])
def test_prefetched_rows_are_never_stale(run, workers):
    run(partial(train_both, "SparseAdam", "host", steps=12, prefetch=True), workers=workers)


@pytest.mark.parametrize("width", [1, 7, 33])
def test_files_go_through_a_cache_of_two_rows(run, tmp_path, width):
    def check():
        with mock.patch.multiple(storage, CACHED_ROWS=2, BLOCK_BYTES=16 * width):
            train_both("Adagrad", tmp_path, width, steps=4)

    run(check, workers=2)


def test_rows_start_from_the_seed_and_their_number(run):
    def rows(count):
        return whole(hg.ShardedEmbedding(count, 50, std=2.0))

    alone = run(rows, 200, workers=1)
    assert torch.equal(run(rows, 2, workers=3), alone[:2])
    assert torch.equal(run(rows, 100, workers=2), alone[:100])
    assert kstest(alone.flatten() / 2, "norm").pvalue > 0.01


def test_a_model_with_a_table_is_clipped_and_stepped_as_one(run):
    def check():
        table = hg.ShardedEmbedding(ROWS, 7, dtype=torch.float64)
        linear = torch.nn.Linear(7, 2).double()
        plain = torch.nn.Sequential(plain_twin(table, sparse=False), copy.deepcopy(linear))
        model = hg.parallelize(torch.nn.Sequential(table, linear))
        assert list(model.state_dict()) == ["1.weight", "1.bias"]
        (ids,) = batches(1)
        hg.sum(model(own_part(ids)[:, None]).square()).backward()
        plain(ids).square().sum().backward()
        norm = hg.clip_grad_norm_(model, 0.5)
        assert_equal(norm, torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
        assert_equal(linear.weight.grad, plain[1].weight.grad)
        twin, before = copy.deepcopy(model)[0], whole(table)
        hg.optim.SGD(table, lr=1).step()
        assert_equal(whole(table), before - plain[0].weight.grad)
        assert torch.equal(whole(twin), before)

    run(check)


def test_a_worker_whose_loss_skips_the_table_stalls_nobody(run):
    def check():
        table = hg.ShardedEmbedding(4, 7, std=0)
        rows = table([2, 2] if hg.rank() == 1 else [3])
        hg.sum(rows if hg.rank() == 1 else torch.zeros(1, requires_grad=True)).backward()
        hg.optim.SGD(table, lr=1).step()
        return whole(table)[:, 0].tolist()

    assert run(check) == [0, 0, -2, 0]


@pytest.mark.parametrize("place", ["host", "device"])
def test_padding_reads_as_zeros_and_changes_nothing(run, place):
    def check():
        table = hg.ShardedEmbedding(5, 3, storage=place)
        optimizer, before = hg.optim.SparseAdam(table, lr=1), whole(table)
        rows = table._padded(torch.tensor([-1, 2, -1] if hg.rank() else [-1], device=hg.device()))
        assert not rows[::2].any()
        hg.sum(rows * torch.ones_like(rows).masked_fill(rows == 0, torch.nan)).backward()
        optimizer.step()
        assert_equal(before[2] - whole(table)[2], torch.ones(3), 1e-5)
        for array, start in ((table._weight, before), (optimizer._arrays[table]["exp_avg"], 0)):
            assert (whole(table, array) != start).any(1).tolist() == [0, 0, 1, 0, 0]

    run(check, workers=2)


def test_what_does_not_fit_in_memory_goes_to_files(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(choice, "free_room", lambda: choice.Room(0, 0))
    table = hg.ShardedEmbedding(4, 2, std=0)
    assert table._choice.home is choice.Home.HOST
    monkeypatch.setattr(choice, "free_on_host", lambda: 0)
    monkeypatch.setattr(storage, "is_in_memory", lambda _: False)
    with pytest.warns(UserWarning, match=f"goes to files in {tmp_path}"):
        optimizer = hg.optim.Adagrad(table, lr=1, initial_accumulator_value=3)
    assert table._choice.home is choice.Home.FILES
    hg.sum(table([1])).backward()
    optimizer.step()
    assert whole(table)[:, 0].tolist() == [0, -0.5, 0, 0]


@pytest.mark.parametrize("folder", ["/dev/shm", "absent"])
def test_a_table_is_refused_where_files_would_not_help(monkeypatch, folder):
    if folder == "/dev/shm" and not Path(folder).is_dir():
        pytest.skip("needs a folder that is held in memory")
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.setattr(choice, "free_room", lambda: choice.Room(0, 0))
    monkeypatch.setattr(choice, "free_on_host", lambda: 0)
    with pytest.raises(hg.HalographError, match="a folder on a disk"):
        hg.ShardedEmbedding(4, 2)


def test_export_and_a_warm_start_on_a_changed_graph(run, tmp_path):
    def check():
        with mock.patch.object(storage, "BLOCK_BYTES", 60):
            old = hg.ShardedEmbedding(7, 7)
            old.write(tmp_path / "old.parquet", list("abcefgh"))
            with pytest.raises(hg.HalographError, match="Cannot write"):  # On every worker.
                old.write(tmp_path / "no folder/old.npy")
            old.write(tmp_path / "old.npy")
            new = hg.ShardedEmbedding(3, 7, storage=tmp_path)
            fresh = whole(new)
            assert new.warm_start(tmp_path / "old.parquet", ["d", "c", "a"]) == 2
            assert torch.equal(whole(new), torch.stack([fresh[0], *whole(old)[[2, 0]]]))
        for ids, width, message in (("xy", 7, "none of these ids"), ("ab", 6, "must be 6 numbers")):
            with pytest.raises(hg.HalographError, match=message):
                hg.ShardedEmbedding(2, width).warm_start(tmp_path / "old.parquet", list(ids))
        return whole(old)

    rows = run(check)
    written = pq.read_table(tmp_path / "old.parquet").to_pydict()
    assert written == {"id": list("abcefgh"), "embedding": rows.tolist()}
    assert np.load(tmp_path / "old.npy").tolist() == rows.tolist()


def test_a_bad_vector_late_in_a_file_changes_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "BLOCK_BYTES", 8)
    vectors = {"id": [0, 1], "embedding": [[1.0, 2.0], [3.0, float("nan")]]}
    pq.write_table(pa.table(vectors), tmp_path / "old.parquet")
    table = hg.ShardedEmbedding(2, 2, std=0)
    with pytest.raises(hg.HalographError, match="missing or infinite"):
        table.warm_start(tmp_path / "old.parquet")
    assert not whole(table).any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda table: table([4]), "ids from 0 to 3"),
        (lambda table: table([-1]), "ids from 0 to 3"),
        (lambda table: table([0.5]), "integer ids"),
        (lambda table: hg.optim.SGD(table.parameters()), "a ShardedEmbedding itself"),
        (lambda table: hg.optim.SparseAdam(table, lr=-1), "lr must be"),
        (lambda table: hg.optim.SGD(table).state_dict(), r"hg\.save"),
        (lambda table: table.write("rows.csv"), r"\.npy or a \.parquet"),
        (lambda _: hg.ShardedEmbedding(4, 2, storage="hots"), "'host', 'device' or a folder"),
        (lambda _: hg.ShardedEmbedding(2**40, 128, storage="host"), "Give it a folder"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(hg.HalographError, match=message):
        mistake(hg.ShardedEmbedding(4, 2))
