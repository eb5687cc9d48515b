"""Tables whose steps run on the card: all of their rows there, or only the hottest."""

import copy
from unittest import mock

import numpy as np
import pytest
import standin
import torch
from gpu.steps import never_waiting
from jobs import assert_same_result
from table_rows import OPTIMIZERS, ROWS, assert_same, batches, own_part, plain_twin, whole

import halograph as hg
from halograph.cluster import group
from halograph.cluster.worker import current_worker
from halograph.embedding.unique import NO_ID, PaddedKeys
from halograph.homes import choice
from halograph.homes.choice import Choice, Home
from halograph.tasks.trainer import Trainer

pytestmark = [
    pytest.mark.device,
    pytest.mark.usefixtures("card"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]


def made(name, share, rows=ROWS, width=4):
    """A table with this share of its rows on the card, and its optimizer."""
    chosen = Choice(Home.CARD if share == 1 else Home.CACHED, share)
    with mock.patch.object(choice, "choose", return_value=chosen):
        table = hg.ShardedEmbedding(rows, width, dtype=torch.float64)
        optimizer = getattr(hg.optim, name)(table, lr=0.1, **OPTIMIZERS[name][1])
    assert table._choice == chosen
    return table, optimizer


def twins(name, table):
    plain, (kind, options) = plain_twin(table), OPTIMIZERS[name]
    return plain, kind(plain.parameters(), lr=0.1, **options)


def on_card(ids):
    return torch.as_tensor(ids).to(hg.device())


def descend(table, optimizer, ids):
    hg.sum(table(ids).square()).backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("given", "limit"),
    [([], 5), ([-1, -1], 5), ([4, -1, 0, 4, 4, 2, 4, 4, 4], 5), ([2**40, -1, 7, 2**40], 2**41)],
)
def test_padded_keys_equal_numpys(given, limit):
    given = np.array(given, np.int64)
    unique, rows = PaddedKeys(on_card(given), limit), 2.0 ** np.arange(len(given))
    keys = np.unique(given[given != NO_ID]).tolist()
    padding = min(len(given), limit) - len(keys)
    assert unique.keys.tolist() == keys + [NO_ID] * padding
    assert unique.places.tolist() == [NO_ID if key < 0 else keys.index(key) for key in given]
    sums = [rows[given == key].sum() for key in keys]
    assert unique.sum(on_card(rows[:, None]))[:, 0].tolist() == sums + [0] * padding


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("SparseAdam", 16),
        *(pytest.param(name, 60, marks=pytest.mark.long) for name in OPTIMIZERS),
    ],
)
def test_a_small_cache_gives_torchs_result_across_a_resume(run, tmp_path, name, steps, workers):
    def check():
        table, ours = made(name, 0.2)
        (plain, theirs), drawn = twins(name, table), batches(steps + 1)
        for step, ids in enumerate(drawn[:-1]):
            if step == steps // 2:
                cache = table._storage.cache
                assert group.all_reduce_any(bool(cache.slots[cache.size :].max() >= 0))  # Moved.
                hg.save(tmp_path / "saved", table=table, optimizer=ours)
                table, ours = made(name, 0.3)
                table.prefetch(on_card(own_part(ids)))  # Of rows that are about to be replaced.
                hg.load(tmp_path / "saved", table=table, optimizer=ours)
            theirs.zero_grad()
            for part in (ids, ids[:1])[: 1 + (step % 4 == 3)]:  # Some steps accumulate.
                padded = on_card([NO_ID, *own_part(part).tolist()])
                hg.sum(table._padded(padded).sin()).backward()
                plain(part).sin().sum().backward()
            # Some of these are about to change, and now and then the guess is wrong.
            table.prefetch(on_card(own_part(drawn[step + (step % 5 > 0)])))
            ours.step()
            theirs.step()
        assert_same(table, ours, plain, theirs)

    run(check, workers=workers, seconds=600)


@pytest.mark.parametrize("share", [1, 0.3])
def test_a_captured_step_follows_the_bias_correction_and_the_cache(share):
    table, ours = made("SparseAdam", share)
    plain, theirs = twins("SparseAdam", table)
    drawn = torch.randint(ROWS, (9, 6), generator=torch.Generator().manual_seed(0))

    def losses(ids):
        rows = table(ids)
        table.prefetch(ids + 1 - (ids == ROWS - 1).long())
        return rows.sin()

    trainer = Trainer([ours], lambda *_: list(on_card(drawn)), losses)
    trainer()
    for ids in drawn:
        theirs.zero_grad()
        plain(ids).sin().mean().backward()
        theirs.step()
    assert trainer.steps.describe() == "captured"
    assert_same(table, ours, plain, theirs)
    assert torch.equal(table(on_card(range(ROWS))).cpu(), whole(table))


@pytest.mark.parametrize(
    ("share", "size"),
    [(1, 1024), *(pytest.param(share, 8192, marks=pytest.mark.long) for share in (1, 0.1))],
)
def test_a_step_reads_nothing_back_and_its_calls_do_not_grow(machine, share, size):
    table, optimizer = made("SparseAdam", share, rows=100_000)
    for _ in range(4):
        descend(table, optimizer, on_card([1] * 8))
    costs = []
    for count in (256, size):
        ids = torch.randint(100_000, (count,), device=hg.device())
        machine.counts.clear()
        with never_waiting():
            descend(table, optimizer, ids)
        costs.append({k: n for k, n in machine.counts.items() if n and "pinned_bytes" not in k})
    print(costs)
    assert costs[0] == costs[1]
    assert costs[0].keys() == {"launches", "kernels", "bytes_up"}
    assert costs[0]["bytes_up"] == 4 * 8  # The rate, eps and both gains.


