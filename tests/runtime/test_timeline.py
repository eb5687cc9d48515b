import pytest

from halograph.runtime import timeline


def test_transfers_under_way_together_count_once():
    own = timeline.Timeline()
    for moments in [(1.0, 4.0), (2.0, 6.0), (3.0, 5.0), (8.0, 9.0)]:
        own.record("transfer", *(timeline.Mark(moment, 0.0) for moment in moments))
    assert own.totals()["between", "transfer"][0] == pytest.approx(6)
