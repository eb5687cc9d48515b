import pytest
import torch

import halograph as hg
from halograph.cluster import communicator, group
from halograph.cluster.worker import current_worker

# COUNTS[a][b] rows go from worker a to worker b. Worker 2 sends nothing.
COUNTS = [[2, 0, 5], [1, 0, 37], [0, 0, 0]]


def rows(sender, receiver, dtype, width=3):
    count = COUNTS[sender][receiver]
    values = torch.arange(count * width).view(count, width) + 7 * sender + 3 * receiver
    return values % 3 == 0 if dtype == torch.bool else values.to(dtype)


def exchange(dtype, width=3):
    me, everyone = hg.rank(), range(hg.num_workers())
    send = torch.cat([rows(me, peer, dtype, width) for peer in everyone])
    expected = torch.cat([rows(peer, me, dtype, width) for peer in everyone])
    incoming = [COUNTS[peer][me] for peer in everyone]
    received = group.all_to_all(send, COUNTS[me], torch.empty_like(expected), incoming).wait()
    assert torch.equal(received, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int16, torch.bool, torch.bfloat16])
def test_uneven_and_empty_transfers(run, dtype):
    run(exchange, dtype)


def test_rows_of_no_width(run):
    run(exchange, torch.float32, 0)


def test_transfers_in_flight_together_stay_apart(run):
    def job():
        ones = [1] * 3
        sends = [torch.full((3, n), n + hg.rank()) for n in (10, 20)]
        first, second = (group.all_to_all(s, ones, torch.empty_like(s), ones) for s in sends)
        assert second.wait()[:, 0].tolist() == [20, 21, 22]
        assert first.wait()[:, 0].tolist() == [10, 11, 12]

    run(job)


def test_messages_past_the_limit_are_sent_in_pieces(run):
    def job():
        from unittest import mock

        import torch.distributed as dist  # noqa: TID251

        with (
            mock.patch.object(current_worker().group.transports, "rings", None),
            mock.patch.object(communicator, "MESSAGE_BYTES", 20),
            mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as sent,
        ):
            exchange(torch.float64)
            total = group.all_reduce(torch.arange(11.0) * (hg.rank() + 1))
            first = group.broadcast(torch.arange(33, dtype=torch.int16) + hg.rank())
        assert max(piece.tensor.nbytes for piece in sent.call_args.args[0]) == 20
        assert torch.equal(total, torch.arange(11.0) * 6)
        assert first.tolist() == list(range(33))

    run(job)


@pytest.mark.parametrize("workers", [1, 3])
def test_json_values_come_back_by_rank(run, workers):
    values = run(lambda: group.all_gather_json({"é": [0] * hg.rank()}), workers=workers)
    assert values == [{"é": [0] * rank} for rank in range(workers)]


def test_outside_launch_a_process_is_the_only_worker():
    assert (hg.rank(), hg.num_workers(), hg.device()) == (0, 1, torch.device("cpu"))
    assert group.all_reduce(torch.tensor([4])).tolist() == [4]