@pytest.mark.usefixtures("machine")
def test_two_workers_read_back_only_a_count_for_each(run):
    def check():
        (table, optimizer), ids = made("SGD", 1), on_card([3, 4, 4, 7 + hg.rank()])
        descend(table, optimizer, ids)
        (counts := standin.streams.machine.counts).clear()
        descend(table, optimizer, ids)
        assert (counts["read_backs"], counts["waits"], counts["bytes_down"]) == (1, 1, 2 * 8)

    run(check, workers=2)


def test_only_rows_that_are_neither_hot_nor_prefetched_cross_the_bus(machine):
    table, optimizer = made("SGD", 0.2, rows=20)

    def rows_read(ids):
        machine.counts.clear()
        table(on_card(ids))
        return machine.counts["pinned_bytes_read"] // table._weight.row_bytes

    for _ in range(4):
        table(on_card([19, 12, 15, 9]))
    assert rows_read([9, 12, 15, 19, 0, 0, 1]) == 2
    table([1]).sum().backward()
    table.prefetch(on_card([0, 1, 2, 9]))
    optimizer.step()
    assert rows_read([0, 1, 2, 3, 9]) == 2  # One has changed, and one was not asked for.


@pytest.mark.parametrize("bad", [-1, ROWS, 2**32 + 1])
@pytest.mark.parametrize("then", ["step", "save"])
def test_a_bad_id_changes_no_row_and_is_named_by_a_later_call(tmp_path, bad, then):
    table, optimizer = made("SparseAdam", 1)
    descend(table, optimizer, on_card([1, 2]))
    before, ids = [whole(table, array) for array in table._storage.arrays], on_card([1, bad])
    # A card may run behind its host, which then sees the id only after the step.
    with never_waiting(), mock.patch.object(table._route, "check_ids"):
        descend(table, optimizer, ids)
    torch.cuda.synchronize()
    later = {
        "step": lambda: descend(table, optimizer, ids[:1]),
        "save": lambda: hg.save(tmp_path / "saved", table=table),
    }
    with pytest.raises(hg.HalographError, match=f"from 0 to {ROWS - 1}, but got {bad} "):
        later[then]()
    assert not list(tmp_path.iterdir())
    for array, old in zip(table._storage.arrays, before, strict=True):
        assert torch.equal(whole(table, array), old)
    descend(table, optimizer, ids[:1])
    assert not torch.equal(whole(table), before[0])


@pytest.mark.usefixtures("machine")
def test_tables_move_to_share_the_card_with_their_state(tmp_path):
    budget = 2 * torch.cuda.memory_allocated() + 2**23  # Steps keep half of it.
    with current_worker().limited(budget):
        first, second = (hg.ShardedEmbedding(12_000, 64) for _ in range(2))  # 3 MB each.
        assert (first._choice.home, second._choice.home) == (Home.CARD, Home.CACHED)
        before = [whole(first), whole(second)]
        optimizer = hg.optim.Adagrad([{"params": first}, {"params": second}])
        assert first._choice == second._choice
        assert first._choice.share == pytest.approx(0.25, abs=0.02)
        assert torch.cuda.memory_allocated() <= budget / 2
        assert torch.equal(torch.stack([whole(first), whole(second)]), torch.stack(before))

        twin = copy.deepcopy(first)
        assert twin._choice.home is Home.HOST
        descend(first, optimizer, on_card([0, 11_999]))
        assert torch.equal(whole(twin), before[0])
        first.write(tmp_path / "rows.parquet")
        assert second.warm_start(tmp_path / "rows.parquet") == 12_000
        assert torch.equal(whole(second), whole(first))
        assert (whole(second) != before[0]).any(1).nonzero().tolist() == [[0], [11_999]]
        first._copy_rows(twin)
        assert torch.equal(whole(first), before[0])


def test_a_table_stays_on_the_host_if_cuda_will_not_pin_its_state(machine, monkeypatch):
    table, _ = made("SGD", 0.5)
    before, rows = whole(table), table([0])
    monkeypatch.setattr(choice, "choose", lambda *_: Choice(Home.CACHED, 0.2))
    monkeypatch.setattr(machine, "pins", "none")
    optimizer = hg.optim.Adagrad(table, lr=1)
    assert table._choice.home is Home.HOST
    with pytest.raises(hg.HalographError, match="Make the optimizer before"):
        rows.sum().backward()
    table(on_card([ROWS - 1])).sum().backward()
    optimizer.step()
    assert (before - whole(table)).sum(1).round().tolist() == [0] * (ROWS - 1) + [4]


@pytest.mark.device(starts_workers=True)
@pytest.mark.parametrize(
    "options",
    [[], pytest.param(["--num-neighbors", "2,2", "--batch-size", 16], marks=pytest.mark.long)],
)
def test_learnt_vectors_in_a_cache_give_the_cpus_run(halograph, store, tmp_path, options):
    command = [
        "train",
        store,
        "--embed-dim",
        4,
        "--hidden",
        8,
        *options,
        "--epochs",
        3,
        "--workers",
        1,
    ]
    halograph(*command, "--device", "cpu", "--out", tmp_path / "cpu")
    with mock.patch.object(choice, "choose", return_value=Choice(Home.CACHED, 0.2)):
        printed = halograph(*command, "--device", "cuda", "--out", tmp_path / "card").out
    assert "vectors 20% on the GPU and the rest in pinned host memory" in printed
    assert_same_result(tmp_path / "card", tmp_path / "cpu")
