"""Tables whose steps run on the card: all of their rows there, or only the hottest."""

import copy
import json
from contextlib import contextmanager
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
from halograph.embedding import cache
from halograph.embedding.unique import NO_ID, PaddedKeys
from halograph.homes import choice
from halograph.homes.choice import Choice, Home
from halograph.kernels.ops.guests import Moves, trade
from halograph.tasks.trainer import Trainer

pytestmark = [
    pytest.mark.device,
    pytest.mark.usefixtures("card"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]


@contextmanager
def choosing(share):
    """Tables get this share of their rows on the card. Half of a cache is for guests."""
    chosen = Choice({0: Home.HOST, 1: Home.CARD}.get(share, Home.CACHED), share)
    with (
        mock.patch.object(choice, "choose", return_value=chosen),
        mock.patch.object(cache, "GUEST_SHARE", 0.5),
    ):
        yield chosen


def made(name, share, rows=ROWS, width=4):
    """A table with this share of its rows on the card, and its optimizer."""
    with choosing(share) as chosen:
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
    [
        *((given, 5) for given in ([], [0], [-1], [-1, -1], [3, -1], [4, -1, 0, 4, 4, 2, 4, 4, 4])),
        ([2, 1, 0, 1], 3),
        ([2**40, -1, 7, 2**40], 2**41),
    ],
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


def test_keys_and_moves_are_right_across_the_blocks_of_their_kernels():
    given = torch.randint(-1, 3000, (2048,), generator=torch.Generator().manual_seed(0))
    unique = PaddedKeys(on_card(given), 3000)
    keys, counts = given[given != NO_ID].unique(return_counts=True)
    assert unique.keys.tolist() == keys.tolist() + [NO_ID] * (2048 - len(keys))
    assert unique.bounds.diff().tolist() == counts.tolist() + [0] * (2048 - len(keys))
    assert torch.equal(unique.keys[unique.places].cpu(), given)

    # One program takes each of the two tiles, and goes round its loop.
    card, host, slot = torch.randn(40, 130), torch.randn(80, 130), torch.arange(40)
    ours = card.to(hg.device()), host.pin_memory()
    with mock.patch("halograph.kernels.gpu.guests._MOST_PROGRAMS", 1):
        trade(*ours, Moves(*map(on_card, (slot, slot + 40, slot))))
    assert torch.equal(ours[0].cpu(), host[40:])
    assert torch.equal(ours[1], torch.cat([card, host[40:]]))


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
        table, ours = made(name, 0.4)
        (plain, theirs), drawn = twins(name, table), batches(steps + 1)
        for step, ids in enumerate(drawn[:-1]):
            if step == steps // 2:
                slots, size = table._storage.cache.slots, table._storage.cache.size
                assert group.all_reduce_any(bool(slots[size:].max() >= 0))  # Rows have moved.
                hg.save(tmp_path / "saved", table=table, optimizer=ours)
                table, ours = made(name, 0.7)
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


@pytest.mark.parametrize("share", [1, 0.7])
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


def test_cold_rows_are_on_the_card_before_the_step_needs_them(machine):
    table, optimizer = made("SparseAdam", 0.3, rows=60)
    for _ in range(4):
        descend(table, optimizer, on_card([59, 52, 55]))

    def rows_read(action):
        machine.counts.clear()
        action()
        return machine.counts["pinned_bytes_read"] // table._weight.row_bytes

    with torch.no_grad():  # Only the weights travel, and only those that are not hot.
        assert rows_read(lambda: table(on_card([20, 20, 52, 55, 59, 21]))) == 2
    assert rows_read(lambda: table(on_card([20, 21, 59])).sum().backward()) == 2 * 3
    assert rows_read(lambda: table.prefetch(on_card([21, 22, 23]))) == 2 * 3
    assert rows_read(optimizer.step) == 0
    assert rows_read(lambda: descend(table, optimizer, on_card([21, 22, 23]))) == 0


def test_a_replay_fetches_the_next_rows():
    table, optimizer = made("SGD", 0.3, rows=60)

    def losses(ids):
        rows = table(ids)
        table.prefetch(ids + 2)
        return rows

    trainer = Trainer([optimizer], lambda *_: list(on_card(range(30, 40)).view(5, 2)), losses)
    trainer()
    assert trainer.steps.describe() == "captured"
    assert (table._storage.cache.slots[40:44] >= 0).tolist() == [True, True, False, False]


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
    assert optimizer.state[table._anchor]["step"] == 1
    for array, old in zip(table._storage.arrays, before, strict=True):
        assert torch.equal(whole(table, array), old)
    descend(table, optimizer, ids[:1])
    assert not torch.equal(whole(table), before[0])


@pytest.mark.device(starts_workers=True)
def test_a_bad_id_in_the_last_look_up_fails_the_launch():
    def last():
        return hg.ShardedEmbedding(3, 2)(on_card([3])).sum().item()

    with pytest.raises(hg.HalographError, match="from 0 to 2, but got 3 "):
        hg.launch(last, device="cuda", workers=1)


@pytest.mark.device(starts_workers=True)
def test_a_table_that_outlives_its_launch_can_be_copied(tmp_path):
    table = hg.launch(lambda: hg.ShardedEmbedding(3, 2), device="cuda", workers=1)
    twin = copy.deepcopy(table)
    assert (table._choice.home, twin._choice.home) == (Home.CARD, Home.HOST)
    twin.write(tmp_path / "rows.npy")
    assert np.load(tmp_path / "rows.npy").tolist() == table(range(3)).tolist()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_table_that_moves_for_an_optimizer_keeps_its_gradient(run, workers):
    def check():
        for before, after in ((1, 0), (0, 0.5)):
            with choosing(before):
                table = hg.ShardedEmbedding(ROWS, 4, dtype=torch.float64)
            (plain, theirs), (first, second, third) = twins("Adagrad", table), batches(3)
            losses = [hg.sum(table(on_card(own_part(ids))).sin()) for ids in (first, second, third)]
            losses[0].backward()
            hg.clip_grad_norm_(table, 1e9)  # This gradient is with the rows' owners now.
            losses[1].backward()
            table.prefetch(own_part(first))
            with choosing(after) as chosen:
                ours = hg.optim.Adagrad(table, lr=0.1, **OPTIMIZERS["Adagrad"][1])
            assert table._choice == chosen
            losses[2].backward()
            plain(torch.cat([first, second, third])).sin().sum().backward()
            ours.step()
            theirs.step()
            assert_same(table, ours, plain, theirs)

    run(check, workers=workers)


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
    before, rows = whole(table), table([ROWS - 1])
    monkeypatch.setattr(choice, "choose", lambda *_: Choice(Home.CACHED, 0.2))
    monkeypatch.setattr(machine, "pins", "none")
    optimizer = hg.optim.Adagrad(table, lr=1)
    assert table._choice.home is Home.HOST
    rows.sum().backward()
    optimizer.step()
    assert (before - whole(table)).sum(1).round().tolist() == [0] * (ROWS - 1) + [4]


@pytest.mark.device(starts_workers=True)
@pytest.mark.parametrize(
    ("is_sampled", "share"),
    [(False, 0.4), *(pytest.param(True, share, marks=pytest.mark.long) for share in (0.4, 1))],
)
def test_learnt_vectors_give_the_cpus_run(halograph, store, tmp_path, is_sampled, share):
    command = ["train", store, "--embed-dim", 4, "--hidden", 8, "--epochs", 3, "--workers", 1]
    command += ["--num-neighbors", "2,2", "--batch-size", 16] * is_sampled
    halograph(*command, "--device", "cpu", "--out", tmp_path / "cpu")
    with choosing(share) as chosen:
        printed = halograph(*command, "--device", "cuda", "--out", tmp_path / "card").out
    assert f"vectors {chosen.describe()}" in printed
    assert_same_result(tmp_path / "card", tmp_path / "cpu")
    # Only a step that reads nothing back is captured.
    assert json.loads((tmp_path / "card/summary.json").read_text())["cuda_graphs"] == ["captured"]
